"""Commands back up each existing file that they replace, including the files of other programs."""

import errno
import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import torchsig
from tests.support import (
    DEFAULT_RUN_DIRECTORY,
    HOLDOUT_FLAGS,
    IMAGE_COUNT,
    MOMENT_FLAGS,
    REPOSITORY_ROOT,
    GridMeanDescriptor,
    extract_grid_means,
    fit_moment_model,
    list_entry_names,
    read_csv,
    read_directory_files,
    read_held_out_table,
    read_metrics,
    run_command,
    write_class_directories,
)
from torchsig import InputError
from torchsig.commands.demo import write_demo_images
from torchsig.commands.export import export_model
from torchsig.data.feature_files import read_features
from torchsig.data.features import extraction
from torchsig.evaluation.inspection.saving import save_figure

TABLE_SUFFIXES = ["csv", "parquet", "npz"]


@pytest.mark.parametrize("suffix", TABLE_SUFFIXES)
def test_identical_table_creates_no_backup(suffix, image_directory, checkpoint_path):
    for _ in range(2):
        extract_grid_means(image_directory, f"features.{suffix}")
        torchsig.predict(checkpoint_path, image_directory, output=f"predictions.{suffix}")
    assert set(list_entry_names()) - {"features.csv.json"} == {f"features.{suffix}", f"predictions.{suffix}"}


@pytest.mark.parametrize("suffix", TABLE_SUFFIXES)
def test_replaced_table_is_backed_up_with_metadata(suffix, image_directory, checkpoint_path, capsys):
    output = Path(f"table.{suffix}")
    extract_grid_means(image_directory, output)
    expected = read_features(output)
    extract_grid_means(image_directory, output, batch_size=5, limit_predict_batches=1)
    torchsig.predict(checkpoint_path, image_directory, output=output)
    assert f"Backed up {output} to table.previous-2.{suffix}\n" in capsys.readouterr().out
    actual = read_features(f"table.previous-1.{suffix}")
    assert actual.equals(expected)
    assert actual.attrs == expected.attrs
    assert len(read_features(f"table.previous-2.{suffix}")) == 5
    assert b"prediction" in output.read_bytes()
    assert not Path("table.csv.json").exists()


@pytest.mark.parametrize("suffix", TABLE_SUFFIXES)
def test_edited_table_with_unchanged_metadata_is_backed_up(suffix, image_directory):
    output = Path(f"features.{suffix}")
    extract_grid_means(image_directory, output)
    original_bytes = output.read_bytes()
    edited_bytes = original_bytes
    for encoding in ("utf-8", "utf-32-le"):
        edited_bytes = edited_bytes.replace("cell/1".encode(encoding), "note/1".encode(encoding))
    assert edited_bytes != original_bytes
    assert len(edited_bytes) == len(original_bytes)
    output.write_bytes(edited_bytes)
    extract_grid_means(image_directory, output)
    assert Path(f"features.previous-1.{suffix}").read_bytes() == edited_bytes
    assert output.read_bytes() == original_bytes


@pytest.mark.parametrize("output_format", ["table", "isic"])
def test_user_csv_with_same_header_is_backed_up(output_format, image_directory, checkpoint_path):
    torchsig.predict(checkpoint_path, image_directory / "dark", output="truth.csv", format=output_format)
    user_text = "".join(Path("truth.csv").read_text().splitlines(keepends=True)[:3])
    Path("truth.csv").write_text(user_text)
    torchsig.predict(checkpoint_path, image_directory / "dark", output="truth.csv", format=output_format)
    assert Path("truth.previous-1.csv").read_text() == user_text
    assert len(read_csv("truth.csv")) == 9


def test_user_file_at_sidecar_path_is_backed_up(image_directory):
    Path("features.csv.json").write_text("{}")
    extract_grid_means(image_directory, "features.csv")
    assert Path("features.previous-1.csv.json").read_text() == "{}"
    assert len(read_features("features.csv")) == IMAGE_COUNT


def test_empty_placeholder_file_is_not_backed_up(image_directory):
    Path("features.npz").touch()
    extract_grid_means(image_directory, "features.npz")
    assert list_entry_names() == ["features.npz"]
    assert len(read_features("features.npz")) == IMAGE_COUNT


