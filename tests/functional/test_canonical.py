import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from tests.functional.support import compute_squared_error, run_adam
from torchsig import Canonicalize
from torchsig.errors import InputError
from torchsig.functional import canonicalize


def draw_disc(size, center, radius):
    """Return an image (1, H, W) of an anti-aliased disc of ones on a background of zeros."""
    height, width = size
    center_row, center_column = center
    rows, columns = torch.meshgrid(torch.arange(height).float(), torch.arange(width).float(), indexing="ij")
    distances = torch.hypot(rows - center_row, columns - center_column)
    return (radius + 0.5 - distances).clamp(0, 1)[None]


@given(
    center=st.tuples(st.floats(45, 75), st.floats(45, 115)),
    radius=st.floats(12, 40),
    background=st.sampled_from([0.0, 0.5, 1.0]),
)
def test_canonicalize_centers_disc_and_normalizes_radius(center, radius, background):
    image = torch.lerp(torch.tensor(background), torch.tensor(0.8), draw_disc((120, 160), center, radius))
    (output_plane,) = canonicalize(image, 64, extent=2.0).numpy()
    coverage = (output_plane - background) / (0.8 - background)
    np.testing.assert_allclose(ndimage.center_of_mass(coverage), 31.5, atol=0.1)
    # The radius of a disc is √2 radii of gyration, and one radius of gyration is 16 output pixels.
    assert np.sqrt(coverage.sum() / np.pi) == pytest.approx(16 * np.sqrt(2), rel=0.01)


@pytest.mark.parametrize("noise_type", ["salt_and_pepper", "gaussian"])
def test_canonicalize_locates_small_object_in_large_noisy_image(noise_type):
    image = 0.3 + 0.4 * draw_disc((300, 300), center=(70, 200), radius=16).expand(3, -1, -1)
    if noise_type == "salt_and_pepper":
        noisy_image = torch.where(torch.rand(300, 300) < 0.05, torch.rand(300, 300).round(), image)
    else:
        noisy_image = image + 0.03 * torch.randn_like(image)
    assert (canonicalize(noisy_image) - canonicalize(image)).abs().mean() < 0.015


def test_canonicalize_downsamples_without_aliasing():
    stripes = 0.6 + 0.3 * (-1) ** torch.arange(400)
    image = stripes * draw_disc((400, 400), center=(200, 200), radius=150)
    output = canonicalize(image, 32, denoise=False)
    disc_interior = output[0, 12:20, 12:20]
    assert (disc_interior - 0.6).abs().max() < 0.01


def test_canonicalize_pads_with_background_color():
    image = 1 - 0.7 * draw_disc((40, 40), center=(19.5, 19.5), radius=17)
    output = canonicalize(image, 32, extent=5.0)
    top_rows = output[0, :8]
    torch.testing.assert_close(top_rows, torch.ones(8, 32))


def test_canonicalize_preserves_constant_image():
    torch.testing.assert_close(canonicalize(torch.full((2, 9, 9), 0.4), 8), torch.full((2, 8, 8), 0.4))


def test_learnable_extent_converges_to_target():
    image = draw_disc((48, 48), center=(20, 26), radius=12)
    target = canonicalize(image, 24, extent=2.6)
    layer = Canonicalize(24, learnable=True)
    run_adam(
        layer.parameters(),
        lambda: compute_squared_error(layer(image), target),
        step_count=60,
        lr=0.03,
        betas=(0.5, 0.99),
    )
    assert layer.extent.item() == pytest.approx(2.6, rel=0.01)


@pytest.mark.parametrize("options", [{"size": 1}, {"size": 10**6}, {"extent": 0}, {"extent": float("nan")}])
def test_canonicalize_rejects_invalid_options(options):
    with pytest.raises(InputError, match="must be"):
        Canonicalize(**options)
