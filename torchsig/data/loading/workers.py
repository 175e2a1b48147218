"""Parallel workers that never import ``__main__``, so a script needs no main guard and no input is pickled.

Workers are forked processes if forking is safe, and otherwise threads. Reading an image and computing its features
holds the GIL for a quarter to half of the time, so threads match processes on two cores but cannot use sixteen.
"""

import multiprocessing
import os
import shutil
import sys
import threading
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, cast

import torch
from torch.utils.data import DataLoader, Dataset

from torchsig.errors import InputError
from torchsig.internals import raise_mmap_threshold
from torchsig.randomness import use_cpu_default_device

# The number of results that each worker may prefetch.
PREFETCH_FACTOR = 2
SHARED_MEMORY = Path("/dev/shm")
_MIN_FREE_SHARED_MEMORY_BYTES = 1 << 30

_THREAD_COUNT_LOCK = threading.Lock()


def is_fork_safe() -> bool:
    """Return whether workers may be forked from the calling thread.

    A child inherits the locks of other threads, so all other threads must be daemon threads, as in a notebook.
    The start method ``spawn`` declares that the program must not fork. ``forkserver`` is only Python's default.
    """
    return (
        sys.platform == "linux"
        and multiprocessing.get_start_method(allow_none=True) != "spawn"
        and multiprocessing.parent_process() is None
        and [thread for thread in threading.enumerate() if not thread.daemon] == [threading.current_thread()]
    )


def has_shared_memory(byte_count: int) -> bool:
    """Return whether shared memory has free space for ``byte_count`` bytes of tensors. A container has 64 MB."""
    return SHARED_MEMORY.is_dir() and shutil.disk_usage(SHARED_MEMORY).free > max(
        byte_count, _MIN_FREE_SHARED_MEMORY_BYTES
    )


def get_fork_options(process_count: int) -> dict[str, Any]:
    """Return the ``DataLoader`` arguments for ``process_count`` forked workers, regardless of the start method."""
    # Without a separate generator, the loader would advance the global RNG at times that depend on `process_count`.
    options: dict[str, Any] = {"num_workers": process_count, "generator": torch.Generator()}
    if process_count:
        options |= {"multiprocessing_context": "fork", "prefetch_factor": PREFETCH_FACTOR}
        options |= {"worker_init_fn": _initialize_process}
    return options


def start_iterator[T](create_iterator: Callable[[], Iterator[T]], process_count: int) -> Iterator[T]:
    """Call a ``DataLoader``'s ``__iter__``, suppressing the warning about threads that ``is_fork_safe`` accepts."""
    with use_cpu_default_device():
        if not process_count:
            return create_iterator()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*is multi-threaded, use of fork", DeprecationWarning)
            return create_iterator()


def map_in_processes[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], process_count: int, pin_memory: bool
) -> Generator[Result]:
    """Yield ``function(item)`` in order from forked processes. Tensors in a result are sent through shared memory."""
    loader = DataLoader(
        _MappedDataset(function, items),
        batch_size=None,
        collate_fn=lambda result: result,
        pin_memory=pin_memory,
        **get_fork_options(process_count),
    )
    yield from map(raise_if_error, start_iterator(loader.__iter__, process_count))


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], thread_count: int
) -> Generator[Result]:
    """Yield ``function(item)`` in order from threads, or from the calling thread if ``thread_count`` is 0."""
    if not thread_count:
        yield from map(function, items)
        return
    executor = ThreadPoolExecutor(thread_count, "torchsig", initializer=set_local_thread_count, initargs=(1,))
    try:
        yield from executor.map(function, items, buffersize=PREFETCH_FACTOR * thread_count)
    finally:
        executor.shutdown(cancel_futures=True)


def raise_if_error[Result](result: Result | InputError) -> Result:
    """Raise ``result`` if it is an error. Workers return errors, since torch wraps a raised error in a traceback."""
    if isinstance(result, InputError):
        raise result
    return result


@dataclass
class _MappedDataset[Item, Result](Dataset[Result | InputError]):
    function: Callable[[Item], Result]
    items: Sequence[Item]

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Result | InputError:
        try:
            return self.function(self.items[index])
        except InputError as error:
            return error


def _initialize_process(worker_id: int) -> None:
    raise_mmap_threshold()

    def exit_with_parent() -> None:
        # Torch's watchdog never fires in a worker that is blocked on sending to a parent that was killed.
        cast(BaseProcess, multiprocessing.parent_process()).join()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def set_local_thread_count(thread_count: int) -> None:
    """Set torch's intra-op thread count for the calling thread only."""
    with _THREAD_COUNT_LOCK:
        # A thread's first call into torch overwrites its count with the default, so that call must come first.
        torch.get_num_threads()
        # `set_num_threads` also sets the default for new threads, which another thread reads and restores.
        with ThreadPoolExecutor(1) as executor:
            default_count = executor.submit(torch.get_num_threads).result()
            torch.set_num_threads(thread_count)
            executor.submit(torch.set_num_threads, default_count).result()
