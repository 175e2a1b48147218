import io

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

from tests.data.encoders import encode_tiff, encode_with_pillow
from torchsig.data.decode import decode_image, decode_samples, may_have_high_bit_depth

RNG = np.random.default_rng(0)
RGB_8 = RNG.integers(0, 256, (20, 30, 3), dtype=np.uint8)
RGB_12 = RNG.integers(0, 4096, (20, 30, 3), dtype=np.uint16)


def decode_pixels(content, **decode_options):
    return decode_image(content, **decode_options).permute(1, 2, 0).numpy()


@pytest.mark.parametrize(
    "tiff_options",
    [
        {"planarconfig": "separate", "photometric": "rgb"},
        {"tile": (16, 16), "compression": "zlib"},
        {"compression": "lzw", "predictor": True},
        {"bigtiff": True},
        {"byteorder": ">"},
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("samples", "expected_dtype"), [(RGB_8, np.uint8), (RGB_12, np.float32)], ids=["8-bit", "16-bit"]
)
def test_tiff_storage_layout_does_not_change_pixels(samples, expected_dtype, tiff_options):
    stored_samples = samples.transpose(2, 0, 1) if tiff_options.get("planarconfig") == "separate" else samples
    pixels = decode_pixels(encode_tiff(stored_samples, **tiff_options), white_level=1)
    assert pixels.dtype == expected_dtype
    np.testing.assert_array_equal(pixels, samples)


def test_tiff_inverts_16_bit_cmyk_and_miniswhite():
    cmyk_samples = np.tile(np.uint16([0, 65535, 32768, 13107]), (5, 6, 1))
    rgb_pixels = decode_pixels(encode_tiff(cmyk_samples, photometric="separated"))
    corner_pixel = rgb_pixels[0, 0]
    np.testing.assert_allclose(corner_pixel, [0.8, 0, 0.4], atol=1e-4)
    black_plane = cmyk_samples[..., 3]
    gray_pixels = decode_pixels(encode_tiff(black_plane, photometric="miniswhite"))
    np.testing.assert_allclose(gray_pixels, 0.8, atol=1e-4)


def test_tiff_preserves_float_and_signed_values():
    float_samples = RNG.normal(size=(8, 9, 1)).astype(np.float32)
    np.testing.assert_array_equal(decode_pixels(encode_tiff(float_samples[..., 0])), float_samples)
    signed_samples = (float_samples * 1000).astype(np.int16)
    np.testing.assert_allclose(decode_pixels(encode_tiff(signed_samples[..., 0])), signed_samples / 32767, rtol=1e-6)


def test_tiff_reassembles_channels_last_array_stored_as_one_page_per_row():
    samples = RNG.integers(0, 4096, (20, 30, 5), dtype=np.uint16)
    np.testing.assert_array_equal(decode_pixels(encode_tiff(samples), white_level=1), samples)


@pytest.mark.parametrize(
    ("file_format", "metadata", "expected_names"),
    [
        ("ome", {"Channel": {"Name": ["DAPI", "α-tubulin"]}}, ["DAPI", "α-tubulin"]),
        ("imagej", {"Labels": ["DAPI", "α-tubulin"]}, ["DAPI", "α-tubulin"]),
        ("ome", {"Channel": {"Name": ["001", "7E5"]}}, ["001", "7E5"]),
        ("ome", {"Channel": {"Name": ["true", "1.50"]}}, ["true", "1.50"]),
        ("imagej", {"Labels": ["001", "7E5"]}, ["001", "7E5"]),
        ("imagej", {"Labels": ["a", "a"]}, None),
    ],
)
def test_tiff_reads_unique_channel_names_from_metadata(file_format, metadata, expected_names):
    content = encode_tiff(np.zeros((2, 8, 8), np.uint16), metadata={"axes": "CYX", **metadata}, **{file_format: True})
    assert decode_samples(content).channel_names == expected_names


@pytest.mark.parametrize(("index_dtype", "palette_scale"), [(np.uint8, 1), (np.uint8, 257), (np.uint16, 257)])
def test_tiff_maps_palette_indices_to_colors(index_dtype, palette_scale):
    palette = RNG.integers(0, 256, (3, np.iinfo(index_dtype).max + 1), dtype=np.uint16)
    indices = RNG.integers(0, palette.shape[1], (20, 30)).astype(index_dtype)
    pixels = decode_pixels(encode_tiff(indices, photometric="palette", colormap=palette * palette_scale))
    np.testing.assert_array_equal(pixels, palette.T[indices])


@pytest.mark.parametrize(
    "tiff_options", [{"compression": "webp"}, {"compression": "jpeg2000"}, {"bigtiff": True, "byteorder": ">"}], ids=str
)
def test_tiff_decodes_variants_unsupported_by_pillow(tiff_options):
    np.testing.assert_array_equal(decode_pixels(encode_tiff(RGB_8, **tiff_options)), RGB_8)


def test_tiff_with_jpeg_compression_matches_pillow():
    for content in (encode_tiff(RGB_8, compression="jpeg"), encode_with_pillow(RGB_8, "TIFF", compression="jpeg")):
        np.testing.assert_allclose(decode_pixels(content), np.asarray(Image.open(io.BytesIO(content))), atol=1)


@pytest.mark.parametrize("extra_page", [RGB_8[::2, ::2], RGB_8[..., 0] > 9], ids=["downscaled", "mask"])
@pytest.mark.parametrize("metadata", [None, {}])
def test_tiff_ignores_page_with_different_shape_or_dtype(extra_page, metadata):
    stream = io.BytesIO()
    with tifffile.TiffWriter(stream) as writer:
        writer.write(RGB_8, metadata=metadata)
        writer.write(extra_page, metadata=metadata)
    np.testing.assert_array_equal(decode_pixels(stream.getvalue()), RGB_8)


def test_tiff_ignores_reduced_resolution_page():
    stream = io.BytesIO()
    with tifffile.TiffWriter(stream) as writer:
        writer.write(RGB_8)
        writer.write(RGB_8[::2, ::2], subfiletype=1)
    np.testing.assert_array_equal(decode_pixels(stream.getvalue()), RGB_8)


@pytest.mark.parametrize("preview", [RGB_8, RGB_8[::2, ::2], RGB_8[..., 0].repeat(2, 0).repeat(2, 1)])
@pytest.mark.parametrize("preview_options", [{}, {"subfiletype": 1, "subifds": 1}], ids=["page", "subifd"])
def test_tiff_reads_high_bit_depth_page_after_preview(preview, preview_options):
    stream = io.BytesIO()
    with tifffile.TiffWriter(stream) as writer:
        writer.write(preview, metadata=None, **preview_options)
        writer.write(RGB_12[..., 0], metadata=None)
    assert may_have_high_bit_depth(stream.getvalue())
    np.testing.assert_array_equal(decode_samples(stream.getvalue()).samples, RGB_12[..., :1])


@pytest.mark.parametrize("dtype", [np.float32, np.int16])
def test_tiff_does_not_invert_floats_or_signed_integers(dtype):
    content = encode_tiff(RGB_12[..., 0].astype(dtype), photometric="miniswhite")
    np.testing.assert_array_equal(decode_pixels(content, white_level=1), RGB_12[..., :1])


@pytest.mark.parametrize("mode", ["1", "L", "CMYK", "LAB"])
def test_tiff_color_modes_match_pillow(mode):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    options = {"compression": "group4", "tiffinfo": {262: 0, 274: 6}} if mode == "1" else {"exif": exif}
    content = encode_with_pillow(Image.fromarray(RGB_8).convert(mode), "TIFF", **options)
    expected = np.atleast_3d(Image.open(io.BytesIO(content)).convert("L" if mode in "1L" else "RGB"))
    assert expected.shape[:2] == (30, 20)
    np.testing.assert_array_equal(decode_pixels(content), expected)


@pytest.mark.parametrize("axes", ["ZYX", "CYX"])
def test_tiff_reads_single_page_with_the_ome_description_of_its_stack(axes):
    stack_content = encode_tiff(np.zeros((5, 20, 30), np.uint16), ome=True, metadata={"axes": axes})
    description = tifffile.TiffFile(io.BytesIO(stack_content)).ome_metadata
    content = encode_tiff(RGB_12[..., 0], description=description, metadata=None)
    np.testing.assert_array_equal(decode_samples(content).samples, RGB_12[..., :1])
