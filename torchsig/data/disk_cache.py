"""A size-limited cache of arrays on disk, which several processes may share."""

import io
import os
import uuid
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np

from torchsig.types import Array

DEFAULT_GIGABYTES = 8.0
_BUCKET_COUNT = 256
# The smallest allocation of most file systems.
_BLOCK_BYTES = 4096
_CHECKSUM_BYTES = 4
# A bucket is trimmed about each time it has grown by this fraction of its limit.
_TRIM_INTERVAL = 0.05
# Trimming reduces a bucket to at most this fraction of its limit.
_TRIMMED_FRACTION = 0.9


def get_default_cache_directory() -> Path:
    """Return ``$TORCHSIG_CACHE``, or ``torchsig`` in the user's cache directory."""
    user_cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("TORCHSIG_CACHE") or user_cache_directory / "torchsig")


class DiskCache:
    """Arrays by hexadecimal hash, with one file for each. A corrupt entry is a miss, and a failed write is ignored.

    Args:
        directory: The root directory of the entries.
        gigabytes: The size beyond which the least recently used entries are evicted. 0 disables the cache.
    """

    def __init__(self, directory: Path, gigabytes: float = DEFAULT_GIGABYTES) -> None:
        self.directory = directory
        self.max_bucket_bytes = gigabytes * 1e9 / _BUCKET_COUNT

    def read_array(self, key: str) -> Array | None:
        """Return the array stored under ``key``, or None if the entry is missing or corrupt."""
        if self.max_bucket_bytes <= 0:
            return None
        path = self._get_entry_path(key)
        content = b""
        with suppress(OSError):
            content = path.read_bytes()
            os.utime(path)
        checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
        if not payload or checksum != _compute_checksum(key, payload):
            return None
        return np.asarray(np.load(io.BytesIO(payload)))

    def write_array(self, key: str, array: Array) -> None:
        """Store ``array`` under ``key``, unless the entry would exceed ``max_bucket_bytes``."""
        if _compute_allocated_bytes(array.nbytes) >= self.max_bucket_bytes:
            return
        buffer = io.BytesIO()
        np.save(buffer, array)
        payload = buffer.getvalue()
        path = self._get_entry_path(key)
        temporary_path = path.with_name(f"{uuid.uuid4().hex}.entry")
        with suppress(OSError):
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                # The checksum replaces an fsync, which would take longer than computing most entries.
                temporary_path.write_bytes(_compute_checksum(key, payload) + payload)
                temporary_path.replace(path)
            finally:
                temporary_path.unlink(missing_ok=True)
            trim_probability = _compute_allocated_bytes(len(payload)) / (_TRIM_INTERVAL * self.max_bucket_bytes)
            # `key` is uniformly distributed, so trimming is random and needs no counter shared between processes.
            uniform_sample = int(key[-8:], 16) / 16**8
            if uniform_sample < trim_probability:
                self._trim_bucket(path.parent)

    def _get_entry_path(self, key: str) -> Path:
        return self.directory / key[:2] / f"{key[2:]}.entry"

    def _trim_bucket(self, bucket_directory: Path) -> None:
        file_stats = {path: path.stat() for path in bucket_directory.glob("*.entry")}
        remaining_bytes = _TRIMMED_FRACTION * self.max_bucket_bytes
        for path in sorted(file_stats, key=lambda path: file_stats[path].st_mtime_ns, reverse=True):
            remaining_bytes -= _compute_allocated_bytes(file_stats[path].st_size)
            if remaining_bytes < 0:
                path.unlink(missing_ok=True)


def _compute_allocated_bytes(file_bytes: int) -> int:
    return (file_bytes // _BLOCK_BYTES + 1) * _BLOCK_BYTES


def _compute_checksum(key: str, payload: bytes) -> bytes:
    return zlib.crc32(payload, zlib.crc32(key.encode())).to_bytes(_CHECKSUM_BYTES)
