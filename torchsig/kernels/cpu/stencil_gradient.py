"""The surrogate gradient of a histogram of stencil sign patterns, which relaxes one sign at a time to a sigmoid."""

from typing import NamedTuple

import numpy as np
import torch
from numba import uintp
from torch import Tensor

from torchsig.kernels.cpu.arrays import Real, StridedArray, allocate_aligned_zeros
from torchsig.kernels.cpu.compilation import compile_helper, compile_kernel
from torchsig.kernels.cpu.threads import run_parallel_loop
from torchsig.kernels.cpu.vectors import clear_buffer, copy_row
from torchsig.types import Array

_TAPS_PER_STENCIL = 4
# The number of scratch rows that `_backpropagate_flips` uses.
_LINE_COUNT = 4


class _StencilTable(NamedTuple):
    # The flat offsets of the taps and of the center, relative to the same origin.
    tap_offsets: Array
    center_offset: int
    tap_weights: Array
    scales: Array
    plane_width: int


def compute_flip_gradient(
    grad_bins: Tensor,
    planes: Tensor,
    stencils: Tensor,
    scales: Tensor,
    labels: Tensor,
    weights: Tensor | None,
    margin: int,
) -> Tensor:
    """Return the gradient of ``planes`` if each stencil's sign flips with probability ``sigmoid(-scale * |sum|)``.

    Args:
        grad_bins: The gradient of the histograms, ``(N, rows, columns, bins)``. Their cells tile the interior pixels,
            starting at the top left.
        planes: The pixels, ``(N, H, W)``.
        stencils: Offsets and weights ``(P, 4, 2)``, as for ``compute_stencil_signs``.
        scales: The slope of each stencil's sigmoid, ``(P,)``.
        labels: ``(1 + P, N, rows, columns, h, w)``. Index 0 is the bin of each pixel, and index ``1 + p`` is the bin
            with the sign of stencil ``p`` flipped.
        weights: The weight of each pixel, ``(N, rows, columns, h, w)``, or None for ones.
        margin: The flat index of the first interior pixel in a plane.
    """
    plane_count, height, width = planes.shape
    flat_planes = planes.contiguous().numpy(force=True).reshape(plane_count, height * width)
    grad_histograms = grad_bins.contiguous().numpy(force=True)
    cell_labels = labels.numpy()
    cell_weights = None if weights is None else weights.numpy(force=True)
    taps = stencils.numpy()
    tap_offsets, tap_weights = taps[..., 0], taps[..., 1]
    table = _StencilTable(
        tap_offsets=tap_offsets + margin,
        center_offset=margin,
        tap_weights=tap_weights.astype(flat_planes.dtype),
        scales=scales.numpy(),
        plane_width=width,
    )
    grad_planes = np.zeros_like(flat_planes)
    cell_column_count, cell_width = labels.shape[3], labels.shape[5]
    interior_width = cell_column_count * cell_width

    def process_range(start: int, stop: int) -> None:
        lines = allocate_aligned_zeros((_LINE_COUNT, interior_width), flat_planes.dtype)
        _backpropagate_flips(
            flat_planes, grad_histograms, cell_labels, cell_weights, table, lines, grad_planes, start, stop
        )

    run_parallel_loop(process_range, plane_count, item_cost=_TAPS_PER_STENCIL * len(taps) * height * width)
    return torch.from_numpy(grad_planes.reshape(plane_count, height, width))


