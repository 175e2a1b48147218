"""The group ids that options, checkpoints and standard column names declare."""

from typing import NamedTuple

import numpy as np
import openpyxl
import pandas as pd
import pytest

from tests.data.tables.helpers import make_image_files
from torchsig.data.files import ImageFile
from torchsig.data.tables.reader import read_sample_table
from torchsig.errors import InputError

IMAGES_PER_PATIENT = 4


class Cohort(NamedTuple):
    """Image files, their table with the columns ``image`` and ``label``, and the patient id of each."""

    files: list[ImageFile]
    frame: pd.DataFrame
    patient_ids: np.ndarray


def make_cohort(patient_count, seed=0):
    """Return a cohort in which all images of a patient have the same one of two classes."""
    patient_ids = np.repeat(np.arange(patient_count), IMAGES_PER_PATIENT)
    patient_labels = np.random.default_rng(seed).permutation(np.resize(["a", "b"], patient_count))
    names = [f"s{row}.png" for row in range(len(patient_ids))]
    frame = pd.DataFrame({"image": names, "label": patient_labels[patient_ids]})
    return Cohort(make_image_files(*names), frame, patient_ids)


def count_groups(samples):
    return len(set(samples.group_ids) - {""})


def test_metadata_ids_are_joined_and_blank_ids_are_ungrouped(build_test_samples):
    samples = build_test_samples(
        "a.png b.png c.png d.png e.png",
        "image,label|a,x|b,x|c,y|d,y|e,y",
        metadata="isic_id,Lesion ID|d,|c,|b.png,L1|a,l1|unmatched,L2",
    )
    assert (samples.group_ids, samples.group_source) == (["l1", "l1", "", "", ""], "column Lesion ID")
    assert "Images with no row in metadata.csv (1): e.png." in samples.notes


def test_patient_and_lesion_ids_are_merged_transitively(build_test_samples):
    image_names = "a.png b.png c.png d.png"
    table = "image,label,patient_id,lesion_id|a,x,1,8|b,x,1,9|c,x,,9|d,x,,1"
    groups = build_test_samples(image_names, table).group_ids
    assert groups[0] == groups[1] == groups[2] != groups[3]
    assert build_test_samples(image_names, table, group_column="lesion_id").group_ids == ["8", "9", "9", "1"]
    assert build_test_samples(image_names, table, group_column="none").group_source is None


@pytest.mark.parametrize(
    ("pattern", "expected_groups"), [(r"^(p\d)_", ["p1", "p1", ""]), (r"/(s\d)/", ["s1", "s2", "s2"])]
)
def test_group_pattern_extracts_ids_from_paths(build_test_samples, pattern, expected_groups):
    samples = build_test_samples("x/s1/p1_a.png x/s2/p1_b.png y/s2/c.png", group_pattern=pattern)
    assert samples.group_ids == expected_groups


def test_roboflow_exports_are_grouped_by_class_and_original(build_test_samples):
    groups = build_test_samples("a/1_jpg.rf.0a.jpg a/1_jpg.rf.1b.jpg b/1_jpg.rf.2c.jpg b/2.jpg").group_ids
    assert groups[0] == groups[1] != groups[2]
    assert groups[3] == ""


def test_id_sources_match_the_names_stored_in_checkpoints():
    name = "p1_jpg.rf.0a.jpg"
    frame = pd.DataFrame({"image": [name], "label": ["x"], "Patient ID": ["7.0"]})
    samples = read_sample_table(make_image_files(name), frame, groups=["G"], group_pattern=r"^p\d")
    assert samples.identifiers[0] == [
        ("column patientid", "7.0"),
        ("column patientid", "7"),
        (r"pattern ^p\d", "p1"),
        ("the given ids", "g"),
        ("the originals' names", "x/p1_jpg"),
    ]


def test_checkpoint_pattern_forms_groups_unless_it_extracts_the_class():
    source = "pattern ([^/]+)/[^/]+$"
    files = make_image_files("a/p1/1.png", "a/p1/2.png", "a/p2/1.png", "b/p3/1.png")
    assert read_sample_table(files, known_groups={source}).group_ids == ["p1", "p1", "p2", "p3"]
    assert read_sample_table(files, known_groups={source}, group_column="none").identifiers == [[]] * 4
    samples = read_sample_table(make_image_files("a/1.png", "a/2.png", "b/1.png"), known_groups={source})
    assert (samples.group_source, samples.identifiers[0]) == (None, [(source, "a")])


def test_id_is_also_listed_without_leading_zeros(build_test_samples):
    samples = build_test_samples("a.png b.png", "image,label,patient|a,x,007|b,y,7")
    assert samples.group_ids == ["007", "7"]
    assert set(samples.identifiers[1]) < set(samples.identifiers[0])


def test_fold_column_can_be_the_group_column():
    files, frame, patient_ids = make_cohort(10)
    assert count_groups(read_sample_table(files, frame.assign(fold=patient_ids % 5), group_column="fold")) == 5


def test_lesion_counter_does_not_merge_groups_argument():
    files, frame, patient_ids = make_cohort(24)
    frame["lesion_no"] = np.resize([1, 2], len(files))
    assert count_groups(read_sample_table(files, frame, groups=patient_ids)) == 24


@pytest.mark.parametrize("column", ["patient_id", "case"])
@pytest.mark.parametrize("lesion_numbers", [[1, 1, 2, 3], [1, 1, 1, 1], ["L1", "L2", "L1", "L2"]])
def test_lesion_counter_does_not_merge_patients(column, lesion_numbers):
    files, frame, patient_ids = make_cohort(24)
    frame["lesion_no"] = np.resize(lesion_numbers, len(files))
    frame[column] = patient_ids
    samples = read_sample_table(files, frame)
    assert (count_groups(samples), samples.group_source) == (24, f"column {column}")


@pytest.mark.parametrize("filler", ["", '"'])
def test_ids_only_in_first_rows_are_rejected(filler):
    files, frame, patient_ids = make_cohort(12)
    frame["patient"] = [f"P{patient_id}" for patient_id in patient_ids]
    frame.loc[frame.index % IMAGES_PER_PATIENT != 0, "patient"] = filler
    with pytest.raises(InputError, match=r"Line 2 .* first row.*group_column"):
        read_sample_table(files, frame)
    assert read_sample_table(files, frame, group_column="none").group_source is None


def test_workbook_fills_merged_cells_and_rejects_unevaluated_formulas(tmp_path):
    files, frame, patient_ids = make_cohort(3)
    path = tmp_path / "labels.xlsx"
    workbook = openpyxl.Workbook()
    sheet = workbook.active
    sheet.append(["Study 12"])
    sheet.merge_cells("A1:C1")
    sheet.append(["image", "label", "patient"])
    for row in frame.assign(patient=patient_ids).to_numpy().tolist():
        sheet.append(row)
    for start_row in range(3, 3 + len(files), IMAGES_PER_PATIENT):
        for column in "BC":
            sheet.merge_cells(f"{column}{start_row}:{column}{start_row + IMAGES_PER_PATIENT - 1}")
    workbook.save(path)
    samples = read_sample_table(files, path)
    assert (samples.targets, samples.group_ids) == (list(frame.label), list(map(str, patient_ids)))

    sheet["C7"] = "=LEFT(A7, 2)"
    workbook.save(path)
    with pytest.raises(InputError, match=r"Line 7 .* formula .* column patient"):
        read_sample_table(files, path)
    assert read_sample_table(files, path, group_column="none").targets == list(frame.label)
