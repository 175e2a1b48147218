"""Pooling of a feature map by soft assignment to RBF units, which encodes the co-occurrence of channel values."""

from functools import partial

import torch
from torch import Tensor

from torchsig.functional.pooling import flatten_to_points, pool_maps
from torchsig.functional.primitives.products import compute_small_matmul
from torchsig.functional.tensors import check_images, compute_exact_bmm, disable_autocast, narrow_like

# Offsets that make the output smooth for a unit with no points, and for a residual of zero.
_COUNT_EPSILON = 1e-3
_COUNT_ROOT_EPSILON = _COUNT_EPSILON / 10
_RESIDUAL_EPSILON = 0.03


def codebook_assignments(maps: Tensor, centres: Tensor, widths: Tensor) -> Tensor:
    """Compute the soft assignment of each pixel to each unit, ``aₖ = softmaxₖ(-‖x - cₖ‖² / 2σₖ²)``.

    Args:
        maps: Feature maps ``(..., C, H, W)``.
        centres: The centers ``cₖ`` of the units, ``(K, C)``.
        widths: The widths ``σₖ`` of the units, ``(K,)``.

    Returns:
        Assignments ``(..., K, H, W)``, which sum to 1 at each pixel.
    """
    check_images(maps, channels=(centres.shape[1],))
    with disable_autocast(maps):
        assignments = assign_points(flatten_to_points(maps), centres, widths)
        return narrow_like(assignments.unflatten(-1, maps.shape[-2:]), maps)


def codebook_pool(maps: Tensor, centres: Tensor, widths: Tensor, mask: Tensor | None = None) -> Tensor:
    """Compute, for each unit, the fraction of the pixels assigned to it and their residual from its center::

        nₖ = Σ w aₖ / Σ w        vₖ = Σ w aₖ (x - cₖ) / (nₖ^⅔ Σ w)

    See ``codebook_assignments`` for ``aₖ``.

    Args:
        maps: Feature maps ``(..., C, H, W)``.
        centres: The centers ``cₖ`` of the units, ``(K, C)``.
        widths: The widths of the units, ``(K,)``.
        mask: The pixel weights ``w``, ``(..., 1, H, W)``, boolean or non-negative. By default all weights are equal.

    Returns:
        ``(..., K * (1 + C))``. Each unit contributes ``nₖ^¼`` and then the signed square root of ``vₖ``, both smoothed
        at zero.
    """
    check_images(maps, channels=(centres.shape[1],))
    return pool_maps(partial(pool_points, centers=centres, widths=widths), maps, mask)


def pool_points(points: Tensor, weights: Tensor, centers: Tensor, widths: Tensor) -> Tensor:
    """Apply ``codebook_pool`` to ``points`` ``(N, P, C)`` whose ``weights`` ``(N or 1, P)`` sum to 1."""
    assignments = assign_points(points, centers, widths) * weights.unsqueeze(-2)
    counts = assignments.sum(-1, keepdim=True)
    residual_sums = torch.addcmul(compute_exact_bmm(assignments, points), counts, centers.to(points.dtype), value=-1)
    # The exponents are those of the formulas in `codebook_pool`. `v (v² + ε²)^-¼` is a smooth signed square root.
    residuals = residual_sums / (counts + _COUNT_EPSILON) ** (2 / 3)
    residual_roots = residuals * (residuals.square() + _RESIDUAL_EPSILON**2) ** -0.25
    count_roots = (counts + _COUNT_ROOT_EPSILON) ** 0.25
    return torch.cat([count_roots, residual_roots], dim=-1).flatten(-2)


def assign_points(points: Tensor, centers: Tensor, widths: Tensor) -> Tensor:
    """Return ``codebook_assignments`` of ``points`` ``(..., P, C)``, as ``(..., K, P)``."""
    # Units are on the second-last axis, because a softmax over a short last axis does not vectorize. Transposing the
    # result of `compute_squared_distances` makes `CodebookPool` about 25% slower on three channels, and swapping its
    # arguments produces a NaN second derivative at the origin.
    columns = points.mT.reshape(-1, points.shape[-1], points.shape[-2])
    centers = centers.to(points.dtype)
    squared_norms = centers.square().sum(1, keepdim=True) + columns.square().sum(1, keepdim=True)
    logits = torch.add(compute_small_matmul(centers, columns), squared_norms, alpha=-0.5)
    assignments = (logits / widths.to(points.dtype).square()[:, None]).softmax(1)
    return assignments.view(*points.shape[:-2], *assignments.shape[1:])
