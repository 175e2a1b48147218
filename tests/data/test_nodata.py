"""Invalid pixels in whole images: their declaration, their detection, and their effect on range and features."""

import numpy as np
import pytest
import tifffile
import torch
from skimage import data

import torchsig as ts
from torchsig.data.images import read_image
from torchsig.data.images.calibration import fit_preprocess
from torchsig.data.images.dataset import ImageDataset
from torchsig.data.images.sources import list_images
from torchsig.sklearn import DescriptorTransformer
from torchsig.training.examples import collate_examples

GDAL_NODATA_TAG = 42113
LOWEST_FLOAT = float(np.finfo(np.float32).min)
TEXTURES = [texture[row : row + 32, :32] for texture in (data.grass(), data.brick()) for row in range(0, 240, 40)]
ELEVATIONS = np.float32(TEXTURES) + 300
IS_NODATA = np.pad(np.ones((12, 12), dtype=bool), (0, 20))
LABELS = ["grass"] * 6 + ["brick"] * 6


def fill_corner(image, value):
    return np.where(IS_NODATA, image.dtype.type(value), image)


def load_input(image, **options):
    files = list_images([image])
    return ImageDataset(files, fit_preprocess(ts.Preprocess(resize="native", **options), files))[0]


@pytest.mark.parametrize("value", [-9999, LOWEST_FLOAT, np.nan])
def test_every_declaration_masks_the_same_pixels(tmp_path, value):
    image = fill_corner(ELEVATIONS[0], value)
    tifffile.imwrite(tmp_path / "a.tif", image, extratags=[(GDAL_NODATA_TAG, "s", 0, repr(value))])
    expected = load_input(np.ma.masked_array(ELEVATIONS[0], IS_NODATA))
    np.testing.assert_array_equal(expected.region_mask[0], ~IS_NODATA)
    assert expected.image[expected.region_mask].std() > 0.1
    torch.testing.assert_close(load_input(tmp_path / "a.tif"), expected)
    torch.testing.assert_close(load_input(image, nodata=value), expected)


@pytest.mark.parametrize(
    ("dtype", "offset", "value"),
    [
        ("float32", 300, -9999),
        ("float32", 0, LOWEST_FLOAT),
        ("uint16", 100, 65535),
        ("uint16", 30_000, 0),
        ("int16", -1000, -1100),
    ],
)
def test_undeclared_outlier_value_is_rejected_unless_nodata_is_set(dtype, offset, value):
    image = fill_corner(TEXTURES[0].astype(dtype) + offset, value)
    with pytest.raises(ts.InputError, match=r"fills an area.*nodata=.*nodata='none'"):
        load_input(image)
    assert load_input(image, nodata=value).region_mask is not None
    if value == LOWEST_FLOAT:
        with pytest.raises(ts.InputError, match="too large to be a measurement"):
            load_input(image, nodata="none")
    else:
        assert load_input(image, nodata="none").region_mask is None


def test_saturation_and_black_background_are_measurements():
    image = TEXTURES[0].astype(np.uint16) * 16
    for measured_image in (image.clip(max=1800), fill_corner(image + 500, 0), image // 1000 * 1000):
        assert load_input(measured_image).region_mask is None
    dim_image = image // 100 + 500
    for measured_image in (fill_corner(dim_image, 4095), np.stack([dim_image, 0 * image, ~(0 * image)])):
        assert load_input(measured_image).region_mask is None


def test_black_border_of_a_dim_image_is_accepted_within_the_range_of_the_model():
    image = TEXTURES[0].astype(np.uint16) * 16
    preprocess = fit_preprocess(ts.Preprocess(16), list_images([image]))
    dim_image = fill_corner(image // 100 + 500, 0)
    assert read_image(dim_image, preprocess).min() == 0


@pytest.mark.parametrize("is_band_empty", [False, True])
def test_nodata_in_a_band_that_is_not_selected_masks_no_pixel(is_band_empty):
    quality_band = np.where(is_band_empty | ~IS_NODATA.T[::-1], np.nan, ELEVATIONS[2])
    files = list_images([np.stack([quality_band, fill_corner(ELEVATIONS[0], np.nan), ELEVATIONS[1]])])
    preprocess = ts.Preprocess(resize="native", nodata="nan")
    actual = ImageDataset(files, fit_preprocess(preprocess, files, "1,2"))[0]
    np.testing.assert_array_equal(actual.region_mask[0], ~IS_NODATA)
    assert 0.1 < actual.image[0][~IS_NODATA].std() < 0.5
    if is_band_empty:
        with pytest.raises(ts.InputError, match=r"channel red contains only nodata.*channels"):
            ImageDataset(files, fit_preprocess(preprocess, files))[0]


def test_model_accepts_images_with_and_without_nodata():
    images = [fill_corner(image, -9999) if index % 2 else image for index, image in enumerate(ELEVATIONS)]
    options = {"descriptor": ts.MomentDescriptor(2, 1), "image_size": 16, "folds": 2, "group_column": "none"}
    model = ts.fit(images, LABELS, nodata=-9999, **options).model
    assert model.preprocess.ranges[0][0] >= 300
    expected = torch.tensor(ts.predict(model, images)[model.classes].to_numpy())
    for index in (0, 1):
        image, mask = read_image(images[index], model.preprocess, return_mask=True)
        torch.testing.assert_close(model(image, mask), expected[index], atol=1e-3, rtol=0)
    torch.testing.assert_close(model(torch.from_numpy(np.stack(images))[:, None]), expected, atol=1e-3, rtol=0)


def test_features_depend_neither_on_invalid_values_nor_on_the_batch():
    transformer = DescriptorTransformer(ts.LBPDescriptor(), image_size=16).fit(ELEVATIONS)
    masked_images = [np.ma.masked_array(fill_corner(ELEVATIONS[0], value), IS_NODATA) for value in (0, 1e9)]
    features = transformer.transform([*masked_images, ELEVATIONS[1]])
    np.testing.assert_array_equal(features[0], features[1])
    np.testing.assert_array_equal(features[2:], transformer.transform(ELEVATIONS[1:2]))


def test_batch_keeps_each_mask_with_its_image():
    image, target, mask = torch.zeros(1, 4, 4), torch.tensor(0), torch.ones(1, 4, 4, dtype=torch.bool)
    batch = collate_examples([(image, target), (image, target, mask)])
    assert batch.region_mask[0] is None
    assert batch.region_mask[1] is mask
