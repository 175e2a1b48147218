import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage import data
from skimage.feature import graycomatrix, graycoprops
from torch.testing import assert_close

import torchsig as ts
from tests.functional.support import compute_squared_error, run_adam
from torchsig.functional import cooccurrence_matrix, haralick_statistics
from torchsig.functional.haralick import HARALICK_STATISTIC_NAMES
from torchsig.model.migration import deserialize_legacy_module
from torchsig.model.serialization import deserialize_module, serialize_module

RGB_IMAGE = torch.from_numpy(data.astronaut()[:60, 150:220]).permute(2, 0, 1)
ANGLES_RADIANS = np.arange(4) * np.pi / 4
SKIMAGE_PROPERTY_NAMES = {
    "angular_second_moment": "ASM",
    "contrast": "contrast",
    "correlation": "correlation",
    "variance": "variance",
    "inverse_difference_moment": "homogeneity",
}


def compute_skimage_matrices(plane, levels, distances, mask):
    """Compute reference matrices (D, 4, L, L). Pixels outside `mask` map to a sentinel level, which is removed."""
    quantized_plane = plane.numpy().astype(int) * levels // 256
    if mask is not None:
        quantized_plane = np.where(mask, quantized_plane, levels)
    counts_with_sentinel = graycomatrix(quantized_plane, distances, ANGLES_RADIANS, levels + 1, symmetric=True)
    counts = counts_with_sentinel[:-1, :-1]
    return torch.from_numpy(counts / counts.sum((0, 1))).permute(2, 3, 0, 1)


@given(
    levels=st.sampled_from([2, 7, 16, 100, 256]),
    distances=st.lists(st.integers(1, 9), min_size=1, max_size=3, unique=True),
    use_mask=st.booleans(),
)
def test_cooccurrence_matrix_matches_skimage_for_every_dtype(levels, distances, use_mask):
    mask = torch.rand(60, 70) < 0.8 if use_mask else None
    expected = torch.stack([compute_skimage_matrices(plane, levels, distances, mask) for plane in RGB_IMAGE])
    for image in (RGB_IMAGE, RGB_IMAGE / 255, RGB_IMAGE * (1 / 255), RGB_IMAGE.double() / 255):
        assert_close(cooccurrence_matrix(image, levels, distances, mask=mask).double(), expected, atol=1e-7, rtol=0)


def test_cooccurrence_matrix_matches_skimage_on_large_plane():
    plane = torch.from_numpy(data.gravel()[:150, :160])
    mask = torch.rand(150, 160) < 0.9
    expected = compute_skimage_matrices(plane, 16, [1, 5], mask)
    (actual,) = cooccurrence_matrix(plane[None], 16, [1, 5], mask=mask)
    assert_close(actual.double(), expected, atol=1e-7, rtol=0)


def test_cooccurrence_matrix_clamps_out_of_range_values():
    image = torch.randn(2, 12, 12)
    assert torch.equal(cooccurrence_matrix(image), cooccurrence_matrix(image.clamp(0, 1)))


def test_cooccurrence_matrix_propagates_nan_within_channel():
    image = torch.randn(2, 12, 12)
    image[0, 3, 3] = torch.nan
    is_nan = cooccurrence_matrix(image).isnan()
    assert is_nan[0].all()
    assert not is_nan[1].any()


def test_soft_matrix_equals_exact_matrix_at_low_temperature():
    image = torch.rand(2, 20, 20).double()
    mask = torch.rand(1, 20, 20)
    soft_matrix = cooccurrence_matrix(image, 8, [1, 3], soft=True, temperature=1e-9, mask=mask)
    assert_close(soft_matrix, cooccurrence_matrix(image, 8, [1, 3], mask=mask), atol=1e-6, rtol=0)


def test_surrogate_gradient_preserves_values_and_approximates_soft_gradient():
    image = torch.rand(1, 40, 40, requires_grad=True)
    grad_output = torch.randn(1, 1, 4, 16, 16).cumsum(-1).cumsum(-2)
    exact_matrix = cooccurrence_matrix(image, temperature=0.1)
    soft_matrix = cooccurrence_matrix(image, soft=True, temperature=0.1)
    assert torch.equal(exact_matrix, cooccurrence_matrix(image.detach()))
    (surrogate_gradient,) = torch.autograd.grad(exact_matrix, image, grad_output)
    (soft_gradient,) = torch.autograd.grad(soft_matrix, image, grad_output)
    assert (surrogate_gradient - soft_gradient).norm() < 0.15 * soft_gradient.norm()


@pytest.mark.parametrize(
    "module", [ts.CooccurrenceMatrix(), ts.HaralickDescriptor(channels=1)], ids=["matrix", "haralick"]
)
def test_gradient_descent_on_image_reduces_feature_error(module):
    target = module(RGB_IMAGE[:1])
    image = torch.rand(1, 60, 70, requires_grad=True)
    initial_error = (module(image) - target).norm()
    run_adam([image], lambda: compute_squared_error(module(image), target), step_count=100, lr=0.02)
    assert (module(image) - target).norm() < initial_error / 3


def test_haralick_statistics_match_skimage():
    matrices = cooccurrence_matrix(RGB_IMAGE[:1].double() / 255, 32, [1, 4])[0]
    statistics = dict(zip(HARALICK_STATISTIC_NAMES, haralick_statistics(matrices).unbind(-1), strict=True))
    for statistic_name, property_name in SKIMAGE_PROPERTY_NAMES.items():
        expected = graycoprops(matrices.permute(2, 3, 0, 1).numpy(), property_name)
        np.testing.assert_allclose(statistics[statistic_name], expected)


