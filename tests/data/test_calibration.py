"""Calibration that a rare file contradicts, and extraction that needs no calibration."""

import numpy as np
import pytest
from skimage import data

import torchsig as ts
from torchsig.data.images import profiles, read_image
from torchsig.data.images.calibration import calibrate_preprocess, fit_preprocess
from torchsig.data.images.sources import list_images
from torchsig.functional.tensors import as_float
from torchsig.training import ImageData, ImageModel
from torchsig.training.reading import read_dataset, read_samples

GRAY_IMAGES = [data.gravel()[row : row + 16, :16] for row in range(0, 480, 20)]
UINT16_IMAGES = [image.astype(np.uint16) for image in GRAY_IMAGES]
COLOR_IMAGE = data.astronaut()[100:116, 100:116]
RARE_IMAGE_CASES = {
    "color": ([np.dstack([image] * 3) for image in GRAY_IMAGES], COLOR_IMAGE),
    "uint16 among 8-bit": (GRAY_IMAGES, UINT16_IMAGES[1] * 16),
    "uint16 among color": ([np.dstack([image, ~image, image]) for image in GRAY_IMAGES], COLOR_IMAGE * np.uint16(16)),
    "8-bit among signed": ([image.astype(np.int16) - 1000 for image in GRAY_IMAGES], GRAY_IMAGES[1]),
    "bright": (UINT16_IMAGES, UINT16_IMAGES[1] * 200),
    "dark": ([image * 64 for image in UINT16_IMAGES], UINT16_IMAGES[1]),
}


@pytest.mark.parametrize("case", RARE_IMAGE_CASES)
def test_unsampled_image_is_included_in_the_calibration(case, monkeypatch):
    common_images, rare_image = RARE_IMAGE_CASES[case]
    images = [common_images[0], rare_image, *common_images[2:]]
    files = list_images(images)
    all_profiles = profiles.read_all_profiles(files, ts.Preprocess(16))
    expected = calibrate_preprocess(ts.Preprocess(16), files, all_profiles, channels=None, uses_stored_values=False)
    assert expected.options != fit_preprocess(ts.Preprocess(16), list_images(common_images)).options

    monkeypatch.setattr(profiles, "_MAX_SAMPLED_IMAGES", 4)
    assert fit_preprocess(ts.Preprocess(16), files).options == expected.options
    datamodule = ImageData(images, [0, 1] * 12, image_size=16, group_column="none")
    actual = datamodule.get_fold_data().dataset.images.preprocess
    assert actual.options == expected.replace(crops_small_regions=True).options
    _, logit_scale = expected.screen(read_image(rare_image, expected))
    assert logit_scale is None or logit_scale == 1


def test_descriptor_receives_the_channels_of_all_images(monkeypatch):
    monkeypatch.setattr(profiles, "_MAX_SAMPLED_IMAGES", 4)
    images = [GRAY_IMAGES[0], COLOR_IMAGE, *GRAY_IMAGES[2:]]
    options = ImageData(images, [0, 1] * 12, image_size=16, group_column="none").options
    module = ImageModel(ts.HybridDescriptor(codes=0))
    samples = read_samples(options, module.task, module.classifier)
    dataset = read_dataset(options, module.task, module.classifier, samples, known_failures={})
    assert module.classifier.descriptor.channels == dataset.images.preprocess.channels == ["red", "green", "blue"]


def extract_features(images, **options):
    options = {"descriptor": ts.HybridDescriptor(codes=0), "image_size": 16} | options
    return ts.extract(images, **options).drop(columns="image")


def test_extracted_values_depend_on_no_other_image():
    image = GRAY_IMAGES[0]
    images = [image, image * np.uint16(3), image * np.uint16(257), np.float32(image) * 1e4, image.astype(np.int64)]
    features = extract_features([*images, COLOR_IMAGE])
    for index, single_image in enumerate(images):
        single_features = extract_features([single_image])
        np.testing.assert_allclose(features[single_features.columns].iloc[index], single_features.iloc[0], atol=1e-4)
    np.testing.assert_array_equal(features.iloc[0], features.iloc[4])
    rgb_features = extract_features([image], channels="red,green,blue")
    np.testing.assert_allclose(rgb_features[features.columns].iloc[0], features.iloc[0], atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_uncalibrated_scale_is_continuous(dtype):
    exponents = np.arange(-40, 60) if dtype == np.float32 else np.arange(40)
    gains = 2.0**exponents
    preprocess = ts.Preprocess(16, has_dtype_range=True)
    means = np.array([as_float(read_image((GRAY_IMAGES[0] * gain).astype(dtype), preprocess)).mean() for gain in gains])
    ratios = means[1:] / means[:-1]
    assert ratios.min() > 1.02
    assert ratios.max() < 2.001
    np.testing.assert_allclose(ratios[(gains[1:] > 1e-5) & (gains[1:] < 300)], 2, rtol=1e-4)
    assert means.min() > 1e-5
    assert means.max() < 1e6


def test_extract_rejects_a_color_image_in_a_gray_generator(monkeypatch):
    monkeypatch.setattr(profiles, "_MAX_SAMPLED_IMAGES", 2)
    with pytest.raises(ts.InputError, match=r"has color.*channels='red,green,blue'"):
        extract_features(iter([GRAY_IMAGES[0], COLOR_IMAGE, GRAY_IMAGES[1]]))


def test_extract_reports_stored_units_for_mixed_dtypes():
    image = GRAY_IMAGES[0]
    images = [image, image * np.uint16(200), np.float32(image) * 1e-13, np.float32(image) * 1e6]
    features = ts.extract(images, descriptor=ts.IntensityDescriptor())
    np.testing.assert_allclose(features.filter(regex="mean$").iloc[:, 0], [image.mean() for image in images], rtol=1e-5)
