"""Tracing of a pointwise torch formula into a program for the kernels, so that the formula is defined only once."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchsig.kernels.cpu.arrays import OPCODE_NAMES

# These operations only rearrange or inspect elements and run directly on a tensor of register indices.
_PASSTHROUGH_OPERATIONS = (
    "get",
    "getitem",
    "cat",
    "flatten",
    "unflatten",
    "unbind",
    "tolist",
    "is_floating_point",
    "unpack_dual",
)

_Operand = Tensor | float


class Program(NamedTuple):
    """A sequence of pointwise instructions on registers. The inputs are in the first registers.

    Attributes:
        code: Four integers for each instruction: its opcode, its target register and its two operand registers.
        constants: The values of the negative registers. Register ``-1 - i`` stores ``constants[i]``.
        output_registers: The register of each output plane.
    """

    code: tuple[int, ...]
    constants: tuple[float, ...]
    output_registers: tuple[int, ...]


class _Instruction(NamedTuple):
    opcode: int
    left_register: int
    right_register: int


def record_program(formula: Callable[[Tensor], Tensor], input_count: int) -> Program:
    """Trace ``formula`` on an input of shape ``(1, input_count, 1, 1)``.

    ``formula`` may rearrange its planes, and may call the operations in ``OPCODE_NAMES``, ``square``, ``addcmul`` and
    ``addcdiv``. Any other operation raises ``ValueError``. Identical instructions are recorded once.
    """
    recorder = _ProgramRecorder(input_count)
    with torch.device("cpu"):
        input_registers = torch.arange(input_count, dtype=torch.float32).view(1, -1, 1, 1)
        outputs = formula(input_registers.as_subclass(recorder.tensor_type))
        output_registers = tuple(int(register) for register in outputs.flatten().tolist())
    code: list[int] = []
    for instruction, target_register in recorder.target_registers.items():
        code += [instruction.opcode, target_register, instruction.left_register, instruction.right_register]
    return Program(tuple(code), tuple(recorder.constant_registers), output_registers)


class _ProgramRecorder:
    """The state of one trace. Each element of a ``tensor_type`` instance is the index of a register."""

    def __init__(self, input_count: int) -> None:
        self.input_count = input_count
        self.target_registers: dict[_Instruction, int] = {}
        self.constant_registers: dict[float, int] = {}
        record_operation = self._record_operation

        class RegisterTensor(Tensor):
            @classmethod
            def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                operation_name = function.__name__.strip("_")
                if operation_name in _PASSTHROUGH_OPERATIONS:
                    return super().__torch_function__(function, types, args, kwargs)  # type: ignore[no-untyped-call]
                return record_operation(operation_name, *args, **(kwargs or {}))

        self.tensor_type = RegisterTensor

    def _record_operation(self, operation_name: str, *operands: _Operand, value: float = 1) -> Tensor:
        """Decompose ``operation_name`` into instructions. ``value`` scales ``addcmul`` and ``addcdiv``."""
        if operation_name == "square":
            return self._record_instructions("mul", operands[0], operands[0])
        if operation_name in ("addcmul", "addcdiv"):
            total, left, right = operands
            term = self._record_instructions("mul" if operation_name == "addcmul" else "div", left, right)
            if abs(value) != 1:
                term = self._record_instructions("mul", term, abs(value))
            return self._record_instructions("sub" if value < 0 else "add", total, term)
        # A unary instruction has the same register for both operands.
        return self._record_instructions(operation_name, operands[0], operands[-1])

    def _record_instructions(self, operation_name: str, left: _Operand, right: _Operand) -> Tensor:
        """Record an instruction for each element of the broadcast operands, and return the target registers."""
        if operation_name not in OPCODE_NAMES:
            raise ValueError(f"formula calls {operation_name!r}, but a pointwise program supports only {OPCODE_NAMES}.")
        left_registers, right_registers = torch.broadcast_tensors(self._get_registers(left), self._get_registers(right))
        targets = []
        for left_register, right_register in zip(left_registers.flatten(), right_registers.flatten(), strict=True):
            instruction = _Instruction(OPCODE_NAMES.index(operation_name), int(left_register), int(right_register))
            next_register = self.input_count + len(self.target_registers)
            targets.append(self.target_registers.setdefault(instruction, next_register))
        return torch.tensor(targets, dtype=torch.float32).view(left_registers.shape).as_subclass(self.tensor_type)

    def _get_registers(self, operand: _Operand) -> Tensor:
        """Return the register of each element of ``operand``, and assign registers to new constants."""
        if isinstance(operand, self.tensor_type):
            return operand.as_subclass(Tensor)
        constants = operand if isinstance(operand, Tensor) else torch.tensor(operand, dtype=torch.float64)
        registers = []
        for constant in constants.flatten().tolist():
            next_register = -1 - len(self.constant_registers)
            registers.append(self.constant_registers.setdefault(constant, next_register))
        return torch.tensor(registers).view(constants.shape)