@pytest.mark.parametrize(
    "image",
    [RGB_IMAGE[:1], torch.full((1, 9, 9), 250).byte(), torch.randint(256, (1, 5, 6)).byte()],
    ids=["natural", "constant", "random"],
)
def test_haralick_descriptor_matches_mahotas(image):
    mahotas_texture = pytest.importorskip("mahotas.features.texture")
    quantized_plane = image[0].numpy() // 16
    matrices = [
        mahotas_texture.cooccurence(quantized_plane, direction, np.zeros((16, 16), np.int32), distance=2)
        for direction in range(4)
    ]
    expected = mahotas_texture.haralick_features(matrices)
    options = {"distances": [2], "channels": 1, "level_range": "full", "convention": "mahotas"}
    per_angle_features = ts.HaralickDescriptor(average=False, **options)(image)
    averaged_features = ts.HaralickDescriptor(average=True, **options)(image)
    np.testing.assert_allclose(per_angle_features.view(4, 13), expected, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(averaged_features, expected.mean(0), rtol=1e-4, atol=1e-5)


def test_legacy_description_keeps_its_levels_offsets_and_statistics():
    options = {"levels": 8, "distances": [3], "average": False, "channels": ["gray"]}
    description = {"class": "Concat", "options": {"descriptors": [{"class": "HaralickDescriptor", "options": options}]}}
    expected = haralick_statistics(compute_skimage_matrices(RGB_IMAGE[0], 8, [3], None), "mahotas").flatten().float()
    descriptor = deserialize_legacy_module(description)
    for module in (descriptor, deserialize_module(serialize_module(descriptor))):
        assert_close(module(RGB_IMAGE[:1]), expected, rtol=1e-4, atol=1e-5)


def test_haralick_descriptor_matches_ibsi_digital_phantom():
    # The four slices of IBSI's digital phantom, with 0 outside its mask, and its reference values for "2D, averaged".
    slices = [
        "14411 14611 41641 44641",
        "14411 11611 01311 44611",
        "14400 11111 11011 11611",
        "14400 11111 11111 11611",
    ]
    phantom = torch.tensor([[[list(map(int, row)) for row in rows.split()]] for rows in slices], dtype=torch.uint8)
    expected = [0.368, 5.28, -0.0121, 2.69, 0.619, 4.28, 5.47, 1.6, 2.05, 2.9, 1.4, -0.155, 0.487]
    descriptor = ts.HaralickDescriptor(channels=1, bin_width=1, value_ranges=[[0, 255]])
    actual = descriptor(phantom, phantom > 0).mean(0)
    assert [float(f"{value:.3g}") for value in actual] == expected


def test_haralick_directions_match_the_example_in_the_paper():
    image = torch.tensor([[[0, 0, 1, 1], [0, 0, 1, 1], [0, 2, 2, 2], [2, 2, 3, 3]]], dtype=torch.uint8)
    matrices_by_angle = {
        0: [[4, 2, 1, 0], [2, 4, 0, 0], [1, 0, 6, 1], [0, 0, 1, 2]],
        45: [[4, 1, 0, 0], [1, 2, 2, 0], [0, 2, 4, 1], [0, 0, 1, 0]],
        90: [[6, 0, 2, 0], [0, 4, 2, 0], [2, 2, 2, 2], [0, 0, 2, 0]],
        135: [[2, 1, 3, 0], [1, 2, 1, 0], [3, 1, 0, 2], [0, 0, 2, 0]],
    }
    descriptor = ts.HaralickDescriptor(4, average=False, channels=1)
    features = dict(zip(descriptor.feature_names, descriptor(image).tolist(), strict=True))
    squared_differences = np.subtract.outer(range(4), range(4)) ** 2
    for angle, counts in matrices_by_angle.items():
        expected = np.average(squared_differences, weights=counts)
        assert features[f"gray/haralick/1/{angle}/contrast"] == pytest.approx(expected)


@pytest.mark.parametrize("white_level", [255, 4095, 65535, 13.7, 1e18])
@pytest.mark.parametrize(("level_range", "bin_width"), [("region", None), ("region", 2), ("full", 2)])
def test_sparse_counts_have_ibsi_levels_in_any_normalization(white_level, level_range, bin_width):
    counts = torch.poisson(torch.full((1, 12, 12), 0.7)).long() + 100
    counts[0, 0, :2] = torch.tensor([108, 250])
    mask = counts < 250
    origin = 100 if level_range == "region" else 0
    levels = (counts - origin) // bin_width if bin_width else (64 * (counts - origin) // 8).clamp_max(63)
    expected = cooccurrence_matrix((4 * levels * mask).byte(), 64, mask=mask)
    descriptor = ts.HaralickDescriptor(64, channels=1, level_range=level_range, bin_width=bin_width)
    descriptor.set_value_ranges([[0, white_level]])
    assert_close(descriptor.compute_matrices(counts / white_level, mask), expected)


@pytest.mark.parametrize(
    ("option_name", "invalid_value"),
    [
        ("levels", 1),
        ("levels", 257),
        ("distances", 1),
        ("distances", []),
        ("distances", [1.5]),
        ("distances", [1, 1]),
        ("level_range", "image"),
        ("bin_width", 0),
        ("metric", "manhattan"),
    ],
)
def test_cooccurrence_error_names_invalid_option(option_name, invalid_value):
    with pytest.raises(ts.InputError, match=option_name):
        ts.CooccurrenceMatrix(**{option_name: invalid_value})
