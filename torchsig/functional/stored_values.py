"""Conversion of normalized images back to the values that their files store."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from torchsig.errors import InputError
from torchsig.functional.primitives.bases import get_constant_tensors
from torchsig.functional.tensors import as_float, compute_indicator
from torchsig.types import Array

# The stored values that are normalized to 0 and 1: one pair, or a pair for each channel.
ValueRanges = Sequence[Sequence[float]]

# The relative error of normalizing a value in float32 and of inverting that normalization.
ROUNDING_TOLERANCE = 4 * torch.finfo(torch.float32).eps
_UINT8_RANGES = ((0.0, 255.0),)


def parse_value_ranges(value_ranges: ValueRanges) -> tuple[tuple[float, float], ...]:
    """Return ``value_ranges`` as hashable pairs of floats, or raise ``InputError``."""
    message = f"value_ranges must be a list of finite pairs [low, high] with low < high, got {value_ranges!r:.400}."
    try:
        pairs = tuple((float(low), float(high)) for low, high in value_ranges)
    except (TypeError, ValueError) as error:
        raise InputError(message) from error
    if not pairs or not all(-math.inf < low < high < math.inf for low, high in pairs):
        raise InputError(message)
    return pairs


def restore_stored_values(images: Tensor, value_ranges: tuple[tuple[float, float], ...] | None) -> Tensor:
    """Map ``images`` ``(..., C, H, W)`` from [0, 1] to ``value_ranges``, as floats. Stored integers are exact."""
    if value_ranges is None:
        return as_float(images)
    if len(value_ranges) not in (1, images.shape[-3]):
        raise InputError(
            f"value_ranges must have one pair, or one for each of {images.shape[-3]} channels, got {len(value_ranges)}."
        )
    if images.dtype == torch.uint8 and value_ranges == _UINT8_RANGES:
        return images.float()
    images = as_float(images)
    offsets, scales = get_constant_tensors(_build_affine_coefficients, value_ranges, like=images)
    values = images * scales + offsets
    detached_values = values.detach()
    rounded_values = detached_values.round()
    rounding_errors = rounded_values - detached_values
    tolerances = (rounded_values - offsets).abs() * ROUNDING_TOLERANCE
    corrections = rounding_errors * compute_indicator(torch.ge, tolerances, rounding_errors.abs(), inplace=True)
    return values + corrections


def _build_affine_coefficients(value_ranges: tuple[tuple[float, float], ...]) -> tuple[Array, Array]:
    lows, highs = np.array(value_ranges).T[..., None, None]
    return lows, highs - lows
