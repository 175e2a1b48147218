"""Kernels under multithreading and after a fork."""

import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import torchsig as ts
from tests.catalog import generate_images
from tests.kernels.support import assert_close_relative_to_max, compute_output_and_gradient, parametrize_layers
from torchsig.kernels.cpu.threads import THREAD_WAKEUP_COST, run_parallel_loop


@pytest.fixture(autouse=True)
def restore_thread_count():
    original_count = torch.get_num_threads()
    yield
    torch.set_num_threads(original_count)


def test_parallel_loop_processes_each_item_once_on_all_threads():
    torch.set_num_threads(3)
    processed_indices = []
    thread_ids = set()

    def process_range(start, stop):
        processed_indices.extend(range(start, stop))
        thread_ids.add(threading.get_ident())

    run_parallel_loop(process_range, item_count=10, item_cost=THREAD_WAKEUP_COST)
    assert sorted(processed_indices) == list(range(10))
    assert len(thread_ids) == 3


def test_parallel_loop_propagates_worker_exception():
    torch.set_num_threads(3)
    with pytest.raises(ZeroDivisionError):
        run_parallel_loop(lambda start, stop: 1 / (stop - 10), item_count=10, item_cost=THREAD_WAKEUP_COST)


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("batch_size", [1, 2, 7])
def test_hybrid_descriptor_is_independent_of_thread_count(grad_mode, batch_size):
    images = generate_images(batch_size, 200, 170)
    descriptor = ts.HybridDescriptor(codes=2).fit(images)
    mask = torch.rand(batch_size, 1, 200, 170)

    def compute_features(thread_count):
        torch.set_num_threads(thread_count)
        with grad_mode():
            return descriptor(images), descriptor(images, mask)

    assert_close(compute_features(thread_count=1), compute_features(thread_count=3), rtol=0, atol=1e-3)


def test_multithreaded_trace_depends_on_all_images():
    torch.set_num_threads(3)
    descriptor = ts.HybridDescriptor(codes=0)
    example_images, new_images = torch.rand(2, 5, 3, 20, 20)
    descriptor(example_images)
    traced_module = make_fx(descriptor)(example_images)
    assert_close(traced_module(new_images), descriptor(new_images), rtol=0, atol=1e-3)


@parametrize_layers(ts.LBPHistogram(), ts.MomentDescriptor())
def test_output_and_gradient_are_independent_of_thread_count(layer):
    images = generate_images(5, 400, 390) / 255
    torch.set_num_threads(1)
    serial_results = compute_output_and_gradient(layer, images)
    torch.set_num_threads(3)
    parallel_results = compute_output_and_gradient(layer, images)
    for actual, expected in zip(parallel_results, serial_results, strict=True):
        assert_close_relative_to_max(actual, expected, 1e-4)


def test_kernels_support_concurrent_callers():
    descriptor = ts.HermiteSignature()
    images = generate_images(8, 120, 130)
    with ThreadPoolExecutor(4) as executor:
        features = list(executor.map(descriptor, images))
    assert_close(torch.stack(features), descriptor(images))


@pytest.mark.skipif(sys.platform != "linux", reason="requires the fork start method")
@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_forked_process_does_not_deadlock():
    torch.set_num_threads(2)
    images = generate_images(16, 128, 128)
    expected = ts.HermiteInvariants()(images)
    process = multiprocessing.get_context("fork").Process(
        target=lambda: assert_close(ts.HermiteInvariants()(images), expected)
    )
    process.start()
    process.join(timeout=60)
    process.kill()
    assert process.exitcode == 0
