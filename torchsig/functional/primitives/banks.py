"""Banks of separable filters whose responses are combined into sums, differences and moduli."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchsig.functional.primitives.dynamic_sizes import run_size_specific
from torchsig.functional.primitives.operators import dispatch_kernel, register_operator
from torchsig.functional.primitives.pointwise import Program
from torchsig.functional.primitives.separable import PaddingMode, filter_columns, filter_rows, pad_planes
from torchsig.functional.tensors import (
    as_float,
    get_float_dtype,
    get_sqrt_threshold,
    in_blocks,
    modulus,
    promote_float_dtype,
)

# A bank computes many maps for each plane, so its blocks must be smaller than the default to fit in the CPU cache.
_BLOCK_ELEMENT_COUNT = 3 << 16
_FIELDS_PER_TERM = 5


class FilterTerm(NamedTuple):
    """The response to a separable filter, specified by the indices of its two factors in a filter set.

    ``sign`` applies only to the second term of a ``TermSum``.
    """

    horizontal: int
    vertical: int
    sign: int = 1


# The sum of one or two terms.
TermSum = tuple[FilterTerm, ...]
# An output map: a single sum, or the modulus of two sums, its real and imaginary parts.
MapDefinition = tuple[TermSum, ...]


def apply_filter_bank(
    images: Tensor,
    filters: Sequence[Tensor],
    maps: Sequence[MapDefinition],
    stride: int,
    padding: int,
    padding_mode: PaddingMode,
) -> Tensor:
    """Compute M ``maps`` of each plane of ``images`` ``(..., H, W)`` for each of S sets of ``filters``.

    A filter set has the shape ``(F, K)``, with K odd, and the windows of all sets have the same centers. ``padding``
    pixels are added at each edge. The result has the shape ``(..., S, M, H', W')``.
    """
    output_shape = _compute_output_shape(images, filters, len(maps), stride, padding)
    options: dict[str, Any] = {"maps": list(maps), "stride": stride, "padding": padding, "padding_mode": padding_mode}
    return run_size_specific(_dispatch_filter_bank, output_shape, images, *filters, **options)


def _compute_output_shape(
    planes: Tensor, filters: Sequence[Tensor], map_count: int, stride: int, padding: int
) -> tuple[int, ...]:
    kernel_size = max([taps.shape[1] for taps in filters])
    output_size = [(size + 2 * padding - kernel_size) // stride + 1 for size in planes.shape[-2:]]
    return (*planes.shape[:-2], len(filters), map_count, *output_size)


def _dispatch_filter_bank(
    images: Tensor,
    *filters: Tensor,
    maps: Sequence[MapDefinition],
    stride: int,
    padding: int,
    padding_mode: PaddingMode,
) -> Tensor:
    filter_sets = list(filters)
    terms = _flatten_terms(maps)

    def filter_block(block: Tensor) -> Tensor:
        return _compute_reference_maps(pad_planes(as_float(block), padding, padding_mode), filters, maps, stride)

    def run_reference(planes: Tensor) -> Tensor:
        return in_blocks(filter_block, planes, item_dims=2, block_element_count=_BLOCK_ELEMENT_COUNT)

    def run_kernel(planes: Tensor) -> Tensor:
        return _run_bank_kernel(planes, filter_sets, terms, stride, padding, padding_mode)

    def compute_gradient(grad_output: Tensor, planes: Tensor) -> Tensor:
        threshold = get_sqrt_threshold(planes)
        return _run_bank_gradient_kernel(
            grad_output, threshold, planes, filter_sets, terms, stride, padding, padding_mode
        )

    return dispatch_kernel(
        promote_float_dtype(images),
        run_reference,
        run_kernel,
        compute_gradient,
        constants=filters,
        has_triton_kernel=True,
    )


def compute_bank_means(
    images: Tensor,
    filters: Tensor,
    maps: Sequence[MapDefinition],
    program: Program,
    weights: Tensor | None,
    matrices: Sequence[Tensor],
) -> Tensor:
    """Run the fused kernel for ``resample_planes(program(apply_filter_bank(images), weights), *matrices)``.

    The bank has one set of ``filters``, a stride of 1 and replicate padding. Call this through ``dispatch_kernel``.
    """
    vertical_matrix, horizontal_matrix = matrices
    return _run_bank_means_kernel(
        images,
        weights,
        vertical_matrix,
        horizontal_matrix,
        list(program.code),
        list(program.constants),
        list(program.output_registers),
        filters,
        _flatten_terms(maps),
    )


def _flatten_terms(maps: Sequence[MapDefinition]) -> list[int]:
    """Encode ``maps`` as a list of integers, since an operator's schema cannot express nested tuples."""
    fields = []
    for map_index, parts in enumerate(maps):
        for part_index, terms in enumerate(parts):
            for term in terms:
                fields.extend([map_index, part_index, term.horizontal, term.vertical, term.sign])
    return fields


