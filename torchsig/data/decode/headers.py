"""Reading image headers, and rejecting oversized or animated images before they are decoded."""

import struct
from typing import BinaryIO

from PIL import ExifTags, Image, ImageFile, PngImagePlugin, UnidentifiedImageError

from torchsig.errors import InputError

MAX_PIXELS = 80_000_000
# The limit on pixels × planes equals an RGBA image with `MAX_PIXELS` pixels.
_MAX_SAMPLES = 4 * MAX_PIXELS
_PILLOW_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "JPEG2000", "AVIF")
_HEADER_SIZE = 48

# Image editors write megabytes of XMP to one chunk. Pillow's limit on the total text size still stops zip bombs.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)


class UnreadableImageError(InputError):
    """An image cannot be decoded. The message contains the cause, and ``filename`` is set by the caller."""

    filename = ""


def read_header(stream: BinaryIO) -> bytes:
    """Return the leading bytes of ``stream``, which contain the format signature and a PNG's first chunk types."""
    stream.seek(0)
    return stream.read(_HEADER_SIZE)


def read_content(stream: BinaryIO) -> bytes:
    """Return all bytes of ``stream``."""
    stream.seek(0)
    return stream.read()


def open_pillow_image(stream: BinaryIO) -> ImageFile.ImageFile:
    """Open ``stream`` with Pillow without decoding the pixels, and check its size and frame count."""
    try:
        image = Image.open(stream, formats=_PILLOW_FORMATS)
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(f"the image exceeds the limit of {MAX_PIXELS:,} pixels") from error
    except UnidentifiedImageError as error:
        if not read_header(stream):
            raise UnreadableImageError("the file is empty") from error
        raise UnreadableImageError(
            "not an image in a supported format, such as JPEG, PNG or TIFF, or the header is truncated or corrupt"
        ) from error
    check_size(image.height, image.width)
    # Additional frames are previews in a camera JPEG (MPO), and in a TIFF that `read_tiff` delegates to Pillow.
    if image.format not in ("MPO", "TIFF") and getattr(image, "is_animated", False):
        raise UnreadableImageError(f"the file is a multi-frame {image.format} animation; save one frame per file")
    return image


def get_exif_orientation(image: Image.Image) -> int | None:
    """Return the EXIF orientation of ``image``, or ``None`` for missing or corrupt EXIF data."""
    try:
        # The PNG plugin overrides `getexif` with a method that decodes the pixels.
        orientation: int | None = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except SyntaxError, ValueError, struct.error:
        return None
    return orientation


def check_size(height: int, width: int, plane_count: int = 1) -> None:
    """Raise ``UnreadableImageError`` if the pixel count or the sample count exceeds its limit."""
    if width * height > MAX_PIXELS:
        raise UnreadableImageError(f"the size {width}×{height} exceeds the limit of {MAX_PIXELS:,} pixels")
    if width * height * plane_count > _MAX_SAMPLES:
        raise UnreadableImageError(
            f"the size {width}×{height}×{plane_count} exceeds the limit of {_MAX_SAMPLES:,} values"
        )
