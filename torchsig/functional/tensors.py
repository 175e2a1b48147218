"""Tensor utilities for the transforms: input validation, dtypes, blockwise execution and safe arithmetic."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import handle_torch_function, has_torch_function

from torchsig.errors import InputError
from torchsig.internals import (
    assume_constant_result,
    is_forward_ad_active,
    is_functorch_active,
    overrides_torch_dispatch,
)

BLOCK_ELEMENT_COUNT = 1 << 19
# The default descriptor needs about 64 MiB for `BLOCK_ELEMENT_COUNT` elements, so a block takes an eighth of a GPU.
_DEVICE_BYTES_PER_MULTIPLIER = 1 << 29
# The assumed memory of an accelerator other than CUDA.
_DEFAULT_DEVICE_BYTES = 1 << 33
_UINT8_MAX = 255
_PLAIN_TENSOR_TYPES = (Tensor, torch.nn.Parameter)
# A shape indicates a channels-last layout if its last dimension is a gray, RGB or RGBA channel count, and both
# preceding dimensions exceed that count by more than this ratio.
_CHANNELS_LAST_COUNTS = (1, 3, 4)
_CHANNELS_LAST_SIZE_RATIO = 4
# Clears the 13 low mantissa bits of a float32, which TF32 does not have.
_TF32_BIT_MASK = -(1 << 13)


def check_images(images: Tensor, min_side: int = 1, channels: tuple[int, ...] | None = None) -> None:
    """Validate the type, dtype and shape of ``images``.

    Args:
        images: A ``uint8`` or floating-point tensor of shape ``(..., C, H, W)``.
        min_side: The minimum of both H and W.
        channels: The accepted values of C, or None to accept any.

    Raises:
        TypeError: If ``images`` is not a tensor.
        InputError: If the dtype or shape is invalid, or the shape indicates a channels-last layout.
    """
    if not isinstance(images, Tensor):
        raise TypeError(f"images must be a torch.Tensor of shape (..., C, H, W), got {type(images).__name__}.")
    if images.dtype != torch.uint8 and not images.is_floating_point():
        raise InputError(
            f"images must have a uint8 or floating-point dtype, got {images.dtype}. Scale them to floats in [0, 1]."
        )
    shape = tuple(images.shape)
    if images.ndim < 3:
        raise InputError(f"images must have the shape (..., C, H, W), with at least 3 dimensions, got {shape}.")
    channel_count, height, width = shape[-3:]
    if width in _CHANNELS_LAST_COUNTS and min(channel_count, height) > _CHANNELS_LAST_SIZE_RATIO * width:
        raise InputError(
            f"images must have the shape (..., C, H, W), got {shape}. For (H, W, C) images, call .movedim(-1, -3)."
        )
    if channels is not None and channel_count not in channels:
        accepted_counts = " or ".join([str(count) for count in channels])
        message = f"images must have the shape (..., C, H, W) with C = {accepted_counts}, got {shape}."
        if channels == (1, 3):
            message += " This transform needs gray or RGB images, so select 1 or 3 channels."
        raise InputError(message)
    if min(height, width) < min_side:
        raise InputError(f"images must have the shape (..., C, H, W) with H, W >= {min_side}, got {shape}.")


def get_float_dtype(values: Tensor) -> torch.dtype:
    """Return the dtype in which transforms compute: float64 if ``values`` is float64, and float32 otherwise."""
    return torch.float64 if values.dtype == torch.float64 else torch.float32


def get_widest_dtype(device: torch.device | str) -> torch.dtype:
    """Return float64 for a CPU ``device`` and float32 otherwise. float64 is slow on most GPUs, and absent on MPS."""
    return torch.float64 if torch.device(device).type == "cpu" else torch.float32


def as_float(images: Tensor) -> Tensor:
    """Convert ``images`` to floating point.

    Args:
        images: A tensor of any shape. ``uint8`` values are scaled to [0, 1].

    Returns:
        A tensor of the same shape, in float64 if ``images`` is float64 and in float32 otherwise.
    """
    if images.dtype == torch.uint8:
        return images.float().div_(_UINT8_MAX)
    return images.to(get_float_dtype(images))


def promote_float_dtype(images: Tensor) -> Tensor:
    """Apply ``as_float`` unless ``images`` is ``uint8``, which the caller then scales in a later operation."""
    return images if images.dtype == torch.uint8 else as_float(images)


def narrow_like(result: Tensor, images: Tensor) -> Tensor:
    """Cast a transform's output to the dtype of its input, as the next layer of a 16-bit model requires.

    Args:
        result: The floating-point output, of any shape.
        images: The input. If it is not floating point, ``result`` is returned unchanged.

    Returns:
        A tensor with the shape of ``result``.
    """
    return result.to(images.dtype) if images.is_floating_point() else result


def disable_autocast(values: Tensor) -> AbstractContextManager[object]:
    """Disable autocast on the device of ``values``, since 16 bits are too few for spectra and small differences."""
    device_type = values.device.type
    return nullcontext() if device_type == "meta" else torch.autocast(device_type, enabled=False)


def is_autograd_enabled() -> bool:
    """Return whether reverse-mode or forward-mode automatic differentiation is enabled."""
    return torch.is_grad_enabled() or is_forward_ad_active()


def requires_gradient(*values: Tensor | float | None) -> bool:
    """Return whether autograd tracks any of ``values``, in reverse or forward mode."""
    if not is_autograd_enabled():
        return False
    tensors = [value for value in values if isinstance(value, Tensor) and value.is_floating_point()]
    if is_functorch_active():
        # Under `vmap`, a tensor does not expose whether the tensor that it wraps requires a gradient.
        return len(tensors) > 0
    if is_forward_ad_active() and any([has_tangent(tensor) for tensor in tensors]):
        return True
    # Dynamo cannot convert the `requires_grad` of a constant to bool, but it can trace an identity comparison.
    return torch.is_grad_enabled() and any([tensor.requires_grad is True for tensor in tensors])


def has_tangent(values: Tensor) -> bool:
    """Return whether ``values`` is a dual tensor of forward-mode automatic differentiation."""
    return is_forward_ad_active() and forward_ad.unpack_dual(values).tangent is not None


def is_eager(values: Tensor) -> bool:
    """Return whether ``values`` has allocated storage, outside compilation, export and ``torch.func`` transforms."""
    return (
        not torch.compiler.is_compiling()
        and (type(values) in _PLAIN_TENSOR_TYPES or is_python_subclass(values))
        and not values.is_meta
        and not is_functorch_active()
    )


def is_python_subclass(values: Tensor) -> bool:
    """Return whether ``values`` is an eager tensor whose subclass, as in MONAI, has no ``__torch_dispatch__``."""
    return (
        not torch.compiler.is_compiling()
        and type(values) not in _PLAIN_TENSOR_TYPES
        and not overrides_torch_dispatch(type(values))
    )


def call_on_plain_tensor[Result](function: Callable[[Tensor], Result], values: Tensor) -> Result:
    """Call ``function`` on a plain view of ``values``, and let the subclass of ``values`` convert the result.

    The subclass's ``__torch_function__`` then runs once, instead of once for each operation of ``function``.
    """
    result = function(values.as_subclass(Tensor))
    if not has_torch_function((values,)):
        return result
    return handle_torch_function(lambda _: result, (values,), values)


def in_blocks(
    transform: Callable[..., Tensor],
    values: Tensor,
    item_dims: int = 3,
    block_element_count: int = BLOCK_ELEMENT_COUNT,
    mask: Tensor | None = None,
) -> Tensor:
    """Apply a batch transform over any number of leading dimensions, with autocast disabled.

    An eager batch is split into blocks, so that intermediate tensors fit in the CPU cache or in the memory of a GPU. A
    traced batch is not split, because that would specialize the graph on the batch size.

    Args:
        transform: Maps ``(N, *item_shape)`` to ``(N, *output_shape)``.
        values: The input, of shape ``(..., *item_shape)``.
        item_dims: The number of dimensions of ``item_shape``.
        block_element_count: The approximate number of input elements in a block, for each CPU thread or each 512 MiB
            of a GPU's memory.
        mask: A tensor whose leading dimensions broadcast to those of ``values``. It is split into the same blocks, and
            passed as the second argument of ``transform``.

    Returns:
        The outputs, of shape ``(..., *output_shape)``.
    """
    if is_python_subclass(values):
        return call_on_plain_tensor(
            lambda plain_values: in_blocks(transform, plain_values, item_dims, block_element_count, mask), values
        )
    leading_dims = values.ndim - item_dims
    leading_shape = values.shape[:leading_dims]
    inputs = [values]
    if mask is not None:
        mask = mask.as_subclass(Tensor) if is_python_subclass(mask) else mask
        inputs.append(mask.expand(*leading_shape, *mask.shape[-item_dims:]))
    batches = [tensor.reshape(math.prod(leading_shape), *tensor.shape[leading_dims:]) for tensor in inputs]
    with disable_autocast(values):
        output = (
            _transform_eager_batch(transform, batches, block_element_count) if is_eager(values) else transform(*batches)
        )
    return output.reshape(*leading_shape, *output.shape[1:])


def _transform_eager_batch(transform: Callable[..., Tensor], batches: list[Tensor], block_element_count: int) -> Tensor:
    values = batches[0]
    batch_size = len(values)
    if batch_size == 0:
        # FFT libraries reject an empty batch, so transform a dummy item and discard its output.
        padded_batches = [torch.cat([batch, batch.new_zeros(1, *batch.shape[1:])]) for batch in batches]
        return transform(*padded_batches)[:0]
    item_size = max(1, values.shape[1:].numel())
    block_size = max(1, block_element_count * _get_block_multiplier(values.device) // item_size)
    if block_size >= batch_size:
        return transform(*batches)
    input_blocks = zip(*[batch.split(block_size) for batch in batches], strict=True)
    output_blocks = (transform(*arguments) for arguments in input_blocks)
    return _concatenate_blocks(output_blocks, batch_size)


def _get_block_multiplier(device: torch.device) -> int:
    """Return the factor by which ``block_element_count`` is multiplied on ``device``."""
    if device.type == "cpu":
        return torch.get_num_threads()
    memory_bytes = _DEFAULT_DEVICE_BYTES
    if device.type == "cuda":
        memory_bytes = torch.cuda.get_device_properties(device).total_memory
    return max(1, memory_bytes // _DEVICE_BYTES_PER_MULTIPLIER)


def _concatenate_blocks(blocks: Iterator[Tensor], batch_size: int) -> Tensor:
    """Concatenate ``blocks``, copying each one to the output while it is still in the CPU cache."""
    initial_block = next(blocks)
    if not initial_block.is_cpu or initial_block.requires_grad or has_tangent(initial_block):
        return torch.cat([initial_block, *blocks])
    # NumPy requests huge pages. Mapping small pages can be slower than the transform itself.
    item_bytes = initial_block[0].numel() * initial_block.element_size()
    memory = torch.from_numpy(np.empty((batch_size, item_bytes), np.uint8))
    output = memory.view(initial_block.dtype).view(batch_size, *initial_block.shape[1:])
    for target, block in zip(output.split(len(initial_block)), chain([initial_block], blocks), strict=True):
        target.copy_(block)
    return output


def get_sqrt_threshold(values: Tensor) -> float:
    """Return the value below which the second derivative of a square root overflows the dtype of ``values``."""
    # The second derivative is proportional to `x ** (-3 / 2)`.
    return float(torch.finfo(values.dtype).tiny ** (2 / 3))


def compute_safe_sqrt(squares: Tensor, inplace: bool = False) -> Tensor:
    """Return the exact square root of non-negative ``squares``, with a zero gradient below ``get_sqrt_threshold``.

    ``inplace`` allows ``squares`` to be overwritten.
    """
    if not requires_gradient(squares) and not torch.compiler.is_exporting():
        return squares.sqrt_() if inplace and is_eager(squares) else squares.sqrt()
    is_near_zero = squares < get_sqrt_threshold(squares)
    return torch.where(is_near_zero, squares.detach().sqrt(), torch.where(is_near_zero, 1.0, squares).sqrt())


def modulus(real: Tensor, imaginary: Tensor) -> Tensor:
    """Compute ``√(real² + imaginary²)``, with a zero gradient at zero.

    Args:
        real: The floating-point real parts.
        imaginary: The imaginary parts, which broadcast with ``real``.

    Returns:
        The moduli, with the broadcast shape.
    """
    return compute_safe_sqrt(torch.addcmul(real * real, imaginary, imaginary), inplace=True)


def compute_safe_ratio(numerator: Tensor, denominator: Tensor, min_denominator: float = 1e-12) -> Tensor:
    """Return ``numerator / denominator``, with a zero value and gradient where ``denominator < min_denominator``."""
    is_near_zero = denominator < min_denominator
    return numerator * torch.where(is_near_zero, 0.0, 1 / torch.where(is_near_zero, 1.0, denominator))


def compute_indicator(
    comparison: Callable[..., Tensor], left: Tensor, right: Tensor | int, inplace: bool = False
) -> Tensor:
    """Evaluate a ``comparison`` such as ``torch.ge`` as zeros and ones, in the dtype that is fastest on the device.

    ``inplace`` allows ``left`` to be overwritten.
    """
    if not is_eager(left):
        return torch.where(comparison(left, right), 1.0, 0.0)
    if left.is_cpu:
        # Torch vectorizes a CPU comparison only if its output has the dtype of its input.
        return comparison(left, right, out=left if inplace else torch.empty_like(left))
    return comparison(left, right).view(torch.uint8)


def compute_exact_matmul(left: Tensor, right: Tensor) -> Tensor:
    """Return ``left @ right`` in full float32 precision, even if TF32 is enabled.

    TF32 rounds its operands to 11 significant bits, so the products of the residuals are added separately.
    """
    if left.dtype != torch.float32 or not _is_tf32_enabled(left.device.type):
        return left @ right
    left_high = _truncate_to_tf32(left)
    right_high = _truncate_to_tf32(right)
    return left_high @ right_high + (left_high @ (right - right_high) + (left - left_high) @ right)


def compute_exact_bmm(left: Tensor, right: Tensor, bias: Tensor | None = None, alpha: float = 1.0) -> Tensor:
    """Return ``left @ right``, or ``bias + alpha * left @ right``, for equally long batches of matrices.

    The precision is that of ``compute_exact_matmul``. If TF32 is disabled, this is a single operation.
    """
    if _is_tf32_enabled(left.device.type):
        product = compute_exact_matmul(left, right)
        return product if bias is None else torch.add(bias, product, alpha=alpha)
    if bias is None:
        return torch.bmm(left, right)
    return torch.baddbmm(bias, left, right, alpha=alpha)


def _truncate_to_tf32(values: Tensor) -> Tensor:
    return (values.detach().view(torch.int32) & _TF32_BIT_MASK).view(torch.float32)


@assume_constant_result
def _is_tf32_enabled(device_type: str) -> bool:
    return device_type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
