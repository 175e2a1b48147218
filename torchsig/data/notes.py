"""Formatting of counts, name lists and suggestions for notes and error messages."""

from collections.abc import Collection
from difflib import get_close_matches
from itertools import islice

MAX_LISTED_NAMES = 5


def format_truncated_list(names: Collection[str], limit: int = MAX_LISTED_NAMES) -> str:
    """Join at most ``limit`` of ``names`` with commas, and append the number of omitted names."""
    text = ", ".join(islice(names, limit))
    if len(names) > limit:
        text += f" and {len(names) - limit:,} more"
    return text


def format_count(count: int, plural: str) -> str:
    """Format ``count`` with the noun ``plural`` in the matching number: ``1 image`` or ``2,000 images``."""
    noun = plural.removesuffix("s") if count == 1 else plural
    return f"{count:,} {noun}"


def format_list_note(description: str, names: Collection[str]) -> list[str]:
    """Return a list with the note ``{description} (2): a.jpg, b.jpg.``, or an empty list if ``names`` is empty."""
    if not names:
        return []
    return [f"{description} ({len(names):,}): {format_truncated_list(names)}."]


def format_suggestion(unknown_name: str, valid_names: Collection[str]) -> str:
    """Return a sentence that suggests the closest of ``valid_names``, or ``""`` if none resembles ``unknown_name``."""
    matches = get_close_matches(unknown_name, valid_names, n=1, cutoff=0.5)
    return f" Did you mean {matches[0]}?" if matches else ""
