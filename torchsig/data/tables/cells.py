"""Conversion between typed values and the text cells in which every table is stored."""

import math
import unicodedata
from collections.abc import Iterable
from functools import lru_cache

import numpy as np

from torchsig.model.labels import LabelType

INVISIBLE_CHARACTERS = str.maketrans("", "", "\ufeff\u200b\u200e\u200f\u2060\x1a")
# Sentinel for a workbook formula with no stored value. No normalized cell starts with a space, so it cannot collide.
UNEVALUATED_FORMULA = " formula"
# Check marks, and the boolean literals of spreadsheet programs in their main locales.
TRUE_LITERALS = frozenset(
    {"true", "yes", "y", "x", "+", "✓", "✔", "✔\ufe0f", "☑", "✅", "√", "×"}
    | {"wahr", "vrai", "verdadero", "verdadeiro", "vero", "ja", "oui"}
    | {"waar", "sand", "sann", "sant", "tosi", "prawda", "pravda", "igaz", "doğru", "истина"}
)
FALSE_LITERALS = frozenset(
    {"false", "no", "n", "", "-", "☐"}
    | {"falsch", "faux", "falso", "nein", "non"}
    | {"onwaar", "falsk", "usann", "falskt", "epätosi", "fałsz", "nepravda", "hamis", "yanliş", "ложь"}
)


def normalize_cell(cell: str) -> str:
    """Apply Unicode NFC to ``cell``, and remove invisible characters and surrounding whitespace."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFC", cell).translate(INVISIBLE_CHARACTERS).replace("\xa0", " ")
    # NUL separates the cells of a packed column, so no cell may contain it.
    return cell.replace("\0", "").strip()


def format_cell(value: object) -> str:
    """Convert ``value`` to a normalized cell. 7.0 becomes ``"7"``, and ``None`` and NaN become ``""``."""
    if isinstance(value, list):
        value = _unwrap_list(value)
    if value is None:
        return ""
    if isinstance(value, float):
        if math.isnan(value):
            return ""
        if value.is_integer():
            value = int(value)
    return normalize_cell(str(value))


def collect_value_types(values: Iterable[object]) -> set[LabelType]:
    """Return the types of the non-missing ``values``. Any type but a number or a boolean maps to ``str``."""
    value_types: set[LabelType] = set()
    for value in values:
        if isinstance(value, list):
            value = _unwrap_list(value)
        if isinstance(value, np.number | np.bool_):
            value = value.item()
        # Compare exact types, because a subclass such as an enum need not be formatted as a number.
        if type(value) is bool:
            value_types.add("bool")
        elif type(value) is int:
            value_types.add("int")
        elif type(value) is float and not math.isnan(value):
            value_types.add("float")
        elif "str" not in value_types and format_cell(value):
            value_types.add("str")
    return value_types


@lru_cache(maxsize=256)
def parse_boolean(cell: str) -> bool | None:
    """Parse ``cell`` as 0, 1, a check mark or a boolean literal. Return ``None`` for any other value."""
    if cell.casefold() in TRUE_LITERALS:
        return True
    if cell.casefold() in FALSE_LITERALS:
        return False
    try:
        number = float(cell.replace(",", "."))
    except ValueError:
        return None
    return bool(number) if number in (0, 1) else None


def _unwrap_list(values: list[object]) -> object:
    """Return the element of a one-element list, ``None`` for an empty list, and any longer list unchanged."""
    if len(values) > 1:
        return values
    return values[0] if values else None
