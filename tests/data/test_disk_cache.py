import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from torchsig.data.disk_cache import DiskCache, get_default_cache_directory
from torchsig.data.hashing import compute_hash

KEY = compute_hash("key")
ARRAY = np.arange(6, dtype=np.float32).reshape(2, 3)


def test_entry_round_trips_only_under_its_key(tmp_path):
    DiskCache(tmp_path).write_array(KEY, ARRAY)
    np.testing.assert_array_equal(DiskCache(tmp_path).read_array(KEY), ARRAY, strict=True)
    assert DiskCache(tmp_path).read_array(compute_hash("ke", "y")) is None


@pytest.mark.parametrize(
    "corrupt_bytes", [lambda _: b"", lambda content: content[:-4], lambda content: content[:-1] + b"\x07"]
)
def test_corrupt_entry_is_a_miss_and_can_be_rewritten(corrupt_bytes, tmp_path):
    cache = DiskCache(tmp_path)
    cache.write_array(KEY, ARRAY)
    (entry_path,) = tmp_path.rglob("*.entry")
    entry_path.write_bytes(corrupt_bytes(entry_path.read_bytes()))
    assert cache.read_array(KEY) is None
    cache.write_array(KEY, ARRAY)
    assert cache.read_array(KEY) is not None


def test_eviction_bounds_size_and_preserves_recent_entries_and_unrelated_files(tmp_path):
    max_bytes = 10**7
    future_timestamp = 2**31
    cache = DiskCache(tmp_path, gigabytes=max_bytes / 1e9)
    unrelated_path = tmp_path / "00/notes.txt"
    unrelated_path.parent.mkdir()
    unrelated_path.touch()
    cache.write_array(KEY, ARRAY)
    (recent_path,) = tmp_path.rglob("*.entry")
    for index in range(3000):
        cache.write_array(compute_hash(str(index)), np.zeros(2500, np.float32))
        # The file system's timestamps are too coarse to order these writes, so set a future timestamp.
        os.utime(recent_path, (future_timestamp, future_timestamp))
    assert max_bytes / 2 < sum(path.stat().st_size for path in tmp_path.rglob("*.entry")) <= max_bytes
    assert cache.read_array(KEY) is not None
    assert recent_path.stat().st_mtime != future_timestamp
    assert unrelated_path.exists()


def test_disabled_or_unwritable_cache_stores_nothing(tmp_path):
    (tmp_path / "file").touch()
    for cache in (DiskCache(tmp_path, gigabytes=0), DiskCache(tmp_path / "file")):
        cache.write_array(KEY, ARRAY)
        assert cache.read_array(KEY) is None
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


def test_concurrent_writes_are_atomic(tmp_path):
    def check_round_trip(index):
        value = index % 3
        key = compute_hash(str(value))
        DiskCache(tmp_path).write_array(key, np.full(50_000, value))
        return (DiskCache(tmp_path).read_array(key) == value).all()

    with ThreadPoolExecutor(6) as executor:
        assert all(executor.map(check_round_trip, range(120)))
    assert len(list(tmp_path.rglob("*.entry"))) == 3


def test_default_directory_follows_environment_variables(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("TORCHSIG_CACHE", str(tmp_path / "custom"))
    assert get_default_cache_directory() == tmp_path / "custom"
    monkeypatch.delenv("TORCHSIG_CACHE")
    assert get_default_cache_directory() == tmp_path / "torchsig"
