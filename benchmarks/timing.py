"""The wall time and peak memory of a function call, and sample images to measure it on. Requires Linux."""

import ctypes
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import skimage.data
import torch
from PIL import Image

# A virtual machine is often ten times slower to map new pages beyond this size, so such calls are repeated more often.
_LARGE_ALLOCATION_BYTES = 30e6
_SAMPLE_IMAGE_NAMES = ("immunohistochemistry", "astronaut", "coffee", "chelsea")

type ResultRow = dict[str, object]


class Measurement(NamedTuple):
    """The minimum wall time of a call, and its peak memory above the level before it."""

    seconds: float
    megabytes: float

    def divide_time(self, divisor: int) -> Measurement:
        return Measurement(self.seconds / divisor, self.megabytes)


class BatchCall(NamedTuple):
    """A function without arguments, and the number of images that it processes."""

    function: Callable[[], object]
    image_count: int


def create_sample_arrays(count: int, height: int, width: int) -> np.ndarray:
    """Return distinct crops of scikit-image's RGB images as ``uint8`` ``(count, height, width, 3)``."""
    source_images = [
        Image.fromarray(getattr(skimage.data, name)()).resize((width + 64, height + 64))
        for name in _SAMPLE_IMAGE_NAMES[:count]
    ]
    crops = []
    for index in range(count):
        left, top = index % 64, index % 61
        source_image = source_images[index % len(source_images)]
        crops.append(np.asarray(source_image.crop((left, top, left + width, top + height))))
    return np.stack(crops)


def convert_to_tensor(arrays: np.ndarray) -> torch.Tensor:
    """Convert ``(N, H, W, C)`` arrays to a contiguous ``(N, C, H, W)`` tensor."""
    return torch.from_numpy(arrays).permute(0, 3, 1, 2).contiguous()


def measure_call(function: Callable[[], object], device: str = "cpu", min_seconds: float = 0.15) -> Measurement:
    """Call ``function`` repeatedly for at least ``min_seconds``. The caller must warm it up."""
    is_cuda = device.startswith("cuda")
    initial_bytes = _reset_peak_memory(is_cuda)
    durations: list[float] = []

    def has_enough_repetitions() -> bool:
        total_seconds = sum(durations)
        if not is_cuda and _get_peak_memory(is_cuda) - initial_bytes > _LARGE_ALLOCATION_BYTES:
            min_repetitions = 3 if total_seconds < 10 else 2
            return len(durations) >= min_repetitions and total_seconds > 1
        return len(durations) >= 3 or total_seconds > 1

    while sum(durations) < min_seconds or not has_enough_repetitions():
        start_time = time.perf_counter()
        function()
        if is_cuda:
            torch.cuda.synchronize()
        durations.append(time.perf_counter() - start_time)
    return Measurement(min(durations), (_get_peak_memory(is_cuda) - initial_bytes) / 1e6)


def time_interleaved_calls(
    calls_by_name: Mapping[str, BatchCall], device: str, round_count: int = 8
) -> dict[str, float]:
    """Return the minimum seconds per image of each call. Interleaving exposes all calls to the same background load."""
    for call in calls_by_name.values():
        call.function()
    durations: dict[str, list[float]] = {name: [] for name in calls_by_name}
    for _ in range(round_count):
        for name, call in calls_by_name.items():
            durations[name].append(measure_call(call.function, device).seconds / call.image_count)
    return {name: min(seconds) for name, seconds in durations.items()}


def _get_peak_memory(is_cuda: bool) -> int:
    return torch.cuda.max_memory_allocated() if is_cuda else _read_status_bytes("VmHWM")


def _reset_peak_memory(is_cuda: bool) -> int:
    """Reset the peak to the current memory usage, and return that in bytes."""
    if is_cuda:
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        return torch.cuda.memory_allocated()
    # Release freed memory to the operating system, then reset VmHWM.
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return _read_status_bytes("VmRSS")


def _read_status_bytes(field: str) -> int:
    kibibytes = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]
    return 1024 * int(kibibytes)
