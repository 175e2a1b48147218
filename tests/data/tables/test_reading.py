"""Reading of each table format, and header detection."""

import json
import tracemalloc

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchsig.data.tables.reading import read_table
from torchsig.data.text import read_text
from torchsig.errors import InputError

HEADER = ["image_id", "dx", "age"]
ROWS = [["007", "NA", "1"], ["a", "nævus bleu", ""], ["b", "None", "3"]]
REFERENCE_CSV = "image_id,dx,age\n007,NA,1\na,nævus bleu,\nb,None,3\n"
CSV_VARIANTS = {
    "reference": REFERENCE_CSV,
    "semicolons": REFERENCE_CSV.replace(",", ";"),
    "tabs": REFERENCE_CSV.replace(",", "\t"),
    "bars": REFERENCE_CSV.replace(",", "|"),
    "spaces as delimiter": 'image_id dx age\n007  NA 1\na "nævus bleu"\nb None 3',
    "spaces around values": REFERENCE_CSV.replace(",", " ,\xa0 "),
    "quotes": "\n".join(", ".join(f'"{cell}"' for cell in row) for row in [HEADER, *ROWS]),
    "nul padding": REFERENCE_CSV.replace(",", "\0\0,"),
    "crlf": REFERENCE_CSV.replace("\n", "\r\n"),
    "cr": REFERENCE_CSV.replace("\n", "\r"),
    "blank rows": "\n" + REFERENCE_CSV.replace("\n", "\n\n,,\n"),
    "trailing delimiters": REFERENCE_CSV.replace("\n", ",,\n"),
    "title": "Study 12, final, checked, by site; 2024\nImage_ID,as in the archive\n\n" + REFERENCE_CSV,
    "delimiter line": "sep=;\n" + REFERENCE_CSV.replace(",", ";"),
    "repeated header": REFERENCE_CSV.replace("\nb,", "\nimage_id,dx,age\nb,"),
    "byte-order mark": REFERENCE_CSV.encode("utf-8-sig"),
    "utf-16": REFERENCE_CSV.encode("utf-16"),
    "windows-1252": REFERENCE_CSV.encode("cp1252"),
}


def read_labels(path):
    return read_table(path, ["image_id"], {"007", "a", "b"}.__contains__)


def list_rows(table):
    columns = [table.get_column(column) for column in range(len(table.header))]
    return [list(row) for row in zip(*columns, strict=True)]


def write_file(directory, content, name="labels.csv"):
    path = directory / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize("variant", CSV_VARIANTS)
def test_csv_variant_equals_reference(tmp_path, variant):
    table = read_labels(write_file(tmp_path, CSV_VARIANTS[variant]))
    assert (table.header, list_rows(table)) == (HEADER, ROWS)
    encoding_note = "labels.csv is read as Windows-1252. If 'nævus' is misspelled, save the file as UTF-8."
    assert table.notes == ([encoding_note] if variant == "windows-1252" else [])


def test_csv_line_numbers_are_continuous_across_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("torchsig.data.tables.formats.delimited.CELLS_PER_CHUNK", 1)
    text = "Title\nimage_id,dx\n" + "a,x\n" * 150 + "\n" * 250 + "b,y,,,,\nTotal,151,images\n"
    table = read_labels(write_file(tmp_path, text))
    rows = list_rows(table)
    assert rows[-2:] == [["b", "y"], ["Total", "151"]]
    assert list(table.line_numbers) == [*range(3, 153), 403, 404]


def test_csv_quoted_delimiters_do_not_count_as_columns(tmp_path):
    polygon = "1," * 110_000
    table = read_labels(write_file(tmp_path, "image_id,polygon\n" + "a,x\n" * 100 + f'b,"{polygon}"\n'))
    last_row = list_rows(table)[-1]
    assert last_row == ["b", polygon]


@settings(max_examples=150)
@given(st.text(st.characters(min_codepoint=32, exclude_categories=["Cs"]), min_size=1), st.integers(1, 30))
def test_read_text_round_trips_utf8(tmp_path_factory, label, row_count):
    text = "image,label\n" + f"a,{label}\n" * row_count
    assert read_text(write_file(tmp_path_factory.getbasetemp(), text)) == text


@settings(max_examples=50)
@given(st.text("abéüñøß ", min_size=1))
def test_read_text_round_trips_windows_1252(tmp_path_factory, label):
    text = f"image,label\na,{label}\n"
    assert read_text(write_file(tmp_path_factory.getbasetemp(), text.encode("cp1252"))) == text


