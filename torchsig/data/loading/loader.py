"""Applying a function to batches of images in parallel workers."""

import io
import math
import multiprocessing
import pickle
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import joblib
import torch
from torch.utils.data import default_collate

from torchsig.data.images.batches import ImageStacks, RowBatch
from torchsig.data.images.dataset import ImageDataset
from torchsig.data.loading.computation import BatchFunction, call_function, collect_rows, compute_batches_on_device
from torchsig.data.loading.processes import ProcessGroup, ProgressBar
from torchsig.data.loading.workers import (
    PREFETCH_FACTOR,
    has_shared_memory,
    is_fork_safe,
    map_in_processes,
    map_in_threads,
)
from torchsig.errors import InputError
from torchsig.functional.primitives.operators import load_kernels
from torchsig.types import Array

# For fewer images, the startup time of the workers exceeds the time saved.
MIN_PARALLEL_IMAGES = 64
# More threads than this would only wait for the GIL.
MAX_DEFAULT_THREADS = 8
# Limits on the prepared pixels of one batch, and of all prefetched batches.
MAX_BATCH_BYTES = 1 << 26
MAX_PREFETCH_BYTES = 1 << 31


@dataclass(frozen=True)
class WorkerCounts:
    """The forked processes or the threads of one pass over images. If both are 0, the calling thread reads."""

    process_count: int = 0
    thread_count: int = 0


