import io
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import png
import pytest
import tifffile
import torch
from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngInfo
from skimage import data

from tests.data.encoders import encode_npy, encode_tiff, encode_with_pillow
from torchsig.data.decode import MAX_PIXELS, UnreadableImageError, decode_image, decode_samples

RNG = np.random.default_rng(0)
RGB_8 = RNG.integers(0, 256, (20, 30, 3), dtype=np.uint8)
RGB_12 = RNG.integers(0, 4096, (20, 30, 3), dtype=np.uint16)
# The transform from stored to displayed pixels for each orientation, from the EXIF standard.
ORIENTATION_TRANSFORMS = {
    1: lambda pixels: pixels,
    2: np.fliplr,
    3: lambda pixels: np.rot90(pixels, 2),
    4: np.flipud,
    5: lambda pixels: pixels.swapaxes(0, 1),
    6: lambda pixels: np.rot90(pixels, -1),
    7: lambda pixels: np.rot90(pixels, 2).swapaxes(0, 1),
    8: np.rot90,
}


def decode_pixels(source, **decode_options):
    return decode_image(source, **decode_options).permute(1, 2, 0).numpy()


def test_decode_matches_pypng_on_pngsuite(shared_directory, caplog):
    paths = sorted((shared_directory / "data/formats/pngsuite").glob("*.png"))
    assert len(paths) > 150
    for path in paths:
        reader = png.Reader(bytes=path.read_bytes())
        reader.preamble()
        reader.sbit = None  # Viewers ignore the sBIT chunk and display all stored bits.
        width, height, rows, info = reader.asDirect()
        expected = np.array([list(row) for row in rows]).reshape(height, width, -1) / (2 ** info["bitdepth"] - 1)
        if info["alpha"]:
            colors = expected[..., :-1]
            alpha = expected[..., -1:]
            expected = 1 - (1 - colors) * alpha
        if info["bitdepth"] == 16:
            np.testing.assert_allclose(decode_pixels(path), expected, atol=1e-6, err_msg=path.name)
        else:
            np.testing.assert_allclose(decode_pixels(path), expected * 255, atol=0.51, err_msg=path.name)
    assert not caplog.records


@pytest.mark.parametrize("orientation", range(9))
def test_decode_applies_orientation_to_real_photographs(shared_directory, orientation):
    path = shared_directory / f"data/formats/exif/Portrait_{orientation}.jpg"
    orient_pixels = ORIENTATION_TRANSFORMS[orientation or 1]
    expected = orient_pixels(imagecodecs.jpeg8_decode(path.read_bytes()))
    assert expected.shape == (1800, 1200, 3)
    assert np.abs(decode_pixels(path).astype(np.int16) - expected).mean() < 0.5


