"""The possible sources of group ids, and the options that select each."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from torchsig.option_names import format_option
from torchsig.types import Array

# The value of group_column that disables all groups except duplicates.
NO_GROUPS = "none"
# The value of group_pattern that selects runs of consecutive files.
RUNS_PATTERN = "runs"
MISSING_CODE = -1

# Checkpoints store the names of id sources, so these prefixes cannot change.
COLUMN_SOURCE_PREFIX = "column "
PATTERN_SOURCE_PREFIX = "pattern "
RUNS_SOURCE = "runs of consecutive images"


@dataclass(frozen=True, eq=False)
class Candidate:
    """A value for each image, which may be the id of its group.

    Attributes:
        source: A column or a pattern with its prefix, or ``RUNS_SOURCE``.
        values: The distinct values.
        codes: The index in ``values`` of each image's value, or ``MISSING_CODE``.
    """

    source: str
    values: Sequence[str]
    codes: Array

    @property
    def has_repeated_values(self) -> bool:
        """Whether there are several values, and fewer than there are images with a value."""
        return 1 < len(self.values) < int(np.count_nonzero(self.codes != MISSING_CODE))

    def list_ids(self) -> list[str]:
        """Return the value of each image, or ``""`` if it has none."""
        return ["" if code == MISSING_CODE else self.values[code] for code in self.codes.tolist()]


@dataclass(frozen=True)
class GroupSearch:
    """What remains to be measured after the declared ids were read.

    Attributes:
        mode: ``auto`` tests all candidates, and ``runs`` only the file order. ``declared`` and ``none`` test nothing,
            and ``none`` means that the user disabled groups.
        declared_sources: The sources of the declared ids.
        candidates: The candidates that have a value for each image.
    """

    mode: Literal["auto", "runs", "declared", "none"] = "declared"
    declared_sources: Sequence[str] = ()
    candidates: Sequence[Candidate] = ()

    @property
    def requires_pixels(self) -> bool:
        """Whether any candidate is to be tested."""
        return self.mode in ("auto", "runs")

    def select_rows(self, indices: Array) -> GroupSearch:
        """Return the search for the images at ``indices``."""
        candidates = [replace(candidate, codes=candidate.codes[indices]) for candidate in self.candidates]
        return replace(self, candidates=candidates)


def create_candidate(source: str, ids: Iterable[str]) -> Candidate:
    """Encode ``ids``, one for each image, in which ``""`` is a missing value."""
    code_by_value = {"": MISSING_CODE}
    codes = [code_by_value.setdefault(value, len(code_by_value) - 1) for value in ids]
    return Candidate(source, list(code_by_value)[1:], np.array(codes, np.int32))


def format_source_options(sources: Sequence[str]) -> str:
    """Return the options that declare ``sources``. Only one pattern can be declared, which is the last."""
    columns = []
    patterns = []
    for source in sources:
        if source.startswith(COLUMN_SOURCE_PREFIX):
            columns.append(source.removeprefix(COLUMN_SOURCE_PREFIX))
        elif source.startswith(PATTERN_SOURCE_PREFIX):
            patterns.append(source.removeprefix(PATTERN_SOURCE_PREFIX))
        elif source == RUNS_SOURCE:
            patterns.append(RUNS_PATTERN)
    options = [format_option("data.group_pattern", patterns[-1])] if patterns else []
    if columns or not patterns:
        options.insert(0, format_option("data.group_column", ",".join(columns) or NO_GROUPS))
    return " and ".join(options)
