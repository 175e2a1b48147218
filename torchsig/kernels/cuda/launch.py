"""Launching a Triton kernel over the pixels of many planes."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchsig.errors import KernelError

# Four pixels for each thread of four warps.
DEFAULT_BLOCK_SIZE = 512


def launch_kernel(
    kernel: Any,
    output: Tensor,
    plane_count: int,
    pixel_count: int,
    *args: Any,
    block_size: int = DEFAULT_BLOCK_SIZE,
    **constants: Any,
) -> None:
    """Run ``kernel(output, pixel_count, *args)`` once for each block of each plane, on the device of ``output``.

    Raises:
        KernelError: If Triton cannot compile or load ``kernel``.
    """
    program_count = plane_count * triton.cdiv(pixel_count, block_size)
    if program_count == 0:
        return
    try:
        with torch.cuda.device_of(output):
            kernel[(program_count,)](
                output, pixel_count, *args, block_size=block_size, enable_fp_fusion=True, **constants
            )
    except MemoryError, torch.OutOfMemoryError:
        raise
    except Exception as error:
        # The compiler, the assembler and the C compiler that builds the launcher have no common error class.
        raise KernelError(f"Triton could not run {kernel.__name__}: {error}") from error


@triton.jit
def locate_block(pixel_count: tl.tensor, block_size: tl.constexpr) -> tl.tuple:
    """Return this program's plane index, the flat indices of its pixels, and whether each is inside the plane."""
    blocks_per_plane = (pixel_count + block_size - 1) // block_size
    program_index = tl.program_id(0)
    pixel_indices = program_index % blocks_per_plane * block_size + tl.arange(0, block_size)
    # The offset of a plane in a batch can exceed 32 bits.
    plane_index = (program_index // blocks_per_plane).to(tl.int64)
    return plane_index, pixel_indices, pixel_indices < pixel_count


@triton.jit
def create_zero_blocks(block_count: tl.constexpr, block_size: tl.constexpr) -> tl.tuple:
    """Return a tuple of ``block_count`` accumulators."""
    blocks = ()
    for _ in tl.static_range(block_count):
        blocks = blocks + (tl.zeros([block_size], tl.float32),)
    return blocks


@triton.jit
def load_planes(
    pointers: tl.tensor, is_in_plane: tl.tensor, plane_size: tl.tensor, plane_count: tl.constexpr
) -> tl.tuple:
    """Return a tuple of the values at ``pointers`` in ``plane_count`` consecutive planes."""
    values = ()
    for _ in tl.static_range(plane_count):
        values = values + (tl.load(pointers, is_in_plane, other=0.0),)
        pointers += plane_size
    return values


@triton.jit
def store_planes(pointers: tl.tensor, values: tl.tuple, is_in_plane: tl.tensor, plane_size: tl.tensor) -> None:
    """Store the tuple ``values`` at ``pointers`` in consecutive planes."""
    for index in tl.static_range(len(values)):
        tl.store(pointers, values[index], is_in_plane)
        pointers += plane_size
