"""Second-order pooling of feature maps."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchsig.functional.matrix_roots import compute_matrix_sqrt, compute_step_scales, create_identity
from torchsig.functional.pooling import WeightedPoints
from torchsig.functional.primitives.bases import get_constant_tensors
from torchsig.functional.primitives.operators import dispatch_kernel, register_operator
from torchsig.functional.tensors import compute_exact_bmm, compute_safe_sqrt
from torchsig.internals import assume_constant_result
from torchsig.types import Array

# Bounds the condition number, so that a fixed number of iterations converges and the root has a finite gradient.
_RIDGE = 1e-3
# The lower bound of the ridge, in units of the covariance's rounding error. A negative eigenvalue would diverge.
_MIN_RELATIVE_RIDGE = 16
# Larger matrices do not fit in the cache, and BLAS is faster than the kernel.
_MAX_KERNEL_DIMENSION = 128


class _RootSchedule(NamedTuple):
    """The lower bound of the ridge relative to the variances, and the scale of each step of both square roots."""

    relative_ridge: float
    step_scales: tuple[tuple[float, ...], ...]


def _build_exact_schedule(dtype: torch.dtype, min_eigenvalue: float, tolerance: float) -> _RootSchedule:
    # The first root reduces the condition number, but also increases the Frobenius norm relative to the eigenvalues.
    eigenvalue_bounds = (min_eigenvalue, math.sqrt(min_eigenvalue / 8))
    step_scales = tuple(compute_step_scales(bound, tolerance) for bound in eigenvalue_bounds)
    return _RootSchedule(_MIN_RELATIVE_RIDGE * torch.finfo(dtype).eps, step_scales)


_EXACT_SCHEDULES = {
    torch.float32: _build_exact_schedule(torch.float32, min_eigenvalue=2e-7, tolerance=1e-4),
    torch.float64: _build_exact_schedule(torch.float64, min_eigenvalue=1e-12, tolerance=1e-10),
}
# Stored models depend on this schedule, which does not converge for small eigenvalues.
_TRUNCATED_SCHEDULE = _RootSchedule(0.0, ((1.0,) * 12, (1.0,) * 7))


def pool_covariances(point_sets: Sequence[WeightedPoints], exact: bool = True) -> list[Tensor]:
    """Return ``(N, D + D (D + 1) / 2)`` for each of ``point_sets``, whose points are ``(N, P, D)``.

    The values are the weighted mean, then the upper triangle of the matrix fourth root of the covariance. The root
    prevents the largest eigenvalues from dominating the result. See ``CovariancePool`` for ``exact``.
    """
    if not point_sets:
        return []
    columns = [point_set.points.mT for point_set in point_sets]
    weights = [point_set.weights for point_set in point_sets]
    max_dimension = max([matrix.shape[1] for matrix in columns])
    schedule = _get_schedule(exact, columns[0].dtype)
    if exact and 2 * columns[0].shape[2] <= max_dimension:
        return [_pool_by_gram_matrix(point_set, schedule) for point_set in point_sets]
    if max_dimension > _MAX_KERNEL_DIMENSION:
        return _pool_point_sets(point_sets, schedule)
    step_scales = [scale for scales in schedule.step_scales for scale in scales]
    iteration_counts = [len(scales) for scales in schedule.step_scales]
    return dispatch_kernel(
        columns[0],
        lambda _: _pool_point_sets(point_sets, schedule),
        lambda _: _compute_covariance_roots(
            columns, weights, _RIDGE, schedule.relative_ridge, step_scales, iteration_counts
        ),
        constants=[*columns, *weights],
    )


def get_covariance_names(channel_names: Sequence[str]) -> list[str]:
    """Return the names of the values of ``pool_covariances``, for points with the coordinates ``channel_names``."""
    names = list(channel_names)
    for row_index, row_name in enumerate(channel_names):
        names += [f"{row_name}*{column_name}" for column_name in channel_names[row_index:]]
    return names


@assume_constant_result
def _get_schedule(exact: bool, dtype: torch.dtype) -> _RootSchedule:
    return _EXACT_SCHEDULES[dtype] if exact else _TRUNCATED_SCHEDULE


def _count_features(dimension: int) -> int:
    return dimension * (dimension + 3) // 2


@register_operator("covariance", "compute_covariance_roots")
def _compute_covariance_roots(
    columns: list[Tensor],
    weights: list[Tensor],
    ridge: float,
    relative_ridge: float,
    step_scales: list[float],
    iteration_counts: list[int],
) -> list[Tensor]:
    return [matrix.new_empty(matrix.shape[0], _count_features(matrix.shape[1])) for matrix in columns]


def _pool_point_sets(point_sets: Sequence[WeightedPoints], schedule: _RootSchedule) -> list[Tensor]:
    """Pool point sets whose dimensions are within a factor of 2 as one batch."""
    dimensions = [point_set.points.shape[2] for point_set in point_sets]
    features: dict[int, Tensor] = {}
    pending_indices = list(range(len(point_sets)))
    while pending_indices:
        max_dimension = max([dimensions[index] for index in pending_indices])
        group_indices = [index for index in pending_indices if 2 * dimensions[index] > max_dimension]
        pending_indices = [index for index in pending_indices if index not in group_indices]
        group_features = _pool_padded_group([point_sets[index] for index in group_indices], max_dimension, schedule)
        features.update(zip(group_indices, group_features, strict=True))
    return [features[index] for index in range(len(point_sets))]


def _pool_padded_group(
    point_sets: list[WeightedPoints], padded_dimension: int, schedule: _RootSchedule
) -> tuple[Tensor, ...]:
    """Pool ``point_sets`` as one batch, padded with zeros, which the matrix roots preserve."""
    dimensions = tuple([point_set.points.shape[2] for point_set in point_sets])
    template = point_sets[0].points
    batch_size, point_count = template.shape[:2]
    zeros = template.new_zeros(batch_size, padded_dimension, point_count)
    column_blocks = []
    weight_rows = []
    for points, weights in point_sets:
        padding_rows = zeros[:, points.shape[2] :]
        column_blocks += [points.mT, padding_rows]
        weight_rows.append(weights.expand(batch_size, point_count))
    columns = torch.cat(column_blocks, dim=1).unflatten(1, (len(point_sets), padded_dimension))
    weights = torch.stack(weight_rows, dim=1)[:, :, None]
    ridges, output_indices = get_constant_tensors(_build_ridges_and_indices, dimensions, padded_dimension, like=columns)

    flat_means = compute_exact_bmm(columns.flatten(0, 1), weights.flatten(0, 1).mT)
    means = flat_means.view(*columns.shape[:-1], 1)
    centered_columns = columns - means
    covariances = compute_exact_bmm((centered_columns * weights).flatten(0, 1), centered_columns.flatten(0, 1).mT)
    covariances = covariances.view(-1, *ridges.shape)
    roots = (covariances + _increase_ridges(ridges, covariances, schedule.relative_ridge)).flatten(0, 1)
    for scales in schedule.step_scales:
        roots = compute_matrix_sqrt(roots, scales)
    augmented_matrices = torch.cat([roots.view(-1, *ridges.shape), means], dim=3)
    features = augmented_matrices.flatten(1).index_select(1, output_indices)
    return torch.split_with_sizes(features, [_count_features(dimension) for dimension in dimensions], dim=1)


def _build_ridges_and_indices(dimensions: tuple[int, ...], padded_dimension: int) -> tuple[Array, Array]:
    """Return each padded matrix's ridge, and the flat indices of its mean (an extra column) and upper triangle."""
    shape = (len(dimensions), padded_dimension, padded_dimension + 1)
    flat_indices = np.arange(np.prod(shape)).reshape(shape)
    ridges = []
    output_indices = []
    for dimension, matrix_indices in zip(dimensions, flat_indices, strict=True):
        ridges.append(np.diag(np.where(np.arange(padded_dimension) < dimension, _RIDGE, 0.0)))
        mean_indices = matrix_indices[:dimension, -1]
        triangle_indices = matrix_indices[np.triu_indices(dimension)]
        output_indices += [mean_indices, triangle_indices]
    return np.stack(ridges), np.concatenate(output_indices)


