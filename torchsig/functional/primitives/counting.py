"""Histograms of small non-negative integers."""

from functools import partial

import torch
from torch import Tensor

from torchsig.functional.primitives.operators import dispatch_kernel, register_operator

# On a GPU, partial histograms reduce the contention of atomic additions to a frequent bin.
_PARTIAL_COUNT = 64
# Partial histograms are used only for planes with at least this many pixels per partial bin.
_MIN_PIXELS_PER_PARTIAL_BIN = 4
# The Triton kernel keeps a histogram in the registers of each warp.
_MAX_TRITON_BIN_COUNT = 1024


def add_to_bins(values: Tensor, bin_indices: Tensor, bin_count: int) -> Tensor:
    """Sum ``values`` ``(..., N)`` into ``(..., bin_count)`` by int64 ``bin_indices`` that broadcast to ``values``."""
    return values.new_zeros(*values.shape[:-1], bin_count).scatter_add(-1, bin_indices.expand(values.shape), values)


def compute_histogram(labels: Tensor, bin_count: int, weights: Tensor | None = None) -> Tensor:
    """Count each value of ``range(bin_count)`` in each plane of ``labels`` ``(..., H, W)``, as ``(..., bin_count)``.

    ``weights`` has the shape of ``labels``. The result is int32 if ``weights`` is None or a binary ``uint8`` mask,
    and floating point for floating-point ``weights``.
    """
    run_reference = partial(_compute_reference_histogram, bin_count=bin_count, weights=weights)
    if weights is not None and weights.is_floating_point():
        return run_reference(labels)
    return dispatch_kernel(
        labels,
        run_reference,
        lambda labels: _run_histogram_kernel(labels, bin_count, weights),
        has_triton_kernel=bin_count <= _MAX_TRITON_BIN_COUNT,
    )


def _compute_reference_histogram(labels: Tensor, bin_count: int, weights: Tensor | None) -> Tensor:
    pixel_count = labels.shape[-2] * labels.shape[-1]
    bin_indices = labels.long().flatten(-2)
    increments = bin_indices.new_ones((), dtype=torch.uint8) if weights is None else weights.flatten(-2)
    if not increments.is_floating_point():
        increments = increments.int()
    increments = increments.expand(bin_indices.shape)
    if labels.is_cpu or pixel_count < _MIN_PIXELS_PER_PARTIAL_BIN * _PARTIAL_COUNT * bin_count:
        return add_to_bins(increments, bin_indices, bin_count)
    partial_offsets = torch.arange(pixel_count, device=labels.device) % _PARTIAL_COUNT * bin_count
    partial_counts = add_to_bins(increments, bin_indices + partial_offsets, _PARTIAL_COUNT * bin_count)
    return partial_counts.reshape(*bin_indices.shape[:-1], _PARTIAL_COUNT, bin_count).sum(-2, dtype=increments.dtype)


@register_operator("counting", "compute_histogram", has_triton_kernel=True)
def _run_histogram_kernel(labels: Tensor, bin_count: int, mask: Tensor | None) -> Tensor:
    return labels.new_empty(*labels.shape[:-2], bin_count, dtype=torch.int32)
