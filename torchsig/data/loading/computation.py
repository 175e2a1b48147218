"""Computing the rows of decoded batches, on the host or on an accelerator."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchsig.data.images.batches import DescriptorInput, ImageStacks, RowBatch
from torchsig.errors import InputError
from torchsig.option_names import format_option
from torchsig.types import Array

# Maps a stack of images, and optionally a stack of masks, to one row per image.
BatchFunction = Callable[..., Tensor | Array]

# A GPU needs about this many values in a call, which is 256 RGB images of 224×224, to amortize the launch overhead.
WINDOW_VALUE_COUNT = 256 * 3 * 224 * 224
# Bounds the rows that are lost in an interruption if the images are small.
MAX_WINDOW_BATCH_COUNT = 16


@dataclass
class _Window:
    """Consecutive ``stacks``, and the batches whose last stack is among them or precedes them."""

    stacks: list[DescriptorInput] = field(default_factory=list)
    completed_batches: list[RowBatch[ImageStacks]] = field(default_factory=list)
    value_count: int = 0


class _MergedResult(NamedTuple):
    """The rows of the stacks at ``stack_indices`` of a window, in consecutive parts."""

    stack_indices: list[int]
    row_parts: list[Tensor | Array]


def call_function(function: BatchFunction, stack: DescriptorInput) -> Tensor | Array:
    """Return the rows of ``stack``, without a gradient."""
    # Grad mode is thread-local.
    with torch.no_grad():
        return function(*stack.arguments)


def collect_rows(batch: RowBatch[ImageStacks], stack_results: list[Tensor | Array]) -> RowBatch[Array]:
    """Concatenate the result of each stack of ``batch``, and restore the order of the rows."""
    arrays = [_convert_to_array(result) for result in stack_results]
    rows = np.concatenate(arrays)[np.argsort(batch.values.positions)] if arrays else np.empty(0)
    return batch.replace_values(rows)


def compute_batches_on_device(
    function: BatchFunction, batches: Iterable[RowBatch[ImageStacks]], device: torch.device
) -> Iterator[RowBatch[Array]]:
    """Yield the rows of each batch, computed in windows of consecutive stacks.

    The stacks of one shape in a window are one call, whichever batches they belong to. A window is read and uploaded
    while the device computes the previous one, so the device holds the pixels of two windows at most.

    Raises:
        InputError: If the device has too little memory for one image.
    """
    pending_results: deque[Tensor | Array] = deque()
    try:
        for window, stack_results in _compute_windows(function, _split_into_windows(batches), device):
            pending_results += stack_results
            for batch in window.completed_batches:
                batch_results = []
                missing_row_count = len(batch.values.positions)
                while missing_row_count:
                    batch_results.append(pending_results.popleft())
                    missing_row_count -= len(batch_results[-1])
                yield collect_rows(batch, batch_results)
    except torch.OutOfMemoryError:
        raise InputError(
            f"The device {device} has too little free memory. Lower {format_option('data.image_size')}, split large "
            f"images with {format_option('data.tile')}, or pass {format_option('trainer.accelerator', 'cpu')}."
        ) from None


def _split_into_windows(batches: Iterable[RowBatch[ImageStacks]]) -> Iterator[_Window]:
    window = _Window()
    for batch in batches:
        for stack in batch.values.stacks:
            if window.stacks and window.value_count + stack.image.numel() > WINDOW_VALUE_COUNT:
                yield window
                window = _Window()
            window.stacks.append(stack)
            window.value_count += stack.image.numel()
        window.completed_batches.append(batch)
        if len(window.completed_batches) == MAX_WINDOW_BATCH_COUNT:
            yield window
            window = _Window()
    yield window


def _compute_windows(
    function: BatchFunction, windows: Iterable[_Window], device: torch.device
) -> Iterator[tuple[_Window, list[Array]]]:
    """Yield each window with the rows of its stacks, after the computation of the next window has started."""
    copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
    previous_window = _Window()
    previous_results: list[_MergedResult] = []
    for window in windows:
        stacks = [stack.map_tensors(partial(_upload_tensor, device, copy_stream)) for stack in window.stacks]
        previous_rows = _download_rows(previous_window, previous_results)
        if copy_stream:
            torch.cuda.current_stream(device).wait_stream(copy_stream)
        previous_results = _compute_merged_stacks(function, stacks)
        del stacks
        yield previous_window, previous_rows
        previous_window = window
    yield previous_window, _download_rows(previous_window, previous_results)


def _compute_merged_stacks(function: BatchFunction, stacks: list[DescriptorInput]) -> list[_MergedResult]:
    indices_by_layout: defaultdict[object, list[int]] = defaultdict(list)
    for index, (images, masks) in enumerate(stacks):
        indices_by_layout[images.shape[1:], images.dtype, masks is None].append(index)
    results = []
    for indices in indices_by_layout.values():
        argument_parts = zip(*(stacks[index].arguments for index in indices), strict=True)
        merged_stack = DescriptorInput(*(torch.cat(parts) if len(parts) > 1 else parts[0] for parts in argument_parts))
        results.append(_MergedResult(indices, _call_within_memory(function, merged_stack)))
    return results


def _call_within_memory(function: BatchFunction, stack: DescriptorInput) -> list[Tensor | Array]:
    """Return the rows of ``stack`` in consecutive parts, which are halved while the device runs out of memory."""
    row_count = len(stack.image)
    try:
        return [call_function(function, stack)]
    except torch.OutOfMemoryError:
        if row_count == 1:
            raise
    # The traceback references the intermediate tensors, so the retry follows the `except` block.
    halves = (slice(row_count // 2), slice(row_count // 2, None))
    return [part for rows in halves for part in _call_within_memory(function, stack.map_tensors(itemgetter(rows)))]


def _download_rows(window: _Window, results: list[_MergedResult]) -> list[Array]:
    """Copy ``results`` to the host, and return the rows of each stack of ``window``."""
    rows_by_stack: dict[int, Array] = {}
    for stack_indices, row_parts in results:
        rows = np.concatenate([_convert_to_array(part) for part in row_parts])
        boundaries = np.cumsum([len(window.stacks[index].image) for index in stack_indices[:-1]], dtype=np.int64)
        rows_by_stack.update(zip(stack_indices, np.split(rows, boundaries), strict=True))
    return [rows_by_stack[index] for index in range(len(window.stacks))]


def _convert_to_array(rows: Tensor | Array) -> Array:
    return rows.cpu().numpy() if isinstance(rows, Tensor) else rows


def _upload_tensor(device: torch.device, copy_stream: torch.cuda.Stream | None, host_tensor: Tensor) -> Tensor:
    if copy_stream is None or not host_tensor.is_cpu:
        return host_tensor.to(device)
    with torch.cuda.stream(copy_stream):
        # A tensor from a worker process is pinned already, and is not copied again.
        device_tensor = host_tensor.pin_memory().to(device, non_blocking=True)
    device_tensor.record_stream(torch.cuda.current_stream(device))
    return device_tensor
