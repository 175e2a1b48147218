"""Helpers for the tests of the transforms."""

import numpy as np
import torch
from skimage import data, filters


def run_adam(parameters, compute_loss, step_count, **adam_options):
    """Minimize `compute_loss()` by updating `parameters` in place."""
    optimizer = torch.optim.Adam(parameters, **adam_options)
    for _ in range(step_count):
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()


def compute_squared_error(actual, expected):
    return (actual - expected).square().sum()


def compute_relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def convert_to_image_tensor(array):
    """Convert a NumPy array (H, W) to a tensor (1, H, W)."""
    return torch.tensor(np.ascontiguousarray(array))[None]


def load_blurred_image():
    """Return a 129×129 float64 array that is smooth enough to rotate with little interpolation error."""
    return filters.gaussian(data.camera()[60:189, 180:309], 2)