def _increase_ridges(ridges: Tensor, covariances: Tensor, relative_ridge: float) -> Tensor:
    """Scale ``ridges`` to at least ``relative_ridge * √(maximum variance * total variance)``."""
    if relative_ridge == 0:
        return ridges
    variances = covariances.detach().diagonal(dim1=-2, dim2=-1)
    error_scales = variances.amax(-1).sqrt() * variances.sum(-1).sqrt()
    return ridges * (error_scales * (relative_ridge / _RIDGE)).clamp(min=1)[..., None, None]


def _pool_by_gram_matrix(point_set: WeightedPoints, schedule: _RootSchedule) -> Tensor:
    """Pool ``P <= D / 2`` points through their ``(P, P)`` Gram matrix, which omits the covariance's null space.

    For the covariance X Xᵀ, with ``R = (Xᵀ X + ridge)^¼`` and ``r = ridge^¼``, the root is
    ``r + X [(R + r)(R² + r²)]⁻¹ Xᵀ``.
    """
    points, weights = point_set
    means = (points * weights[..., None]).sum(1, keepdim=True)
    deviations = (points - means) * compute_safe_sqrt(weights)[..., None]
    gram_matrices = compute_exact_bmm(deviations, deviations.mT)
    identity = create_identity(gram_matrices)
    ridges = _increase_ridges(_RIDGE * identity, gram_matrices, schedule.relative_ridge)
    first_root_scales, second_root_scales = schedule.step_scales
    square_roots = compute_matrix_sqrt(gram_matrices + ridges, first_root_scales)
    fourth_roots = compute_matrix_sqrt(square_roots, second_root_scales)
    divisors = compute_exact_bmm(fourth_roots + _RIDGE**0.25 * identity, square_roots + _RIDGE**0.5 * identity)
    factors = compute_exact_bmm(compute_matrix_sqrt(divisors, first_root_scales, inverse=True), deviations)
    products = compute_exact_bmm(factors.mT, factors)
    triangle_indices, ridge_roots = get_constant_tensors(_build_upper_triangle, points.shape[2], like=points)
    return torch.cat([means[:, 0], products.flatten(1).index_select(1, triangle_indices) + ridge_roots], dim=1)


def _build_upper_triangle(dimension: int) -> tuple[Array, Array]:
    """Return the flat indices of the upper triangle, and the values of the ridge's fourth root at those indices."""
    rows, columns = np.triu_indices(dimension)
    return rows * dimension + columns, (rows == columns) * _RIDGE**0.25
