"""Detection of image names that do not match their files because a table was saved with another program."""

import re
from collections.abc import Sequence

from torchsig.data.files import split_suffix
from torchsig.errors import InputError

# A spreadsheet converts a name of the first form in each pair to a cell of the second form.
_LONG_NUMBER_NAME = re.compile(r"\d{12,}|\d+e\d+", re.IGNORECASE)
_ROUNDED_NUMBER_CELL = re.compile(r"\d([.,]\d+)?e[+-]\d+", re.IGNORECASE)
_DATE_NAME = re.compile(r"\d{1,4}([-.]\d{1,4}){1,2}")
_DATE_CELL = re.compile(r"\d+[-. ]+[^\W\d]{3,5}\.?|[^\W\d]{3,5}[-. ]+\d+|\d+([-./]\d+){2}( 00:00:00)?")


def check_names_intact(table_name: str, unmatched_cells: Sequence[str], unmatched_names: Sequence[str]) -> None:
    """Raise ``InputError`` if one of ``unmatched_cells`` is a corrupted form of one of ``unmatched_names``.

    Args:
        table_name: The name of the table in messages.
        unmatched_cells: The image cells that match no file.
        unmatched_names: The names of the images that no row matches.
    """
    if not unmatched_cells:
        return
    stems = [_get_stem(name) for name in unmatched_names]
    stems_by_ascii_text = {_extract_ascii_alphanumerics(stem): stem for stem in stems if not stem.isascii()}
    for cell in unmatched_cells:
        stem = stems_by_ascii_text.get(_extract_ascii_alphanumerics(_get_stem(cell)))
        if stem and stem not in cell and _may_be_misdecoded(cell):
            raise InputError(
                f"{table_name} has {cell!r}, but the image is named {stem!r}. The table has an unsupported text "
                "encoding, or was converted from one. Save the original as 'CSV UTF-8' or as .xlsx."
            )

    for name_pattern, cell_pattern in ((_LONG_NUMBER_NAME, _ROUNDED_NUMBER_CELL), (_DATE_NAME, _DATE_CELL)):
        convertible_stems = [stem for stem in stems if name_pattern.fullmatch(stem)]
        if not convertible_stems:
            continue
        stem_formats = set(map(_mask_digits, convertible_stems))
        for cell in unmatched_cells:
            if cell_pattern.fullmatch(cell) and _mask_digits(cell) not in stem_formats:
                raise InputError(
                    f"{table_name} has {cell!r}, but the images have names such as {convertible_stems[0]!r}. A "
                    "spreadsheet converted the names to numbers or dates. Restore the column, and format it as text."
                )


def _get_stem(path: str) -> str:
    return split_suffix(re.split(r"[/\\]", path)[-1]).stem


def _extract_ascii_alphanumerics(text: str) -> str:
    return re.sub(r"[^a-z0-9]", "", text.lower())


def _mask_digits(text: str) -> str:
    return re.sub(r"\d+", "0", text)


def _may_be_misdecoded(cell: str) -> bool:
    """Return whether ``cell`` has a replaced character, or is non-ASCII text within Windows-1252."""
    if "?" in cell or "\ufffd" in cell:
        return True
    return not cell.isascii() and b"?" not in cell.encode("cp1252", errors="replace")
