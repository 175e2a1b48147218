"""Canonicalization: locate an object on a uniform background and resample it to a fixed position and size."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from torchsig.functional.masks import check_mask, fill_background
from torchsig.functional.median import border_median, compute_median_3x3, median_filter
from torchsig.functional.primitives.options import check_integer, check_positive
from torchsig.functional.tensors import (
    as_float,
    check_images,
    compute_exact_matmul,
    compute_safe_ratio,
    compute_safe_sqrt,
    in_blocks,
    narrow_like,
)

MAX_CANONICAL_SIZE = 2048

# A pixel has mass if its distance from the background exceeds
# _NOISE_THRESHOLD_FACTOR * border noise + _CONTRAST_THRESHOLD_FACTOR * object contrast.
_NOISE_THRESHOLD_FACTOR = 2.0
_CONTRAST_THRESHOLD_FACTOR = 0.1
# Added to every row and column, so that the centroid of an image with no mass is the image center.
_MASS_EPSILON = 1e-9
# The contrast of an image is zero if its total signal is below this value.
_MIN_SIGNAL_SUM = 1e-9
# The variance of a unit square, summed over both axes. This term ensures a positive radius of gyration.
_PIXEL_VARIANCE = 1 / 6


class BackgroundSubtraction(NamedTuple):
    """Images ``(N, C, H, W)`` minus their background color, and that color ``(N, C, 1, 1)``."""

    foreground: Tensor
    background: Tensor


class _ProfileStatistics(NamedTuple):
    """The offset ``(N, L)`` of each position from the centroid of a mass profile, and the variance ``(N, 1)``."""

    offsets: Tensor
    variance: Tensor


def check_canonical_options(size: int, extent: float | Tensor) -> None:
    """Raise ``InputError`` unless ``size`` is from 2 to ``MAX_CANONICAL_SIZE`` and ``extent`` is positive."""
    check_integer(2, MAX_CANONICAL_SIZE, size=size)
    check_positive(extent=extent)


def canonicalize(
    images: Tensor, size: int = 64, extent: float | Tensor = 2.0, denoise: bool = True, mask: Tensor | None = None
) -> Tensor:
    """Center the object in each image and resample it to a fixed size, without changing its orientation.

    The background is the median color of the image border. The mass w of a pixel is its distance from that color,
    minus a noise threshold. With x the pixel position, the centroid and the radius of gyration are::

        c = Σ w x / Σ w        r = √(Σ w |x - c|² / Σ w + 1/6)

    The output is an anti-aliased resampling of the square with center c and half-width ``extent * r``. Positions
    outside the image have the background color.

    Args:
        images: ``(..., C, H, W)``, ``uint8`` or floating point, with H, W ≥ 3.
        size: The height and width of the output, from 2 to 2048.
        extent: The half-width of the square in radii of gyration. A uniform disc fits exactly at √2.
        denoise: Whether to remove salt-and-pepper noise with a 3×3 median filter first.
        mask: ``(..., 1, H, W)`` booleans or weights. Pixels outside the region are filled with the mean color of the
            region's boundary.

    Returns:
        Floating-point images ``(..., C, size, size)``.
    """
    check_canonical_options(size, extent)
    check_images(images, min_side=3)

    def canonicalize_block(block: Tensor, block_mask: Tensor | None = None) -> Tensor:
        foreground, background = subtract_background(block, denoise, block_mask)
        return center_and_scale_object(foreground, size, extent) + background

    return narrow_like(in_blocks(canonicalize_block, images, mask=check_mask(mask, images)), images)


def subtract_background(images: Tensor, denoise: bool, mask: Tensor | None = None) -> BackgroundSubtraction:
    """Subtract the median border color from each of ``images`` ``(N, C, H, W)``."""
    images = fill_background(images, mask, use_boundary_color=True)
    images = as_float(median_filter(images) if denoise else images)
    background = border_median(images)
    return BackgroundSubtraction(images - background, background)


def center_and_scale_object(foreground: Tensor, size: int, extent: float | Tensor) -> Tensor:
    """Apply ``canonicalize`` to a batch ``(N, C, H, W)`` whose background is zero."""
    mass = _compute_mass(foreground)
    row_statistics = _compute_profile_statistics(mass.sum(-1))
    column_statistics = _compute_profile_statistics(mass.sum(-2))
    gyration_radius = (row_statistics.variance + column_statistics.variance + _PIXEL_VARIANCE).sqrt()
    sample_spacing = gyration_radius * extent * 2 / size
    row_filters = _build_triangle_filters(row_statistics.offsets, sample_spacing, size)
    column_filters = _build_triangle_filters(column_statistics.offsets, sample_spacing, size)
    resampled_rows = compute_exact_matmul(foreground.flatten(1, 2), column_filters.mT)
    resampled_rows = resampled_rows.unflatten(1, foreground.shape[1:3])
    return compute_exact_matmul(row_filters[:, None], resampled_rows)


def _compute_mass(foreground: Tensor) -> Tensor:
    """Return each pixel's distance from the background minus the noise and contrast thresholds, as ``(N, H, W)``."""
    squared_distance = foreground.square().sum(1)
    # Without the median, one outlier pixel far from a small object would dominate the radius of gyration.
    distance = compute_safe_sqrt(compute_median_3x3(F.pad(squared_distance, (1, 1, 1, 1))))
    noise_level = compute_safe_sqrt(border_median(squared_distance))
    signal = (distance - _NOISE_THRESHOLD_FACTOR * noise_level).relu()
    signal_energy = signal.square().sum((1, 2), keepdim=True)
    contrast = compute_safe_ratio(signal_energy, signal.sum((1, 2), keepdim=True), _MIN_SIGNAL_SUM)
    return (signal - _CONTRAST_THRESHOLD_FACTOR * contrast).relu()


def _compute_profile_statistics(mass_profile: Tensor) -> _ProfileStatistics:
    weights = mass_profile + _MASS_EPSILON
    weights = weights / weights.sum(-1, keepdim=True)
    positions = torch.arange(mass_profile.shape[-1], dtype=mass_profile.dtype, device=mass_profile.device)
    offsets = positions - (weights * positions).sum(-1, keepdim=True)
    return _ProfileStatistics(offsets, (weights * offsets.square()).sum(-1, keepdim=True))


def _build_triangle_filters(offsets: Tensor, spacing: Tensor, size: int) -> Tensor:
    """Return filters ``(N, size, L)`` that are ``spacing`` pixels apart, with half-width ``max(spacing, 1)``."""
    half_width = spacing.clamp_min(1)
    centers = (torch.arange(size, dtype=spacing.dtype, device=spacing.device) - (size - 1) / 2) * spacing
    weights = (1 - ((offsets / half_width)[:, None] - (centers / half_width)[..., None]).abs()).relu()
    # Normalize by the sum over an infinite pixel grid, so that the result does not depend on the image bounds.
    origin_offset = offsets[:, :1]
    phase = origin_offset - centers
    phase = phase - phase.floor()
    filter_sums = _sum_linear_ramp(phase, half_width) + _sum_linear_ramp(1 - phase, half_width)
    return weights / filter_sums[..., None]


def _sum_linear_ramp(start: Tensor, width: Tensor) -> Tensor:
    """Return the sum of ``max(1 - d / width, 0)`` over d = start, start + 1, ..."""
    term_count = (width - start).ceil()
    return term_count * (1 - (start + (term_count - 1) / 2) / width)
