import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, special
from skimage import data
from torch.nn import functional as F
from torch.testing import assert_close

import torchsig as ts
from tests.functional.support import run_adam
from torchsig.functional import hermite_orders, hermite_synthesis, hermite_transform
from torchsig.functional.hermite import build_hermite_filters, compute_hermite_radius

FLOAT64_SCALAR = torch.zeros((), dtype=torch.float64)


@pytest.mark.parametrize("sigma", [2.0, 3.5])
def test_hermite_filters_match_closed_form(sigma):
    radius = compute_hermite_radius(4, sigma)
    positions = np.arange(-radius, radius + 1) / sigma
    expected = []
    for order in range(5):
        normalization = sigma * math.sqrt(math.pi * 2**order * math.factorial(order))
        expected.append(special.eval_hermite(order, positions) * np.exp(-(positions**2)) / normalization)
    np.testing.assert_allclose(build_hermite_filters(4, sigma, radius, like=FLOAT64_SCALAR), expected, atol=2e-5)


@given(sigma=st.floats(0.4, 6), order=st.integers(1, 8))
def test_hermite_filters_above_order_zero_sum_to_zero(sigma, order):
    filters = build_hermite_filters(order, sigma, compute_hermite_radius(order, sigma), like=FLOAT64_SCALAR)
    expected_sums = np.zeros(order + 1)
    expected_sums[0] = 1
    np.testing.assert_allclose(filters.sum(1), expected_sums, atol=1e-10)


def test_hermite_transform_matches_scaled_gaussian_derivatives():
    image = data.camera()[100:160, 200:277] / 255
    standard_deviation = 2 / math.sqrt(2)
    coefficients = hermite_transform(torch.tensor(image).float()[None], order=2, sigma=2.0)
    for plane, (m, k) in zip(coefficients, hermite_orders(2), strict=True):
        derivative = ndimage.gaussian_filter(image, standard_deviation, order=(k, m), mode="mirror", truncate=8)
        scale = standard_deviation ** (m + k) / math.sqrt(math.factorial(m) * math.factorial(k))
        np.testing.assert_allclose(plane, scale * derivative, atol=1e-5)


@given(
    width=st.integers(17, 70),
    stride=st.integers(1, 20),
    padding=st.integers(0, 6),
    padding_mode=st.sampled_from(["zeros", "reflect", "replicate", "circular"]),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_hermite_transform_stride_and_padding_match_conv2d(width, stride, padding, padding_mode, dtype):
    images = torch.rand(2, 1, 23, width, dtype=dtype)
    filters = build_hermite_filters(2, 1.5, compute_hermite_radius(2, 1.5), like=images)
    conv = torch.nn.Conv2d(1, 1, filters.shape[1], stride, padding, bias=False, padding_mode=padding_mode, dtype=dtype)
    conv.weight.data = torch.outer(filters[1], filters[2])[None, None]
    assert_close(hermite_transform(images, (2, 1), 1.5, stride, padding, padding_mode), conv(images))


def test_synthesis_error_decreases_with_order():
    image = torch.tensor(data.camera()[100:141, 200:252] / 255)[None]
    errors = []
    for order in (0, 2, 6, 12, 20):
        layer = ts.HermiteTransform(order, sigma=1.5, stride=2)
        errors.append(float(F.mse_loss(layer.inverse(layer(image), (41, 52)), image)))
    assert errors == sorted(errors, reverse=True)
    assert errors[0] > 1e-4
    assert errors[-1] < 2e-6


@given(stride=st.integers(1, 4), width=st.integers(12, 20))
def test_synthesis_with_complete_basis_reconstructs_image(stride, width):
    image = torch.rand(2, 13, width)
    order_pairs = [(m, k) for m in range(7) for k in range(7)]
    coefficients = hermite_transform(image, order_pairs, sigma=2.0, stride=stride, radius=3)
    reconstruction = hermite_synthesis(coefficients, (13, width), order_pairs, sigma=2.0, stride=stride, radius=3)
    assert_close(reconstruction, image, atol=1e-4, rtol=0)


def test_synthesis_passes_gradcheck():
    def synthesize_image(coefficients, sigma):
        return hermite_synthesis(coefficients, (9, 10), order=1, sigma=sigma, stride=2, radius=4)

    coefficients = torch.rand(3, 5, 5, dtype=torch.float64, requires_grad=True)
    sigma = torch.tensor(1.3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(synthesize_image, (coefficients, sigma))


def test_learnable_sigma_converges_to_target():
    images = torch.rand(2, 1, 32, 32)
    target = hermite_transform(images, sigma=2.9)
    layer = ts.HermiteTransform(sigma=2.0, learnable=True)
    run_adam(layer.parameters(), lambda: F.mse_loss(layer(images), target), step_count=150, lr=0.1)
    assert layer.sigma.item() == pytest.approx(2.9, abs=0.02)


@pytest.mark.parametrize(("raw_value", "expected_sigma"), [(-1e6, 1.0), (1e6, 4.0)])
def test_learnable_sigma_is_bounded(raw_value, expected_sigma):
    layer = ts.HermiteTransform(sigma=2.0, learnable=True)
    layer.scale.raw.data.fill_(raw_value)
    assert layer.sigma.item() == pytest.approx(expected_sigma)


def test_hermite_transform_rejects_image_smaller_than_filter():
    with pytest.raises(ts.InputError, match=r"H, W >= 17, got \(1, 16, 30\)"):
        hermite_transform(torch.rand(1, 16, 30), padding="valid")


@pytest.mark.parametrize("options", [{"order": -1}, {"order": 10**9}, {"sigma": 0}, {"sigma": 1e9}, {"stride": 0}])
def test_hermite_transform_rejects_invalid_options(options):
    with pytest.raises(ts.InputError):
        ts.HermiteTransform(**options)(torch.rand(1, 32, 32))