def test_workbook_yields_displayed_values_of_best_sheet(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me first"])
    sheet = workbook.create_sheet("Labels")
    for row in [["Study 12"], [], HEADER, [7, "NA", 1.0], ["a", "nævus bleu"], [], ["b", "None", 3]]:
        sheet.append(row)
    sheet["A4"].number_format = "000"
    workbook.create_sheet("Excluded").append(["a"])
    workbook.save(tmp_path / "labels.xlsx")
    table = read_labels(tmp_path / "labels.xlsx")
    assert (table.header, list_rows(table), list(table.line_numbers)) == (HEADER, ROWS, [4, 5, 7])
    assert table.notes == ["Sheet Labels of labels.xlsx was read, and not Excluded."]


def test_parquet_equals_reference(tmp_path):
    columns = {"image_id": ["007", "a", "b"], "dx": ["NA", "nævus bleu", "None"], "age": [1.0, float("nan"), 3.0]}
    pq.write_table(pa.table(columns), tmp_path / "labels.parquet")
    assert list_rows(read_labels(tmp_path / "labels.parquet")) == ROWS


def test_parquet_index_is_read_as_column(tmp_path):
    frame = pd.DataFrame({"dx": pd.Categorical([1, 2])}, index=pd.Index(["a", "b"], name="image_id"))
    frame.to_parquet(tmp_path / "labels.parquet")
    table = read_labels(tmp_path / "labels.parquet")
    assert (table.header, list_rows(table)) == (["dx", "image_id"], [["1", "a"], ["2", "b"]])
    assert table.get_value_type(0) == "int"


def test_parquet_with_duplicate_column_names_is_rejected(tmp_path):
    pq.write_table(pa.table([["a"], ["x"], ["y"]], names=["image_id", "dx", "dx"]), tmp_path / "labels.parquet")
    with pytest.raises(InputError, match="2 columns named dx"):
        read_labels(tmp_path / "labels.parquet")


def test_json_lines_equal_reference(tmp_path):
    records = [
        {"image_id": "007", "dx": "NA", "age": 1.0},
        {"image_id": "a", "dx": "nævus bleu"},
        {"image_id": "b", "dx": ["None"], "age": "3"},
    ]
    table = read_labels(write_file(tmp_path, "\n\n".join(map(json.dumps, records)), "metadata.jsonl"))
    assert (table.header, list_rows(table), list(table.line_numbers)) == (HEADER, ROWS, [1, 3, 5])


@pytest.mark.parametrize(
    ("text", "expected_header", "expected_row_count"),
    [
        ("a,x\nb,y\n", ["1", "2"], 2),
        ("Title\nscan,kind\nz,x\na,x\n", ["scan", "kind"], 2),
        pytest.param("scan,kind\n" + "z,x\n" * 150 + "a,x\n", ["scan", "kind"], 151, id="no key in sample"),
        ("image_id,a,b\n007,0,1\n", ["image_id", "a", "b"], 1),
        ("image_id,about\nz,image id\na,image id\n", ["image_id", "about"], 2),
        ("Image ID,as in the archive\nimage_id,dx\na,x\n", ["image_id", "dx"], 1),
    ],
)
def test_header_is_distinguished_from_titles_and_data(tmp_path, text, expected_header, expected_row_count):
    table = read_labels(write_file(tmp_path, text))
    assert (table.header, len(list_rows(table))) == (expected_header, expected_row_count)


@pytest.mark.parametrize(
    ("file_name", "content", "expected_message"),
    [
        ("labels.csv", "", "no rows"),
        ("labels.csv", "image_id,dx\n", "no rows"),
        ("labels.csv", "image_id,dx\na,x\nb,mole, blue\n007,x", "Line 3 .* 3 values"),
        pytest.param("labels.csv", "image_id,dx\n" + "a,x\n" * 200 + "b,x,y", "Line 202 .* 3 values", id="late row"),
        ("labels.csv", 'image_id,dx,note\n\na,x,"text\nb,y,\n', "Line 3 .* unclosed quote"),
        ("labels.csv", b"PK\3\4\0\0\x81\x8d", "Save it as UTF-8"),
        ("labels.jsonl", '{"image_id": "a"}\n\n{"image_id": \n', "line 3 of"),
        ("labels.jsonl", '{"image_id": "a"}\n["b"]\n', "line 2 of .* one JSON object"),
        ("labels.xlsx", REFERENCE_CSV, "Cannot read the table"),
        ("labels.xls", REFERENCE_CSV, r"Save it as \.csv"),
    ],
)
def test_invalid_table_raises_error_with_cause(tmp_path, file_name, content, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_labels(write_file(tmp_path, content, file_name))


def test_missing_table_error_names_path(tmp_path):
    with pytest.raises(InputError, match=r"No such table: .*missing\.csv"):
        read_labels(tmp_path / "missing.csv")


def test_csv_peak_memory_is_proportional_to_file_size(tmp_path, monkeypatch):
    monkeypatch.setattr("torchsig.data.tables.reading.CELLS_PER_CHUNK", 1000)
    monkeypatch.setattr("torchsig.data.tables.formats.delimited.CELLS_PER_CHUNK", 1000)
    extra_rows = "".join(f"i{row},x{row % 7},{row / 7:.3f}\n" for row in range(30_000))
    path = write_file(tmp_path, REFERENCE_CSV + extra_rows)
    read_labels(write_file(tmp_path, REFERENCE_CSV, "warmup.csv"))  # Exclude imports from the measurement.
    tracemalloc.start()
    row_count = len(read_labels(path))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert row_count == 30_003
    assert peak_bytes < 5 * path.stat().st_size
