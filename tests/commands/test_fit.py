"""The output files, training modes and Lightning flags of ``fit``."""

from pathlib import Path

import pandas as pd
import pytest
import torch

import torchsig
from tests.support import (
    CLASS_NAMES,
    DEFAULT_RUN_DIRECTORY,
    GRID_MEAN_FLAGS,
    HOLDOUT_FLAGS,
    IMAGE_COUNT,
    MLP_FLAGS,
    MOMENT_CONFIG,
    MOMENT_FLAGS,
    GridMeanDescriptor,
    assert_same_weights,
    list_entry_names,
    read_csv,
    read_directory_files,
    read_held_out_table,
    read_metrics,
    read_state_dict,
    run_command,
    write_class_directories,
)
from torchsig.data.features import store
from torchsig.model import checkpoint

MODEL_PATH = DEFAULT_RUN_DIRECTORY / "model.ckpt"
LAST_CHECKPOINT_PATH = DEFAULT_RUN_DIRECTORY / "last.ckpt"
RUN_FILE_NAMES = {"model.ckpt", "config.yaml", "metrics.json", "report.html", "held_out.csv"}
CLOSED_FORM_FLAGS = MOMENT_FLAGS | HOLDOUT_FLAGS
GRADIENT_FLAGS = CLOSED_FORM_FLAGS | MLP_FLAGS


def read_last_checkpoint():
    return checkpoint.read_checkpoint(LAST_CHECKPOINT_PATH)


def read_parameter_groups():
    optimizer_state = read_last_checkpoint()["optimizer_states"][0]
    return optimizer_state["param_groups"]


def test_fit_cross_validates_small_data_set_and_extracts_features_once(image_directory):
    run_command("fit", GRID_MEAN_FLAGS, root=image_directory)
    assert set(list_entry_names(DEFAULT_RUN_DIRECTORY)) == RUN_FILE_NAMES
    assert GridMeanDescriptor.image_count == IMAGE_COUNT
    predictions = read_held_out_table(DEFAULT_RUN_DIRECTORY)
    assert sorted(predictions.fold.unique()) == [1, 2, 3, 4, 5]
    assert predictions.image.is_unique
    metrics = read_metrics(DEFAULT_RUN_DIRECTORY)
    assert metrics["balanced_accuracy"] == 1
    assert metrics["images"] == IMAGE_COUNT
    assert "trained on 27 images" in metrics["trained_on"]
    assert "No groups are known" in metrics["split"]


def test_fit_replaces_model_and_backs_up_previous_run(image_directory):
    run_command("fit", GRADIENT_FLAGS, root=image_directory)
    previous_files = read_directory_files(DEFAULT_RUN_DIRECTORY)
    assert set(previous_files) == RUN_FILE_NAMES | {"last.ckpt"}
    run_command("fit", CLOSED_FORM_FLAGS, root=image_directory)
    assert isinstance(torchsig.load(MODEL_PATH).head, torchsig.RBFHead)
    assert read_directory_files(DEFAULT_RUN_DIRECTORY / "previous-1") == previous_files


@pytest.mark.parametrize("flags", [CLOSED_FORM_FLAGS, GRADIENT_FLAGS], ids=["closed-form", "gradient"])
def test_seed_determines_splits_and_scores(flags, image_directory):
    for run_directory, seed in (("baseline", 1), ("same_seed", 1), ("different_seed", 2)):
        seed_flags = {"seed_everything": seed, "data.cache_gigabytes": 0}
        run_command("fit", flags, seed_flags, root=image_directory, run_directory=run_directory)
    assert read_held_out_table("same_seed").equals(read_held_out_table("baseline"))
    assert read_metrics("same_seed") == read_metrics("baseline")
    assert set(read_held_out_table("different_seed").image) != set(read_held_out_table("baseline").image)


def test_gradient_descent_trains_on_cached_features(image_directory):
    run_command("fit", GRID_MEAN_FLAGS, HOLDOUT_FLAGS, MLP_FLAGS, {"trainer.max_epochs": 25}, root=image_directory)
    assert GridMeanDescriptor.image_count == IMAGE_COUNT
    metrics = read_metrics(DEFAULT_RUN_DIRECTORY)
    assert metrics["balanced_accuracy"] == 1
    assert "used for epoch selection" in metrics["trained_on"]
    assert "Epoch" in (DEFAULT_RUN_DIRECTORY / "report.html").read_text("utf-8")


