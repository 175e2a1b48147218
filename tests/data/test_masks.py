"""Reading masks and label images."""

import io

import numpy as np
import pytest
import rasterio
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image
from scipy import ndimage
from skimage import measure

from tests.data.encoders import encode_tiff, encode_with_pillow
from torchsig.data.decode import UnreadableImageError, decode_samples
from torchsig.data.files import ImageFile
from torchsig.data.images.masks import read_region_labels
from torchsig.data.images.pairing import pair_masks
from torchsig.model.preprocess import Preprocess

SHAPE = (60, 80)
ROWS, COLUMNS = np.indices(SHAPE)
DISTANCES = np.hypot(ROWS - 25, COLUMNS - 30)
DISK = DISTANCES < 14
TWO_DISKS = DISK | (np.hypot(ROWS - 45, COLUMNS - 65) < 8)
NOISE = np.random.default_rng(0).integers(0, 9, SHAPE)
WHITE, BLACK, RED = [255, 255, 255], [0, 0, 0], [200, 0, 0]
TRANSFORM = rasterio.Affine(10, 0, 500_000, 0, -10, 4_000_000)


def read_labels(mask, image=None, regions="masks", **options):
    """Read ``mask``, which is an in-memory mask or the bytes of a file, for the encoded or in-memory ``image``."""
    file = ImageFile("image", mask=ImageFile("mask", content=mask))
    if not isinstance(mask, bytes):
        (file,) = pair_masks([file], [mask], regions)
    decoded_image = decode_samples(np.zeros(SHAPE, np.uint8) if image is None else image)
    return read_region_labels(file, decoded_image, Preprocess(regions=regions, **options)).values


def encode_image(pixels, file_format="PNG", palette=None, **options):
    image = Image.fromarray(pixels.astype(np.uint8))
    if palette:
        image.putpalette(np.ravel(palette).tolist())
    return encode_with_pillow(image, file_format, **options)


def encode_geotiff(pixels, transform=TRANSFORM, nodata=None):
    height, width = pixels.shape
    profile = {"driver": "GTiff", "height": height, "width": width, "count": 1, "crs": "EPSG:32633"}
    with rasterio.MemoryFile() as memory_file:
        with memory_file.open(dtype=pixels.dtype, transform=transform, nodata=nodata, **profile) as dataset:
            dataset.write(pixels, 1)
        return memory_file.read()


