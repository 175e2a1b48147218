import multiprocessing
import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
import torch
from PIL import Image

from torchsig import InputError, Preprocess
from torchsig.data.files import find_images
from torchsig.data.images.dataset import ImageDataset
from torchsig.data.loading import loader as loader_module
from torchsig.data.loading import workers
from torchsig.data.loading.loader import (
    MAX_BATCH_BYTES,
    MAX_PREFETCH_BYTES,
    MIN_PARALLEL_IMAGES,
    BatchLoader,
    WorkerCounts,
)
from torchsig.data.loading.processes import CPU, ProcessGroup

IMAGE_COUNT = MIN_PARALLEL_IMAGES
UNREADABLE_INDICES = [7, *range(10, 15)]
BATCHES = [range(start, min(start + 5, IMAGE_COUNT)) for start in range(0, IMAGE_COUNT, 5)]
# None computes in the workers.
DEVICES = [None, CPU, torch.device("cuda")] if torch.cuda.is_available() else [None, CPU]


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Constant images of three sizes, whose gray level is their index."""
    directory = tmp_path_factory.mktemp("constant")
    for index in range(IMAGE_COUNT):
        Image.new("L", (4 + index % 3, 4), index).save(directory / f"{index:02}.png")
    for index in UNREADABLE_INDICES:
        (directory / f"{index:02}.png").write_bytes(b"")
    return ImageDataset(find_images(directory), Preprocess(resize="native"))


@pytest.fixture(params=["processes", "threads"])
def worker_type(request, monkeypatch):
    if request.param == "processes" and sys.platform != "linux":
        pytest.skip("workers are forked only on Linux")
    monkeypatch.setattr(loader_module, "is_fork_safe", lambda: request.param == "processes")
    return request.param


@pytest.fixture
def forking_environment(monkeypatch):
    monkeypatch.setattr(loader_module, "is_fork_safe", lambda: True)
    monkeypatch.setattr(loader_module, "has_shared_memory", lambda byte_count: True)


def get_first_pixels(stack):
    return stack[:, 0, 0, 0]


@pytest.mark.parametrize("device", DEVICES, ids=str)
@pytest.mark.parametrize("worker_count", [0, 2])
@pytest.mark.parametrize("resize", ["whole", "native"])
def test_map_batches_preserves_order_with_mixed_sizes_and_failures(resize, device, worker_count, worker_type, images):
    images = ImageDataset(images.files, Preprocess(16, resize))
    loader = BatchLoader(5, worker_count, ProcessGroup(device or CPU))
    batches = list(loader.map_batches("", get_first_pixels, images, BATCHES, computes_in_workers=device is None))
    readable_indices = [index for index in range(IMAGE_COUNT) if index not in UNREADABLE_INDICES]
    assert [index for batch in batches for index in batch.failures] == UNREADABLE_INDICES
    assert [index for batch in batches for index in batch.image_indices] == readable_indices
    assert np.concatenate([batch.values for batch in batches]).tolist() == readable_indices


def test_input_error_in_worker_names_image_without_traceback(worker_type, images):
    def raise_input_error(stack):
        raise InputError("too small")

    with pytest.raises(InputError, match=r"^00\.png: too small$"):
        list(BatchLoader(5, 2).map_batches("", raise_input_error, images, BATCHES, computes_in_workers=True))


def test_workers_run_concurrently_with_one_intra_op_thread_and_no_gradient(worker_type, images):
    barrier = (multiprocessing.get_context("fork") if worker_type == "processes" else threading).Barrier(2)
    started_workers = set()

    def report_worker_state(stack):
        worker_id = threading.get_native_id()
        if worker_id not in started_workers:
            started_workers.add(worker_id)
            barrier.wait(timeout=30)
        return np.array([[worker_id, os.getpid(), torch.get_num_threads(), torch.is_grad_enabled()]] * len(stack))

    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        batches = BatchLoader(32, 2).map_batches("", report_worker_state, images, [range(32), range(32, 64)], True)
        states = np.concatenate([batch.values for batch in batches])
        with ThreadPoolExecutor(1) as executor:
            assert torch.get_num_threads() == executor.submit(torch.get_num_threads).result() == 3
    finally:
        torch.set_num_threads(original_thread_count)
    worker_ids, process_ids, thread_counts, grad_modes = (set(column) for column in states.T)
    assert len(worker_ids) == 2
    assert (process_ids == {os.getpid()}) == (worker_type == "threads")
    assert thread_counts == {1}
    assert grad_modes == {0}


def test_keyboard_interrupt_stops_workers(worker_type, images):
    initial_children = set(multiprocessing.active_children())
    batches = BatchLoader(5, 2).map_batches("", get_first_pixels, images, BATCHES, computes_in_workers=True)
    next(batches)
    with pytest.raises(KeyboardInterrupt):
        batches.throw(KeyboardInterrupt)
    assert set(multiprocessing.active_children()) <= initial_children
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("torchsig")]


def test_map_in_threads_bounds_prefetching():
    items = iter(range(1000))
    assert next(workers.map_in_threads(str, items, 2)) == "0"
    assert next(items) <= 2 * workers.PREFETCH_FACTOR + 1


@pytest.mark.parametrize(
    ("device", "local_world_size", "thread_count", "expected_count"),
    [("cpu", 1, 64, 8), ("cpu", 1, 1, 0), ("cpu", 2, 1, 4), ("cpu", 8, 1, 0), ("cuda", 1, 1, 8), ("cuda", 8, 1, 1)],
)
def test_default_worker_count_divides_usable_cores(
    device, local_world_size, thread_count, expected_count, images, forking_environment, monkeypatch
):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 8)
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    monkeypatch.setattr(multiprocessing, "parent_process", lambda: None)
    loader = BatchLoader(5, None, ProcessGroup(torch.device(device), local_world_size=local_world_size))
    resized_images = ImageDataset(images.files, Preprocess(16))
    assert loader.plan_workers(resized_images, 64, 5, device == "cuda") == WorkerCounts(process_count=expected_count)


def test_pixels_of_unbounded_size_are_not_sent_through_shared_memory(images, forking_environment):
    assert BatchLoader(5, 2).plan_workers(images, 64, 5, sends_pixels=True) == WorkerCounts(thread_count=2)
    assert BatchLoader(5, 2).plan_workers(images, 64, 5, sends_pixels=False) == WorkerCounts(process_count=2)


def test_threads_read_pixels_without_shared_memory(images, forking_environment, monkeypatch):
    monkeypatch.setattr(loader_module, "has_shared_memory", lambda byte_count: False)
    assert BatchLoader(5, 2).plan_workers(images, 64, 5, sends_pixels=True) == WorkerCounts(thread_count=2)
    assert BatchLoader(5, 2).plan_workers(images, 64, 5, sends_pixels=False) == WorkerCounts(process_count=2)


def test_fork_is_unsafe_with_a_second_non_daemon_thread():
    with ThreadPoolExecutor(1) as executor:
        assert not executor.submit(workers.is_fork_safe).result()
        assert not workers.is_fork_safe()


@pytest.mark.parametrize("image_size", [224, 1024, 4096, 8192])
def test_large_image_size_reduces_batch_size_and_worker_count(image_size, images, forking_environment):
    resized_images = ImageDataset(images.files, Preprocess(image_size))
    loader = BatchLoader(64, 64)
    batches = loader.split_into_batches(range(10_000), resized_images)
    batch_size = len(batches[0])
    batch_bytes = batch_size * 3 * image_size**2
    assert (batch_size == 64) == (image_size == 224)
    assert batch_size == 1 or batch_bytes <= MAX_BATCH_BYTES
    process_count = loader.plan_workers(resized_images, 10_000, batch_size, sends_pixels=True).process_count
    assert 0 < process_count * workers.PREFETCH_FACTOR * batch_bytes <= MAX_PREFETCH_BYTES


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_bar_is_shown_only_in_a_terminal(images, capsys, monkeypatch, is_terminal):
    monkeypatch.setattr("sys.stderr.isatty", lambda: is_terminal)
    loader = BatchLoader(4, 0, ProcessGroup(shows_progress=True))
    list(loader.map_batches("Reading", torch.clone, images, [[0]], computes_in_workers=True))
    assert ("\r" in capsys.readouterr().err) == is_terminal
