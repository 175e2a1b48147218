"""Target shapes and anti-aliased resizing for each ``ResizeMode``."""

import math
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from torchsig.errors import InputError
from torchsig.functional.primitives.bases import get_constant_tensors
from torchsig.functional.tensors import as_float, is_eager
from torchsig.types import Array

ResizeMode = Literal["whole", "crop", "pad", "native"]

MIN_IMAGE_SIZE = 16
MAX_IMAGE_SIZE = 8192
MAX_ASPECT_RATIO = 1024
_MIN_EDGE_LENGTH = 8
# Aspect ratios are rounded to powers of 2^(1/12). The error is at most 3%, and at most 0.3% for 4:3, 3:2 and 16:9.
_ASPECT_RATIOS_PER_OCTAVE = 12
# Images of any size may be enlarged up to this `image_size`, and up to this number of values over all channels.
_MAX_ENLARGED_SIZE = 2048
_MAX_ENLARGED_VALUE_COUNT = 1 << 24
_MAX_WEIGHT_SCALE = 1 << 22
_UINT8_MAX = 255


def compute_enlargement_limit(channel_count: int) -> int:
    """Return the largest ``image_size`` to which images of any size may be enlarged."""
    return min(_MAX_ENLARGED_SIZE, math.isqrt(_MAX_ENLARGED_VALUE_COUNT // channel_count))


def compute_target_shape(height: int, width: int, resize_mode: ResizeMode, image_size: int) -> tuple[int, int]:
    """Return the height and width after resizing. The function is idempotent."""
    if resize_mode == "native":
        return height, width
    if resize_mode != "whole":
        return image_size, image_size
    if max(height, width) > MAX_ASPECT_RATIO * min(height, width):
        raise InputError(
            f"resize='whole' supports aspect ratios up to {MAX_ASPECT_RATIO}, got an image of {width}×{height} pixels. "
            "Split the image into smaller images."
        )
    exponent = round(abs(math.log2(width / height)) * _ASPECT_RATIOS_PER_OCTAVE) / _ASPECT_RATIOS_PER_OCTAVE
    aspect_ratio = 2**exponent
    short_edge = max(round(image_size / math.sqrt(aspect_ratio)), _MIN_EDGE_LENGTH)
    long_edge = round(short_edge * aspect_ratio)
    return (short_edge, long_edge) if height <= width else (long_edge, short_edge)


def resize_batch(images: Tensor, resize_mode: ResizeMode, image_size: int) -> Tensor:
    """Resize ``images`` ``(N, C, H, W)`` to the shape from ``compute_target_shape``, preserving their dtype."""
    if resize_mode == "crop":
        return _interpolate_bilinear(_crop_center_square(images), (image_size, image_size))
    if resize_mode == "pad":
        return _resize_and_pad_images(images, image_size)
    return _interpolate_bilinear(
        images, compute_target_shape(images.shape[-2], images.shape[-1], resize_mode, image_size)
    )


def _crop_center_square(images: Tensor) -> Tensor:
    height, width = images.shape[-2:]
    crop_size = min(height, width)
    top = (height - crop_size) // 2
    left = (width - crop_size) // 2
    return images[..., top : top + crop_size, left : left + crop_size]


def _resize_and_pad_images(images: Tensor, image_size: int) -> Tensor:
    height, width = images.shape[-2:]
    long_edge = max(height, width)
    resized_height = max(1, round(height * image_size / long_edge))
    resized_width = max(1, round(width * image_size / long_edge))
    top = (image_size - resized_height) // 2
    left = (image_size - resized_width) // 2
    padding = (left, image_size - resized_width - left, top, image_size - resized_height - top)
    return F.pad(_interpolate_bilinear(images, (resized_height, resized_width)), padding)


def _interpolate_bilinear(images: Tensor, size: tuple[int, int]) -> Tensor:
    if images.dtype != torch.uint8:
        return F.interpolate(as_float(images), size, mode="bilinear", antialias=True).to(images.dtype)
    if images.is_cpu and is_eager(images):
        channels_last = images.contiguous(memory_format=torch.channels_last)
        return F.interpolate(channels_last, size, mode="bilinear", antialias=True)
    return _interpolate_fixed_point(images, size)


def _interpolate_fixed_point(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize ``uint8`` ``images`` on any device to exactly the pixels of torch's CPU kernel, which uses integers."""
    height, width = size
    return _resize_rows(_resize_rows(images, width).mT, height).mT


def _resize_rows(images: Tensor, output_length: int) -> Tensor:
    if images.shape[-1] == output_length:
        return images
    indices, weights, weight_scale = get_constant_tensors(
        _build_fixed_point_taps, images.shape[-1], output_length, like=images
    )
    # Starting at `weight_scale // 2` makes the floor division round to nearest. One tap per step bounds the memory.
    sums = weight_scale // 2
    for tap_indices, tap_weights in zip(indices.unbind(1), weights.unbind(1), strict=True):
        sums = sums + images.index_select(-1, tap_indices) * tap_weights
    return torch.floor_divide(sums, weight_scale).clamp(max=_UINT8_MAX).to(torch.uint8)


def _build_fixed_point_taps(input_length: int, output_length: int) -> tuple[Array, Array, Array]:
    """Return the indices and integer weights ``(output_length, K)`` of a triangle filter, and the weights' scale."""
    step = input_length / output_length
    radius = max(step, 1)
    centers = step * (np.arange(output_length)[:, None] + 0.5)
    starts = (centers - radius + 0.5).astype(np.int64).clip(min=0)
    indices = starts + np.arange(2 * math.ceil(radius) + 1)
    weights = (1 - np.abs((indices - centers + 0.5) * (1 / radius))).clip(min=0) * (indices < input_length)
    weights /= weights.sum(1, keepdims=True)
    # The scale is the largest power of 2 with which every rounded weight fits in int16.
    weight_scale = _MAX_WEIGHT_SCALE
    while int(weights.max() * weight_scale + 0.5) > np.iinfo(np.int16).max:
        weight_scale //= 2
    integer_weights = (weights * weight_scale + 0.5).astype(np.int32)
    return indices.clip(max=input_length - 1), integer_weights, np.array(weight_scale, np.int32)
