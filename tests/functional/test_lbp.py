import itertools
import math
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage import data
from skimage.feature import local_binary_pattern
from torch.nn import functional as F
from torch.testing import assert_close

import torchsig as ts
from tests.functional.support import compute_squared_error, run_adam
from torchsig.functional import lbp_histogram, lbp_labels, patterns


class Circle(NamedTuple):
    point_count: int
    radius: float


RGB_IMAGE = torch.from_numpy(data.astronaut()[:120, 150:280]).permute(2, 0, 1)
SKIMAGE_METHODS = {"none": "default", "u2": "nri_uniform", "ri": "ror", "riu2": "uniform"}
MAPPINGS = [*SKIMAGE_METHODS, "fourier"]
CIRCLES = [Circle(4, 1), Circle(8, 1), Circle(8, 2.5), Circle(12, 1.5), Circle(16, 2)]

pytestmark = pytest.mark.filterwarnings("ignore:Applying `local_binary_pattern`")


def compute_skimage_labels(plane, circle, mapping):
    """Return scikit-image's labels of the interior pixels, with the `ri` codes converted to bin indices."""
    point_count, radius = circle
    margin = math.ceil(radius)
    all_labels = local_binary_pattern(plane, point_count, radius, SKIMAGE_METHODS[mapping])
    labels = all_labels[margin:-margin, margin:-margin]
    if mapping != "ri":
        return labels
    codes = np.arange(2**point_count)
    bit_mask = 2**point_count - 1
    rotated_codes = [(codes >> shift | codes << (point_count - shift)) & bit_mask for shift in range(point_count)]
    return np.searchsorted(np.unique(np.min(rotated_codes, axis=0)), labels)


def compute_sample_coordinates(rows, columns, circle):
    """Return the rows and the columns of the samples around pixels (pixel_count, 1), each as (pixel_count, P)."""
    angles = 2 * np.pi * np.arange(circle.point_count) / circle.point_count
    return rows - circle.radius * np.sin(angles), columns + circle.radius * np.cos(angles)


@pytest.mark.parametrize(
    ("circle", "mapping"),
    [
        *itertools.product(CIRCLES, SKIMAGE_METHODS),
        (Circle(24, 3), "u2"),
        (Circle(24, 3), "riu2"),
        (Circle(64, 8), "u2"),
    ],
)
def test_lbp_labels_and_histogram_match_skimage(circle, mapping):
    image = torch.rand(1, 50, 61, dtype=torch.float64)
    labels = lbp_labels(image, *circle, mapping)
    histogram = lbp_histogram(image, *circle, mapping)[0]
    expected_labels = compute_skimage_labels(image[0].numpy(), circle, mapping)
    mismatch_fraction = (labels[0].numpy() != expected_labels).mean()
    assert mismatch_fraction < 2e-3
    assert_close(histogram, labels.flatten().bincount(minlength=len(histogram)).double() / labels.numel())


