"""Classes and predefined splits from directory names."""

import pytest

from tests.data.tables.helpers import get_labels_by_name
from torchsig.errors import InputError


@pytest.mark.parametrize(
    ("image_names", "expected_labels", "expected_splits"),
    [
        ("a/1.png b/p/1.png", "a b", None),
        ("data/set/a/1.png data/set/b/1.png", "a b", None),
        ("a/1.png", "a", None),
        ("bus/1.png car/1.png train/1.png", "bus car train", None),
        ("control/1.png test/1.png", "control test", None),
        ("train/a/1.png train/b/1.png", "a b", None),
        ("test/1.png train/a/1.png train/b/1.png", "a b", None),
        ("a/1.png b/1.png test/1.png", "a b", None),
        ("a/1.png b/1.png test/a/1.png", "a b a", "train train test"),
        ("Testing/a/1.png Training/b/1.png Validation/a/1.png", "a b a", "test train val"),
        ("train/a/1.png valid/b/1.png", "a b", "train val"),
        ("all/test_images/a/1.png all/train_images/b/1.png", "a b", "test train"),
        ("a/test/1.png a/train/1.png b/train/1.png", "a a b", "test train train"),
        ("extra/a/1.png test/a/1.png train/b/1.png", "a b", "test train"),
        ("test/images/a/1.png train/images/a/1.png train/images/b/1.png", "a a b", "test train train"),
        ("test/jpg/a/1.png train/rgb/a/1.png train/rgb/b/1.png", "a a b", "test train train"),
        ("test/a/p/1.png train/a/p/1.png train/b/q/1.png", "a a b", "test train train"),
        ("a/images/test/1.png a/images/train/1.png b/images/train/1.png", "a a b", "test train train"),
        ("images/1.png sketches/1.png", "images sketches", None),
        ("seg_pred/1.png seg_test/seg_test/a/1.png seg_train/seg_train/b/1.png", "a b", "test train"),
        ("holdout/a/1.png train/a/1.png train/b/1.png", "a a b", "test train train"),
        ("MyTraining/a/1.png MyTraining/b/1.png final_test/a/1.png", "a b a", "train train test"),
        ("bullet_train/1.png cat/1.png test_tube/1.png", "bullet_train cat test_tube", None),
        ("test/cat/1.png test/dogs/1.png train/Cat/1.png train/Dog/1.png", "Cat Dog Cat Dog", "test test train train"),
        ("test/a/1.png train/A/1.png train/a/1.png", "a A a", "test train train"),
        ("a/sample_a/1.png a/sample_b/1.png b/sample_a/1.png b/sample_b/1.png", "a a b b", None),
        ("a/2023/1.png a/2024/1.png b/2023/1.png b/2024/1.png", "a a b b", None),
        (
            "test/test_cats/1.png train/train_cats/1.png train/dog/1.png",
            "train_cats dog train_cats",
            "test train train",
        ),
        ("<b>x/1.png =1+1/1.png NA/1.png", "<b>x =1+1 NA", None),
    ],
)
def test_layout_determines_labels_and_splits(build_test_samples, image_names, expected_labels, expected_splits):
    samples = build_test_samples(image_names)
    assert samples.targets == expected_labels.split()
    assert samples.predefined_splits == (expected_splits or "").split()
    assert samples.group_source is None
    for name in set(image_names.split()) - set(get_labels_by_name(samples)):
        assert f"excluded (1): {name}." in " ".join(samples.notes)


@pytest.mark.parametrize("outer_names", [["batch1", "batch2"], ["train", "unseen"]])
def test_identical_subdirectories_require_class_level(build_test_samples, outer_names):
    image_names = " ".join(f"{outer_name}/{inner_name}/1.png" for outer_name in outer_names for inner_name in "ab")
    with pytest.raises(InputError, match="class_level"):
        build_test_samples(image_names)
    assert build_test_samples(image_names, class_level=1).classes == outer_names
    assert build_test_samples(image_names, class_level=2).classes == ["a", "b"]


def test_split_directory_with_overlapping_sibling_requires_class_level(build_test_samples):
    with pytest.raises(InputError, match="class_level"):
        build_test_samples("train/a/1.png train/b/1.png train/c/1.png external/a/1.png")
