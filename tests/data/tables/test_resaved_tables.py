"""Tables whose values a spreadsheet changed when it saved them."""

import openpyxl
import pytest

from tests.data.tables.helpers import get_labels_by_name, make_image_files
from torchsig.data.tables.label_spelling import match_model_classes
from torchsig.data.tables.reader import read_sample_table
from torchsig.errors import InputError


@pytest.mark.parametrize("header", ["image_id,label|", "scan,label|", ""])
@pytest.mark.parametrize("last_id", ["0120", "1200"])
def test_ids_without_leading_zeros_match(build_test_samples, header, last_id):
    samples = build_test_samples(f"0000.png 0007.png {last_id}.png", f"{header}7,a|0,b|{int(last_id)},c")
    assert get_labels_by_name(samples) == {"0000.png": "b", "0007.png": "a", f"{last_id}.png": "c"}


def test_row_numbers_do_not_replace_ids_with_leading_zeros(build_test_samples):
    samples = build_test_samples("01.png 02.png 03.png", "id,scan,label|1,02,a|2,03,b")
    assert get_labels_by_name(samples) == {"02.png": "a", "03.png": "b"}


def test_id_without_zeros_is_distinct_if_other_ids_have_zeros(build_test_samples):
    assert get_labels_by_name(build_test_samples("007.png 008.png", "image,label|007,a|8,b")) == {"007.png": "a"}


@pytest.mark.parametrize(
    ("image_id", "cell"),
    [("123456789012", "1.23457E+11"), ("12E3", '"1,20E+04"'), ("3-1", "01-Mar"), ("3-1", "03.01.2027")],
)
@pytest.mark.parametrize("other_row", ["", "|x,b"])
def test_id_converted_to_number_or_date_is_rejected(build_test_samples, image_id, cell, other_row):
    with pytest.raises(InputError, match="spreadsheet converted the names"):
        build_test_samples(f"{image_id}.png x.png", f"image,label|{cell},a{other_row}")


def test_missing_image_with_date_name_is_only_noted(build_test_samples):
    samples = build_test_samples("2024-03-01.png 2024-03-02.png", "image,label|2024-03-01,a|2024-03-09,b")
    assert get_labels_by_name(samples) == {"2024-03-01.png": "a"}


@pytest.mark.parametrize(
    ("stem", "encoding"), [("lésion", "mac_roman"), ("lésion", "cp850"), ("кот_1", "cp1251"), ("кот_1", "cp1252")]
)
def test_name_in_unsupported_encoding_is_rejected(build_test_samples, tmp_path, stem, encoding):
    (tmp_path / "table.csv").write_text(f"image,label\n{stem}.png,a\nx.png,b", encoding, errors="replace")
    with pytest.raises(InputError, match=f"named '{stem}'.*UTF-8"):
        build_test_samples(f"{stem}.png x.png", tmp_path / "table.csv")


def test_missing_image_with_non_latin_name_is_only_noted(build_test_samples):
    assert get_labels_by_name(build_test_samples("猫1.png x.png", "image,label|犬1,a|x,b")) == {"x.png": "b"}


@pytest.mark.parametrize(("true", "false"), [("WAHR", "FALSCH"), ("ИСТИНА", "ЛОЖЬ"), ("DOĞRU", "YANLIŞ")])
def test_localized_booleans_define_a_split(build_test_samples, true, false):
    samples = build_test_samples("a.png b.png", f"image;label;is_test|a;x;{false}|b;y;{true}")
    assert samples.predefined_splits == ["train", "test"]


@pytest.mark.parametrize(
    ("labels", "model_classes", "expected_labels"),
    [
        (["0,5", "1"], ["0.5", "1.0"], ["0.5", "1.0"]),
        (["WAHR", "FALSCH"], ["False", "True"], ["True", "False"]),
        (["7", "MEL"], ["007", "mel"], ["007", "mel"]),
        (["7", "A"], ["007", "07", "a"], ["7", "A"]),
        (["7", "07"], ["07"], ["7", "07"]),
    ],
)
def test_respelled_labels_match_model_classes(labels, model_classes, expected_labels):
    samples = read_sample_table(make_image_files("a.png", "b.png"), labels)
    assert match_model_classes(samples, model_classes).targets == expected_labels


@pytest.mark.parametrize("row", [["b", "y"], ["a", "y"]])
def test_second_sheet_with_other_labels_is_rejected(build_test_samples, tmp_path, row):
    workbook = openpyxl.Workbook()
    for sheet, cells in ((workbook.active, ["a", "x"]), (workbook.create_sheet("Second"), row)):
        sheet.append(["image", "label"])
        sheet.append(cells)
    workbook.save(tmp_path / "labels.xlsx")
    with pytest.raises(InputError, match="sheets Sheet and Second"):
        build_test_samples("a.png b.png", tmp_path / "labels.xlsx")
