"""HermiteSignature and RadialSignature, compared with reference implementations."""

import runpy

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage
from skimage import data
from torch.testing import assert_close

import torchsig as ts
from benchmarks.baseline import ReferenceSignature
from torchsig.functional import fft_magnitude, gray, hermite_transform, lbp_histogram
from torchsig.functional.signature import compute_signature_rings

TISSUE_IMAGE = torch.from_numpy(data.immunohistochemistry()).permute(2, 0, 1)
# Each of the four channels has 52 ring sums, followed by 59 LBP bins.
SIGNATURE_SHAPE = (4, 111)
RING_COLUMNS = slice(0, 52)
LBP_COLUMNS = slice(52, None)
GRID_SIZE = 320
GRID_RADIUS = GRID_SIZE // 2
BAND_COUNT = 26


def compute_reference_rings(plane):
    """Return the 52 ring sums of ``plane`` ``(H, W)``, computed step by step with NumPy and SciPy."""
    height, width = plane.shape
    angles, radii = np.meshgrid(
        np.linspace(0, 2 * np.pi, GRID_SIZE, endpoint=False),
        np.geomspace(1, GRID_RADIUS - 1, GRID_SIZE, endpoint=False),
        indexing="ij",
    )
    coordinates = [radii * np.sin(angles) * height / GRID_SIZE, radii * np.cos(angles) * width / GRID_SIZE]
    spectrum = fft_magnitude(plane[None], shift=False)[0]
    log_polar_spectrum = ndimage.map_coordinates(spectrum, coordinates, order=1, mode="grid-wrap")
    mellin_magnitude = fft_magnitude(torch.tensor(log_polar_spectrum)[None])[0].numpy()

    row_offsets, column_offsets = np.ogrid[-GRID_RADIUS:GRID_RADIUS, -GRID_RADIUS:GRID_RADIUS]
    distances = np.hypot(row_offsets, column_offsets)
    ring_sums = np.zeros((2, BAND_COUNT))
    for phase_index, phase in enumerate((0, np.pi / 2)):
        for band_index in range(BAND_COUNT):
            inner_radius = 2 * np.pi * band_index - phase
            ring_mask = (distances > inner_radius) & (distances < inner_radius + np.pi) & (distances <= GRID_RADIUS)
            ring_sums[phase_index, band_index] = mellin_magnitude[ring_mask].sum()
    return (ring_sums / ring_sums.max(1, keepdims=True)).ravel()


@pytest.mark.parametrize("descriptor", [ts.HermiteSignature(), ts.RadialSignature()], ids=["hermite", "radial"])
def test_signature_matches_reference_on_real_images(shared_directory, descriptor):
    compute_reference = runpy.run_path(str(shared_directory / "reference.py"))["signature"]
    for directory in ("ham10000/images", "breakhis/images", "outex_tc10/train/03"):
        for path in sorted((shared_directory / "data" / directory).iterdir())[:2]:
            image = np.array(Image.open(path).convert("RGB").resize((320, 320)))
            expected = compute_reference(image, hermite=isinstance(descriptor, ts.HermiteSignature))
            actual = descriptor(torch.from_numpy(image).permute(2, 0, 1)).numpy()
            error = np.abs(actual - expected).reshape(SIGNATURE_SHAPE)
            assert error[:, RING_COLUMNS].max() < 1e-5
            rgb_lbp_error = error[:3, LBP_COLUMNS]
            assert rgb_lbp_error.max() < 1e-3
            gray_lbp_error = error[3, LBP_COLUMNS]
            assert gray_lbp_error.max() < 1e-2


def test_signature_matches_benchmark_baseline():
    image = TISSUE_IMAGE[:, :320, :320]
    expected = ReferenceSignature()(image.permute(1, 2, 0).numpy())
    error = np.abs(ts.HermiteSignature()(image).numpy() - expected).reshape(SIGNATURE_SHAPE)
    assert error[:, RING_COLUMNS].max() < 1e-5
    assert error[:, LBP_COLUMNS].max() < 1e-2


@pytest.mark.parametrize(("height", "width"), [(320, 320), (97, 150), (64, 33)])
@pytest.mark.parametrize("sigma", [None, 2.0, 3.0])
def test_rings_match_unfused_reference_at_any_size(height, width, sigma):
    image = TISSUE_IMAGE[:, :height, :width].double() / 255
    planes = torch.cat([image, gray(image)])
    if sigma is not None:
        planes = hermite_transform(planes, (1, 1), sigma, padding_mode="circular", radius=16)
    rings = compute_signature_rings(image[None], sigma)[0]
    for actual, plane in zip(rings, planes, strict=True):
        np.testing.assert_allclose(actual, compute_reference_rings(plane), atol=1e-6)


def test_feature_names_match_feature_order():
    descriptor = ts.HermiteSignature()
    image = TISSUE_IMAGE[:, :60, :70]
    features = dict(zip(descriptor.feature_names, descriptor(image), strict=True))
    green_histogram = lbp_histogram(image)[1]
    assert features["green/lbp/17"] == green_histogram[17]
    (channel_rings,) = compute_signature_rings(image[None].float(), 2.0)
    gray_cosine_rings = channel_rings[3, BAND_COUNT:]
    assert features["gray/cos/3"] == gray_cosine_rings[3]


@pytest.mark.parametrize(("height", "width"), [(320, 320), (97, 151)])
def test_hermite_rings_are_zero_for_constant_and_striped_images(height, width):
    constant_image = torch.full((3, height, width), 131, dtype=torch.uint8)
    striped_image = TISSUE_IMAGE[:, :1, :width].expand(3, height, width)
    features = ts.HermiteSignature()(torch.stack([constant_image, striped_image]))
    ring_features = features.view(2, *SIGNATURE_SHAPE)[..., RING_COLUMNS]
    assert not ring_features.any()


def test_rings_distinguish_single_level_impulse_from_rounding_error():
    image = torch.full((3, 320, 320), 254, dtype=torch.uint8)
    image[:, 100, 100] = 255
    red_sine_rings = ts.HermiteSignature()(image)[:BAND_COUNT]
    assert red_sine_rings.max() == pytest.approx(1)


def test_rings_pass_gradcheck():
    images = torch.rand(1, 3, 12, 11, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(compute_signature_rings, (images, 2.0), fast_mode=True, atol=1e-4)


def test_compiled_signature_matches_eager():
    images = torch.stack(TISSUE_IMAGE[:, :128, :64].split(64, dim=1))
    descriptor = ts.HermiteSignature()
    expected = descriptor(images)
    descriptor.compile(backend="aot_eager", fullgraph=True)
    assert_close(descriptor(images), expected)


def test_features_of_uint8_images_support_backward_in_next_layer():
    linear = torch.nn.Linear(ts.HermiteSignature().out_features, 1)
    linear(ts.HermiteSignature()(TISSUE_IMAGE[:, :32, :32])).backward()
    assert linear.weight.grad.any()
