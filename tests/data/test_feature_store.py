import numpy as np
import torch

import torchsig
from tests.support import GridMeanDescriptor
from torchsig.data.disk_cache import DiskCache
from torchsig.data.features.store import FeatureRows, FeatureStore
from torchsig.data.loading.processes import ProcessGroup


def request_features(store, keys):
    """Assert that the features of each digit in ``keys`` equal the digit, and return the cache misses."""
    cache_misses = []

    def compute_features(part, positions):
        cache_misses.extend(f"{type(part).__name__}:{keys[position]}" for position in positions)
        values = np.array([float(keys[position]) for position in positions], np.float32)
        yield FeatureRows(positions, np.repeat(values[:, None], part.out_features, axis=1))

    features = store.get_features(keys, compute_features)
    expected_values = torch.tensor([float(key) for key in keys])[:, None].expand_as(features)
    torch.testing.assert_close(features, expected_values)
    return cache_misses


def test_each_distinct_key_is_computed_once():
    store = FeatureStore(GridMeanDescriptor(), ProcessGroup())
    assert request_features(store, "121") == ["GridMeanDescriptor:1", "GridMeanDescriptor:2"]
    assert request_features(store, "321") == ["GridMeanDescriptor:3"]


def test_unchanged_part_is_reused_from_previous_store():
    previous_store = FeatureStore(
        torchsig.Concat([GridMeanDescriptor(), torchsig.MomentDescriptor(1, 1)]), ProcessGroup()
    )
    request_features(previous_store, "1")
    descriptor = torchsig.Concat([GridMeanDescriptor(), torchsig.MomentDescriptor(2, 1)])
    store = FeatureStore(descriptor, ProcessGroup(), previous_store=previous_store)
    assert request_features(store, "1") == ["MomentDescriptor:1"]


def test_disk_cache_stores_only_library_descriptors(tmp_path):
    descriptor = torchsig.Concat([GridMeanDescriptor(), torchsig.MomentDescriptor(1, 1)])
    request_features(FeatureStore(descriptor, ProcessGroup(), DiskCache(tmp_path)), "1")
    new_store = FeatureStore(descriptor, ProcessGroup(), DiskCache(tmp_path))
    assert request_features(new_store, "1") == ["GridMeanDescriptor:1"]


def test_size_limit_discards_newest_rows():
    descriptor = GridMeanDescriptor()
    store = FeatureStore(descriptor, ProcessGroup())
    request_features(store, "1234")
    store.limit_size(max_bytes=2 * 4 * descriptor.out_features)
    assert request_features(store, "4512") == ["GridMeanDescriptor:4", "GridMeanDescriptor:5"]
