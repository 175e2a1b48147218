import io
import logging
import struct
from concurrent.futures import ThreadPoolExecutor

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image
from PIL import ImageFile as PillowImageFile

from tests.data.encoders import encode_npy, encode_tiff, encode_with_pillow
from torchsig.data.decode import UnreadableImageError, decode_samples, open_checked_stream

HEIGHT = 20
WIDTH = 30
# The size in bytes of the length that precedes the type of a PNG chunk or a JP2 box.
LENGTH_FIELD_SIZE = 4
RNG = np.random.default_rng(0)
RGB = RNG.integers(0, 256, (HEIGHT, WIDTH, 3), dtype=np.uint8)
GRAY = RGB[..., 0].copy()
RGB_16 = RNG.integers(0, 4096, (HEIGHT, WIDTH, 3), dtype=np.uint16)
GRAY_16 = RGB_16[..., 0].copy()
CHANNELS = RNG.integers(0, 4096, (6, HEIGHT, WIDTH), dtype=np.uint16)
OME_METADATA = {"axes": "CYX", "Channel": {"Name": list("abcdef")}}


def encode_pyramid(use_subifds):
    stream = io.BytesIO()
    with tifffile.TiffWriter(stream) as writer:
        writer.write(GRAY_16, tile=(16, 16), compression="lzw", subifds=1 if use_subifds else None)
        writer.write(GRAY_16[::2, ::2], tile=(16, 16), compression="lzw", subfiletype=1)
    return stream.getvalue()


def encode_sparse_tiff():
    tiles = iter([GRAY_16[:16, :16], None, None, GRAY_16[:16, :16]])
    return encode_tiff(tiles, shape=GRAY_16.shape, dtype=np.uint16, tile=(16, 16), compression="zlib")


def encode_ascii_pnm(header, array):
    return f"{header}\n{' '.join(map(str, array.flatten()))}\n".encode()


def encode_run_length_bmp():
    pixel_data = b"".join(bytes([WIDTH, row, 0, 0]) for row in range(HEIGHT)) + b"\0\1"
    palette = b"".join(bytes([index, 0, 255 - index, 0]) for index in range(HEIGHT))
    file_header_size = 14
    info_header_size = 40
    plane_count = 1
    bit_depth = 8
    rle8_compression = 1
    palette_length = HEIGHT
    header = struct.pack("<IiiHH", info_header_size, WIDTH, HEIGHT, plane_count, bit_depth)
    header += struct.pack("<II8xI4x", rle8_compression, len(pixel_data), palette_length)
    offset = file_header_size + len(header) + len(palette)
    return b"BM" + struct.pack("<I4xI", offset + len(pixel_data), offset) + header + palette + pixel_data


def encode_png_with_trailing_exif():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    content = encode_with_pillow(RGB, "PNG", exif=exif)
    exif_offset = content.index(b"eXIf") - LENGTH_FIELD_SIZE
    data_offset = content.index(b"IDAT") - LENGTH_FIELD_SIZE
    end_offset = content.rindex(b"IEND") - LENGTH_FIELD_SIZE
    exif_chunk = content[exif_offset:data_offset]
    data_chunks = content[data_offset:end_offset]
    return content[:exif_offset] + data_chunks + exif_chunk + content[end_offset:]


def encode_jpeg_with_thumbnail():
    return encode_with_pillow(RGB, "JPEG", comment=encode_with_pillow(GRAY[:8, :8], "JPEG"))


def encode_jp2_with_unbounded_box():
    content = encode_with_pillow(RGB, "JPEG2000")
    offset = content.index(b"jp2c")
    return content[: offset - LENGTH_FIELD_SIZE] + bytes(LENGTH_FIELD_SIZE) + content[offset:]


