"""Group ids in directories and file names. Each candidate is a regular expression that ``group_pattern`` accepts."""

import os
import re
from collections.abc import Iterator, Sequence

import numpy as np

from torchsig.data.groups.candidates import PATTERN_SOURCE_PREFIX, Candidate, create_candidate
from torchsig.data.groups.runs import FileOrder

MAX_DIRECTORY_DEPTH = 4
MAX_FIELD_COUNT = 10
MAX_PREFIX_LENGTH = 12
MAX_SUFFIX_LENGTH = 4
# Patterns that capture the same text in this many names count as equal.
PROBE_NAME_COUNT = 256
# A prefix is a part of a counter if more of its changes than this fraction are between consecutive numbers.
MAX_COUNTER_FRACTION = 0.25

# Fails in a path, so that a file name with no match has no id.
_NAME_START = "^(?!.*/)"
_WORD = r"[^\W_]+"
_SEPARATOR = r"[\W_]+"
_EXTENSION = r"\.\w+$"


def extract_ids(pattern: str, names: Sequence[str]) -> list[str]:
    """Return the text that ``pattern`` captures, or matches, in each file name or else in its path, or ``""``."""
    search = re.compile(pattern).search
    ids = []
    for name in names:
        match = search(name.rpartition("/")[2]) or search(name)
        ids.append("-".join(filter(None, match.groups() or [match[0]])) if match else "")
    return ids


def are_positions(names: Sequence[str]) -> bool:
    """Return whether ``names`` are the indices of a sequence of images, whose digits identify nothing."""
    return all(map(str.isdecimal, names))


def list_name_candidates(names: Sequence[str], file_order: FileOrder) -> Iterator[Candidate]:
    """Yield the directories, fields and prefixes of ``names`` that repeat, the most general patterns first."""
    if are_positions(names):
        return
    probe_indices = np.random.default_rng(0).permutation(len(names))[:PROBE_NAME_COUNT]
    probe_names = [names[index] for index in probe_indices.tolist()]
    probed_ids = set()

    def evaluate_pattern(pattern: str) -> Candidate | None:
        ids = tuple(extract_ids(pattern, probe_names))
        if len(set(ids) - {""}) < 2 or ids in probed_ids:
            return None
        probed_ids.add(ids)
        return create_candidate(PATTERN_SOURCE_PREFIX + pattern, extract_ids(pattern, names))

    for pattern in (*_list_directory_patterns(), *_list_field_patterns()):
        if (candidate := evaluate_pattern(pattern)) and candidate.has_repeated_values:
            yield candidate

    common_length = len(os.path.commonprefix([name.rpartition("/")[2] for name in probe_names]))  # noqa: RUF071
    for patterns in _list_prefix_patterns(common_length):
        for candidate in filter(None, map(evaluate_pattern, patterns)):
            if not candidate.has_repeated_values:
                break  # The remaining prefixes are longer.
            if file_order.get_counter_fraction(candidate.codes) <= MAX_COUNTER_FRACTION:
                yield candidate


def _list_directory_patterns() -> Iterator[str]:
    for depth in range(MAX_DIRECTORY_DEPTH):
        yield "([^/]+)/" + "[^/]+/" * depth + "[^/]+$"
    for depth in range(MAX_DIRECTORY_DEPTH):
        yield "^" + "[^/]+/" * depth + "([^/]+)/"


def _list_field_patterns() -> Iterator[str]:
    """Yield patterns for the leading, single and trailing words of a file name, and likewise for its numbers."""
    yield f"{_NAME_START}({_WORD})"
    yield rf"{_NAME_START}([^\W\d_]+)"
    for count in range(1, MAX_FIELD_COUNT):
        yield f"{_NAME_START}({_WORD}(?:{_SEPARATOR}{_WORD}){{1,{count}}})"
    for count in range(MAX_SUFFIX_LENGTH):
        yield rf"{_NAME_START}(.*[^\W_])(?:{_SEPARATOR}{_WORD}){{{count}}}\W*{_EXTENSION}"
    for count in range(1, MAX_FIELD_COUNT):
        yield f"{_NAME_START}(?:{_WORD}{_SEPARATOR}){{{count}}}({_WORD})"
    for count in range(MAX_SUFFIX_LENGTH):
        yield rf"{_NAME_START}.*?\b_*(?:{_WORD}_+)*({_WORD})(?:{_SEPARATOR}{_WORD}){{{count}}}{_EXTENSION}"
    for count in range(1, MAX_FIELD_COUNT):
        yield rf"{_NAME_START}((?:\D*\d++){{{count}}})"
        yield rf"{_NAME_START}(?:\D*(\d++)){{{count}}}"
    yield rf"{_NAME_START}(.*\D)\d+\D*{_EXTENSION}"


def _list_prefix_patterns(common_length: int) -> tuple[list[str], list[str]]:
    """Return patterns for prefixes of a fixed length, and for those before a suffix of a fixed length."""
    prefix_lengths = range(common_length + 1, common_length + MAX_PREFIX_LENGTH + 1)
    return (
        [f"{_NAME_START}(.{{{length}}})" for length in prefix_lengths],
        [f"{_NAME_START}(.+).{{{length}}}{_EXTENSION}" for length in range(MAX_SUFFIX_LENGTH, 0, -1)],
    )
