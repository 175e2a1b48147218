"""Running ``compute_shards`` in this process, in the ranks of a Trainer, or on an executor."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Executor, Future
from dataclasses import replace
from functools import partial
from itertools import islice

import torch

from torchsig.data.extraction.shards import PendingImage, Shard, ShardOptions, ShardResult, compute_shards
from torchsig.data.features.extraction import split_into_shards
from torchsig.data.files import ImageFile
from torchsig.data.loading.loader import BatchLoader
from torchsig.data.loading.processes import ProcessGroup
from torchsig.data.storage.blocks import use_sequential_access
from torchsig.data.storage.paths import make_absolute

# An executor does not state its number of workers. These limits on the unfinished tasks bound the caller's memory.
MAX_PENDING_TASKS = 256
MAX_PENDING_LARGE_TASKS = 16
_MIN_TASKS_PER_WINDOW = 16


def run_in_processes(
    options: ShardOptions, windows: Iterable[Sequence[PendingImage]], loader: BatchLoader
) -> Generator[ShardResult]:
    """Divide the shards of each of ``windows`` among the processes of ``loader``, and yield all results in each."""
    processes = loader.processes
    for window in windows:
        shards = _split_window(window, options, processes.world_size)
        local_results = compute_shards(options, processes.select_local_items(shards), loader)
        while results := processes.gather_items(partial(islice, local_results, 1)):
            yield from results


def run_on_executor(
    options: ShardOptions,
    windows: Iterable[Sequence[PendingImage]],
    executor: Executor,
    batch_size: int,
    allows_gpu: bool,
    max_pending_count: int,
) -> Generator[ShardResult]:
    """Submit a task for each shard of each of ``windows``, and yield the results in order."""
    shards = (
        [image._replace(file=_detach_file(image.file)) for image in shard]
        for window in windows
        for shard in _split_window(window, options, _MIN_TASKS_PER_WINDOW)
    )
    return map_on_executor(executor, max_pending_count, partial(_run_task, options, batch_size, allows_gpu), shards)


def map_on_executor[Item, Result](
    executor: Executor, max_pending_count: int, function: Callable[[Item], Result], items: Iterable[Item]
) -> Generator[Result]:
    """Like ``Executor.map`` with a ``buffersize``, which Dask's executor does not accept."""
    futures: deque[Future[Result]] = deque()
    try:
        for item in items:
            # Dask would search the arguments of `submit` for its own task syntax.
            futures.append(executor.submit(_call_function, partial(function, item)))
            while futures and (len(futures) >= max_pending_count or futures[0].done()):
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        for future in futures:
            future.cancel()


def _call_function[Result](function: Callable[[], Result]) -> Result:
    return function()


def _run_task(options: ShardOptions, batch_size: int, allows_gpu: bool, shard: Shard) -> ShardResult:
    """Compute ``shard`` in the calling thread, on this worker's default GPU if it has one."""
    device = torch.device("cuda" if allows_gpu and torch.cuda.is_available() else "cpu")
    with use_sequential_access():
        (result,) = compute_shards(options, [shard], BatchLoader(batch_size, 0, ProcessGroup(device)))
    return result


def _split_window(window: Sequence[PendingImage], options: ShardOptions, min_shard_count: int) -> list[Shard]:
    # An image may have any number of objects or tiles, so each image is a separate shard.
    if options.preprocess.cuts_frames:
        min_shard_count = len(window)
    return [window[indices[0] : indices[-1] + 1] for indices in split_into_shards(range(len(window)), min_shard_count)]


def _detach_file(file: ImageFile) -> ImageFile:
    """Return ``file`` for a worker with another working directory, and without the listing of all other files."""
    channel_files = file.channel_files and {name: make_absolute(path) for name, path in file.channel_files.items()}
    mask = file.mask and _detach_file(file.mask)
    return replace(file, path=make_absolute(file.path), channel_files=channel_files, mask=mask, listing=None)
