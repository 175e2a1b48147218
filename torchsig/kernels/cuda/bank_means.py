"""A filter bank, a pointwise program and pooling onto a grid. The program's planes stay in registers."""

from itertools import batched
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from torchsig.kernels.cpu.arrays import OPCODE_NAMES
from torchsig.kernels.cuda.bank import prepare_filter_sets
from torchsig.kernels.cuda.filtering import filter_horizontally, filter_vertically, plan_bank
from torchsig.kernels.cuda.launch import create_zero_blocks, launch_kernel, locate_block, store_planes
from torchsig.kernels.cuda.products import multiply_rows

# A thread has one column, so that an accumulator for each of the program's outputs fits in its registers.
_COLUMNS_PER_BLOCK = 32
_WARP_COUNT = 1
_FIELDS_PER_INSTRUCTION = 4


class _Instruction(NamedTuple):
    """An operation on two registers, whose result is the next register."""

    operation: str
    left_register: int
    right_register: int


def compute_bank_means(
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
    """Return ``vertical @ program(maps, weights) @ horizontal.T`` for the maps of ``images`` ``(N, C, H, W)``."""
    plan = plan_bank(tuple(terms))
    batch_size, channel_count, height, width = images.shape
    ((taps, row_indices, column_indices),) = prepare_filter_sets(images, [filters], filters.shape[1] // 2, "replicate")
    planes = images.reshape(-1, height, width).contiguous()
    responses = filter_horizontally(planes, taps, plan, row_indices, column_indices, stride=1)
    grid_height = len(vertical_matrix)
    column_sums = images.new_empty(batch_size, len(output_registers), grid_height, width)
    launch_kernel(
        _sum_program_outputs,
        column_sums,
        batch_size * grid_height,
        width,
        responses,
        taps,
        None if weights is None else weights.expand(batch_size, 1, height, width).contiguous(),
        vertical_matrix.contiguous(),
        responses.stride(1),
        height,
        grid_height,
        channel_count=channel_count,
        response_count=responses.shape[1],
        kernel_size=taps.shape[1],
        term_table=plan.vertical_terms,
        map_parts=plan.map_parts,
        instructions=_decode_instructions(code),
        constants=tuple(float(constant) for constant in constants),
        output_registers=tuple(output_registers),
        block_size=_COLUMNS_PER_BLOCK,
        num_warps=_WARP_COUNT,
    )
    return multiply_rows(column_sums, horizontal_matrix)


def _decode_instructions(code: list[int]) -> tuple[_Instruction, ...]:
    return tuple(
        _Instruction(OPCODE_NAMES[opcode], left_register, right_register)
        for opcode, _, left_register, right_register in batched(code, _FIELDS_PER_INSTRUCTION, strict=True)
    )


@triton.jit
def _sum_program_outputs(
    column_sums: tl.tensor,
    width: tl.tensor,
    responses: tl.tensor,
    taps: tl.tensor,
    weights: tl.tensor,
    vertical_matrix: tl.tensor,
    response_size: tl.tensor,
    height: tl.tensor,
    grid_height: tl.tensor,
    channel_count: tl.constexpr,
    response_count: tl.constexpr,
    kernel_size: tl.constexpr,
    term_table: tl.constexpr,
    map_parts: tl.constexpr,
    instructions: tl.constexpr,
    constants: tl.constexpr,
    output_registers: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    """Sum over the band of one grid row. Bands overlap, and recomputing a pixel is cheaper than storing its outputs."""
    line_index, columns, is_in_row = locate_block(width, block_size)
    image_index = line_index // grid_height
    grid_row = line_index % grid_height
    row_weights = vertical_matrix + grid_row * height
    band_start, band_stop = _find_band(row_weights, height, block_size)
    sums = create_zero_blocks(len(output_registers), block_size)
    for row in range(band_start, band_stop):
        registers = ()
        for channel_index in tl.static_range(channel_count):
            channel_start = (image_index * channel_count + channel_index) * response_count * response_size
            window_starts = responses + channel_start + row * width + columns
            registers = registers + filter_vertically(
                window_starts,
                is_in_row,
                taps,
                response_size,
                width,
                response_count,
                kernel_size,
                term_table,
                map_parts,
                block_size,
            )
        if weights is None:
            pixel_weights = tl.full([block_size], 1.0, tl.float32)
        else:
            pixel_weights = tl.load(weights + (image_index * height + row) * width + columns, is_in_row, other=0.0)
        registers = registers + (pixel_weights,)
        for instruction_index in tl.static_range(len(instructions)):
            registers = registers + (_run_instruction(registers, constants, instructions[instruction_index]),)
        row_weight = tl.load(row_weights + row)
        updated_sums = ()
        for output_index in tl.static_range(len(output_registers)):
            updated_sums = updated_sums + (sums[output_index] + row_weight * registers[output_registers[output_index]],)
        sums = updated_sums
    output_start = (image_index * len(sums) * grid_height + grid_row) * width
    store_planes(column_sums + output_start + columns, sums, is_in_row, grid_height * width)


@triton.jit
def _find_band(values: tl.tensor, length: tl.tensor, block_size: tl.constexpr) -> tl.tuple:
    """Return the start and the stop of the nonzero ``values``."""
    starts = tl.zeros([block_size], tl.int32) + length
    stops = tl.zeros([block_size], tl.int32)
    for block_start in range(0, length, block_size):
        indices = block_start + tl.arange(0, block_size)
        is_nonzero = tl.load(values + indices, indices < length, other=0.0) != 0
        starts = tl.where(is_nonzero, tl.minimum(starts, indices), starts)
        stops = tl.where(is_nonzero, indices + 1, stops)
    return tl.min(starts), tl.max(stops)


@triton.jit
def _run_instruction(registers: tl.tuple, constants: tl.constexpr, instruction: tl.constexpr) -> tl.tensor:
    left = _read_register(registers, constants, instruction.left_register)
    right = _read_register(registers, constants, instruction.right_register)
    if instruction.operation == "add":
        result = left + right
    elif instruction.operation == "sub":
        result = left - right
    elif instruction.operation == "mul":
        result = left * right
    elif instruction.operation == "div":
        result = left / right
    elif instruction.operation == "relu":
        result = tl.where(left < 0, 0.0, left)
    else:
        tl.static_assert(instruction.operation == "sqrt")
        result = tl.sqrt(left)
    return result


@triton.jit
def _read_register(registers: tl.tuple, constants: tl.constexpr, register: tl.constexpr) -> tl.tensor:
    return tl.full(registers[0].shape, constants[-1 - register], tl.float32) if register < 0 else registers[register]
