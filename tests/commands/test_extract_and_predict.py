"""The output files and resumable shards of ``extract`` and ``predict``."""

import importlib
import json
import os
import signal
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch

import torchsig
from tests.support import (
    GRID_MEAN_FEATURE_COUNT,
    GRID_MEAN_FLAGS,
    IMAGE_COUNT,
    MOMENT_FLAGS,
    GridMeanDescriptor,
    build_argv,
    list_entry_names,
    make_noise_image,
    make_white_image,
    read_csv,
    run_command,
    run_python,
    save_image,
    write_class_directories,
)
from torchsig.cli import main
from torchsig.data import feature_files
from torchsig.data.feature_files import read_features
from torchsig.data.features import extraction
from torchsig.data.images import read_image
from torchsig.model import serialization

OFFSET_DESCRIPTOR_SOURCE = """
from tests.support import GridMeanDescriptor

class OffsetDescriptor(GridMeanDescriptor):
    def describe(self, images):
        return super().describe(images) + {offset}
"""


def write_linked_images(root, image_count):
    """Write ``image_count`` images to ``root``, as hard links to seven distinct files."""
    distinct_count = 7
    for index in range(distinct_count):
        save_image(root / f"{index:05}.png", make_noise_image(100, index))
    for index in range(distinct_count, image_count):
        os.link(root / f"{index % distinct_count:05}.png", root / f"{index:05}.png")
    return root


@pytest.mark.parametrize("suffix", ["parquet", "csv", "npz"])
def test_extract_writes_features_and_descriptor_options(suffix, image_directory):
    run_command("extract", MOMENT_FLAGS, root=image_directory, output=f"out/features.{suffix}")
    features = read_features(f"out/features.{suffix}")
    descriptor = torchsig.MomentDescriptor(2, 1)
    image_names = sorted(path.relative_to(image_directory).as_posix() for path in image_directory.rglob("*.png"))
    assert list(features.index) == image_names
    assert list(features) == descriptor.feature_names
    descriptor_options = features.attrs["descriptor"]["options"]
    assert descriptor_options["radial_order"] == 2
    images = torch.stack([read_image(image_directory / name, torchsig.Preprocess(16)) for name in image_names])
    np.testing.assert_allclose(features.to_numpy(), descriptor(images), atol=1e-6)
    assert set(list_entry_names("out")) <= {f"features.{suffix}", "features.csv.json"}


def test_extract_uses_checkpoint_descriptor_and_image_size(image_directory, checkpoint_path):
    run_command("extract", ckpt=checkpoint_path, root=image_directory)
    run_command("extract", MOMENT_FLAGS, root=image_directory, output="expected.parquet")
    assert read_features("features.parquet").equals(read_features("expected.parquet"))


def test_extract_rejects_descriptor_that_conflicts_with_checkpoint(checkpoint_path, capture_cli_error):
    message = capture_cli_error(run_command, "extract", {"model.descriptor": "RadialSignature"}, ckpt=checkpoint_path)
    assert "different descriptor" in message


def test_predict_rejects_image_size_that_conflicts_with_checkpoint(image_directory, checkpoint_path, capture_cli_error):
    flags = {"data.image_size": 64}
    message = capture_cli_error(run_command, "predict", flags, ckpt=checkpoint_path, root=image_directory)
    assert "image_size 16" in message


def test_extract_default_descriptor_needs_no_fit(image_directory):
    run_command("extract", {"data.image_size": 32}, root=image_directory / "dark")
    assert list(read_features("features.parquet")) == torchsig.HybridDescriptor(codes=0).feature_names


def test_extract_rejects_unfitted_descriptor(image_directory, capture_cli_error):
    flags = {"model.descriptor": "HybridDescriptor"}
    assert "not fitted" in capture_cli_error(run_command, "extract", flags, root=image_directory)


def test_predict_loads_custom_descriptor_class_only_when_specified(image_directory, capture_cli_error):
    run_command("fit", GRID_MEAN_FLAGS, {"model.descriptor.repeat_count": 2, "data.folds": 2}, root=image_directory)
    serialization._registered_classes.clear()
    message = capture_cli_error(run_command, "predict", ckpt="runs/fit/model.ckpt", root=image_directory)
    assert "GridMeanDescriptor" in message
    run_command("predict", GRID_MEAN_FLAGS, ckpt="runs/fit/model.ckpt", root=image_directory)
    assert read_csv("predictions.csv").prediction.tolist() == ["dark"] * 9 + ["light"] * 9 + ["medium"] * 9


