"""Predefined splits from columns and from one table file per split."""

import pandas as pd
import pytest

from tests.data.tables.helpers import get_labels_by_name, make_image_files
from torchsig.data.tables.reader import read_sample_table


@pytest.mark.parametrize(
    ("column", "values", "expected_splits"),
    [
        ("Split", ("", "TEST"), ["train", "test"]),
        ("dataset", ("vienna", "graz"), None),
        ("split", ("1", "1"), None),
        ("is_valid", ("False", "True"), ["train", "val"]),
        ("isTest", ("", "x"), ["train", "test"]),
        ("is_training_image", ("1", "0"), ["train", "test"]),
        ("grp", ("train", "test"), ["train", "test"]),
        ("group", ("train", "holdout"), ["train", "test"]),
        ("Usage", ("Training", "PublicTest"), ["train", "test"]),
        ("train,val,test", ("1,0,0", "0,1,0"), ["train", "val"]),
        ("arm", ("control", "test"), None),
        ("smear_test", ("0", "1"), None),
        ("is_valid", ("1", "1"), None),
    ],
)
def test_split_column_is_detected(build_test_samples, column, values, expected_splits):
    cell_a, cell_b = values
    samples = build_test_samples("a.png b.png", f"image,label,{column}|a,x,{cell_a}|b,y,{cell_b}")
    assert samples.predefined_splits == (expected_splits or [])


def test_metadata_adds_groups_and_split_to_class_directories(build_test_samples):
    samples = build_test_samples("x/a.png y/b.png", metadata="image,patient,set|a,P,Training|b,Q,valid")
    assert (samples.targets, samples.group_ids, samples.predefined_splits) == (["x", "y"], ["P", "Q"], ["train", "val"])
    subset = samples.select_rows([1])
    assert get_labels_by_name(subset) == {"y/b.png": "y"}
    assert subset.group_ids == ["Q"]
    assert subset.predefined_splits == ["val"]
    assert (subset.classes, subset.declared_classes) == (["y"], ["x", "y"])


def test_single_comment_is_not_a_split():
    names = [f"s{row}.png" for row in range(30)]
    frame = pd.DataFrame({"image": names, "label": "a", "comment": ["test"] + [""] * 29})
    assert read_sample_table(make_image_files(*names), frame).predefined_splits == []


def test_mostly_true_valid_column_is_not_a_split(build_test_samples):
    samples = build_test_samples("a.png b.png c.png", "image,label,valid|a,x,1|b,y,1|c,z,0")
    assert samples.predefined_splits == []
    assert "column valid" in samples.notes[-1]


@pytest.mark.parametrize("pass_path", [True, False])
@pytest.mark.parametrize(
    ("file_name", "train_table", "test_table"),
    [
        ("metadata.csv", "file_name,label|1.png,a|2.png,b", "label,file_name|b,1.png"),
        ("_classes.csv", "filename, a, b|1.png, 1, 0|2.png, 0, 1", "filename, b|1.png, 1"),
        (
            "metadata.jsonl",
            '{"file_name": "1.png", "label": "a"}|{"file_name": "2.png", "label": "b"}',
            '{"file_name": "1.png", "label": "b"}',
        ),
    ],
)
def test_tables_in_split_directories_are_concatenated(
    build_test_samples, tmp_path, file_name, train_table, test_table, pass_path
):
    for split, table in (("train", train_table), ("test", test_table)):
        (tmp_path / "images" / split).mkdir(parents=True)
        (tmp_path / "images" / split / file_name).write_text(table.replace("|", "\n"))
    train_path = tmp_path / "images/train" / file_name
    samples = build_test_samples("train/1.png train/2.png test/1.png", train_path if pass_path else None)
    assert (samples.targets, samples.predefined_splits) == (["b", "a", "b"], ["test", "train", "train"])
    train_samples = build_test_samples("", train_path, root="images/train")
    assert (train_samples.targets, train_samples.predefined_splits) == (["a", "b"], [])


def test_file_name_lists_define_a_split(build_test_samples, tmp_path):
    lists = {"train1": "a/1.png\nb/1.png", "val1": "a/2", "test1": "b/my 2.png", "test2": "a/1.png\na/3.png"}
    for stem, text in lists.items():
        (tmp_path / f"{stem}.txt").write_text(text)
    build_test_samples("a/1.png a/2.png a/3.png b/1.png")
    (tmp_path / "images/b/my 2.png").touch()
    for argument_name in ("labels", "metadata"):
        samples = build_test_samples("", **{argument_name: tmp_path / "train1.txt"})
        assert (samples.targets, samples.predefined_splits) == (["a", "a", "b", "b"], ["train", "val", "train", "test"])
    assert get_labels_by_name(build_test_samples("", tmp_path / "test1.txt")) == {"b/my 2.png": "b"}
    assert build_test_samples("", metadata=tmp_path / "test1.txt").predefined_splits == ["train"] * 4 + ["test"]
    assert build_test_samples("", tmp_path / "train1.txt", split_column="none").predefined_splits == []


def test_unlabeled_test_table_defines_no_split(build_test_samples, tmp_path):
    (tmp_path / "train.csv").write_text("id,label\n1,a\n2,b")
    (tmp_path / "test.csv").write_text("id\n1\n2")
    samples = build_test_samples("train/1.png train/2.png test/1.png test/2.png", tmp_path / "train.csv")
    assert get_labels_by_name(samples) == {"train/1.png": "a", "train/2.png": "b"}
    assert samples.predefined_splits == []
