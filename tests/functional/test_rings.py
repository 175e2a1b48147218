import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage import transform
from torch.nn import functional as F

import torchsig as ts
from tests.functional.support import compute_relative_error, convert_to_image_tensor, load_blurred_image, run_adam
from torchsig.functional import hilbert_ring_pool, ring_radii

BLURRED_IMAGE = load_blurred_image()


@pytest.mark.parametrize(("center_mode", "center_row"), [("image", 31.5), ("spectrum", 32)])
def test_ring_pool_matches_pixel_sum(center_mode, center_row):
    image = BLURRED_IMAGE[:64, :81]
    row_offsets, column_offsets = np.indices(image.shape) - np.reshape((center_row, 40), (2, 1, 1))
    pixel_radii = np.hypot(row_offsets, column_offsets)
    angles = np.arctan2(row_offsets, column_offsets)
    outer_radii = np.array([0.3, 0.6]) * (63 - center_row + 0.5)
    disc_weights = 1 / (1 + np.exp((pixel_radii - outer_radii[:, None, None]) / 1.5))
    ring_weights = np.diff(disc_weights, axis=0, prepend=0)
    expected = np.empty((2, 3))
    for harmonic in range(3):
        angular_weights = np.exp(1j * harmonic * angles)
        if harmonic > 0:
            angular_weights[pixel_radii == 0] = 0
        expected[:, harmonic] = np.abs((ring_weights * image * angular_weights).sum((1, 2)))
    (actual,) = hilbert_ring_pool(
        convert_to_image_tensor(image), torch.tensor([0.3, 0.6]), order=2, softness=1.5, centre=center_mode
    )
    np.testing.assert_allclose(actual, expected, rtol=0.02, atol=0.3)


@given(angle=st.floats(0, 360), spacing=st.sampled_from(["linear", "log"]))
def test_ring_pool_is_rotation_invariant(angle, spacing):
    layer = ts.HilbertRingPool(8, 3, spacing)
    rotated_image = transform.rotate(BLURRED_IMAGE, angle, order=3, mode="edge")
    actual = layer(convert_to_image_tensor(rotated_image))
    expected = layer(convert_to_image_tensor(BLURRED_IMAGE))
    nonzero_harmonics = slice(1, None)
    assert compute_relative_error(actual[..., nonzero_harmonics], expected[..., nonzero_harmonics]) < 0.01


def test_learnable_radii_converge_to_target():
    images = torch.rand(4, 1, 48, 48)
    target = hilbert_ring_pool(images, torch.tensor([0.45, 0.6, 0.9]))
    layer = ts.HilbertRingPool(3, learnable=True)
    run_adam(layer.parameters(), lambda: F.mse_loss(layer(images), target), step_count=300, lr=0.1)
    assert layer.radii.tolist() == pytest.approx([0.45, 0.6, 0.9], abs=0.01)


def test_learnable_radii_are_sorted_within_unit_interval():
    layer = ts.HilbertRingPool(3, learnable=True)
    layer.log_widths.data.normal_(std=50)
    assert (layer.radii.diff(prepend=torch.zeros(1), append=torch.tensor([1.000001])) >= 0).all()


def test_ring_radii_match_spacing_formulas():
    assert ring_radii(4).tolist() == [0.25, 0.5, 0.75, 1]
    assert ring_radii(5, "log").tolist() == pytest.approx([1 / 16, 1 / 8, 1 / 4, 1 / 2, 1])


@pytest.mark.parametrize("options", [{"rings": 0}, {"order": 10**6}])
def test_ring_pool_rejects_invalid_options(options):
    with pytest.raises(ts.InputError):
        ts.HilbertRingPool(**options)(torch.rand(1, 32, 32))
