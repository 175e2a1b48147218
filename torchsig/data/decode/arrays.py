"""Converting arrays, tensors and ``.npy`` files to the ``DecodedImage`` of an equivalent lossless file."""

import math
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from torchsig.data.decode.decoded_image import DecodedImage
from torchsig.data.decode.headers import UnreadableImageError, check_size
from torchsig.functional.channels import GRAY_CHANNEL_NAMES, MAX_CHANNELS, RGB_CHANNEL_NAMES
from torchsig.model.resizing import MIN_IMAGE_SIZE
from torchsig.types import Array

NPY_SIGNATURE = b"\x93NUMPY"

# The maximum deviation from an integer, in 8-bit levels, that is attributed to float rounding.
_LEVEL_TOLERANCE = 1e-3
_CHANNEL_NAMES_BY_COUNT = {1: GRAY_CHANNEL_NAMES, 3: RGB_CHANNEL_NAMES}


def convert_array(image: Array | Tensor) -> DecodedImage:
    """Convert a ``(C, H, W)`` tensor, or an array in any layout that ``move_channels_last`` accepts."""
    if isinstance(image, Tensor):
        if image.dtype == torch.bfloat16:
            image = image.float()
        planes = image.numpy(force=True).reshape(-1, *image.shape[-2:])
        samples = np.moveaxis(planes, 0, -1)
        is_interleaved = False
    else:
        samples = move_channels_last(np.asarray(image))
        is_interleaved = not has_channels_first(image.shape)
    channel_count = samples.shape[2]
    if is_interleaved and channel_count == 4 and samples.dtype == np.uint8:
        decoded_image = DecodedImage.from_gray_or_rgb(samples)
    else:
        decoded_image = DecodedImage.from_planes(samples, _CHANNEL_NAMES_BY_COUNT.get(channel_count))
    if isinstance(image, np.ma.MaskedArray):
        is_masked = move_channels_last(np.ma.getmaskarray(image))
        return decoded_image.restrict_valid_planes(~is_masked)
    return decoded_image


def read_npy(stream: BinaryIO) -> DecodedImage:
    """Decode a ``.npy`` file without unpickling, after checking the size that its header declares."""
    placeholder = np.broadcast_to(0, read_npy_shape(stream))
    height, width, plane_count = move_channels_last(placeholder).shape
    check_size(height, width, plane_count)
    stream.seek(0)
    return convert_array(np.load(stream, allow_pickle=False))


def read_npy_shape(stream: BinaryIO) -> tuple[int, ...]:
    """Return the shape in the header of a ``.npy`` file. Raise ``UnreadableImageError`` for a non-numeric dtype."""
    stream.seek(0)
    if np.lib.format.read_magic(stream) == (1, 0):
        shape, _, dtype = np.lib.format.read_array_header_1_0(stream)
    else:
        shape, _, dtype = np.lib.format.read_array_header_2_0(stream)
    if dtype.kind not in "buif":
        raise UnreadableImageError(f"the array must have an integer or float dtype, got {dtype}")
    return shape


def has_channels_first(shape: tuple[int, ...]) -> bool:
    """Return whether ``shape`` is ``(C, H, W)`` rather than ``(H, W, C)`` or ``(H, W)``.

    The channel axis is the outer axis that is too short to be spatial. If that is inconclusive, it is the outer axis
    whose length differs from that of the middle axis by the larger factor.
    """
    if len(shape) != 3:
        return False
    leading_length, middle_length, trailing_length = shape
    min_length, max_length = sorted((leading_length, trailing_length))
    has_non_spatial_axis = min_length < MIN_IMAGE_SIZE or min_length <= MAX_CHANNELS < max_length
    if has_non_spatial_axis and middle_length not in (leading_length, trailing_length):
        return leading_length < trailing_length
    return abs(math.log(leading_length / middle_length)) > abs(math.log(trailing_length / middle_length))


def move_channels_last(array: Array) -> Array:
    """Return an ``(H, W, C)`` view of an ``(H, W)``, ``(H, W, C)`` or ``(C, H, W)`` array."""
    if array.ndim not in (2, 3) or array.size == 0:
        raise UnreadableImageError(
            f"the array must be a non-empty (H, W), (H, W, C) or (C, H, W), got shape {array.shape}"
        )
    return np.moveaxis(array, 0, -1) if has_channels_first(array.shape) else np.atleast_3d(array)


def restore_uint8(pixels: Array) -> Array:
    """Return ``255 * pixels`` as ``uint8`` if all values are multiples of 1/255 in [0, 1], and ``pixels`` otherwise."""
    with np.errstate(over="ignore"):
        levels = np.multiply(pixels, 255, dtype=np.float32)
    rounded_levels = levels.round().clip(0, 255)
    are_integer_levels = np.abs(levels - rounded_levels).max() < _LEVEL_TOLERANCE
    # Nonzero values of a very small magnitude are all within the tolerance of level 0, but they are not 8-bit data.
    if are_integer_levels and (rounded_levels.any() or not pixels.any()):
        return rounded_levels.astype(np.uint8)
    return pixels
