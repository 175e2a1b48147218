"""Parallel loops on torch's thread pool. A second pool would contend with torch's spin-waiting idle threads."""

import ctypes
import os
import sys
from collections.abc import Callable
from types import CodeType

import torch

from torchsig.internals import TORCH_LIBRARY
from torchsig.kernels.cpu.arrays import count_blocks

# The latency of waking a thread, as a number of simple operations.
THREAD_WAKEUP_COST = 1 << 19

_RangeCallback = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.py_object)
_torch_parallel_for = ctypes.CDLL(TORCH_LIBRARY).torch_parallel_for
_torch_parallel_for.argtypes = [ctypes.c_int64, ctypes.c_int64, ctypes.c_int64, _RangeCallback, ctypes.py_object]
_range_callback = _RangeCallback(lambda start, stop, process_range: process_range(start, stop))
# The code of each callback that has run at least once, and whose kernels are therefore compiled.
_compiled_callbacks: set[CodeType] = set()

if sys.platform != "win32":
    # OpenMP threads do not exist in a forked child process, so a parallel region in the child would deadlock.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))


def run_parallel_loop(process_range: Callable[[int, int], object], item_count: int, item_cost: int) -> None:
    """Call ``process_range(start, stop)`` on disjoint ranges that cover ``range(item_count)``.

    ``item_cost`` is the approximate number of operations for one item. A loop whose total cost is below about
    ``2 * THREAD_WAKEUP_COST`` runs serially. An exception from any thread is raised on the calling thread.
    """
    grain_size = count_blocks(THREAD_WAKEUP_COST, max(1, item_cost))
    if item_count < 2 * grain_size or torch.get_num_threads() == 1:
        process_range(0, item_count)
        return

    serial_count = 0
    if process_range.__code__ not in _compiled_callbacks:
        # Compile on this thread, which may still own the compiler lock after a Ctrl-C. Worker threads would deadlock.
        serial_count = 1
        process_range(0, serial_count)
        _compiled_callbacks.add(process_range.__code__)
    completed_counts = [serial_count]
    errors: list[BaseException] = []

    def capture_errors(start: int, stop: int) -> None:
        # An exception cannot propagate through the C frames, and would leave part of the output unwritten.
        try:
            process_range(start, stop)
            completed_counts.append(stop - start)
        except BaseException as error:
            errors.append(error)

    _torch_parallel_for(serial_count, item_count, grain_size, _range_callback, capture_errors)
    if errors:
        raise errors[0]
    if sum(completed_counts) != item_count:
        # Only a signal can interrupt the callback before its `try` block.
        raise KeyboardInterrupt
