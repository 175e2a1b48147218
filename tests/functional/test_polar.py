import numpy as np
import pytest
import torch
from skimage import filters, transform
from torch.nn import functional as F
from torch.testing import assert_close

import torchsig as ts
from tests.functional.support import compute_relative_error, convert_to_image_tensor, load_blurred_image, run_adam
from torchsig.functional import log_polar, mellin_magnitude

BLURRED_IMAGE = load_blurred_image()


def draw_spiral(scale, rotation):
    """Return an image (1, 201, 201) of a logarithmic spiral with a Gaussian envelope on the log radius."""
    rows, columns = np.indices((201, 201)) - 100
    log_radii = np.log(np.hypot(rows, columns) / scale + 1e-9)
    angles = np.arctan2(rows, columns) + rotation
    envelope = np.exp(-(((log_radii - 3) / 0.3) ** 2))
    return convert_to_image_tensor(envelope * (1 + np.cos(3 * angles + 4 * log_radii)))


@pytest.mark.parametrize("max_radius", [50, 90])
def test_log_polar_matches_skimage(max_radius):
    image = BLURRED_IMAGE[:, :120]
    expected = transform.warp_polar(image, radius=max_radius, output_shape=(36, 20), scaling="log", clip=False)
    actual = log_polar(convert_to_image_tensor(image), angles=36, radii=20, max_radius=max_radius)[0]
    np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_counterclockwise_rotation_shifts_log_polar_rows_up():
    rotated_image = transform.rotate(BLURRED_IMAGE, 30, order=3)
    original_samples = log_polar(convert_to_image_tensor(BLURRED_IMAGE), angles=120, radii=40)
    rotated_samples = log_polar(convert_to_image_tensor(rotated_image), angles=120, radii=40)
    assert compute_relative_error(rotated_samples, original_samples.roll(-10, -2)) < 0.01
    assert compute_relative_error(rotated_samples, original_samples.roll(10, -2)) > 0.1


def test_mellin_magnitude_is_invariant_to_rotation_and_scale():
    original_image = draw_spiral(scale=1, rotation=0)
    transformed_image = draw_spiral(scale=1.6, rotation=0.7)
    assert compute_relative_error(transformed_image, original_image) > 1
    assert compute_relative_error(mellin_magnitude(transformed_image), mellin_magnitude(original_image)) < 0.02


def test_learnable_offset_converges_to_target():
    grid_options = {"angles": 16, "radii": 8, "min_radius": 5, "max_radius": 40}
    image = convert_to_image_tensor(filters.gaussian(BLURRED_IMAGE, 3)).float()
    target = log_polar(image.roll((-4, 6), (-2, -1)), **grid_options)
    layer = ts.LogPolar(**grid_options, learnable=True)
    assert_close(layer(image), log_polar(image, **grid_options), atol=1e-5, rtol=0)
    run_adam(layer.parameters(), lambda: F.mse_loss(layer(image), target), step_count=200, lr=0.01)
    assert (64 * layer.offset).tolist() == pytest.approx([4, -6], abs=0.05)


@pytest.mark.parametrize(
    "options", [{"angles": 10**6, "radii": 10**6}, {"min_radius": 0}, {"min_radius": 40}, {"centre": "middle"}]
)
def test_log_polar_rejects_invalid_options(options):
    with pytest.raises(ts.InputError):
        ts.LogPolar(**options)(torch.rand(1, 32, 32))
