"""Decoding the PNG, JPEG, JPEG 2000, AVIF and PNM files whose samples Pillow would rescale or reject."""

import re
from dataclasses import replace
from functools import partial
from typing import BinaryIO

import imagecodecs
import numpy as np
from PIL import Image, ImageFile

from torchsig.data.decode.byte_ranges import ByteRangeReader
from torchsig.data.decode.compression import (
    JPEG_SIGNATURE,
    JpegFrame,
    get_jpeg2000_bit_depth,
    iterate_jpeg_segments,
    read_jpeg_frame,
)
from torchsig.data.decode.decoded_image import DecodedImage
from torchsig.data.decode.headers import check_size, get_exif_orientation, read_content, read_header
from torchsig.data.decode.interpretation import scale_to_uint8
from torchsig.data.decode.truncation import PNM_COMMENT

_PNG_BIT_DEPTH_OFFSET = 24
_AVIF_CONFIGURATION_BOX = b"av1C"
# The offset of the flags from the start of the box type, and the flags for at least 10 bits and for 12 bits.
_AVIF_FLAGS_OFFSET = 6
_AVIF_HIGH_BIT_DEPTH_FLAG = 0x40
_AVIF_TWELVE_BIT_FLAG = 0x20
_EXIF_SIGNATURE = b"Exif\0\0"


def read_bit_depth(image: ImageFile.ImageFile, stream: BinaryIO) -> int:
    """Return the number of bits per sample in the header of a PNG, JPEG 2000, PNM or AVIF file, and otherwise 8."""
    match image.format:
        case "PNG":
            return read_header(stream)[_PNG_BIT_DEPTH_OFFSET]
        case "JPEG2000":
            return get_jpeg2000_bit_depth(read_content(stream))
        case "PPM":
            return get_pnm_max_value(image).bit_length()
        case "AVIF":
            content = read_content(stream)
            flags = content[content.index(_AVIF_CONFIGURATION_BOX) + _AVIF_FLAGS_OFFSET]
            if flags & _AVIF_HIGH_BIT_DEPTH_FLAG:
                return 12 if flags & _AVIF_TWELVE_BIT_FLAG else 10
    return 8


def decode_with_imagecodecs(image: ImageFile.ImageFile, stream: BinaryIO, bit_depth: int) -> DecodedImage:
    """Decode the PNG, JPEG 2000 or AVIF file that Pillow opened as ``image``, at its full ``bit_depth``."""
    content = read_content(stream)
    if image.format == "PNG":
        samples = imagecodecs.png_decode(content)
    elif image.format == "AVIF":
        samples = imagecodecs.avif_decode(content)
    else:
        samples = imagecodecs.jpeg2k_decode(content, planar=False)
    return DecodedImage.from_gray_or_rgb(samples, bit_depth)


def get_pnm_max_value(image: ImageFile.ImageFile) -> int:
    """Return the value of white in a PGM or PPM file, and 255 for the other PNM variants."""
    if image.mode not in ("L", "I", "RGB"):
        return 255
    arguments = image.tile[0].args
    if isinstance(arguments, tuple):
        return int(arguments[-1])
    return 65535 if image.mode == "I" else 255


def decode_pnm(image: ImageFile.ImageFile, stream: BinaryIO) -> DecodedImage:
    """Decode the PGM or PPM file that Pillow opened as ``image``, without scaling it by its maximum value."""
    tile = image.tile[0]
    max_value = get_pnm_max_value(image)
    dtype = np.dtype(np.uint16 if max_value > 255 else np.uint8)
    sample_count = image.height * image.width * len(image.getbands())
    content = read_content(stream)[tile.offset :]
    if tile.codec_name == "ppm_plain":
        samples = np.fromstring(re.sub(PNM_COMMENT, b"", content), dtype, sample_count, sep=" ")
    else:
        samples = np.frombuffer(content, dtype.newbyteorder(">"), sample_count).astype(dtype)
    decoded_image = DecodedImage.from_gray_or_rgb(samples.reshape(image.height, image.width, -1))
    if max_value > 255:
        return replace(decoded_image, bit_depth=max_value.bit_length())
    return replace(decoded_image, value_transform=partial(scale_to_uint8, max_value=max_value))


def read_high_bit_depth_jpeg_frame(stream: BinaryIO) -> JpegFrame | None:
    """Return the frame header if ``stream`` is a JPEG file with more than 8 bits per sample."""
    frame = read_jpeg_frame(ByteRangeReader(stream)) if read_header(stream).startswith(JPEG_SIGNATURE) else None
    return frame if frame and frame.bit_depth > 8 else None


def decode_high_bit_depth_jpeg(stream: BinaryIO, frame: JpegFrame) -> DecodedImage:
    """Decode a 12-bit or lossless JPEG file, and apply its EXIF orientation."""
    check_size(frame.height, frame.width, frame.component_count)
    content = read_content(stream)
    exif_container = Image.Image()
    for segment in iterate_jpeg_segments(ByteRangeReader(stream)):
        if content.startswith(_EXIF_SIGNATURE, segment.start_offset):
            exif_container.info["exif"] = content[segment.start_offset : segment.end_offset]
    image = DecodedImage.from_gray_or_rgb(imagecodecs.jpeg_decode(content), frame.bit_depth)
    return replace(image, is_lossy=frame.is_lossy).apply_orientation(get_exif_orientation(exif_container))
