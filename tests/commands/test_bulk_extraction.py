"""Dataset directories, job arrays and executors all produce the rows of an in-memory run."""

import os
import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import torchsig
from tests.storage_support import encode_image, make_class_images, write_directory, write_tar
from tests.support import (
    GRID_MEAN_FLAGS,
    GridMeanDescriptor,
    extract_grid_means,
    make_noise_image,
    make_white_image,
    read_directory_files,
    run_command,
)
from torchsig import InputError
from torchsig.data.extraction import streams
from torchsig.data.extraction.partitions import Partition
from torchsig.data.feature_files import read_features
from torchsig.data.features import extraction
from torchsig.data.images import profiles
from torchsig.outputs.directories import LocalDirectory
from torchsig.outputs.locks import lock_directory_for_shard

IMAGE_SHAPE = (16, 32)
IMAGES = make_class_images(size=IMAGE_SHAPE)
NEW_IMAGE = encode_image(make_noise_image(90, 1, IMAGE_SHAPE))
GRAY_IMAGES = {f"{index}.png": encode_image(make_noise_image(90, index)[..., 0]) for index in range(7)}


@pytest.fixture(autouse=True)
def limit_shard_size(monkeypatch):
    monkeypatch.setattr(extraction, "MAX_SHARD_SIZE", 4)


@pytest.fixture
def root():
    return write_directory("images", IMAGES)


def count_computed_images(root, output="features/", **options):
    GridMeanDescriptor.image_count = 0
    extract_grid_means(root, output, **options)
    return GridMeanDescriptor.image_count


def run_job_array(root, shard_count, **options):
    return sum(
        count_computed_images(root, num_shards=shard_count, shard_index=index, **options)
        for index in range(shard_count)
    )


def assert_matches_in_memory_run(root, **options):
    expected = extract_grid_means(root, None, **options).set_index("image").sort_index(kind="stable")
    pd.testing.assert_frame_equal(read_features("features"), expected)
    pandas_rows = pd.read_parquet("features").set_index("image").sort_index(kind="stable")
    pd.testing.assert_frame_equal(pandas_rows, expected)


@pytest.mark.parametrize(("options", "rows_per_image"), [({}, 1), ({"tile": 16}, 2)])
def test_rerun_computes_only_new_and_changed_images(options, rows_per_image, root):
    first_rows = extract_grid_means(root, "features/", **options)
    part_files = read_directory_files("features")
    shutil.copytree(root, "copy")
    assert count_computed_images("copy", **options) == 0
    assert read_directory_files("features") == part_files

    write_directory(root, {"0.png": NEW_IMAGE, "light/1.png": NEW_IMAGE})
    Path(root, "dark/2.png").unlink()
    assert count_computed_images(root, **options) == 2 * rows_per_image
    assert_matches_in_memory_run(root, **options)
    backup_rows = pd.read_parquet("features/_previous").sort_values("image", kind="stable", ignore_index=True)
    expected_backup_rows = first_rows[first_rows.image.isin(["dark/2.png", "light/1.png"])].reset_index(drop=True)
    pd.testing.assert_frame_equal(backup_rows, expected_backup_rows)


def test_rerun_detects_change_with_same_size_and_modification_time():
    def write_image(seed):
        write_directory("images", {"a.bmp": encode_image(make_noise_image(90, seed), "BMP")})
        os.utime("images/a.bmp", (0, 0))

    write_image(seed=0)
    extract_grid_means("images", "features/")
    write_image(seed=1)
    assert count_computed_images("images") == 1


@pytest.mark.parametrize("output", ["features/", "features.npz"])
def test_interrupted_run_resumes_after_file_is_added_and_all_are_touched(output, root):
    write_directory(root, {"medium/3.png": encode_image(make_white_image())})
    with pytest.raises(InputError, match="is nan"):
        extract_grid_means(root, output)
    write_directory(root, IMAGES | {"0.png": NEW_IMAGE})
    assert count_computed_images(root, output) == 5
    assert read_features(output).equals(extract_grid_means(root, None).set_index("image"))


def test_update_interrupted_at_any_write_never_stores_an_image_twice(root, monkeypatch):
    extract_grid_means(root, "original/")
    write_directory(root, {"dark/0.png": NEW_IMAGE, "light/1.png": NEW_IMAGE})
    write_file = LocalDirectory.write_file
    # Each of the two parts has a backup and a rewrite, and the last write is that of the new rows.
    for write_count in range(5):
        shutil.rmtree("features", ignore_errors=True)
        shutil.copytree("original", "features")
        permitted_writes = iter(range(write_count))

        def write_or_interrupt(*arguments, permitted_writes=permitted_writes):
            if next(permitted_writes, None) is None:
                raise KeyboardInterrupt
            write_file(*arguments)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(LocalDirectory, "write_file", write_or_interrupt)
            extract_grid_means(root, "features/")
        assert read_features("features", allow_incomplete=True).index.is_unique
        with pytest.raises(InputError, match="is incomplete"):
            read_features("features")
        assert count_computed_images(root) == 2
    assert_matches_in_memory_run(root)


