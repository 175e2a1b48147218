"""IntensityDescriptor and ShapeDescriptor against scikit-image's regionprops."""

import numpy as np
import pandas as pd
import pytest
import tifffile
import torch
from scipy import ndimage, stats
from skimage.measure import regionprops_table
from skimage.segmentation import find_boundaries

import torchsig as ts
from torchsig.functional import compute_intensity_statistics, compute_shape_properties
from torchsig.functional.region_shape import SHAPE_PROPERTY_NAMES
from torchsig.model.serialization import deserialize_module, serialize_module

DERIVED_SHAPE_NAMES = ("bbox_height", "bbox_width", "form_factor")
SKIMAGE_SHAPE_NAMES = [name for name in SHAPE_PROPERTY_NAMES if name not in DERIVED_SHAPE_NAMES and "-" not in name]


def create_masks():
    """Return masks ``(N, 19, 23)``: blobs with holes and several parts, sparse pixels, and degenerate shapes."""
    generator = np.random.default_rng(0)
    blobs = ndimage.gaussian_filter(generator.normal(size=(12, 19, 23)), (0, 1.5, 1.5)) > 0.05
    noise = generator.random((12, 19, 23)) < np.geomspace(0.01, 0.9, 12)[:, None, None]
    special_masks = np.zeros((8, 19, 23), bool)
    special_masks[0] = True
    special_masks[1, 0, 0] = special_masks[2, 18, 3:9] = special_masks[3, 2:9, 22] = special_masks[4, 3:8, 4:9] = True
    special_masks[5] = np.eye(19, 23)
    special_masks[6] = np.eye(19, 23)[::-1]
    special_masks[7, [0, 18], [3, 4]] = True
    return np.concatenate([blobs, noise, special_masks])


def compute_expected_shapes(labels):
    table = pd.DataFrame(regionprops_table(labels, properties=[*SKIMAGE_SHAPE_NAMES, "moments_hu", "bbox"]))
    table["bbox_height"] = table["bbox-2"] - table["bbox-0"]
    table["bbox_width"] = table["bbox-3"] - table["bbox-1"]
    table["form_factor"] = (4 * np.pi * table["area"] / table["perimeter"] ** 2).replace(np.inf, 0)
    return table[list(SHAPE_PROPERTY_NAMES)].to_numpy()


def compute_expected_intensities(plane, mask):
    plane = plane.astype(float)
    names = ["intensity_mean", "intensity_std", "intensity_min", "intensity_max", "intensity_median"]
    table = pd.DataFrame(regionprops_table(mask.astype(int), plane, [*names, "centroid", "centroid_weighted"]))
    mean, std, minimum, maximum, median, *centroids = table.iloc[0]
    values = plane[mask]
    edge = plane[find_boundaries(np.pad(mask, 1), mode="inner")[1:-1, 1:-1]]
    return [
        *(mean, std, minimum, maximum, values.sum()),
        *(median, *np.quantile(values, [0.25, 0.75]), stats.median_abs_deviation(values)),
        *(edge.mean(), edge.std(), edge.min(), edge.max(), edge.sum()),
        np.linalg.norm(np.subtract(centroids[:2], centroids[2:])),
    ]


@pytest.mark.parametrize("use_kernels", [True, False])
def test_shape_properties_match_regionprops(use_kernels):
    masks = create_masks()
    expected = np.concatenate([compute_expected_shapes(mask.astype(int)) for mask in masks])
    compute_properties = compute_shape_properties if use_kernels else torch.func.vmap(compute_shape_properties)
    np.testing.assert_allclose(compute_properties(torch.from_numpy(masks)[:, None]), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("use_kernels", [True, False])
def test_intensity_statistics_match_regionprops(use_kernels):
    masks = create_masks()
    images = np.random.default_rng(1).normal(3, 2, (len(masks), 2, 19, 23))
    expected = [
        [compute_expected_intensities(plane, mask) for plane in image]
        for image, mask in zip(images, masks, strict=True)
    ]
    compute_statistics = compute_intensity_statistics if use_kernels else torch.func.vmap(compute_intensity_statistics)
    actual = compute_statistics(torch.from_numpy(images), torch.from_numpy(masks)[:, None])
    np.testing.assert_allclose(actual, expected, atol=1e-9)


def test_empty_region_produces_zeros():
    descriptor = ts.Concat([ts.IntensityDescriptor(value_ranges=[[-5, 9]]), ts.ShapeDescriptor()])
    assert not descriptor(torch.rand(2, 3, 8, 8), torch.zeros(1, 8, 8, dtype=torch.bool)).any()


def test_stored_integers_are_restored_exactly_with_serialized_ranges():
    stored_values = torch.arange(65536.0).view(-1, 1, 1, 1).expand(-1, 2, 1, 1)[::7]
    lows, highs = torch.tensor([[0.0, -1000.5], [4095.0, 777.0]])[..., None, None]
    description = serialize_module(ts.IntensityDescriptor(2).set_value_ranges([[0, 4095], [-1000.5, 777]]))
    descriptor = deserialize_module(description)
    means = descriptor((stored_values - lows) / (highs - lows)).view(-1, 2, 15)[..., 0]
    assert torch.equal(means, stored_values[..., 0, 0])


@pytest.mark.parametrize("value_ranges", [[0, 255], [], [[1, 1]], [[0, float("inf")]], [[0, 1], [0, 2]]])
def test_invalid_value_ranges_are_rejected(value_ranges):
    with pytest.raises(ts.InputError, match="value_ranges"):
        ts.IntensityDescriptor(value_ranges=value_ranges)(torch.rand(3, 4, 4))


@pytest.mark.parametrize(
    ("region_option", "dtype", "scale"),
    [("objects", "uint8", 1), ("objects", "uint32", 200_000), ("objects", "float32", 1e-3), ("masks", "uint16", 9)],
)
def test_extract_measures_stored_values_in_image_pixels(region_option, dtype, scale, tmp_path):
    image = (np.random.default_rng(2).integers(1, 256, (2, 40, 50)) * scale).astype(dtype)
    tifffile.imwrite(tmp_path / "field.tif", image, ome=True, metadata={"axes": "CYX", "Channel": {"Name": ["a", "b"]}})
    labels = np.zeros((40, 50), np.uint8)
    labels[:19, 27:] = create_masks()[0]
    if region_option == "objects":
        labels[39, 0] = 2
        labels[19:30, 25:41] = 3

    descriptor = ts.Concat([ts.IntensityDescriptor(), ts.ShapeDescriptor()])
    table = ts.extract([tmp_path / "field.tif"], descriptor=descriptor, **{region_option: [labels]})

    assert table.columns.is_unique
    np.testing.assert_allclose(table.filter(regex="^shape/"), compute_expected_shapes(labels), rtol=1e-5, atol=1e-6)
    for channel_name, plane in zip("ab", image, strict=True):
        expected = [compute_expected_intensities(plane, labels == label) for label in range(1, labels.max() + 1)]
        np.testing.assert_allclose(table.filter(regex=f"^{channel_name}/"), expected, rtol=1e-4, atol=1e-6)
