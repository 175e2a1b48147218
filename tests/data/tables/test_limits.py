"""The limits on the size of tables, and errors for truncated files."""

import io
import json
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from torchsig.data.files import find_images
from torchsig.data.tables.reading import convert_dataframe, read_table
from torchsig.errors import InputError


def read_labels(path):
    return read_table(path, ["image"], {"a", "b"}.__contains__)


def make_repeated_strings(length, count):
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), ["x" * length])


def write_workbook(path, rows, replacements=()):
    """Write ``rows``, and apply the pairs in ``replacements`` to the XML of the workbook."""
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    stream = io.BytesIO()
    workbook.save(stream)
    with zipfile.ZipFile(stream) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            content = source.read(name)
            for old_bytes, new_bytes in replacements:
                content = content.replace(old_bytes, new_bytes)
            target.writestr(name, content)
    return path


OVERSIZED_PARQUET_CASES = {
    "many rows": (lambda: {"image": pa.nulls(10_000_001)}, "10,000,001 rows .* limit is 10,000,000"),
    "many cells": (lambda: {f"c{index}": pa.nulls(10**6) for index in range(101)}, "101,000,000 cells"),
    "repeated string": (lambda: {"image": make_repeated_strings(10**6, 5000)}, "limit is 256 MB"),
    "repeated string in a list": (
        lambda: {"image": pa.ListArray.from_arrays([0, 5000], make_repeated_strings(10**6, 5000))},
        "limit is 256 MB",
    ),
    "repeated string in a struct": (
        lambda: {"image": pa.StructArray.from_arrays([make_repeated_strings(10**6, 5000)], ["name"])},
        "limit is 256 MB",
    ),
}


@pytest.mark.parametrize("case", OVERSIZED_PARQUET_CASES)
def test_parquet_exceeding_limit_after_decoding_is_rejected(case, tmp_path):
    build_columns, expected_message = OVERSIZED_PARQUET_CASES[case]
    pq.write_table(pa.table(build_columns()), tmp_path / "labels.parquet", store_schema=False, write_statistics=False)
    with pytest.raises(InputError, match=expected_message):
        read_labels(tmp_path / "labels.parquet")


@pytest.mark.parametrize("encoding", ["PLAIN", "DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"])
def test_parquet_size_limit_applies_to_each_string_encoding(encoding, tmp_path, monkeypatch):
    table = pa.table({"image": ["a", "b"] * 100, "label": ["x" * 1000] * 200})
    path = tmp_path / "labels.parquet"
    pq.write_table(table, path, use_dictionary=False, column_encoding=encoding, compression="zstd")
    assert len(read_labels(path)) == 200
    monkeypatch.setattr("torchsig.data.text.MAX_MEGABYTES", 0.1)
    with pytest.raises(InputError, match=r"limit is 0\.1 MB"):
        read_labels(path)


def test_parquet_nested_and_extension_types_are_read(tmp_path):
    columns = {
        "image": pa.array(["a", "b"], pa.large_string()),
        "label.name": pa.array(["x", None]).dictionary_encode(),
        "empty": pa.array([None, None], pa.string()),
        "view": pa.array(["x", "y"], pa.string_view()),
        "json": pa.array(["1", "2"], pa.json_()),
        "mapping": pa.array([[("key", "value")], []], pa.map_(pa.string(), pa.string())),
        "file": [{"bytes": b"x", "path": "a"}, None],
    }
    pq.write_table(pa.table(columns), tmp_path / "labels.parquet")
    table = read_labels(tmp_path / "labels.parquet")
    assert (table.header, table.get_column(1)) == (list(columns), ["x", ""])


def test_workbook_with_large_cell_references_is_rejected(tmp_path):
    path = write_workbook(tmp_path / "rows.xlsx", [["image"], ["a"]], [(b'<row r="2"', b'<row r="2000000000"')])
    with pytest.raises(InputError, match="2,000,000,000 rows"):
        read_labels(path)
    with pytest.raises(InputError, match="114,688,000 cells"):
        read_labels(write_workbook(tmp_path / "cells.xlsx", [{"A": "a", "XFD": 1}] * 7000))


def test_workbook_with_overstated_dimension_is_read(tmp_path):
    path = write_workbook(tmp_path / "labels.xlsx", [["image"], ["a"]], [(b'ref="A1:A2"', b'ref="A1:XFD1048576"')])
    assert read_labels(path).get_column(0) == ["a"]


def test_workbook_merged_cells_count_toward_size_limit(tmp_path):
    merged_cells = b'</sheetData><mergeCells><mergeCell ref="B1:B9000"/></mergeCells>'
    rows = [["a", "x" * 32_000]] + [["b"]] * 8999
    with pytest.raises(InputError, match="limit is 256 MB"):
        read_labels(write_workbook(tmp_path / "labels.xlsx", rows, [(b"</sheetData>", merged_cells)]))


OVERSIZED_TEXT_CASES = {
    "rows.csv": (lambda: "image\n" + "a\n" * 10_000_000, "10,000,001 lines, and the limit is 10,000,000"),
    "columns.csv": (lambda: "image" + ",x" * 100_000 + "\na,1\n", "100,001 columns"),
    "line.csv": (lambda: "image" + ",x" * 5_000_000, "line of 10,000,005 characters"),
    "keys.jsonl": (lambda: "\n".join(json.dumps({f"key{index}": 1}) for index in range(20_000)), "cells"),
}


@pytest.mark.parametrize("name", OVERSIZED_TEXT_CASES)
def test_text_table_exceeding_limit_is_rejected(name, tmp_path):
    build_text, expected_message = OVERSIZED_TEXT_CASES[name]
    (tmp_path / name).write_text(build_text())
    with pytest.raises(InputError, match=expected_message):
        read_labels(tmp_path / name)


def test_text_table_exceeding_size_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr("torchsig.data.text.MAX_MEGABYTES", 0.1)
    (tmp_path / "labels.csv").write_text("image,label\n" + "a,x\n" * 30_000)
    with pytest.raises(InputError, match=r"the limit is 0\.1"):
        read_labels(tmp_path / "labels.csv")


def test_row_padding_counts_toward_cell_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("torchsig.data.tables.limits.MAX_CELLS", 10_000)
    (tmp_path / "labels.csv").write_text("image" + ",x" * 100 + "\n" + "a,1\n" * 100)
    with pytest.raises(InputError, match="10,100 cells"):
        read_labels(tmp_path / "labels.csv")


def test_row_limit_applies_to_path_lists_and_dataframes(tmp_path):
    (tmp_path / "images.txt").write_text("a\n" * 10_000_001)
    with pytest.raises(InputError, match="10,000,001 lines"):
        find_images(tmp_path / "images.txt")
    with pytest.raises(InputError, match="10,000,001 rows in the labels"):
        convert_dataframe(pd.DataFrame({"label": np.zeros(10_000_001, np.int8)}), "the labels")


@pytest.mark.parametrize("suffix", [".parquet", ".xlsx"])
def test_truncated_table_is_rejected(suffix, tmp_path):
    frame = pd.DataFrame({"image": ["a", "b"], "label": ["x", "y"]})
    path = tmp_path / f"labels{suffix}"
    if suffix == ".parquet":
        frame.to_parquet(path)
    else:
        frame.to_excel(path)
    content = path.read_bytes()
    for length in [*range(0, len(content), 97), len(content) - 1]:
        path.write_bytes(content[:length])
        with pytest.raises(InputError, match=rf"labels\{suffix}: it is truncated"):
            read_labels(path)
