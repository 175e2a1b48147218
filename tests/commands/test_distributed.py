"""Commands produce the same results with two CPU processes as with one."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import pytest
import torch

import torchsig
from tests.support import (
    GRID_MEAN_FLAGS,
    HOLDOUT_FLAGS,
    IMAGE_COUNT,
    MLP_FLAGS,
    MOMENT_FLAGS,
    GridMeanDescriptor,
    build_argv,
    make_white_image,
    read_held_out_table,
    read_metrics,
    read_state_dict,
    run_python,
    save_image,
)
from torchsig.cli import main

# Process startup is slow, so one pair of processes runs all commands. Lightning reruns the script to start rank 1.
SCRIPT = """
import contextlib
import io
import json
import os
from pathlib import Path

import torch.distributed
from lightning.pytorch import Callback

from tests.support import GridMeanDescriptor
from torchsig.cli import main

class DeleteImagesCallback(Callback):
    def on_train_epoch_end(self, *_):
        for path in Path("deleted_images/dark").glob("0[0-3].png"):
            path.unlink(missing_ok=True)

rank = os.environ.get("LOCAL_RANK", "0")
results = {}
for case_name, argv in json.loads(Path("commands.json").read_text()).items():
    GridMeanDescriptor.image_count = 0
    stderr = io.StringIO()
    with contextlib.suppress(SystemExit), contextlib.redirect_stderr(stderr):
        main([argument.replace("@RANK", rank) for argument in argv] + ["--trainer.devices", "2"])
    results[case_name] = {"stderr": stderr.getvalue(), "image_count": GridMeanDescriptor.image_count}
Path(f"rank{rank}.json").write_text(json.dumps(results))
torch.distributed.barrier()
"""
HYBRID_FLAGS = {"data.image_size": 32, "model.descriptor.codes": 2}
# 15 training images in batches of 7 end with a batch of one image, so one rank receives an empty batch.
UNEVEN_BATCH_FLAGS = MLP_FLAGS | HOLDOUT_FLAGS | {"data.batch_size": 7, "model.patience": None}
LEARNABLE_FLAGS = {"model.descriptor.learnable": True, "trainer.max_epochs": 1, "model.learning_rate": 1e-4}
FIT_CASES = {
    "closed-form": HYBRID_FLAGS | {"data.folds": 2},
    "gradient": GRID_MEAN_FLAGS | UNEVEN_BATCH_FLAGS,
    "learnable": HYBRID_FLAGS | UNEVEN_BATCH_FLAGS | LEARNABLE_FLAGS,
}


class CommandResults(NamedTuple):
    """The working directory of the commands, and each rank's ``stderr`` and ``image_count`` by case name."""

    directory: Path
    ranks: list[dict]


def build_comparison_commands(image_directory, checkpoint_path, output_directory):
    """Return the arguments, by case name, of the commands that run with both one and two processes."""
    commands = {}
    for case_name, flags in FIT_CASES.items():
        run_directory = f"{output_directory}/{case_name}"
        commands[case_name] = build_argv(
            "fit", flags, {"data.cache_gigabytes": 0}, root=image_directory, run_directory=run_directory
        )
    for command, flags in (("predict", {"ckpt_path": checkpoint_path}), ("extract", GRID_MEAN_FLAGS)):
        commands[command] = build_argv(command, flags, root=image_directory, output=f"{output_directory}/{command}.csv")
    return commands


def prepare_fault_commands(image_directory):
    """Write faulty data sets to the working directory, and return the arguments of the fault cases by name."""
    for directory_name in ("nan_images", "images0", "images1", "deleted_images"):
        shutil.copytree(image_directory, directory_name)
    save_image(Path("nan_images/medium/08.png"), make_white_image())
    Path("images1/dark/00.png").unlink()
    deletion_flags = {
        "trainer.callbacks": {"class_path": "__main__.DeleteImagesCallback"},
        "data.root": "deleted_images",
        "data.skip_unreadable": True,
        "model.augmentation": [{"class_path": "torchvision.transforms.v2.RandomHorizontalFlip"}],
    }
    divergence_flags = MOMENT_FLAGS | UNEVEN_BATCH_FLAGS | {"model.learning_rate": 1e30}
    return {
        "deleted images": build_argv("fit", FIT_CASES["gradient"], deletion_flags, run_directory="restarted"),
        "nan feature in extract": build_argv("extract", GRID_MEAN_FLAGS, root="nan_images"),
        "nan feature in fit": build_argv("fit", GRID_MEAN_FLAGS, root="nan_images"),
        "non-finite loss": build_argv("fit", divergence_flags, root=image_directory),
        "different images": build_argv("fit", MOMENT_FLAGS, root="images@RANK"),
        "different disks": build_argv("extract", MOMENT_FLAGS, root=image_directory, output="disk@RANK/features.csv"),
    }


