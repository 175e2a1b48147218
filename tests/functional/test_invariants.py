import math

import numpy as np
import pytest
import torch

from tests.functional.support import compute_squared_error, run_adam
from torchsig import HermiteInvariants
from torchsig.errors import InputError
from torchsig.functional import hermite_invariants, hermite_orders, hermite_transform


def test_hermite_invariants_match_formulas():
    images = torch.rand(2, 2, 40, 33, dtype=torch.float64)
    sigmas = (1.5, 3.0)
    invariants = hermite_invariants(images, sigmas, stride=2).unflatten(1, (2, 2, 4))
    for scale_index, sigma in enumerate(sigmas):
        planes = hermite_transform(images, 2, sigma, stride=2).unflatten(1, (2, 6)).unbind(2)
        coefficients = dict(zip(hermite_orders(2), planes, strict=True))
        mean = coefficients[0, 0]
        gradient = coefficients[1, 0].hypot(coefficients[0, 1])
        laplacian = (coefficients[2, 0] + coefficients[0, 2]) / math.sqrt(2)
        shear = ((coefficients[2, 0] - coefficients[0, 2]) ** 2 / 2 + coefficients[1, 1] ** 2).sqrt()
        expected = torch.stack([mean, gradient, laplacian, shear], dim=2)
        actual = invariants[:, :, scale_index]
        torch.testing.assert_close(actual, expected)


def test_hermite_invariants_are_constant_at_center_of_rotation():
    y, x = torch.meshgrid(torch.arange(-20.0, 21), torch.arange(-20.0, 21), indexing="ij")
    angles = torch.linspace(0, math.pi, 9).view(-1, 1, 1, 1)
    rotated_x = x * angles.cos() + y * angles.sin()
    rotated_y = y * angles.cos() - x * angles.sin()
    images = torch.sin(0.5 * rotated_x + 1) + torch.cos(0.3 * rotated_y + 0.2 * rotated_x)
    center_values = hermite_invariants(images, (2.0, 4.0))[..., 20, 20]
    assert center_values.abs().min() > 0.05
    torch.testing.assert_close(center_values, center_values[:1].expand_as(center_values), atol=1e-3, rtol=0)


@pytest.mark.parametrize(("stride", "padding"), [(1, "valid"), (3, 2), (1, "same")])
def test_hermite_invariants_output_shape_matches_conv2d(stride, padding):
    layer = HermiteInvariants((1.0, 2.0), stride, padding)
    images = torch.rand(3, 30, 25)
    conv = torch.nn.Conv2d(3, 24, 2 * max(layer.radii) + 1, stride, padding)
    assert layer(images).shape == conv(images).shape


def test_learnable_sigmas_converge_to_target():
    images = torch.rand(1, 1, 32, 32)
    target = hermite_invariants(images, (2.6,))
    layer = HermiteInvariants((2.0,), learnable=True)
    run_adam(layer.parameters(), lambda: compute_squared_error(layer(images), target), step_count=100, lr=0.05)
    assert layer.sigmas.item() == pytest.approx(2.6, abs=0.02)


@pytest.mark.parametrize("options", [{"sigmas": ()}, {"sigmas": (0.0,)}, {"stride": 0}])
def test_hermite_invariants_reject_invalid_options(options):
    with pytest.raises(InputError):
        HermiteInvariants(**options)(torch.rand(1, 40, 40))


@pytest.mark.parametrize(("padding_mode", "numpy_mode"), [("reflect", "reflect"), ("circular", "wrap")])
@pytest.mark.parametrize("learnable", [False, True])
@pytest.mark.parametrize("size", [(7, 7), (1, 2)])
def test_padding_wider_than_input_matches_numpy(padding_mode, numpy_mode, learnable, size):
    images = torch.rand(2, 4, *size, dtype=torch.float64, requires_grad=True)
    layer = HermiteInvariants(padding_mode=padding_mode, learnable=learnable).double()
    radius = max(layer.radii)
    padding_widths = [(0, 0), (0, 0), (radius, radius), (radius, radius)]
    padded_images = torch.from_numpy(np.pad(images.detach(), padding_widths, numpy_mode))
    expected = hermite_invariants(padded_images, layer.sigmas, padding="valid", radii=layer.radii)
    assert layer(images).shape == (2, layer.out_channels(4), *size)
    torch.testing.assert_close(layer(images), expected)
    assert torch.autograd.gradcheck(lambda inputs: layer(inputs)[:, ::2], images, fast_mode=True)
