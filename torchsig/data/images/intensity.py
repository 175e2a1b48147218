"""Estimating the intensity range of high-bit-depth images, robustly against hot pixels and outlier images."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchsig.data.decode.decoded_image import DecodedImage
from torchsig.errors import InputError
from torchsig.model.intensity import compute_brightness
from torchsig.model.preprocess import Preprocess
from torchsig.option_names import format_option
from torchsig.types import Array

UINT8_WHITE_LEVEL = 255.0
# Without a model, an image whose magnitude is outside these limits is scaled toward them. The default descriptor loses
# features to its noise floor below the first limit, and overflows float32 above `MAX_UNCALIBRATED_VALUE`.
_FIXED_SCALE_LIMITS = (1e-4, 1e5)
MAX_UNCALIBRATED_VALUE = 1e6
# Scaling raises the ratio of a magnitude to its limit to this power. The result is about 10 for a magnitude of 1e37.
_EXCESS_EXPONENT = 1 / 32
_MAX_MEASURED_VALUES = 1 << 14
# A range that reaches this magnitude may overflow float32 when it is rounded.
_MAX_RANGE_MAGNITUDE = 1e37
_SENSOR_BIT_DEPTHS = (8, 10, 12, 14, 16, 20, 24, 32, 64)
# At each end, the range of an image excludes 1 in this many pixels, and the range of a dataset 1 in this many images.
_PIXELS_PER_OUTLIER = 1000
_IMAGES_PER_OUTLIER = 20
_MIN_OUTLIER_PIXEL_COUNT = 2
# A channel that spans a smaller fraction of [0, white_level] is rescaled, because its texture would be below the
# noise floor of the descriptors.
_MIN_SPAN_FRACTION = 1 / 8
# A channel whose lower bound is below 0 by more than this fraction of the white level is rescaled.
_MAX_UNDERSHOOT_FRACTION = 1 / 16
# Floats whose maximum is in this range have a white level of 1.
_MIN_UNIT_SCALE_VALUE = 1 / 16
_MAX_UNIT_SCALE_VALUE = 2
# A rounded range spans at least this many steps. The second value is lower to tolerate rounding errors.
_MIN_STEP_COUNT = 8
_TOLERANT_MIN_STEP_COUNT = 7.99
# A summary has a lower and an upper bound, followed by the means of this many equally large bins of sorted values.
_BOUND_COUNT = 2
_BIN_COUNT = 64
# A set has a lower bit depth than a model if all its images fit that depth, and this fraction is also too dark.
_MIN_DARK_IMAGE_FRACTION = 0.25
# Fewer dark images than this may all be empty fields of view.
MIN_DARK_SET_SIZE = 3


class _Bounds(NamedTuple):
    """The ``(C,)`` lower and upper bounds of the values in each channel."""

    lower: Array
    upper: Array


def summarize_values(image: DecodedImage) -> DecodedImage:
    """Reduce each plane of ``image`` to its bounds without outlier pixels, and to bins that keep its distribution."""
    sorted_values = np.sort(image.samples.reshape(-1, image.plane_count).T, axis=1)
    pixel_count = sorted_values.shape[1]
    outlier_count = min(_count_outlier_pixels(pixel_count), (pixel_count - 1) // 2)
    bounds = sorted_values[:, [outlier_count, -1 - outlier_count]]
    bin_edges = np.linspace(0, pixel_count, min(_BIN_COUNT, pixel_count) + 1, dtype=int)
    # A hot pixel would dominate the mean of its bin, but in sparse counts the outliers are the entire signal.
    lower_limits = bounds[:, :1]
    upper_limits = np.where(bounds[:, 1:] > lower_limits, bounds[:, 1:], sorted_values[:, -1:])
    clipped_values = sorted_values.clip(lower_limits, upper_limits)
    means = np.add.reduceat(clipped_values, bin_edges[:-1], axis=1, dtype=np.float64) / np.diff(bin_edges)
    bins = (means if image.is_floating_point else np.ceil(means)).astype(bounds.dtype)
    return replace(image, samples=np.concatenate([bounds, bins], axis=1).T[None])


def render_summary(summary: DecodedImage, preprocess: Preprocess) -> Tensor:
    """Return the bins of ``summary`` in the range of ``preprocess``, as an image ``(C, 1, N)``."""
    pixels = summary.render_pixels(preprocess.white_level, preprocess.ranges)
    return torch.from_numpy(pixels[:, _BOUND_COUNT:]).permute(2, 0, 1)


def has_byte_values(image: DecodedImage) -> bool:
    """Return whether ``image`` has integers of 0 to 255. This excludes ``uint16``, in which they mean a dark image."""
    if image.is_floating_point or image.samples.dtype == np.uint16 or image.samples.itemsize == 1:
        return False
    values = image.samples if image.valid_mask is None else image.samples[image.valid_mask]
    return bool(values.min(initial=0) >= 0 and values.max(initial=0) <= np.iinfo(np.uint8).max)


def choose_uncalibrated_white_level(image: DecodedImage) -> float:
    """Return the white level of ``image`` without a model: a constant of its dtype, unless its values are extreme.

    The scaled magnitude is a continuous, increasing function of the stored one, so similar images get similar rows.
    """
    if not image.is_floating_point and image.default_white_level <= np.iinfo(np.uint16).max:
        return image.default_white_level
    # Integers of over 16 bits often contain 8-bit values, and no sensor uses their full range.
    white_level = 1.0 if image.is_floating_point else UINT8_WHITE_LEVEL
    image = image.subsample_grid(math.isqrt(image.samples.size // _MAX_MEASURED_VALUES) | 1)
    samples = image.color_samples if image.valid_mask is None else image.color_samples[image.valid_mask]
    magnitudes = np.abs(samples[samples != 0], dtype=np.float64)
    if not magnitudes.size:
        return white_level
    index = max(0, magnitudes.size - 1 - _count_outlier_pixels(magnitudes.size))
    magnitude = np.partition(magnitudes, index)[index] / white_level
    excess = magnitude / np.clip(magnitude, *_FIXED_SCALE_LIMITS)
    return float(white_level * excess ** (1 - _EXCESS_EXPONENT))


def estimate_range_options(
    images: Sequence[DecodedImage], white_level: float | None, has_uint8_images: bool
) -> dict[str, Any]:
    """Return the keyword arguments of ``Preprocess`` that scale ``images`` to approximately [0, 1].

    Args:
        images: Summaries of high-bit-depth images. Each has the channels of the model, or is grayscale if the model is
            RGB.
        white_level: The value of the option ``white_level``, or ``None`` to estimate it.
        has_uint8_images: Whether the dataset also contains 8-bit images, which need the same scale as ``images``.
    """
    bounds = _compute_dataset_bounds(images)
    is_floating_point = all(image.is_floating_point for image in images)
    allows_channel_ranges = not (white_level or has_uint8_images or any(image.is_inverted for image in images))
    if not white_level:
        max_magnitude = max(bounds.upper.max(), -bounds.lower.min())
        if max_magnitude > _MAX_RANGE_MAGNITUDE:
            extreme_value = float(max(bounds.upper.max(), bounds.lower.min(), key=abs))
            raise InputError(
                f"The value {extreme_value:g} is too large to be a measurement. If it marks missing pixels, pass "
                f"{format_option('data.nodata', extreme_value)}."
            )
        white_level = infer_white_level(max_magnitude, is_floating_point)

    ranges = None
    if allows_channel_ranges and not _spans_standard_range(bounds, white_level, is_floating_point):
        ranges = []
        for lower, upper in zip(bounds.lower, bounds.upper, strict=True):
            is_constant = upper <= lower
            ranges.append(_round_range_outward(lower, lower + white_level if is_constant else upper))
    scaled_images = [image.render_pixels(white_level, ranges) for image in images]
    # No sensor has fewer than 8 bits, so a dark image cannot have a lower bit depth than an 8-bit model.
    has_high_bit_depth = not is_floating_point and white_level > UINT8_WHITE_LEVEL
    return {
        "white_level": white_level,
        "ranges": ranges,
        "floats": is_floating_point,
        "familiar": _compute_intensity_statistics(scaled_images),
        "bit_depth": math.ceil(math.log2(white_level + 1)) if has_high_bit_depth else None,
    }


def check_consistent_scale(images: Sequence[DecodedImage]) -> None:
    """Reject a mix of floats in [0, 1] and high-bit-depth integers, on whose scale the floats would be black."""
    float_maxima = [image.color_samples.max() for image in images if image.is_floating_point]
    integer_maxima = [image.color_samples.max() for image in images if not image.is_floating_point]
    if float_maxima and integer_maxima and max(float_maxima) <= _MAX_UNIT_SCALE_VALUE < max(integer_maxima):
        raise InputError(
            f"Some images contain floats up to {max(float_maxima):g}, and others integers up to {max(integer_maxima)}. "
            "Convert all images to the same scale."
        )


def find_mismatched_images(summaries: Iterable[DecodedImage], preprocess: Preprocess) -> list[DecodedImage]:
    """Return ``summaries`` if all are far from the range of ``preprocess``, or the set has a lower bit depth.

    Otherwise the result is empty. Iteration stops as soon as both conditions are false.
    """
    images = []
    dark_image_count = 0
    are_all_far = True
    have_unused_bits = preprocess.bit_depth is not None
    for summary in summaries:
        values = render_summary(summary, preprocess)
        are_all_far &= bool(preprocess.is_far(values))
        have_unused_bits &= bool(preprocess.value_range.has_unused_bits(values))
        if not (are_all_far or have_unused_bits):
            return []
        dark_image_count += bool(preprocess.value_range.is_too_dark(values))
        images.append(summary)
    return images if are_all_far or dark_image_count >= _MIN_DARK_IMAGE_FRACTION * len(images) else []


def may_be_empty_fields(summaries: Sequence[DecodedImage], preprocess: Preprocess) -> bool:
    """Return whether the result of ``find_mismatched_images`` may be empty fields of view at the model's scale.

    The images have another scale if there are at least ``MIN_DARK_SET_SIZE``, and their values span that scale's range.
    """
    for summary in summaries:
        is_outside = preprocess.is_far(render_summary(summary, preprocess), may_be_empty=True)
        if is_outside or summary.is_floating_point != preprocess.floats:
            return False
    if len(summaries) < MIN_DARK_SET_SIZE:
        return True
    bounds = _compute_dataset_bounds(summaries)
    max_span = (bounds.upper - bounds.lower).max()
    if preprocess.ranges and any(list(limits) != [0, preprocess.white_level] for limits in preprocess.ranges):
        return bool(max_span == 0)
    return bool(max_span < _MIN_SPAN_FRACTION * infer_white_level(bounds.upper.max(), preprocess.floats))


def describe_range_mismatch(images: Sequence[DecodedImage], preprocess: Preprocess) -> str:
    """Return a clause with the range of ``images``, the range of ``preprocess``, and a suggested white level."""
    samples = [image.sample_pixels().color_samples for image in images]
    min_value = min(values.min() for values in samples)
    max_value = max(values.max() for values in samples)
    suggested_white_level = infer_white_level(float(max(max_value, 0)), images[0].is_floating_point)
    white_level = float(preprocess.white_level or UINT8_WHITE_LEVEL)
    mismatch = f"the values range from {min_value:g} to {max_value:g}, but the model's {preprocess.range_text}."
    unscaled_option = format_option("data.white_level", _convert_integral_to_int(white_level))
    suggested_option = format_option("data.white_level", _convert_integral_to_int(suggested_white_level))
    unscaled_advice = f"{unscaled_option} to read them as they are"
    if suggested_white_level == white_level:
        return f"{mismatch} Rescale them, or pass {unscaled_advice}"
    return (
        f"{mismatch} If they have another scale, pass the value that corresponds to the model's white level, as in "
        f"{suggested_option}. Otherwise pass {unscaled_advice}"
    )


def infer_white_level(max_value: float, is_floating_point: bool) -> float:
    """Return the smallest ``2**bit_depth - 1`` that is at least ``max_value``, or a power of 2 for floats up to 2."""
    if not is_floating_point:
        white_levels = [2.0**bit_depth - 1 for bit_depth in _SENSOR_BIT_DEPTHS]
        return next(white_level for white_level in white_levels if max_value <= white_level)
    if max_value > _MAX_UNIT_SCALE_VALUE:
        return 2.0 ** math.ceil(math.log2(max_value + 1)) - 1
    # The range is [0, 1] also for filtered images, which overshoot 1 slightly, and for underexposed images.
    if max_value > _MIN_UNIT_SCALE_VALUE or max_value == 0:
        return 1.0
    return 2.0 ** math.ceil(math.log2(max_value))


def _count_outlier_pixels(pixel_count: int) -> int:
    """Return the number of pixels that the range of an image excludes at each end."""
    return max(pixel_count // _PIXELS_PER_OUTLIER, _MIN_OUTLIER_PIXEL_COUNT)


def _convert_integral_to_int(value: float) -> float:
    """Return an integral ``value`` as an ``int``, which is formatted without a decimal point."""
    return int(value) if value.is_integer() else value


def _compute_dataset_bounds(images: Sequence[DecodedImage]) -> _Bounds:
    image_bounds = [_get_image_bounds(image.color_samples) for image in images]
    lower_bounds = np.stack(np.broadcast_arrays(*(bounds.lower for bounds in image_bounds)))
    upper_bounds = np.stack(np.broadcast_arrays(*(bounds.upper for bounds in image_bounds)))
    outlier_count = len(images) // _IMAGES_PER_OUTLIER
    sorted_lower_bounds = np.sort(lower_bounds, axis=0)
    sorted_upper_bounds = np.sort(upper_bounds, axis=0)
    return _Bounds(lower=sorted_lower_bounds[outlier_count], upper=sorted_upper_bounds[-1 - outlier_count])


def _get_image_bounds(summary_values: Array) -> _Bounds:
    """Return the bounds in the ``(1, N, C)`` values of a summary. Rendering reverses those of an inverted image."""
    bounds = summary_values[0, :_BOUND_COUNT].astype(np.float64)
    return _Bounds(lower=bounds.min(axis=0), upper=bounds.max(axis=0))


def _spans_standard_range(bounds: _Bounds, white_level: float, is_floating_point: bool) -> bool:
    """Return whether ``[0, white_level]`` is a suitable range for every non-constant channel."""
    # Floats have no bit depth, so only the two scales to which photographs are commonly converted are standard.
    if is_floating_point and white_level not in (1, 255):
        return False
    spans = bounds.upper - bounds.lower
    min_span = spans[spans > 0].min(initial=white_level)
    return bool(
        bounds.lower.min() >= -white_level * _MAX_UNDERSHOOT_FRACTION and min_span >= white_level * _MIN_SPAN_FRACTION
    )


def _compute_intensity_statistics(scaled_images: list[Array]) -> list[float]:
    """Return the value range of ``scaled_images``, widened to include [0, 1], then their brightness range.

    The four bounds are rounded to two significant digits.
    """
    image_bounds = [_get_image_bounds(pixels) for pixels in scaled_images]
    min_value = min(bounds.lower.min() for bounds in image_bounds)
    max_value = max(bounds.upper.max() for bounds in image_bounds)
    brightnesses = [float(compute_brightness(torch.from_numpy(pixels[:, _BOUND_COUNT:]))) for pixels in scaled_images]
    statistics = [min(0, min_value), max(1, max_value), min(brightnesses), max(brightnesses)]
    return [float(f"{value:.2g}") for value in statistics]


def _round_range_outward(lower: float, upper: float) -> list[float]:
    """Widen a range to multiples of 1, 2 or 5 times a power of 10, so that it is stable under small data changes."""
    span = upper - lower
    exponent = math.floor(math.log10(span / _MIN_STEP_COUNT))
    candidate_steps = [mantissa * 10.0**exponent for mantissa in (1, 2, 5)]
    step = max(candidate for candidate in candidate_steps if candidate <= span / _TOLERANT_MIN_STEP_COUNT)
    return [round(math.floor(lower / step) * step, -exponent), round(math.ceil(upper / step) * step, -exponent)]
