"""Tables that list several splits or folds."""

import re

import pandas as pd
import pytest

from tests.data.tables.helpers import make_image_files
from torchsig.data.tables.reader import read_sample_table
from torchsig.errors import InputError

NAMES = [f"s{index}.png" for index in range(10)]
IMAGES = pd.DataFrame({"image": NAMES, "label": ["a"] * 5 + ["b"] * 5})
FOLDS = [index % 5 + 1 for index in range(10)]


def list_splits(test_fold):
    return ["test" if fold == test_fold else "train" for fold in FOLDS]


def stack_splits(build_columns):
    return pd.concat([IMAGES.assign(**build_columns(fold)) for fold in range(1, 6)], ignore_index=True)


TABLES = {
    "fold=2": IMAGES.assign(fold=FOLDS),
    "kFold=f2": IMAGES.assign(kFold=[f"f{fold}" for fold in FOLDS]),
    "Split=2": IMAGES.assign(Split=FOLDS),
    "split_id=2": stack_splits(lambda fold: {"split_id": fold, "split": list_splits(fold)}),
    "seed=2": stack_splits(lambda fold: {"subset": list_splits(fold), "seed": fold}),
    "run=2": stack_splits(lambda fold: {"run": fold, "is_test": [value == fold for value in FOLDS]}),
    "set=2": stack_splits(lambda fold: {"set": [f"{split}{fold}" for split in list_splits(fold)]}),
    "occurrence=2": stack_splits(lambda fold: {"split": list_splits(fold)}),
}


@pytest.mark.parametrize("split_column", TABLES)
def test_several_splits_require_a_selector(split_column):
    files, table = make_image_files(*NAMES), TABLES[split_column]
    with pytest.raises(InputError, match=re.escape(f"split_column='{split_column.replace('2', '1')}'")):
        read_sample_table(files, table)
    assert read_sample_table(files, table, split_column=split_column).predefined_splits == list_splits(2)
    samples = read_sample_table(files, table, split_column="none")
    assert (len(samples), samples.predefined_splits) == (10, [])


@pytest.mark.parametrize("first_name", ["split", "split_1"])
def test_numbered_split_columns_require_a_column_name(first_name):
    files = make_image_files(*NAMES)
    table = IMAGES.assign(**{first_name: list_splits(1), "split_2": list_splits(2)})
    with pytest.raises(InputError, match=f"column {first_name}, column split_2"):
        read_sample_table(files, table)
    assert read_sample_table(files, table, split_column="split_2").predefined_splits == list_splits(2)


def test_split_column_takes_precedence_over_fold_column_unless_a_fold_is_selected():
    files, table = make_image_files(*NAMES), IMAGES.assign(split=["train"] * 7 + ["test"] * 3, fold=FOLDS)
    assert read_sample_table(files, table).predefined_splits == list(table.split)
    assert read_sample_table(files, table, split_column="fold=2").predefined_splits == list_splits(2)


def test_fold_column_applies_to_class_directories(build_test_samples):
    table = "image,fold|a,0|b,1|c,0|d,1"
    samples = build_test_samples("x/a.png x/b.png y/c.png y/d.png", table, split_column="fold=1")
    assert (samples.targets, samples.predefined_splits) == (["x", "x", "y", "y"], ["train", "test"] * 2)


def test_measurement_with_fold_in_its_name_is_not_a_fold_column():
    table = IMAGES.assign(fold_change=FOLDS, fold=[fold / 4 for fold in FOLDS])
    assert read_sample_table(make_image_files(*NAMES), table).predefined_splits == []


def test_unknown_fold_error_lists_the_values():
    with pytest.raises(InputError, match=r"fold=9\. The values are 1, 2, 3, 4, 5"):
        read_sample_table(make_image_files(*NAMES), TABLES["fold=2"], split_column="fold=9")
