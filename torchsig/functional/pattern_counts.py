"""Exact and soft counts of local binary patterns in the cells of a plane, and the gradient of the exact counts."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from torchsig.functional.neighborhood import BITS_PER_BYTE, CircularNeighborhood
from torchsig.functional.patterns import (
    UNIFORM_MAPPINGS,
    LBPMapping,
    build_code_bin_table,
    build_key_label_table,
    build_uniform_bin_table,
    compute_flip_keys,
    compute_run_statistics,
    compute_uniform_label,
    count_lbp_bins,
    factorize_patterns,
)
from torchsig.functional.primitives.bases import get_constant_tensor, get_constant_tensors
from torchsig.functional.primitives.counting import add_to_bins, compute_histogram
from torchsig.functional.primitives.operators import dispatch_kernel, register_operator
from torchsig.functional.tensors import get_float_dtype, in_blocks, is_eager, requires_gradient
from torchsig.types import Array

# Blocks are small, because a soft histogram has about 100 intermediate values per pixel.
_SOFT_BLOCK_ELEMENT_COUNT = 1 << 15
# The minimum height of a strip, as a multiple of the number of rows that adjacent strips both read.
_MIN_STRIP_TO_OVERLAP_RATIO = 4
# Clamping the logits to this magnitude changes a probability by at most 2e-9.
_MAX_LOGIT = 20


@dataclass
class PatternCounter:
    """A counter of the patterns of planes ``(N, H, W)`` in square cells. Counts are ``(N, rows, columns, bins)``.

    If ``cell_size`` is None, each plane is one cell. A mask has the shape of the planes and is ``uint8`` or floating
    point. The weight of a pattern is the minimum mask value of the pixels that it reads.
    """

    points: int
    radius: float
    mapping: LBPMapping
    temperature: float | Tensor = 1.0
    cell_size: int | None = None

    @property
    def uses_codes(self) -> bool:
        """Whether patterns are labeled by their P-bit code. Uniform mappings with P > 8 use ``u2`` labels instead."""
        return self.points <= BITS_PER_BYTE or self.mapping not in UNIFORM_MAPPINGS

    @property
    def bin_count(self) -> int:
        """The number of bins of the counts. The mapping ``fourier`` counts the bins of ``u2``."""
        return count_lbp_bins(self.points, "u2" if self.mapping == "fourier" else self.mapping)

    def get_bin_table(self, like: Tensor) -> Tensor:
        """Return the lookup table from the results of ``compute_labels`` to bins, on the device of ``like``."""
        build_table = build_code_bin_table if self.uses_codes else build_uniform_bin_table
        return get_constant_tensor(build_table, self.points, self.mapping, like=like)

    def compute_labels(self, planes: Tensor) -> Tensor:
        """Return the code of each interior pixel if ``uses_codes``, otherwise its ``u2`` label, as ``(N, H', W')``."""
        neighborhood = self._create_neighborhood(planes)
        if self.uses_codes:
            return neighborhood.unflatten_pixels(neighborhood.compute_codes())
        set_bit_count, run_count, rotation = compute_run_statistics(neighborhood.compute_bits().unbind())
        labels = compute_uniform_label(set_bit_count.int(), run_count.int(), rotation.int(), self.points)
        return neighborhood.unflatten_pixels(labels)

    def compute_exact_counts(self, planes: Tensor, mask: Tensor | None) -> Tensor:
        """Count the patterns. The gradient is the sum over the bits of the gradient with only that bit soft."""
        labels = self._split_into_cells(self.compute_labels(planes.detach()))
        weights = self._compute_pattern_weights(mask)
        counts = self._count_keys(labels, self.get_bin_table(planes), weights).to(get_float_dtype(planes))
        if not requires_gradient(planes, self.temperature):
            return counts
        detached_weights = None if weights is None else weights.detach()
        # The autograd graph retains the callbacks, so the callbacks must not reference `counts`.
        counts_shape = counts.shape
        surrogate = dispatch_kernel(
            planes,
            partial(self._compute_gradient_surrogate, weights=detached_weights),
            lambda values: values.new_zeros(counts_shape),
            partial(self._compute_gradient_with_kernel, weights=detached_weights),
            [self.temperature],
            has_triton_kernel=True,
        )
        return counts + surrogate

    def compute_soft_counts(self, planes: Tensor, mask: Tensor | None) -> Tensor:
        """Sum the probability of each pattern over the pixels, where a bit is set with the probability of a sigmoid."""
        overlap = 2 * math.ceil(self.radius)

        def count_block(block: Tensor, block_mask: Tensor | None = None) -> Tensor:
            if self.cell_size is not None or not (block.is_cpu and is_eager(block)):
                return self._sum_bin_probabilities(block, block_mask)
            # Split a large plane into overlapping horizontal strips that fit in the CPU cache.
            height, width = block.shape[1:]
            max_strip_pixels = 2 * _SOFT_BLOCK_ELEMENT_COUNT * torch.get_num_threads()
            strip_height = max(_MIN_STRIP_TO_OVERLAP_RATIO * overlap, max_strip_pixels // width)
            strip_counts = []
            for top_row in range(0, height - overlap, strip_height):
                rows = slice(top_row, top_row + strip_height + overlap)
                strip = block[:, rows]
                strip_mask = None if block_mask is None else block_mask[:, rows]
                strip_counts.append(self._sum_bin_probabilities(strip, strip_mask))
            return torch.stack(strip_counts).sum(0)

        return in_blocks(count_block, planes, item_dims=2, block_element_count=_SOFT_BLOCK_ELEMENT_COUNT, mask=mask)

    def _create_neighborhood(self, planes: Tensor) -> CircularNeighborhood:
        return CircularNeighborhood(planes, self.points, self.radius)

    def _compute_pattern_weights(self, mask: Tensor | None) -> Tensor | None:
        if mask is None:
            return None
        return self._split_into_cells(self._create_neighborhood(mask).compute_minimum())

    def _count_keys(self, keys: Tensor, bin_table: Tensor, weights: Tensor | None) -> Tensor:
        """Return the histogram of ``bin_table[keys]`` in each cell."""
        if _is_table_smaller_than_cell(bin_table, keys):
            return add_to_bins(compute_histogram(keys, bin_table.shape[0], weights), bin_table, self.bin_count)
        return compute_histogram(bin_table[keys.long()], self.bin_count, weights)

    def _split_into_cells(self, values: Tensor) -> Tensor:
        """Reshape ``values`` from ``(..., H, W)`` to ``(..., rows, columns, cell_size, cell_size)``."""
        cell_size = self.cell_size
        if cell_size is None:
            return values[..., None, None, :, :]
        row_count = values.shape[-2] // cell_size
        column_count = values.shape[-1] // cell_size
        cropped_values = values[..., : row_count * cell_size, : column_count * cell_size]
        cells = cropped_values.unflatten(-1, (column_count, cell_size)).unflatten(-3, (row_count, cell_size))
        return torch.transpose(cells, -3, -2)

    def _compute_flip_keys_and_table(self, planes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the keys ``(1 + P, ...)`` of each pattern and its one-bit flips in cells, and the keys' bin table."""
        neighborhood = self._create_neighborhood(planes.detach())
        bin_table = self.get_bin_table(planes)
        if self.uses_codes:
            codes = neighborhood.compute_codes()
            flip_masks = get_constant_tensor(_build_flip_masks, self.points, like=codes).to(codes.dtype)
            singleton_dims = [1] * codes.ndim
            keys = codes ^ flip_masks.view(-1, *singleton_dims)
        else:
            keys = compute_flip_keys(neighborhood.compute_bits())
            bin_table = bin_table[get_constant_tensor(build_key_label_table, self.points, like=planes)]
        return self._split_into_cells(neighborhood.unflatten_pixels(keys)), bin_table

    def _compute_gradient_surrogate(self, planes: Tensor, weights: Tensor | None) -> Tensor:
        """Return zeros with the gradient of moving each bit's flip probability to the bin of the flipped pattern."""
        logits = self._split_into_cells(self._create_neighborhood(planes).compute_logits(self.temperature))
        flip_probabilities = torch.where(logits >= 0, -logits, logits).sigmoid()
        deltas = flip_probabilities - flip_probabilities.detach()
        if weights is not None:
            deltas = deltas * weights
        keys, bin_table = self._compute_flip_keys_and_table(planes)
        # The weight of the unflipped pattern is the negated sum of the weights of the flipped patterns.
        key_weights = torch.cat([-deltas.sum(0, keepdim=True), deltas])
        return self._count_keys(keys, bin_table, key_weights).sum(0)

    def _compute_gradient_with_kernel(self, grad_output: Tensor, planes: Tensor, weights: Tensor | None) -> Tensor:
        """Compute the gradient of ``_compute_gradient_surrogate`` with respect to ``planes``."""
        neighborhood = self._create_neighborhood(planes)
        keys, bin_table = self._compute_flip_keys_and_table(planes)
        if _is_table_smaller_than_cell(bin_table, keys):
            grad_output = grad_output[..., bin_table]
        else:
            keys = bin_table[keys.long()]
        logit_scales = neighborhood.compute_logit_scales(self.temperature).detach()
        stencils = neighborhood.get_stencil_table()
        return _run_flip_gradient_kernel(
            grad_output, planes, stencils, logit_scales, keys, weights, neighborhood.interior_start
        )

    def _sum_bin_probabilities(self, planes: Tensor, mask: Tensor | None) -> Tensor:
        if is_eager(planes) and requires_gradient(planes, self.temperature, mask):
            # Recomputing in the backward pass avoids storing about 100 values per pixel of the batch.
            label_sums = checkpoint(
                self._sum_label_probabilities, planes, mask, use_reentrant=False, preserve_rng_state=False
            )
        else:
            label_sums = self._sum_label_probabilities(planes, mask)
        return add_to_bins(label_sums, self.get_bin_table(planes), self.bin_count)

    def _sum_label_probabilities(self, planes: Tensor, mask: Tensor | None) -> Tensor:
        """Sum the probability of each label over each cell, with one matrix product of ``factorize_patterns``."""
        logits = self._split_into_cells(self._create_neighborhood(planes).compute_logits(self.temperature))
        logits = F.hardtanh(logits.flatten(-2).movedim(0, -2), -_MAX_LOGIT, _MAX_LOGIT)
        # The explicit formula is much faster than `logsigmoid`, and onnxruntime's sigmoid underflows to zero.
        set_log_probabilities = -(1 + (-logits).exp()).log()
        log_probabilities = torch.cat([set_log_probabilities - logits, set_log_probabilities], dim=-2)
        left_selectors, right_selectors, product_indices = get_constant_tensors(
            factorize_patterns, self.points, not self.uses_codes, like=logits
        )
        left_factors = (left_selectors @ log_probabilities).exp()
        right_factors = (right_selectors @ log_probabilities).exp()

        total_weight: Tensor | int = logits.shape[-1]
        weights = self._compute_pattern_weights(mask)
        if weights is not None:
            weights = weights.flatten(-2).to(logits.dtype)
            left_factors = left_factors * weights[..., None, :]
            total_weight = weights.sum(-1, keepdim=True)
        label_sums = (left_factors @ right_factors.mT).flatten(-2).index_select(-1, product_indices)
        if self.uses_codes:
            return label_sums
        nonuniform_sum = total_weight - label_sums.sum(-1, keepdim=True)
        return torch.cat([label_sums, nonuniform_sum], dim=-1)


def _is_table_smaller_than_cell(bin_table: Tensor, keys: Tensor) -> bool:
    """Return whether applying ``bin_table`` to a cell's counts is cheaper than applying it to the cell's pixels."""
    return bin_table.shape[0] < keys.shape[-2] * keys.shape[-1]


def _build_flip_masks(point_count: int) -> Array:
    """Return the XOR masks ``(1 + P,)``: zero, then each single bit."""
    return np.append(0, 1 << np.arange(point_count))


@register_operator("stencil_gradient", "compute_flip_gradient", has_triton_kernel=True)
def _run_flip_gradient_kernel(
    grad_bins: Tensor,
    planes: Tensor,
    stencils: Tensor,
    logit_scales: Tensor,
    keys: Tensor,
    weights: Tensor | None,
    margin: int,
) -> Tensor:
    return planes.new_empty(planes.shape)
