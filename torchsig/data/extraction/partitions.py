"""Assigning images to the tasks of a job array, by their names alone."""

import re
from dataclasses import dataclass
from numbers import Integral

from torchsig.data.hashing import compute_hash
from torchsig.data.storage.suffixes import CONTAINER_SUFFIXES
from torchsig.errors import InputError
from torchsig.option_names import format_option

_CONTAINER_PREFIX = re.compile(rf".*?(?:{'|'.join(map(re.escape, CONTAINER_SUFFIXES))})(?=/|$)", re.IGNORECASE)


@dataclass(frozen=True)
class Partition:
    """The images of the task ``shard_index`` in a job array of ``shard_count`` tasks."""

    shard_index: int = 0
    shard_count: int = 1

    def __contains__(self, image_name: str) -> bool:
        """Return whether the hash of ``image_name``, or of the archive that it starts with, selects this task."""
        if self.shard_count == 1:
            return True
        container_match = _CONTAINER_PREFIX.match(image_name)
        name_hash = compute_hash(container_match[0] if container_match else image_name)
        return int(name_hash, 16) % self.shard_count == self.shard_index


def parse_partition(num_shards: int | None, shard_index: int | None) -> Partition:
    """Validate the options ``num_shards`` and ``shard_index``."""
    count_option, index_option = format_option("num_shards"), format_option("shard_index")
    if shard_index is None and num_shards in (None, 1):
        return Partition()
    if num_shards is None or shard_index is None:
        raise InputError(f"{count_option} and {index_option} must be set together, got {num_shards} and {shard_index}.")
    if not isinstance(num_shards, Integral) or num_shards < 1:
        raise InputError(f"{count_option} must be a positive integer, got {num_shards!r}.")
    if not isinstance(shard_index, Integral) or not 0 <= shard_index < num_shards:
        raise InputError(f"{index_option} must be an integer from 0 to {num_shards - 1}, got {shard_index!r}.")
    return Partition(int(shard_index), int(num_shards))
