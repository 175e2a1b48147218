"""Conversion between tensors and kernel arrays, and buffer allocation. This module does not import Numba."""

import ctypes
import math
from functools import lru_cache
from typing import Annotated, Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from torchsig.types import Array

Real = float | np.floating[Any]
StridedArray = Annotated[Array, "arbitrary strides"]

# The torch operations that a pointwise program supports. An opcode is an index into this tuple.
OPCODE_NAMES = ("add", "sub", "mul", "div", "relu", "sqrt")
_CACHE_LINE_BYTES = 64
_NUMPY_PADDING_MODES: dict[str, Any] = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def flatten_to_array(values: Tensor, item_dims: int = 2) -> Array:
    """Merge all but the last ``item_dims`` dimensions of ``values`` into one, without a copy where possible."""
    array = values.numpy(force=True)
    item_count = math.prod(array.shape[:-item_dims])
    return array.reshape(item_count, *array.shape[-item_dims:])


def unflatten_to_tensor(array: Array, leading_shape: tuple[int, ...]) -> Tensor:
    """Convert ``array`` to a tensor whose first dimension is split into ``leading_shape``.

    Kernels allocate their outputs in NumPy, which requests huge pages. Small pages map six times as slowly.
    """
    return torch.from_numpy(array.reshape(*leading_shape, *array.shape[1:]))


def make_items_contiguous(values: Tensor) -> Array:
    """Return ``values`` as an array in which each ``array[i]`` is contiguous. A slice of channels is not copied."""
    array = values.numpy(force=True)
    if array[:1].flags.c_contiguous:
        return array
    return values.contiguous().numpy(force=True)


def get_output_dtype(values: Tensor) -> type[np.floating[Any]]:
    """Return float64 if ``values`` is float64, and float32 otherwise."""
    return np.float64 if values.dtype == torch.float64 else np.float32


def get_pixel_scale(pixels: Tensor) -> np.floating[Any]:
    """Return 1/255 for ``uint8`` ``pixels`` and 1 otherwise, as a scalar of the output dtype."""
    scale = 1 / 255 if pixels.dtype == torch.uint8 else 1
    return get_output_dtype(pixels)(scale)


def allocate_aligned_zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Allocate zeros that are aligned to a cache line, so that no vector access spans two cache lines."""
    memory = np.zeros(math.prod(shape) + _CACHE_LINE_BYTES, dtype)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory.data))
    return np.ndarray(shape, dtype, buffer=memory, offset=-address % _CACHE_LINE_BYTES)


def count_blocks(length: int, block_size: int) -> int:
    """Return ``ceil(length / block_size)``."""
    return (length + block_size - 1) // block_size


def round_up_to_multiple(length: int, block_size: int) -> int:
    """Return the smallest multiple of ``block_size`` that is at least ``length``."""
    return count_blocks(length, block_size) * block_size


@lru_cache(maxsize=64)
def build_padding_indices(length: int, padding: int, padding_mode: str) -> Array:
    """Return the source index of each element of a row of ``length`` pixels that is padded at both ends.

    The index -1 denotes a zero. Reflections repeat if ``padding`` exceeds ``length``.
    """
    if padding_mode == "zeros":
        return np.pad(np.arange(length), padding, constant_values=-1)
    return np.pad(np.arange(length), padding, _NUMPY_PADDING_MODES[padding_mode])