def test_augmentation_bypasses_feature_cache(image_directory):
    augmentation_flags = {"model.augmentation": ["torchvision.transforms.v2.RandomHorizontalFlip"]}
    run_command("fit", GRID_MEAN_FLAGS, HOLDOUT_FLAGS, MLP_FLAGS, augmentation_flags, root=image_directory)
    train_image_count = 21
    assert GridMeanDescriptor.image_count > MLP_FLAGS["trainer.max_epochs"] * train_image_count


def test_learnable_descriptor_trains_end_to_end():
    # The classes have the same distribution, so the loss and its gradient stay nonzero.
    root = write_class_directories(Path("images"), gray_levels={"a": 100, "b": 100})
    flags = HOLDOUT_FLAGS | {
        "model.descriptor.codes": 2,
        "model.descriptor.learnable": True,
        "data.image_size": 32,
        "data.val_fraction": 0,
        "model.patience": None,
        "model.refit": False,
    }
    run_command("fit", flags, {"trainer.max_epochs": 0}, root=root, run_directory="initial")
    run_command("fit", flags, {"trainer.max_epochs": 1}, root=root, run_directory="trained")
    trained_model = torchsig.load("trained/model.ckpt")
    assert trained_model.head.knows_distances
    initial_parameters = dict(torchsig.load("initial/model.ckpt").descriptor.named_parameters())
    trained_parameters = dict(trained_model.descriptor.named_parameters())
    assert initial_parameters
    for name, initial_value in initial_parameters.items():
        assert not trained_parameters[name].equal(initial_value), name


def test_early_stopping_restores_best_epoch(image_directory):
    flags = {"model.patience": 2, "trainer.max_epochs": 200, "model.learning_rate": 0.3}
    run_command("fit", GRADIENT_FLAGS, flags, root=image_directory)
    last_checkpoint = read_last_checkpoint()
    callback_states = {key.partition("{")[0]: state for key, state in last_checkpoint["callbacks"].items()}
    assert last_checkpoint["epoch"] < 100
    assert callback_states["EarlyStopping"]["wait_count"] == 2
    best_weight = callback_states["BestEpoch"]["weights"]["classifier.head.weight0"]
    assert read_state_dict(MODEL_PATH)["head.weight0"].equal(best_weight)
    assert not read_state_dict(LAST_CHECKPOINT_PATH)["head.weight0"].equal(best_weight)


@pytest.mark.parametrize(
    ("flags", "expected_step_count"),
    [
        ({}, 8),
        ({"trainer.max_epochs": None, "trainer.max_steps": 3}, 3),
        ({"trainer.limit_train_batches": 1}, 4),
        ({"trainer.limit_val_batches": 0}, 8),
        ({"trainer.accumulate_grad_batches": 2}, 4),
        ({"trainer.check_val_every_n_epoch": 3, "trainer.gradient_clip_val": 1.0}, 8),
        ({"model.head": "RBFHead"}, 8),
        ({"trainer.precision": "bf16-mixed"}, 8),
        ({"trainer.precision": "bf16-true"}, 8),
        ({"trainer.precision": "64-true"}, 8),
    ],
    ids=str,
)
def test_trainer_flags_control_gradient_descent(flags, expected_step_count, image_directory):
    run_command("fit", GRADIENT_FLAGS, flags, root=image_directory)
    assert read_last_checkpoint()["global_step"] == expected_step_count
    assert read_state_dict(MODEL_PATH)["head.mean"].dtype == torch.float32


def test_loggers_and_checkpoint_callbacks_apply_only_to_final_model(image_directory):
    callback = {"class_path": "ModelCheckpoint", "init_args": {"dirpath": "checkpoints", "monitor": "val_loss"}}
    logger = {"class_path": "CSVLogger", "init_args": {"save_dir": "logs"}}
    flags = {"trainer.callbacks": [callback], "trainer.logger": logger, "data.folds": 2}
    run_command("fit", MOMENT_FLAGS, MLP_FLAGS, flags, root=image_directory)
    (best_checkpoint_path,) = Path("checkpoints").iterdir()
    assert torchsig.load(best_checkpoint_path).classes == list(CLASS_NAMES)
    (log_path,) = Path("logs").rglob("metrics.csv")
    logged_metrics = pd.read_csv(log_path)
    assert logged_metrics.epoch.max() == 3
    assert {"train_loss", "val_balanced_accuracy"} < set(logged_metrics)


def test_early_stopping_callback_stops_training(image_directory):
    callback = {"class_path": "EarlyStopping", "init_args": {"monitor": "val_loss", "min_delta": 100, "patience": 1}}
    run_command("fit", GRADIENT_FLAGS, {"trainer.callbacks": callback}, root=image_directory)
    assert read_last_checkpoint()["epoch"] == 1