def encode_with_orientation(pixels, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return encode_image(pixels, exif=exif)


def blur_mask(mask, sigma=1):
    return ndimage.gaussian_filter(mask.astype(float), sigma)


EXACT_MASKS = {
    "white index 0": lambda: encode_image(DISK, palette=[WHITE, RED]),
    "black index 1": lambda: encode_image(DISK, palette=[WHITE, BLACK]),
    "white index 0 in a GIF": lambda: encode_image(DISK, "GIF", palette=[WHITE, RED]),
    "transparent index 1": lambda: encode_image(~DISK, palette=[RED, WHITE], transparency=1),
    "white-is-zero bits": lambda: encode_tiff(DISK, photometric="miniswhite"),
    "PBM bits": lambda: b"P4 80 60\n" + np.packbits(DISK).tobytes(),
    "byte probabilities": lambda: np.where(DISK, 240, NOISE + 1).astype(np.uint8),
    "byte probabilities with zeros": lambda: np.where(DISK, 240 + NOISE, NOISE).astype(np.uint8),
    "byte probabilities in int64": lambda: np.where(DISK, 240, NOISE + 1),
    "class of one-pixel outlines": lambda: np.where(ndimage.binary_erosion(DISK), 1, 255 * DISK).astype(np.uint8),
    "two byte probabilities": lambda: np.where(DISK, 230, 20).astype(np.uint8),
    "16-bit probabilities": lambda: np.where(DISK, 60000, NOISE * 300).astype(np.uint16),
    "logits": lambda: 13.99 - DISTANCES,
    "instance ids": lambda: (DISK * (ROWS // 4 * 20 + COLUMNS // 4)).astype(np.uint8),
    "NaN": lambda: np.where(DISK, 1, np.nan),
    "nodata": lambda: encode_geotiff(np.where(ROWS > 50, 255, DISK).astype(np.uint8), nodata=255),
    "masked array": lambda: np.ma.masked_array(np.ones(SHAPE, int), mask=~DISK),
    "palette image": lambda: Image.open(io.BytesIO(encode_image(DISK, palette=[WHITE, RED]))),
    "batch dimensions": lambda: DISK[None, None],
}
SOFT_MASKS = {
    "WebP": lambda: encode_image(DISK * 255, "WEBP", quality=40),
    "JPEG in TIFF": lambda: encode_tiff(DISK * np.uint8(255), compression="jpeg"),
    "maroon JPEG": lambda: encode_image(DISK[..., None] * np.array([128, 0, 0]), "JPEG", quality=90),
    "JPEG saved as PNG": lambda: np.asarray(Image.open(io.BytesIO(encode_image(DISK * 255, "JPEG")))),
    "interpolated bytes": lambda: np.rint(255 * blur_mask(DISK)).astype(np.uint8),
    "interpolated int64": lambda: np.rint(255 * blur_mask(DISK)).astype(np.int64),
    "interpolated floats to 255": lambda: 255 * blur_mask(DISK),
    "interpolated alpha": lambda: encode_image(np.dstack([0 * DISK, 255 * blur_mask(DISK)])),
    "interpolated GIF": lambda: encode_image(255 * blur_mask(DISK), "GIF"),
}


@pytest.mark.parametrize("name", EXACT_MASKS)
def test_mask_encoding_selects_region(name):
    np.testing.assert_array_equal(read_labels(EXACT_MASKS[name]()), DISK)


@pytest.mark.parametrize("name", SOFT_MASKS)
def test_soft_mask_is_thresholded_at_half(name):
    assert np.count_nonzero(read_labels(SOFT_MASKS[name]()) != DISK) < 0.02 * DISK.sum()


def test_lossy_probabilities_are_thresholded_at_half_of_the_range():
    probabilities = 0.9 * np.exp(-((DISTANCES / 18) ** 2))
    actual = read_labels(encode_image(255 * probabilities, "JPEG", quality=90))
    assert np.count_nonzero(actual != (probabilities > 0.5)) < 0.03 * actual.sum()


def test_slowly_varying_probabilities_are_thresholded_at_half():
    ramp = np.tile(np.arange(256, dtype=np.uint8).repeat(3), (8, 1))
    np.testing.assert_array_equal(read_labels(ramp, image=ramp), ramp > 127)


@pytest.mark.parametrize(
    ("mask", "options"),
    [
        (DISK + 1, {"mask_value": [2]}),
        ((DISK + 1) * (ROWS + COLUMNS > 2), {"mask_value": [2]}),
        (encode_image(DISK + 1, palette=[BLACK, RED, WHITE]), {"mask_value": [2]}),
        (encode_image(~DISK, palette=[WHITE, BLACK]), {"mask_value": [0]}),
        (encode_image(np.where(DISK[..., None], RED, WHITE)), {"mask_value": [0xC80000]}),
        (DISK * 0.001, {"mask_threshold": 0}),
        (np.where(DISK, 90 + NOISE, NOISE).astype(np.uint8), {"mask_threshold": 50}),
    ],
    ids=["classes", "few zeros", "indexed classes", "black background", "red on white", "low values", "percentages"],
)
def test_ambiguous_mask_requires_option(mask, options):
    with pytest.raises(UnreadableImageError, match=next(iter(options))):
        read_labels(mask)
    np.testing.assert_array_equal(read_labels(mask, **options), DISK)


def test_untagged_mask_of_oriented_image_is_rotated_or_requires_option():
    np.testing.assert_array_equal(read_labels(DISK, encode_with_orientation(NOISE, 6)), np.rot90(DISK, -1))
    np.testing.assert_array_equal(read_labels(DISK.T, encode_with_orientation(NOISE, 6)), DISK.T)
    image = encode_with_orientation(NOISE, 3)
    with pytest.raises(UnreadableImageError, match="mask_orientation"):
        read_labels(DISK, image)
    np.testing.assert_array_equal(read_labels(DISK, image, mask_orientation="displayed"), DISK)
    np.testing.assert_array_equal(read_labels(DISK, image, mask_orientation="stored"), DISK[::-1, ::-1])
    np.testing.assert_array_equal(read_labels(encode_with_orientation(DISK, 1), image), DISK)


@pytest.mark.parametrize("regions", ["masks", "objects"])
def test_mask_is_resampled_to_georeference_of_image(regions):
    image = encode_geotiff(NOISE.astype(np.uint8))
    mask = DISK.astype(np.uint8)
    shifted_mask = encode_geotiff(np.roll(mask, (-3, -7), (0, 1)), TRANSFORM @ rasterio.Affine.translation(7, 3))
    np.testing.assert_array_equal(read_labels(shifted_mask, image, regions), DISK)
    fine_mask = encode_geotiff(mask.repeat(2, 0).repeat(2, 1), TRANSFORM @ rasterio.Affine.scale(0.5))
    np.testing.assert_array_equal(read_labels(fine_mask, image, regions), DISK)
    with pytest.raises(UnreadableImageError, match="outside the image"):
        read_labels(encode_geotiff(mask, TRANSFORM @ rasterio.Affine.translation(500, 0)), image, regions)


@pytest.mark.parametrize(
    "mask",
    [
        TWO_DISKS,
        TWO_DISKS * 1,
        TWO_DISKS * np.uint16(65535),
        blur_mask(TWO_DISKS),
        np.rint(255 * blur_mask(TWO_DISKS)).astype(np.uint8),
    ],
    ids=["bool", "one", "65535", "probabilities", "soft bytes"],
)
def test_mask_without_ids_has_an_object_for_each_component(mask):
    assert np.count_nonzero(read_labels(mask, regions="objects") != measure.label(TWO_DISKS)) < 0.02 * TWO_DISKS.sum()


@settings(max_examples=20)
@given(st.integers(0, 999))
def test_connected_objects_match_skimage(seed):
    values = np.random.default_rng(seed).integers(0, 3, (15, 20)).repeat(4, 0).repeat(4, 1)
    np.testing.assert_array_equal(read_labels(values, regions="objects", object_ids="connected"), measure.label(values))


def test_16_bit_colors_are_distinct_ids():
    ids = ROWS // 3 * 20 + COLUMNS // 4 + 1
    colors = np.dstack([ids // 200, ids % 200, 0 * ids]).astype(np.uint16)
    assert len(np.unique(read_labels(encode_tiff(colors, photometric="rgb"), regions="objects"))) == 400


@pytest.mark.parametrize("modulus", [256, 3], ids=["overflow", "classes"])
def test_ids_of_distant_objects_require_option(modulus):
    ids = (ROWS // 3 * 20 + COLUMNS // 4 + 1) * (ROWS % 3 > 0) * (COLUMNS % 4 > 0)
    np.testing.assert_array_equal(read_labels(ids, regions="objects"), ids)
    shared_ids = (ids % modulus).astype(np.uint8)
    with pytest.raises(UnreadableImageError, match=r"distant objects share an id.*object_ids"):
        read_labels(shared_ids, regions="objects")
    np.testing.assert_array_equal(read_labels(shared_ids, regions="objects", object_ids="stored"), shared_ids)
    assert read_labels(shared_ids, regions="objects", object_ids="connected").max() == 400 - 400 // modulus


def test_wrapped_ids_are_rejected_after_the_last_id_was_deleted():
    ids = (ROWS // 3 * 20 + COLUMNS // 4 + 1) * (ROWS % 3 > 0) * (COLUMNS % 4 > 0)
    with pytest.raises(UnreadableImageError, match="wrapped around after 255"):
        read_labels(np.where((ids > 265) | (ids == 255), 0, ids).astype(np.uint8), regions="objects")


@pytest.mark.parametrize(
    ("labels", "options"),
    [(measure.label(TWO_DISKS) + 1, {"mask_threshold": 1}), (255 * ~TWO_DISKS, {"mask_value": [0]})],
    ids=["watershed", "inverted"],
)
def test_nonzero_background_requires_option(labels, options):
    with pytest.raises(UnreadableImageError, match=f"surrounds the other values.*{next(iter(options))}"):
        read_labels(labels, regions="objects")
    np.testing.assert_array_equal(read_labels(labels, regions="objects", **options), measure.label(TWO_DISKS))


def test_occluded_object_keeps_its_id():
    ids = np.where(np.abs(COLUMNS - 30) < 2, 255, DISK * 7).astype(np.uint8)
    np.testing.assert_array_equal(read_labels(ids, regions="objects"), ids)


def test_interpolated_ids_are_rejected():
    ids = ROWS // 6 * 20 + COLUMNS // 8 * 2 + 1
    with pytest.raises(UnreadableImageError, match="nearest-neighbor"):
        read_labels(np.rint(blur_mask(ids * (ROWS % 6 > 1))).astype(np.uint8), regions="objects")


def test_masked_pixels_of_label_array_are_background():
    ids = measure.label(TWO_DISKS)
    actual = read_labels(np.ma.masked_equal(ids, 1), regions="objects")
    np.testing.assert_array_equal(actual, np.where(ids == 1, 0, ids))
