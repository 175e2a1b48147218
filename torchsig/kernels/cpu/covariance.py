"""Weighted covariance matrices and their matrix roots, computed in buffers that fit in the CPU cache."""

from typing import NamedTuple

import numpy as np
import torch
from numba import uintp
from torch import Tensor

from torchsig.kernels.cpu.arrays import (
    Real,
    StridedArray,
    allocate_aligned_zeros,
    count_blocks,
    make_items_contiguous,
    round_up_to_multiple,
)
from torchsig.kernels.cpu.compilation import compile_helper, compile_kernel
from torchsig.kernels.cpu.products import LANE_COUNT, TILE_HEIGHT, multiply_matrices, multiply_row_block
from torchsig.kernels.cpu.threads import run_parallel_loop
from torchsig.kernels.cpu.vectors import (
    add_scaled_vector,
    add_vectors,
    clear_buffer,
    load_vector,
    make_zero_vector,
    store_vector,
    subtract_vectors,
)
from torchsig.types import Array

# Points are summed in chunks, which also limits the rounding error. One row per chunk is reserved for the merge term.
_CHUNK_ROW_COUNT = 128
_POINTS_PER_CHUNK = _CHUNK_ROW_COUNT - 1
# The number of matrices in the workspace of the Newton-Schulz iteration.
_MATRIX_COUNT = 4


class _CovarianceBuffers(NamedTuple):
    """Scratch arrays whose rows are padded to a multiple of ``LANE_COUNT``."""

    chunk: Array
    mean: Array
    matrices: Array


class _RootSchedule(NamedTuple):
    """The arguments of ``compute_covariance_roots`` with the same names."""

    ridge: float
    relative_ridge: float
    step_scales: Array
    iteration_counts: Array