FILES = {
    **{
        f"tiff {compression} strips": encode_tiff(GRAY_16, compression=compression, rowsperstrip=8)
        for compression in (None, "lzw", "zlib", "packbits", "zstd", "lzma", "png", "jpeg2000", "jpegxl", "lerc")
    },
    **{f"tiff {name}": encode_tiff(RGB, compression=name) for name in ("jpeg", "webp")},
    "tiff tiles": encode_tiff(GRAY_16, tile=(16, 16)),
    "tiff sparse tiles": encode_sparse_tiff(),
    "tiff planar": encode_tiff(CHANNELS, photometric="minisblack", planarconfig="separate", compression="lzw"),
    "tiff pages": encode_tiff(CHANNELS, photometric="minisblack", metadata=None),
    "tiff big-endian": encode_tiff(GRAY_16, byteorder=">", compression="lzw"),
    "tiff palette": encode_tiff(GRAY, colormap=RNG.integers(0, 65536, (3, 256), dtype=np.uint16)),
    "tiff trailing directory": encode_with_pillow(GRAY, "TIFF", compression="tiff_lzw"),
    "tiff group 4": encode_with_pillow(GRAY > 99, "TIFF", compression="group4"),
    "tiff 1 bit": encode_with_pillow(GRAY > 99, "TIFF"),
    "tiff pyramid in pages": encode_pyramid(use_subifds=False),
    "tiff pyramid in subifds": encode_pyramid(use_subifds=True),
    "bigtiff": encode_tiff(CHANNELS, bigtiff=True, photometric="minisblack", compression="lzw"),
    "ome": encode_tiff(CHANNELS, ome=True, metadata=OME_METADATA),
    "ome lzw": encode_tiff(CHANNELS, ome=True, metadata=OME_METADATA, compression="lzw"),
    "imagej": encode_tiff(CHANNELS, imagej=True, metadata={"axes": "CYX", "Labels": list("abcdef")}),
    "imagej single directory": encode_tiff(CHANNELS, imagej=True, truncate=True, metadata={"axes": "CYX"}),
    "png": encode_with_pillow(GRAY, "PNG"),
    "png 16 bits": imagecodecs.png_encode(GRAY_16),
    "png 16-bit rgb": imagecodecs.png_encode(RGB_16),
    "png trailing exif": encode_png_with_trailing_exif(),
    "jpeg": encode_jpeg_with_thumbnail(),
    "jpeg progressive": encode_with_pillow(RGB, "JPEG", progressive=True),
    "mpo": encode_with_pillow(RGB, "MPO", save_all=True, append_images=[Image.new("RGB", (8, 8))]),
    "jp2": encode_with_pillow(GRAY, "JPEG2000"),
    "jp2 unbounded box": encode_jp2_with_unbounded_box(),
    "jp2 16-bit rgb": imagecodecs.jpeg2k_encode(RGB_16),
    "j2k tiles": encode_with_pillow(RGB, "JPEG2000", no_jp2=True, tile_size=(16, 16)),
    "webp": encode_with_pillow(RGB, "WEBP"),
    "webp lossless": encode_with_pillow(RGB, "WEBP", lossless=True),
    "avif": encode_with_pillow(RGB, "AVIF"),
    "bmp": encode_with_pillow(RGB, "BMP"),
    "bmp 1 bit": encode_with_pillow(GRAY > 99, "BMP"),
    "bmp run length": encode_run_length_bmp(),
    "gif": encode_with_pillow(GRAY, "GIF", comment=b"comment"),
    "pbm": encode_with_pillow(GRAY > 99, "PPM"),
    "pgm 16 bits": encode_with_pillow(GRAY_16, "PPM"),
    "ppm": encode_with_pillow(RGB, "PPM"),
    "ppm 12 bits": b"P6 30 20 4095\n" + RGB_16.astype(">u2").tobytes(),
    "pfm": encode_with_pillow(GRAY.astype(np.float32), "PPM"),
    "ascii pbm": encode_ascii_pnm("P1 30 20", GRAY % 2),
    "ascii pgm": encode_ascii_pnm("P2\n# comment\n30 20 255", np.append(GRAY.flatten()[:-1], 7)),
    "npy": encode_npy(GRAY_16),
}


