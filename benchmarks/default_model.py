"""The default model's latency compared with ResNet-18, and its cost on a large image and with many classes."""

import time
from collections.abc import Iterator
from functools import partial

import torch

import torchsig
from benchmarks.peers import CASES
from benchmarks.timing import (
    BatchCall,
    ResultRow,
    convert_to_tensor,
    create_sample_arrays,
    measure_call,
    time_interleaved_calls,
)

IMAGE_SIZE = 224


def _create_images(count: int, height: int = IMAGE_SIZE, width: int = IMAGE_SIZE) -> torch.Tensor:
    return convert_to_tensor(create_sample_arrays(count, height, width))


def _time_models(images: torch.Tensor, models_by_name: dict[str, torch.nn.Module]) -> dict[str, float]:
    """Return the seconds per image of each of ``models_by_name`` and of each ResNet-18 variant."""
    calls = {}
    for name, model in models_by_name.items():
        inputs = images[:, :1] if name == "gray" else images
        calls[name] = BatchCall(partial(model, inputs), len(inputs))
    # On a CPU, ResNet-18 is faster per image on a small batch.
    resnet_inputs = images[:16] if images.is_cpu else images
    for name, build_resnet in CASES["HybridDescriptor"].batch_peers.items():
        if images.is_cpu or "onnxruntime" not in name:
            calls[name] = BatchCall(partial(build_resnet(IMAGE_SIZE, IMAGE_SIZE), resnet_inputs), len(resnet_inputs))
    return time_interleaved_calls(calls, str(images.device))


@torch.no_grad()
def measure_latency(device: str, thread_counts: list[int]) -> Iterator[ResultRow]:
    """Yield the milliseconds per 224×224 image for each thread count and batch size."""
    images = _create_images(64 if device == "cpu" else 256).to(device)
    rgb_descriptor = torchsig.HybridDescriptor().to(device).fit(images[:16])
    gray_descriptor = torchsig.HybridDescriptor().to(device).fit(images[:16, :1])
    head = torchsig.RBFHead(rgb_descriptor.out_features, 7).to(device)
    models = {
        "descriptor": rgb_descriptor,
        "with its head": torch.nn.Sequential(rgb_descriptor, head),
        "gray": gray_descriptor,
    }
    for thread_count in thread_counts:
        torch.set_num_threads(thread_count)
        for batch in (images, images[:1]):
            durations = _time_models(batch, models)
            min_resnet_seconds = min(seconds for name, seconds in durations.items() if name not in models)
            milliseconds = {name: 1e3 * seconds for name, seconds in durations.items()}
            speedup = min_resnet_seconds / durations["descriptor"]
            yield {"threads": thread_count, "batch": len(batch), **milliseconds, "speedup": speedup}


@torch.no_grad()
def measure_large_inputs() -> Iterator[ResultRow]:
    """Yield the time and memory for a 24-megapixel image, and the time to fit the head on 1,000 classes."""
    descriptor = torchsig.HybridDescriptor().fit(_create_images(16))
    measurement = measure_call(partial(descriptor, _create_images(1, 4000, 6000)))
    yield {"metric": "Seconds for 24 megapixels", "value": measurement.seconds}
    yield {"metric": "Additional MB for 24 megapixels", "value": measurement.megabytes}

    labels = torch.arange(5000) % 1000
    class_means = torch.randn(1000, descriptor.out_features)
    features = class_means[labels] + torch.randn(len(labels), descriptor.out_features)
    start_time = time.perf_counter()
    torchsig.RBFHead().fit(features, labels, blocks=descriptor.feature_blocks)
    yield {"metric": "Seconds to fit the head on 1,000 classes of 5", "value": time.perf_counter() - start_time}
