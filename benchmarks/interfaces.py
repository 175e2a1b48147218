"""The throughput, startup time and scaling of the commands and the scikit-learn transformer, on image files."""

import filecmp
import io
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow.parquet
import torch
from PIL import Image

import torchsig
from benchmarks.processes import measure_process
from benchmarks.timing import ResultRow, create_sample_arrays, measure_call
from torchsig import cli
from torchsig.data.images import read_image
from torchsig.sklearn import DescriptorTransformer

TORCHSIG_COMMAND = [sys.executable, "-m", "torchsig"]
COMMON_OPTIONS = ["--trainer.enable_progress_bar=false", "--data.cache_gigabytes=0"]


class Pipeline(NamedTuple):
    """A model and its preprocessing."""

    name: str
    module: torch.nn.Module
    preprocess: torchsig.Preprocess


class InterfaceJob(NamedTuple):
    """A function that runs ``pipeline`` on all files through the named ``interface``."""

    interface: str
    function: Callable[[], object]
    pipeline: Pipeline


def write_jpegs(directory: Path, count: int, height: int, width: int, distinct_count: int = 16) -> list[Path]:
    """Write JPEG files in two class directories. All but ``distinct_count`` are hard links, which decode as slowly."""
    class_directories = [directory / "a", directory / "b"]
    for class_directory in class_directories:
        class_directory.mkdir(parents=True)
    paths = [class_directories[index // 2 % 2] / f"{index:06}.jpg" for index in range(count)]
    for path, array in zip(paths, create_sample_arrays(min(count, distinct_count), height, width), strict=False):
        Image.fromarray(array).save(path, quality=90)
    for index, path in enumerate(paths[distinct_count:]):
        path.hardlink_to(paths[index % distinct_count])
    return paths


def measure_file_throughput(directory: Path, device: str) -> Iterator[ResultRow]:
    """Yield each interface's throughput, and on a CPU the ratio of its time to a lower bound.

    The lower bound is the single-threaded time to decode, resize and run the model, divided by the core count.
    """
    core_count = torch.get_num_threads()
    accelerator = "cpu" if device == "cpu" else "cuda"
    options = [*COMMON_OPTIONS, f"--trainer.accelerator={accelerator}", "--trainer.devices=1"]
    fit_options = [*options, "--data.protocol=holdout", f"--trainer.default_root_dir={directory}"]
    predict_options = [*options, f"--ckpt_path={directory}/model.ckpt", f"--output={directory}/predictions.csv"]
    extract_options = [
        *options,
        "--model.descriptor=HermiteSignature",
        "--data.image_size=320",
        "--data.resize=crop",
        f"--output={directory}/features.parquet",
    ]
    write_jpegs(directory / "training", 600, 450, 600, distinct_count=600)
    fit_seconds = _time_call(partial(_run_command, "fit", directory / "training", fit_options))
    yield {"interface": "fit", "model": "default", "files": "600 of 600×450", "images/s": 600 / fit_seconds}

    classifier = torchsig.load(directory / "model.ckpt")
    signature = torchsig.HermiteSignature()
    default_pipeline = Pipeline("default", classifier, classifier.preprocess)
    signature_pipeline = Pipeline("HermiteSignature", signature, torchsig.Preprocess(320, "crop"))
    for width, height, file_count in ((600, 450, 1024 * core_count), (3000, 2000, 256 * core_count)):
        size_name = f"{width}×{height}"
        root = directory / size_name
        paths = write_jpegs(root, file_count, height, width)
        transformer = DescriptorTransformer(signature, 320, resize="crop", device=device).fit(paths[:4])
        jobs = [
            InterfaceJob("extract", partial(_run_command, "extract", root, extract_options), signature_pipeline),
            InterfaceJob("DescriptorTransformer", partial(transformer.transform, paths), signature_pipeline),
            InterfaceJob("predict", partial(_run_command, "predict", root, predict_options), default_pipeline),
        ]
        for job in jobs:
            seconds_per_image = _time_call(job.function) / file_count
            row: ResultRow = {
                "interface": job.interface,
                "model": job.pipeline.name,
                "files": f"{file_count:,} of {size_name}",
                "images/s": 1 / seconds_per_image,
            }
            if device == "cpu":
                lower_bound = _time_single_thread(paths[:16], job.pipeline) / core_count
                row["time / lower bound"] = seconds_per_image / lower_bound
            yield row


def measure_startup() -> Iterator[ResultRow]:
    """Yield the time to print help or a usage error, and for comparison the time to import Lightning."""
    commands = {
        'python -c "import lightning"': [sys.executable, "-c", "import lightning"],
        "torchsig --help": [*TORCHSIG_COMMAND, "--help"],
        "torchsig fit --help": [*TORCHSIG_COMMAND, "fit", "--help"],
        "torchsig fit --data.rot x": [*TORCHSIG_COMMAND, "fit", "--data.rot", "x"],
    }
    for name, command in commands.items():
        run_process = partial(subprocess.run, command, capture_output=True, check=False)
        yield {"command": name, "seconds": min(_time_call(run_process) for _ in range(3))}


def measure_scaling(directory: Path, max_image_count: int = 100_000) -> Iterator[ResultRow]:
    """Measure ``extract`` and ``predict`` on 10% and 100% of the images, then ``extract`` resumed after a kill."""
    model_options = ["--model.descriptor=MomentDescriptor", "--data.image_size=64", *COMMON_OPTIONS]
    run_directory = directory / "scaling-run"
    write_jpegs(directory / "scaling-training", 64, 64, 64, distinct_count=64)
    _run_command("fit", directory / "scaling-training", [*model_options, f"--trainer.default_root_dir={run_directory}"])
    predict_options = [f"--ckpt_path={run_directory}/model.ckpt", f"--output={directory}/predictions.csv"]
    uninterrupted_path = directory / "uninterrupted.parquet"
    for image_count in (max_image_count // 10, max_image_count):
        root = directory / str(image_count)
        write_jpegs(root, image_count, 64, 64)
        extract_command = [*TORCHSIG_COMMAND, "extract", f"--data.root={root}", *model_options]
        predict_command = [*TORCHSIG_COMMAND, "predict", f"--data.root={root}", *predict_options, *COMMON_OPTIONS]
        yield _measure_run("extract", image_count, [*extract_command, f"--output={uninterrupted_path}"])
        yield _measure_run("predict", image_count, predict_command)

    resumed_path = directory / "resumed.parquet"
    resumed_command = [*extract_command, f"--output={resumed_path}"]
    _kill_after_rows(resumed_command, Path(f"{resumed_path}.parts"), max_image_count // 2)
    row = _measure_run("extract, resumed after a kill at 50%", max_image_count, resumed_command)
    yield row | {"identical output": filecmp.cmp(uninterrupted_path, resumed_path, shallow=False)}


def _kill_after_rows(command: list[str], part_directory: Path, min_row_count: int) -> None:
    def count_rows() -> int:
        return sum(pyarrow.parquet.read_metadata(path).num_rows for path in part_directory.glob("[!._]*.parquet"))

    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and count_rows() < min_row_count:
            time.sleep(0.1)
        process.kill()


def _measure_run(name: str, image_count: int, command: list[str]) -> ResultRow:
    measurement = measure_process(command)
    return {"run": name, "images": image_count, "seconds": measurement.seconds, "MB": measurement.megabytes}


def _run_command(command: str, root: Path, options: list[str]) -> None:
    with redirect_stdout(io.StringIO()):
        cli.main([command, f"--data.root={root}", *options])


def _time_call(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


@torch.no_grad()
def _time_single_thread(paths: list[Path], pipeline: Pipeline) -> float:
    """Return the seconds per image to read ``paths`` and to run ``pipeline`` on one thread."""

    def read_images() -> list[torch.Tensor]:
        return [read_image(path, pipeline.preprocess) for path in paths]

    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    run_model = partial(pipeline.module, torch.stack(read_images()))
    run_model()
    seconds = measure_call(read_images).seconds + measure_call(run_model).seconds
    torch.set_num_threads(original_thread_count)
    return seconds / len(paths)