@pytest.mark.parametrize("orientation", ORIENTATION_TRANSFORMS)
def test_decode_applies_orientation_in_every_format(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    tiff_tags = [(ExifTags.Base.Orientation.value, "H", 1, orientation)]
    for content, stored_pixels in (
        (encode_with_pillow(RGB_8, "JPEG", exif=exif), decode_pixels(encode_with_pillow(RGB_8, "JPEG"))),
        (encode_with_pillow(RGB_8, "PNG", exif=exif), RGB_8),
        (encode_with_pillow(RGB_8, "WEBP", lossless=True, exif=exif), RGB_8),
        (encode_tiff(RGB_8, extratags=tiff_tags), RGB_8),
        (encode_tiff(RGB_8, extratags=tiff_tags, compression="lzw"), RGB_8),
        (encode_tiff(RGB_8[..., 0], extratags=tiff_tags), RGB_8[..., :1]),
        (encode_tiff(RGB_12, extratags=tiff_tags), RGB_12),
        (encode_with_pillow(RGB_12[..., 0], "PNG", exif=exif), RGB_12[..., :1]),
    ):
        expected = ORIENTATION_TRANSFORMS[orientation](stored_pixels)
        np.testing.assert_array_equal(decode_pixels(content, white_level=1), expected)


def test_decode_ignores_corrupt_exif():
    content = encode_with_pillow(RGB_8, "PNG", exif=b"Exif\0\0not a header")
    np.testing.assert_array_equal(decode_pixels(content), RGB_8)


@pytest.mark.parametrize("file_format", ["PNG", "TIFF", "BMP", "PPM", "JPEG2000"])
@pytest.mark.parametrize("channel_count", [1, 3])
def test_decode_returns_exact_channels_last_pixels_for_lossless_formats(file_format, channel_count):
    image = decode_image(encode_with_pillow(RGB_8[..., :channel_count].squeeze(), file_format))
    assert image.dtype == torch.uint8
    assert image.permute(1, 2, 0).is_contiguous()
    np.testing.assert_array_equal(image.permute(1, 2, 0), RGB_8[..., :channel_count])


@pytest.mark.parametrize("file_format", ["JPEG", "TIFF"])
def test_decode_converts_cmyk_to_rgb(file_format):
    content = encode_with_pillow(Image.new("CMYK", (16, 16), (0, 255, 128, 51)), file_format)
    center_pixel = decode_pixels(content)[8, 8]
    np.testing.assert_allclose(center_pixel, [204, 0, 102], atol=2)


def test_decode_composites_alpha_over_white():
    palette_image = Image.new("P", (2, 1))
    palette_image.putpalette([10, 20, 30, 200, 0, 0])
    palette_image.putpixel((1, 0), 1)
    for file_format in ("PNG", "GIF"):
        content = encode_with_pillow(palette_image, file_format, transparency=0)
        assert decode_pixels(content).tolist() == [[[255, 255, 255], [200, 0, 0]]]
    assert decode_pixels(encode_with_pillow(Image.new("LA", (1, 1), (0, 51)), "PNG")).tolist() == [[[204]]]
    for alpha_type, red in (("unassalpha", 255), ("assocalpha", 51)):
        samples = np.tile(np.uint8([red, 0, 0, 51]), (5, 6, 1))
        content = encode_tiff(samples, photometric="rgb", extrasamples=[alpha_type])
        corner_pixel = decode_pixels(content)[0, 0]
        assert corner_pixel.tolist() == [255, 204, 204]
    # Both alpha values are 20%, in 12 and in 16 bits.
    for alpha in (819, 13107):
        content = imagecodecs.png_encode(np.tile(np.uint16([4095, 0, 0, alpha]), (5, 6, 1)))
        corner_pixel = decode_pixels(content, white_level=4095)[0, 0]
        np.testing.assert_allclose(corner_pixel, [1, 0.8, 0.8], atol=1e-6)


def test_decode_converts_icc_profile_to_srgb():
    linear_profile = imagecodecs.cms_profile(
        "rgb", whitepoint=(0.3127, 0.329, 1), primaries=(0.64, 0.33, 1, 0.3, 0.6, 1, 0.15, 0.06, 1), gamma=1.0
    )
    linear_rgb = RGB_8 / 255
    expected = np.where(linear_rgb <= 0.0031308, 12.92 * linear_rgb, 1.055 * linear_rgb ** (1 / 2.4) - 0.055) * 255
    content = encode_with_pillow(RGB_8, "PNG", icc_profile=linear_profile)
    np.testing.assert_allclose(decode_pixels(content), expected, atol=2)


def test_decode_ignores_srgb_and_invalid_icc_profiles():
    for icc_profile in (imagecodecs.cms_profile("srgb"), b"not a profile"):
        np.testing.assert_array_equal(decode_pixels(encode_with_pillow(RGB_8, "PNG", icc_profile=icc_profile)), RGB_8)


@pytest.mark.parametrize("encode_array", [imagecodecs.png_encode, encode_tiff])
@pytest.mark.parametrize("channel_count", [1, 3])
def test_decode_preserves_16_bit_precision_without_clipping(encode_array, channel_count):
    samples = RGB_12[..., :channel_count].copy()
    content = encode_array(samples.squeeze())
    np.testing.assert_allclose(decode_pixels(content), samples / 65535, rtol=1e-6)
    np.testing.assert_allclose(decode_pixels(content, white_level=1023), samples / 1023, rtol=1e-6)


CHANNEL_ENCODERS = {
    "ome": lambda planes: encode_tiff(planes, ome=True, photometric="minisblack", metadata={"axes": "CYX"}),
    "imagej": lambda planes: encode_tiff(planes, imagej=True, metadata={"axes": "CYX", "mode": "composite"}),
    "planar": lambda planes: encode_tiff(planes, photometric="minisblack", planarconfig="separate"),
    "interleaved": lambda planes: encode_tiff(np.dstack(planes), photometric="minisblack", planarconfig="contig"),
    "pages": lambda planes: encode_tiff(planes, photometric="minisblack"),
    "npy": encode_npy,
    "npy, channels last": lambda planes: encode_npy(np.dstack(planes)),
    "tensor": torch.from_numpy,
}


@pytest.mark.parametrize("layout", CHANNEL_ENCODERS)
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_decode_preserves_all_channels(layout, dtype):
    for channel_count in (2, 3, 4, 5, 12):
        is_rgba = (layout, dtype, channel_count) == ("npy, channels last", np.uint8, 4)
        if not is_rgba:
            planes = RNG.integers(0, 256, (channel_count, 20, 30)).astype(dtype)
            np.testing.assert_array_equal(decode_image(CHANNEL_ENCODERS[layout](planes), white_level=1), planes)


RGBA_ENCODERS = {
    "tiff": lambda samples: encode_tiff(samples, photometric="rgb", extrasamples=["unassalpha"]),
    "png": imagecodecs.png_encode,
    "array": lambda samples: samples,
}


@pytest.mark.parametrize("layout", RGBA_ENCODERS)
def test_alpha_plane_with_texture_is_a_channel(layout):
    band = data.grass()[:20, :30]
    enlarged_band = np.asarray(Image.fromarray(band[:5, :8]).resize((30, 20), Image.BICUBIC))
    band_with_border = band * (np.arange(30) > 18)
    for plane in (band, band // 32 + 1, enlarged_band, band_with_border):
        samples = np.dstack([RGB_8, plane]).astype(np.uint8)
        image = decode_samples(RGBA_ENCODERS[layout](samples))
        assert image.channel_names == ["red", "green", "blue", "alpha"]
        np.testing.assert_array_equal(image.render_pixels(), samples)


@pytest.mark.parametrize("layout", RGBA_ENCODERS)
def test_alpha_plane_without_texture_is_transparency(layout):
    radius = np.hypot(*np.ogrid[-10:10, -15:15])
    for plane in (255 * (radius < 8), 255 - 13 * radius, (9 - radius).clip(0, 2) * 127.5, np.full_like(radius, 128)):
        alpha = plane.astype(np.uint8)[..., None]
        pixels = decode_pixels(RGBA_ENCODERS[layout](np.dstack([RGB_8, alpha])))
        np.testing.assert_allclose(pixels, 255 - (255 - RGB_8) * (alpha / 255), atol=1)


def test_alpha_tag_is_ignored_in_planar_and_high_bit_depth_tiff():
    planes = np.stack([*RGB_8.transpose(2, 0, 1), np.full((20, 30), 128, np.uint8)])
    rgba_options = {"photometric": "rgb", "extrasamples": ["unassalpha"]}
    for source in (
        encode_tiff(planes, planarconfig="separate", **rgba_options),
        encode_tiff(np.dstack(planes).astype(np.uint16), **rgba_options),
    ):
        np.testing.assert_array_equal(decode_image(source, white_level=1), planes)


@pytest.mark.parametrize("shape", [(3, 8, 60), (16, 40, 50), (64, 40, 50), (64, 32, 32), (200, 48, 48), (30, 90, 400)])
def test_decode_detects_leading_or_trailing_channel_axis(shape):
    planes = np.zeros(shape, np.uint16)
    assert decode_image(planes).shape == shape
    assert decode_image(np.moveaxis(planes, 0, -1)).shape == shape


def test_decode_preserves_bit_depth_of_rgb_jpeg_2000():
    content = imagecodecs.jpeg2k_encode(RGB_12, bitspersample=12)
    np.testing.assert_allclose(decode_pixels(content), RGB_12 / 4095, rtol=1e-6)
    np.testing.assert_array_equal(decode_pixels(imagecodecs.jpeg2k_encode(RGB_12), white_level=1), RGB_12)


def test_decode_accepts_png_with_large_xmp_chunk():
    png_info = PngInfo()
    png_info.add_itxt("XML:com.adobe.xmp", "<x/>" * 2**19, zip=True)
    np.testing.assert_array_equal(decode_pixels(encode_with_pillow(RGB_8, "PNG", pnginfo=png_info)), RGB_8)


def test_decode_ignores_mpo_preview_frame():
    content = encode_with_pillow(RGB_8, "MPO", save_all=True, append_images=[Image.new("RGB", (8, 8))])
    assert decode_pixels(content).shape == RGB_8.shape


def test_min_side_reduces_only_jpeg_decoding_size():
    content = encode_with_pillow(Image.new("RGB", (6000, 4000), (200, 100, 50)), "JPEG")
    assert decode_image(content, min_side=224).shape == (3, 500, 750)
    assert decode_image(content, min_side=251).shape == (3, 1000, 1500)
    assert decode_image(encode_with_pillow(RGB_8, "PNG"), min_side=2).shape == (3, 20, 30)


def test_decode_is_thread_safe():
    contents = [
        encode_with_pillow(np.roll(RGB_8, shift), file_format)
        for shift in range(20)
        for file_format in ("JPEG", "PNG", "TIFF")
    ]
    with ThreadPoolExecutor(4) as executor:
        for content, image in zip(contents, executor.map(decode_image, contents), strict=True):
            assert torch.equal(image, decode_image(content))


def encode_png_with_declared_size(width, height, bit_depth):
    rgb_color_type = 2
    header_chunk = b"IHDR" + struct.pack(">IIBB3x", width, height, bit_depth, rgb_color_type)
    checksum = struct.pack(">I", zlib.crc32(header_chunk))
    content = encode_with_pillow(RGB_8, "PNG")
    header_start = content.index(b"IHDR")
    header_end = header_start + len(header_chunk) + len(checksum)
    return content[:header_start] + header_chunk + checksum + content[header_end:]


def encode_tiff_with_declared_width(width):
    stream = io.BytesIO(encode_tiff(RGB_12))
    with tifffile.TiffFile(stream) as tiff:
        tiff.pages.first.tags["ImageWidth"].overwrite(width)
    return stream.getvalue()


def truncate_content(content):
    return content[: len(content) * 2 // 3]


# The file content and the expected error message of each case.
UNREADABLE_FILES = {
    "empty": (b"", "empty"),
    "text": (b"<html>404</html>", "not an image"),
    "truncated jpeg": (truncate_content(encode_with_pillow(RGB_8, "JPEG", quality=100)), "truncated"),
    "truncated png": (truncate_content(encode_with_pillow(RGB_8, "PNG")), "truncated"),
    "truncated 16-bit png": (truncate_content(imagecodecs.png_encode(RGB_12)), "truncated"),
    "truncated tiff": (truncate_content(encode_tiff(RGB_8)), "truncated"),
    "truncated 16-bit tiff": (truncate_content(encode_tiff(RGB_12)), "truncated"),
    "truncated 16-bit lzw tiff": (truncate_content(encode_tiff(RGB_12, compression="lzw")), "truncated"),
    "truncated npy": (truncate_content(encode_npy(RGB_12)), "truncated"),
    "rgb pages": (encode_tiff(np.stack([RGB_8, RGB_8])), "multi-page"),
    "animation": (
        encode_with_pillow(RGB_8, "GIF", save_all=True, append_images=[Image.fromarray(~RGB_8)]),
        "animation",
    ),
    "z stack": (
        encode_tiff(np.zeros((3, 8, 8), np.uint16), imagej=True, metadata={"axes": "ZYX"}),
        "stack with a z axis",
    ),
    "z stack stored as rgb": (
        encode_tiff(
            np.zeros((3, 8, 8), np.uint16), photometric="rgb", planarconfig="separate", metadata={"axes": "ZYX"}
        ),
        "stack with a z axis",
    ),
    "time series": (
        encode_tiff(np.zeros((3, 2, 8, 8), np.uint8), ome=True, metadata={"axes": "TCYX"}),
        "stack with a time axis",
    ),
    "unlabeled pages": (
        encode_with_pillow(RGB_8[..., 0], "TIFF", save_all=True, append_images=[Image.new("L", (30, 20))]),
        "multi-page",
    ),
    "object dtype": (encode_npy(np.array([{}])), "dtype, got object"),
    "vector": (encode_npy(np.zeros(7)), r"shape \(7,\)"),
    "nan": (encode_tiff(np.full((8, 8), np.nan, np.float32)), "non-finite"),
    "complex dtype": (encode_tiff(np.zeros((8, 8), np.complex64)), "complex"),
    "png above the torchsig limit": (encode_png_with_declared_size(MAX_PIXELS // 1000 + 1, 1000, 8), "limit"),
    "png above pillow's limit": (encode_png_with_declared_size(100_000, 100_000, 16), "limit"),
    "tiff above the torchsig limit": (encode_tiff_with_declared_width(2**30), "limit"),
}


@pytest.mark.parametrize("case", UNREADABLE_FILES)
def test_decode_reports_cause_for_unreadable_file(case):
    content, message = UNREADABLE_FILES[case]
    with pytest.raises(UnreadableImageError, match=message):
        decode_image(content)


def test_decode_error_for_missing_file_omits_the_path(tmp_path):
    with pytest.raises(UnreadableImageError, match=r"^no such file or directory$"):
        decode_image(tmp_path / "missing.png")
