"""Compare the wall time and peak memory of ``fit``, ``predict`` and ``extract`` with those of another checkout.

    python -m benchmarks.compare_checkouts --baseline RELEASE_CLONE --root IMAGES
    python -m benchmarks.compare_checkouts --baseline RELEASE_CLONE --root IMAGES --labels TABLE -- --data.image_size=64

Every command runs in a new process with an empty feature cache, and the two checkouts alternate. ``predict`` and
``extract`` use the checkpoint that the same checkout fitted. An unmeasured first run of each command compiles the
kernels and fills the page cache. A ratio below 1 means that this checkout needs less than the baseline. Requires Linux.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.processes import ProcessMeasurement, measure_process
from benchmarks.tables import print_table

CURRENT_CHECKOUT = Path(__file__).resolve().parents[1]
COMMANDS = ("fit", "predict", "extract")
# Some releases fork their workers only if that is the start method, which Python 3.14 no longer selects by default.
LAUNCHER_SOURCE = """
import multiprocessing
multiprocessing.set_start_method("fork")
from torchsig.cli import main
main()
"""


class Workload(NamedTuple):
    """The images that all commands read, and the options that only ``fit`` receives."""

    root: Path
    fit_options: list[str]


class MeasurementPair(NamedTuple):
    """Consecutive measurements of one command in both checkouts."""

    baseline: ProcessMeasurement
    current: ProcessMeasurement


def build_arguments(command: str, workload: Workload) -> list[str]:
    """Return the arguments of ``torchsig``. Output paths are relative to the working directory."""
    options_by_command = {
        "fit": ["--trainer.default_root_dir=run", *workload.fit_options],
        "predict": ["--ckpt_path=run/model.ckpt", "--output=predictions.csv"],
        "extract": ["--ckpt_path=run/model.ckpt", "--output=features.parquet"],
    }
    common_options = [f"--data.root={workload.root}", "--trainer.enable_progress_bar=false"]
    return [command, *common_options, *options_by_command[command]]


def measure_command(checkout: Path, arguments: Sequence[str], working_directory: Path) -> ProcessMeasurement:
    """Run ``torchsig`` from ``checkout`` with an empty feature cache. Exit with its error output if it fails."""
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = {**os.environ, "PYTHONPATH": str(checkout), "TORCHSIG_CACHE": cache_directory}
        # Without this, a checkout that has no bytecode yet would compile its modules in every run.
        environment.pop("PYTHONDONTWRITEBYTECODE", None)
        try:
            return measure_process([sys.executable, "-c", LAUNCHER_SOURCE, *arguments], environment, working_directory)
        except subprocess.CalledProcessError as error:
            sys.exit(f"torchsig {arguments[0]} from {checkout} exited with status {error.returncode}:\n{error.stderr}")


def measure_repetition(baseline: Path, workload: Workload, baseline_first: bool) -> dict[str, MeasurementPair]:
    """Run each command once in each checkout, and log each measurement to stderr."""
    checkouts = {"baseline": baseline, "current": CURRENT_CHECKOUT}
    run_order = ("baseline", "current") if baseline_first else ("current", "baseline")
    pairs = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        for command in COMMANDS:
            measurements = {}
            for name in run_order:
                working_directory = Path(temporary_directory, name)
                working_directory.mkdir(exist_ok=True)
                measurement = measure_command(checkouts[name], build_arguments(command, workload), working_directory)
                print(
                    f"  {command}, {name}: {measurement.seconds:.1f} s, {measurement.megabytes:,.0f} MB",
                    file=sys.stderr,
                )
                measurements[name] = measurement
            pairs[command] = MeasurementPair(**measurements)
    return pairs


def format_comparison(pairs: Sequence[MeasurementPair], metric: str, number_format: str) -> list[str]:
    """Return the median ``metric`` of each checkout, and the median and range of the ratios within ``pairs``."""
    baseline_values = [getattr(pair.baseline, metric) for pair in pairs]
    current_values = [getattr(pair.current, metric) for pair in pairs]
    ratios = [current_value / baseline for current_value, baseline in zip(current_values, baseline_values, strict=True)]
    return [
        format(median(baseline_values), number_format),
        format(median(current_values), number_format),
        f"{median(ratios):.2f} ({min(ratios):.2f}–{max(ratios):.2f})",
    ]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--baseline", type=Path, required=True, metavar="DIRECTORY", help="the checkout to compare with"
    )
    parser.add_argument("--root", type=Path, required=True, help="the directory of images")
    parser.add_argument("--labels", type=Path, help="the label table; by default each subdirectory is a class")
    parser.add_argument("--repeats", type=int, default=3, help="the number of measured runs of each command")
    parser.add_argument("fit_options", nargs="*", help="after --, further options of fit, with absolute paths")
    arguments = parser.parse_args()
    # Otherwise Python would import the installed package, and the comparison would be of that with this checkout.
    if not (arguments.baseline / "torchsig/cli.py").is_file():
        parser.error(f"--baseline must be a checkout that contains torchsig/cli.py, got {arguments.baseline}.")
    if arguments.repeats < 1:
        parser.error(f"--repeats must be at least 1, got {arguments.repeats}.")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    baseline = arguments.baseline.resolve()
    label_options = [f"--data.labels={arguments.labels.resolve()}"] if arguments.labels else []
    workload = Workload(arguments.root.resolve(), [*label_options, *arguments.fit_options])

    print("Warm-up", file=sys.stderr)
    measure_repetition(baseline, workload, baseline_first=False)
    pairs_by_command = defaultdict(list)
    for repetition_index in range(arguments.repeats):
        print(f"Repetition {repetition_index + 1} of {arguments.repeats}", file=sys.stderr)
        # Reversing the order in every repetition cancels a gradual change in the machine's load.
        for command, pair in measure_repetition(baseline, workload, baseline_first=repetition_index % 2 == 0).items():
            pairs_by_command[command].append(pair)

    header = ["Command", "Baseline s", "Current s", "Time ratio", "Baseline MB", "Current MB", "Memory ratio"]
    rows = [
        [command, *format_comparison(pairs, "seconds", ".1f"), *format_comparison(pairs, "megabytes", ",.0f")]
        for command, pairs in pairs_by_command.items()
    ]
    print_table(header, rows)


if __name__ == "__main__":
    main()
