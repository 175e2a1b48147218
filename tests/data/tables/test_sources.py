"""Labels and groups that are passed as Python objects, in-memory images, and the type of the labels."""

import enum
import json

import fsspec
import numpy as np
import pandas as pd
import pytest
import torch

from tests.data.tables.helpers import get_labels_by_name, make_image_files
from torchsig.data.files import ImageFile
from torchsig.data.tables.reader import read_sample_table
from torchsig.errors import InputError

IMAGE_NAMES = ["a.png", "b.png", "c.png"]


def make_array_images(*keys):
    """Return in-memory images with the names that ``list_images`` derives from the dict keys ``keys``."""
    return [ImageFile(str(key), array=np.zeros((4, 4), np.uint8)) for key in keys]


def make_nullable_array(values):
    return pd.array(values, "Int64")


@pytest.mark.parametrize("make_sequence", [list, np.array, torch.tensor, pd.Series, make_nullable_array])
def test_label_and_group_sequences_join_by_position(make_sequence):
    files = make_image_files("c.png", "a.png", "b.png", "d.png")
    samples = read_sample_table(files, make_sequence([10, 2, np.nan, 2]), groups=make_sequence([7, 7, 8, 9]))
    assert list(get_labels_by_name(samples).items()) == [("c.png", "10"), ("a.png", "2"), ("d.png", "2")]
    assert (samples.classes, samples.group_ids) == (["2", "10"], ["7", "7", "9"])
    assert "Images with no label, excluded (1): b.png." in samples.notes
    with pytest.raises(InputError, match="must equal the image count 1, got 2"):
        read_sample_table(make_image_files("a.png"), make_sequence([1, 2]))


@pytest.mark.parametrize("make_images", [make_image_files, make_array_images])
def test_dataframe_joins_by_name_unless_names_are_positions(make_images):
    frame = pd.DataFrame({"image": ["b", "a"], "dx": [1, 0], "patient": ["P", None]}, index=[1, 0])
    for labels in (frame, frame.set_index("image"), frame.set_index("image").dx, {"b": 1, "a": 0}):
        assert read_sample_table(make_images("a.png", "b.png"), labels).targets == ["0", "1"]
    samples = read_sample_table(make_images("0", "1"), frame)
    assert (samples.targets, samples.group_ids) == (["1", "0"], ["P", ""])


def test_options_accept_lists_and_numbers():
    files = make_image_files(*IMAGE_NAMES)
    frame = pd.DataFrame([["a", 1, 0], ["b", 0, 1], ["c", 0, 0]])
    assert read_sample_table(files, frame, label_column=[1, 2], unmarked_class=0).targets == ["1", "2", "0"]
    assert read_sample_table(files, frame, label_column=1, missing_labels=[0]).targets == ["1"]


