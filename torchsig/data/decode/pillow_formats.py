"""Decoding the stored samples of the formats that Pillow identifies."""

from dataclasses import replace
from typing import BinaryIO

import numpy as np
from PIL import Image

from torchsig.data.decode.compression import JPEG_SIGNATURE, is_lossy_jpeg2000, is_lossy_webp
from torchsig.data.decode.decoded_image import DecodedImage
from torchsig.data.decode.headers import (
    UnreadableImageError,
    get_exif_orientation,
    open_pillow_image,
    read_content,
    read_header,
)
from torchsig.data.decode.high_bit_depth import (
    decode_high_bit_depth_jpeg,
    decode_pnm,
    decode_with_imagecodecs,
    get_pnm_max_value,
    read_bit_depth,
    read_high_bit_depth_jpeg_frame,
)
from torchsig.data.decode.pixel_size import convert_resolution
from torchsig.functional.channels import GRAY_CHANNEL_NAMES, RGB_CHANNEL_NAMES
from torchsig.types import Array

_GRAY_MODES = ("1", "L", "LA", "La")
_HIGH_BIT_DEPTH_MODE_PREFIXES = ("I", "F")
_PBM_PALETTE = np.array([[255, 255, 255], [0, 0, 0]], np.uint8)
_LOSSY_FORMATS = ("JPEG", "MPO", "AVIF")
_LOSS_DETECTORS = {"JPEG2000": is_lossy_jpeg2000, "WEBP": is_lossy_webp}


def read_pillow_format(stream: BinaryIO, min_edge_length: int | None = None) -> DecodedImage:
    """Decode the stored samples of a file that is neither TIFF nor ``.npy``, and apply its EXIF orientation."""
    try:
        image = open_pillow_image(stream)
    except UnreadableImageError:
        # Pillow identifies only 8-bit JPEG files.
        if (frame := read_high_bit_depth_jpeg_frame(stream)) is None:
            raise
        return decode_high_bit_depth_jpeg(stream, frame)
    if image.format == "PPM" and get_pnm_max_value(image) != 255:
        return decode_pnm(image, stream)
    if image.format == "PPM" and image.mode == "1":
        stored_bits = np.logical_not(np.atleast_3d(np.asarray(image))).astype(np.uint8)
        return DecodedImage(stored_bits, GRAY_CHANNEL_NAMES, is_inverted=True, bit_depth=1, palette=_PBM_PALETTE)
    bit_depth = read_bit_depth(image, stream)
    if bit_depth > 8:
        decoded_image = decode_with_imagecodecs(image, stream, bit_depth)
    else:
        if min_edge_length:
            image.draft(None, (2 * min_edge_length, 2 * min_edge_length))
        decoded_image = _convert_pillow_samples(image)
    if image.format == "PNG":
        if bit_depth < 8 and image.mode == "L" and not decoded_image.has_alpha:
            # Pillow scales 2-bit and 4-bit samples to 255.
            samples = decoded_image.samples // (255 // (2**bit_depth - 1))
            decoded_image = replace(decoded_image, samples=samples, bit_depth=bit_depth)
        if pixel_size := convert_resolution(image.info.get("dpi")):
            decoded_image = replace(decoded_image, pixel_size=pixel_size)
    elif detect_loss := _LOSS_DETECTORS.get(image.format or ""):
        decoded_image = replace(decoded_image, is_lossy=detect_loss(read_content(stream)))
    elif image.format == "AVIF":
        decoded_image = replace(decoded_image, is_lossy=True)
    return decoded_image.apply_orientation(get_exif_orientation(image))


def is_high_bit_depth_pillow_format(stream: BinaryIO) -> bool:
    """Return whether the file header declares more than 8 bits per sample."""
    if read_header(stream).startswith(JPEG_SIGNATURE):
        return read_high_bit_depth_jpeg_frame(stream) is not None
    image = open_pillow_image(stream)
    return image.mode.startswith(_HIGH_BIT_DEPTH_MODE_PREFIXES) or read_bit_depth(image, stream) > 8


def convert_pillow_image(image: Image.Image) -> DecodedImage:
    """Return the stored samples of ``image``, with its EXIF orientation applied."""
    return _convert_pillow_samples(image).apply_orientation(get_exif_orientation(image))


def _convert_pillow_samples(image: Image.Image) -> DecodedImage:
    image.load()
    if image.mode.startswith(_HIGH_BIT_DEPTH_MODE_PREFIXES):
        # Mode I has signed 32-bit integers that usually hold 16-bit data, so the bit depth includes a sign bit.
        return DecodedImage.from_gray_or_rgb(np.asarray(image), bit_depth=17 if image.mode == "I" else 16)
    icc_profile = image.info.get("icc_profile")
    is_lossy = image.format in _LOSSY_FORMATS
    if image.mode == "P":
        palette = _read_palette(image)
        return DecodedImage(np.atleast_3d(image), GRAY_CHANNEL_NAMES, palette=palette, icc_profile=icc_profile)
    if image.mode == "1" and not image.has_transparency_data:
        return DecodedImage.from_planes(np.atleast_3d(image), GRAY_CHANNEL_NAMES)
    is_gray = image.mode in _GRAY_MODES
    has_alpha = image.has_transparency_data
    target_mode = ("L" if is_gray else "RGB") + ("A" if has_alpha else "")
    if image.mode not in (target_mode, "CMYK"):
        image = image.convert(target_mode)
    return DecodedImage(
        np.atleast_3d(image),
        GRAY_CHANNEL_NAMES if is_gray else RGB_CHANNEL_NAMES,
        has_alpha=has_alpha,
        is_inverted=image.mode == "CMYK",
        is_lossy=is_lossy,
        icc_profile=icc_profile,
    )


def _read_palette(image: Image.Image) -> Array:
    """Return the 256 colors of a mode P ``image``, with alpha if it has transparency."""
    index_image = image.crop((0, 0, 256, 1))
    index_image.frombytes(bytes(range(256)))
    return np.asarray(index_image.convert("RGBA" if image.has_transparency_data else "RGB")).reshape(256, -1)
