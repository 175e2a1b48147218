"""Forward and backward passes of every layer and its peers, over image sizes, batch sizes, dtypes and threads."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from benchmarks.peers import CASES, BenchmarkCase
from benchmarks.timing import Measurement, ResultRow, convert_to_tensor, create_sample_arrays, measure_call

IMAGE_SHAPES = {"64": (64, 64), "224": (224, 224), "320": (320, 320), "600x450": (450, 600), "1024": (1024, 1024)}
BATCH_SIZE = 64
# A peer's batch is truncated to this pixel count so that it fits in memory. On a GPU the limit is 16 times higher.
MAX_PEER_PIXELS = 1 << 19
MAX_PTLBP_PIXELS = 320 * 320
MIN_MEASUREMENT_SECONDS = 0.05
# A peer that takes single images processes as much of a batch as fits in this time.
MAX_PEER_LOOP_SECONDS = 0.3


class PassResult(NamedTuple):
    """The measurement of a library's ``forward`` or ``backward`` pass, with the time per image."""

    library: str
    direction: str
    measurement: Measurement


class ImagePeerResult(NamedTuple):
    """The measurements of a peer on one image and in a loop over a batch, both with the time per image."""

    library: str
    single_image: Measurement
    batch_loop: Measurement


def measure_layers(
    layer_names: Sequence[str], size_names: Sequence[str], thread_counts: Sequence[int], device: str
) -> Iterator[ResultRow]:
    """Yield a row for each measurement, in milliseconds per image. On a GPU the only peer is ResNet-18."""
    warnings.filterwarnings("ignore", "Applying `local_binary_pattern`")
    for layer_name, size_name in product(layer_names, size_names):
        case = CASES[layer_name]
        uint8_arrays = create_sample_arrays(BATCH_SIZE, *IMAGE_SHAPES[size_name])
        module = case.build_module().to(device)
        for dtype in ("uint8", "float"):
            arrays = uint8_arrays if dtype == "uint8" else uint8_arrays / np.float32(255)
            for row in _measure_case(case, module, arrays, thread_counts, device):
                yield {"layer": layer_name, "size": size_name, "dtype": dtype, **row}


def _measure_case(
    case: BenchmarkCase, module: torch.nn.Module, arrays: np.ndarray, thread_counts: Sequence[int], device: str
) -> Iterator[ResultRow]:
    images = convert_to_tensor(arrays).to(device)
    image_peer_results = _measure_image_peers(case, arrays) if device == "cpu" else []
    max_backward_pixels = case.max_backward_pixels if images.is_floating_point() else None
    for thread_count, batch_size in product(thread_counts, (1, BATCH_SIZE)):
        torch.set_num_threads(thread_count)
        results = []
        for peer in image_peer_results:
            # A loop over images is assumed to scale linearly with the thread count.
            measurement = (
                peer.single_image if batch_size == 1 else peer.batch_loop.divide_time(min(thread_count, batch_size))
            )
            results.append(PassResult(peer.library, "forward", measurement))
        results += _measure_passes("torchsig", module, images[:batch_size], device, max_backward_pixels)
        results += _measure_batch_peers(case, images[:batch_size], device)
        for result in results:
            yield {
                "threads": thread_count,
                "batch": batch_size,
                "library": result.library,
                "pass": result.direction,
                "ms": 1e3 * result.measurement.seconds,
                "MB": result.measurement.megabytes,
            }


def _measure_image_peers(case: BenchmarkCase, arrays: np.ndarray) -> list[ImagePeerResult]:
    results = []
    for library, build_peer in case.image_peers.items():
        run_peer = build_peer(*arrays.shape[1:3])
        single_image = measure_call(partial(run_peer, arrays[0]), min_seconds=MIN_MEASUREMENT_SECONDS)
        image_count = min(BATCH_SIZE, int(MAX_PEER_LOOP_SECONDS / single_image.seconds))
        batch_loop = single_image
        if image_count > 1:
            run_loop = partial(_apply_to_each_image, run_peer, arrays[:image_count])
            batch_loop = measure_call(run_loop, min_seconds=MIN_MEASUREMENT_SECONDS).divide_time(image_count)
        results.append(ImagePeerResult(library, single_image, batch_loop))
    return results


def _apply_to_each_image(function: Callable[[np.ndarray], object], arrays: np.ndarray) -> list[object]:
    # The outputs stay in memory together, like those of a batch.
    return [function(array) for array in arrays]


def _measure_batch_peers(case: BenchmarkCase, images: Tensor, device: str) -> list[PassResult]:
    height, width = images.shape[2:]
    results = []
    for library, build_peer in case.batch_peers.items():
        is_ptlbp = library == "ptlbp"
        if (device != "cpu" and library != "ResNet-18") or (is_ptlbp and height * width > MAX_PTLBP_PIXELS):
            continue
        batch = _truncate_batch(images, MAX_PTLBP_PIXELS if is_ptlbp else MAX_PEER_PIXELS)
        max_backward_pixels = MAX_PTLBP_PIXELS if is_ptlbp and images.is_floating_point() else None
        results += _measure_passes(library, build_peer(height, width), batch, device, max_backward_pixels)
    return results


def _truncate_batch(images: Tensor, max_cpu_pixels: int) -> Tensor:
    max_pixels = max_cpu_pixels if images.is_cpu else 16 * max_cpu_pixels
    return images[: max(1, max_pixels // images[0, 0].numel())]


def _measure_passes(
    library: str, module: Callable, images: Tensor, device: str, max_backward_pixels: int | None
) -> list[PassResult]:
    """Measure the forward pass, and also forward plus backward unless ``max_backward_pixels`` is None."""
    with torch.no_grad():
        results = [PassResult(library, "forward", _measure_per_image(module, images, device))]
    if max_backward_pixels is not None:
        batch = _truncate_batch(images, max_backward_pixels)
        measurement = _measure_per_image(partial(_run_forward_and_backward, module), batch, device)
        results.append(PassResult(library, "backward", measurement))
    return results


def _measure_per_image(function: Callable[[Tensor], object], batch: Tensor, device: str) -> Measurement:
    warm_up_batch = batch[:1] if batch.is_cpu else batch
    function(warm_up_batch)
    return measure_call(partial(function, batch), device, MIN_MEASUREMENT_SECONDS).divide_time(len(batch))


def _run_forward_and_backward(module: Callable[[Tensor], Tensor], images: Tensor) -> None:
    output = module(images.detach().requires_grad_())
    output.backward(torch.linspace(0, 1, output.shape[-1], device=output.device).expand_as(output))