@dataclass(frozen=True)
class BatchLoader:
    """Reads at most ``batch_size`` images at a time with ``num_workers`` workers, by default one for each core."""

    batch_size: int
    num_workers: int | None = None
    processes: ProcessGroup = field(default_factory=ProcessGroup)

    def __post_init__(self) -> None:
        if self.batch_size < 1:
            raise InputError(f"batch_size must be at least 1, got {self.batch_size}.")
        if self.num_workers is not None and self.num_workers < 0:
            raise InputError(f"num_workers must be at least 0, got {self.num_workers}.")

    def split_into_batches(self, indices: Sequence[int], images: ImageDataset) -> list[Sequence[int]]:
        """Split ``indices`` into batches within ``MAX_BATCH_BYTES``. An image of unbounded size is a batch."""
        batch_size = max(1, min(self.batch_size, MAX_BATCH_BYTES // images.bytes_per_image))
        if images.has_unbounded_size:
            batch_size = 1
        return [indices[start : start + batch_size] for start in range(0, len(indices), batch_size)]

    def plan_workers(self, images: ImageDataset, image_count: int, batch_size: int, sends_pixels: bool) -> WorkerCounts:
        """Choose the workers for ``image_count`` of ``images``, which return either pixels or only small results."""
        if image_count < MIN_PARALLEL_IMAGES:
            return WorkerCounts()
        bytes_per_worker = PREFETCH_FACTOR * batch_size * images.bytes_per_image
        worker_count = self._get_default_worker_count() if self.num_workers is None else self.num_workers
        worker_count = min(worker_count, math.ceil(image_count / batch_size), MAX_PREFETCH_BYTES // bytes_per_worker)
        # A forked process cannot read its parent's GPU memory.
        file = images.files[0]
        is_on_host = all(getattr(source.array, "is_cpu", True) for source in (file, file.mask) if source)
        fits_shared_memory = not sends_pixels or (
            not images.has_unbounded_size and has_shared_memory(worker_count * bytes_per_worker)
        )
        if is_fork_safe() and is_on_host and fits_shared_memory:
            return WorkerCounts(process_count=worker_count)
        return WorkerCounts(thread_count=min(worker_count, self.num_workers or MAX_DEFAULT_THREADS))

    def map_batches(
        self,
        title: str,
        function: BatchFunction,
        images: ImageDataset,
        batches: Sequence[Sequence[int]],
        computes_in_workers: bool,
    ) -> Generator[RowBatch[Array]]:
        """Yield the rows that ``function`` returns for each of the ``batches`` of ``images``, in order.

        Args:
            title: The label of the progress bar.
            function: The function that computes the rows of a stack of images.
            images: The image data set that ``batches`` index.
            batches: The indices of each batch.
            computes_in_workers: Whether the workers call ``function``, on one thread each, which is fastest on a
                CPU. Otherwise the workers only read, and this process calls ``function`` on its device.
        """
        device = self.processes.device
        image_count = sum(len(batch) for batch in batches)
        batch_size = max((len(batch) for batch in batches), default=1)
        workers = self.plan_workers(images, image_count, batch_size, sends_pixels=not computes_in_workers)
        if workers != WorkerCounts() and computes_in_workers and isinstance(function, torch.nn.Module):
            # The workers inherit the loaded Numba, which would otherwise cost each 0.5 s and additional memory.
            load_kernels()
        process_batch: Callable[[Sequence[int]], Any]
        if computes_in_workers:
            process_batch = partial(_read_and_compute_batch, function, images)
        else:
            process_batch = partial(_read_batch, images)
        worker_outputs: Generator[Any]
        if workers.process_count:
            pin_memory = not computes_in_workers and device.type == "cuda"
            worker_outputs = map_in_processes(process_batch, batches, workers.process_count, pin_memory)
        else:
            worker_outputs = map_in_threads(process_batch, batches, workers.thread_count)
        shows_progress = self.processes.shows_progress and image_count > 0 and _is_interactive_console()
        progress = ProgressBar(
            desc=title, total=image_count, unit=" images", disable=not shows_progress, mininterval=0.5
        )
        with closing(worker_outputs), progress:
            row_batches = worker_outputs if computes_in_workers else _compute_batches(function, worker_outputs, device)
            for row_batch, batch in zip(row_batches, batches, strict=True):
                progress.update(len(batch))
                yield row_batch

    def map_dataset(self, title: str, function: BatchFunction, images: ImageDataset) -> list[RowBatch[Array]]:
        """Apply ``function`` to all ``images`` in the workers of all processes, and return every batch's rows."""
        local_batches = self.processes.select_local_items(self.split_into_batches(range(len(images)), images))
        return self.processes.gather_items(
            lambda: _buffer_items(self.map_batches(title, function, images, local_batches, computes_in_workers=True))
        )

    def _get_default_worker_count(self) -> int:
        # The processes of a parallel search occupy the cores already.
        if multiprocessing.parent_process():
            return 0
        # Unlike `os`, joblib reads a container's CPU quota.
        core_count: int = max(1, joblib.cpu_count() // self.processes.local_world_size)
        if self.processes.device.type != "cpu":
            return core_count
        # Multi-process launchers overwrite the thread count, so the count is the user's limit only in a single process.
        if self.processes.local_world_size == 1:
            core_count = min(core_count, torch.get_num_threads())
        return core_count if core_count > 1 else 0


def _buffer_items[T](items: Iterable[T]) -> list[T]:
    """Return ``list(items)``, and hold the items in one buffer until the last is computed.

    Small arrays that are retained between batches keep the heap from reusing the memory of the batches' images.
    """
    buffer = io.BytesIO()
    item_count = 0
    for item in items:
        pickle.dump(item, buffer)
        item_count += 1
    buffer.seek(0)
    return [pickle.load(buffer) for _ in range(item_count)]


def _is_interactive_console() -> bool:
    """Return whether the output can redraw a line, as a terminal or a notebook can and a log file cannot."""
    return (sys.stderr is not None and sys.stderr.isatty()) or "ipykernel" in sys.modules


def _read_batch(images: ImageDataset, indices: Sequence[int]) -> tuple[RowBatch[None], ImageStacks]:
    """Return the stacks beside the batch, because a ``DataLoader`` does not pin the fields of a dataclass."""
    # In a worker process, `default_collate` stacks directly into shared memory.
    batch = images.read_batch(indices, default_collate)
    stacks, positions = batch.values
    # The regions of one image can take gigabytes, so they are cropped on demand.
    return batch.replace_values(None), ImageStacks(stacks if images.has_unbounded_size else list(stacks), positions)


def _compute_batches(
    function: BatchFunction, worker_outputs: Iterator[tuple[RowBatch[None], ImageStacks]], device: torch.device
) -> Iterator[RowBatch[Array]]:
    batches = (batch.replace_values(stacks) for batch, stacks in worker_outputs)
    if device.type == "cpu":
        return (_compute_batch(function, batch) for batch in batches)
    return compute_batches_on_device(function, batches, device)


def _compute_batch(function: BatchFunction, batch: RowBatch[ImageStacks]) -> RowBatch[Array]:
    return collect_rows(batch, [call_function(function, stack) for stack in batch.values.stacks])


def _read_and_compute_batch(function: BatchFunction, images: ImageDataset, indices: Sequence[int]) -> RowBatch[Array]:
    batch = images.read_batch(indices, torch.stack)
    try:
        return _compute_batch(function, batch)
    except InputError as error:
        raise InputError(f"{images.get_name(batch.image_indices[0])}: {error}") from error
