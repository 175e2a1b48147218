"""A product of many rows with a small matrix."""

import triton
import triton.language as tl
from torch import Tensor

from torchsig.kernels.cuda.launch import launch_kernel, locate_block

# The size of a tile along each of the product's three axes.
_TILE_SIZE = 32


def multiply_rows(rows: Tensor, matrix: Tensor) -> Tensor:
    """Return ``rows @ matrix.T`` for contiguous ``rows``, in full precision even if torch may round to TF32."""
    output_length, row_length = matrix.shape
    products = rows.new_empty(*rows.shape[:-1], output_length)
    row_count = rows.numel() // row_length
    launch_kernel(
        _multiply_tiles,
        products,
        triton.cdiv(row_count, _TILE_SIZE),
        output_length,
        rows,
        matrix.contiguous(),
        row_count,
        row_length,
        block_size=_TILE_SIZE,
    )
    return products


@triton.jit
def _multiply_tiles(
    products: tl.tensor,
    output_length: tl.tensor,
    rows: tl.tensor,
    matrix: tl.tensor,
    row_count: tl.tensor,
    row_length: tl.tensor,
    block_size: tl.constexpr,
) -> None:
    tile_index, columns, is_valid_column = locate_block(output_length, block_size)
    row_indices = (tile_index * block_size + tl.arange(0, block_size))[:, None]
    is_valid_row = row_indices < row_count
    total = tl.zeros([block_size, block_size], tl.float32)
    for start in range(0, row_length, block_size):
        inner_indices = start + tl.arange(0, block_size)
        is_in_row = inner_indices < row_length
        left = tl.load(
            rows + row_indices * row_length + inner_indices[None, :], is_valid_row & is_in_row[None, :], other=0.0
        )
        right_pointers = matrix + columns[None, :] * row_length + inner_indices[:, None]
        right = tl.load(right_pointers, is_valid_column[None, :] & is_in_row[:, None], other=0.0)
        total = tl.dot(left, right, total, input_precision="ieee")
    tl.store(products + row_indices * output_length + columns[None, :], total, is_valid_row & is_valid_column[None, :])