@pytest.mark.parametrize(
    ("labels", "expected_message"),
    [(pd.DataFrame(), "no rows"), (5, "got 5"), ([{"label": "x"}] * 3, "one scalar for each image")],
)
def test_invalid_labels_argument_is_rejected(labels, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_sample_table(make_image_files(*IMAGE_NAMES), labels)


@pytest.mark.parametrize(
    ("image_keys", "label_keys"),
    [
        (["b.png", "a.png", "c.png"], ["c.png", "b.png", "a.png"]),
        (["b.png", "a.png", "c.png"], ["c", "b", "a"]),
        (["b", "a", "c"], ["c.png", "b.png", "a.png"]),
        (["a.png", "a", "A.png"], ["A.png", "a.png", "a"]),
        (["p/1.png", "1.png", "q/1.png"], ["q/1.png", "p/1.png", "1.png"]),
        ([20, 10, 30], [30, 20, 10]),
        ([1, 2, 3], [3, 1, 2]),
        ([2, 0, 1], [1, 2, 0]),
    ],
)
def test_array_images_join_by_key(image_keys, label_keys):
    series = pd.Series(["z", "x", "y"], index=label_keys, name="label")
    frame = pd.DataFrame({"image": label_keys, "label": ["z", "x", "y"]})
    for labels in (frame, frame.rename(columns={"image": "id"}), series, series.to_frame(), series.to_dict()):
        assert read_sample_table(make_array_images(*image_keys), labels).targets == ["x", "y", "z"]


@pytest.mark.parametrize("image_keys", [["b.png", "a.png", "c.png"], [3, 1, 2]])
@pytest.mark.parametrize("make_sequence", [list, np.array, pd.Series])
def test_array_images_join_sequence_in_key_order(image_keys, make_sequence):
    assert read_sample_table(make_array_images(*image_keys), make_sequence(["x", "y", "z"])).targets == ["x", "y", "z"]


def test_array_images_join_groups_by_key_and_report_missing_labels():
    samples = read_sample_table(make_array_images(20, 10, 30), {10: "y", 20: "x"}, groups={30: "R", 20: "P", 10: "Q"})
    assert (samples.targets, samples.group_ids) == (["x", "y"], ["P", "Q"])
    assert "Images with no row in the labels, excluded (1): 30." in samples.notes


def test_array_images_reject_series_index_that_is_both_keys_and_positions():
    with pytest.raises(InputError, match="dict to match by key, or a list to match by position"):
        read_sample_table(make_array_images(2, 0, 1), pd.Series(["x", "y", "z"]))


def test_positional_images_join_dict_by_key_and_shuffled_series_by_position():
    images = make_array_images(0, 1, 2)
    assert read_sample_table(images, {2: "z", 0: "x", 1: "y"}).targets == ["x", "y", "z"]
    frame = pd.DataFrame({"image": [2, 0, 1], "label": ["z", "x", "y"]})
    assert read_sample_table(images, frame).targets == ["x", "y", "z"]
    assert read_sample_table(images, pd.Series(["x", "y", "z"], index=[2, 0, 1])).targets == ["x", "y", "z"]


def test_positional_names_do_not_affect_header_detection(tmp_path):
    (tmp_path / "labels.csv").write_text("0,1,2\n0,0,1\n1,0,0\n0,1,0\n")
    assert read_sample_table(make_array_images(0, 1, 2), tmp_path / "labels.csv").targets == ["2", "0", "1"]


class Grade(int, enum.Enum):
    LOW = 1
    HIGH = 2


@pytest.mark.parametrize(
    ("labels", "expected_type", "expected_labels"),
    [
        ([10, -1, 2], "int", ["10", "-1", "2"]),
        ([1, None, 2], "int", ["1", "2"]),
        ([1, np.nan, 2], "int", ["1", "2"]),
        (np.array([1, 0, 2], np.uint8), "int", ["1", "0", "2"]),
        (torch.tensor([1, 0, 2]), "int", ["1", "0", "2"]),
        (pd.Series([1, None, 2], dtype="Int64"), "int", ["1", "2"]),
        (pd.Series([1, None, 2], dtype="int64[pyarrow]"), "int", ["1", "2"]),
        (pd.Series(pd.Categorical([1, None, 2])), "int", ["1", "2"]),
        (pd.Series([np.int32(1), None, np.int64(2)], dtype=object), "int", ["1", "2"]),
        ([1.0, 0.5, 2.0], "float", ["1", "0.5", "2"]),
        (pd.Series([1, None, 2]), "float", ["1", "2"]),
        (torch.tensor([1.0, 0.5, 2.0]), "float", ["1", "0.5", "2"]),
        ([True, None, False], "bool", ["True", "False"]),
        (np.array([True, False, True]), "bool", ["True", "False", "True"]),
        (pd.Series([True, None, False], dtype="boolean"), "bool", ["True", "False"]),
        (["1", "0", "2"], "str", ["1", "0", "2"]),
        ([1, "x", 2], "str", ["1", "x", "2"]),
        ([1, 0.5, 2], "str", ["1", "0.5", "2"]),
        ([True, 0, 2], "str", ["True", "0", "2"]),
        ([Grade.LOW, Grade.HIGH, Grade.LOW], "str", ["Grade.LOW", "Grade.HIGH", "Grade.LOW"]),
    ],
)
def test_label_type_follows_python_values(labels, expected_type, expected_labels):
    sources = [labels, dict(zip(IMAGE_NAMES, labels, strict=True))]
    if isinstance(labels, pd.Series):
        sources.append(pd.DataFrame({"image": IMAGE_NAMES, "label": labels}))
    for source in sources:
        samples = read_sample_table(make_image_files(*IMAGE_NAMES), source)
        assert (samples.label_type, samples.targets) == (expected_type, expected_labels)
        assert samples.select_rows([0]).label_type == expected_type


def write_label_file(path, image_names, labels):
    """Write a table in the format of the suffix of ``path``, and return ``path``."""
    frame = pd.DataFrame({"image": image_names, "label": pd.Series(labels, dtype=object)})
    if path.suffix == ".parquet":
        frame.to_parquet(path)
    elif path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, frame.to_dict("records"))))
    else:
        frame.to_csv(path, index=False)
    return path


@pytest.mark.parametrize("suffix", [".parquet", ".jsonl"])
@pytest.mark.parametrize(
    ("labels", "expected_type", "expected_labels"),
    [
        ([2**53 + 1, None, 2], "int", ["9007199254740993", "2"]),
        ([1.0, None, 0.1], "float", ["1", "0.1"]),
        ([True, None, False], "bool", ["True", "False"]),
        (["007", None, "1"], "str", ["007", "1"]),
    ],
)
def test_label_type_follows_typed_file_column(tmp_path, suffix, labels, expected_type, expected_labels):
    path = write_label_file(tmp_path / f"labels{suffix}", IMAGE_NAMES, labels)
    samples = read_sample_table(make_image_files(*IMAGE_NAMES), path)
    assert (samples.label_type, samples.targets) == (expected_type, expected_labels)


@pytest.mark.parametrize(("test_label", "expected_type"), [(3, "int"), (None, "int"), ("x", "str")])
def test_label_type_covers_all_split_files(tmp_path, test_label, expected_type):
    path = write_label_file(tmp_path / "train.parquet", IMAGE_NAMES[:2], [1, 2])
    write_label_file(tmp_path / "test.parquet", IMAGE_NAMES[2:], [test_label])
    assert read_sample_table(make_image_files(*IMAGE_NAMES), path).label_type == expected_type


def test_label_type_is_str_for_csv_directories_and_one_hot_columns(tmp_path):
    files = make_image_files(*IMAGE_NAMES)
    csv_path = write_label_file(tmp_path / "labels.csv", IMAGE_NAMES, [1, 0, 2])
    assert read_sample_table(files, csv_path).label_type == "str"
    assert read_sample_table(make_image_files("0/a.png", "1/b.png")).label_type == "str"
    one_hot_frame = pd.DataFrame({"image": IMAGE_NAMES, 0: [1, 0, 1], 1: [0, 1, 0]})
    assert read_sample_table(files, one_hot_frame).label_type == "str"


def test_label_table_is_read_from_url(tmp_path):
    url = f"memory://{tmp_path.name}/labels.csv"
    with fsspec.open(url, "w") as stream:
        stream.write("image,label\nb,y\na,x\n")
    assert read_sample_table(make_image_files("a.png", "b.png"), url).targets == ["x", "y"]
