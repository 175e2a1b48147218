"""Haralick's statistics of a co-occurrence matrix."""

import math
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from torchsig.errors import InputError
from torchsig.functional.primitives.bases import get_constant_tensors
from torchsig.functional.primitives.counting import add_to_bins
from torchsig.functional.tensors import as_float, compute_safe_ratio, compute_safe_sqrt, in_blocks, narrow_like
from torchsig.types import Array

HaralickConvention = Literal["ibsi", "mahotas"]

HARALICK_STATISTIC_NAMES = (
    "angular_second_moment",
    "contrast",
    "correlation",
    "variance",
    "inverse_difference_moment",
    "sum_average",
    "sum_variance",
    "sum_entropy",
    "entropy",
    "difference_variance",
    "difference_entropy",
    "information_correlation_1",
    "information_correlation_2",
)
# The lower bound of p in log p, so that the gradient of p log p is finite at p = 0.
_MIN_PROBABILITY = 1e-9


def check_convention(convention: HaralickConvention) -> None:
    """Raise ``InputError`` unless ``convention`` is ``ibsi`` or ``mahotas``."""
    if convention not in ("ibsi", "mahotas"):
        raise InputError(f"convention must be 'ibsi' or 'mahotas', got {convention!r}.")


def haralick_statistics(matrices: Tensor, convention: HaralickConvention = "ibsi") -> Tensor:
    """Compute the 13 statistics of Haralick, Shanmugam and Dinstein (1973), in their order and as IBSI defines them.

    With p the matrix, m its marginal, s the distribution of i + j and d that of ``|i - j|``, they are::

        angular_second_moment      Σ p²                   sum_entropy                H(s)
        contrast                   Σ k² d(k)              entropy                    H(p)
        correlation                cov(i, j) / var(i)     difference_variance        var(|i - j|)
        variance                   var(i)                 difference_entropy         H(d)
        inverse_difference_moment  Σ d(k) / (1 + k²)      information_correlation_1  -I / H(m)
        sum_average                E(i + j)               information_correlation_2  √(1 - exp(-2I))
        sum_variance               var(i + j)             where I = 2 H(m) - H(p)

    Levels are numbered from 1, and entropies H are in bits. If only one level occurs, the correlation is 1. An all-zero
    matrix produces zeros.

    Args:
        matrices: Floating-point ``(..., L, L)``, symmetric and summing to 1, as ``cooccurrence_matrix`` returns them.
        convention: ``mahotas`` selects that library's defaults, which differ in two statistics. Levels are numbered
            from 0, so ``sum_average`` is lower by 2, and ``difference_variance`` is the variance of the L values of d.

    Returns:
        ``(..., 13)``: the statistics of the left column above, then those of the right column.
    """
    if matrices.ndim < 2 or matrices.shape[-1] != matrices.shape[-2]:
        raise InputError(f"matrices must have shape (..., L, L), got {tuple(matrices.shape)}.")
    if not matrices.is_floating_point():
        raise InputError(f"matrices must have a floating-point dtype, got {matrices.dtype}.")
    check_convention(convention)
    compute_block = partial(_compute_statistics, convention=convention)
    return narrow_like(in_blocks(compute_block, matrices, item_dims=2), matrices)


def _compute_statistics(matrices: Tensor, convention: HaralickConvention) -> Tensor:
    matrices = as_float(matrices)
    level_count = matrices.shape[-1]
    joint = matrices.flatten(-2)
    sum_index, difference_index, sum_values = get_constant_tensors(_build_diagonal_indices, level_count, like=joint)
    marginal = matrices.sum(-1)
    differences = sum_values[:level_count]
    squared_differences = differences.square()
    sum_distribution = add_to_bins(joint, sum_index, 2 * level_count - 1)
    difference_distribution = add_to_bins(joint, difference_index, level_count)

    sum_average = (sum_distribution * sum_values).sum(-1)
    contrast = (difference_distribution * squared_differences).sum(-1)
    sum_variance = (sum_distribution * (sum_values - sum_average[..., None]).square()).sum(-1)
    # For a symmetric matrix, var(i + j) + var(i - j) = 4 var(i), and var(i - j) is the contrast.
    variance = (sum_variance + contrast) / 4
    entropy = _compute_entropy(joint)
    marginal_entropy = _compute_entropy(marginal)
    mutual_information = (2 * marginal_entropy - entropy).relu()
    # This is 1, or 0 for a matrix without pixel pairs.
    total_probability = marginal.sum(-1)
    if convention == "ibsi":
        sum_average = sum_average + 2 * total_probability
        mean_difference = (difference_distribution * differences).sum(-1, keepdim=True)
        difference_variance = (difference_distribution * (differences - mean_difference).square()).sum(-1)
    else:
        difference_variance = _compute_variance(difference_distribution)
    statistics = {
        "angular_second_moment": joint.square().sum(-1),
        "contrast": contrast,
        "correlation": total_probability - compute_safe_ratio(contrast, 2 * variance),
        "variance": variance,
        "inverse_difference_moment": (difference_distribution / (1 + squared_differences)).sum(-1),
        "sum_average": sum_average,
        "sum_variance": sum_variance,
        "sum_entropy": _compute_entropy(sum_distribution),
        "entropy": entropy,
        "difference_variance": difference_variance,
        "difference_entropy": _compute_entropy(difference_distribution),
        "information_correlation_1": -compute_safe_ratio(mutual_information, marginal_entropy),
        "information_correlation_2": compute_safe_sqrt(1 - (-2 * mutual_information).exp()),
    }
    return torch.stack([statistics[name] for name in HARALICK_STATISTIC_NAMES], dim=-1)


def _compute_variance(values: Tensor) -> Tensor:
    return (values - values.mean(-1, keepdim=True)).square().mean(-1)


def _compute_entropy(probabilities: Tensor) -> Tensor:
    return (probabilities * probabilities.clamp_min(_MIN_PROBABILITY).log()).sum(-1) / -math.log(2)


def _build_diagonal_indices(level_count: int) -> tuple[Array, ...]:
    """Return ``i + j`` and ``|i - j|`` for each entry of the flattened matrix, and the possible values of ``i + j``."""
    rows, columns = np.indices((level_count, level_count)).reshape(2, -1)
    return rows + columns, np.abs(rows - columns), np.arange(2.0 * level_count - 1)
