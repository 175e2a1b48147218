"""The hyperparameters and metrics that the commands log to a Lightning logger, and custom metrics."""

from pathlib import Path

import pandas as pd
import pytest
import yaml
from lightning.pytorch.loggers import CSVLogger
from sklearn.metrics import balanced_accuracy_score, cohen_kappa_score
from torchmetrics.classification import MulticlassCohenKappa, MulticlassRecall

import torchsig
from tests.support import (
    IMAGE_COUNT,
    MOMENT_FLAGS,
    fit_moment_model,
    read_held_out_table,
    read_metrics,
    run_command,
    write_class_directories,
)

# Classes that overlap, so that the folds have different scores.
OVERLAPPING_LEVELS = {"a": 100, "b": 101, "c": 102}


def read_log(root_directory):
    """Return the options and the metrics of the only CSV log below ``root_directory``."""
    (metrics_path,) = Path(root_directory).rglob("metrics.csv")
    return yaml.safe_load(metrics_path.with_name("hparams.yaml").read_text()), pd.read_csv(metrics_path)


def test_closed_form_fit_logs_options_fold_metrics_and_final_metrics():
    image_root = write_class_directories(Path("images"), gray_levels=OVERLAPPING_LEVELS)
    logger_flags = {"trainer.logger": {"class_path": "CSVLogger", "init_args": {"save_dir": "logs"}}}
    run_command("fit", MOMENT_FLAGS, logger_flags, {"data.folds": 3}, root=image_root, run_directory="run")
    options, metrics = read_log("logs")
    assert (options["command"], options["folds"], options["root"]) == ("fit", 3, "images")
    assert "MomentDescriptor" in options["descriptor"]
    expected_scores = [
        balanced_accuracy_score(rows.label, rows.prediction) for _, rows in read_held_out_table("run").groupby("fold")
    ]
    assert metrics.fold_balanced_accuracy.dropna().tolist() == pytest.approx(expected_scores)
    assert metrics.test_balanced_accuracy.dropna().tolist() == pytest.approx([read_metrics("run")["balanced_accuracy"]])


def test_evaluate_logs_each_compared_model(image_directory):
    options = {
        "descriptor": torchsig.MomentDescriptor(2, 1),
        "image_size": 16,
        "folds": 2,
        "compare": [torchsig.MLPHead(hidden=[4])],
    }
    run = torchsig.evaluate(image_directory, logger=CSVLogger("logs"), max_epochs=3, **options)
    (compared_scores,) = run.scores["compared"].values()
    _, metrics = read_log("logs")
    assert metrics[["fold_1/train_loss", "compared_1/fold_2/train_loss"]].count().tolist() == [3, 3]
    assert metrics["compared_1/fold_balanced_accuracy"].count() == 2
    assert metrics["compared_1/test_accuracy"].max() == pytest.approx(compared_scores["accuracy"])


def test_test_and_predict_log_options_and_results(checkpoint_path):
    image_root = write_class_directories(Path("new"), seed=1)
    run = torchsig.test(checkpoint_path, image_root, output="scores", logger=True)
    options, metrics = read_log("scores")
    assert (options["command"], options["image_size"]) == ("test", 16)
    assert metrics.test_balanced_accuracy.max() == pytest.approx(run.scores["balanced_accuracy"])
    torchsig.predict(checkpoint_path, image_root, logger=CSVLogger("logs"))
    _, predict_metrics = read_log("logs")
    assert predict_metrics.images.tolist() == [IMAGE_COUNT]


def test_extra_metric_matches_scikit_learn():
    image_root = write_class_directories(Path("images"), gray_levels=OVERLAPPING_LEVELS)
    metrics = {"kappa": MulticlassCohenKappa(3), "accuracy": MulticlassRecall(3, average="micro")}
    run = fit_moment_model(image_root, None, protocol="kfold", metrics=metrics)
    expected_kappa = cohen_kappa_score(run.held_out.label, run.held_out.prediction)
    assert run.scores["metrics"] == pytest.approx(
        {"kappa": expected_kappa, "accuracy": run.scores["accuracy"]}, abs=1e-6
    )


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ({"recall": MulticlassRecall(3, average=None)}, "must return a scalar"),
        ({"balanced_accuracy": MulticlassRecall(3)}, "a metric of the task"),
        ({"recall": MulticlassRecall(5)}, "must accept predictions of shape"),
        ({"loss": MulticlassRecall(3)}, "reserved"),
        ({"recall": balanced_accuracy_score}, r"must be a torchmetrics\.Metric"),
    ],
)
def test_invalid_metric_is_rejected(metrics, message, image_directory):
    with pytest.raises(torchsig.InputError, match=message):
        fit_moment_model(image_directory, None, metrics=metrics)
