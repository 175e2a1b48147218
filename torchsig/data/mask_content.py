"""Measuring whether the pixels of a file are those of a mask or of an image."""

import math
from pathlib import Path

import numpy as np

from torchsig.data.decode import UnreadableImageError, decode_samples
from torchsig.types import Array

_MAX_MEASURED_ROWS = 64
_JPEG_DECODE_SIZE = 128
_MAX_MASK_VALUE_COUNT = 4
# These three are fractions of the image's range of values.
_LEVEL_TOLERANCE = 1 / 16
_MIN_FOREGROUND_CONTRAST = 1 / 8
_MAX_SOFT_EDGE_CURVATURE = 1 / 100
# The fraction of pixels at the two extremes in a binary mask with compression artifacts.
_MIN_BINARY_FRACTION = 0.9


def has_mask_content(path: Path) -> bool | None:
    """Return whether the file at ``path`` has no texture, as a mask does, or ``None`` if it cannot be decoded."""
    try:
        samples = decode_samples(path, _JPEG_DECODE_SIZE).samples
    except UnreadableImageError:
        return None
    # Rows are sampled but columns are not, so that small objects remain flat.
    row_step = math.ceil(len(samples) / _MAX_MEASURED_ROWS)
    pixels = np.nan_to_num(samples[::row_step].astype(np.float32), posinf=0, neginf=0)
    values = pixels.sum(axis=2, dtype=np.float64)
    distinct_values, counts = np.unique(values, return_counts=True)
    if len(distinct_values) <= _MAX_MASK_VALUE_COUNT:
        return True

    minimum, value_range = distinct_values[0], np.ptp(distinct_values)
    levels = (values - minimum) / value_range
    extreme_fraction = np.mean(np.minimum(levels, 1 - levels) < _LEVEL_TOLERANCE)
    if extreme_fraction > _MIN_BINARY_FRACTION and _is_bimodal(levels):
        return True

    # The background is ignored, since a photograph may have a constant background too.
    background_value = distinct_values[counts.argmax()]
    is_foreground = np.abs(values - background_value) > _MIN_FOREGROUND_CONTRAST * value_range
    curvatures = np.abs(np.diff(values, n=2, axis=1))[is_foreground[:, 1:-1]]
    # A probability map is gray, mostly at its extremes, and has smooth edges. Any other mask has constant regions.
    may_be_probability_map = extreme_fraction > 0.5 and not np.ptp(pixels[..., :3], axis=2).any()
    max_curvature = _MAX_SOFT_EDGE_CURVATURE * value_range if may_be_probability_map else 0
    return bool(2 * np.count_nonzero(curvatures <= max_curvature) > len(curvatures))


def _is_bimodal(levels: Array) -> bool:
    """Return whether the lowest and the highest quarter of [0, 1] each contain more ``levels`` than the middle."""
    low_count, middle_count, high_count = np.histogram(levels, bins=[0, 0.25, 0.75, 1])[0]
    return bool(middle_count < min(low_count, high_count))
