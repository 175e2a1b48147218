from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchsig.errors import InputError
from torchsig.functional import fourier_mellin


class Gaussian(NamedTuple):
    """An isotropic Gaussian, whose center is the complex number x + iy."""

    center: complex
    sigma: float
    amplitude: float


# The spectrum of a sum of Gaussians is known in closed form.
GAUSSIANS = [Gaussian(-9 + 2j, 3.0, 1.0), Gaussian(8 + 0j, 4.0, 0.6), Gaussian(2 + 11j, 2.5, 0.8)]


def draw_gaussians(height, width, scale=1.0, angle=0.0, translation=0j):
    """Return an image (1, H, W) of `GAUSSIANS` after a similarity transform."""
    rows, columns = np.mgrid[:height, :width]
    positions = (columns - width / 2 + 1j * (rows - height / 2) - translation) / (scale * np.exp(1j * angle))
    image = np.zeros((height, width))
    for center, sigma, amplitude in GAUSSIANS:
        image += amplitude * np.exp(-(abs(positions - center) ** 2) / (2 * sigma**2))
    return torch.from_numpy(image)[None]


def compute_analytic_power(frequencies):
    """Return the power spectrum of `GAUSSIANS`, up to a factor, at the complex `frequencies` u + iv."""
    spectrum = np.zeros_like(frequencies)
    for center, sigma, amplitude in GAUSSIANS:
        envelope = amplitude * sigma**2 * np.exp(-2 * (np.pi * sigma * abs(frequencies)) ** 2)
        spectrum += envelope * np.exp(-2j * np.pi * (frequencies.conj() * center).real)
    return abs(spectrum) ** 2


def test_fourier_mellin_matches_integral_of_analytic_spectrum():
    log_radii = np.linspace(-10, 0, 600)[:, None]
    angles = np.arange(90) * np.pi / 90
    power = compute_analytic_power(np.exp(log_radii + 1j * angles))
    radial_profile = (np.exp(log_radii) * power.mean(1, keepdims=True)) ** 2
    centroid = (radial_profile * log_radii).sum() / radial_profile.sum()
    windowed_power = power * np.exp(-2 * (log_radii - centroid - 1.5) ** 2)
    expected = np.empty((7, 5))
    for k in range(-3, 4):
        for m in range(5):
            expected[k + 3, m] = abs((windowed_power * np.exp(-2j * (k * log_radii + m * angles))).sum())
    (actual,) = fourier_mellin(draw_gaussians(90, 121))
    np.testing.assert_allclose(actual, expected / windowed_power.sum(), atol=3e-3)


@given(
    angle=st.floats(0, 6.28),
    scale=st.floats(0.5, 3),
    translation=st.complex_numbers(max_magnitude=20),
    gain=st.floats(0.01, 255),
)
def test_fourier_mellin_is_invariant_to_similarity_transform_and_gain(angle, scale, translation, gain):
    actual = fourier_mellin(gain * draw_gaussians(200, 231, scale, angle, translation))
    torch.testing.assert_close(actual, fourier_mellin(draw_gaussians(64, 64)), atol=5e-3, rtol=0)


@pytest.mark.parametrize("scale", [0.6, 20])
def test_fourier_mellin_is_scale_invariant_in_large_image(scale):
    actual = fourier_mellin(draw_gaussians(1100, 1100, scale).float())
    torch.testing.assert_close(actual, fourier_mellin(draw_gaussians(64, 64).float()), atol=5e-3, rtol=0)


def test_fourier_mellin_rejects_order_above_maximum():
    with pytest.raises(InputError, match="0 to 16"):
        fourier_mellin(torch.rand(1, 8, 8), radial_order=17)
