import numpy as np
import pytest
import tifffile
import torch
from skimage import data

import torchsig as ts
from torchsig.data.features.extraction import compute_rows
from torchsig.data.files import find_images
from torchsig.data.images import read_image
from torchsig.data.images.calibration import adapt_preprocess, fit_preprocess
from torchsig.data.images.dataset import ImageDataset
from torchsig.data.images.regions import open_image_dataset
from torchsig.data.images.sources import list_images
from torchsig.data.loading.loader import BatchLoader
from torchsig.data.loading.processes import ProcessGroup
from torchsig.functional.tensors import as_float
from torchsig.heads.base import ClassifierOutput
from torchsig.tasks.classification.predictions import Predictor

UINT8_IMAGES = np.stack(
    [texture[row : row + 40, :56] for texture in (data.grass(), data.gravel()) for row in range(0, 240, 40)]
)
IMAGES_BY_ENCODING = {
    "8-bit": UINT8_IMAGES,
    "12-bit": UINT8_IMAGES.astype(np.uint16) * 16,
    "16-bit": UINT8_IMAGES.astype(np.uint16) * 257,
    "8-bit in uint16": UINT8_IMAGES.astype(np.uint16),
    "8-bit with offset": UINT8_IMAGES.astype(np.uint16) + 30_000,
    "hounsfield": UINT8_IMAGES.astype(np.int16) * 3 - 1000,
    "unit float": np.float32(UINT8_IMAGES / 256),
    "8-bit in float32": np.float32(UINT8_IMAGES),
    "large float": np.float32(UINT8_IMAGES) * 3921.5,
    "small float": np.float32(UINT8_IMAGES) * 1e-9,
    "signed float": np.float64(UINT8_IMAGES) / 128 - 1,
}
# In these (training, input) pairs, the input is indistinguishable from low-contrast images in the training range.
AMBIGUOUS_ENCODINGS = {
    ("8-bit", "8-bit with offset"),
    ("16-bit", "8-bit with offset"),
    ("signed float", "unit float"),
    ("signed float", "small float"),
}


def write_tiffs(images, directory):
    directory.mkdir(exist_ok=True)
    for index, image in enumerate(images):
        tifffile.imwrite(directory / f"{index:02}.tif", image)
    return find_images(directory)


def load_batch(files, preprocess, **dataset_options):
    return torch.stack([sample.image for sample in ImageDataset(files, preprocess, **dataset_options)])


def load_training_batch(files, **preprocess_options):
    return load_batch(files, fit_preprocess(ts.Preprocess(**preprocess_options), files))


def load_inference_batch(files, preprocess, white_level=None):
    return load_batch(files, adapt_preprocess(preprocess, files, white_level), check_range=True)