@pytest.fixture(scope="module")
def command_results(image_directory, checkpoint_path, tmp_path_factory):
    directory = tmp_path_factory.mktemp("distributed")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        commands = prepare_fault_commands(image_directory)
        commands |= build_comparison_commands(image_directory, checkpoint_path, "distributed")
        Path("commands.json").write_text(json.dumps(commands))
        Path("script.py").write_text(SCRIPT)
        process = run_python("script.py")
        assert process.returncode == 0, process.stderr
        for argv in build_comparison_commands(image_directory, checkpoint_path, "single_process").values():
            main(argv)
    return CommandResults(directory, [json.loads((directory / f"rank{rank}.json").read_text()) for rank in (0, 1)])


@pytest.mark.parametrize("case_name", FIT_CASES)
def test_distributed_fit_matches_single_process(case_name, command_results):
    actual_directory = command_results.directory / "distributed" / case_name
    expected_directory = command_results.directory / "single_process" / case_name
    rank_zero_result = command_results.ranks[0][case_name]
    assert rank_zero_result["stderr"] == ""
    assert read_held_out_table(actual_directory).image.is_unique
    pd.testing.assert_frame_equal(
        read_held_out_table(actual_directory), read_held_out_table(expected_directory), atol=2e-3
    )
    assert read_metrics(actual_directory)["confusion"] == read_metrics(expected_directory)["confusion"]
    if case_name == "gradient":
        torchsig.register(GridMeanDescriptor)
        actual_weights = read_state_dict(actual_directory / "model.ckpt")
        expected_weights = read_state_dict(expected_directory / "model.ckpt")
        torch.testing.assert_close(actual_weights, expected_weights, atol=1e-4, rtol=1e-3)


def test_all_ranks_restart_when_images_are_deleted_during_training(command_results):
    assert [results["deleted images"]["stderr"] for results in command_results.ranks] == ["", ""]
    notes = read_metrics(command_results.directory / "restarted")["notes"]
    assert any("skipped (4): dark/00.png" in note for note in notes)


@pytest.mark.parametrize("command", ["predict", "extract"])
def test_distributed_output_table_matches_single_process(command, command_results):
    actual = pd.read_csv(command_results.directory / "distributed" / f"{command}.csv")
    expected = pd.read_csv(command_results.directory / "single_process" / f"{command}.csv")
    assert len(actual) == IMAGE_COUNT
    pd.testing.assert_frame_equal(actual, expected, atol=1e-5)


def test_only_rank_zero_writes_output(command_results):
    assert len(pd.read_csv(command_results.directory / "disk0/features.csv")) == IMAGE_COUNT
    assert not (command_results.directory / "disk1").exists()


@pytest.mark.parametrize("case_name", ["gradient", "extract"])
def test_ranks_partition_images_evenly(case_name, command_results):
    image_counts = [results[case_name]["image_count"] for results in command_results.ranks]
    assert sum(image_counts) == IMAGE_COUNT
    assert min(image_counts) >= 12


@pytest.mark.parametrize(
    ("case_name", "expected_message"),
    [
        ("nan feature in extract", "medium/08.png"),
        ("nan feature in fit", "medium/08.png"),
        ("non-finite loss", "loss is"),
        ("different images", "same images"),
    ],
)
def test_error_on_one_rank_is_reported_by_all_ranks(case_name, expected_message, command_results):
    for results in command_results.ranks:
        assert expected_message in results[case_name]["stderr"]
