"""Markdown output of the benchmarks."""

from collections.abc import Iterable, Sequence
from itertools import chain


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a Markdown table, flushing each row as soon as ``rows`` yields it."""
    separator = ["---"] * len(header)
    for row in chain([header, separator], rows):
        print("|", " | ".join(row), "|", flush=True)
    print()
