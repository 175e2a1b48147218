"""Dispatch between kernels and their reference implementations in torch, including autograd and tracing."""

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from torchsig.errors import KernelError
from torchsig.functional.tensors import (
    call_on_plain_tensor,
    has_tangent,
    is_autograd_enabled,
    is_eager,
    is_python_subclass,
    requires_gradient,
)
from torchsig.internals import (
    assume_constant_result,
    is_batched_gradient,
    is_dynamo_imported,
    is_functorch_active,
    is_torch_mode_active,
)

_TensorFunction = Callable[[Tensor], Tensor]
_GradientFunction = Callable[[Tensor, Tensor], Tensor]

# More Python threads than this would contend for the GIL.
_MAX_PYTHON_THREADS = 8
OPERATOR_LIBRARY = torch.library.Library("torchsig", "DEF")

_kernels_enabled = os.environ.get("NUMBA_DISABLE_JIT", "0") in ("", "0")
# Triton kernels are opt-in until `scripts/check-gpu` has passed on a GPU.
_triton_enabled = os.environ.get("TORCHSIG_TRITON", "0") == "1"


def register_operator[Function: Callable[..., Any]](
    module_name: str, function_name: str, has_triton_kernel: bool = False
) -> Callable[[Function], Function]:
    """Register ``torchsig.kernels.cpu.<module_name>.<function_name>`` as the operator ``torchsig::<function_name>``.

    The decorated function is the operator's fake implementation: its annotations define the schema, and its body
    returns an empty output of the correct shape and dtype. The decorator returns a wrapper that runs the kernel
    and must be called through ``dispatch_kernel`` or ``dispatch_linear_kernel``. With ``has_triton_kernel``,
    ``torchsig.kernels.cuda`` has a function of the same name.
    """

    def call_implementation(*args: Any) -> Any:
        backend = "cuda" if has_triton_kernel and _is_triton_selected(args[0]) else "cpu"
        return _load_implementation(backend, module_name, function_name, is_dynamo_imported())(*args)

    def define_operator(fake_implementation: Function) -> Any:
        # `torch.library.custom_op` would import Dynamo on its first call, which takes about a second.
        schema = torch.library.infer_schema(fake_implementation, mutates_args=(), op_name=function_name)
        OPERATOR_LIBRARY.define(schema)
        OPERATOR_LIBRARY.impl(function_name, call_implementation, "CPU")
        if has_triton_kernel:
            OPERATOR_LIBRARY.impl(function_name, call_implementation, "CUDA")
        torch.library.register_fake(f"torchsig::{function_name}", fake_implementation, lib=OPERATOR_LIBRARY)
        operator = getattr(torch.ops.torchsig, function_name).default

        def call_operator(*args: Any) -> Any:
            # Torch's dispatcher copies each list argument twice, so eager calls bypass the dispatcher.
            if torch.compiler.is_compiling() or is_torch_mode_active():
                return operator(*args)
            return call_implementation(*args)

        return call_operator

    return define_operator


@cache
def _load_implementation(backend: str, module_name: str, function_name: str, disable_tracing: bool) -> Any:
    implementation = getattr(import_kernel_module(module_name, backend), function_name)
    return torch.compiler.disable(implementation) if disable_tracing else implementation


def import_kernel_module(module_name: str, backend: str = "cpu") -> ModuleType:
    """Import ``torchsig.kernels.<backend>.<module_name>``, and raise ``KernelError`` if the import fails."""
    try:
        return import_module(f"torchsig.kernels.{backend}.{module_name}")
    except (ImportError, OSError, AttributeError) as error:
        # A shared library that fails to load raises OSError, and a missing symbol raises AttributeError.
        raise KernelError(f"Could not import torchsig.kernels.{backend}.{module_name}: {error}") from error


@assume_constant_result
def load_kernels() -> bool:
    """Initialize Numba, and return whether kernels are enabled. Processes forked afterward inherit Numba's state."""
    if _kernels_enabled:
        _initialize_kernels()
    return _kernels_enabled


@cache
def _initialize_kernels() -> None:
    try:
        import_kernel_module("threads")
        import_kernel_module("vectors")
        import_kernel_module("compilation").initialize_numba()
    except KernelError as error:
        _disable_kernels(error)


def _disable_kernels(error: KernelError) -> None:
    global _kernels_enabled
    _kernels_enabled = False
    warnings.warn(f"torchsig's CPU kernels cannot run, so slower torch operations are used. {error}", stacklevel=2)


