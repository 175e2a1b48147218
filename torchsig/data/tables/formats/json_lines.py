"""Reading of JSON Lines files with pandas."""

import io
from collections import defaultdict
from collections.abc import Iterator
from itertools import batched
from pathlib import Path
from typing import NamedTuple

from torchsig.data.tables.cells import collect_value_types, format_cell, normalize_cell
from torchsig.data.tables.formats.rows import ParsedFile, Row, enumerate_rows, iterate_lines
from torchsig.data.tables.limits import check_table_shape
from torchsig.data.text import decode_text_file
from torchsig.errors import InputError
from torchsig.model.labels import LabelType

LINES_PER_CHUNK = 1000


class _Record(NamedTuple):
    line_number: int
    fields: dict[str, object]


def read_json_lines(path: Path) -> ParsedFile:
    """Read ``path`` as a header row with every key that occurs, followed by one row for each JSON object."""
    text, notes = decode_text_file(path)
    # The file is parsed twice, because all records together would use many times the memory of the text.
    types_by_key: defaultdict[str, set[LabelType]] = defaultdict(set)
    for row_count, record in enumerate(_iterate_records(path, text), start=1):
        for key, value in record.fields.items():
            types_by_key[key] |= collect_value_types([value])
        check_table_shape(path, row_count=row_count, column_count=len(types_by_key))
    return ParsedFile(_iterate_rows(path, text, list(types_by_key)), dict(enumerate(types_by_key.values())), notes)


def _iterate_rows(path: Path, text: str, keys: list[str]) -> Iterator[Row]:
    yield from enumerate_rows(path, [map(normalize_cell, keys)], start=0)
    for record in _iterate_records(path, text):
        cells = [format_cell(record.fields.get(key)) for key in keys]
        yield from enumerate_rows(path, [cells], start=record.line_number)


def _iterate_records(path: Path, text: str) -> Iterator[_Record]:
    numbered_lines = ((number, line) for number, line in enumerate(iterate_lines(path, text), start=1) if line.strip())
    for chunk in batched(numbered_lines, LINES_PER_CHUNK, strict=False):
        yield from _parse_records(path, dict(chunk))


def _parse_records(path: Path, lines_by_number: dict[int, str]) -> list[_Record]:
    """Parse one JSON object from each line, or raise ``InputError`` for the first invalid line."""
    import pandas as pd

    stream = io.StringIO("".join(lines_by_number.values()))
    try:
        # typ="series" returns each object as a dict. A DataFrame would convert integer columns with gaps to floats.
        objects = pd.read_json(stream, lines=True, typ="series", dtype=False, precise_float=True).tolist()
        if len(objects) != len(lines_by_number) or not all(isinstance(fields, dict) for fields in objects):
            raise ValueError("expected one JSON object")
    except ValueError as error:
        if len(lines_by_number) == 1:
            raise InputError(f"Cannot parse line {min(lines_by_number)} of {path} as JSON Lines: {error}") from error
        # pandas does not report the line number, so parse each line separately.
        records = []
        for line_number, line in lines_by_number.items():
            records += _parse_records(path, {line_number: line})
        return records
    return [_Record(number, fields) for number, fields in zip(lines_by_number, objects, strict=True)]