@pytest.mark.parametrize(("options", "difference"), [({"repeat_count": 2}, "repeat_count=1"), ({"tile": 16}, "")])
def test_dataset_rejects_other_model_or_options(options, difference, root):
    extract_grid_means(root, "features/")
    expected_files = read_directory_files("features")
    with pytest.raises(InputError, match=f"were computed with {difference}"):
        extract_grid_means(root, "features/", **options)
    assert read_directory_files("features") == expected_files


def test_dataset_preserves_user_files_and_edited_parts(root):
    write_directory("features", {"labels.parquet": b"labels"})
    with pytest.raises(InputError, match=r"contains labels\.parquet"):
        extract_grid_means(root, "features/")
    Path("features/labels.parquet").rename("features/_labels.parquet")
    extract_grid_means(root, "features/")
    part_path = min(Path("features").glob("part-*"))
    pd.read_parquet(part_path).assign(comment="edited").to_parquet(part_path)
    edited_bytes = part_path.read_bytes()
    assert count_computed_images(root) == 4
    assert {b"labels", edited_bytes} <= set(read_directory_files("features").values())
    assert_matches_in_memory_run(root)


def test_limited_or_failed_run_removes_no_rows(root):
    paths = sorted(Path(root).rglob("*.png"))
    extract_grid_means(paths, "features/")
    extract_grid_means(paths, "features/", batch_size=2, limit_predict_batches=1)
    shutil.rmtree("images/dark")
    write_directory(root, {"light/0.png": b"corrupt"})
    with pytest.raises(InputError, match="Unreadable images"):
        extract_grid_means(paths, "features/")
    assert len(read_features("features")) == len(IMAGES)
    extract_grid_means(paths, "features/", skip_unreadable=True)
    assert len(read_features("features")) == len(IMAGES) - 5


@pytest.mark.parametrize(("output", "table_path"), [("out/", "out/_skipped.csv"), ("out.csv", "out.csv.skipped.csv")])
def test_skipped_images_are_listed_beside_output(output, table_path, root):
    empty_names = [f"empty/{index:03}.png" for index in range(150)]
    write_directory(root, dict.fromkeys(empty_names, b""))
    extract_grid_means(root, output, skip_unreadable=True)
    assert pd.read_csv(table_path).to_dict("list") == {"image": empty_names, "cause": ["the file is empty"] * 150}
    shutil.rmtree("images/empty")
    extract_grid_means(root, output)
    assert pd.read_csv(table_path).empty


def test_job_array_updates_dataset_under_any_shard_count(root):
    assert run_job_array(root, 3) == len(IMAGES)
    assert_matches_in_memory_run(root)
    write_directory(root, {"0.png": NEW_IMAGE, "light/1.png": NEW_IMAGE})
    Path(root, "dark/2.png").unlink()
    assert run_job_array(root, 2) == 2
    assert_matches_in_memory_run(root)


def test_read_features_rejects_unfinished_job_array_and_duplicate_rows(root):
    first_rows = extract_grid_means(root, "features/", num_shards=2, shard_index=0)
    with pytest.raises(InputError, match="not finished for shard_index 1"):
        read_features("features")
    assert read_features("features", allow_incomplete=True).index.tolist() == first_rows.image.tolist()

    extract_grid_means(root, "features/")
    part_path = min(Path("features").glob("part-*"))
    shutil.copy(part_path, part_path.with_name(part_path.name.replace("-0000000-", "-0000009-")))
    with pytest.raises(InputError, match="in several files"):
        read_features("features")
    assert count_computed_images(root) == 0
    assert_matches_in_memory_run(root)


def test_concurrent_tasks_have_one_schema_if_one_unsampled_image_has_color(monkeypatch):
    monkeypatch.setattr(profiles, "_MAX_SAMPLED_IMAGES", 2)
    for index in range(4):
        write_tar(f"shards/{index}.tar", GRAY_IMAGES | ({"5.png": NEW_IMAGE} if index == 2 else {}))
    options = {"descriptor": torchsig.LBPDescriptor(), "image_size": 16}
    extract_shard = partial(torchsig.extract, "shards", output="features/", num_shards=3, **options)
    with ThreadPoolExecutor(3) as executor:
        tables = list(executor.map(lambda index: extract_shard(shard_index=index), range(3)))
    archive_names = [name for table in tables for name in {image.partition("/")[0] for image in table.image}]
    assert sorted(archive_names) == ["0.tar", "1.tar", "2.tar", "3.tar"]
    expected = torchsig.extract("shards", channels="red,green,blue", **options).set_index("image")
    pd.testing.assert_frame_equal(read_features("features"), expected)


def extract_default_features(root, **options):
    """Extract the default features, whose columns depend on the color mode, and index them by image."""
    return torchsig.extract(root, image_size=16, **options).set_index("image")


