"""Histograms of many label planes in one call."""

import numpy as np
from numba import uintp
from torch import Tensor

from torchsig.kernels.cpu.arrays import StridedArray, flatten_to_array, unflatten_to_tensor
from torchsig.kernels.cpu.compilation import compile_kernel
from torchsig.kernels.cpu.threads import run_parallel_loop
from torchsig.kernels.cpu.vectors import clear_buffer
from torchsig.types import Array

# Adjacent pixels often have equal labels. Partial histograms break the dependency chain through one counter.
_PARTIAL_COUNT = 4


def compute_histogram(labels: Tensor, bin_count: int, mask: Tensor | None) -> Tensor:
    """Count each value of ``range(bin_count)`` in each plane of ``labels`` ``(..., H, W)``.

    ``mask`` has the shape of ``labels``, and is 1 for the pixels to count and 0 elsewhere. The result is int32, of
    shape ``(..., bin_count)``.
    """
    label_planes = flatten_to_array(labels)
    mask_planes = None if mask is None else flatten_to_array(mask)
    plane_count, height, width = label_planes.shape
    counts = np.empty((plane_count, bin_count), np.int32)

    def process_range(start: int, stop: int) -> None:
        partial_counts = np.empty((bin_count, _PARTIAL_COUNT), np.int32)
        _count_labels(label_planes, mask_planes, partial_counts, counts, start, stop)

    run_parallel_loop(process_range, plane_count, item_cost=height * width + bin_count)
    return unflatten_to_tensor(counts, labels.shape[:-2])


@compile_kernel
def _count_labels(
    labels: StridedArray, mask: StridedArray, partial_counts: Array, counts: Array, start: int, stop: int
) -> None:
    width = labels.shape[2]
    for plane_index in range(start, stop):
        clear_buffer(partial_counts)
        for y in range(labels.shape[1]):
            row = labels[plane_index, y]
            for group_index in range(width // _PARTIAL_COUNT):
                for lane_index in range(_PARTIAL_COUNT):
                    x = uintp(group_index * _PARTIAL_COUNT + lane_index)
                    partial_counts[uintp(row[x]), lane_index] += 1 if mask is None else mask[plane_index, y, x]
            for tail_x in range(width - width % _PARTIAL_COUNT, width):
                partial_counts[uintp(row[tail_x]), 0] += 1 if mask is None else mask[plane_index, y, tail_x]
        for label in range(len(partial_counts)):
            total = 0
            for lane_index in range(_PARTIAL_COUNT):
                total += partial_counts[label, lane_index]
            counts[plane_index, label] = total
