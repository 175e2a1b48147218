"""Intensity statistics of normalized images, and tests for values outside the training range."""

from typing import NamedTuple

from torch import Tensor


class IntensityStatistics(NamedTuple):
    """The fields of ``Preprocess.familiar``, measured on the normalized training images."""

    min_value: float
    max_value: float
    min_brightness: float
    max_brightness: float


# Used if the training images were not measured.
DEFAULT_INTENSITY_STATISTICS = IntensityStatistics(
    min_value=-2.0, max_value=2.0, min_brightness=0.0, max_brightness=32.0
)

# The fourth power of this magnitude still fits in float32.
_MAX_MAGNITUDE = 1e4
# A value is an outlier if it is more than this margin outside the training range.
_RANGE_MARGIN = 0.1
# An image is out of range if its fraction of outliers exceeds a limit. Black and 8-bit white are hard bounds. Any other
# bound is only the extreme of the training sample, so its limit is higher.
_MAX_OUTLIER_FRACTION_HARD_BOUND = 0.02
_MAX_OUTLIER_FRACTION_SAMPLE_BOUND = 0.5
# An image is also out of range if its brightness, relative to the brightest training image, is outside these limits.
# Underexposure is common, so the lower limit corresponds to about 4 bits less depth.
_MAX_BRIGHTNESS_RATIO = 3.5
_MIN_BRIGHTNESS_RATIO = 1 / 12
# An image is darker than the training images below this fraction of the darkest one's brightness.
_MAX_DARK_BRIGHTNESS_RATIO = 0.7
# An image with a larger mean magnitude cannot have been normalized to [0, 1].
_MAX_NORMALIZED_MEAN = 8
# 14-bit samples are below a quarter of the 16-bit range.
_MAX_14BIT_VALUE = 0.25
# A high-bit-depth image is too dark for an 8-bit model if a smaller fraction of its values exceeds `_MAX_14BIT_VALUE`.
_MIN_BRIGHT_FRACTION = 1e-3
# Values that were divided by 255 twice are positive, but at most 1 / 255. The factor 1.01 allows for rounding error.
_MAX_TWICE_NORMALIZED_VALUE = 1.01 / 255


def compute_brightness(images: Tensor) -> Tensor:
    """Return the mean magnitude ``(...)`` of images ``(..., C, H, W)``, clamped to limit the effect of hot pixels."""
    return images.abs().clamp(max=DEFAULT_INTENSITY_STATISTICS.max_brightness).mean((-3, -2, -1))


def clamp_magnitude(images: Tensor) -> Tensor:
    """Clamp float ``images`` to ±1e4, so that a descriptor cannot overflow. Integer ``images`` are not changed."""
    return images.clamp(-_MAX_MAGNITUDE, _MAX_MAGNITUDE) if images.is_floating_point() else images


def has_byte_values(images: Tensor) -> Tensor:
    """Return whether all values of each image are from 0 to 255, as ``(..., 1, 1, 1)``."""
    return ((images >= 0) & (images <= 255)).flatten(-3).all(-1)[..., None, None, None]


def is_darker_than_training(images: Tensor, statistics: IntensityStatistics) -> Tensor:
    """Return whether each normalized image is clearly darker than every training image."""
    is_below_range = images.mean((-3, -2, -1)) < statistics.min_value
    return is_below_range | (compute_brightness(images) < statistics.min_brightness * _MAX_DARK_BRIGHTNESS_RATIO)


def is_unnormalized(images: Tensor, statistics: IntensityStatistics) -> Tensor:
    """Return whether each float image is too large in magnitude to be normalized, as ``(..., 1, 1, 1)``."""
    return images.abs().mean((-3, -2, -1), keepdim=True) > max(_MAX_NORMALIZED_MEAN, statistics.max_value)


def is_outside_8bit_range(images: Tensor, from_high_bit_depth: bool) -> Tensor:
    """Return whether each normalized image is out of range for a model that was trained on 8-bit images."""
    if from_high_bit_depth:
        is_too_dark = _compute_pixel_fraction(images > _MAX_14BIT_VALUE) < _MIN_BRIGHT_FRACTION
    else:
        is_below_level_1 = _compute_pixel_fraction(images > _MAX_TWICE_NORMALIZED_VALUE) == 0
        is_mostly_positive = _compute_pixel_fraction(images > 0) > 0.5
        is_too_dark = is_below_level_1 & is_mostly_positive
    outlier_fraction = _compute_pixel_fraction((images - 0.5).abs() > 0.5 + _RANGE_MARGIN)
    return is_too_dark | (outlier_fraction > _MAX_OUTLIER_FRACTION_HARD_BOUND)


def is_below_exposure_limit(images: Tensor, statistics: IntensityStatistics) -> Tensor:
    """Return whether each normalized image is too dark to be an underexposed training image."""
    min_brightness = min(statistics.max_brightness * _MIN_BRIGHTNESS_RATIO, statistics.min_brightness / 2)
    return compute_brightness(images) < min_brightness


def is_image_outside_range(images: Tensor, statistics: IntensityStatistics, *, has_hard_minimum: bool) -> Tensor:
    """Return whether each normalized image is too bright for a high-bit-depth model, or outside its values."""
    brightness = compute_brightness(images)
    fraction_below = _compute_pixel_fraction(images < statistics.min_value - _RANGE_MARGIN)
    fraction_above = _compute_pixel_fraction(images > statistics.max_value + _RANGE_MARGIN)
    is_too_bright = brightness > statistics.max_brightness * _MAX_BRIGHTNESS_RATIO
    is_outside = (fraction_below + fraction_above > _MAX_OUTLIER_FRACTION_SAMPLE_BOUND) | is_too_bright
    if has_hard_minimum:
        is_outside = is_outside | (fraction_below > _MAX_OUTLIER_FRACTION_HARD_BOUND)
    return is_outside


def is_crop_outside_range(crops: Tensor, statistics: IntensityStatistics) -> Tensor:
    """Return whether each object or tile is out of range. Any brightness within the training range is valid."""
    fraction_below = _compute_pixel_fraction(crops < statistics.min_value - _RANGE_MARGIN)
    is_too_bright = compute_brightness(crops) > statistics.max_value * _MAX_BRIGHTNESS_RATIO
    return (fraction_below > _MAX_OUTLIER_FRACTION_SAMPLE_BOUND) | is_too_bright


def _compute_pixel_fraction(condition: Tensor) -> Tensor:
    return condition.flatten(-3).float().mean(-1)
