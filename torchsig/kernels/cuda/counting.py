"""Histograms of many label planes in one call."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchsig.kernels.cuda.launch import launch_kernel, locate_block

# A block makes one atomic addition for each bin, so it is much larger than a histogram.
_BLOCK_SIZE = 2048
# Each thread of a warp counts at least one bin.
_MIN_PADDED_BIN_COUNT = 32


def compute_histogram(labels: Tensor, bin_count: int, mask: Tensor | None) -> Tensor:
    """Count each value of ``range(bin_count)`` in each plane of ``labels`` ``(..., H, W)`` where ``mask`` is not 0."""
    counts = labels.new_zeros(*labels.shape[:-2], bin_count, dtype=torch.int32)
    launch_kernel(
        _count_labels,
        counts,
        labels.shape[:-2].numel(),
        labels.shape[-2:].numel(),
        labels.contiguous(),
        None if mask is None else mask.contiguous(),
        bin_count,
        padded_bin_count=max(_MIN_PADDED_BIN_COUNT, triton.next_power_of_2(bin_count)),
        block_size=_BLOCK_SIZE,
    )
    return counts


@triton.jit
def _count_labels(
    counts: tl.tensor,
    pixel_count: tl.tensor,
    labels: tl.tensor,
    mask: tl.tensor,
    bin_count: tl.tensor,
    padded_bin_count: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    plane_index, pixel_indices, is_counted = locate_block(pixel_count, block_size)
    offsets = plane_index * pixel_count + pixel_indices
    if mask is not None:
        is_counted &= tl.load(mask + offsets, is_counted, other=0) != 0
    block_labels = tl.load(labels + offsets, is_counted, other=0).to(tl.int32)
    block_counts = tl.histogram(block_labels, padded_bin_count, is_counted)
    bin_indices = tl.arange(0, padded_bin_count)
    # Integer additions commute, so the result is deterministic.
    tl.atomic_add(counts + plane_index * bin_count + bin_indices, block_counts, bin_indices < bin_count, sem="relaxed")
