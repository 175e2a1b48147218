"""Checking that a TIFF file contains every directory, tag value, strip and tile that it refers to.

tifffile logs a missing part, and then pads the image or drops the tag or the page. Its parsed pages no longer show
what was missing, so the image file directories (IFDs) are read here.
"""

import math
import re
import struct
from itertools import zip_longest
from typing import Any, NamedTuple

from tifffile import COMPRESSION, PLANARCONFIG, TIFF

from torchsig.data.decode.byte_ranges import ByteRangeReader

# The values of one IFD's tags, by tag name.
Tags = dict[str, tuple[Any, ...]]

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_BIGTIFF_VERSION = 43
# Byte offsets in the file header.
_VERSION_OFFSET = 2
_ROOT_POINTER_OFFSET = 4
_BIGTIFF_ROOT_POINTER_OFFSET = 8
_SEGMENT_TAGS = {
    "StripOffsets": "StripByteCounts",
    "TileOffsets": "TileByteCounts",
    "JPEGInterchangeFormat": "JPEGInterchangeFormatLength",
}
_LAYOUT_TAGS = ("ImageWidth", "ImageLength", "BitsPerSample", "SamplesPerPixel", "PlanarConfiguration", "Compression")
_PARSED_TAG_NAMES = {
    TIFF.TAGS[name]: name
    for name in (*_SEGMENT_TAGS, *_SEGMENT_TAGS.values(), *_LAYOUT_TAGS, "ImageDescription", "SubIFDs")
}
# The tags that can affect the decoded image. Some writers leave invalid offsets in other private tags.
_REQUIRED_TAG_CODES = {
    *range(TIFF.TAGS["ReferenceBlackWhite"] + 1),
    *TIFF.TAG_READERS,
    *(TIFF.TAGS[name] for name in ("InterColorProfile", "IJMetadata", "IJMetadataByteCounts")),
    *(TIFF.TAGS[name] for name in ("GDAL_METADATA", "GDAL_NODATA", "GeoKeyDirectoryTag", "GeoDoubleParamsTag")),
    *(TIFF.TAGS[name] for name in ("ModelPixelScaleTag", "ModelTiepointTag", "ModelTransformationTag")),
}
_VALUE_SIZES = {data_type: struct.calcsize("<" + code) for data_type, code in TIFF.DATA_FORMATS.items()}


class _Directory(NamedTuple):
    """The parsed tags of an IFD, and the offset of the next IFD, which is 0 after the last."""

    tags: Tags
    next_offset: int


def check_tiff_complete(reader: ByteRangeReader) -> None:
    """Raise ``TruncatedImageError`` if a page or a pyramid level extends past the end of the file."""
    byte_order, is_bigtiff, root_offset = _read_file_header(reader)
    pending_offsets = [root_offset]
    visited_offsets = set()
    while pending_offsets:
        offset = pending_offsets.pop()
        if offset == 0 or offset in visited_offsets:
            continue
        visited_offsets.add(offset)
        directory = _read_directory(reader, offset, byte_order, is_bigtiff)
        _check_segments(reader, directory.tags)
        if offset == root_offset and directory.next_offset == 0:
            _check_imagej_planes(reader, directory.tags, offset)
        pending_offsets += [directory.next_offset, *directory.tags.get("SubIFDs", ())]


def read_first_description(reader: ByteRangeReader) -> bytes:
    """Return the ImageDescription of page 0, in a fraction of the time that tifffile takes to open the file."""
    byte_order, is_bigtiff, root_offset = _read_file_header(reader)
    tags = _read_directory(reader, root_offset, byte_order, is_bigtiff).tags
    description = _get_first_value(tags, "ImageDescription", default=b"")
    return description if isinstance(description, bytes) else b""


def _read_file_header(reader: ByteRangeReader) -> tuple[str, bool, int]:
    """Return the byte order, whether the file is a BigTIFF, and the offset of the first IFD."""
    byte_order = "<" if reader.read_bytes(0, 2) == b"II" else ">"
    (version,) = reader.read_fields(_VERSION_OFFSET, byte_order + "H")
    is_bigtiff = version == _BIGTIFF_VERSION
    if is_bigtiff:
        (root_offset,) = reader.read_fields(_BIGTIFF_ROOT_POINTER_OFFSET, byte_order + "Q")
    else:
        (root_offset,) = reader.read_fields(_ROOT_POINTER_OFFSET, byte_order + "I")
    return byte_order, is_bigtiff, root_offset


