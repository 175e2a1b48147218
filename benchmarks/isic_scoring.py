"""Check that the ISIC challenge's scorer accepts a predictions file and computes torchsig's balanced accuracy.

    torchsig predict --ckpt_path RUN/model.ckpt --data.root IMAGES --output predictions.csv --format isic
    python benchmarks/isic_scoring.py ISIC_2019_Training_GroundTruth.csv predictions.csv

The scorer requires pandas<3, so pip installs it in a separate virtual environment.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import numpy as np
import pandas as pd

from torchsig.evaluation.scores import Predictions, score

SCORER_REQUIREMENTS = ["isic-challenge-scoring", "pandas<3"]
TOLERANCE = 1e-9

# The scorer's command also computes a partial AUC, which fails on a class without positives, such as UNK in the 2019
# training table. This script calls only its parser, its validation and its balanced accuracy, on the unmodified files.
SCORER_SOURCE = """
import sys
from isic_challenge_scoring import load_csv, metrics

with open(sys.argv[1]) as truth_file, open(sys.argv[2]) as predictions_file:
    truth, weights = load_csv.parse_truth_csv(truth_file)
    predictions = load_csv.parse_csv(predictions_file, truth.columns)
load_csv.validate_rows(truth, predictions)
print(metrics.balanced_multiclass_accuracy(truth, predictions.loc[truth.index], weights.score_weight))
"""


def install_scorer(environment_directory: Path) -> Path:
    """Install the scorer in a virtual environment, which is created if necessary, and return its interpreter."""
    interpreter = environment_directory / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not interpreter.exists():
        venv.create(environment_directory, with_pip=True)
    subprocess.run([interpreter, "-m", "pip", "install", "--quiet", *SCORER_REQUIREMENTS], check=True)
    return interpreter


def compute_reference_score(interpreter: Path, truth_path: Path, predictions_path: Path) -> float:
    command = [interpreter, "-c", SCORER_SOURCE, truth_path, predictions_path]
    process = subprocess.run([str(argument) for argument in command], capture_output=True, text=True)
    if process.returncode != 0:
        sys.exit(
            f"isic-challenge-scoring rejected {truth_path} or {predictions_path}: {process.stderr.splitlines()[-1]}"
        )
    return float(process.stdout)


def compute_torchsig_score(truth_path: Path, predictions_path: Path) -> float:
    probabilities = pd.read_csv(predictions_path, index_col="image")
    one_hot_labels = pd.read_csv(truth_path, index_col="image").loc[probabilities.index, probabilities.columns]
    labels = [str(label) for label in one_hot_labels.idxmax(axis="columns")]
    groups = np.arange(len(probabilities))
    fold_ids = np.zeros_like(groups)
    predictions = Predictions(
        list(probabilities.columns), list(probabilities.index), labels, groups, probabilities.to_numpy(), fold_ids
    )
    return score(predictions)["balanced_accuracy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("truth", type=Path, help="the one-hot ground truth of exactly the predicted images")
    parser.add_argument("predictions", type=Path, help="the output of `torchsig predict --format isic`")
    parser.add_argument("--environment", type=Path, help="a directory in which the scorer's environment is reused")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as temporary_directory:
        interpreter = install_scorer(arguments.environment or Path(temporary_directory))
        expected_score = compute_reference_score(interpreter, arguments.truth, arguments.predictions)
    actual_score = compute_torchsig_score(arguments.truth, arguments.predictions)
    print(f"Balanced accuracy: isic-challenge-scoring {expected_score:.9f}, torchsig {actual_score:.9f}")
    if not abs(expected_score - actual_score) < TOLERANCE:
        sys.exit(
            f"The scores differ by at least {TOLERANCE}. isic-challenge-scoring counts a tie for the highest "
            "probability as an error, and applies score_weight."
        )


if __name__ == "__main__":
    main()
