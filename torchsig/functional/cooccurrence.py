"""Gray-level co-occurrence matrices: the joint distribution of the levels of two pixels at a fixed offset."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from torchsig.errors import InputError
from torchsig.functional.color import scale_to_8bit_range
from torchsig.functional.levels import LevelRange, scale_to_bins
from torchsig.functional.masks import check_mask, convert_mask_to_weights, zero_background
from torchsig.functional.primitives.counting import compute_histogram
from torchsig.functional.primitives.operators import dispatch_kernel, register_operator
from torchsig.functional.primitives.options import check_integer, check_positive
from torchsig.functional.tensors import (
    BLOCK_ELEMENT_COUNT,
    check_images,
    compute_exact_matmul,
    get_float_dtype,
    in_blocks,
    narrow_like,
    requires_gradient,
)

DistanceMetric = Literal["euclidean", "chebyshev"]

DIRECTION_COUNT = 4
MAX_LEVELS = 256
MAX_DISTANCE = 256
MAX_DISTANCE_COUNT = 32
DEFAULT_TEMPERATURE = 0.25
_UINT8_LEVEL_COUNT = 256
# Clamping the logits to this magnitude excludes subnormal numbers, which are slow, from the products.
_MAX_LOGIT = 20


class _PixelOffset(NamedTuple):
    """The displacement from a reference pixel to its neighbor. ``row`` is never negative."""

    row: int
    column: int


class _PixelPairs(NamedTuple):
    """Two views of equal shape, whose corresponding elements are one ``_PixelOffset`` apart."""

    reference: Tensor
    neighbor: Tensor


def check_cooccurrence_options(levels: int, distances: Sequence[int], temperature: float = DEFAULT_TEMPERATURE) -> None:
    """Raise ``InputError`` unless ``levels``, ``temperature`` and the unique integer ``distances`` are in range."""
    check_integer(2, MAX_LEVELS, levels=levels)
    check_positive(temperature=temperature)
    if not isinstance(distances, Sequence):
        raise InputError(f"distances must be a list of integers, got {distances!r}.")
    if not 1 <= len(distances) <= MAX_DISTANCE_COUNT:
        raise InputError(f"distances must have 1 to {MAX_DISTANCE_COUNT} elements, got {len(distances)}.")
    for distance in distances:
        check_integer(1, MAX_DISTANCE, distances=distance)
    if len(set(distances)) < len(distances):
        raise InputError(f"distances must be unique, got {distances!r}.")


def check_level_options(level_range: LevelRange, bin_width: float | None, metric: DistanceMetric) -> None:
    """Raise ``InputError`` unless ``level_range`` and ``metric`` are valid and ``bin_width`` is None or positive."""
    if level_range not in ("region", "full"):
        raise InputError(f"level_range must be 'region' or 'full', got {level_range!r}.")
    if metric not in ("euclidean", "chebyshev"):
        raise InputError(f"metric must be 'euclidean' or 'chebyshev', got {metric!r}.")
    if bin_width is not None:
        check_positive(bin_width=bin_width)


def cooccurrence_matrix(
    images: Tensor,
    levels: int = 16,
    distances: Sequence[int] = (1,),
    soft: bool = False,
    temperature: float = DEFAULT_TEMPERATURE,
    mask: Tensor | None = None,
    level_range: LevelRange = "full",
    bin_width: float | None = None,
    metric: DistanceMetric = "euclidean",
) -> Tensor:
    """Compute gray-level co-occurrence matrices, equal to scikit-image's ``graycomatrix(symmetric=True, normed=True)``.

    With ``n[i, j]`` the number of pixels of level i whose neighbor at the offset has level j, the matrix is
    ``(n + nᵀ) / (2 Σ n)``. By default an 8-bit value v has level ``v * levels // 256``, and a floating-point value x is
    treated as ``255 x``. Values out of range are clamped to the lowest or highest level.

    The four neighbors are in scikit-image's order: right, below right, below, and below left. Haralick calls these
    directions 0°, 135°, 90° and 45°.

    The exact matrix has a surrogate gradient: that of a sigmoid at each pixel's nearest level threshold, with the
    levels of its neighbors fixed.

    Args:
        images: ``(..., C, H, W)``, ``uint8`` or floating point, with H, W > ``max(distances)``.
        levels: The number of gray levels L, from 2 to 256.
        distances: D unique distances in pixels.
        soft: Whether to replace every threshold between two levels with a sigmoid.
        temperature: The width of the sigmoids, in levels.
        mask: ``(..., 1, H, W)`` booleans or weights. The weight of a pair is the minimum of its two pixels' weights.
            A matrix with no pair inside the mask is all zeros.
        level_range: ``full`` spreads the levels from black to white. ``region`` spreads them from the minimum to the
            maximum of each channel inside the mask, which is IBSI's fixed bin number.
        bin_width: The width of a level, for IBSI's fixed bin size, with ``uint8`` scaled to [0, 1]. The levels then
            start at 0 for ``full``, and at the minimum for ``region``.
        metric: A diagonal neighbor at distance d is ``round(d / √2)`` rows and columns away for ``euclidean``, as in
            scikit-image, and d rows and columns for ``chebyshev``, as in Haralick's paper and mahotas.

    Returns:
        ``(..., C, D, 4, L, L)``. Each matrix is symmetric and sums to 1, or is NaN if its channel is not finite.
    """
    check_cooccurrence_options(levels, distances, temperature)
    check_level_options(level_range, bin_width, metric)
    check_images(images, max(distances) + 1)
    offsets = [offset for distance in distances for offset in _compute_offsets(distance, metric)]
    uses_custom_bins = level_range == "region" or bin_width is not None

    def compute_block_matrices(planes: Tensor, block_mask: Tensor | None = None) -> Tensor:
        planes = zero_background(planes, block_mask)
        if uses_custom_bins:
            values, scale = scale_to_bins(planes, block_mask, levels, level_range, bin_width), 1.0
        else:
            values, scale = scale_to_8bit_range(planes), levels / _UINT8_LEVEL_COUNT
        weights = None if block_mask is None else convert_mask_to_weights(block_mask)
        if soft:
            counts = _compute_soft_counts(_scale_to_levels(values, scale), weights, levels, offsets, temperature)
        else:
            counts = _compute_exact_counts(values.detach(), scale, weights, levels, offsets).to(get_float_dtype(planes))
            if requires_gradient(values):
                continuous_levels = _scale_to_levels(values, scale)
                counts = counts + _compute_gradient_surrogate(continuous_levels, weights, levels, offsets, temperature)
        totals = 2 * counts.sum((-2, -1), keepdim=True)
        totals = torch.where(totals > 0, totals, 1.0)
        if planes.is_floating_point():
            # Quantization discards NaN and infinite values. This term is NaN for a plane that has any, otherwise 0.
            plane_sums = values.detach().sum((1, 2))
            totals = totals + 0 * plane_sums[:, None, None, None]
        return (counts + counts.mT) / totals

    if soft:
        block_element_count = BLOCK_ELEMENT_COUNT // levels
    elif requires_gradient(images) or uses_custom_bins:
        block_element_count = BLOCK_ELEMENT_COUNT // 2
    else:
        # Exact counting needs almost no memory per pixel, so its blocks can be large.
        block_element_count = 4 * BLOCK_ELEMENT_COUNT
    matrices = in_blocks(
        compute_block_matrices,
        images,
        item_dims=2,
        block_element_count=block_element_count,
        mask=check_mask(mask, images),
    )
    return narrow_like(torch.unflatten(matrices, -3, (len(distances), DIRECTION_COUNT)), images)


def _compute_offsets(distance: int, metric: DistanceMetric) -> list[_PixelOffset]:
    diagonal = distance if metric == "chebyshev" else round(distance * math.sqrt(0.5))
    return [
        _PixelOffset(0, distance),
        _PixelOffset(diagonal, diagonal),
        _PixelOffset(distance, 0),
        _PixelOffset(diagonal, -diagonal),
    ]


def _scale_to_levels(values: Tensor, scale: float) -> Tensor:
    return values.to(get_float_dtype(values)) * scale


def _quantize_levels(continuous_levels: Tensor, min_level: int, level_count: int) -> Tensor:
    return continuous_levels.detach().nan_to_num().clamp(min_level, level_count - 1).int()


def _iterate_pairs(values: Tensor, offsets: list[_PixelOffset]) -> Iterator[_PixelPairs]:
    """Yield the pixel pairs of ``values`` ``(..., H, W)`` for each offset."""
    height, width = values.shape[-2:]
    for offset in offsets:
        left_margin = max(0, -offset.column)
        right_margin = max(0, offset.column)
        yield _PixelPairs(
            reference=values[..., : height - offset.row, left_margin : width - right_margin],
            neighbor=values[..., offset.row :, right_margin : width - left_margin],
        )


def _compute_pair_weights(weights: Tensor | None, offsets: list[_PixelOffset]) -> list[Tensor | None]:
    if weights is None:
        return [None] * len(offsets)
    return [torch.minimum(pairs.reference, pairs.neighbor) for pairs in _iterate_pairs(weights, offsets)]


def _compute_exact_counts(
    values: Tensor, scale: float, weights: Tensor | None, level_count: int, offsets: list[_PixelOffset]
) -> Tensor:
    """Count the pairs of planes ``(N, H, W)`` by their levels ``⌊scale * values⌋``, as ``(N, offsets, L, L)``."""

    def count_pairs_with_torch(planes: Tensor) -> Tensor:
        level_pairs = _iterate_pairs(_quantize_levels(_scale_to_levels(planes, scale), 0, level_count), offsets)
        counts = []
        for pairs, pair_weights in zip(level_pairs, _compute_pair_weights(weights, offsets), strict=True):
            counts.append(
                compute_histogram(
                    pairs.reference * level_count + pairs.neighbor, level_count * level_count, pair_weights
                )
            )
        return torch.unflatten(torch.stack(counts, dim=1), -1, (level_count, level_count))

    def count_pairs_with_kernel(planes: Tensor) -> Tensor:
        flat_offsets = [component for offset in offsets for component in offset]
        return _count_pairs(planes, scale, level_count, flat_offsets, weights)

    if weights is not None and weights.is_floating_point():
        return count_pairs_with_torch(values)
    return dispatch_kernel(values, count_pairs_with_torch, count_pairs_with_kernel)


def _compute_gradient_surrogate(
    continuous_levels: Tensor, weights: Tensor | None, level_count: int, offsets: list[_PixelOffset], temperature: float
) -> Tensor:
    """Return zeros ``(N, offsets, L, L)`` with the gradient of a sigmoid at each pixel's nearest level threshold."""
    thresholds = _quantize_levels(continuous_levels + 0.5, 1, level_count)
    exact_levels = _quantize_levels(continuous_levels, 0, level_count)
    probabilities = ((continuous_levels - thresholds) / temperature).sigmoid()
    deltas = probabilities - probabilities.detach()

    def accumulate_deltas(bin_indices: Tensor, pixel_deltas: Tensor, pair_weights: Tensor | None) -> Tensor:
        if pair_weights is not None:
            pixel_deltas = pixel_deltas * pair_weights
        return compute_histogram(bin_indices, level_count * level_count, pixel_deltas)

    increments_by_offset = []
    for row_starts, columns, delta_pairs, pair_weights in zip(
        _iterate_pairs(thresholds * level_count, offsets),
        _iterate_pairs(exact_levels, offsets),
        _iterate_pairs(deltas, offsets),
        _compute_pair_weights(weights, offsets),
        strict=True,
    ):
        # The matrix is symmetrized later, so either pixel of a pair can index the row.
        reference_sums = accumulate_deltas(row_starts.reference + columns.neighbor, delta_pairs.reference, pair_weights)
        neighbor_sums = accumulate_deltas(row_starts.neighbor + columns.reference, delta_pairs.neighbor, pair_weights)
        increments_by_offset.append(reference_sums + neighbor_sums)
    increments = torch.unflatten(torch.stack(increments_by_offset, dim=1), -1, (level_count, level_count))
    # A count that is added to the row above a threshold is subtracted from the row below it.
    next_row_increments = F.pad(increments[..., 1:, :], (0, 0, 0, 1))
    return torch.sub(increments, next_row_increments)


