"""Helpers for the kernel tests."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import torchsig as ts

PACKAGE_DIRECTORY = Path(ts.__file__).parent
DIFFERENTIABLE_LAYERS = [
    ts.HermiteTransform(),
    ts.HermiteInvariants(),
    ts.FFTMagnitude(),
    ts.LogPolar(),
    ts.HilbertRingPool(),
]


def parametrize_layers(*additional_layers):
    """Parametrize the argument ``layer`` over ``DIFFERENTIABLE_LAYERS`` and ``additional_layers``."""
    layers = [*DIFFERENTIABLE_LAYERS, *additional_layers]
    return pytest.mark.parametrize("layer", layers, ids=[type(layer).__name__ for layer in layers])


def compute_output_and_gradient(layer, images):
    images = images.clone().requires_grad_()
    output = layer(images)
    (gradient,) = torch.autograd.grad(output.square().sum(), images)
    return output.detach(), gradient


def assert_close_relative_to_max(actual, expected, tolerance):
    assert_close(actual, expected, rtol=0, atol=tolerance * float(expected.abs().max()))


def run_python_script(script, working_directory=PACKAGE_DIRECTORY.parent, **environment):
    """Run ``script`` in a new interpreter with additional ``environment`` variables, and require exit status 0."""
    subprocess.run([sys.executable, "-c", script], cwd=working_directory, env=os.environ | environment, check=True)