def compute_covariance_roots(
    point_sets: list[Tensor],
    weight_sets: list[Tensor],
    ridge: float,
    relative_ridge: float,
    step_scales: list[float],
    iteration_counts: list[int],
) -> list[Tensor]:
    """Return the weighted mean and the upper triangle of a root of ``covariance + ridge * I`` for each point set.

    A point set has the shape ``(N, D, P)``, its weights ``(N or 1, P)`` and its result ``(N, D + D (D + 1) / 2)``. Each
    element of ``iteration_counts`` applies one matrix square root, with that number of Newton-Schulz iterations.
    ``step_scales`` has the scale of every iteration. The ridge is at least ``relative_ridge`` times the geometric mean
    of the maximum variance and the total variance.
    """
    points = [make_items_contiguous(point_set) for point_set in point_sets]
    weights = [weight_set.numpy(force=True) for weight_set in weight_sets]
    schedule = _RootSchedule(ridge, relative_ridge, np.array(step_scales), np.array(iteration_counts))
    batch_size, _, point_count = points[0].shape
    dtype = points[0].dtype
    dimensions = [point_set.shape[1] for point_set in points]
    outputs = [np.empty((batch_size, dimension * (dimension + 3) // 2), dtype) for dimension in dimensions]

    def process_range(start: int, stop: int) -> None:
        if batch_size == 0:
            return
        memory = allocate_aligned_zeros((_get_buffer_size(max(dimensions)),), dtype)
        # Item `set_index * batch_size + image_index` is one point set of one image.
        for set_index in range(start // batch_size, count_blocks(stop, batch_size)):
            image_start = max(0, start - set_index * batch_size)
            image_stop = min(batch_size, stop - set_index * batch_size)
            buffers = _partition_memory(memory, dimensions[set_index])
            output = outputs[set_index]
            _pool_points(points[set_index], weights[set_index], schedule, buffers, output, image_start, image_stop)

    matrix_size = dimensions[0] * round_up_to_multiple(dimensions[0], LANE_COUNT)
    item_cost = matrix_size * (point_count + 3 * dimensions[0] * sum(iteration_counts)) // LANE_COUNT
    run_parallel_loop(process_range, len(points) * batch_size, item_cost)
    return [torch.from_numpy(output) for output in outputs]


def _get_buffer_size(dimension: int) -> int:
    row_count = _CHUNK_ROW_COUNT + 1 + _MATRIX_COUNT * dimension
    return row_count * round_up_to_multiple(dimension, LANE_COUNT)


def _partition_memory(memory: Array, dimension: int) -> _CovarianceBuffers:
    pitch = round_up_to_multiple(dimension, LANE_COUNT)
    rows = memory[: _get_buffer_size(dimension)].reshape(-1, pitch)
    matrices = rows[_CHUNK_ROW_COUNT + 1 :].reshape(_MATRIX_COUNT, dimension, pitch)
    return _CovarianceBuffers(rows[:_CHUNK_ROW_COUNT], rows[_CHUNK_ROW_COUNT], matrices)


@compile_kernel
def _pool_points(
    points: StridedArray,
    weights: StridedArray,
    schedule: _RootSchedule,
    buffers: _CovarianceBuffers,
    output: Array,
    start: int,
    stop: int,
) -> None:
    chunk, mean, matrices = buffers
    dimension = points.shape[1]
    # The padding columns are operands of vector operations, and must be finite.
    clear_buffer(chunk)
    clear_buffer(matrices)
    for image_index in range(start, stop):
        image_weights = weights[image_index % len(weights)]
        _compute_covariance(points[image_index], image_weights, chunk, mean, matrices[0], matrices[1])
        _add_ridge(matrices[0], schedule.ridge, schedule.relative_ridge)
        first_step = 0
        for iteration_count in schedule.iteration_counts:
            _compute_matrix_sqrt(matrices, schedule.step_scales[first_step : first_step + iteration_count])
            first_step += iteration_count
        triangle_index = dimension
        for row in range(dimension):
            output[image_index, row] = mean[row]
            for column in range(row, dimension):
                output[image_index, triangle_index] = matrices[0, row, column]
                triangle_index += 1


@compile_helper
def _compute_covariance(
    points: Array, weights: Array, chunk: Array, mean: Array, covariance: Array, chunk_scatter: Array
) -> None:
    """Fill ``mean`` and ``covariance`` by merging separately centered chunks, as in the algorithm of Chan et al."""
    dimension, point_count = points.shape
    merged_weight = 0.0
    clear_buffer(mean)
    clear_buffer(covariance)
    for chunk_start in range(0, point_count, _POINTS_PER_CHUNK):
        chunk_size = min(_POINTS_PER_CHUNK, point_count - chunk_start)
        for row in range(dimension):
            for point_index in range(chunk_size):
                chunk[uintp(point_index), uintp(row)] = points[uintp(row), uintp(chunk_start + point_index)]
        point_weights = weights[chunk_start : chunk_start + chunk_size]
        chunk_weight = 0.0
        for point_index in range(chunk_size):
            chunk_weight += point_weights[point_index]
        if chunk_weight == 0:
            continue
        _center_chunk(chunk, point_weights, chunk_weight, merged_weight, mean)
        merged_weight += chunk_weight
        # Compute only the tiles that intersect the upper triangle.
        for row in range(0, dimension, TILE_HEIGHT):
            start_column = row // LANE_COUNT * LANE_COUNT
            multiply_row_block(chunk.T[:dimension], chunk, chunk_scatter, row, start_column, 0, chunk_size + 1)
        for x in range(0, covariance.size, LANE_COUNT):
            total = add_vectors(load_vector(covariance, x, LANE_COUNT), load_vector(chunk_scatter, x, LANE_COUNT))
            store_vector(covariance, x, total)
    for row in range(dimension):
        for column in range(row):
            covariance[row, column] = covariance[column, row]


@compile_helper
def _center_chunk(chunk: Array, weights: Array, chunk_weight: float, merged_weight: float, mean: Array) -> None:
    """Replace each point of ``chunk`` by ``√weight * (point - chunk mean)``, and merge that mean into ``mean``."""
    chunk_size = len(weights)
    pitch = chunk.shape[1]
    dtype = chunk.dtype.type
    total_weight = merged_weight + chunk_weight
    for x in range(0, pitch, LANE_COUNT):
        chunk_mean = make_zero_vector(chunk, LANE_COUNT)
        for point_index in range(chunk_size):
            values = load_vector(chunk, point_index * pitch + x, LANE_COUNT)
            chunk_mean = add_scaled_vector(chunk_mean, values, dtype(weights[point_index] / chunk_weight))
        for point_index in range(chunk_size):
            deviation = subtract_vectors(load_vector(chunk, point_index * pitch + x, LANE_COUNT), chunk_mean)
            _store_scaled_vector(chunk, point_index * pitch + x, deviation, np.sqrt(weights[point_index]))
        # An additional point contributes the variance between the chunk's mean and the running mean.
        running_mean = load_vector(mean, x, LANE_COUNT)
        mean_shift = subtract_vectors(chunk_mean, running_mean)
        shift_scale = dtype(np.sqrt(merged_weight * chunk_weight / total_weight))
        _store_scaled_vector(chunk, chunk_size * pitch + x, mean_shift, shift_scale)
        store_vector(mean, x, add_scaled_vector(running_mean, mean_shift, dtype(chunk_weight / total_weight)))


@compile_helper
def _add_ridge(covariance: Array, min_ridge: float, relative_ridge: float) -> None:
    max_variance = 0.0
    total_variance = 0.0
    for row in range(len(covariance)):
        max_variance = max(max_variance, covariance[row, row])
        total_variance += covariance[row, row]
    ridge = max(min_ridge, relative_ridge * np.sqrt(max_variance * total_variance))
    for row in range(len(covariance)):
        covariance[row, row] += ridge


@compile_helper
def _compute_matrix_sqrt(matrices: Array, step_scales: Array) -> None:
    """Replace ``matrices[0]`` by its Newton-Schulz square root, using the other three matrices as scratch memory."""
    dimension = matrices.shape[1]
    dtype = matrices.dtype.type
    squared_norm = 0.0
    for row in range(dimension):
        for column in range(dimension):
            squared_norm += matrices[0, row, column] ** 2
    # These are indices into `matrices`. A product is written to `scratch`, which is then swapped with its operand.
    root, inverse_root, update, scratch = 0, 1, 2, 3
    _scale_and_shift_matrix(matrices[root], dtype(squared_norm**-0.5), 0, matrices[root])
    scale = step_scales[0]
    _scale_and_shift_matrix(matrices[root], dtype(-0.5 * scale**3), 1.5 * scale, matrices[update])
    _scale_and_shift_matrix(matrices[root], dtype(-0.5 * scale**3), 1.5 * scale, matrices[inverse_root])
    for remaining_count in range(len(step_scales) - 1, -1, -1):
        multiply_matrices(matrices[root, :, :dimension], matrices[update], matrices[scratch])
        root, scratch = scratch, root
        if remaining_count > 0:
            multiply_matrices(matrices[inverse_root, :, :dimension], matrices[root], matrices[update])
            scale = step_scales[len(step_scales) - remaining_count]
            _scale_and_shift_matrix(matrices[update], dtype(-0.5 * scale**3), 1.5 * scale, matrices[update])
        if remaining_count > 1:
            multiply_matrices(matrices[update, :, :dimension], matrices[inverse_root], matrices[scratch])
            inverse_root, scratch = scratch, inverse_root
    _scale_and_shift_matrix(matrices[root], dtype(squared_norm**0.25), 0, matrices[0])


@compile_helper
def _scale_and_shift_matrix(matrix: Array, scale: Real, shift: float, output: Array) -> None:
    """Write ``scale * matrix + shift * I`` to ``output``."""
    for x in range(0, matrix.size, LANE_COUNT):
        _store_scaled_vector(output, x, load_vector(matrix, x, LANE_COUNT), scale)
    for row in range(len(output)):
        output[uintp(row), uintp(row)] += shift


@compile_helper
def _store_scaled_vector(array: Array, index: int, vector: Array, scale: Real) -> None:
    store_vector(array, index, add_scaled_vector(make_zero_vector(array, LANE_COUNT), vector, scale))
