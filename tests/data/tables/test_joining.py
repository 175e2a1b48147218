"""Joining of table rows to image files."""

import pytest

from tests.data.tables.helpers import get_labels_by_name
from torchsig.errors import InputError


@pytest.mark.parametrize(
    "table",
    [
        "image_id,dx|007,NA|7,None",
        "Image_ID;DX|007.JPG;NA|7.png;None",
        "File Name,Class|./p/007.jpg,NA|q/7,None",
        "path,label|C:\\scans\\p\\007.jpg,NA|D:\\new\\q\\7.png,None",
        "path,label|/old/p/007.jpg,NA|/old/q/7.png,None",
        "scan,diagnosis|007.dcm,NA|7.dcm,None",
        ",id,image,label|7,7,007,NA|8,8,7,None",
        "007.jpg NA|7.png None",
        "image,choice|/data/upload/1/1a2b0000-007.jpg,NA|/data/upload/1/00000001-7.png,None",
        "image,choice|/data/local-files/?d=p%2F007.jpg,NA|https://example.org/q/7.png?size=2,None",
    ],
)
def test_join_matches_ids_paths_and_urls(build_test_samples, table):
    samples = build_test_samples("p/007.jpg q/7.png", table)
    assert get_labels_by_name(samples) == {"p/007.jpg": "NA", "q/7.png": "None"}


def test_join_disambiguates_by_case_and_suffix(build_test_samples):
    samples = build_test_samples("a.jpg a.png B.png b.png old/a.jpg", "image,label|a.jpg,1|a.png,2|B,3|b,4|old/a.jpg,5")
    assert get_labels_by_name(samples) == {"a.jpg": "1", "a.png": "2", "B.png": "3", "b.png": "4", "old/a.jpg": "5"}


@pytest.mark.parametrize("prefix", ["", "D:\\data\\"])
def test_join_ignores_paths_outside_root(build_test_samples, prefix):
    table = f"path,label|{prefix}train/1.png,a|{prefix}test/1.png,b|{prefix}test/2.png,b"
    samples = build_test_samples("train/1.png train/2.png", table, root="images/train")
    assert get_labels_by_name(samples) == {"1.png": "a"}


def test_notes_list_excluded_rows_and_images(build_test_samples):
    samples = build_test_samples(
        "valid.png duplicate.png unlisted.png blank.png conflict.png p/ambiguous.png q/ambiguous.png",
        "image,label|valid,a|duplicate,b|duplicate,b|missing,a|,a|blank,|conflict,a|conflict,b|ambiguous,a",
    )
    assert get_labels_by_name(samples) == {"duplicate.png": "b", "valid.png": "a"}
    assert samples.notes == [
        "Labels come from column label.",
        "Images are named in column image.",
        "Rows of labels.csv with no image (2): missing, line 6.",
        "Images with no row in labels.csv, excluded (1): unlisted.png.",
        "Ids that match several files, excluded; use paths in the table (1): "
        "ambiguous (p/ambiguous.png, q/ambiguous.png).",
        "Images with no label, excluded (1): blank.png.",
        "Images with conflicting labels, excluded (1): conflict.png (a or b).",
    ]


NUMBERED_IMAGES = "1.png 2.png 3.png 4.png 5.png 6.png"


@pytest.mark.parametrize("counter_name", ["id", "image_id"])
def test_join_prefers_file_names_to_row_numbers(build_test_samples, counter_name):
    rows = "".join(f"|{row},{7 - row}.png,c{7 - row}" for row in range(1, 7))
    samples = build_test_samples(NUMBERED_IMAGES, f"{counter_name},scan,label{rows}")
    assert samples.targets == [f"c{number}" for number in range(1, 7)]
    assert "Images are named in column scan." in samples.notes


def test_join_rejects_conflicting_numeric_columns(build_test_samples):
    rows = "".join(f"|{row},{7 - row},x" for row in range(1, 7))
    with pytest.raises(InputError, match="id, scan"):
        build_test_samples(NUMBERED_IMAGES, f"id,scan,label{rows}")


def test_join_ignores_dataframe_index_and_repeated_numbers(build_test_samples):
    rows = "".join(f"|{row - 1},{row},{row // 2},x" for row in range(1, 7))
    assert build_test_samples(NUMBERED_IMAGES, f",id,age,label{rows}").targets == ["x"] * 6


def test_join_matches_unambiguous_hash_prefixes(build_test_samples):
    samples = build_test_samples("0a1b2c3d-a_1.png 11111111-b.png 22222222-b.png", "image,label|a (1).png,x|b.png,y")
    assert get_labels_by_name(samples) == {"0a1b2c3d-a_1.png": "x"}
