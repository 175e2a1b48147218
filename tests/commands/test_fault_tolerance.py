"""Signals, resumed runs, full disks and non-finite values."""

import resource
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
from lightning.pytorch import Callback

from tests.support import (
    DEFAULT_RUN_DIRECTORY,
    GRID_MEAN_FLAGS,
    HOLDOUT_FLAGS,
    MLP_FLAGS,
    MOMENT_FLAGS,
    assert_same_weights,
    make_white_image,
    read_directory_files,
    read_held_out_table,
    read_state_dict,
    run_command,
    save_image,
    write_class_directories,
)

MODEL_PATH = DEFAULT_RUN_DIRECTORY / "model.ckpt"
LAST_CHECKPOINT_PATH = DEFAULT_RUN_DIRECTORY / "last.ckpt"
BACKUP_DIRECTORY = DEFAULT_RUN_DIRECTORY / "previous-1"


class SignalCallback(Callback):
    """Raises ``signal_number`` after each batch of epoch 2."""

    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number

    def on_train_batch_end(self, trainer, *_):
        if trainer.current_epoch == 2:
            signal.raise_signal(self.signal_number)


@contextmanager
def limit_file_size(max_bytes):
    """Simulate a full disk: writes beyond ``max_bytes`` in any file fail."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, hard_limit))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))


@pytest.mark.parametrize(
    ("signal_number", "split_flags"), [(signal.SIGINT, HOLDOUT_FLAGS), (signal.SIGTERM, {"data.folds": 2})]
)
def test_interrupted_fit_preserves_previous_run_and_resumes_to_same_model(
    signal_number, split_flags, image_directory, capture_cli_error
):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    flags = MOMENT_FLAGS | MLP_FLAGS | split_flags
    flags |= {"data.root": image_directory, "trainer.max_epochs": 6, "model.patience": None}
    run_command("fit", flags)
    expected_files = read_directory_files(DEFAULT_RUN_DIRECTORY)
    expected_backup_files = {"last.ckpt": expected_files.pop("last.ckpt")}
    expected_weights = read_state_dict(MODEL_PATH)
    expected_predictions = read_held_out_table(DEFAULT_RUN_DIRECTORY)

    callback = {"class_path": "SignalCallback", "init_args": {"signal_number": int(signal_number)}}
    assert "Interrupted" in capture_cli_error(run_command, "fit", flags, {"trainer.callbacks": callback})
    assert expected_files.items() <= read_directory_files(DEFAULT_RUN_DIRECTORY).items()
    assert read_directory_files(BACKUP_DIRECTORY) == expected_backup_files

    run_command("fit", flags, ckpt=LAST_CHECKPOINT_PATH)
    assert_same_weights(read_state_dict(MODEL_PATH), expected_weights)
    assert read_held_out_table(DEFAULT_RUN_DIRECTORY).equals(expected_predictions)


def test_resume_after_early_stopping_runs_no_more_epochs(image_directory):
    flags = MOMENT_FLAGS | MLP_FLAGS | HOLDOUT_FLAGS
    flags |= {"model.patience": 1, "trainer.max_epochs": 99, "model.learning_rate": 0.3}
    run_command("fit", flags, root=image_directory)
    expected_bytes = LAST_CHECKPOINT_PATH.read_bytes()
    run_command("fit", flags, root=image_directory, ckpt=LAST_CHECKPOINT_PATH)
    assert LAST_CHECKPOINT_PATH.read_bytes() == expected_bytes
    assert read_held_out_table(DEFAULT_RUN_DIRECTORY).equals(read_held_out_table(BACKUP_DIRECTORY))


@pytest.mark.parametrize(
    ("changed_flags", "expected_message"),
    [
        ({"seed_everything": 1}, "different training images"),
        ({"data.test_fraction": 0.4}, "different training images"),
        ({"model.descriptor": "RadialSignature"}, "different model configuration"),
        ({"ckpt_path": MODEL_PATH}, "no optimizer state"),
        ({"trainer.max_epochs": 1}, "max_epochs"),
    ],
)
def test_resume_rejects_incompatible_flags(changed_flags, expected_message, image_directory, capture_cli_error):
    flags = MOMENT_FLAGS | MLP_FLAGS | HOLDOUT_FLAGS | {"data.root": image_directory}
    run_command("fit", flags)
    message = capture_cli_error(run_command, "fit", flags, {"ckpt_path": LAST_CHECKPOINT_PATH}, changed_flags)
    assert expected_message in message


@pytest.mark.parametrize(
    ("head_flags", "max_bytes"), [({}, 100), ({}, 15_000), (MLP_FLAGS, 2000)], ids=["model", "report", "epoch"]
)
def test_fit_on_full_disk_preserves_previous_run(head_flags, max_bytes, image_directory, capture_cli_error):
    flags = MOMENT_FLAGS | HOLDOUT_FLAGS | {"data.root": image_directory}
    run_command("fit", flags)
    expected_files = read_directory_files(DEFAULT_RUN_DIRECTORY)
    with limit_file_size(max_bytes):
        message = capture_cli_error(run_command, "fit", flags, head_flags, {"data.cache_dir": "cache"})
    assert "too large" in message
    assert read_directory_files(DEFAULT_RUN_DIRECTORY) == expected_files


@pytest.mark.parametrize("suffix", ["parquet", "csv", "npz"])
@pytest.mark.parametrize("max_bytes", [500, 2000], ids=["shard", "output"])
def test_extract_on_full_disk_preserves_previous_output(suffix, max_bytes, image_directory, capture_cli_error):
    flags = {"data.root": image_directory, "output": f"out/features.{suffix}"}
    run_command("extract", GRID_MEAN_FLAGS, flags)
    expected_files = read_directory_files("out")
    with limit_file_size(max_bytes):
        assert "too large" in capture_cli_error(run_command, "extract", MOMENT_FLAGS, flags)
    actual_files = {name: content for name, content in read_directory_files("out").items() if ".parts" not in name}
    assert actual_files == expected_files


def test_fit_reports_non_finite_feature_and_image(capture_cli_error):
    root = write_class_directories(Path("images"))
    save_image(root / "light/white.png", make_white_image())
    message = capture_cli_error(run_command, "fit", GRID_MEAN_FLAGS, root=root)
    assert "cell/0 is nan for the image light/white.png" in message


def test_fit_aborts_on_non_finite_loss(image_directory, capture_cli_error):
    flags = MOMENT_FLAGS | HOLDOUT_FLAGS | MLP_FLAGS | {"model.learning_rate": 1e30}
    message = capture_cli_error(run_command, "fit", flags, root=image_directory)
    assert "loss is" in message
    assert "--model.learning_rate" in message
    assert not MODEL_PATH.exists()