def test_disabled_checkpointing_saves_only_final_model(image_directory):
    run_command("fit", GRADIENT_FLAGS, {"trainer.enable_checkpointing": False}, root=image_directory)
    assert [path.name for path in Path().rglob("*.ckpt")] == ["model.ckpt"]


@pytest.mark.parametrize("head_flags", [{}, MLP_FLAGS], ids=["closed-form", "gradient"])
def test_fast_dev_run_uses_subset_and_separate_directory(head_flags):
    root = write_class_directories(Path("images"), images_per_class=15)
    run_command("fit", GRID_MEAN_FLAGS, head_flags, {"trainer.fast_dev_run": True}, root=root)
    assert GridMeanDescriptor.image_count == 30
    assert list_entry_names(DEFAULT_RUN_DIRECTORY) == ["fast_dev_run"]
    notes = read_metrics(DEFAULT_RUN_DIRECTORY / "fast_dev_run")["notes"]
    assert "fast_dev_run uses only 30 images" in notes[0]


def test_limit_train_batches_applies_to_closed_form_fit(image_directory):
    flags = {"data.batch_size": 6, "trainer.limit_train_batches": 2}
    run_command("fit", CLOSED_FORM_FLAGS, flags, root=image_directory)
    assert "trained on 12 images" in read_metrics(DEFAULT_RUN_DIRECTORY)["trained_on"]


def test_limit_predict_batches_applies_to_predict(image_directory, checkpoint_path):
    flags = {"data.batch_size": 6, "trainer.limit_predict_batches": 0.4}
    run_command("predict", flags, ckpt=checkpoint_path, root=image_directory)
    assert len(read_csv("predictions.csv")) == 12


def test_limit_test_batches_selects_balanced_subset(checkpoint_path):
    root = write_class_directories(Path("new"), seed=1)
    flags = {"data.batch_size": 6, "trainer.limit_test_batches": 1}
    run_command("test", flags, ckpt=checkpoint_path, root=root, run_directory="test")
    assert read_held_out_table("test").label.value_counts().to_dict() == dict.fromkeys(CLASS_NAMES, 2)


def test_optimizer_and_scheduler_flags_are_applied_and_saved(image_directory):
    flags = {"optimizer": "SGD", "optimizer.lr": 0.5, "lr_scheduler": "ExponentialLR", "lr_scheduler.gamma": 0.5}
    flags |= {"model.patience": None, "trainer.logger": False}
    run_command("fit", CLOSED_FORM_FLAGS, flags, root=image_directory)
    (parameter_group,) = read_parameter_groups()
    assert "momentum" in parameter_group
    assert parameter_group["lr"] == 0.5 * 0.5**10
    run_command("fit", config=DEFAULT_RUN_DIRECTORY / "config.yaml", run_directory="rerun")
    assert read_metrics("rerun") == read_metrics(DEFAULT_RUN_DIRECTORY)


def test_scheduler_flags_apply_to_default_optimizer(image_directory):
    flags = {
        "lr_scheduler": "ReduceLROnPlateau",
        "lr_scheduler.monitor": "val_loss",
        "lr_scheduler.patience": 0,
        "lr_scheduler.threshold": 1.0,
    }
    run_command("fit", GRADIENT_FLAGS, flags, root=image_directory)
    parameter_group = read_parameter_groups()[0]
    assert parameter_group["lr"] < 0.003


def test_compiled_model_matches_eager_predictions(image_directory):
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    for run_directory, use_compile in (("eager", False), ("compiled", True)):
        flags = {"model.compile": use_compile, "data.cache_gigabytes": 0}
        run_command("fit", CLOSED_FORM_FLAGS, flags, root=image_directory, run_directory=run_directory)
        graph_count = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        assert bool(graph_count) == use_compile
    pd.testing.assert_frame_equal(read_held_out_table("compiled"), read_held_out_table("eager"), atol=1e-4)


@pytest.mark.parametrize("flags", [CLOSED_FORM_FLAGS, GRADIENT_FLAGS], ids=["closed-form", "gradient"])
def test_disk_backed_features_produce_same_model_as_in_memory(flags, image_directory, monkeypatch):
    descriptor = {"class_path": "Concat", "init_args": {"descriptors": [MOMENT_CONFIG, "LBPDescriptor"]}}
    run_command("fit", flags, {"model.descriptor": descriptor}, root=image_directory, run_directory="memory")
    monkeypatch.setattr(store, "MAX_BYTES_IN_MEMORY", 100)
    run_command("fit", flags, {"model.descriptor": descriptor}, root=image_directory, run_directory="disk")
    assert_same_weights(read_state_dict("disk/model.ckpt"), read_state_dict("memory/model.ckpt"))