@pytest.mark.parametrize("circle", [*CIRCLES, Circle(24, 3), Circle(5, 0.7)])
def test_lbp_labels_are_identical_for_every_dtype(circle):
    expected = lbp_labels(RGB_IMAGE, *circle)
    for image in (RGB_IMAGE / 255, RGB_IMAGE * (1 / 255), RGB_IMAGE.double() / 255, (RGB_IMAGE / 255).double()):
        assert torch.equal(lbp_labels(image, *circle), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("circle", [Circle(8, 1), Circle(16, 2), Circle(24, 3)])
def test_constant_image_sets_every_bit(dtype, circle):
    intensities = torch.cat([torch.arange(256, dtype=dtype) / 255, torch.randn(50, dtype=dtype)])
    histograms = lbp_histogram(intensities[:, None, None].expand(-1, 9, 9), *circle, "riu2")
    all_bits_set_fractions = histograms[:, circle.point_count]
    assert (all_bits_set_fractions == 1).all()


def test_lbp_labels_do_not_overflow_at_maximum_contrast():
    images = 255 * torch.randint(2, (4, 30, 30), dtype=torch.uint8)
    assert torch.equal(lbp_labels(images, mapping="none"), lbp_labels(images / 255, mapping="none"))


@pytest.mark.parametrize(
    ("point_count", "mapping", "expected_bin_count"),
    [
        (8, "none", 256),
        (8, "u2", 59),
        (8, "ri", 36),
        (8, "riu2", 10),
        (8, "fourier", 38),
        (16, "u2", 243),
        (24, "u2", 555),
        (16, "riu2", 18),
        (24, "riu2", 26),
    ],
)
def test_bin_count_is_independent_of_image(point_count, mapping, expected_bin_count):
    layer = ts.LBPHistogram(point_count, point_count / 8, mapping)
    assert layer.bins == expected_bin_count
    assert layer(torch.zeros(2, 9, 9)).shape == (2, expected_bin_count)
    assert layer(RGB_IMAGE[:2]).shape == (2, expected_bin_count)


@given(
    mapping=st.sampled_from(["ri", "riu2", "fourier"]),
    circle=st.sampled_from(CIRCLES),
    rotation_count=st.integers(1, 3),
)
def test_rotation_invariant_mappings_are_invariant_to_rot90(mapping, circle, rotation_count):
    rotated_image = RGB_IMAGE.rot90(rotation_count, (1, 2))
    assert_close(lbp_histogram(rotated_image, *circle, mapping), lbp_histogram(RGB_IMAGE, *circle, mapping))


def test_fourier_mapping_matches_dft_of_u2_histogram():
    u2_histogram = lbp_histogram(RGB_IMAGE)[0].numpy()
    # Bins 1 to 56 are 7 run lengths with 8 rotations each. The other three bins are rotation invariant.
    rotation_bins = u2_histogram[1:57].reshape(7, 8)
    invariant_bins = u2_histogram[[0, 57, 58]]
    magnitudes = np.abs(np.fft.rfft(rotation_bins))
    expected = np.concatenate([magnitudes.ravel(), invariant_bins])
    actual = lbp_histogram(RGB_IMAGE, mapping="fourier")[0]
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_soft_histogram_matches_mean_product_of_sigmoids():
    image = torch.rand(1, 9, 10, dtype=torch.float64)
    circle = Circle(8, 2)
    rows, columns = np.mgrid[2:7, 2:8].reshape(2, -1, 1)
    samples = ndimage.map_coordinates(image[0], compute_sample_coordinates(rows, columns, circle), order=1)
    center_values = image.numpy()[0, rows, columns]
    bit_probabilities = 1 / (1 + np.exp((center_values - samples) / 0.1))
    code_bits = (np.arange(256)[:, None, None] >> np.arange(8)) & 1
    expected = np.where(code_bits, bit_probabilities, 1 - bit_probabilities).prod(-1).mean(-1)
    actual = lbp_histogram(image, *circle, "none", soft=True, temperature=0.1)[0]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_soft_histogram_of_linear_ramp_matches_closed_form():
    ramp = torch.arange(6.0).expand(1, 6, 6) / 10
    bit_probabilities = torch.sigmoid(torch.cos(torch.arange(8) * torch.pi / 4))
    histogram = lbp_histogram(ramp, mapping="none", soft=True, temperature=0.1)[0]
    assert histogram[255].item() == pytest.approx(bit_probabilities.prod().item(), rel=1e-3)


@pytest.mark.parametrize(
    ("circle", "mapping"), [*itertools.product([Circle(8, 1), Circle(12, 2)], MAPPINGS), (Circle(24, 3), "u2")]
)
def test_soft_histogram_equals_exact_histogram_at_low_temperature(circle, mapping):
    image = torch.rand(2, 20, 20, dtype=torch.float64)
    soft_histogram = lbp_histogram(image, *circle, mapping, soft=True, temperature=1e-8)
    assert_close(soft_histogram, lbp_histogram(image, *circle, mapping), atol=1e-5, rtol=0)


def compute_surrogate_loss(image, circle, temperature, code_weights):
    """Return a loss on an image (1, 9, 10) that sums over the bits, with one bit soft and the others exact."""
    rows, columns = np.mgrid[2:7, 2:8].reshape(2, -1, 1)
    sample_rows, sample_columns = compute_sample_coordinates(rows, columns, circle)
    normalized_grid = torch.from_numpy(np.stack([sample_columns / 4.5, sample_rows / 4], -1) - 1)
    samples = F.grid_sample(image[None], normalized_grid[None], align_corners=True)[0, 0]
    center_values = image[0, rows, columns]
    logits = (samples - center_values) / temperature
    bit_masks = 1 << torch.arange(circle.point_count)
    codes = ((logits >= 0) * bit_masks).sum(1, keepdim=True)
    weight_differences = code_weights[codes | bit_masks] - code_weights[codes & ~bit_masks]
    return (logits.sigmoid() * weight_differences).sum(1).mean()


@pytest.mark.parametrize(("point_count", "mapping"), [(4, "none"), (8, "u2"), (10, "ri"), (9, "u2"), (12, "riu2")])
@pytest.mark.parametrize("learnable", [False, True])
def test_exact_histogram_gradient_matches_per_bit_surrogate(point_count, mapping, learnable):
    image = torch.rand(1, 9, 10).double().requires_grad_()
    circle = Circle(point_count, 2)
    fixed_layer = ts.LBPHistogram(*circle, mapping, temperature=0.1)
    histogram = ts.LBPHistogram(*circle, mapping, temperature=0.1, learnable=learnable)(image)
    assert torch.equal(histogram, fixed_layer(image.detach()))

    bin_weights = torch.randn(fixed_layer.bins).double()
    code_weights = bin_weights[patterns.build_code_bin_table(point_count, mapping)]
    actual_gradient = torch.autograd.grad(histogram @ bin_weights, image)
    expected_gradient = torch.autograd.grad(compute_surrogate_loss(image, circle, 0.1, code_weights), image)
    assert_close(actual_gradient, expected_gradient, rtol=0, atol=1e-3)


@pytest.mark.parametrize("point_count", [9, 24, 64])
def test_flip_keys_map_to_labels_of_flipped_patterns(point_count):
    run_lengths, run_offsets = torch.randint(point_count + 1, (2, 3, 1, 500))
    runs = (torch.arange(point_count)[:, None] + run_offsets) % point_count < run_lengths
    random_bits = torch.rand(point_count, 500) < 0.5
    bits = torch.cat([runs[0], runs[0] ^ runs[1], runs[0] ^ runs[1] ^ runs[2], random_bits], dim=1)
    # Column 0 flips no bit, and column `1 + p` flips bit `p`.
    flip_masks = torch.eye(point_count + 1, dtype=torch.bool)[1:, :, None]
    flipped_bits = bits[:, None] ^ flip_masks
    expected = patterns.compute_uniform_label(*patterns.compute_run_statistics(flipped_bits.long()), point_count)
    key_labels = patterns.build_key_label_table(point_count)
    actual = key_labels[patterns.compute_flip_keys(bits.byte())]
    assert np.array_equal(actual, expected)


def test_gradient_descent_on_image_reduces_exact_histogram_error():
    target = lbp_histogram(RGB_IMAGE[:1, :48, :48])
    image = (0.5 + 0.02 * torch.randn(1, 48, 48)).requires_grad_()
    initial_error = (lbp_histogram(image) - target).norm()
    run_adam([image], lambda: compute_squared_error(lbp_histogram(image), target), step_count=100, lr=0.002)
    assert (lbp_histogram(image) - target).norm() < initial_error / 5


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("circle", [Circle(8, 1), Circle(12, 2.5)])
def test_rectangular_mask_matches_crop_in_value_and_gradient(soft, circle):
    image = (RGB_IMAGE / 255).requires_grad_()
    mask = torch.zeros(1, 120, 130, dtype=torch.bool)
    mask[:, 20:70, :45] = True
    masked_histogram = lbp_histogram(image, *circle, soft=soft, mask=mask)
    cropped_histogram = lbp_histogram(image[:, 20:70, :45], *circle, soft=soft)
    assert_close(masked_histogram, cropped_histogram)
    masked_gradient = torch.autograd.grad(masked_histogram.square().sum(), image)
    cropped_gradient = torch.autograd.grad(cropped_histogram.square().sum(), image)
    assert_close(masked_gradient, cropped_gradient, rtol=1e-3, atol=1e-6)


def test_window_histogram_is_zero_if_no_circle_is_inside_mask():
    mask = torch.zeros(1, 120, 130, dtype=torch.bool)
    mask[:, :2] = True
    mask[:, 70:, 70:] = True
    window_sums = lbp_histogram(RGB_IMAGE[:1], window=59, mask=mask).sum(0)
    assert_close(window_sums, torch.tensor([[0.0, 0.0], [0.0, 1.0]]))


@given(window=st.integers(1, 7), stride=st.integers(1, 7), padding=st.integers(0, 3), soft=st.booleans())
def test_window_histograms_match_patch_histograms(window, stride, padding, soft):
    image = RGB_IMAGE[:2, :19, :23] / 255
    actual = lbp_histogram(image, soft=soft, window=window, stride=stride, padding=padding)
    patch_size = window + 2
    padded_image = F.pad(image, (padding, padding, padding, padding), "reflect")
    patches = padded_image.unfold(1, patch_size, stride).unfold(2, patch_size, stride)
    patch_histograms = lbp_histogram(patches.reshape(-1, 1, patch_size, patch_size), soft=soft)
    expected = patch_histograms.view(*patches.shape[:3], 59).movedim(-1, 1).flatten(0, 1)
    assert_close(actual, expected)


@pytest.mark.parametrize("window", [1, 4, 5])
def test_same_padding_preserves_spatial_size(window):
    assert lbp_histogram(RGB_IMAGE, mapping="riu2", window=window, stride=1, padding="same").shape == (30, 120, 130)


def test_learnable_temperature_converges_to_target():
    image = RGB_IMAGE[:1, :30, :30]
    target = lbp_histogram(image, soft=True, temperature=0.004)
    layer = ts.LBPHistogram(soft=True, learnable=True)
    run_adam(layer.parameters(), lambda: compute_squared_error(layer(image), target), step_count=120, lr=0.05)
    assert layer.temperature.item() == pytest.approx(0.004, rel=0.02)


@pytest.mark.parametrize(
    "options", [{"points": 10**6}, {"points": 32, "mapping": "none"}, {"radius": 0}, {"mapping": "x"}, {"window": 0}]
)
def test_lbp_histogram_rejects_invalid_options(options):
    with pytest.raises(ts.InputError):
        ts.LBPHistogram(**options)(RGB_IMAGE)


def test_lbp_histogram_rejects_image_smaller_than_circle():
    with pytest.raises(ts.InputError, match=r"H, W >= 7, got \(1, 6, 20\)"):
        lbp_histogram(torch.rand(1, 6, 20), points=24, radius=3)


@pytest.mark.parametrize("soft", [False, True])
@pytest.mark.parametrize("circle", [Circle(8, 1), Circle(12, 2.5)])
def test_histogram_computed_in_strips_matches_single_window(soft, circle):
    image_size = 430
    images = torch.rand(1, 1, image_size, image_size, requires_grad=True)

    def compute_histogram_and_gradient(window):
        histogram = lbp_histogram(images, *circle, "riu2", soft, temperature=0.1, window=window).flatten()
        (gradient,) = torch.autograd.grad(histogram @ torch.arange(len(histogram)).cos(), images)
        return histogram, gradient * image_size**2

    actual = compute_histogram_and_gradient(window=None)
    expected = compute_histogram_and_gradient(window=image_size - 2 * math.ceil(circle.radius))
    assert_close(actual, expected, rtol=1e-3, atol=1e-4)