def test_predict_accepts_list_of_files(image_directory, checkpoint_path):
    paths = [(image_directory / name).as_posix() for name in ("dark/00.png", "light/03.png")]
    Path("list.txt").write_text("\n".join(paths))
    for root_arguments in (paths, [json.dumps(paths)], ["list.txt"]):
        main([*build_argv("predict", ckpt=checkpoint_path), "--data.root", *root_arguments])
        predictions = read_csv("predictions.csv")
        assert predictions.image.tolist() == paths
        assert predictions.prediction.tolist() == ["dark", "light"]


@pytest.mark.parametrize("command", ["predict", "extract"])
def test_command_writes_readable_images_and_reports_unreadable(command, checkpoint_path, capture_cli_error, capsys):
    root = write_class_directories(Path("images"))
    truncated_path = root / "dark/04.png"
    truncated_path.write_bytes(truncated_path.read_bytes()[:200])
    flags = {"ckpt_path": checkpoint_path, "data.root": root, "output": "out.csv", "data.batch_size": 1}
    assert "dark/04.png" in capture_cli_error(run_command, command, flags)
    expected = read_csv("out.csv")
    assert len(expected) == IMAGE_COUNT - 1
    assert "dark/04.png" not in set(expected.image)

    flags["data.skip_unreadable"] = True
    run_command(command, flags)
    assert "dark/04.png" in capsys.readouterr().out
    assert read_csv("out.csv").equals(expected)
    assert "04.png" in capture_cli_error(run_command, command, flags, root=truncated_path)
    assert read_csv("out.csv").equals(expected)


def test_extract_output_is_independent_of_worker_count(capture_cli_error):
    root = write_linked_images(Path("images"), 70)
    (root / "empty.png").touch()
    for worker_count in (0, 2):
        flags = MOMENT_FLAGS | {"data.num_workers": worker_count, "data.batch_size": 16}
        assert "empty.png" in capture_cli_error(run_command, "extract", flags, root=root, output=f"{worker_count}.npz")
    np.testing.assert_allclose(read_features("0.npz"), read_features("2.npz"), atol=1e-6)


def test_extract_resumes_after_sigkill_and_writes_identical_file():
    image_count = 1100
    root = write_linked_images(Path("images"), image_count)
    flags = GRID_MEAN_FLAGS | {"data.num_workers": 0}
    process = run_python("-m", "torchsig", *build_argv("extract", flags, root=root), TEST_KILL_AFTER="700")
    assert process.returncode == -signal.SIGKILL
    assert not Path("features.parquet").exists()
    run_command("extract", flags, root=root)
    assert GridMeanDescriptor.image_count == image_count - extraction.MAX_SHARD_SIZE
    run_command("extract", flags, root=root, output="expected.parquet")
    assert Path("features.parquet").read_bytes() == Path("expected.parquet").read_bytes()
    assert set(list_entry_names()) == {"images", "features.parquet", "expected.parquet"}


@pytest.mark.parametrize(
    ("modified_component", "recomputed_count"), [(None, 7), ("image", 8), ("shard", 17), ("option", 27)]
)
def test_extract_recomputes_only_changed_images_and_corrupt_parts(
    modified_component, recomputed_count, monkeypatch, capture_cli_error
):
    monkeypatch.setattr(extraction, "MAX_SHARD_SIZE", 10)
    root = write_class_directories(Path("images"))
    save_image(root / "medium/08.png", make_white_image())
    message = capture_cli_error(run_command, "extract", GRID_MEAN_FLAGS, root=root)
    assert "cell/0 is nan for the image medium/08.png" in message

    save_image(root / "medium/08.png", make_noise_image(110, 0))
    flags = dict(GRID_MEAN_FLAGS)
    if modified_component == "image":
        save_image(root / "dark/00.png", make_noise_image(90, 0))
    elif modified_component == "shard":
        shard_path = next(Path("features.parquet.parts").glob("*.npz"))
        shard_bytes = shard_path.read_bytes()
        shard_path.write_bytes(shard_bytes[:1000] + b"bad" + shard_bytes[1003:])
    elif modified_component == "option":
        flags["data.image_size"] = 20
    GridMeanDescriptor.image_count = 0
    run_command("extract", flags, root=root)
    assert GridMeanDescriptor.image_count == recomputed_count