def sample_lengths(content, count):
    """Return a seeded sample of lengths to truncate ``content`` to, with all that remove at most 14 bytes."""
    random_lengths = np.random.default_rng(0).integers(1, len(content), count).tolist()
    return sorted({*random_lengths, *range(1, 40, 3), *range(len(content) - 14, len(content))})


def assert_intact_or_truncated(decode_content, content, lengths):
    expected = decode_content(content)
    for length in lengths:
        try:
            actual = decode_content(content[:length])
        except UnreadableImageError as error:
            assert "truncated" in str(error), length
        else:
            np.testing.assert_equal(actual, expected, err_msg=f"{length} of {len(content)} bytes")


def decode_fields(content):
    return vars(decode_samples(content))


@pytest.fixture(params=[False, True], ids=["strict pillow", "lenient pillow"])
def pillow_truncation_mode(request, monkeypatch):
    monkeypatch.setattr(PillowImageFile, "LOAD_TRUNCATED_IMAGES", request.param)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", FILES)
def test_truncated_image_is_intact_or_rejected(name, pillow_truncation_mode, caplog, capfd):
    assert_intact_or_truncated(decode_fields, FILES[name], sample_lengths(FILES[name], 100))
    assert not caplog.records
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("file_format", ["GIF", "PNG", "WEBP", "TIFF"])
def test_truncated_animation_is_not_read_as_its_first_frame(file_format, pillow_truncation_mode):
    content = encode_with_pillow(GRAY[:6, :6], file_format, save_all=True, append_images=[Image.new("L", (6, 6))])
    for length in range(1, len(content) + 1):
        with pytest.raises(UnreadableImageError, match=r"truncated|animation|multi-page"):
            decode_samples(content[:length]).render_pixels()


@pytest.mark.parametrize("name", FILES)
def test_trailing_data_is_allowed(name):
    np.testing.assert_equal(decode_fields(FILES[name] + b"\n" * 40_000), decode_fields(FILES[name]))


def test_overstated_last_strip_and_invalid_private_tag_are_allowed(caplog):
    private_tag_code = 65000
    value_field_offset = 8
    stream = io.BytesIO(encode_tiff(GRAY_16, rowsperstrip=8, extratags=[(private_tag_code, "s", 0, "private value")]))
    with tifffile.TiffFile(stream) as tiff:
        tags = tiff.pages.first.tags
        tags["StripByteCounts"].overwrite([GRAY_16[:8].nbytes] * 3)
        stream.seek(tags[private_tag_code].offset + value_field_offset)
        stream.write(struct.pack("<I", 10**9))
    gray_plane = decode_samples(stream.getvalue()).samples[..., 0]
    np.testing.assert_array_equal(gray_plane, GRAY_16)
    assert not caplog.records


def test_log_records_are_dropped_only_in_the_decoding_thread(caplog):
    logger = logging.getLogger("tifffile")
    with ThreadPoolExecutor(1) as executor:
        executor.submit(logger.warning, "before").result()
        with open_checked_stream(FILES["ome"]):
            logger.warning("decoding thread")
            executor.submit(logger.warning, "other thread").result()
    logger.warning("after")
    assert caplog.messages == ["before", "other thread", "after"]


def test_ascii_pgm_does_not_require_a_trailing_newline():
    np.testing.assert_equal(decode_fields(FILES["ascii pgm"].rstrip()), decode_fields(FILES["ascii pgm"]))


def test_single_plane_with_the_description_of_its_imagej_stack_is_allowed():
    content = encode_tiff(GRAY_16, description="ImageJ=1.54f\nimages=5\nslices=5\n", metadata=None)
    gray_plane = decode_samples(content).samples[..., 0]
    np.testing.assert_array_equal(gray_plane, GRAY_16)
