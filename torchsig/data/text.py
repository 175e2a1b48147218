"""Reading of user-supplied text files, and the size limits of text files and tables."""

import re
from pathlib import Path
from typing import NamedTuple

from charset_normalizer import from_bytes

from torchsig.errors import InputError

ENCODINGS = ["utf_8", "utf_16", "cp1252"]
# These limits apply to tables in every format, and to lists of paths.
MAX_MEGABYTES = 256
MAX_ROWS = 10_000_000
_NON_ASCII_WORD = re.compile(r"[A-Za-z]{0,20}[^\x00-\x7f][^\s,;]{0,20}")


class DecodedText(NamedTuple):
    """The text of a file, and a note if it was decoded as Windows-1252, which other legacy encodings resemble."""

    text: str
    notes: list[str]


def read_text(path: Path) -> str:
    """Return the text of ``decode_text_file`` without its notes."""
    return decode_text_file(path).text


def decode_text_file(path: Path) -> DecodedText:
    """Read a file in UTF-8, UTF-16 or Windows-1252, and convert its line endings to line feeds."""
    check_uncompressed_size(path, path.stat().st_size)
    # chunk_size=0 disables the library's natural-language heuristics, which reject valid tables of ids.
    match = from_bytes(
        path.read_bytes(), steps=1, chunk_size=0, cp_isolation=ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None:
        raise InputError(f"Cannot decode {path} as UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    text = str(match).replace("\r\n", "\n").replace("\r", "\n")
    line_count = text.count("\n")
    if line_count > MAX_ROWS:
        raise InputError(f"{path} has {line_count:,} lines, and the limit is {MAX_ROWS:,}.")
    example = _NON_ASCII_WORD.search(text) if match.encoding == "cp1252" else None
    if example is None:
        return DecodedText(text, [])
    note = f"{path.name} is read as Windows-1252. If {example[0]!r} is misspelled, save the file as UTF-8."
    return DecodedText(text, [note])


def check_uncompressed_size(path: Path, byte_count: int) -> None:
    """Raise ``InputError`` if ``byte_count``, the uncompressed size of ``path``, exceeds ``MAX_MEGABYTES``."""
    if byte_count > MAX_MEGABYTES * 1e6:
        raise InputError(
            f"{path} contains at least {byte_count / 1e6:,.0f} MB uncompressed, and the limit is {MAX_MEGABYTES} MB. "
            "Remove the unused rows and columns."
        )
