"""Converting one decoded image to a model's channels, value range and size."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchsig.data.decode import UnreadableImageError
from torchsig.data.decode.arrays import restore_uint8
from torchsig.data.decode.decoded_image import DecodedImage
from torchsig.data.images.channels import has_color, select_channels
from torchsig.data.images.intensity import (
    MAX_UNCALIBRATED_VALUE,
    UINT8_WHITE_LEVEL,
    choose_uncalibrated_white_level,
    describe_range_mismatch,
    has_byte_values,
)
from torchsig.data.images.nodata import check_undeclared_nodata
from torchsig.data.images.pixel_size import match_pixel_size
from torchsig.errors import InputError
from torchsig.functional.tensors import as_float
from torchsig.model.preprocess import Preprocess
from torchsig.option_names import format_option
from torchsig.types import Array


def resolve_image_settings(image: DecodedImage, preprocess: Preprocess) -> tuple[DecodedImage, Preprocess]:
    """Resolve the dtype, white level and resampling of ``image``, which all of its regions must share.

    Returns:
        The image, as ``uint8`` if it holds bytes in a wider dtype, and ``preprocess`` with the image's own white level
        and resampling.
    """
    if preprocess.rejects_color and has_color(image):
        raise UnreadableImageError(
            f"the image has color, but the other images are gray; pass "
            f"{format_option('data.channels', 'red,green,blue')} or {format_option('data.channels', 'gray')}"
        )
    if preprocess.white_level is None and image.has_high_bit_depth:
        # Without a model, a dim 16-bit image must have the same scale as a bright one.
        may_hold_bytes = not preprocess.has_dtype_range or image.samples.itemsize > 2
        if may_hold_bytes and has_byte_values(image):
            image = replace(image, samples=image.samples.astype(np.uint8), bit_depth=None)
        elif preprocess.has_dtype_range:
            white_level = choose_uncalibrated_white_level(select_channels(image, preprocess))
            preprocess = preprocess.replace(white_level=white_level)
    return image, match_pixel_size(image, preprocess)


def check_pixels(image: DecodedImage, preprocess: Preprocess, region_mask: Array | None, check_range: bool) -> None:
    """Raise ``UnreadableImageError`` unless ``preprocess`` accepts ``image`` within the ``(H, W)`` ``region_mask``."""
    check_undeclared_nodata(image, preprocess, region_mask)
    if image.has_high_bit_depth:
        checked_pixels = image.sample_pixels(region_mask)
    else:
        # An 8-bit image has no range to check, and one pixel shows whether its channels match.
        checked_pixels = image.subsample_grid(max(image.samples.shape[:2]))
    prepare_image(checked_pixels, preprocess.replace(resize="native"), check_range=check_range)


def is_too_dark(image: DecodedImage, preprocess: Preprocess, labels: Array | None) -> bool:
    """Return whether ``image``, at its nonzero ``labels``, is far darker than the training images."""
    if not (preprocess.familiar and image.has_high_bit_depth):
        return False
    region_mask = None if labels is None else labels != 0
    pixels = prepare_image(image.sample_pixels(region_mask), preprocess.replace(resize="native"))
    return bool(preprocess.value_range.is_too_dark(pixels))


def prepare_image(
    decoded_image: DecodedImage, preprocess: Preprocess, *, check_range: bool = False, is_from_file: bool = False
) -> Tensor:
    """Convert ``decoded_image`` to the channels, value range and size of ``preprocess``.

    Args:
        decoded_image: The stored samples.
        preprocess: The target channels, value range and size.
        check_range: Whether to reject values far outside the range of ``preprocess``.
        is_from_file: Whether the samples were read from a file. If not, floats scaled from 8 bits revert to ``uint8``.

    Returns:
        ``(C, H, W)``, as ``uint8`` or as floats of about 0 to 1.
    """
    decoded_image = select_channels(decoded_image, preprocess)
    if preprocess.ranges and (not decoded_image.has_high_bit_depth or decoded_image.is_cmyk):
        raise UnreadableImageError(f"the image is 8-bit or CMYK, but the model's {preprocess.range_text}")
    pixels = decoded_image.render_pixels(preprocess.white_level, preprocess.ranges)
    has_inferred_range = bool(preprocess.familiar) or preprocess.has_dtype_range
    # `build_uncalibrated_preprocess` sets this white level for a descriptor that reports the stored values.
    uses_stored_values = preprocess.white_level == UINT8_WHITE_LEVEL and not has_inferred_range
    if decoded_image.is_floating_point and not (preprocess.ranges or is_from_file or uses_stored_values):
        pixels = restore_uint8(pixels)
    image = torch.from_numpy(pixels).permute(2, 0, 1)
    if check_range and image.is_floating_point() and preprocess.is_far(image, stored=True, may_be_empty=True):
        raise UnreadableImageError(describe_range_mismatch([decoded_image], preprocess))
    if image.is_floating_point() and preprocess.has_dtype_range:
        image = image.clamp(-MAX_UNCALIBRATED_VALUE, MAX_UNCALIBRATED_VALUE)
    elif not uses_stored_values:
        image = preprocess.bounded(image)
    try:
        image = preprocess.scale(image)
    except InputError as error:
        raise UnreadableImageError(str(error)) from error
    if preprocess.channels is None and len(image) == 1:
        return image.expand(3, -1, -1)
    return image


def get_min_decoded_size(preprocess: Preprocess) -> int | None:
    """Return the edge length that a reduced JPEG decode must support, or None for the full resolution."""
    # These options refer to the stored pixels, whose values and size a reduced decode changes.
    has_pixel_options = preprocess.nodata_value is not None or preprocess.pixel_size not in (None, "none")
    return None if preprocess.resize == "native" or has_pixel_options else preprocess.image_size


def convert_to_preview(image: Tensor) -> Tensor:
    """Convert a prepared image to float RGB in [0, 1]. The first three channels become red, green and blue."""
    preview = as_float(image[:3]).clamp(0, 1)
    if len(preview) == 2:
        blue_channel = torch.zeros_like(preview[:1])
        return torch.cat([preview, blue_channel])
    return preview.expand(3, -1, -1)
