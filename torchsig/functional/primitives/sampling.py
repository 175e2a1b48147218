"""Constant sparse linear maps of a plane, such as resampling on a grid or pooling over rings."""

import math
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.nn import functional as F

from torchsig.functional.primitives.bases import get_constant_tensors, specialize_value
from torchsig.functional.primitives.operators import dispatch_linear_kernel, import_kernel_module, register_operator
from torchsig.functional.tensors import as_float, promote_float_dtype
from torchsig.internals import assume_constant_result
from torchsig.types import Array


class Taps(NamedTuple):
    """A sparse linear map whose output ``o`` is ``Σ_k weight[o, k] * plane.flatten()[index[o, k]]``.

    Both arrays have the shape ``(*output_shape, K)``.
    """

    index: Array  # type: ignore[assignment]
    weight: Array


TapsBuilder = Callable[..., Taps]
_BuilderArgs = tuple[Hashable, ...]


class _SparseMatrix(NamedTuple):
    """A lazy description of the ``(output_count, pixel_count)`` matrix of ``builder(*args)``."""

    builder: TapsBuilder
    args: _BuilderArgs
    output_count: int
    pixel_count: int


class _CoordinateEntries(NamedTuple):
    output_indices: Array
    pixel_indices: Array
    weights: Array


class _CompressedRows(NamedTuple):
    column_indices: Array
    row_starts: Array
    weights: Array


def build_bilinear_taps(rows: Array, columns: Array, height: int, width: int, is_periodic: bool = False) -> Taps:
    """Build the taps that interpolate a plane of ``height`` by ``width`` bilinearly at ``rows`` and ``columns``.

    The plane is zero outside its bounds, or periodic if ``is_periodic`` is true.
    """
    rows, columns = np.broadcast_arrays(np.expand_dims(rows, -1), np.expand_dims(columns, -1))
    corner_row_offsets = np.array([0, 0, 1, 1])
    corner_column_offsets = np.array([0, 1, 0, 1])
    tap_rows = np.floor(rows) + corner_row_offsets
    tap_columns = np.floor(columns) + corner_column_offsets
    weights = (1 - np.abs(rows - tap_rows)) * (1 - np.abs(columns - tap_columns))
    if not is_periodic:
        is_in_bounds = (tap_rows >= 0) & (tap_rows < height) & (tap_columns >= 0) & (tap_columns < width)
        weights *= is_in_bounds
    pixel_indices = tap_rows % height * width + tap_columns % width
    return Taps(pixel_indices.astype(np.int64), weights)


def build_pooling_taps(output_indices: Array, pixel_indices: Array, weights: Array, output_count: int) -> Taps:
    """Build the taps that add ``weights[i]`` times pixel ``pixel_indices[i]`` to output ``output_indices[i]``.

    The weights of duplicate index pairs are summed.
    """
    pixel_count = pixel_indices.max(initial=0) + 1
    unique_keys, key_indices = np.unique(output_indices * pixel_count + pixel_indices, return_inverse=True)
    unique_outputs, unique_pixels = np.divmod(unique_keys, pixel_count)
    tap_indices = np.arange(len(unique_keys)) - np.searchsorted(unique_outputs, unique_outputs)
    shape = (output_count, tap_indices.max(initial=0) + 1)
    taps = Taps(np.zeros(shape, np.int64), np.zeros(shape))
    taps.index[unique_outputs, tap_indices] = unique_pixels
    taps.weight[unique_outputs, tap_indices] = np.bincount(key_indices, weights)
    return taps


def apply_taps(planes: Tensor, builder: TapsBuilder, *args: Hashable) -> Tensor:
    """Apply the taps ``builder(*args)`` to each of ``planes`` ``(..., H, W)``, and return ``(..., *output_shape)``.

    Unlike ``grid_sample``, the product is deterministic and twice differentiable. ``in_blocks`` is not required.
    """
    flat_planes = promote_float_dtype(planes).flatten(-2)
    args = specialize_value(args)
    output_shape = _get_output_shape(builder, args)
    matrix = _SparseMatrix(builder, args, math.prod(output_shape), flat_planes.shape[-1])
    output = dispatch_linear_kernel(
        flat_planes,
        lambda vectors: _compute_reference_product(vectors, matrix),
        lambda vectors: _compute_sparse_product(vectors, matrix, is_transposed=False),
        lambda grad_output: _compute_sparse_product(grad_output, matrix, is_transposed=True),
        supports_gpu=True,
    )
    return output.reshape(*planes.shape[:-2], *output_shape)


