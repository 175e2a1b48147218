"""Commands under the environment variables of SLURM, torchrun and non-UTF-8 locales."""

import os
import shutil
from pathlib import Path

import pytest

import torchsig
from tests.support import (
    DEFAULT_RUN_DIRECTORY,
    HOLDOUT_FLAGS,
    IMAGE_COUNT,
    MLP_FLAGS,
    MOMENT_FLAGS,
    build_argv,
    list_entry_names,
    read_held_out_table,
    run_command,
    run_python,
    write_class_directories,
)

SLURM_ENVIRONMENT = {"SLURM_JOB_NAME": "job", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}
NON_UTF8_ENVIRONMENT = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0", "PYTHONIOENCODING": "cp1252"}


def test_slurm_requeue_checkpoint_does_not_initialize_folds(image_directory):
    flags = MOMENT_FLAGS | MLP_FLAGS | {"data.root": image_directory, "data.folds": 2}
    run_command("fit", flags, run_directory="baseline")
    Path("requeued").mkdir()
    shutil.copy("baseline/last.ckpt", "requeued/hpc_ckpt_1.ckpt")
    os.environ.update(SLURM_ENVIRONMENT, SLURM_NTASKS="1")
    for command in ("evaluate", "fit"):
        run_command(command, flags, run_directory="requeued")
        assert read_held_out_table("requeued").equals(read_held_out_table("baseline"))
    assert Path("requeued/previous-1/hpc_ckpt_1.ckpt").exists()


@pytest.mark.parametrize(
    ("environment", "suggested_option"),
    [
        (SLURM_ENVIRONMENT | {"SLURM_NTASKS": "8"}, "--ntasks-per-node"),
        (SLURM_ENVIRONMENT | {"SLURM_NTASKS": "8", "SLURM_NTASKS_PER_NODE": "8"}, "--trainer.devices"),
        ({"TORCHELASTIC_RUN_ID": "0", "WORLD_SIZE": "2", "RANK": "1", "LOCAL_RANK": "1"}, "--trainer.devices"),
    ],
    ids=["sbatch", "srun", "torchrun"],
)
def test_task_count_mismatch_is_rejected_only_by_cli(environment, suggested_option, image_directory, capture_cli_error):
    os.environ.update(environment)
    assert suggested_option in capture_cli_error(run_command, "extract", MOMENT_FLAGS, root=image_directory)
    assert not list_entry_names()
    features = torchsig.extract(image_directory, descriptor=torchsig.MomentDescriptor(1, 1), image_size=16)
    assert len(features) == IMAGE_COUNT


def test_configs_and_stdout_use_utf8_in_any_locale():
    write_class_directories(Path("images"), images_per_class=3, gray_levels={"a": 40, "b": 180})
    labels = {"a": "良", "b": "恶"}
    rows = [f"{directory}/0{index}.png,{label}" for directory, label in labels.items() for index in range(3)]
    Path("labels.csv").write_text("\n".join(["image,结果", *rows]), "utf-8")
    Path("config.yaml").write_text("data:\n  label_column: 结果\n", "utf-8")
    argv = build_argv("fit", MOMENT_FLAGS, HOLDOUT_FLAGS, config="config.yaml", root="images", labels="labels.csv")
    process = run_python("-m", "torchsig", *argv, **NON_UTF8_ENVIRONMENT)
    assert process.returncode == 0, process.stderr
    assert "良" in process.stdout
    assert set(read_held_out_table(DEFAULT_RUN_DIRECTORY).label) == set(labels.values())
