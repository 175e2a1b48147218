import io

import imagecodecs
import matplotlib as mpl
import numpy as np
import png
import pytest
from PIL import ExifTags, Image
from skimage import data

from tests.data.encoders import encode_tiff, encode_with_pillow
from torchsig.data.decode import decode_samples, decode_stored_samples, may_have_high_bit_depth

RNG = np.random.default_rng(0)
RGB_8 = RNG.integers(0, 256, (32, 48, 3), dtype=np.uint8)
GRAY_8 = RGB_8[..., 0].copy()
RGB_12 = RNG.integers(0, 4096, (32, 48, 3), dtype=np.uint16)
GRAY_12 = RGB_12[..., 0].copy()


def encode_pnm(samples, max_value, is_plain=False):
    format_number = (2 if samples.ndim == 2 else 3) + (0 if is_plain else 3)
    header = f"P{format_number}\n# comment\n{samples.shape[1]} {samples.shape[0]}\n{max_value}\n".encode()
    if is_plain:
        return header + " \n".join(map(str, samples.ravel())).encode()
    return header + samples.astype(">u2" if max_value > 255 else np.uint8).tobytes()


def encode_indexed_image(indices, palette, file_format):
    image = Image.fromarray(indices)
    image.putpalette(palette.tobytes())
    return encode_with_pillow(image, file_format, optimize=False)


def encode_imagej_with_palette(indices, palette):
    return encode_tiff(indices, imagej=True, colormap=palette.T.astype(np.uint16) * 257)


def get_colormap(name):
    return mpl.colormaps[name](np.arange(256), bytes=True)[:, :3]


HIGH_BIT_DEPTH_FILES = {
    "gray jpeg 2000": (GRAY_12, lambda samples: imagecodecs.jpeg2k_encode(samples, bitspersample=12)),
    "gray j2k": (GRAY_12, lambda samples: imagecodecs.jpeg2k_encode(samples, bitspersample=12, codecformat="j2k")),
    "lossless jpeg": (GRAY_12, lambda samples: imagecodecs.jpeg8_encode(samples, lossless=True, bitspersample=12)),
    "pgm": (GRAY_12, lambda samples: encode_pnm(samples, 4095)),
    "ppm": (RGB_12, lambda samples: encode_pnm(samples, 4095)),
    "plain ppm": (RGB_12, lambda samples: encode_pnm(samples, 4095, is_plain=True)),
    "avif": (RGB_12, lambda samples: imagecodecs.avif_encode(samples, level=100, bitspersample=12, speed=10)),
}


@pytest.mark.parametrize("case", HIGH_BIT_DEPTH_FILES)
def test_12_bit_file_decodes_to_stored_values(case):
    samples, encode_samples = HIGH_BIT_DEPTH_FILES[case]
    content = encode_samples(samples)
    image = decode_samples(content)
    np.testing.assert_array_equal(image.samples, np.atleast_3d(samples))
    assert image.default_white_level == 4095
    assert may_have_high_bit_depth(content)


@pytest.mark.parametrize("samples", [GRAY_12, RGB_12], ids=["gray", "rgb"])
def test_16_bit_pnm_decodes_to_stored_values(samples):
    image = decode_samples(encode_pnm(samples, 65535))
    np.testing.assert_array_equal(image.samples, np.atleast_3d(samples))
    assert image.default_white_level == 65535


def test_lossy_12_bit_jpeg_is_decoded_and_oriented():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif_segment = b"\xff\xe1" + (len(exif.tobytes()) + 2).to_bytes(2) + exif.tobytes()
    content = imagecodecs.jpeg8_encode(GRAY_12, level=100, bitspersample=12)
    image = decode_samples(content[:2] + exif_segment + content[2:])
    np.testing.assert_allclose(image.samples[..., 0], np.rot90(GRAY_12, -1), atol=3)
    assert (image.is_lossy, image.orientation) == (True, 6)


def encode_png_with_bit_depth(samples, bit_depth):
    stream = io.BytesIO()
    png.Writer(*samples.shape[::-1], greyscale=True, bitdepth=bit_depth).write(stream, samples.tolist())
    return stream.getvalue()