def test_outputs_of_previous_release_are_backed_up(image_directory, checkpoint_path):
    with tarfile.open(REPOSITORY_ROOT / "tests/released/0.2.0.tar.xz") as archive:
        archive.extractall("release")
    directory = Path("release/runs/objects")
    expected_contents = set(read_directory_files(directory).values())
    fit_moment_model(image_directory, directory)
    torchsig.predict(checkpoint_path, image_directory, output=directory / "predictions.csv")
    for suffix in TABLE_SUFFIXES:
        extract_grid_means(image_directory, directory / f"features.{suffix}")
        assert len(read_features(directory / f"features.{suffix}")) == IMAGE_COUNT
    assert expected_contents <= set(read_directory_files(directory).values())


@pytest.mark.parametrize("suffix", TABLE_SUFFIXES)
def test_failed_extract_preserves_complete_table_and_resumes(suffix, monkeypatch):
    monkeypatch.setattr(extraction, "MAX_SHARD_SIZE", 9)
    root = write_class_directories(Path("images"))
    output = Path(f"features.{suffix}")
    extract_grid_means(root, output)
    table_bytes = output.read_bytes()
    image_bytes = (root / "dark/00.png").read_bytes()
    (root / "dark/00.png").write_bytes(b"corrupt")
    with pytest.raises(
        InputError, match=f"Wrote 26 readable images to features.partial.{suffix}. {output} is unchanged"
    ):
        extract_grid_means(root, output)
    assert output.read_bytes() == table_bytes
    assert len(read_features(f"features.partial.{suffix}")) == IMAGE_COUNT - 1

    GridMeanDescriptor.image_count = 0
    extract_grid_means(root, output, skip_unreadable=True)
    assert GridMeanDescriptor.image_count == 0
    assert len(read_features(output)) == IMAGE_COUNT - 1
    assert Path(f"features.previous-1.{suffix}").read_bytes() == table_bytes

    (root / "dark/00.png").write_bytes(image_bytes)
    extract_grid_means(root, output)
    assert output.read_bytes() == table_bytes
    assert not Path(f"{output}.parts").exists()


