"""The layers and functions of which HybridDescriptor is composed."""

import numpy as np
import pytest
import skimage.data
import torch
from torch.nn import functional as F

from tests.catalog import generate_images
from torchsig import LocalFeatures
from torchsig.descriptors.pooled import Block, PooledDescriptor
from torchsig.errors import InputError
from torchsig.functional import local as local_functions
from torchsig.functional.pooling_regions import compute_lesion_weights
from torchsig.layers.nuisance import NuisanceProjection
from torchsig.layers.pools import MeanPool


@pytest.fixture(scope="module")
def tissue_images():
    image = torch.from_numpy(skimage.data.immunohistochemistry()).movedim(-1, 0)
    return torch.stack([image[:, :64, :64], image[:, :64, 128:192]])


def make_radius_map(size):
    axis = torch.linspace(-1, 1, size)
    return axis.hypot(axis[:, None])


def compute_local_maps(image):
    return LocalFeatures(centred=True, vignette=True).analyse(image[None])


def compute_visible_coverage(image):
    return compute_local_maps(image).visible_coverage[0, 0]


def test_nuisance_projection_shrinks_direction_only_within_its_block():
    features = torch.randn(400, 30)
    direction = F.pad(torch.ones(10), (0, 20))
    projection = NuisanceProjection([10, 20], rank=2).fit(features, features + torch.randn(400, 1) * direction)
    assert (projection(features + direction) - projection(features)).norm(dim=1).max() < 0.2 * direction.norm()
    second_block = np.s_[:, 10:]
    torch.testing.assert_close(projection(features)[second_block], features[second_block])


def test_zoom_centers_and_magnifies_object():
    is_object = make_radius_map(256).roll((26, -38), (0, 1)) < 0.2
    image = torch.where(is_object, 0.3, 0.8).expand(3, 256, 256)
    log_luminance = LocalFeatures(zoom=1.5)(image)[0]
    actual_mask = log_luminance.exp() < 0.52
    expected_mask = make_radius_map(32) < 0.3
    assert (actual_mask & expected_mask).sum() / (actual_mask | expected_mask).sum() > 0.8


def test_lesion_weights_segment_dark_disc():
    radius_map = make_radius_map(29)
    weights = compute_lesion_weights(-torch.sigmoid(20 * (0.5 - radius_map))[None], torch.ones(1, 29, 29))
    interior_weights = weights["inside"][0, radius_map < 0.35]
    assert interior_weights.min() > 0.9
    exterior_weights = weights["outside"][0, radius_map > 0.7]
    assert exterior_weights.min() > 0.9
    assert radius_map.flatten()[weights["border"].argmax()] == pytest.approx(0.5, abs=0.05)


@pytest.mark.parametrize("vignette_radius", [0.8, 1.0])
def test_black_vignette_is_excluded_from_background_color(vignette_radius):
    radius_map = make_radius_map(224)
    skin_color = torch.tensor([0.85, 0.65, 0.6])[:, None, None]
    lesion_color = torch.tensor([0.3, 0.15, 0.1])[:, None, None]
    image = torch.where(radius_map < 0.3, lesion_color, skin_color)
    expected = compute_local_maps(image)
    actual = compute_local_maps(image * (radius_map < vignette_radius))
    central_relative_colors = np.s_[0, 3:7, 10:18, 10:18]
    torch.testing.assert_close(
        actual.maps[central_relative_colors], expected.maps[central_relative_colors], atol=0.1, rtol=0
    )
    grid_radius_map = make_radius_map(28)
    vignette_coverage = actual.visible_coverage[0, 0, grid_radius_map > vignette_radius + 0.05]
    assert vignette_coverage.max() < 0.05
    central_coverage = actual.visible_coverage[0, 0, grid_radius_map < 0.5]
    assert central_coverage.min() > 0.95


def test_dark_images_and_dark_objects_are_not_detected_as_vignette(tissue_images):
    assert compute_visible_coverage(tissue_images[0] / 255 / 20).min() > 0.95
    assert compute_visible_coverage((make_radius_map(64) > 0.4).float().expand(3, 64, 64)).min() > 0.95
    object_on_black = tissue_images[0].repeat(1, 2, 2) * (make_radius_map(128) < 0.4)
    assert compute_visible_coverage(object_on_black)[make_radius_map(16) < 0.35].min() > 0.5


def test_zoom_and_lesion_weights_compile_as_single_graph(tissue_images):
    layer = LocalFeatures(measures=[["gradient"]], zoom=1.4)

    def segment_lesion(images):
        luminance = layer(images)[:, :1]
        return compute_lesion_weights(luminance + 0.4, torch.ones_like(luminance))

    compiled_function = torch.compile(segment_lesion, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled_function(tissue_images), segment_lesion(tissue_images))


def test_local_features_are_independent_of_strip_size(monkeypatch):
    images = generate_images(1, 150, 40)
    mask = torch.rand(1, 150, 40)
    layer = LocalFeatures()
    expected = [layer(images), layer(images, mask)]
    monkeypatch.setattr(local_functions, "_MAX_STRIP_PIXELS", 1)
    torch.testing.assert_close([layer(images), layer(images, mask)], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("block_options", "message"),
    [
        ({"region": "corner"}, r"region must be .* got 'corner'"),
        ({"view": "sharp"}, r"view must be .* got 'sharp'"),
        ({"inputs": []}, "at least one input"),
        ({"inputs": ["hue"]}, r"'mean' requires \['hue'\]"),
        ({"region": "inside"}, r"'mean' requires \['relative_luminance'\]"),
    ],
)
def test_pooled_descriptor_error_names_invalid_block_option(block_options, message):
    options = {"name": "mean", "inputs": ["luminance"], "pool": MeanPool()} | block_options
    with pytest.raises(InputError, match=message):
        PooledDescriptor(LocalFeatures(), [Block(**options)])
