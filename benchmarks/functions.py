"""Time ``fit``, ``predict`` and ``extract`` on small and large data sets: ``python -m benchmarks.functions``."""

import argparse
import io
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
import torch
from scipy.ndimage import gaussian_filter

import torchsig
from benchmarks.tables import print_table
from benchmarks.timing import measure_call

COMMON_OPTIONS: dict[str, Any] = {"enable_progress_bar": False, "cache_gigabytes": 0}
IMAGE_SIZE = 64
MASKED_IMAGE_SHAPES = ((64, 64), (48, 96), (90, 60), (72, 80))


class TimedResult[Result](NamedTuple):
    value: Result
    seconds: float


def write_dataset(directory: Path, image_count: int, has_masks: bool) -> dict[str, Any]:
    """Write two classes of noise textures, and return the arguments with which to read them.

    The images are 8-bit RGB squares. With ``has_masks``, they have mixed shapes, five 12-bit channels and masks.
    """
    rng = np.random.default_rng(0)
    channel_count = 5 if has_masks else 3
    for index in range(image_count):
        label = index % 2
        height, width = (
            MASKED_IMAGE_SHAPES[index // 2 % len(MASKED_IMAGE_SHAPES)] if has_masks else (IMAGE_SIZE, IMAGE_SIZE)
        )
        texture = gaussian_filter(rng.random((channel_count, height, width), np.float32), (0, 0.8, 0.8 + label))
        image_path = directory / f"images/{label}/{index}.tif"
        image_path.parent.mkdir(parents=True, exist_ok=True)
        if has_masks:
            tifffile.imwrite(image_path, (texture * 4095).astype(np.uint16), imagej=True, metadata={"axes": "CYX"})
            mask_path = directory / f"masks/{label}/{index}.tif"
            mask_path.parent.mkdir(parents=True, exist_ok=True)
            y, x = np.ogrid[:height, :width]
            tifffile.imwrite(mask_path, np.hypot(y - 24, x - 30) < rng.uniform(12, 24))
        else:
            tifffile.imwrite(image_path, (texture.transpose(1, 2, 0) * 255).astype(np.uint8))
    options = {"root": directory / "images", **COMMON_OPTIONS}
    if has_masks:
        options["masks"] = directory / "masks"
    return options


def time_call[Result](function: Callable[[], Result]) -> TimedResult[Result]:
    """Call ``function`` once with its standard output discarded."""
    start_time = time.perf_counter()
    with redirect_stdout(io.StringIO()):
        value = function()
    return TimedResult(value, time.perf_counter() - start_time)


def time_functions(image_count: int, has_masks: bool) -> list[float]:
    """Return the seconds of ``fit``, ``predict``, ``extract``, and the descriptor on ``image_count`` tensors."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        options = write_dataset(Path(temporary_directory), image_count, has_masks)
        run, fit_seconds = time_call(partial(torchsig.fit, image_size=IMAGE_SIZE, **options))
        predict_seconds = time_call(partial(torchsig.predict, run.model, **options)).seconds
        extract_seconds = time_call(partial(torchsig.extract, model=run.model, **options)).seconds
    batch = torch.rand(min(image_count, 256), len(run.model.preprocess.channels), IMAGE_SIZE, IMAGE_SIZE)
    inputs = [batch, torch.ones_like(batch[:, :1], dtype=torch.bool)] if has_masks else [batch]
    with torch.no_grad():
        batch_seconds = measure_call(partial(run.model.descriptor, *inputs)).seconds
    return [fit_seconds, predict_seconds, extract_seconds, batch_seconds * image_count / len(batch)]


def measure_speed(image_counts: list[int]) -> Iterator[list[str]]:
    """Yield a table row for each kind of data set and each of ``image_counts``."""
    for has_masks, dataset_name in ((False, "RGB squares"), (True, "Mixed shapes, masks, five channels")):
        # This warm-up compiles the kernels.
        time_functions(min(image_counts), has_masks)
        for image_count in image_counts:
            durations = time_functions(image_count, has_masks)
            yield [dataset_name, f"{image_count:,}", *(f"{seconds:.2f}" for seconds in durations)]


class RandomProjectionDescriptor(torchsig.Descriptor):
    """A descriptor with the ``feature_blocks`` of the default one and a negligible computation time."""

    projection: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self.block_sizes = torchsig.HybridDescriptor().feature_blocks
        generator = torch.Generator().manual_seed(0)
        self.register_buffer("projection", torch.randn(48, sum(self.block_sizes), generator=generator))

    @property
    def feature_names(self) -> list[str]:
        return [str(index) for index in range(sum(self.block_sizes))]

    @property
    def feature_blocks(self) -> list[int]:
        return self.block_sizes

    def describe(self, images: torch.Tensor) -> torch.Tensor:
        return (images[..., :4, :4].flatten(1) / 255 @ self.projection).sin()


def measure_fit_memory(image_count: int) -> list[str]:
    """Run ``fit`` on 16×16 arrays, so that the features and the head determine the peak memory."""
    labels = np.arange(image_count) % 4
    class_offsets = (15 * labels).astype(np.uint8)[:, None, None, None]
    images = np.random.default_rng(0).integers(200, size=(image_count, 16, 16, 3), dtype=np.uint8) + class_offsets
    descriptor = RandomProjectionDescriptor()
    fit_model = partial(
        torchsig.fit, images, labels, descriptor=descriptor, image_size=16, num_workers=0, **COMMON_OPTIONS
    )
    seconds = time_call(fit_model).seconds
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return [f"{image_count:,}", f"{descriptor.out_features:,}", f"{seconds:.0f}", f"{peak_gigabytes:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--counts", type=int, nargs="+", default=[10, 10_000], help="the image count of each data set")
    parser.add_argument("--memory", type=int, metavar="COUNT", help="measure only fit's peak memory on COUNT images")
    arguments = parser.parse_args()
    if arguments.memory:
        print_table(["Images", "Features", "Seconds", "Peak GB"], [measure_fit_memory(arguments.memory)])
    else:
        print_table(
            ["Images", "Count", "fit", "predict", "extract", "Descriptor only"], measure_speed(arguments.counts)
        )


if __name__ == "__main__":
    main()
