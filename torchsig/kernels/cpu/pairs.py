"""Co-occurrence counts of each pixel and its neighbors at several offsets, in one pass."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchsig.kernels.cpu.arrays import Real, get_output_dtype
from torchsig.kernels.cpu.compilation import compile_helper, compile_kernel
from torchsig.kernels.cpu.threads import run_parallel_loop
from torchsig.kernels.cpu.vectors import clear_buffer
from torchsig.types import Array

# The number of histograms that one loop updates. The CPU executes their independent increments in parallel.
_HISTOGRAM_COUNT = 2
# The number of pixels whose bin indices fit in the CPU cache. A power of two would cause conflict misses.
_CHUNK_SIZE = 1056


class _PairBuffers(NamedTuple):
    # The flat plane of quantized pixels, with its margin.
    labels: Array
    # For each histogram, the flat bin index of each pixel of a chunk.
    bin_indices: Array
    histograms: Array
    flat_histograms: Array


def count_pairs(planes: Tensor, scale: float, bin_count: int, offsets: list[int], mask: Tensor | None) -> Tensor:
    """Count the pixel pairs of ``planes`` ``(N, H, W)`` by their bins, as int32 ``(N, K, bin_count, bin_count)``.

    The bin of a pixel ``x`` is ``⌊scale * x⌋``, clamped to ``range(bin_count)``. ``offsets`` contains K pairs of a
    non-negative row offset and a column offset, where K is a multiple of 4. A pair is not counted if ``mask`` is zero
    at either of its pixels.
    """
    pixels = planes.contiguous().numpy(force=True)
    mask_planes = None if mask is None else mask.contiguous().numpy()
    pixel_scale = get_output_dtype(planes)(scale)
    plane_count, height, width = pixels.shape
    row_offsets, column_offsets = np.reshape(offsets, (-1, 2)).T
    # Masked pixels, and a margin right of and below the plane, have the sentinel label `bin_count`.
    label_count = bin_count + 1
    pitch = width + int(np.abs(column_offsets).max())
    flat_offsets = (row_offsets * pitch + column_offsets).astype(np.intp)
    counts = np.empty((plane_count, len(flat_offsets), bin_count, bin_count), np.int32)

    # For a large plane, two offsets are counted in one histogram of label triples, which halves the increments.
    use_triples = height * width > 2 * label_count**3
    depth = label_count if use_triples else 1
    # With 16-bit strides and indices, the vectorized index arithmetic uses 16-bit lanes.
    index_dtype = np.uint16 if label_count**2 * depth <= np.iinfo(np.uint16).max else np.uint32
    strides = np.array([label_count * depth, depth, 1 if use_triples else 0], index_dtype)

    def process_range(start: int, stop: int) -> None:
        histograms = np.empty((_HISTOGRAM_COUNT, label_count, label_count, depth), np.int32)
        buffers = _PairBuffers(
            labels=np.full((height + row_offsets.max() + 1) * pitch, bin_count, np.uint16),
            bin_indices=np.empty((_HISTOGRAM_COUNT, _CHUNK_SIZE), index_dtype),
            histograms=histograms,
            flat_histograms=histograms.reshape(_HISTOGRAM_COUNT, -1),
        )
        _count_plane_pairs(pixels, mask_planes, pixel_scale, flat_offsets, pitch, strides, buffers, counts, start, stop)

    run_parallel_loop(process_range, plane_count, item_cost=len(flat_offsets) * (height * width + bin_count**2))
    return torch.from_numpy(counts)


@compile_kernel
def _count_plane_pairs(
    planes: Array,
    mask: Array | None,
    scale: Real,
    offsets: Array,
    pitch: int,
    strides: Array,
    buffers: _PairBuffers,
    counts: Array,
    start: int,
    stop: int,
) -> None:
    labels, bin_indices, histograms, flat_histograms = buffers
    height = planes.shape[1]
    bin_count = counts.shape[2]
    offsets_per_histogram = min(2, histograms.shape[3])
    for plane_index in range(start, stop):
        for y in range(height):
            label_row = labels[y * pitch :]
            _quantize_row(planes[plane_index, y], scale, bin_count, label_row)
            if mask is not None:
                for x in range(mask.shape[2]):
                    label_row[x] = label_row[x] if mask[plane_index, y, x] else np.uint16(bin_count)
        for group_start in range(0, len(offsets), _HISTOGRAM_COUNT * offsets_per_histogram):
            clear_buffer(histograms)
            _accumulate_histograms(labels, height * pitch, offsets[group_start:], strides, bin_indices, flat_histograms)
            for histogram_index in range(_HISTOGRAM_COUNT):
                offset_index = group_start + histogram_index * offsets_per_histogram
                _write_pair_counts(histograms[histogram_index], counts[plane_index, offset_index:])


@compile_helper
def _quantize_row(values: Array, scale: Real, bin_count: int, labels: Array) -> None:
    max_label = np.float32(bin_count - 1)
    for x in range(len(values)):
        scaled_value = values[x] * scale
        # This comparison is false for NaN, which therefore maps to the valid label 0.
        scaled_value = scaled_value if scaled_value > 0 else np.float32(0)
        labels[x] = np.int32(scaled_value if scaled_value < max_label else max_label)


@compile_helper
def _accumulate_histograms(
    labels: Array, length: int, offsets: Array, strides: Array, bin_indices: Array, histograms: Array
) -> None:
    """Count ``labels[:length]`` and their neighbors at the leading ``offsets`` in both flat ``histograms``."""
    center_stride, stride_0, stride_1 = strides[0], strides[1], strides[2]
    offsets_per_histogram = 2 if stride_1 else 1
    for start in range(0, length, _CHUNK_SIZE):
        centers = labels[start : min(start + _CHUNK_SIZE, length)]
        # The bin indices are computed in a separate loop, which vectorizes. Only the increments are scalar.
        for histogram_index in range(_HISTOGRAM_COUNT):
            neighbors_0 = labels[start + offsets[histogram_index * offsets_per_histogram] :]
            neighbors_1 = labels[start + offsets[(histogram_index + 1) * offsets_per_histogram - 1] :]
            indices = bin_indices[histogram_index]
            for x in range(len(centers)):
                indices[x] = centers[x] * center_stride + neighbors_0[x] * stride_0 + neighbors_1[x] * stride_1
        histogram_0, histogram_1 = histograms[0], histograms[1]
        indices_0, indices_1 = bin_indices[0], bin_indices[1]
        for x in range(len(centers)):
            histogram_0[indices_0[x]] += 1
            histogram_1[indices_1[x]] += 1


@compile_helper
def _write_pair_counts(histogram: Array, counts: Array) -> None:
    """Copy a pair histogram, or both marginals of a triple histogram, to ``counts`` without the sentinel label."""
    bin_count = counts.shape[1]
    depth = histogram.shape[2]
    for center_level in range(bin_count):
        if depth == 1:
            for neighbor_level in range(bin_count):
                counts[0, center_level, neighbor_level] = histogram[center_level, neighbor_level, 0]
        else:
            for neighbor_level in range(bin_count):
                marginal_0 = marginal_1 = 0
                for label in range(depth):
                    marginal_0 += histogram[center_level, neighbor_level, label]
                    marginal_1 += histogram[center_level, label, neighbor_level]
                counts[0, center_level, neighbor_level] = marginal_0
                counts[1, center_level, neighbor_level] = marginal_1