def train_classifier(files):
    preprocess = fit_preprocess(ts.Preprocess(32), files)
    descriptor = ts.HermiteSignature()
    head = ts.RBFHead().fit(descriptor(load_batch(files, preprocess)), torch.arange(12) // 6)
    return ts.Classifier(preprocess, descriptor, head, ["grass", "gravel"]).eval()


@pytest.mark.parametrize("encoding", IMAGES_BY_ENCODING)
def test_fit_preprocess_scales_any_encoding_to_unit_range_without_clipping(encoding, tmp_path):
    pixels = load_training_batch(write_tiffs(IMAGES_BY_ENCODING[encoding], tmp_path), resize="native")
    assert (pixels.dtype == torch.uint8) == (encoding == "8-bit")
    if encoding == "8-bit":
        pixels = pixels / 255
    assert -0.1 < pixels.min() < 0.2
    assert 0.7 < pixels.max() < 1.1
    correlation = np.corrcoef(pixels.ravel(), UINT8_IMAGES.ravel())[0, 1]
    assert correlation > 0.99999


@pytest.mark.parametrize("encoding", IMAGES_BY_ENCODING)
def test_classifier_accepts_stored_values_and_read_image_output(encoding, tmp_path):
    files = write_tiffs(IMAGES_BY_ENCODING[encoding], tmp_path / "images")
    ts.save(train_classifier(files), tmp_path / "model.ckpt")
    model = ts.load(tmp_path / "model.ckpt")
    expected = model.head(model.descriptor(load_inference_batch(files, model.preprocess))).softmax(-1)
    assert expected.max() > 0.6
    images = torch.stack([read_image(file.path, model.preprocess) for file in files])
    torch.testing.assert_close(model(images), expected, atol=2e-3, rtol=0)
    stored_values = torch.from_numpy(IMAGES_BY_ENCODING[encoding])[:, None]
    float_values = stored_values / 255 if encoding == "8-bit" else stored_values.float()
    for values in (stored_values, float_values):
        torch.testing.assert_close(model(values), expected, atol=0.02, rtol=0, check_dtype=False)


@pytest.mark.parametrize("training_encoding", IMAGES_BY_ENCODING)
def test_different_encoding_is_scaled_correctly_or_rejected(training_encoding, tmp_path):
    training_files = write_tiffs(IMAGES_BY_ENCODING[training_encoding], tmp_path / "training")
    preprocess = fit_preprocess(ts.Preprocess(32), training_files)
    expected = as_float(load_batch(training_files, preprocess))
    for encoding, images in IMAGES_BY_ENCODING.items():
        files = write_tiffs(images[:4], tmp_path / encoding)
        try:
            pixels = load_inference_batch(files, preprocess)
        except ts.InputError as error:
            assert encoding != training_encoding
            assert "range" in str(error)
        else:
            if (training_encoding, encoding) not in AMBIGUOUS_ENCODINGS:
                assert (as_float(pixels) - expected[:4]).abs().max() < 0.03, encoding


@pytest.mark.parametrize(
    ("training_encoding", "encoding", "white_level"), [("8-bit", "12-bit", 4095), ("12-bit", "16-bit", 65535)]
)
def test_suggested_white_level_resolves_range_mismatch(training_encoding, encoding, white_level, tmp_path):
    training_files = write_tiffs(IMAGES_BY_ENCODING[training_encoding], tmp_path / "training")
    files = write_tiffs(IMAGES_BY_ENCODING[encoding], tmp_path / "input")
    preprocess = fit_preprocess(ts.Preprocess(32), training_files)
    with pytest.raises(ts.InputError, match=rf"white_level={white_level}"):
        load_inference_batch(files, preprocess)
    pixels = load_inference_batch(files, preprocess, white_level)
    torch.testing.assert_close(pixels, as_float(load_batch(training_files, preprocess)), atol=0.01, rtol=0)


def test_range_check_accepts_one_dark_image_among_in_range_images():
    images = IMAGES_BY_ENCODING["12-bit"]
    preprocess = fit_preprocess(ts.Preprocess(32), list_images(images))
    assert len(load_inference_batch(list_images([images[0] // 100, images[1]]), preprocess)) == 2


def test_empty_fields_are_accepted_and_flagged():
    model = train_classifier(list_images(IMAGES_BY_ENCODING["16-bit"]))
    empty_fields = IMAGES_BY_ENCODING["8-bit in uint16"] // 16 + 500
    for images in (empty_fields[:1], empty_fields, 0 * empty_fields):
        assert Predictor(model)(load_inference_batch(list_images(list(images)), model.preprocess))[:, -1].all()


def test_float_arrays_of_small_magnitude_are_not_rounded_to_zero():
    assert load_training_batch(list_images(IMAGES_BY_ENCODING["small float"]), image_size=32).std() > 0.05


@pytest.mark.parametrize("encoding", ["12-bit", "hounsfield", "large float", "signed float"])
def test_hot_pixel_does_not_change_the_estimated_range(encoding):
    images = IMAGES_BY_ENCODING[encoding].copy()
    images[3, 5, 7] = 1e30 if images.dtype.kind == "f" else np.iinfo(images.dtype).max
    expected = load_training_batch(list_images(IMAGES_BY_ENCODING[encoding]), resize="native")
    actual = load_training_batch(list_images(images), resize="native")
    assert (actual != expected).sum() == 1
    assert 10 < actual.max() <= 1e4


def test_fit_preprocess_scales_each_channel_independently():
    images = IMAGES_BY_ENCODING["16-bit"]
    files = list_images(np.stack([images, images // 100, np.full_like(images, 7)], axis=-1))
    channel_stds = load_training_batch(files, image_size=32).std((0, 2, 3))
    bright_std, dim_std, constant_std = channel_stds
    assert dim_std == pytest.approx(bright_std, rel=0.25)
    assert constant_std < 1e-6


@pytest.mark.parametrize(("encoding", "white_level"), [("12-bit", 4095), ("16-bit", 65535), ("unit float", 1)])
def test_fit_preprocess_uses_a_standard_range_that_the_data_spans(encoding, white_level):
    preprocess = fit_preprocess(ts.Preprocess(), list_images(IMAGES_BY_ENCODING[encoding]))
    assert preprocess.white_level == white_level
    assert preprocess.ranges is None
    assert preprocess.summary.endswith(f"Channels: gray. The range is 0 to {white_level}.")


def test_fit_preprocess_preserves_an_explicit_white_level():
    preprocess = fit_preprocess(ts.Preprocess(white_level=500), list_images(IMAGES_BY_ENCODING["hounsfield"]))
    assert preprocess.white_level == 500
    assert preprocess.ranges is None


def test_fit_preprocess_rejects_mixed_integer_and_unit_float_images():
    integer_images = IMAGES_BY_ENCODING["12-bit"]
    float_images = IMAGES_BY_ENCODING["unit float"]
    files = list_images([integer_images[0], float_images[0]])
    with pytest.raises(ts.InputError, match="same scale"):
        fit_preprocess(ts.Preprocess(), files)


def test_classifier_outputs_uniform_probabilities_out_of_range_and_nan_for_non_finite_input():
    model = train_classifier(list_images(UINT8_IMAGES))
    images = torch.from_numpy(UINT8_IMAGES / 255).float()[:, None]
    uint16_images = torch.from_numpy(IMAGES_BY_ENCODING["12-bit"])[:, None]
    imagenet_normalized_images = (images - 0.45) / 0.225
    for out_of_range_images in (images * 255, imagenet_normalized_images, images / 255, uint16_images):
        assert (model(out_of_range_images) == 0.5).all()
    non_finite_images = images.clone()
    non_finite_images[0, 0, 3, 3] = torch.nan
    non_finite_images[1, 0, 3, 3] = torch.inf
    probabilities = model(non_finite_images)
    assert probabilities[:2].isnan().all()
    expected_probabilities = model(images)
    torch.testing.assert_close(probabilities[2:], expected_probabilities[2:])


@pytest.mark.parametrize("dtype", [torch.int16, torch.int32, torch.int64])
def test_8bit_values_in_a_wider_integer_dtype_match_uint8(dtype):
    byte_images = torch.from_numpy(UINT8_IMAGES)[:, None].clone()
    byte_images[0] //= 8
    images = byte_images.to(dtype)
    model = train_classifier(list_images(byte_images))
    torch.testing.assert_close(model(images), model(byte_images), atol=1e-4, rtol=0)
    assert (model(images * 16) == 0.5).all()
    assert torch.equal(load_training_batch(list_images(images)), load_training_batch(list_images(byte_images)))


def test_lower_bit_depth_is_rejected_as_a_set_and_flagged_per_image():
    images_14bit = UINT8_IMAGES.astype(np.uint16) * 64
    images_12bit = IMAGES_BY_ENCODING["12-bit"]
    model = train_classifier(list_images(images_14bit))
    with pytest.raises(ts.InputError, match="white_level=4095"):
        adapt_preprocess(model.preprocess, list_images(images_12bit))
    mixed_images = np.stack([images_14bit[0], images_12bit[0]])
    pixels = load_inference_batch(list_images(mixed_images), model.preprocess)
    assert model.preprocess.value_range.is_too_dark(pixels).tolist() == [False, True]
    assert Predictor(model)(pixels)[1, -1] == 1
    assert model.judge(torch.from_numpy(mixed_images)[:, None]).unfamiliar[1]


def test_tiles_of_a_lower_bit_depth_are_flagged():
    images_14bit = UINT8_IMAGES.astype(np.uint16) * 64
    model = train_classifier(list_images(images_14bit))
    model.preprocess = model.preprocess.replace(tile=32, resize="native")
    model.head.judge = lambda features: ClassifierOutput(model.head(features), torch.zeros(len(features), dtype=bool))
    images = open_image_dataset(
        list_images([images_14bit[0], images_14bit[1] // 4]), model.preprocess, check_range=True
    )
    loader = BatchLoader(8, 0, ProcessGroup(torch.device("cpu")))
    (rows,) = compute_rows(Predictor(model), ["grass", "gravel", "unfamiliar"], images, [range(2)], loader)
    assert set(rows.image_indices) == {0, 1}
    assert rows.values[:, -1].tolist() == rows.image_indices