@pytest.mark.parametrize("bit_depth", [1, 2, 4])
def test_low_bit_depth_samples_are_scaled_only_for_images(bit_depth):
    samples = GRAY_8 >> (8 - bit_depth)
    max_value = 2**bit_depth - 1
    tiff_samples = samples.astype(bool) if bit_depth == 1 else samples
    for content, expected_levels in (
        (encode_png_with_bit_depth(samples, bit_depth), samples),
        (encode_pnm(samples, max_value), samples),
        (encode_tiff(tiff_samples, bitspersample=bit_depth, photometric="minisblack"), samples),
        (encode_tiff(tiff_samples, bitspersample=bit_depth, photometric="miniswhite"), max_value - samples),
    ):
        np.testing.assert_array_equal(decode_stored_samples(content).samples[..., 0], samples)
        np.testing.assert_array_equal(decode_samples(content).samples[..., 0], expected_levels * (255 // max_value))


def test_pbm_stores_black_as_1():
    content = b"P1 2 1 1 0"
    assert decode_stored_samples(content).samples.tolist() == [[[1], [0]]]
    assert decode_samples(content).samples.tolist() == [[[0], [255]]]


@pytest.mark.parametrize("file_format", ["PNG", "TIFF", "BMP", "GIF"])
def test_stored_samples_of_indexed_image_are_indices(file_format):
    palette = np.uint8([[255, 255, 255], [200, 0, 0], [0, 0, 90]])
    indices = GRAY_8 % 3
    content = encode_indexed_image(indices, palette, file_format)
    image = decode_stored_samples(content)
    np.testing.assert_array_equal(image.samples[..., 0], indices)
    np.testing.assert_array_equal(image.palette[:3], palette)
    np.testing.assert_array_equal(decode_samples(content).samples, palette[indices])


@pytest.mark.parametrize("name", ["jet", "viridis", "hot", "hsv", "green"])
def test_display_colormap_is_not_applied(name):
    palette = np.uint8(np.arange(256)[:, None] * [0, 1, 0]) if name == "green" else get_colormap(name)
    for content in (
        encode_imagej_with_palette(GRAY_8, palette),
        encode_imagej_with_palette(GRAY_8, palette[::-1]),
        encode_indexed_image(GRAY_8, palette, "PNG"),
        encode_indexed_image(GRAY_8, palette, "TIFF"),
    ):
        image = decode_samples(content)
        assert image.channel_names == ["gray"]
        np.testing.assert_array_equal(image.samples[..., 0], GRAY_8)


def test_imagej_inverting_colormap_is_not_applied():
    content = encode_tiff(GRAY_8, description="ImageJ=1.54f\n", metadata=None, photometric="miniswhite")
    np.testing.assert_array_equal(decode_samples(content).samples[..., 0], GRAY_8)


@pytest.mark.parametrize("color_count", [4, 64, 256])
def test_palette_of_quantized_image_is_applied(color_count):
    photograph = Image.fromarray(data.immunohistochemistry()[:64, :64]).quantize(color_count)
    palette = np.zeros((256, 3), np.uint8)
    palette[:color_count] = np.reshape(photograph.getpalette(), (-1, 3))
    monochrome_image = Image.fromarray(get_colormap("copper")[GRAY_8]).quantize(color_count)
    luma_order = np.argsort(palette[:color_count] @ [0.3, 0.59, 0.11])
    for content, image in (
        (encode_with_pillow(photograph.remap_palette(luma_order.tolist()), "PNG"), photograph),
        (encode_with_pillow(photograph, "PNG"), photograph),
        (encode_imagej_with_palette(np.asarray(photograph), palette), photograph),
        (encode_with_pillow(monochrome_image, "PNG"), monochrome_image),
    ):
        np.testing.assert_array_equal(decode_samples(content).samples, image.convert("RGB"))


CODECS = {
    "png": lambda: encode_with_pillow(RGB_8, "PNG"),
    "jpeg": lambda: encode_with_pillow(RGB_8, "JPEG"),
    "avif": lambda: encode_with_pillow(RGB_8, "AVIF", speed=10),
    "webp": lambda: encode_with_pillow(RGB_8, "WEBP"),
    "lossless webp": lambda: encode_with_pillow(RGB_8, "WEBP", lossless=True, xmp=b"odd"),
    "jpeg 2000": lambda: encode_with_pillow(RGB_8, "JPEG2000", irreversible=True),
    "lossless jpeg 2000": lambda: encode_with_pillow(RGB_8, "JPEG2000"),
    "lzw tiff": lambda: encode_tiff(RGB_8, compression="lzw"),
    "jpeg tiff": lambda: encode_with_pillow(RGB_8, "TIFF", compression="jpeg"),
    "lossless jpeg tiff": lambda: encode_tiff(GRAY_8, compression="jpeg", compressionargs={"lossless": True}),
    "webp tiff": lambda: encode_tiff(RGB_8, compression="webp", compressionargs={"lossless": False, "level": 50}),
    "lossless webp tiff": lambda: encode_tiff(RGB_8, compression="webp"),
    "jpeg 2000 tiff": lambda: encode_tiff(RGB_8, compression="jpeg2000", compressionargs={"level": 30}),
    "jpeg xl tiff": lambda: encode_tiff(GRAY_8, compression="jpegxl", compressionargs={"distance": 2}),
    "16-bit jpeg xl tiff": lambda: encode_tiff(RGB_12[:21], compression="jpegxl", compressionargs={"distance": 2}),
    "lossless jpeg xl tiff": lambda: encode_tiff(GRAY_8, compression="jpegxl"),
    "lossless 16-bit jpeg xl tiff": lambda: encode_tiff(RGB_12[:21], compression="jpegxl"),
}


@pytest.mark.parametrize("codec", CODECS)
def test_is_lossy_matches_whether_samples_changed(codec):
    image = decode_stored_samples(CODECS[codec]())
    original_samples = RGB_12[:21] if image.has_high_bit_depth else RGB_8[..., : image.plane_count]
    assert image.is_lossy != np.array_equal(image.samples, original_samples)