def _compute_soft_counts(
    continuous_levels: Tensor, weights: Tensor | None, level_count: int, offsets: list[_PixelOffset], temperature: float
) -> Tensor:
    """Sum the outer products of the level probabilities of each pair, as ``(N, offsets, L, L)``."""
    thresholds = torch.arange(1, level_count, dtype=continuous_levels.dtype, device=continuous_levels.device)[
        :, None, None
    ]
    exceedance = F.hardtanh((continuous_levels[:, None] - thresholds) / temperature, -_MAX_LOGIT, _MAX_LOGIT).sigmoid()
    # P(level = l) = P(level ≥ l) - P(level ≥ l + 1). The padding supplies P(level ≥ 0) = 1 and P(level ≥ L) = 0.
    level_probabilities = F.pad(exceedance, (0, 0, 0, 0, 1, 0), value=1) - F.pad(exceedance, (0, 0, 0, 0, 0, 1))
    probability_pairs = _iterate_pairs(level_probabilities, offsets)
    counts = []
    for pairs, pair_weights in zip(probability_pairs, _compute_pair_weights(weights, offsets), strict=True):
        reference = pairs.reference if pair_weights is None else pairs.reference * pair_weights[:, None]
        counts.append(compute_exact_matmul(reference.flatten(2), pairs.neighbor.flatten(2).mT))
    return torch.stack(counts, dim=1)


@register_operator("pairs", "count_pairs")
def _count_pairs(planes: Tensor, scale: float, bin_count: int, offsets: list[int], mask: Tensor | None) -> Tensor:
    return planes.new_empty(planes.shape[0], len(offsets) // 2, bin_count, bin_count, dtype=torch.int32)