def _compute_reference_maps(
    padded_planes: Tensor, filters: Sequence[Tensor], maps: Sequence[MapDefinition], stride: int
) -> Tensor:
    all_terms = [term for parts in maps for terms in parts for term in terms]
    filter_pairs = sorted({(term.horizontal, term.vertical) for term in all_terms})
    max_kernel_size = max([taps.shape[1] for taps in filters])
    _, height, width = padded_planes.shape
    outputs = []
    for taps in filters:
        margin = (max_kernel_size - taps.shape[1]) // 2
        cropped_planes = padded_planes[:, margin : height - margin, margin : width - margin].contiguous()
        responses = _compute_responses(cropped_planes, taps, filter_pairs, stride)
        for parts in maps:
            sums = [_sum_terms(terms, responses) for terms in parts]
            outputs.append(sums[0] if len(sums) == 1 else modulus(*sums))
    stacked_maps = torch.stack(outputs, dim=1) if len(outputs) > 1 else outputs[0].unsqueeze(1)
    return torch.unflatten(stacked_maps, 1, (len(filters), len(maps)))


def _compute_responses(
    planes: Tensor, taps: Tensor, filter_pairs: list[tuple[int, int]], stride: int
) -> dict[tuple[int, int], Tensor]:
    """Filter ``planes`` by each ``(horizontal, vertical)`` pair, applying each vertical filter only once."""
    vertical_indices = sorted({vertical_matrix for _, vertical_matrix in filter_pairs})
    vertical_responses = {
        vertical_matrix: filter_columns(planes, taps[vertical_matrix], stride) for vertical_matrix in vertical_indices
    }
    return {
        (horizontal_matrix, vertical_matrix): filter_rows(
            vertical_responses[vertical_matrix], taps[horizontal_matrix], stride
        )
        for horizontal_matrix, vertical_matrix in filter_pairs
    }


def _sum_terms(terms: TermSum, responses_by_term: dict[tuple[int, int], Tensor]) -> Tensor:
    operands = [responses_by_term[term.horizontal, term.vertical] for term in terms]
    if len(operands) == 1:
        return operands[0]
    left, right = operands
    return left.add(right, alpha=terms[1].sign)


@register_operator("bank", "apply_filter_bank", has_triton_kernel=True)
def _run_bank_kernel(
    planes: Tensor, filters: list[Tensor], terms: list[int], stride: int, padding: int, padding_mode: str
) -> Tensor:
    map_count = terms[-_FIELDS_PER_TERM] + 1
    output_shape = _compute_output_shape(planes, filters, map_count, stride, padding)
    return planes.new_empty(output_shape, dtype=get_float_dtype(planes))


@register_operator("bank_gradient", "compute_bank_gradient", has_triton_kernel=True)
def _run_bank_gradient_kernel(
    grad_output: Tensor,
    threshold: float,
    planes: Tensor,
    filters: list[Tensor],
    terms: list[int],
    stride: int,
    padding: int,
    padding_mode: str,
) -> Tensor:
    return planes.new_empty(planes.shape)


@register_operator("bank_means", "compute_bank_means", has_triton_kernel=True)
def _run_bank_means_kernel(
    images: Tensor,
    weights: Tensor | None,
    vertical_matrix: Tensor,
    horizontal_matrix: Tensor,
    code: list[int],
    constants: list[float],
    output_registers: list[int],
    filters: Tensor,
    terms: list[int],
) -> Tensor:
    return images.new_empty(
        images.shape[0], len(output_registers), vertical_matrix.shape[0], horizontal_matrix.shape[0]
    )
