"""Detecting a truncated image file from its structure, before it is decoded.

Decoders are not relied on for this: Pillow pads an image if the host program has set ``LOAD_TRUNCATED_IMAGES``, and
it does not notice a missing trailing EXIF block or frame. The WebP, AVIF and ``.npy`` decoders always raise.
"""

import math
import re
from collections.abc import Callable
from typing import BinaryIO

from torchsig.data.decode.byte_ranges import ByteRangeReader, TruncatedImageError
from torchsig.data.decode.compression import (
    JP2_SIGNATURE,
    JPEG2000_CODESTREAM_SIGNATURE,
    JPEG_SIGNATURE,
    PNG_SIGNATURE,
    iterate_jpeg_segments,
)
from torchsig.data.decode.headers import open_pillow_image, read_header
from torchsig.data.decode.tiff_structure import TIFF_SIGNATURES, check_tiff_complete

_SEARCH_BLOCK_SIZE = 1 << 14
# This marker ends a JPEG image or a JPEG 2000 codestream, and cannot occur in their entropy-coded data.
_END_MARKER = b"\xff\xd9"
# The length, type and CRC fields of a chunk.
_PNG_CHUNK_OVERHEAD = 12
_JP2_BOX_HEADER_SIZE = 8
# The signature and the logical screen descriptor.
_GIF_HEADER_SIZE = 13
_GIF_HEADER_FLAGS_OFFSET = 10
# The introducer and the label.
_GIF_EXTENSION_HEADER_SIZE = 2
# The image descriptor and the LZW code size.
_GIF_IMAGE_HEADER_SIZE = 11
_GIF_IMAGE_FLAGS_OFFSET = 9
_GIF_PALETTE_FLAG = 0x80
_GIF_PALETTE_SIZE_MASK = 0x07
_GIF_EXTENSION = b"!"
_GIF_IMAGE = b","
_GIF_TRAILER = b";"
_BMP_DATA_POINTER_OFFSET = 10
_BMP_WIDTH_OFFSET = 18
# Rows are padded to a multiple of this many bytes.
_BMP_ROW_ALIGNMENT = 4
_BMP_CORE_HEADER_SIZE = 12
_BMP_RUN_LENGTH_CODES = (1, 2)
_PFM_SAMPLE_SIZE = 4
PNM_COMMENT = rb"#[^\r\n]*"


def check_complete(stream: BinaryIO) -> None:
    """Raise ``TruncatedImageError`` if the file in ``stream`` ends within the image data. Trailing data is allowed."""
    header = read_header(stream)
    for signatures, check_format in _FORMAT_CHECKS.items():
        if header.startswith(signatures):
            check_format(ByteRangeReader(stream))
    stream.seek(0)


def _check_png(reader: ByteRangeReader) -> None:
    offset = len(PNG_SIGNATURE)
    while True:
        length, chunk_type = reader.read_fields(offset, ">I4s")
        if chunk_type == b"IEND":
            return
        if not chunk_type.isalpha():
            raise TruncatedImageError(f"truncated or corrupt: there is no PNG chunk at offset {offset:,}")
        offset += _PNG_CHUNK_OVERHEAD + length


def _check_jpeg(reader: ByteRangeReader) -> None:
    # The segments before the first scan are skipped, because an embedded thumbnail also has an end marker.
    *_, scan_header = iterate_jpeg_segments(reader)
    _require_end_marker(reader, scan_header.end_offset)


def _check_jp2(reader: ByteRangeReader) -> None:
    offset = 0
    while True:
        length, box_type = reader.read_fields(offset, ">I4s")
        if length == 0:  # The box extends to the end of the file.
            _require_end_marker(reader, offset)
            return
        if length == 1:  # A 64-bit length follows the box header.
            (length,) = reader.read_fields(offset + _JP2_BOX_HEADER_SIZE, ">Q")
        offset += max(length, _JP2_BOX_HEADER_SIZE)
        if box_type == b"jp2c":
            reader.require_size(offset)
            return


def _require_end_marker(reader: ByteRangeReader, start_offset: int = 0) -> None:
    """Search backward for the end marker, from the end of the file to ``start_offset``."""
    for block_end in range(reader.size, start_offset, -_SEARCH_BLOCK_SIZE):
        offset = max(start_offset, block_end - _SEARCH_BLOCK_SIZE - 1)
        if _END_MARKER in reader.read_bytes(offset, block_end - offset):
            return
    raise TruncatedImageError("truncated: the image data has no end marker")


