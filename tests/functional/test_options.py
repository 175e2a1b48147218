"""Validation of options, inputs and state dicts across layers, descriptors and heads."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import torchsig as ts
from tests.catalog import generate_images
from torchsig import functional

IMAGES = generate_images(2, 32, 32) / 255
NAN = float("nan")


@pytest.mark.parametrize(
    ("module_class", "option_name", "invalid_value"),
    [
        (ts.HermiteTransform, "order", 2.0),
        (ts.HermiteTransform, "order", (1, 2, 3)),
        (ts.HermiteTransform, "sigma", "2"),
        (ts.HermiteTransform, "stride", (2, 2)),
        (ts.HermiteTransform, "padding", (2, 2)),
        (ts.HermiteTransform, "padding", 30_000),
        (ts.HermiteTransform, "padding_mode", "mirror"),
        (ts.HermiteInvariants, "sigmas", 2.0),
        (ts.LBPHistogram, "points", 8.0),
        (ts.LBPHistogram, "window", 4.0),
        (ts.LBPHistogram, "stride", 4),
        (ts.LBPHistogram, "temperature", NAN),
        (ts.LogPolar, "angles", 12.5),
        (ts.LogPolar, "max_radius", float("inf")),
        (ts.HilbertRingPool, "rings", 4.5),
        (ts.HilbertRingPool, "softness", NAN),
        (ts.CodebookPool, "codes", 10**9),
        (ts.HybridDescriptor, "codes", 2.5),
        (ts.MLPHead, "hidden", 64),
        (ts.RBFHead, "units", 0),
    ],
)
def test_error_names_invalid_option(module_class, option_name, invalid_value):
    with pytest.raises(ts.InputError, match=option_name):
        module_class(**{option_name: invalid_value})(IMAGES)


@pytest.mark.parametrize(
    ("module_class", "python_value", "numpy_value"),
    [
        (ts.HermiteTransform, 2, np.int64(2)),
        (ts.HermiteInvariants, [1.5, 2], np.array([1.5, 2])),
        (ts.Canonicalize, 8, np.int64(8)),
        (ts.FourierMellinDescriptor, 2, np.int64(2)),
    ],
)
def test_numpy_options_equal_python_options(module_class, python_value, numpy_value):
    assert torch.equal(module_class(numpy_value)(IMAGES), module_class(python_value)(IMAGES))


def test_hermite_transform_rejects_radius_too_small_for_order():
    with pytest.raises(ts.InputError, match="radius must be an integer of at least 2"):
        functional.hermite_transform(IMAGES, order=4, radius=1)


def test_lbp_histogram_rejects_output_above_size_limit():
    with pytest.raises(ts.InputError, match="fewer bins or windows"):
        ts.LBPHistogram(24, 3, "none", window=1)(IMAGES)


def test_reconstruction_rejects_size_above_limit():
    with pytest.raises(ts.InputError, match="2 to 4096"):
        functional.reconstruct_from_moments(torch.zeros(2, 3, 4), size=50_000)


def test_head_rejects_class_index_above_limit():
    with pytest.raises(ts.InputError, match="class indices below"):
        ts.RBFHead().fit(torch.eye(2), torch.tensor([0, 10**9]))


def test_concat_accepts_only_nonempty_iterable_of_descriptors():
    descriptor = ts.MomentDescriptor(2, 2)
    assert torch.equal(ts.Concat(iter([descriptor]))(IMAGES), descriptor(IMAGES))
    for invalid_argument in (descriptor, [ts.FFTMagnitude()], []):
        with pytest.raises(ts.InputError, match="list of one or more descriptors"):
            ts.Concat(invalid_argument)


@pytest.mark.parametrize(
    "create_module",
    [lambda size: ts.CodebookPool(3, size), lambda size: ts.MLPHead(6, 3, [size]), ts.HybridDescriptor],
    ids=["codebook_pool", "mlp_head", "hybrid_descriptor"],
)
def test_load_state_dict_rejects_size_mismatch(create_module):
    with pytest.raises(RuntimeError, match="size mismatch"):
        create_module(4).load_state_dict(create_module(8).state_dict())


def test_head_accumulates_gradients_after_refit_with_different_feature_count():
    head = ts.MLPHead(hidden=[])
    labels = torch.arange(6) % 2
    for features in (torch.eye(6), torch.eye(6)[:, :4]):
        head.fit(features, labels)
        head(features).sum().backward()
    assert torch.equal(head.bias0.grad, torch.full((2,), 12.0))
    assert head.weight0.grad.shape == (2, 4)


def test_head_rejects_numpy_input():
    with pytest.raises(TypeError, match="ndarray"):
        ts.RBFHead().fit(np.eye(4), np.arange(4) % 2)


def test_float64_log_polar_layer_accepts_float32_images():
    assert_close(ts.LogPolar(8, 8, learnable=True).double()(IMAGES), ts.LogPolar(8, 8)(IMAGES))


def test_gray_preserves_single_channel_images():
    gray_images = IMAGES[:, :1]
    assert torch.equal(functional.gray(gray_images), gray_images)


def test_gray_rejects_two_channel_images():
    with pytest.raises(ts.InputError, match="C = 1 or 3"):
        functional.gray(IMAGES[:, :2])


def test_quaternion_modulus_does_not_overflow_float16():
    assert functional.quaternion_modulus(torch.full((4,), 300.0).half()) == 600


@pytest.mark.parametrize(
    "create_module", [ts.HermiteSignature, ts.InvariantSignature, lambda: ts.QuaternionMoments(2, 2)]
)
def test_color_modules_reject_five_channel_images(create_module):
    with pytest.raises(ts.InputError, match="needs gray or RGB"):
        create_module()(torch.rand(5, 32, 32))


@pytest.mark.parametrize("layer", [ts.HermiteTransform(3), ts.LBPHistogram(16, 4, window=3, stride=1, padding="same")])
def test_out_channels_matches_output_for_input_smaller_than_kernel(layer):
    assert layer(torch.rand(2, 5, 3, 3)).shape == (2, layer.out_channels(5), 3, 3)


@pytest.mark.parametrize("image_size", [288, 289, 512])
def test_ring_pool_does_not_overflow_float16(image_size):
    white_image = torch.ones(1, image_size, image_size)
    layer = ts.HilbertRingPool(1)
    assert_close(layer(white_image.half()).float(), layer(white_image), rtol=1e-3, atol=0)
