"""Score recipes under the signature papers' protocol and by lesion: ``python -m benchmarks.signature_papers``."""

import argparse
import json
import sys
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.scenes import DEFAULT_DATA_DIRECTORY
from benchmarks.tables import print_table
from torchsig import cli
from torchsig.data.images.views import PAPER_VIEWS_PER_CLASS

# The papers' subset of ISIC 2019. The ratio of augmented views to these counts determines the leakage.
PAPER_IMAGE_COUNTS = {"NV": 6747, "MEL": 1032, "BCC": 512, "BKL": 471, "VASC": 130, "DF": 67, "SCC": 62, "AK": 46}
CLASSES = list(PAPER_IMAGE_COUNTS)
PROTOCOL_TITLES = {"paper": "Papers' protocol", "holdout": "Split by lesion"}
# The Hermite paper's value, which applies to every recipe except radial_paper.
TEST_FRACTION = 0.3

type MetricsByModel = dict[str, dict[str, Any]]


def sample_paper_images(dataset_directory: Path, fraction: float) -> pd.DataFrame:
    """Return ground-truth rows for ``fraction`` of ``PAPER_IMAGE_COUNTS``, or for all images of a smaller class."""
    ground_truth = pd.read_csv(dataset_directory / "ISIC_2019_Training_GroundTruth.csv").sample(frac=1, random_state=0)
    labels = ground_truth[CLASSES].idxmax(axis=1)
    rank_in_class = labels.groupby(labels).cumcount()
    return ground_truth[rank_in_class < fraction * labels.map(PAPER_IMAGE_COUNTS)].sort_index()


def evaluate_recipe(recipe: str, protocol: str, options: dict[str, object], output_directory: Path) -> MetricsByModel:
    """Run ``torchsig evaluate``, and return the metrics of each model, starting with the recipe's primary one."""
    run_directory = output_directory / f"{recipe}-{protocol}"
    options = options | {"data.protocol": protocol, "trainer.default_root_dir": run_directory}
    if recipe != "radial_paper":
        options["data.test_fraction"] = TEST_FRACTION
    with redirect_stdout(sys.stderr):
        cli.main(["evaluate", "--config", recipe, *(f"--{name}={value}" for name, value in options.items())])
    metrics = json.loads((run_directory / "metrics.json").read_text(encoding="utf-8"))
    return {metrics["model"]: metrics} | metrics["compared"]


def format_with_interval(metrics: dict[str, Any], name: str) -> str:
    if metrics[name] is None:
        return "untested"
    lower_bound, upper_bound = metrics["intervals"][name]
    return f"{100 * metrics[name]:.1f} ({100 * lower_bound:.1f}–{100 * upper_bound:.1f})"


def print_metrics(protocols: list[str], protocol_results: list[MetricsByModel]) -> None:
    """Print each model's metrics under each protocol, and the primary model's recall of each class."""
    titles = [PROTOCOL_TITLES[protocol] for protocol in protocols]
    model_names = list(protocol_results[0])
    for metric_name in ("balanced_accuracy", "mean_one_against_rest_accuracy", "macro_auc"):
        rows = []
        for model_name in model_names:
            cells = [format_with_interval(result[model_name], metric_name) for result in protocol_results]
            rows.append([model_name, *cells])
        print_table([metric_name, *titles], rows)

    class_metrics = [result[model_names[0]]["per_class"] for result in protocol_results]
    rows = [
        [label, *(format_with_interval(metrics[label], "recall") for metrics in class_metrics)] for label in CLASSES
    ]
    print_table([f"Recall of {model_names[0]}", *titles], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=DEFAULT_DATA_DIRECTORY)
    parser.add_argument("--runs", type=Path, default=Path("runs/signature_papers"), help="the output directory")
    parser.add_argument("--recipes", nargs="+", default=["hermite_paper", "radial_paper"])
    parser.add_argument("--protocols", nargs="+", choices=PROTOCOL_TITLES, default=list(PROTOCOL_TITLES))
    parser.add_argument(
        "--share", dest="fraction", type=float, default=0.5, help="the fraction of the papers' images and views"
    )
    parser.add_argument("--repeats", type=int, default=1, help="the number of splits, which is 30 in the papers")
    arguments = parser.parse_args()

    dataset_directory = arguments.data / "ham10000"
    ground_truth = sample_paper_images(dataset_directory, arguments.fraction)
    table_path = arguments.runs / "labels.csv"
    arguments.runs.mkdir(parents=True, exist_ok=True)
    ground_truth.to_csv(table_path, index=False)
    print_table(CLASSES, [[f"{ground_truth[label].sum():.0f}" for label in CLASSES]])
    options = {
        "data.root": dataset_directory / "images",
        "data.labels": table_path,
        "data.metadata": dataset_directory / "ISIC_2019_Training_Metadata.csv",
        "data.copies_per_class": round(arguments.fraction * PAPER_VIEWS_PER_CLASS),
        "data.repeats": arguments.repeats,
        "trainer.enable_progress_bar": "false",
        "trainer.enable_checkpointing": "false",
        "trainer.logger": "false",
    }
    for recipe in arguments.recipes:
        results = [evaluate_recipe(recipe, protocol, options, arguments.runs) for protocol in arguments.protocols]
        print_metrics(arguments.protocols, results)
    print(f"CPU time of this process: {time.process_time():.0f} s")


if __name__ == "__main__":
    main()
