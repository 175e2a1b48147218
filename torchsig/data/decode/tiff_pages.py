"""Decoding one TIFF page, whose planes may be color components, alpha, palette indices or instrument channels."""

from collections.abc import Callable
from dataclasses import replace
from typing import BinaryIO

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, SAMPLEFORMAT, TiffPage

from torchsig.data.decode.compression import is_lossy_jpeg, is_lossy_jpeg2000, is_lossy_jpegxl, is_lossy_webp
from torchsig.data.decode.decoded_image import DecodedImage, orient_array
from torchsig.data.decode.headers import UnreadableImageError, check_size
from torchsig.data.decode.interpretation import is_continuous_palette
from torchsig.data.decode.pillow_formats import read_pillow_format
from torchsig.functional.channels import GRAY_CHANNEL_NAMES, RGB_CHANNEL_NAMES
from torchsig.types import Array

_INVERTED_PHOTOMETRICS = (PHOTOMETRIC.MINISWHITE, PHOTOMETRIC.SEPARATED)
_DIRECT_PHOTOMETRICS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.RGB, PHOTOMETRIC.PALETTE, *_INVERTED_PHOTOMETRICS)
_COLOR_PLANE_COUNTS: dict[int, int] = {PHOTOMETRIC.MINISBLACK: 1, PHOTOMETRIC.MINISWHITE: 1, PHOTOMETRIC.SEPARATED: 4}
# Every other orientation is its own inverse.
_INVERSE_ORIENTATIONS = {6: 8, 8: 6}
_LOSSY_COMPRESSIONS = (COMPRESSION.OJPEG, COMPRESSION.JPEGXR, COMPRESSION.JPEGXR_NDPI)
_LOSS_DETECTORS: dict[int, Callable[[bytes], bool]] = {
    COMPRESSION[name]: detector
    for detector, names in (
        (is_lossy_jpeg, ("JPEG", "ALT_JPEG", "JPEG_LOSSY")),
        (is_lossy_jpeg2000, ("JPEG2000", "JPEG_2000_LOSSY", "APERIO_JP2000_RGB", "APERIO_JP2000_YCBC")),
        (is_lossy_jpegxl, ("JPEGXL", "JPEGXL_DNG")),
        (is_lossy_webp, ("WEBP", "WEBP_DEPRECATED")),
    )
    for name in names
}


def has_high_bit_depth(page: TiffPage) -> bool:
    """Return whether the stored samples of ``page`` do not fit in ``uint8``."""
    return page.bitspersample > 8 or page.sampleformat != SAMPLEFORMAT.UINT


def has_alpha_tag(page: TiffPage) -> bool:
    """Return whether ``page`` declares its last plane as alpha."""
    return bool(page.extrasamples) and page.extrasamples[-1] != EXTRASAMPLE.UNSPECIFIED


def read_samples(page: TiffPage) -> Array:
    """Return the ``(H, W, planes)`` samples of ``page``."""
    check_size(page.imagelength, page.imagewidth, page.samplesperpixel * page.imagedepth)
    # The axes are (separate planes, depth, H, W, interleaved samples).
    page_array = page.asarray(squeeze=False, maxworkers=1)
    return np.moveaxis(page_array, 0, -1).reshape(page.imagelength, page.imagewidth, -1)


def is_lossy_page(page: TiffPage) -> bool:
    """Return whether the codec of ``page`` alters samples, by the header of its first strip or tile."""
    detect_loss = _LOSS_DETECTORS.get(page.compression)
    if detect_loss is None:
        return page.compression in _LOSSY_COMPRESSIONS
    for offset, byte_count in zip(page.dataoffsets, page.databytecounts, strict=False):
        if offset and byte_count:
            page.parent.filehandle.seek(offset)
            return detect_loss(page.parent.filehandle.read(byte_count))
    return False


def read_page(page: TiffPage, stream: BinaryIO, has_channel_names: bool) -> DecodedImage:
    """Decode the stored samples of ``page`` in ``stream``, without applying its orientation."""
    decodes_to_rgb = page.photometric == PHOTOMETRIC.YCBCR and page.compression == COMPRESSION.JPEG
    if page.photometric not in _DIRECT_PHOTOMETRICS and not decodes_to_rgb:
        return _convert_with_pillow(page, stream)
    samples = read_samples(page)
    if samples.dtype.kind == "b":
        samples = samples.astype(np.uint8)
    if page.photometric == PHOTOMETRIC.PALETTE:
        palette = read_palette(page)
        is_display_colormap = (page.is_imagej or page.is_ome) and is_continuous_palette(palette)
        return DecodedImage(
            samples[..., :1],
            GRAY_CHANNEL_NAMES,
            bit_depth=page.bitspersample,
            palette=None if is_display_colormap else palette,
            icc_profile=page.iccprofile,
        )
    return _classify_planes(page, samples, is_multichannel_data=page.shaped[0] > 1 or has_channel_names)


def _convert_with_pillow(page: TiffPage, stream: BinaryIO) -> DecodedImage:
    """Convert a color space that tifffile does not, such as YCbCr or CIELAB, to RGB."""
    check_size(page.imagelength, page.imagewidth, page.samplesperpixel)
    if has_high_bit_depth(page):
        raise UnreadableImageError(
            f"a {page.bitspersample}-bit TIFF must be grayscale, RGB or CMYK, got PhotometricInterpretation "
            f"{int(page.photometric)}"
        )
    image = read_pillow_format(stream)
    orientation = page.tags.valueof("Orientation")
    return replace(image, samples=orient_array(image.samples, _INVERSE_ORIENTATIONS.get(orientation, orientation)))


def _classify_planes(page: TiffPage, samples: Array, is_multichannel_data: bool) -> DecodedImage:
    """Classify the planes as color components with optional alpha, or as unnamed channels."""
    plane_count = samples.shape[2]
    color_plane_count = _COLOR_PLANE_COUNTS.get(page.photometric, 3)
    is_cmyk = page.photometric == PHOTOMETRIC.SEPARATED
    is_tagged_as_alpha = has_alpha_tag(page) if page.extrasamples else color_plane_count == 3
    # tifffile and scikit-image tag every fourth plane as alpha, so the tag is ignored in multichannel data.
    ignores_alpha_tag = not is_cmyk and (is_multichannel_data or has_high_bit_depth(page))
    has_alpha = plane_count == color_plane_count + 1 and is_tagged_as_alpha and not ignores_alpha_tag
    if not has_alpha and plane_count != color_plane_count:
        return DecodedImage(samples, bit_depth=page.bitspersample)
    # Only unsigned integers have a maximum to invert from, and ImageJ uses the tag as a display setting.
    is_white_zero = page.photometric == PHOTOMETRIC.MINISWHITE and samples.dtype.kind == "u" and not page.is_imagej
    return DecodedImage(
        samples,
        channel_names=GRAY_CHANNEL_NAMES if color_plane_count == 1 else RGB_CHANNEL_NAMES,
        has_alpha=has_alpha,
        is_premultiplied=EXTRASAMPLE.ASSOCALPHA in page.extrasamples,
        is_inverted=is_cmyk or is_white_zero,
        bit_depth=page.bitspersample,
        icc_profile=page.iccprofile,
    )


def read_palette(page: TiffPage) -> Array:
    """Return the ``(entries, 3)`` palette of ``page`` as ``uint8``."""
    palette = np.asarray(page.colormap).T
    # TIFF specifies 16-bit entries, but many programs write 8.
    if palette.max() > 255:
        palette = palette >> 8
    return palette.astype(np.uint8)
