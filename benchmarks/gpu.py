"""The default descriptor, the layers and ``extract`` on a CUDA device: ``python -m benchmarks.gpu``."""

import argparse
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor

import torchsig
from benchmarks.interfaces import write_jpegs
from benchmarks.peers import CASES, build_resnet18
from benchmarks.speed import print_section, record_rows
from benchmarks.timing import BatchCall, ResultRow, convert_to_tensor, create_sample_arrays, time_interleaved_calls
from torchsig.data.files import find_images
from torchsig.data.images.dataset import ImageDataset
from torchsig.data.loading.loader import BatchLoader
from torchsig.functional.primitives import operators

PARTS = ("default", "layers", "files", "compiled")
IMAGE_SIZE = 224
LAYER_NAMES = (
    "HermiteTransform",
    "HermiteInvariants",
    "FFTMagnitude",
    "LogPolar",
    "MellinMagnitude",
    "HilbertRingPool",
    "LBPHistogram",
    "QuaternionMoments(20, 20)",
)
FILES_PER_CORE = 2048


def select_backend(function: Callable[..., object], uses_triton: bool) -> Callable[..., object]:
    """Return ``function`` with the Triton kernels enabled or disabled."""
    return patch.object(operators, "_triton_enabled", uses_triton)(function)


def capture_graph(function: Callable[[], object]) -> Callable[[], None]:
    """Record the launches of ``function`` as a CUDA graph, and return the function that replays them."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        function()
    return graph.replay


def time_functions(functions: dict[str, Callable[[], object]], images: Tensor) -> dict[str, float]:
    """Return the seconds for each image of each of ``functions``, which process ``images``."""
    calls = {name: BatchCall(function, len(images)) for name, function in functions.items()}
    return time_interleaved_calls(calls, str(images.device), round_count=3)


@torch.no_grad()
def measure_default_descriptor(images: Tensor, includes_compiled: bool) -> Iterator[ResultRow]:
    """Yield the rate of each way to run the descriptor, over that of the fastest way to run ResNet-18 in bfloat16."""
    descriptor = torchsig.HybridDescriptor().to(images.device).fit(images[:16])
    resnet = build_resnet18(IMAGE_SIZE, IMAGE_SIZE, torch.bfloat16)
    functions = {
        "ResNet-18": partial(resnet, images),
        "torch": partial(select_backend(descriptor, uses_triton=False), images),
        "Triton": partial(select_backend(descriptor, uses_triton=True), images),
    }
    if includes_compiled:
        resnet(images)
        functions["ResNet-18, compiled"] = partial(torch.compile(resnet), images)
        functions["compiled"] = partial(torch.compile(descriptor), images)
    first_call_seconds = {name: _time_single_call(function) for name, function in functions.items()}
    if images.is_cuda:
        functions |= {f"{name}, CUDA graph": capture_graph(function) for name, function in functions.items()}
    durations = time_functions(functions, images)
    resnet_seconds = min(seconds for name, seconds in durations.items() if name.startswith("ResNet-18"))
    for name, seconds in durations.items():
        yield {
            "mode": name,
            "images/s": 1 / seconds,
            "rate relative to ResNet-18": resnet_seconds / seconds,
            "first call, s": first_call_seconds.get(name),
        }


def measure_layers(images: Tensor) -> Iterator[ResultRow]:
    """Yield each layer's speedup by Triton, and its rate over that of copying its inputs and outputs."""
    inputs = images / 255
    buffer = torch.empty_like(inputs)
    (copy_seconds,) = time_functions({"copy": partial(buffer.copy_, inputs)}, inputs).values()
    seconds_per_value = copy_seconds / (2 * inputs[0].numel())
    for layer_name in LAYER_NAMES:
        layer = CASES[layer_name].build_module().to(images.device)
        grad_output = torch.rand_like(layer(inputs))
        value_count = inputs[0].numel() + grad_output[0].numel()
        passes = {
            "forward": (partial(layer, inputs), value_count),
            "forward and backward": (partial(_compute_gradient, layer, inputs, grad_output), 2 * value_count),
        }
        for pass_name, (function, moved_value_count) in passes.items():
            backends = {"torch": select_backend(function, False), "Triton": select_backend(function, True)}
            durations = time_functions(backends, inputs)
            yield {
                "layer": layer_name,
                "pass": pass_name,
                "torch, images/s": 1 / durations["torch"],
                "Triton, images/s": 1 / durations["Triton"],
                "speedup": durations["torch"] / durations["Triton"],
                "fraction of the memory bound": seconds_per_value * moved_value_count / min(durations.values()),
            }


def measure_files(images: Tensor, file_count: int) -> Iterator[ResultRow]:
    """Yield the rate of ``extract`` from 600×450 JPEG files, over that of only decoding and resizing them."""
    descriptor = torchsig.HybridDescriptor().fit(images[:16].cpu())
    with tempfile.TemporaryDirectory() as directory_name:
        root = Path(directory_name, "images")
        paths = write_jpegs(root, file_count, 450, 600)
        dataset = ImageDataset(find_images(root), torchsig.Preprocess(IMAGE_SIZE))
        decode_files = partial(BatchLoader(batch_size=64).map_dataset, "Decoding", _select_corner_pixels, dataset)
        decoding_seconds = _time_single_call(decode_files)
        options = {"descriptor": descriptor, "accelerator": images.device.type, "return_table": False}
        for backend in ("torch", "Triton"):
            extract = select_backend(partial(torchsig.extract, **options), backend == "Triton")
            extract(paths[:64], output=Path(directory_name, f"{backend}-warm-up.parquet"))
            seconds = _time_single_call(partial(extract, root, output=Path(directory_name, f"{backend}.parquet")))
            yield {
                "backend": backend,
                "images/s": file_count / seconds,
                "rate relative to decoding": decoding_seconds / seconds,
            }


def _select_corner_pixels(images: Tensor) -> Tensor:
    return images[:, :, 0, 0]


def _compute_gradient(layer: torch.nn.Module, images: Tensor, grad_output: Tensor) -> None:
    inputs = images.detach().requires_grad_()
    torch.autograd.grad(layer(inputs), inputs, grad_output)


def _time_single_call(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--file-count", type=int, default=FILES_PER_CORE * torch.get_num_threads())
    parser.add_argument("--output", type=Path, default=Path("runs/gpu"), help="the directory for CSV files")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    # Otherwise a failed compilation would time torch's operations as Triton's.
    warnings.filterwarnings("error", "torchsig's GPU kernels")
    torch.backends.cudnn.benchmark = True
    images = convert_to_tensor(create_sample_arrays(arguments.batch_size, IMAGE_SIZE, IMAGE_SIZE)).to(arguments.device)
    print(f"torch {torch.__version__}, {torch.cuda.get_device_name() if images.is_cuda else 'CPU'}")
    measurements = {
        "default": partial(measure_default_descriptor, images, includes_compiled=False),
        "layers": partial(measure_layers, images),
        "files": partial(measure_files, images, arguments.file_count),
        "compiled": partial(measure_default_descriptor, images, includes_compiled=True),
    }
    for part in arguments.parts:
        print_section(part.capitalize(), record_rows(measurements[part](), arguments.output / f"{part}.csv"))


if __name__ == "__main__":
    main()
