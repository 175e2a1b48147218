"""Parsing the header of a compressed stream for its bit depth, and for whether its codec is lossy."""

import io
import struct
from collections.abc import Iterator
from typing import NamedTuple

from torchsig.data.decode.byte_ranges import ByteRangeReader

JPEG_SIGNATURE = b"\xff\xd8\xff"
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
JP2_SIGNATURE = b"\0\0\0\x0cjP  "
JPEG2000_CODESTREAM_SIGNATURE = b"\xff\x4f\xff\x51"
_MARKER_SIZE = 2
_MARKER_PREFIX = 0xFF
_JPEG_START_OF_SCAN = 0xDA
# Padding, and markers that have no length field.
_JPEG_STANDALONE_CODES = {0x00, 0x01, *range(0xD0, 0xDA), 0xFF}
_JPEG_FRAME_CODES = set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_JPEG_LOSSLESS_FRAME_CODES = {0xC3, 0xC7, 0xCB, 0xCF}
# The codestream stores the bit depth of component 0, minus 1, at this offset. The highest bit is the sign flag.
_JPEG2000_BIT_DEPTH_OFFSET = 42
_JPEG2000_BIT_DEPTH_MASK = 0x7F
_JPEG2000_CODING_STYLE_MARKER = 0xFF52
# The coding style segment has 0 at this offset for the irreversible wavelet.
_JPEG2000_WAVELET_OFFSET = 13
_RIFF_HEADER_SIZE = 12
_RIFF_CHUNK_HEADER_SIZE = 8
_JPEGXL_CODESTREAM_SIGNATURE = b"\xff\x0a"
_JPEGXL_MAX_HEADER_SIZE = 64


class JpegSegment(NamedTuple):
    """The marker ``code`` of a segment, and the byte range of its payload."""

    code: int
    start_offset: int
    end_offset: int


class JpegFrame(NamedTuple):
    """The fields of a JPEG frame header."""

    bit_depth: int
    height: int
    width: int
    component_count: int
    is_lossy: bool


def iterate_jpeg_segments(reader: ByteRangeReader) -> Iterator[JpegSegment]:
    """Yield the segments of a JPEG stream, up to and including the header of the first scan."""
    offset = _MARKER_SIZE
    while True:
        prefix, code, length = reader.read_fields(offset, ">BBH")
        if prefix != _MARKER_PREFIX or code in _JPEG_STANDALONE_CODES:
            offset += 1
            continue
        segment = JpegSegment(code, offset + 2 * _MARKER_SIZE, offset + _MARKER_SIZE + length)
        yield segment
        if code == _JPEG_START_OF_SCAN:
            return
        offset = segment.end_offset


def read_jpeg_frame(reader: ByteRangeReader) -> JpegFrame | None:
    """Return the frame header of a JPEG stream, or ``None`` if it has none."""
    for segment in iterate_jpeg_segments(reader):
        if segment.code in _JPEG_FRAME_CODES:
            bit_depth, height, width, component_count = reader.read_fields(segment.start_offset, ">BHHB")
            return JpegFrame(bit_depth, height, width, component_count, segment.code not in _JPEG_LOSSLESS_FRAME_CODES)
    return None


def get_jpeg2000_bit_depth(content: bytes) -> int:
    """Return the number of bits per sample in a JPEG 2000 file."""
    precision_byte = content[content.index(JPEG2000_CODESTREAM_SIGNATURE) + _JPEG2000_BIT_DEPTH_OFFSET]
    return (precision_byte & _JPEG2000_BIT_DEPTH_MASK) + 1


def is_lossy_jpeg(content: bytes) -> bool:
    """Return whether a JPEG stream does not use the lossless process."""
    frame = read_jpeg_frame(ByteRangeReader(io.BytesIO(content))) if content.startswith(JPEG_SIGNATURE) else None
    return frame is None or frame.is_lossy


def is_lossy_jpeg2000(content: bytes) -> bool:
    """Return whether a JPEG 2000 stream uses the irreversible wavelet."""
    offset = content.index(JPEG2000_CODESTREAM_SIGNATURE) + _MARKER_SIZE
    while True:
        marker, length = struct.unpack_from(">HH", content, offset)
        if marker == _JPEG2000_CODING_STYLE_MARKER:
            return content[offset + _JPEG2000_WAVELET_OFFSET] == 0
        offset += _MARKER_SIZE + length


def is_lossy_webp(content: bytes) -> bool:
    """Return whether a WebP stream has no chunk of the lossless codec."""
    offset = _RIFF_HEADER_SIZE
    while offset + _RIFF_CHUNK_HEADER_SIZE <= len(content):
        chunk_type, length = struct.unpack_from("<4sI", content, offset)
        if chunk_type == b"VP8L":
            return False
        offset += _RIFF_CHUNK_HEADER_SIZE + length + length % 2
    return True


def is_lossy_jpegxl(content: bytes) -> bool:
    """Return ``False`` if the header of a JPEG XL stream shows that it is not in the lossy XYB color space."""
    start_offset = content.index(_JPEGXL_CODESTREAM_SIGNATURE) + _MARKER_SIZE
    bits = int.from_bytes(content[start_offset : start_offset + _JPEGXL_MAX_HEADER_SIZE], "little")

    def read_bits(bit_count: int) -> int:
        nonlocal bits
        bits, value = divmod(bits, 1 << bit_count)
        return value

    def skip_field(*bit_counts: int) -> None:
        """Skip a field whose 2-bit selector chooses one of four ``bit_counts``."""
        read_bits(bit_counts[read_bits(2)])

    def skip_edge_length(is_small: int) -> None:
        if is_small:
            read_bits(5)
        else:
            skip_field(9, 13, 18, 30)

    is_small = read_bits(1)
    skip_edge_length(is_small)
    has_aspect_ratio = read_bits(3)
    if not has_aspect_ratio:
        skip_edge_length(is_small)
    has_default_metadata = read_bits(1)
    has_optional_fields = read_bits(1)
    # The default metadata is XYB. Optional fields, such as a preview, do not occur in TIFF segments.
    if has_default_metadata or has_optional_fields:
        return True
    is_float = read_bits(1)
    skip_field(0, 0, 0, 6)
    read_bits(4 * is_float + 1)  # The exponent size, and the flag for 16-bit buffers.
    extra_channel_count = read_bits(2)
    # An extra channel other than one default alpha channel is instrument data, which XYB does not encode.
    if extra_channel_count > 1 or (extra_channel_count and not read_bits(1)):
        return False
    is_xyb_encoded = read_bits(1)
    return bool(is_xyb_encoded)
