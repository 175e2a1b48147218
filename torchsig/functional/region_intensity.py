"""Statistics of the pixel values in a region, named as in scikit-image's ``regionprops``."""

from typing import cast

import torch
from torch import Tensor

from torchsig.functional.gradients import MIN_CONTRAST, attenuate_gradient
from torchsig.functional.masks import check_mask, zero_background
from torchsig.functional.primitives.operators import dispatch_kernel, register_operator
from torchsig.functional.region_masks import binarize_mask, compute_exclusion_offsets, compute_extrema, find_edge_pixels
from torchsig.functional.tensors import (
    as_float,
    check_images,
    compute_safe_ratio,
    compute_safe_sqrt,
    in_blocks,
    modulus,
    narrow_like,
)

INTENSITY_STATISTIC_NAMES = (
    "intensity_mean",
    "intensity_std",
    "intensity_min",
    "intensity_max",
    "intensity_sum",
    "intensity_median",
    "intensity_lower_quartile",
    "intensity_upper_quartile",
    "intensity_mad",
    "intensity_mean_edge",
    "intensity_std_edge",
    "intensity_min_edge",
    "intensity_max_edge",
    "intensity_sum_edge",
    "mass_displacement",
)
# The statistics make many passes over a block, so the block and several temporaries must fit in the CPU cache.
INTENSITY_BLOCK_ELEMENT_COUNT = 1 << 17


def compute_intensity_statistics(images: Tensor, mask: Tensor | None = None) -> Tensor:
    """Compute 15 statistics of each channel's values in a region. An empty region produces zeros.

    The statistics, in order, are::

        intensity_mean, _std, _min, _max    as in scikit-image's regionprops, so std divides by the pixel count
        intensity_sum                       CellProfiler's integrated intensity
        intensity_median                    as in regionprops
        intensity_lower_quartile, _upper_…  as numpy.quantile interpolates them
        intensity_mad                       the median of |x - median|, with no scale factor
        intensity_mean_edge, … _sum_edge    the first five, of the pixels with a 4-neighbor outside the region or image
        mass_displacement                   the distance in pixels from the centroid to the intensity-weighted centroid

    Args:
        images: ``(..., C, H, W)``. ``uint8`` is scaled to [0, 1], and floats keep their unit.
        mask: ``(..., 1, H, W)`` booleans or weights. Weights apply to means, standard deviations, sums and centroids.
            The edge, extrema and quantiles are those of the pixels with at least half of the maximum weight.

    Returns:
        ``(..., C, 15)``.
    """
    check_images(images)
    if mask is None:
        mask = images.new_ones(images.shape[-2:], dtype=torch.bool)

    def compute_block_statistics(block_images: Tensor, block_mask: Tensor) -> Tensor:
        return compute_batch_statistics(as_float(zero_background(block_images, block_mask)), block_mask)

    checked_mask = cast(Tensor, check_mask(mask, images))
    statistics = in_blocks(
        compute_block_statistics, images, block_element_count=INTENSITY_BLOCK_ELEMENT_COUNT, mask=checked_mask
    )
    return narrow_like(statistics, images)


def compute_batch_statistics(images: Tensor, mask: Tensor) -> Tensor:
    """Compute the statistics of float ``images`` ``(N, C, H, W)`` that are finite outside the normalized ``mask``."""
    binary_mask = binarize_mask(mask)
    values = images.flatten(2)
    foreground = binary_mask.to(images.dtype).flatten(2)
    edge = find_edge_pixels(binary_mask).to(images.dtype).flatten(2)
    weights = mask.to(images.dtype).flatten(2) if mask.is_floating_point() else foreground

    pixel_counts = binary_mask.flatten(2).sum(-1, keepdim=True, dtype=torch.int32)
    sorted_values = _sort_last_dimension(values + compute_exclusion_offsets(foreground))
    total, mean, std = _compute_weighted_moments(values, weights)
    # Sorting moves NaN after the excluded pixels. This term is NaN for a region with a non-finite pixel, otherwise 0.
    nan_offsets = 0 * total.detach()[..., None]
    quartiles = _compute_quartiles(sorted_values, pixel_counts) + nan_offsets
    minimum, lower_quartile, median, upper_quartile, maximum = quartiles.unbind(-1)
    sorted_deviations = _sort_last_dimension((sorted_values - median[..., None]).abs())
    median_deviation = _compute_quartiles(sorted_deviations, pixel_counts)[..., 2]

    edge_total, edge_mean, edge_std = _compute_weighted_moments(values, edge * weights)
    statistics = [
        *(mean, std, minimum, maximum, total),
        *(median, lower_quartile, upper_quartile, median_deviation),
        *(edge_mean, edge_std, *compute_extrema(values, edge), edge_total),
        _compute_mass_displacement(images, weights.view_as(mask), mean, total),
    ]
    return torch.stack(statistics, dim=-1)


def _compute_weighted_moments(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the weighted sum, mean and standard deviation along the last dimension."""
    # A weight sum is 0 or at least 0.5, so the clamp affects only an empty region.
    weight_sums = weights.sum(-1).clamp_min(0.25)
    total = (values * weights).sum(-1)
    mean = total / weight_sums
    variance = ((values - mean[..., None]).square() * weights).sum(-1) / weight_sums
    return total, mean, compute_safe_sqrt(variance)


def _compute_quartiles(sorted_values: Tensor, pixel_counts: Tensor) -> Tensor:
    """Return the quantiles 0, ¼, ½, ¾ and 1 of the leading ``pixel_counts`` of ``sorted_values`` ``(N, C, P)``."""
    last_indices = (pixel_counts.long() - 1).clamp_min(0)
    quarter_positions = (last_indices * torch.arange(5, device=last_indices.device)).expand(*sorted_values.shape[:2], 5)
    lower_values = sorted_values.gather(-1, quarter_positions // 4)
    upper_values = sorted_values.gather(-1, (quarter_positions + 3) // 4)
    fractions = (quarter_positions % 4).to(sorted_values.dtype) / 4
    return torch.where(pixel_counts > 0, torch.lerp(lower_values, upper_values, fractions), 0)


def _compute_mass_displacement(images: Tensor, weights: Tensor, mean: Tensor, total: Tensor) -> Tensor:
    # The first moment of the deviations from the mean is the total times the difference of the two centroids.
    deviations = (images - mean[..., None, None]) * weights
    first_moments = []
    for projection in (deviations.sum(-1), deviations.sum(-2)):
        length = projection.shape[-1]
        coordinates = torch.arange(length, dtype=images.dtype, device=images.device) - (length - 1) / 2
        first_moments.append(compute_safe_ratio((projection * coordinates).sum(-1), total.abs()))
    return attenuate_gradient(modulus(*first_moments), mean.abs(), MIN_CONTRAST)


def _sort_last_dimension(values: Tensor) -> Tensor:
    return dispatch_kernel(values, lambda rows: rows.sort(dim=-1).values, _sort_rows)


@register_operator("sorting", "sort_rows")
def _sort_rows(values: Tensor) -> Tensor:
    return values.new_empty(values.shape)
