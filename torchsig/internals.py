"""All uses of private or unstable interfaces of torch, Numba, Lightning and glibc. Review after each upgrade."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.utils import stateless

# The shared library that exports torch's stable C interface.
TORCH_LIBRARY = "torch_cpu.dll" if sys.platform == "win32" else torch._C.__file__
# Without Numba's runtime, a kernel cannot allocate memory, but its array views need no reference counting.
NUMBA_WITHOUT_RUNTIME = {"_nrt": False}
_MMAP_THRESHOLD_BYTES = 31 << 20


def is_functorch_active() -> bool:
    """Return whether ``vmap``, ``grad`` or another ``torch.func`` transform is running."""
    return torch._C._are_functorch_transforms_active()


def is_forward_ad_active() -> bool:
    """Return whether a dual level of forward-mode automatic differentiation is active."""
    return forward_ad._current_level >= 0


def is_torch_mode_active() -> bool:
    """Return whether a ``TorchDispatchMode`` or ``TorchFunctionMode``, such as a tracer's, is active on this thread."""
    return bool(torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack())


def is_batched_gradient(values: Tensor) -> bool:
    """Return whether ``values`` is a batched tensor of ``autograd.grad(is_grads_batched=True)``."""
    return bool(torch._C._functorch.is_legacy_batchedtensor(values))


def is_dynamo_imported() -> bool:
    """Return whether Dynamo, the tracer of ``torch.compile``, has been imported. That import takes about a second."""
    return "torch._dynamo" in sys.modules


def assume_constant_result[Function: Callable[..., Any]](function: Function) -> Function:
    """Apply ``torch.compiler.assume_constant_result`` to ``function`` without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def overrides_torch_dispatch(tensor_type: type[Tensor]) -> bool:
    """Return whether ``tensor_type`` implements the operators itself, like a fake or a distributed tensor."""
    return tensor_type.__torch_dispatch__ is not Tensor.__torch_dispatch__


@assume_constant_result
def is_dynamic_by_default() -> bool:
    """Return whether Dynamo is tracing for ``torch.compile(dynamic=True)``."""
    return is_dynamo_imported() and not torch._dynamo.config.assume_static_by_default


def mark_static_shape(values: Tensor) -> None:
    """Declare to Dynamo that the shape of ``values`` is constant."""
    values._dynamo_static_indices = set(range(values.ndim))  # type: ignore[attr-defined]


@contextmanager
def enable_autograd_in_operator() -> Iterator[None]:
    """Record gradients inside the implementation of an operator, where the dispatcher has disabled autograd."""
    with (
        torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


def replace_module_state(module: torch.nn.Module, state: dict[str, Tensor]) -> AbstractContextManager[None]:
    """Substitute ``state`` for the parameters and buffers of ``module``, as ``functional_call`` does."""
    return stateless._reparametrize_module(module, state)


def emit_bounds_check(context: Any, builder: Any, index: Any, length: Any) -> None:
    """Emit the LLVM IR with which Numba checks that ``0 <= index < length``."""
    from numba.core import cgutils

    cgutils.do_boundscheck(context, builder, index, length)


def get_train_dataloader(trainer: Any) -> Any:
    """Return the training dataloader of ``trainer``. Lightning's public interface would start the first epoch."""
    return trainer.fit_loop._data_source.dataloader()


def is_allocation_failure(error: Exception) -> bool:
    """Return whether ``error`` reports exhausted memory. Torch's CPU allocator raises a generic ``RuntimeError``."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


def raise_mmap_threshold() -> None:
    """Raise glibc's dynamic mmap threshold, so that ``malloc`` reuses freed blocks without page faults.

    The effect lasts until the process exits, so only processes that torchsig starts may call this.
    """
    # glibc raises the threshold to the size of a freed block, up to 32 MiB. The allocation touches no page.
    torch.empty(_MMAP_THRESHOLD_BYTES, dtype=torch.uint8, device="cpu")
