"""Constant tensors that depend only on options and sizes. They are built in NumPy, and cached by dtype and device."""

import operator
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchsig.functional.tensors import get_float_dtype, is_eager
from torchsig.internals import assume_constant_result, is_dynamic_by_default, mark_static_shape
from torchsig.types import Array

Builder = Callable[..., Array | tuple[Array, ...]]
_BuilderArgs = tuple[Hashable, ...]

# The default descriptor needs about 15 small constants for each image shape, so these have a larger cache on a GPU.
_MAX_SMALL_CONSTANT_BYTES = 1 << 17


def get_constant_tensor(builder: Builder, *args: Hashable, like: Tensor) -> Tensor:
    """Return ``builder(*args)`` as a tensor on the device of ``like``, with floats in ``get_float_dtype(like)``.

    ``builder`` must be a module-level NumPy function. A tracer records only its result, as a constant.
    """
    return get_constant_tensors(builder, *args, like=like)[0]


def get_constant_tensors(builder: Builder, *args: Hashable, like: Tensor) -> tuple[Tensor, ...]:
    """Apply ``get_constant_tensor`` to a ``builder`` that returns a tuple of arrays."""
    # An untraced meta tensor simulates a GPU tensor and must use the same code path.
    if is_eager(like) or (not torch.compiler.is_compiling() and type(like) is Tensor and like.is_meta):
        cache_key = (builder, args, get_float_dtype(like), like.device)
        small_tensors = None if like.is_cpu else _get_small_tensors(*cache_key)
        return small_tensors or _get_cached_tensors(*cache_key)
    tensors = _build_static_tensors(builder, specialize_value(args), get_float_dtype(like), like.device)
    if is_dynamic_by_default():
        # Dynamo would fold an operator on these constants into a new constant with a symbolic shape, and then fail.
        return tuple([tensor.detach() for tensor in tensors])
    return tensors


def specialize_value(value: Any) -> Any:
    """Replace the symbolic numbers in ``value``, a scalar or a nested tuple, by their concrete values."""
    if isinstance(value, tuple):
        return tuple(specialize_value(element) for element in value)
    if isinstance(value, int | torch.SymInt | Tensor) and not isinstance(value, bool):
        return operator.index(value)
    if isinstance(value, float | torch.SymFloat) and torch.compiler.is_compiling():
        # The tracer has already imported this module. A top-level import would load SymPy for eager calls too.
        from torch.fx.experimental.symbolic_shapes import guard_scalar

        return guard_scalar(value)
    return value


def _build_tensors(
    builder: Builder, args: _BuilderArgs, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, ...]:
    builder_output = builder(*args)
    arrays = builder_output if isinstance(builder_output, tuple) else (builder_output,)
    float_dtype = np.float64 if dtype == torch.float64 else np.float32
    tensors = []
    for array in arrays:
        array_dtype = float_dtype if array.dtype.kind == "f" else array.dtype
        tensors.append(torch.from_numpy(np.array(array, array_dtype, order="C")).to(device))
    return tuple(tensors)


@assume_constant_result
def _build_static_tensors(
    builder: Builder, args: _BuilderArgs, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, ...]:
    """Build constants for a tracer. With ``dynamic=True``, Dynamo would otherwise give them symbolic shapes."""
    tensors = _build_tensors(builder, args, dtype, device)
    for tensor in tensors:
        mark_static_shape(tensor)
    return tensors


@lru_cache(maxsize=4096)
def _get_small_tensors(
    builder: Builder, args: _BuilderArgs, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, ...] | None:
    tensors = _get_cached_tensors(builder, args, dtype, device)
    return tensors if sum(tensor.nbytes for tensor in tensors) <= _MAX_SMALL_CONSTANT_BYTES else None


@lru_cache(maxsize=128)
def _get_cached_tensors(
    builder: Builder, args: _BuilderArgs, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, ...]:
    # A cached inference tensor could not be saved for backward in a later training step.
    with torch.inference_mode(False):
        return _build_tensors(builder, args, dtype, device)