def _read_directory(reader: ByteRangeReader, offset: int, byte_order: str, is_bigtiff: bool) -> _Directory:
    """Parse the IFD at ``offset``, and check the byte ranges of its tag values."""
    count_format = byte_order + ("Q" if is_bigtiff else "H")
    offset_format = byte_order + ("Q" if is_bigtiff else "I")
    entry_format = byte_order + ("HHQ8s" if is_bigtiff else "HHI4s")
    (entry_count,) = reader.read_fields(offset, count_format)
    entries_offset = offset + struct.calcsize(count_format)
    entries = reader.read_bytes(entries_offset, entry_count * struct.calcsize(entry_format))
    (next_offset,) = reader.read_fields(entries_offset + len(entries), offset_format)
    tags: Tags = {}
    for code, data_type, count, value in struct.iter_unpack(entry_format, entries):
        if code not in _REQUIRED_TAG_CODES or data_type not in _VALUE_SIZES or count == 0:
            continue
        value_size = count * _VALUE_SIZES[data_type]
        name = _PARSED_TAG_NAMES.get(code)
        if value_size > len(value):
            (value_offset,) = struct.unpack(offset_format, value)
            reader.require_size(value_offset + value_size)
            if name:
                value = reader.read_bytes(value_offset, value_size)
        if name:
            type_code = TIFF.DATA_FORMATS[data_type][-1]
            value_format = f"{byte_order}{count}{type_code}"
            tags.setdefault(name, struct.unpack_from(value_format, value))
    return _Directory(tags, next_offset)


def _check_segments(reader: ByteRangeReader, tags: Tags) -> None:
    """Check the ranges of a page's strips or tiles. A sparse segment has the offset or the byte count 0."""
    for offsets_name, byte_counts_name in _SEGMENT_TAGS.items():
        if offsets_name not in tags:
            continue
        segments = list(zip_longest(tags[offsets_name], tags.get(byte_counts_name, ()), fillvalue=0))
        end_offset = max((offset + byte_count for offset, byte_count in segments if offset and byte_count), default=0)
        if end_offset > reader.size and offsets_name == "StripOffsets" and _is_uncompressed(tags):
            # Some writers declare the byte count of a full strip for a shorter last strip.
            declared_size = sum(byte_count for _, byte_count in segments)
            end_offset -= max(0, declared_size - _compute_page_size(tags))
        reader.require_size(end_offset)
        return


def _check_imagej_planes(reader: ByteRangeReader, tags: Tags, directory_offset: int) -> None:
    """Check an ImageJ stack with a single IFD, whose uncompressed planes follow it contiguously."""
    description = _get_first_value(tags, "ImageDescription", default=b"")
    if not isinstance(description, bytes):
        return
    match = re.match(rb"(?s)ImageJ=.*?\nimages=(\d+)", description)
    data_offset = _get_first_value(tags, "StripOffsets", default=0)
    if match and data_offset > directory_offset and _is_uncompressed(tags):
        page_size = _compute_page_size(tags)
        # A file that ends exactly after one plane is a slice that was saved with the description of its stack.
        if reader.size != data_offset + page_size:
            reader.require_size(data_offset + int(match[1]) * page_size)


def _get_first_value(tags: Tags, tag_name: str, default: Any) -> Any:
    return tags[tag_name][0] if tag_name in tags else default


def _is_uncompressed(tags: Tags) -> bool:
    return bool(_get_first_value(tags, "Compression", default=COMPRESSION.NONE) == COMPRESSION.NONE)


def _compute_page_size(tags: Tags) -> int:
    """Return the number of bytes in a page's uncompressed strips."""
    width = int(_get_first_value(tags, "ImageWidth", default=1))
    height = int(_get_first_value(tags, "ImageLength", default=1))
    bit_depth = int(_get_first_value(tags, "BitsPerSample", default=1))
    sample_count = int(_get_first_value(tags, "SamplesPerPixel", default=1))
    planar_configuration = int(_get_first_value(tags, "PlanarConfiguration", default=PLANARCONFIG.CONTIG))
    if planar_configuration == PLANARCONFIG.SEPARATE:
        return sample_count * height * math.ceil(width * bit_depth / 8)
    return height * math.ceil(width * sample_count * bit_depth / 8)
