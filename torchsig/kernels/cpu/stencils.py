"""The signs of small weighted sums of pixel differences, along a flat array of pixels."""

import numpy as np
import torch
from torch import Tensor

from torchsig.kernels.cpu.arrays import allocate_aligned_zeros, get_output_dtype
from torchsig.kernels.cpu.compilation import compile_kernel
from torchsig.kernels.cpu.threads import run_parallel_loop
from torchsig.kernels.cpu.vectors import (
    add_scaled_vector,
    copy_row,
    increment_nonnegative_lanes,
    load_vector,
    make_zero_vector,
    store_vector,
    subtract_vectors,
)
from torchsig.types import Array

_LANE_COUNT = 64
# The number of pixels that are converted to floating point at a time, so that a chunk fits in the CPU cache.
_MIN_CHUNK_SIZE = 1 << 12


def compute_stencil_signs(pixels: Tensor, stencils: Tensor, margin: int, bits_per_code: int) -> Tensor:
    """Evaluate ``Σ weight * (pixels[i + offset] - pixels[i]) >= 0`` for each ``i`` at least ``margin`` from both ends.

    ``stencils`` has the shape ``(P, taps, 2)`` and contains offsets and weights, with zero weights last. Each row of
    the ``uint8`` output packs the signs of ``bits_per_code`` stencils, starting at the least significant bit.
    """
    flat_pixels = pixels.contiguous().numpy(force=True)
    dtype = get_output_dtype(pixels)
    taps = stencils.numpy()
    offsets = taps[..., 0] + margin
    weights = taps[..., 1].astype(dtype)
    output_length = max(0, len(flat_pixels) - 2 * margin)
    output = np.empty((len(taps) // bits_per_code, output_length), np.uint8)
    chunk_size = max(_MIN_CHUNK_SIZE, 2 * margin)

    def process_range(start: int, stop: int) -> None:
        chunk = allocate_aligned_zeros((chunk_size + 2 * margin + _LANE_COUNT,), dtype)
        chunk_codes = allocate_aligned_zeros((chunk_size + _LANE_COUNT,), dtype)
        _pack_signs(flat_pixels, margin, offsets, weights, chunk, chunk_codes, output, start, stop)

    run_parallel_loop(process_range, output_length, item_cost=len(taps) // 4)
    return torch.from_numpy(output)


@compile_kernel
def _pack_signs(
    pixels: Array,
    margin: int,
    offsets: Array,
    weights: Array,
    chunk: Array,
    chunk_codes: Array,
    output: Array,
    start: int,
    stop: int,
) -> None:
    bits_per_code = len(offsets) // len(output)
    chunk_size = len(chunk_codes) - _LANE_COUNT
    for chunk_start in range(start, stop, chunk_size):
        length = min(chunk_size, stop - chunk_start)
        copy_row(pixels[chunk_start : chunk_start + length + 2 * margin], chunk)
        for row in range(len(output)):
            for x in range(0, length, _LANE_COUNT):
                centers = load_vector(chunk, margin + x, _LANE_COUNT)
                codes = make_zero_vector(chunk, _LANE_COUNT)
                for bit_index in range(bits_per_code):
                    stencil = row * bits_per_code + bit_index
                    total = make_zero_vector(chunk, _LANE_COUNT)
                    for tap_index in range(offsets.shape[1]):
                        if weights[stencil, tap_index] == 0:
                            break
                        neighbors = load_vector(chunk, offsets[stencil, tap_index] + x, _LANE_COUNT)
                        total = add_scaled_vector(
                            total, subtract_vectors(neighbors, centers), weights[stencil, tap_index]
                        )
                    codes = increment_nonnegative_lanes(codes, total, 1 << bit_index)
                store_vector(chunk_codes, x, codes)
            copy_row(chunk_codes[:length], output[row, chunk_start:])