@pytest.mark.parametrize("suffix", ["parquet", "npz"])
def test_extract_streams_rows_with_bounded_memory(suffix, monkeypatch):
    monkeypatch.setattr(extraction, "MAX_SHARD_SIZE", 32)
    monkeypatch.setattr(feature_files, "_ROW_GROUP_BYTES", 1 << 18)
    monkeypatch.setattr("torchsig.data.extraction.tracker.MAX_PART_SHARDS", 1)
    flags = GRID_MEAN_FLAGS | {"model.descriptor.repeat_count": 40, "data.num_workers": 0}
    peak_bytes = {}
    for image_count in (64, 640):
        root = write_linked_images(Path(str(image_count)), image_count)
        tracemalloc.start()
        run_command("extract", flags, root=root, output=f"features.{suffix}")
        _, peak_bytes[image_count] = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    row_bytes = GRID_MEAN_FEATURE_COUNT * 40 * np.dtype(np.float32).itemsize
    assert peak_bytes[640] - peak_bytes[64] < 0.25 * (640 - 64) * row_bytes


def test_predict_rejects_label_table_as_output(image_directory, checkpoint_path, capture_cli_error):
    Path("labels.csv").write_text("image,label\n")
    Path("config.yaml").write_text("data:\n  labels: labels.csv")
    flags = {"data.root": image_directory, "config": "config.yaml", "output": "labels.csv"}
    assert "is an input" in capture_cli_error(run_command, "predict", flags, ckpt=checkpoint_path)


def test_extract_error_groups_unreadable_images_by_cause(capture_cli_error):
    empty_file_names = [f"{index:02}.png" for index in range(12)]
    Path("images").mkdir()
    for name in empty_file_names:
        Path("images", name).touch()
    assert "and 7 more" in capture_cli_error(run_command, "extract", MOMENT_FLAGS, root="images")
    save_image(Path("images/good.png"), make_noise_image(90, 0))
    message = capture_cli_error(run_command, "extract", MOMENT_FLAGS, root="images")
    assert message.count("empty") == 1
    assert all(name in message for name in empty_file_names)


def test_extract_invalidates_shards_when_descriptor_source_changes(monkeypatch, tmp_path):
    monkeypatch.setattr(extraction, "MAX_SHARD_SIZE", 10)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    root = write_class_directories(Path("images"))

    def extract_features_with_offset(offset):
        Path("edited_descriptor.py").write_text(OFFSET_DESCRIPTOR_SOURCE.format(offset=offset))
        module = importlib.reload(importlib.import_module("edited_descriptor"))
        return torchsig.extract(root, descriptor=module.OffsetDescriptor(), image_size=16, output="features.npz")

    save_image(root / "medium/08.png", make_white_image())
    with pytest.raises(torchsig.InputError, match="is nan"):
        extract_features_with_offset(0)
    assert len(list(Path("features.npz.parts").glob("*.npz"))) == 2
    save_image(root / "medium/08.png", make_noise_image(110, 0))
    assert (extract_features_with_offset(10)["cell/0"] > 10).all()


def test_extract_invalidates_shards_of_files_replaced_during_run(monkeypatch, capture_cli_error):
    monkeypatch.setattr(extraction, "MAX_SHARD_SIZE", 10)
    root = write_class_directories(Path("images"))
    replacement_root = write_class_directories(Path("replacement"), seed=1)
    save_image(replacement_root / "medium/08.png", make_white_image())
    expected = torchsig.extract(root, descriptor=GridMeanDescriptor(), image_size=16).set_index("image")

    def replace_images_and_compute_rows(*args):
        root.rename("original")
        replacement_root.rename(root)
        return extraction.compute_rows(*args)

    with monkeypatch.context() as patch:
        patch.setattr("torchsig.data.extraction.shards.compute_rows", replace_images_and_compute_rows)
        assert "is nan" in capture_cli_error(run_command, "extract", GRID_MEAN_FLAGS, root=root)
    root.rename(replacement_root)
    Path("original").rename(root)
    run_command("extract", GRID_MEAN_FLAGS, root=root)
    np.testing.assert_array_equal(read_features("features.parquet"), expected)
