"""The signs of small weighted sums of pixel differences, along a flat array of pixels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchsig.kernels.cuda.launch import launch_kernel, locate_block


def compute_stencil_signs(pixels: Tensor, stencils: Tensor, margin: int, bits_per_code: int) -> Tensor:
    """Evaluate ``Σ weight * (pixels[i + offset] - pixels[i]) >= 0`` for each ``i`` outside both margins."""
    code_count = len(stencils) // bits_per_code
    interior_length = max(0, len(pixels) - 2 * margin)
    codes = pixels.new_empty(code_count, interior_length, dtype=torch.uint8)
    launch_kernel(
        _pack_signs,
        codes,
        code_count,
        interior_length,
        pixels.contiguous(),
        stencils,
        margin,
        bits_per_code=bits_per_code,
        tap_count=stencils.shape[1],
    )
    return codes


@triton.jit
def _pack_signs(
    codes: tl.tensor,
    pixel_count: tl.tensor,
    pixels: tl.tensor,
    stencils: tl.tensor,
    margin: tl.tensor,
    bits_per_code: tl.constexpr,
    tap_count: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    code_index, pixel_indices, is_in_range = locate_block(pixel_count, block_size)
    centers = pixels + margin + pixel_indices
    code = tl.zeros([block_size], tl.int32)
    for bit_index in tl.static_range(bits_per_code):
        total = sum_stencil(centers, is_in_range, stencils, code_index * bits_per_code + bit_index, tap_count)
        code += tl.where(total >= 0, 1 << bit_index, 0)
    tl.store(codes + code_index * pixel_count + pixel_indices, code.to(tl.uint8), is_in_range)


@triton.jit
def sum_stencil(
    centers: tl.tensor, is_valid: tl.tensor, stencils: tl.tensor, stencil_index: tl.tensor, tap_count: tl.constexpr
) -> tl.tensor:
    """Return one stencil's weighted sum of the differences from the pixels that ``centers`` point to."""
    center_values = tl.load(centers, is_valid, other=0).to(tl.float32)
    total = tl.zeros_like(center_values)
    for tap_index in tl.static_range(tap_count):
        offset, weight = load_tap(stencils, stencil_index * tap_count + tap_index)
        neighbors = tl.load(centers + offset, is_valid, other=0).to(tl.float32)
        total += (neighbors - center_values) * weight
    return total


@triton.jit
def load_tap(stencils: tl.tensor, flat_tap_index: tl.tensor) -> tl.tuple:
    """Return the offset and the weight of a tap of ``stencils`` ``(P, taps, 2)``."""
    fields = stencils + 2 * flat_tap_index
    return tl.load(fields), tl.load(fields + 1).to(tl.float32)
