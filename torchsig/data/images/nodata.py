"""Detecting a nodata value that neither the file nor an option declares."""

import math
from dataclasses import replace
from typing import cast

import numpy as np

from torchsig.data.decode import UnreadableImageError
from torchsig.data.decode.decoded_image import DecodedImage
from torchsig.data.images.channels import select_channels
from torchsig.model.preprocess import Preprocess
from torchsig.option_names import format_option
from torchsig.types import Array

_MAX_INSPECTED_PIXELS = 1 << 12
# A value fills an area if at least this many inspected pixels hold it together with a neighbor.
_MIN_AREA = 8
# With fewer distinct values, as in a map of classes or of low counts, the range of the other values is not a scale.
_MIN_DISTINCT_VALUE_COUNT = 16
# The minimum distance of an outlier from all other values, relative to their range.
_MIN_RELATIVE_GAP = 1
# Zero is also the measurement of an empty background, so it must compress the other values into an eighth of the range.
_MIN_RELATIVE_GAP_OF_ZERO = 7
# An integer below -1 is neither black nor saturated, so a clear gap suffices, as between the padding and the air in CT.
_MIN_RELATIVE_GAP_OF_NEGATIVE_INTEGER = 1 / 4
# The values at which a sensor saturates. A nodata value is the maximum of the dtype instead.
_SATURATION_LEVELS = (255, 1023, 4095, 16383)


def check_undeclared_nodata(image: DecodedImage, preprocess: Preprocess, region_mask: Array | None = None) -> None:
    """Raise ``UnreadableImageError`` if an outlier fills an area of ``image`` within ``region_mask`` ``(H, W)``."""
    if not image.has_high_bit_depth or image.valid_mask is not None or preprocess.nodata == "none":
        return
    height, width = image.samples.shape[:2]
    pixel_count = height * width if region_mask is None else np.count_nonzero(region_mask)
    coarse_step = math.isqrt(pixel_count // _MAX_INSPECTED_PIXELS)
    # Most images pass on a coarse grid. It may omit intermediate values, so an outlier is confirmed at full resolution.
    steps = (coarse_step, 1) if coarse_step > 1 else (1,)
    for step in steps:
        grid_image = replace(image, samples=image.samples[::step, ::step])
        if image.plane_count > 1:
            grid_image = select_channels(grid_image, preprocess)
        value = _find_outlier_value(
            grid_image, preprocess, None if region_mask is None else region_mask[::step, ::step]
        )
        if value is None:
            return
    raise UnreadableImageError(
        f"the value {value:.10g} fills an area and is far from all other values; pass "
        f"{format_option('data.nodata', value)} if it marks missing pixels, or "
        f"{format_option('data.nodata', 'none')} if it is a measurement"
    )


def _find_outlier_value(image: DecodedImage, preprocess: Preprocess, region_mask: Array | None) -> float | None:
    samples = image.color_samples
    is_inspected = np.isfinite(samples)
    if region_mask is not None:
        is_inspected &= region_mask[..., None] != 0
    if samples.shape[2] > 1:
        # These planes are empty channels or opaque alpha.
        for constant in (0, image.default_white_level):
            if (samples[0, 0] == constant).any():
                is_inspected &= (samples != constant).any(axis=(0, 1))
    values = samples[is_inspected]
    if not values.size:
        return None
    for extreme_value in (values.min(), values.max()):
        if (
            _count_adjacent_pairs(is_inspected & (samples == extreme_value)) >= _MIN_AREA
            and not _is_measurement(extreme_value.item(), image, preprocess)
            and _is_outlier_value(extreme_value, values)
        ):
            return cast(float, extreme_value.item())
    return None


def _is_measurement(value: float, image: DecodedImage, preprocess: Preprocess) -> bool:
    """Return whether ``value`` is a saturation level, or a value that the calibration of ``preprocess`` expects."""
    saturation_levels = (1,) if image.is_floating_point else _SATURATION_LEVELS
    if value in saturation_levels:
        return True
    # A model of an earlier checkpoint format may have been trained on any outlier value.
    if not preprocess.familiar or not (value == 0 or preprocess.has_legacy_decoding):
        return False
    ranges = preprocess.ranges or [(0, preprocess.white_level or 0)]
    return all(lower <= value <= upper for lower, upper in ranges)


def _count_adjacent_pairs(is_selected: Array) -> int:
    """Return the maximum number of adjacent true pairs along one axis in one plane of an ``(H, W, C)`` array."""
    if np.count_nonzero(is_selected) < _MIN_AREA:
        return 0
    vertical_counts = (is_selected[1:] & is_selected[:-1]).sum((0, 1))
    horizontal_counts = (is_selected[:, 1:] & is_selected[:, :-1]).sum((0, 1))
    return int(np.maximum(vertical_counts, horizontal_counts).max())


def _is_outlier_value(extreme_value: np.number, values: Array) -> bool:
    other_values = np.unique(values[values != extreme_value]).astype(np.float64)
    if len(other_values) < _MIN_DISTINCT_VALUE_COUNT:
        return False
    gap = np.abs(other_values - float(extreme_value)).min()
    min_relative_gap: float = _MIN_RELATIVE_GAP if extreme_value else _MIN_RELATIVE_GAP_OF_ZERO
    if float(extreme_value) < -1 and float(extreme_value).is_integer():
        min_relative_gap = _MIN_RELATIVE_GAP_OF_NEGATIVE_INTEGER
    return bool(gap > min_relative_gap * np.ptp(other_values))