def _disable_triton(error: KernelError) -> None:
    global _triton_enabled
    _triton_enabled = False
    warnings.warn(f"torchsig's GPU kernels cannot run, so slower torch operations are used. {error}", stacklevel=2)


def _is_triton_device(values: Tensor) -> bool:
    return values.is_cuda


def _is_triton_selected(values: Tensor) -> bool:
    """Return whether Triton kernels are enabled and support ``values``. They compute in float32, in eager mode."""
    return _triton_enabled and is_eager(values) and _is_triton_device(values) and values.dtype != torch.float64


def can_run_kernels(values: Tensor) -> bool:
    """Return whether CPU kernels can process ``values``: never under export, ``torch.func`` or compiled training."""
    if torch.compiler.is_compiling():
        is_supported = not (torch.compiler.is_exporting() or is_functorch_active() or requires_gradient(values))
    else:
        is_supported = is_eager(values)
    return _kernels_enabled and values.is_cpu and is_supported and load_kernels()


def dispatch_kernel[Result: (Tensor, list[Tensor])](
    values: Tensor,
    reference_fn: Callable[[Tensor], Result],
    kernel_fn: Callable[[Tensor], Result],
    gradient_fn: _GradientFunction | None = None,
    constants: Sequence[Tensor | float | None] = (),
    has_triton_kernel: bool = False,
) -> Result:
    """Return ``kernel_fn(values)`` if a kernel can run, and the equivalent ``reference_fn(values)`` otherwise.

    Args:
        values: The argument of ``kernel_fn`` or ``reference_fn``.
        reference_fn: The implementation in torch operations, also used for derivatives other than ``gradient_fn``.
        kernel_fn: The implementation that calls an operator.
        gradient_fn: Computes the first derivative, as ``gradient_fn(grad_output, values)``.
        constants: The other inputs of both implementations. If any requires a gradient, ``reference_fn`` is used.
        has_triton_kernel: Whether the operators of ``kernel_fn`` and ``gradient_fn`` also run on CUDA.
    """
    if is_python_subclass(values):
        arguments = (reference_fn, kernel_fn, gradient_fn, constants, has_triton_kernel)
        return call_on_plain_tensor(lambda plain_values: dispatch_kernel(plain_values, *arguments), values)
    needs_gradient = requires_gradient(values)
    requires_reference = (
        has_tangent(values) or requires_gradient(*constants) or (needs_gradient and gradient_fn is None)
    )
    if requires_reference or not ((has_triton_kernel and _is_triton_selected(values)) or can_run_kernels(values)):
        return reference_fn(values)

    def run_with_autograd(inputs: Tensor) -> Any:
        return _KernelFunction.apply(inputs, reference_fn, kernel_fn, gradient_fn)

    return _run_with_fallback(run_with_autograd if needs_gradient else kernel_fn, reference_fn, values)


def dispatch_linear_kernel(
    values: Tensor,
    reference_fn: _TensorFunction,
    kernel_fn: _TensorFunction,
    transpose_fn: _TensorFunction,
    supports_gpu: bool = False,
) -> Tensor:
    """Dispatch a linear map like ``dispatch_kernel``, but without saving ``values`` for the backward pass.

    ``kernel_fn`` and its transpose, ``transpose_fn``, compute the gradients of every order. With ``supports_gpu``, both
    functions are also used for eager GPU tensors.
    """
    if is_python_subclass(values):
        arguments = (reference_fn, kernel_fn, transpose_fn, supports_gpu)
        return call_on_plain_tensor(lambda plain_values: dispatch_linear_kernel(plain_values, *arguments), values)
    use_gpu_kernel = supports_gpu and not values.is_cpu and is_eager(values) and values.numel() > 0
    if not (can_run_kernels(values) or use_gpu_kernel) or has_tangent(values):
        return reference_fn(values)

    def run_with_autograd(inputs: Tensor) -> Any:
        return _LinearKernelFunction.apply(inputs, reference_fn, kernel_fn, transpose_fn)

    return _run_with_fallback(run_with_autograd if requires_gradient(values) else kernel_fn, reference_fn, values)