@lru_cache(maxsize=4)
def _get_cached_taps(builder: TapsBuilder, args: _BuilderArgs) -> Taps:
    return builder(*args)


@lru_cache(maxsize=1024)
def _get_cached_output_shape(builder: TapsBuilder, args: _BuilderArgs) -> tuple[int, ...]:
    return _get_cached_taps(builder, args).index.shape[:-1]


@assume_constant_result
def _get_output_shape(builder: TapsBuilder, args: _BuilderArgs) -> tuple[int, ...]:
    return _get_cached_output_shape(builder, args)


def _build_flat_taps(builder: TapsBuilder, args: _BuilderArgs) -> Taps:
    taps = _get_cached_taps(builder, args)
    tap_count = taps.index.shape[-1]
    return Taps(taps.index.reshape(-1, tap_count), taps.weight.reshape(-1, tap_count))


def _build_coordinate_entries(builder: TapsBuilder, args: _BuilderArgs) -> _CoordinateEntries:
    """List the taps with a nonzero weight, sorted by output."""
    taps = _build_flat_taps(builder, args)
    output_indices, tap_indices = np.nonzero(taps.weight)
    return _CoordinateEntries(
        output_indices, taps.index[output_indices, tap_indices], taps.weight[output_indices, tap_indices]
    )


def _build_blocked_matrix(builder: TapsBuilder, args: _BuilderArgs) -> tuple[Array, ...]:
    entries = _build_coordinate_entries(builder, args)
    return tuple(import_kernel_module("sparse").build_blocked_matrix(*entries))


def _build_compressed_rows(
    builder: TapsBuilder, args: _BuilderArgs, row_count: int, is_transposed: bool
) -> _CompressedRows:
    """Convert the matrix, or its transpose, to the compressed sparse row format."""
    rows, columns, weights = _build_coordinate_entries(builder, args)
    if is_transposed:
        order = np.argsort(columns, kind="stable")
        rows, columns = columns[order], rows[order]
        weights = weights[order]
    row_starts = np.searchsorted(rows, np.arange(row_count + 1))
    return _CompressedRows(columns.astype(np.int32), row_starts.astype(np.int32), weights)


def _compute_reference_product(vectors: Tensor, matrix: _SparseMatrix) -> Tensor:
    pixel_indices, weights = get_constant_tensors(_build_flat_taps, matrix.builder, matrix.args, like=vectors)
    samples = as_float(vectors).index_select(-1, pixel_indices.flatten())
    return (samples.reshape(*vectors.shape[:-1], *pixel_indices.shape) * weights).sum(-1)


def _compute_sparse_product(vectors: Tensor, matrix: _SparseMatrix, is_transposed: bool) -> Tensor:
    if not vectors.is_cpu:
        return _compute_gpu_product(vectors, matrix, is_transposed)
    matrix_fields = get_constant_tensors(_build_blocked_matrix, matrix.builder, matrix.args, like=vectors)
    output_length = matrix.pixel_count if is_transposed else matrix.output_count
    return _run_sparse_kernel(vectors, output_length, list(matrix_fields), is_transposed)


def _compute_gpu_product(vectors: Tensor, matrix: _SparseMatrix, is_transposed: bool) -> Tensor:
    """Compute the product by ``embedding_bag``. The batch dimension of the result is innermost in memory."""
    row_count = matrix.pixel_count if is_transposed else matrix.output_count
    column_indices, row_starts, weights = get_constant_tensors(
        _build_compressed_rows, matrix.builder, matrix.args, row_count, is_transposed, like=vectors
    )
    embeddings = as_float(vectors).reshape(-1, vectors.shape[-1]).T.contiguous()
    sums = F.embedding_bag(
        column_indices, embeddings, row_starts, mode="sum", per_sample_weights=weights, include_last_offset=True
    )
    return sums.T.reshape(*vectors.shape[:-1], -1).detach()


@register_operator("sparse", "compute_sparse_product")
def _run_sparse_kernel(vectors: Tensor, output_length: int, matrix_fields: list[Tensor], is_transposed: bool) -> Tensor:
    weights = matrix_fields[-1]
    return weights.new_empty(*vectors.shape[:-1], output_length)
