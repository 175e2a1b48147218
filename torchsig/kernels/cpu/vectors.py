"""SIMD intrinsics that store accumulators in registers across a loop, an optimization that Numba omits.

LLVM maps the vectors onto the registers of the target CPU. An ``index`` is a flat index into a contiguous array.

Numba calls each intrinsic with a typing context and the types of its arguments. The intrinsic returns its signature
and a function that emits its LLVM IR. The docstrings describe the call that a kernel makes.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic, models, register_model

from torchsig.internals import emit_bounds_check
from torchsig.kernels.cpu.compilation import compile_helper

_INT32 = ir.IntType(32)


class _VectorType(types.Type):
    def __init__(self, dtype: Any, lane_count: int) -> None:
        self.dtype = dtype
        self.lane_count = lane_count
        super().__init__(f"Vector({dtype}, {lane_count})")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        element_type = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element_type, vector_type.lane_count))


@intrinsic(prefer_literal=True)
def make_zero_vector(typing_context: Any, array: Any, lane_count: Any) -> Any:
    """Return a vector of ``lane_count`` zeros with the dtype of ``array``."""
    vector_type = _VectorType(array.dtype, lane_count.literal_value)

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return ir.Constant(context.get_value_type(vector_type), None)

    return vector_type(array, lane_count), emit_ir


@intrinsic(prefer_literal=True)
def load_vector(typing_context: Any, array: Any, index: Any, lane_count: Any) -> Any:
    """Return ``array.flat[index : index + lane_count]``."""
    vector_type = _VectorType(array.dtype, lane_count.literal_value)

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array_value, index_value, _ = args
        pointer = _emit_vector_pointer(context, builder, array, array_value, index_value, vector_type)
        return builder.load(pointer, align=1)

    return vector_type(array, types.intp, lane_count), emit_ir


@intrinsic
def store_vector(typing_context: Any, array: Any, index: Any, vector: Any) -> Any:
    """Write ``vector`` to ``array.flat``, starting at ``index``."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        array_value, index_value, vector_value = args
        pointer = _emit_vector_pointer(context, builder, array, array_value, index_value, vector)
        builder.store(vector_value, pointer, align=1)

    return types.void(array, types.intp, vector), emit_ir


@intrinsic
def add_scaled_vector(typing_context: Any, total: Any, vector: Any, factor: Any) -> Any:
    """Return ``total + vector * factor`` for a scalar ``factor``, as a fused multiply-add if the CPU supports FMA."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total_value, vector_value, factor_value = args
        llvm_type = total_value.type
        intrinsic_name = f"llvm.fmuladd.v{llvm_type.count}f{total.dtype.bitwidth}"
        multiply_add = builder.module.declare_intrinsic(
            intrinsic_name, fnty=ir.FunctionType(llvm_type, [llvm_type] * 3)
        )
        factors = _emit_broadcast(builder, llvm_type, factor_value)
        return builder.call(multiply_add, [vector_value, factors, total_value])

    return total(total, total, total.dtype), emit_ir


def _define_binary_intrinsic(emit_instruction: Callable[..., Any]) -> Any:
    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit_instruction(builder, *args)

    def apply_instruction(typing_context: Any, left: Any, right: Any) -> Any:
        return left(left, right), emit_ir

    return intrinsic(apply_instruction)


add_vectors = _define_binary_intrinsic(ir.IRBuilder.fadd)
subtract_vectors = _define_binary_intrinsic(ir.IRBuilder.fsub)
multiply_vectors = _define_binary_intrinsic(ir.IRBuilder.fmul)
divide_vectors = _define_binary_intrinsic(ir.IRBuilder.fdiv)


@intrinsic
def compute_vector_sqrt(typing_context: Any, vector: Any) -> Any:
    """Return the square root of each lane of ``vector``."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        llvm_type = args[0].type
        intrinsic_name = f"llvm.sqrt.v{vector.lane_count}f{vector.dtype.bitwidth}"
        sqrt = builder.module.declare_intrinsic(intrinsic_name, fnty=ir.FunctionType(llvm_type, [llvm_type]))
        return builder.call(sqrt, args)

    return vector(vector), emit_ir


@intrinsic
def compute_vector_relu(typing_context: Any, vector: Any) -> Any:
    """Return ``vector`` with its negative lanes set to 0. NaN propagates."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (vector_value,) = args
        zeros = ir.Constant(vector_value.type, None)
        return builder.select(builder.fcmp_ordered("<", vector_value, zeros), zeros, vector_value)

    return vector(vector), emit_ir


@intrinsic
def increment_nonnegative_lanes(typing_context: Any, total: Any, vector: Any, increment: Any) -> Any:
    """Return ``total + increment * (vector >= 0)`` for a scalar ``increment``."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total_value, vector_value, increment_value = args
        zeros = ir.Constant(vector_value.type, None)
        increments = _emit_broadcast(builder, total_value.type, increment_value)
        is_nonnegative = builder.fcmp_ordered(">=", vector_value, zeros)
        # A select between two totals would compile to a masked store, which is very slow on some processors.
        return builder.fadd(total_value, builder.select(is_nonnegative, increments, zeros))

    return total(total, total, total.dtype), emit_ir


@intrinsic
def prefetch_element(typing_context: Any, row: Any, index: Any) -> Any:
    """Prefetch ``row[index]`` into the CPU cache. ``row`` may have any stride."""

    def emit_ir(context: Any, builder: Any, signature: Any, args: Any) -> None:
        row_value, index_value = args
        row_struct = context.make_array(row)(context, builder, row_value)
        byte_offset = builder.mul(index_value, builder.extract_value(row_struct.strides, 0))
        pointer = builder.gep(builder.bitcast(row_struct.data, ir.IntType(8).as_pointer()), [byte_offset])
        # The constants select a read access (0), the highest temporal locality (3) and the data cache (1).
        operands = [pointer, _INT32(0), _INT32(3), _INT32(1)]
        function_type = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        builder.call(builder.module.declare_intrinsic("llvm.prefetch.p0", fnty=function_type), operands)

    return types.void(row, types.intp), emit_ir


@compile_helper
def clear_buffer(buffer: Any) -> None:
    """Fill the contiguous ``buffer`` with zeros, in a single flat loop."""
    for index in range(buffer.size):
        buffer.flat[index] = 0


@compile_helper
def copy_row(source: Any, target: Any) -> None:
    """Copy ``source`` to the start of ``target`` with a cast, and without the overlap check of a slice assignment."""
    for x in range(len(source)):
        target[x] = source[x]


def _emit_broadcast(builder: Any, llvm_type: Any, scalar: Any) -> Any:
    vector = builder.insert_element(ir.Constant(llvm_type, None), scalar, _INT32(0))
    shuffle_mask = ir.Constant(ir.VectorType(_INT32, llvm_type.count), None)
    return builder.shuffle_vector(vector, vector, shuffle_mask)


def _emit_vector_pointer(
    context: Any, builder: Any, array_type: Any, array: Any, index: Any, vector_type: _VectorType
) -> Any:
    array_struct = context.make_array(array_type)(context, builder, array)
    if context.enable_boundscheck:
        last_index = builder.add(index, index.type(vector_type.lane_count - 1))
        emit_bounds_check(context, builder, index, array_struct.nitems)
        emit_bounds_check(context, builder, last_index, array_struct.nitems)
    element_pointer = builder.gep(array_struct.data, [index])
    return builder.bitcast(element_pointer, context.get_value_type(vector_type).as_pointer())
