"""An interpreter for pointwise programs. Each register is a row of pixels, which fits in the CPU cache."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from torchsig.kernels.cpu.arrays import OPCODE_NAMES, allocate_aligned_zeros, round_up_to_multiple
from torchsig.kernels.cpu.bank_layout import LANE_COUNT
from torchsig.kernels.cpu.compilation import compile_helper
from torchsig.kernels.cpu.vectors import (
    add_vectors,
    compute_vector_relu,
    compute_vector_sqrt,
    divide_vectors,
    load_vector,
    multiply_vectors,
    store_vector,
    subtract_vectors,
)
from torchsig.types import Array

FIELDS_PER_INSTRUCTION = 4
# The columns of an instruction: its opcode, the register that it writes, and the two registers that it reads.
_OPCODE, _TARGET, _LEFT_OPERAND, _RIGHT_OPERAND = range(FIELDS_PER_INSTRUCTION)

_ADD = OPCODE_NAMES.index("add")
_SUBTRACT = OPCODE_NAMES.index("sub")
_MULTIPLY = OPCODE_NAMES.index("mul")
_DIVIDE = OPCODE_NAMES.index("div")
_RELU = OPCODE_NAMES.index("relu")


def allocate_registers(instructions: Array, constants: Sequence[float], width: int, dtype: DTypeLike) -> Array:
    """Allocate a row of at least ``width`` pixels for each register. Register ``-1 - i`` stores ``constants[i]``."""
    variable_count = int(instructions[:, _TARGET].max()) + 1
    shape = (variable_count + len(constants), round_up_to_multiple(width, LANE_COUNT))
    registers = allocate_aligned_zeros(shape, dtype)
    registers[variable_count:] = np.array(constants)[::-1, None]
    return registers


@compile_helper
def run_program(instructions: Array, registers: Array) -> None:
    """Execute each row of ``instructions`` on ``registers``, whose first rows store the program's inputs."""
    pitch = registers.shape[1]
    for index in range(len(instructions)):
        opcode = instructions[index, _OPCODE]
        target_offset = instructions[index, _TARGET] * pitch
        left_offset = _get_register_offset(registers, instructions[index, _LEFT_OPERAND])
        right_offset = _get_register_offset(registers, instructions[index, _RIGHT_OPERAND])
        for x in range(0, pitch, LANE_COUNT):
            left = load_vector(registers, left_offset + x, LANE_COUNT)
            right = load_vector(registers, right_offset + x, LANE_COUNT)
            if opcode == _MULTIPLY:
                target_vector = multiply_vectors(left, right)
            elif opcode == _ADD:
                target_vector = add_vectors(left, right)
            elif opcode == _SUBTRACT:
                target_vector = subtract_vectors(left, right)
            elif opcode == _RELU:
                target_vector = compute_vector_relu(left)
            elif opcode == _DIVIDE:
                target_vector = divide_vectors(left, right)
            else:
                target_vector = compute_vector_sqrt(left)
            store_vector(registers, target_offset + x, target_vector)


@compile_helper
def _get_register_offset(registers: Array, register: int) -> int:
    row = register + len(registers) if register < 0 else register
    return int(row * registers.shape[1])