def test_failed_extract_preserves_shards_of_interrupted_extract(monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    paths = sorted(write_class_directories(Path("images")).rglob("*.png"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("torchsig.commands.inference.write_table", raise_interrupt)
        extract_grid_means(paths, "features.npz")
    Path("images/dark").rename("unmounted")
    with pytest.raises(InputError, match="Unreadable images"):
        extract_grid_means(paths, "features.npz")
    Path("unmounted").rename("images/dark")
    GridMeanDescriptor.image_count = 0
    extract_grid_means(paths, "features.npz")
    assert GridMeanDescriptor.image_count == 0
    assert len(read_features("features.npz")) == IMAGE_COUNT


@pytest.mark.parametrize("suffix", ["png", "jpg", "pdf", "svg"])
def test_save_figure_backs_up_only_different_content(suffix):
    output = Path(f"stages.{suffix}")
    output.write_bytes(b"annotated")
    for _ in range(2):
        figure = Figure((1, 1))
        figure.add_subplot().imshow(np.eye(3))
        save_figure(figure, output)
    assert len(list_entry_names()) == 2
    assert Path(f"stages.previous-1.{suffix}").read_bytes() == b"annotated"


def test_class_map_backs_up_edited_map_and_never_replaces_input(image_directory, checkpoint_path):
    shutil.copy(image_directory / "dark/00.png", "a.png")
    edited_bytes = (image_directory / "light/00.png").read_bytes()
    Path("a.png.map.png").write_bytes(edited_bytes)
    with pytest.raises(InputError, match=r"a\.png\.map\.png is an input"):
        torchsig.predict(checkpoint_path, ".", tile=16, maps=".")
    torchsig.predict(checkpoint_path, "a.png", tile=16, maps=".")
    assert Path("a.png.map.previous-1.png").read_bytes() == edited_bytes
    assert Path("a.png.map.png").read_bytes() != edited_bytes


def test_export_backs_up_onnx_file_of_different_producer(checkpoint_path):
    pytest.importorskip("onnxruntime")
    pytorch_onnx_header = b"\x08\x07\x12\x07pytorch"
    Path("model.onnx").write_bytes(pytorch_onnx_header)
    export_model(str(checkpoint_path))
    assert Path("model.previous-1.onnx").read_bytes() == pytorch_onnx_header
    assert b"torchsig" in Path("model.onnx").read_bytes()[:16]


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_save_replaces_checkpoint_and_backs_up_previous(has_hard_links, checkpoint_path, monkeypatch):
    def reject_link(*_):
        raise OSError(errno.EPERM, "The file system has no hard links")

    if not has_hard_links:
        monkeypatch.setattr(os, "link", reject_link)
    for version in (1, 2, 2):
        torchsig.save(torchsig.load(checkpoint_path), "model.ckpt", version=version)
    versions = {name: torchsig.load(name).records["version"] for name in list_entry_names()}
    assert versions == {"model.ckpt": 2, "model.previous-1.ckpt": 1}


def test_cleanup_preserves_user_files_named_like_outputs(image_directory):
    unchanged_names = [".draft-chapter1/text", ".draft-0123abcd/text", ".f.npz.0123abcd.tmp", "new-1/model.ckpt"]
    unchanged_names += ["f.npz.parts/0.npz", "f.npz.parts/torchsig-notes.txt", "previous-1/config.yaml"]
    moved_names = ["last.ckpt", "config.yaml", "report.html"]
    for name in unchanged_names + moved_names:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(name)
    fit_moment_model(image_directory, ".")
    extract_grid_means(image_directory, "f.npz")
    assert [Path(name).read_text() for name in unchanged_names] == unchanged_names
    assert [Path("previous-2", name).read_text() for name in moved_names] == moved_names


def test_demo_moves_user_images_to_backup_directory():
    Path("images/train/brick").mkdir(parents=True)
    Path("images/train/brick/00.png").write_bytes(b"user data")
    for _ in range(2):
        write_demo_images(Path("images"))
    assert read_directory_files("images.previous-1") == {"train/brick/00.png": b"user data"}
    assert len(read_directory_files("images")) == 180
    assert len(list_entry_names()) == 2


@pytest.mark.parametrize(("function_name", "file_name"), [("rename", "held_out.csv"), ("replace", "report.html")])
def test_failed_rename_preserves_both_runs(function_name, file_name, image_directory, monkeypatch):
    run_directory = DEFAULT_RUN_DIRECTORY
    fit_moment_model(image_directory, run_directory)
    expected_files = read_directory_files(run_directory)
    original_function = getattr(os, function_name)

    def move_unless_in_use(source, destination):
        if run_directory / file_name in (Path(source), Path(destination)) and "previous-1" not in Path(source).parts:
            raise PermissionError(errno.EACCES, "In use", str(source))
        original_function(source, destination)

    monkeypatch.setattr(os, function_name, move_unless_in_use)
    with pytest.raises(OSError, match="new-1"):
        fit_moment_model(image_directory, run_directory, seed=1)
    assert set(read_directory_files(run_directory / "new-1")) == set(expected_files)
    shutil.rmtree(run_directory / "new-1")
    assert read_directory_files(run_directory) == expected_files
    assert set(list_entry_names(run_directory)) == set(expected_files)


def test_identical_fits_create_one_backup(image_directory):
    for _ in range(3):
        fit_moment_model(image_directory, DEFAULT_RUN_DIRECTORY)
    assert [path.name for path in DEFAULT_RUN_DIRECTORY.iterdir() if path.is_dir()] == ["previous-1"]
    backup_predictions = read_held_out_table(DEFAULT_RUN_DIRECTORY / "previous-1")
    pd.testing.assert_frame_equal(backup_predictions, read_held_out_table(DEFAULT_RUN_DIRECTORY))


def test_evaluation_subdirectory_is_backed_up_with_its_model(image_directory):
    run_directory = DEFAULT_RUN_DIRECTORY
    run_command("fit", MOMENT_FLAGS, HOLDOUT_FLAGS, root=image_directory)
    fit_files = read_directory_files(run_directory)
    run_command("evaluate", MOMENT_FLAGS, {"data.folds": 2}, root=image_directory, run_directory=run_directory)
    assert fit_files.items() < read_directory_files(run_directory).items()
    assert read_metrics(run_directory / "evaluate")["images"] == IMAGE_COUNT

    run_command("fit", MOMENT_FLAGS, HOLDOUT_FLAGS, root=image_directory)
    assert not read_directory_files(run_directory / "evaluate")
    assert read_metrics(run_directory / "previous-1/evaluate")["images"] == IMAGE_COUNT