@compile_kernel
def _backpropagate_flips(
    planes: Array,
    grad_bins: Array,
    labels: StridedArray,
    weights: StridedArray,
    table: _StencilTable,
    lines: Array,
    grad_planes: Array,
    start: int,
    stop: int,
) -> None:
    cell_row_count, cell_column_count, cell_height, cell_width = labels.shape[2:]
    grad_labels, grad_stencil, pixel_weights, grad_centers = lines[0], lines[1], lines[2], lines[3]
    pixel_weights[:] = 1
    for plane_index in range(start, stop):
        for y in range(cell_row_count * cell_height):
            cell_row, cell_y = divmod(y, cell_height)
            pixels = planes[plane_index, y * table.plane_width :]
            grad_pixels = grad_planes[plane_index, y * table.plane_width :]
            grad_cells = grad_bins[plane_index, cell_row]
            _gather_bin_gradients(grad_cells, labels[0, plane_index, cell_row, :, cell_y], grad_labels)
            if weights is not None:
                for column in range(cell_column_count):
                    copy_row(weights[plane_index, cell_row, column, cell_y], pixel_weights[column * cell_width :])
            clear_buffer(grad_centers)
            for stencil_index in range(len(table.tap_offsets)):
                _gather_bin_gradients(
                    grad_cells, labels[1 + stencil_index, plane_index, cell_row, :, cell_y], grad_stencil
                )
                _backpropagate_sigmoid(pixels, table, stencil_index, grad_labels, pixel_weights, grad_stencil)
                for tap_index in range(_TAPS_PER_STENCIL):
                    tap_weight = table.tap_weights[stencil_index, tap_index]
                    if tap_weight != 0:
                        _add_scaled_row(
                            grad_pixels[table.tap_offsets[stencil_index, tap_index] :], grad_stencil, tap_weight
                        )
                _add_scaled_row(grad_centers, grad_stencil, table.tap_weights[stencil_index].sum())
            _add_scaled_row(grad_pixels[table.center_offset :], grad_centers, np.float32(-1))


@compile_helper
def _gather_bin_gradients(grad_cells: Array, labels: Array, output: Array) -> None:
    """Write ``grad_cells[cell, labels[cell, x]]`` to ``output`` for one pixel row of a row of cells."""
    for cell_index in range(len(labels)):
        grad_histogram = grad_cells[cell_index]
        cell_labels = labels[cell_index]
        cell_output = output[cell_index * labels.shape[1] :]
        for x in range(len(cell_labels)):
            cell_output[x] = grad_histogram[uintp(cell_labels[x])]


@compile_helper
def _backpropagate_sigmoid(
    pixels: Array, table: _StencilTable, stencil: int, grad_labels: Array, pixel_weights: Array, grad_stencil: Array
) -> None:
    """Convert ``grad_stencil`` in place from the gradient of each flipped label to that of the stencil's sum."""
    scale = table.scales[stencil]
    offsets = table.tap_offsets[stencil]
    weights = table.tap_weights[stencil]
    centers = pixels[table.center_offset :]
    weight_0, weight_1, weight_2, weight_3 = weights[0], weights[1], weights[2], weights[3]
    neighbors_0, neighbors_1 = pixels[offsets[0] :], pixels[offsets[1] :]
    neighbors_2, neighbors_3 = pixels[offsets[2] :], pixels[offsets[3] :]
    for x in range(len(grad_stencil)):
        total = (
            weight_0 * (neighbors_0[x] - centers[x])
            + weight_1 * (neighbors_1[x] - centers[x])
            + weight_2 * (neighbors_2[x] - centers[x])
            + weight_3 * (neighbors_3[x] - centers[x])
        )
        grad_difference = (grad_labels[x] - grad_stencil[x]) * pixel_weights[x]
        gradient = grad_difference * scale * _compute_sigmoid_derivative(scale * total)
        grad_stencil[x] = gradient if total >= 0 else -gradient


@compile_helper
def _compute_sigmoid_derivative(z: Real) -> Real:
    """Return ``1 / (2 + 2 cosh z)`` without ``exp``, which Numba does not vectorize."""
    one, two = np.float32(1), np.float32(2)
    # A Taylor series in u = (z / 8)² / 2 gives cosh(z / 8) - 1, which is precise near zero. |z| is clamped to 40.
    u = min(z * z, np.float32(1600)) * np.float32(1 / 128)
    cosh_minus_one = u * (one + u * (np.float32(1 / 6) + u * (np.float32(1 / 90) + u * np.float32(1 / 2520))))
    # Apply the double-angle formula three times.
    for _ in range(3):
        cosh_minus_one = two * cosh_minus_one * (cosh_minus_one + two)
    return one / (two * (cosh_minus_one + two))


@compile_helper
def _add_scaled_row(target: Array, source: Array, factor: Real) -> None:
    for x in range(len(source)):
        target[x] += factor * source[x]
