"""The names of the files of a Parquet dataset, from which a listing alone shows which job wrote each file.

Each task that finishes adds an empty marker file, as Spark and Hadoop do.
"""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

_PART_NAME = re.compile(r"part-(\d+)-of-(\d+)-(\d+)-([0-9a-f]{16})-([0-9a-f]{16})\.parquet")
_MARKER_NAME = re.compile(r"_SUCCESS-\d+-of-(\d+)")
HASH_LENGTH = 16


class PartName(NamedTuple):
    """The fields of a file name, which ``str`` formats.

    Attributes:
        shard_index: The index of the array task that wrote the file.
        shard_count: The number of tasks in that job array.
        number: The position of the file among those that its run wrote, so that name order is row order.
        job_hash: The hash of the model and the reading options.
        content_hash: The hash of the images for which the file was first written.
    """

    shard_index: int
    shard_count: int
    number: int
    job_hash: str
    content_hash: str

    def __str__(self) -> str:
        shard = f"{self.shard_index:05}-of-{self.shard_count:05}"
        return f"part-{shard}-{self.number:07}-{self.job_hash}-{self.content_hash}.parquet"


def parse_part_names(file_names: Iterable[str]) -> list[PartName]:
    """Parse those of ``file_names`` that are parts of a dataset."""
    part_names = []
    for file_name in file_names:
        if match := _PART_NAME.fullmatch(file_name):
            shard_index, shard_count, number, job_hash, content_hash = match.groups()
            part_names.append(PartName(int(shard_index), int(shard_count), int(number), job_hash, content_hash))
    return part_names


def format_marker_name(shard_index: int, shard_count: int) -> str:
    """Return the name of the file that marks the task ``shard_index`` of ``shard_count`` tasks as finished."""
    return f"_SUCCESS-{shard_index:05}-of-{shard_count:05}"


def parse_marker_names(file_names: Iterable[str]) -> dict[str, int]:
    """Return the shard count of each marker among ``file_names``, by its name."""
    return {name: int(match[1]) for name in file_names if (match := _MARKER_NAME.fullmatch(name))}


def find_unfinished_shards(file_names: list[str]) -> list[int]:
    """Return the shard indices without a marker. The list is empty if all tasks of any one job array have finished."""
    marker_counts = Counter(parse_marker_names(file_names).values())
    shard_counts = marker_counts or {part_name.shard_count for part_name in parse_part_names(file_names)}
    # Select the job array with the fewest unfinished tasks.
    shard_count = min(shard_counts, key=lambda count: count - marker_counts[count])
    existing_names = set(file_names)
    return [index for index in range(shard_count) if format_marker_name(index, shard_count) not in existing_names]
