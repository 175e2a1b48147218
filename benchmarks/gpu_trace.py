"""Count the launches and the memory traffic of the CUDA path, with no GPU: ``python -m benchmarks.gpu_trace``.

CPU tensors report that they are on CUDA, and Triton kernels are counted instead of run. The traffic of a launch is the
size of its tensor arguments and results, so it ignores caches and repeated reads.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import torch
import triton
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.peers import CASES
from benchmarks.speed import print_section
from benchmarks.timing import ResultRow
from torchsig.functional import tensors
from torchsig.functional.primitives import operators

IMAGE_SHAPE = (3, 224, 224)
_ALLOCATIONS = ("empty", "new_empty", "empty_like", "_unsafe_view")
# With this multiplier no batch is split into blocks.
_BLOCK_MULTIPLIER = 1000


class LaunchCounter(TorchDispatchMode):
    """Counts every operation other than a view or an allocation."""

    def __init__(self) -> None:
        super().__init__()
        self.launch_count = 0
        self.byte_count = 0

    def record_launch(self, *args: object, **kwargs: object) -> None:
        self.launch_count += 1
        for leaf in tree_leaves(args):
            if isinstance(leaf, Tensor):
                self.byte_count += min(leaf.nbytes, leaf.untyped_storage().nbytes())

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **(kwargs or {}))
        if not operator.is_view and operator.overloadpacket.__name__ not in _ALLOCATIONS:
            self.record_launch(args, output)
        return output


def trace_call(function: Callable[[Tensor], object], batch_size: int, uses_triton: bool) -> LaunchCounter:
    """Trace the second call of ``function``, whose constants are then cached."""
    images = torch.randint(256, (batch_size, *IMAGE_SHAPE), dtype=torch.uint8)
    counter = LaunchCounter()
    replacements = [
        (Tensor, "is_cpu", False),
        (Tensor, "is_cuda", True),
        (tensors, "_get_block_multiplier", lambda device: _BLOCK_MULTIPLIER),
        (operators, "is_torch_mode_active", lambda: False),
        (operators, "_triton_enabled", uses_triton),
        (torch.cuda, "device_of", lambda tensor: ExitStack()),
        (triton.JITFunction, "run", counter.record_launch),
    ]
    with ExitStack() as stack:
        for target, name, replacement in replacements:
            stack.enter_context(patch.object(target, name, replacement))
        function(images)
        counter.launch_count = counter.byte_count = 0
        with counter:
            function(images)
    return counter


def trace_backends(name: str, function: Callable[[Tensor], object]) -> ResultRow:
    """Return the launches for a batch, and the megabytes that one more image adds, without and with Triton."""
    row: ResultRow = {"work": name}
    for backend in ("torch", "Triton"):
        smaller_trace, larger_trace = (trace_call(function, batch_size, backend == "Triton") for batch_size in (2, 3))
        row[f"launches, {backend}"] = larger_trace.launch_count
        row[f"MB, {backend}"] = (larger_trace.byte_count - smaller_trace.byte_count) / 1e6
    return row


def _run_forward_and_backward(module: torch.nn.Module, images: Tensor) -> None:
    module(images.float().requires_grad_()).sum().backward()


def main() -> None:
    rows = [trace_backends("HybridDescriptor", torch.no_grad()(CASES["HybridDescriptor"].build_module().forward))]
    for name in ("HermiteTransform", "HermiteInvariants", "LBPHistogram"):
        module = CASES[name].build_module()
        rows.append(trace_backends(name, module))
        rows.append(trace_backends(f"{name}, with backward", partial(_run_forward_and_backward, module)))
    print_section("Traced launches for a batch, and megabytes for an image of 224×224", rows)


if __name__ == "__main__":
    main()
