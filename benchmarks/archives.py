"""The overhead and the memory of ``extract`` on tar shards: ``python -m benchmarks.archives [speed] [memory]``."""

import argparse
import io
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image

import torchsig
from benchmarks.processes import measure_process
from benchmarks.tables import print_table
from torchsig.data.features.extraction import compute_rows, split_into_shards
from torchsig.data.files import ImageFile
from torchsig.data.images.dataset import ImageDataset
from torchsig.data.loading.loader import BatchLoader

IMAGES_PER_SHARD = 1000
DISTINCT_IMAGE_COUNT = 64
MEMORY_IMAGE_COUNTS = (10_000, 100_000)
MEMORY_SCRIPT = """
import sys
import torchsig

descriptor = torchsig.MomentDescriptor(2, 1)
torchsig.extract(sys.argv[1], descriptor=descriptor, image_size=16, output=sys.argv[2], return_table=False)
"""


def encode_crops(size: int) -> list[bytes]:
    """Return JPEG files of random square crops of a photograph, with the edge length ``size``."""
    photograph = skimage.data.astronaut()
    contents = []
    for top, left in np.random.default_rng(0).integers(0, len(photograph) - size, (DISTINCT_IMAGE_COUNT, 2)):
        stream = io.BytesIO()
        Image.fromarray(photograph[top : top + size, left : left + size]).save(stream, "JPEG", quality=90)
        contents.append(stream.getvalue())
    return contents


def write_shards(directory: Path, contents: list[bytes], image_count: int) -> str:
    """Write ``image_count`` samples with labels in WebDataset's layout, and return the pattern of the shards."""
    directory.mkdir()
    for start in range(0, image_count, IMAGES_PER_SHARD):
        with tarfile.open(directory / f"{start:07}.tar", "w") as archive:
            for index in range(start, min(start + IMAGES_PER_SHARD, image_count)):
                for suffix, content in (("jpg", contents[index % len(contents)]), ("cls", b"0")):
                    member = tarfile.TarInfo(f"{index:07}.{suffix}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
    return f"{directory}/*.tar"


def measure_speed(directory: Path, image_count: int, repeat_count: int, clock: Callable[[], float]) -> None:
    """Compare ``extract`` with decoding and computing the same JPEG bytes from memory, with the same workers."""
    contents = encode_crops(224)
    pattern = write_shards(directory / "speed", contents, image_count)
    descriptor = torchsig.HybridDescriptor(codes=0)
    files = [ImageFile(str(index), content=contents[index % len(contents)]) for index in range(image_count)]
    output_numbers = count()

    def compute_from_memory(files: list[ImageFile]) -> None:
        images = ImageDataset(files, torchsig.Preprocess())
        shards = split_into_shards(range(len(files)))
        for _ in compute_rows(descriptor, descriptor.feature_names, images, shards, BatchLoader(batch_size=64)):
            pass

    def extract_from_shards(suffix: str, root: str = pattern) -> None:
        output = f"{directory}/features-{next(output_numbers)}{suffix}"
        with redirect_stdout(io.StringIO()):
            torchsig.extract(root, output=output, return_table=False, accelerator="cpu", enable_progress_bar=False)

    # The first calls import modules and compile the kernels.
    compute_from_memory(files[:8])
    extract_from_shards("/", write_shards(directory / "warm-up", contents, 8))
    runs = {
        "Decoding and computing alone": partial(compute_from_memory, files),
        "extract to a dataset": partial(extract_from_shards, "/"),
        "extract to one Parquet file": partial(extract_from_shards, ".parquet"),
    }
    seconds_by_run = dict.fromkeys(runs, float("inf"))
    for _ in range(repeat_count):
        for run_name, run in runs.items():
            start_time = clock()
            run()
            seconds_by_run[run_name] = min(seconds_by_run[run_name], clock() - start_time)
    baseline_seconds = seconds_by_run["Decoding and computing alone"]
    print_table(
        [f"{image_count:,} JPEG files of 224×224", "Seconds", "Ratio"],
        ([name, f"{seconds:.2f}", f"{seconds / baseline_seconds:.2f}"] for name, seconds in seconds_by_run.items()),
    )


def measure_memory(directory: Path) -> None:
    """Print the peak memory of a process that extracts tiny images with a cheap descriptor, and of its workers."""
    contents = encode_crops(16)
    rows = []
    for image_count in MEMORY_IMAGE_COUNTS:
        pattern = write_shards(directory / f"memory-{image_count}", contents, image_count)
        command = [sys.executable, "-c", MEMORY_SCRIPT, pattern, f"{directory}/features-of-{image_count}/"]
        measurement = measure_process(command)
        rows.append([f"{image_count:,}", f"{measurement.megabytes:.0f}", f"{measurement.seconds:.1f}"])
    print_table(["JPEG files of 16×16", "Peak MB", "Seconds"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=["speed", "memory"], help="The measurements. By default, both.")
    parser.add_argument("--images", type=int, default=10_000, help="The number of images for the speed.")
    parser.add_argument("--repeats", type=int, default=3, help="The number of runs, of which the fastest is reported.")
    parser.add_argument("--cpu-time", action="store_true", help="Measure CPU time. It requires OMP_NUM_THREADS=1.")
    arguments = parser.parse_args()
    parts = arguments.parts or ["speed", "memory"]
    with tempfile.TemporaryDirectory() as directory:
        if "speed" in parts:
            clock = time.process_time if arguments.cpu_time else time.perf_counter
            measure_speed(Path(directory), arguments.images, arguments.repeats, clock)
        if "memory" in parts:
            measure_memory(Path(directory))


if __name__ == "__main__":
    main()