def _check_gif(reader: ByteRangeReader) -> None:
    def get_palette_size(flags_offset: int) -> int:
        (flags,) = reader.read_bytes(flags_offset, 1)
        if not flags & _GIF_PALETTE_FLAG:
            return 0
        color_count = 2 << (flags & _GIF_PALETTE_SIZE_MASK)
        return 3 * color_count

    def skip_sub_blocks(offset: int) -> int:
        while True:
            (length,) = reader.read_bytes(offset, 1)
            offset += 1 + length
            if length == 0:
                return offset

    offset = _GIF_HEADER_SIZE + get_palette_size(_GIF_HEADER_FLAGS_OFFSET)
    while True:
        introducer = reader.read_bytes(offset, 1)
        if introducer == _GIF_TRAILER:
            return
        if introducer == _GIF_EXTENSION:
            offset = skip_sub_blocks(offset + _GIF_EXTENSION_HEADER_SIZE)
        elif introducer == _GIF_IMAGE:
            palette_size = get_palette_size(offset + _GIF_IMAGE_FLAGS_OFFSET)
            offset = skip_sub_blocks(offset + _GIF_IMAGE_HEADER_SIZE + palette_size)
        else:
            offset += 1


def _check_bmp(reader: ByteRangeReader) -> None:
    # The file size in the header is often wrong, so the size of the pixel data is used.
    data_offset, header_size = reader.read_fields(_BMP_DATA_POINTER_OFFSET, "<II")
    if header_size == _BMP_CORE_HEADER_SIZE:
        width, height, bit_depth = reader.read_fields(_BMP_WIDTH_OFFSET, "<HH2xH")
    else:
        width, height, bit_depth, compression, data_size = reader.read_fields(_BMP_WIDTH_OFFSET, "<ii2xHII")
        if compression in _BMP_RUN_LENGTH_CODES:
            reader.require_size(data_offset + data_size)
            return
    row_size = math.ceil(width * bit_depth / 8)
    padded_row_size = _BMP_ROW_ALIGNMENT * math.ceil(row_size / _BMP_ROW_ALIGNMENT)
    reader.require_size(data_offset + (abs(height) - 1) * padded_row_size + row_size)


def _check_pnm(reader: ByteRangeReader) -> None:
    image = open_pillow_image(reader.stream)
    tile = image.tile[0]
    sample_count = image.width * image.height * len(image.getbands())
    header_fields = re.sub(PNM_COMMENT, b"", reader.read_bytes(0, tile.offset)).split()
    max_value = float(header_fields[-1])
    if tile.codec_name == "ppm_plain":
        text = re.sub(PNM_COMMENT, b"", reader.read_bytes(tile.offset, reader.size - tile.offset))
        _check_ascii_pnm_samples(text, sample_count, 1 if image.mode == "1" else int(max_value))
    elif image.mode == "1":
        reader.require_size(tile.offset + image.height * math.ceil(image.width / 8))
    elif image.mode == "F":
        reader.require_size(tile.offset + sample_count * _PFM_SAMPLE_SIZE)
    else:
        sample_size = 2 if max_value > 255 else 1
        reader.require_size(tile.offset + sample_count * sample_size)


def _check_ascii_pnm_samples(text: bytes, expected_count: int, max_value: int) -> None:
    # 1-bit samples need no whitespace between them.
    sample_pattern = rb"\d" if max_value == 1 else rb"\d+"
    actual_count = sum(1 for _ in re.finditer(sample_pattern, text))
    if actual_count < expected_count:
        raise TruncatedImageError(f"truncated: the file has {actual_count:,} of {expected_count:,} samples")


_FORMAT_CHECKS: dict[tuple[bytes, ...], Callable[[ByteRangeReader], None]] = {
    TIFF_SIGNATURES: check_tiff_complete,
    (PNG_SIGNATURE,): _check_png,
    (JPEG_SIGNATURE,): _check_jpeg,
    (JP2_SIGNATURE,): _check_jp2,
    (JPEG2000_CODESTREAM_SIGNATURE,): _require_end_marker,
    (b"GIF87a", b"GIF89a"): _check_gif,
    (b"BM",): _check_bmp,
    (b"P1", b"P2", b"P3", b"P4", b"P5", b"P6", b"Pf"): _check_pnm,
}