def test_gray_dataset_becomes_rgb_when_unsampled_color_image_is_added(monkeypatch):
    monkeypatch.setattr(profiles, "_MAX_SAMPLED_IMAGES", 2)
    root = write_directory("images", GRAY_IMAGES)
    gray_rows = extract_default_features(root, output="features/")
    write_directory(root, {"5.png": NEW_IMAGE})
    expected = extract_default_features(root, channels="red,green,blue")
    assert expected.shape[1] > gray_rows.shape[1]
    # The second run must take the color mode from the dataset, because it reads no color image.
    for _ in range(2):
        pd.testing.assert_frame_equal(extract_default_features(root, output="features/"), expected)
    pd.testing.assert_frame_equal(read_features("features"), expected)
    backup_rows = pd.read_parquet("features/_previous_gray").set_index("image").sort_index()
    pd.testing.assert_frame_equal(backup_rows, gray_rows)


def test_partitions_are_disjoint_complete_and_balanced():
    names = [f"plate/{index}.png" for index in range(2000)]
    memberships = np.array([[name in Partition(index, 4) for name in names] for index in range(4)])
    assert (memberships.sum(axis=0) == 1).all()
    np.testing.assert_allclose(memberships.mean(axis=1), 1 / 4, atol=0.04)


def test_running_task_excludes_only_overlapping_jobs(root):
    with lock_directory_for_shard(Path("features"), shard_index=0, shard_count=2):
        extract_grid_means(root, "features/", num_shards=2, shard_index=1)
        for options in ({}, {"num_shards": 2, "shard_index": 0}):
            with pytest.raises(InputError, match="Another job is writing"):
                extract_grid_means(root, "features/", **options)


@pytest.mark.parametrize(
    ("output", "options", "message"),
    [
        ("features/", {"num_shards": 2}, "must be set together"),
        ("features/", {"num_shards": 2, "shard_index": 2}, "from 0 to 1"),
        ("features/", {"num_shards": 0, "shard_index": 0}, "positive integer"),
        ("features.csv", {"num_shards": 2, "shard_index": 0}, "requires a directory"),
        ("features.txt", {}, "or a directory"),
        ("features/", {"executor": "dask"}, "must be a concurrent.futures.Executor"),
    ],
)
def test_invalid_options_are_rejected(output, options, message):
    with pytest.raises(InputError, match=message):
        extract_grid_means("absent", output, **options)


def test_command_line_runs_job_array(root):
    for shard_index in range(2):
        run_command("extract", GRID_MEAN_FLAGS, root=root, output="features/", num_shards=2, shard_index=shard_index)
    assert_matches_in_memory_run(root)


@pytest.mark.parametrize("options", [{}, {"tile": 16}])
def test_predict_on_executor_and_dataset_matches_in_memory_run(options, root, checkpoint_path):
    expected = torchsig.predict(checkpoint_path, root, **options)
    with ThreadPoolExecutor(2) as executor:
        actual = torchsig.predict(
            checkpoint_path, write_tar("a.tar", IMAGES), output="predictions/", executor=executor, **options
        )
    pd.testing.assert_frame_equal(actual, expected, atol=1e-5)
    pd.testing.assert_frame_equal(pd.read_parquet("predictions"), expected, atol=1e-5)


def test_fit_on_archive_matches_fit_on_directory(root):
    options = {"descriptor": torchsig.MomentDescriptor(2, 1), "image_size": 16, "folds": 2}
    actual = torchsig.fit(write_tar("a.tar.gz", IMAGES, "w:gz"), **options).held_out
    pd.testing.assert_frame_equal(actual, torchsig.fit(root, **options).held_out)


def test_truncated_archive_is_skipped_and_named():
    write_tar("shards/0.tar", IMAGES)
    Path("shards/1.tar").write_bytes(b"corrupt")
    rows = extract_grid_means("shards", "features/", skip_unreadable=True)
    assert len(rows) == len(IMAGES)
    assert pd.read_csv("features/_skipped.csv").image.tolist() == ["1.tar"]


@pytest.mark.parametrize("has_masks", [False, True])
def test_generator_retains_bounded_number_of_arrays(has_masks, monkeypatch):
    group_size, image_count = 5, 60
    monkeypatch.setattr(streams, "MAX_GROUP_SIZE", group_size)
    live_arrays = weakref.WeakValueDictionary()
    live_counts = []

    def generate_images():
        for index in range(image_count):
            live_arrays[index] = image = make_noise_image(90, index)
            live_counts.append(len(live_arrays))
            yield image

    masks = [np.tri(16, k=index % 7, dtype=bool) for index in range(image_count)] if has_masks else None
    options = {"descriptor": torchsig.MomentDescriptor(2, 1), "image_size": 16, "masks": masks}
    torchsig.extract(generate_images(), output="features/", return_table=False, **options)
    assert max(live_counts) <= 4 * group_size
    expected = torchsig.extract(list(generate_images()), **options).set_index("image")
    pd.testing.assert_frame_equal(read_features("features"), expected, atol=1e-5)


def test_output_directory_is_listed_a_constant_number_of_times(root, monkeypatch):
    listed_paths = []
    iterate_directory = Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lambda path: listed_paths.append(path) or iterate_directory(path))
    extract_grid_means(root, "features/", tile=16)
    assert len(listed_paths) <= 4 < len(list(Path("features").glob("part-*")))
