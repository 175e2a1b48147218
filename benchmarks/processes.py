"""The wall time and peak memory of a subprocess. Requires Linux."""

import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_SAMPLING_INTERVAL_SECONDS = 0.1


class ProcessMeasurement(NamedTuple):
    """The wall time, and the peak of the proportional set size (PSS) summed over the process tree."""

    seconds: float
    megabytes: float


def measure_process(
    command: Sequence[str], environment: Mapping[str, str] | None = None, working_directory: Path | None = None
) -> ProcessMeasurement:
    """Run ``command`` with its output captured.

    Raises:
        subprocess.CalledProcessError: If the exit status is not 0. Its ``stderr`` is that of the command.
    """
    stop_event = threading.Event()
    start_time = time.perf_counter()
    with (
        subprocess.Popen(
            command, env=environment, cwd=working_directory, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        ) as process,
        ThreadPoolExecutor(1) as executor,
    ):
        # Sampling in a thread keeps the sampling interval out of the wall time.
        peak_future = executor.submit(_sample_peak_memory, psutil.Process(process.pid), stop_event)
        try:
            _, stderr = process.communicate()
            seconds = time.perf_counter() - start_time
        finally:
            stop_event.set()
    if process.returncode != 0:
        error = subprocess.CalledProcessError(process.returncode, command, stderr=stderr.decode(errors="replace"))
        error.add_note(error.stderr)
        raise error
    return ProcessMeasurement(seconds, peak_future.result() / 1e6)


def _sample_peak_memory(root_process: psutil.Process, stop_event: threading.Event) -> int:
    """Return the peak PSS in bytes, which counts a page that forked workers share only once."""
    peak_bytes = 0
    while not stop_event.wait(_SAMPLING_INTERVAL_SECONDS):
        # A worker may exit between the listing and the reading.
        with suppress(psutil.Error):
            processes = [root_process, *root_process.children(recursive=True)]
            peak_bytes = max(peak_bytes, sum(process.memory_full_info().pss for process in processes))
    return peak_bytes