def run_in_thread_pool(transform: Callable[..., Tensor], batches: Sequence[Tensor], state: Iterable[Tensor]) -> Tensor:
    """Return ``transform(*batches)`` for a ``transform`` that consists of many small operations.

    If neither ``batches`` nor the tensors in ``state`` require a gradient, ``transform`` runs in inference mode. Each
    CPU thread then processes a slice of the batch, because the individual operations are too small to parallelize.
    """
    # Iterating over `state` is slow, and unnecessary while autograd is disabled.
    inputs = [*batches, *state] if is_autograd_enabled() else []
    values = batches[0]
    if not is_eager(values) or is_torch_mode_active() or requires_gradient(*inputs) or not can_run_kernels(values):
        return transform(*batches)
    from torchsig.kernels.cpu.threads import THREAD_WAKEUP_COST, run_parallel_loop

    batch_size = len(values)
    outputs_by_start = {}

    def process_range(start: int, stop: int) -> None:
        # Inference mode is thread-local.
        with torch.inference_mode():
            outputs_by_start[start] = transform(*[batch[start:stop] for batch in batches])

    if torch.get_num_threads() <= min(_MAX_PYTHON_THREADS, batch_size):
        run_parallel_loop(process_range, batch_size, item_cost=THREAD_WAKEUP_COST)
    else:
        process_range(0, batch_size)
    # Concatenating outside inference mode returns a normal tensor, which a later layer can save for backward.
    return torch.cat([outputs_by_start[start] for start in sorted(outputs_by_start)])


def _run_with_fallback[Result: (Tensor, list[Tensor])](
    kernel_fn: Callable[[Tensor], Result], reference_fn: Callable[[Tensor], Result], values: Tensor
) -> Result:
    """Run ``kernel_fn``. Only a failed import or compilation disables the kernels and runs ``reference_fn``."""
    try:
        return kernel_fn(values)
    except KernelError as error:
        disable_backend = _disable_triton if _is_triton_selected(values) else _disable_kernels
        disable_backend(error)
    return reference_fn(values)


class _KernelFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        reference_fn: _TensorFunction,
        kernel_fn: _TensorFunction,
        gradient_fn: _GradientFunction,
    ) -> Tensor:
        ctx.save_for_backward(values)
        ctx.reference_fn = reference_fn
        ctx.gradient_fn = gradient_fn
        return kernel_fn(values)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None]:
        (values,) = ctx.saved_tensors
        reference_backward = partial(compute_reference_gradient, ctx.reference_fn, values)
        # Grad mode is enabled here only under `create_graph=True`, which requires a differentiable gradient.
        is_enabled = _is_triton_selected(values) or can_run_kernels(values)
        if is_enabled and _is_regular_gradient(grad_output) and not torch.is_grad_enabled():
            grad_input = _run_with_fallback(lambda grad: ctx.gradient_fn(grad, values), reference_backward, grad_output)
        else:
            grad_input = reference_backward(grad_output)
        return grad_input, None, None, None


class _LinearKernelFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        reference_fn: _TensorFunction,
        kernel_fn: _TensorFunction,
        transpose_fn: _TensorFunction,
    ) -> Tensor:
        # The Jacobian of a linear map is constant, so an expanded zero replaces the input.
        zero = values.new_zeros(()).requires_grad_()
        ctx.reference_backward = partial(compute_reference_gradient, reference_fn, zero, input_shape=values.shape)
        ctx.kernel_fn = kernel_fn
        ctx.transpose_fn = transpose_fn
        return kernel_fn(values)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None, None]:
        if _is_regular_gradient(grad_output):
            # The backward pass is the transposed map, and its transpose is the forward map.
            grad_input = dispatch_linear_kernel(
                grad_output, ctx.reference_backward, ctx.transpose_fn, ctx.kernel_fn, supports_gpu=True
            )
        else:
            grad_input = ctx.reference_backward(grad_output)
        return grad_input, None, None, None


def _is_regular_gradient(grad_output: Tensor) -> bool:
    """Return whether ``grad_output`` is an eager tensor that is neither batched nor dual."""
    return is_eager(grad_output) and not is_batched_gradient(grad_output) and not has_tangent(grad_output)


def compute_reference_gradient(
    reference_fn: _TensorFunction, values: Tensor, grad_output: Tensor, input_shape: torch.Size | None = None
) -> Tensor:
    """Rerun ``reference_fn`` on ``values``, optionally expanded to ``input_shape``, and return the input gradient."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Differentiating with respect to a view does not trigger the hooks of the caller's tensor.
        inputs = values.expand(values.shape if input_shape is None else input_shape)
        (grad_input,) = torch.autograd.grad(reference_fn(inputs), inputs, grad_output, create_graph=create_graph)
        return grad_input
