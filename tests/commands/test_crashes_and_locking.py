"""No output is lost when a job is killed, or when jobs run concurrently in processes or threads."""

import itertools
import multiprocessing
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback

import torchsig
from tests.support import (
    GRID_MEAN_FEATURE_COUNT,
    IMAGE_COUNT,
    GridMeanDescriptor,
    extract_grid_means,
    fit_moment_model,
    list_entry_names,
    read_directory_files,
)
from torchsig import InputError
from torchsig.data.feature_files import read_features
from torchsig.outputs.locks import lock_directory_for_job
from torchsig.tasks import ClassificationTask

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")

RUN_DIRECTORY = Path("run")
TIMEOUT_SECONDS = 120


def start_forked_process(function, *args):
    def call_function():
        # The parent's thread pool does not exist in a forked child.
        torch.set_num_threads(1)
        function(*args)

    process = multiprocessing.get_context("fork").Process(target=call_function)
    process.start()
    return process


def wait_for_exit_code(process):
    process.join(TIMEOUT_SECONDS)
    exit_code = process.exitcode
    process.kill()
    return exit_code


def kill_current_process(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def kill_before_rename(rename_index):
    """Kill this process at the zero-based call ``rename_index`` of ``os.rename``, ``os.replace`` and ``os.link``."""
    call_indices = itertools.count()

    def wrap_function(function):
        def call_function_or_kill_process(*args):
            if next(call_indices) == rename_index:
                kill_current_process()
            return function(*args)

        return call_function_or_kill_process

    for function_name in ("rename", "replace", "link"):
        setattr(os, function_name, wrap_function(getattr(os, function_name)))


def read_run_files(directory):
    """Return the bytes of each file in ``directory`` by relative path, excluding backups and temporary files."""
    excluded_prefixes = (".", "previous-", "new-")
    return {
        name: content
        for name, content in read_directory_files(directory).items()
        if not any(part.startswith(excluded_prefixes) for part in Path(name).parts)
    }


def test_fit_killed_at_any_rename_preserves_both_runs_without_mixing_files(image_directory):
    fit_moment_model(image_directory, "new", seed=1, refit=False)
    fit_moment_model(image_directory, "old", seed=0, refit=False)
    torchsig.test("old/model.ckpt", image_directory, output="old")
    old_files = read_directory_files("old")
    new_files = read_directory_files("new")
    assert all(old_files[name] != new_files[name] for name in new_files)

    def fit_until_killed(rename_index):
        kill_before_rename(rename_index)
        fit_moment_model(image_directory, RUN_DIRECTORY, seed=1, refit=False)

    for rename_index in itertools.count():
        shutil.rmtree(RUN_DIRECTORY, ignore_errors=True)
        shutil.copytree("old", RUN_DIRECTORY)
        exit_code = wait_for_exit_code(start_forked_process(fit_until_killed, rename_index))
        assert exit_code in (0, -signal.SIGKILL)
        current_files = read_run_files(RUN_DIRECTORY)
        assert torchsig.load(RUN_DIRECTORY / "model.ckpt").classes == ["dark", "light", "medium"]
        assert current_files.items() <= old_files.items() or current_files.items() <= new_files.items()
        assert old_files in (current_files, read_run_files(RUN_DIRECTORY / "previous-1"))
        if current_files != old_files:
            assert new_files in (current_files, read_directory_files(RUN_DIRECTORY / "new-1"))
        if exit_code == 0:
            break
    assert rename_index > len(old_files) + len(new_files)


class KillAfterFirstEpochCallback(Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.current_epoch == 1:
            kill_current_process()


@pytest.mark.parametrize("stage", ["training", "writing"])
def test_fit_killed_before_publishing_preserves_previous_run_and_releases_lock(stage, image_directory):
    fit_moment_model(image_directory, RUN_DIRECTORY)
    old_files = read_directory_files(RUN_DIRECTORY)

    def fit_until_killed():
        ClassificationTask.render_report = kill_current_process
        callbacks = [KillAfterFirstEpochCallback()] if stage == "training" else []
        head = torchsig.MLPHead(hidden=[4])
        fit_moment_model(image_directory, RUN_DIRECTORY, head=head, max_epochs=2, logger=False, callbacks=callbacks)

    assert wait_for_exit_code(start_forked_process(fit_until_killed)) == -signal.SIGKILL
    assert old_files.items() < read_directory_files(RUN_DIRECTORY).items()
    assert isinstance(torchsig.load(RUN_DIRECTORY / "last.ckpt").head, torchsig.MLPHead)
    fit_moment_model(image_directory, RUN_DIRECTORY, seed=1)
    assert old_files.items() < read_directory_files(RUN_DIRECTORY / "previous-1").items()
    assert set(list_entry_names(RUN_DIRECTORY)) == {*old_files, "previous-1"}


def test_extract_killed_at_any_rename_preserves_csv_and_sidecar_consistency(image_directory):
    extract_grid_means(image_directory, "old/f.csv")
    expected = read_features("old/f.csv")

    def extract_until_killed(rename_index):
        kill_before_rename(rename_index)
        extract_grid_means(image_directory, RUN_DIRECTORY / "f.csv", repeat_count=2)

    for rename_index in itertools.count():
        shutil.rmtree(RUN_DIRECTORY, ignore_errors=True)
        shutil.copytree("old", RUN_DIRECTORY)
        exit_code = wait_for_exit_code(start_forked_process(extract_until_killed, rename_index))
        assert exit_code in (0, -signal.SIGKILL)
        tables = [read_features(path) for path in RUN_DIRECTORY.glob("*.csv") if Path(f"{path}.json").exists()]
        assert any(table.equals(expected) for table in tables)
        for table in tables:
            descriptor_options = table.attrs["descriptor"]["options"]
            assert len(table.columns) == GRID_MEAN_FEATURE_COUNT * descriptor_options["repeat_count"]
        if exit_code == 0:
            break
    assert rename_index > 3


@contextmanager
def pause_job(job, worker_kind, monkeypatch):
    """Run ``job`` in a process or thread, and pause it at its first batch of features until the block ends."""
    use_process = worker_kind == "process"
    event_class = multiprocessing.get_context("fork").Event if use_process else threading.Event
    paused_event = event_class()
    resumed_event = event_class()
    original_describe = GridMeanDescriptor.describe

    def describe_after_pause(self, images):
        paused_event.set()
        assert resumed_event.wait(TIMEOUT_SECONDS)
        return original_describe(self, images)

    monkeypatch.setattr(GridMeanDescriptor, "describe", describe_after_pause)
    with ThreadPoolExecutor() as executor:
        worker = start_forked_process(job) if use_process else executor.submit(job)
        try:
            assert paused_event.wait(TIMEOUT_SECONDS)
            yield
        finally:
            resumed_event.set()
            if use_process:
                assert wait_for_exit_code(worker) == 0
            else:
                assert worker.result() is not None


@pytest.mark.parametrize("worker_kind", ["process", "thread"])
def test_running_fit_locks_run_directory(worker_kind, image_directory, checkpoint_path, monkeypatch):
    fit_moment_model(image_directory, RUN_DIRECTORY)
    Path("link").symlink_to(RUN_DIRECTORY)
    old_files = read_directory_files(RUN_DIRECTORY)

    def fit_grid_mean_model():
        options = {"image_size": 16, "folds": 2, "output": RUN_DIRECTORY, "accelerator": "cpu"}
        return torchsig.fit(image_directory, descriptor=GridMeanDescriptor(), **options)

    with pause_job(fit_grid_mean_model, worker_kind, monkeypatch):
        # The root does not exist, which shows that the lock is checked before any input is read.
        for start_job in (
            lambda: fit_moment_model("absent", RUN_DIRECTORY.absolute()),
            lambda: torchsig.evaluate("absent", output="link"),
            lambda: torchsig.test(RUN_DIRECTORY / "model.ckpt", "absent", output="link/test"),
        ):
            with pytest.raises(InputError, match="Another job is writing"):
                start_job()
        torchsig.save(torchsig.load(checkpoint_path), RUN_DIRECTORY / "model.ckpt", version=7)
    torchsig.register(GridMeanDescriptor)
    assert isinstance(torchsig.load(RUN_DIRECTORY / "model.ckpt").descriptor, GridMeanDescriptor)
    assert torchsig.load(RUN_DIRECTORY / "previous-1/model.ckpt").records["version"] == 7
    assert set(old_files.values()) < set(read_directory_files(RUN_DIRECTORY).values())


@pytest.mark.parametrize("worker_kind", ["process", "thread"])
def test_running_extract_locks_only_its_output_file(worker_kind, image_directory, checkpoint_path, monkeypatch):
    Path("link").symlink_to(RUN_DIRECTORY)
    with pause_job(lambda: extract_grid_means(image_directory, RUN_DIRECTORY / "f.npz"), worker_kind, monkeypatch):
        with pytest.raises(InputError, match="Another job is writing"):
            torchsig.predict(checkpoint_path, "absent", output="link/f.npz")
        torchsig.predict(checkpoint_path, image_directory, output="link/predictions.csv")
    assert set(list_entry_names(RUN_DIRECTORY)) == {"f.npz", "predictions.csv"}
    assert len(read_features(RUN_DIRECTORY / "f.npz")) == IMAGE_COUNT


def test_concurrent_saves_preserve_every_model(checkpoint_path):
    model = torchsig.load(checkpoint_path)

    def save_version(version):
        torchsig.save(model, RUN_DIRECTORY / "model.ckpt", version=version)

    with ThreadPoolExecutor(6) as executor:
        list(executor.map(save_version, range(12)))

    assert sorted(torchsig.load(path).records["version"] for path in RUN_DIRECTORY.iterdir()) == list(range(12))


def test_orphaned_child_process_does_not_hold_lock(image_directory):
    read_descriptor, write_descriptor = os.pipe()

    def fork_worker_and_kill_parent():
        with lock_directory_for_job(RUN_DIRECTORY):
            if os.fork() == 0:
                os.close(write_descriptor)
                os.read(read_descriptor, 1)
                os._exit(0)
            kill_current_process()

    try:
        process = start_forked_process(fork_worker_and_kill_parent)
        # Process.join would block, because the worker inherits the sentinel pipe that join waits on.
        _, wait_status = os.waitpid(process.pid, 0)
        assert os.waitstatus_to_exitcode(wait_status) == -signal.SIGKILL
        fit_moment_model(image_directory, RUN_DIRECTORY)
    finally:
        os.close(read_descriptor)
        os.close(write_descriptor)
    assert set(list_entry_names(RUN_DIRECTORY)) == {"model.ckpt", "metrics.json", "held_out.csv", "report.html"}
