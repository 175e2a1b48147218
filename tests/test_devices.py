"""Behavior on an accelerator that can be tested without one. ``tests/training/test_cuda.py`` needs a real GPU."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torch.testing import assert_close

import torchsig as ts
from tests.catalog import generate_images
from tests.simulated_device import DEVICE, simulate_device
from torchsig.data.loading.processes import ProcessGroup
from torchsig.data.splitting.provenance import read_provenance
from torchsig.functional import tensors
from torchsig.functional.primitives import bases
from torchsig.model import resizing
from torchsig.training.stages import fit_closed_form

CPU = torch.device("cpu")


def generate_features():
    labels = torch.arange(120) % 3
    return torch.randn(120, 40) + labels[:, None], labels


@pytest.mark.parametrize("is_head_on_device", [False, True])
def test_rbf_head_fits_on_the_device_of_its_features_or_state(is_head_on_device):
    features, labels = generate_features()
    head = ts.RBFHead(units=32, components=8)
    torch.manual_seed(0)
    expected = ts.RBFHead(units=32, components=8).fit(features, labels, blocks=[10, 30]).judge(features)
    with simulate_device() as multiplication_counts:
        inputs = features if is_head_on_device else features.to(DEVICE)
        torch.manual_seed(0)
        head.to(DEVICE if is_head_on_device else CPU).fit(inputs, labels, blocks=[10, 30])
        assert multiplication_counts[DEVICE] > 100 * multiplication_counts[CPU]
        assert_close([output.cpu() for output in head.judge(inputs)], list(expected))


def test_closed_form_stage_fits_the_head_on_the_device_of_the_run():
    features, labels = generate_features()
    head = ts.RBFHead(units=8, components=4)
    data = Mock(seed=0, processes=ProcessGroup(DEVICE), provenance=read_provenance({}))
    data.build_model.return_value.records = {}
    data.task.fit_head.side_effect = lambda *_: head.fit(features, labels)
    with simulate_device() as multiplication_counts:
        fit_closed_form(ts.MomentDescriptor(1, 1), head, data)
    assert multiplication_counts[DEVICE] > multiplication_counts[CPU]


def test_fitting_ignores_the_default_device():
    images = generate_images(4, 32, 32)
    features, labels = generate_features()

    def fit_modules(default_device):
        torch.manual_seed(0)
        descriptor, head = ts.HybridDescriptor(), ts.RBFHead(units=8, components=4)
        with torch.device(default_device):
            return descriptor.fit(images)(images), head.fit(features, labels)(features)

    assert_close(fit_modules("meta"), fit_modules("cpu"))


def test_commands_ignore_the_default_device():
    images = list(generate_images(8, 16, 16))
    options = {"descriptor": ts.MomentDescriptor(2, 1), "image_size": 16, "folds": 2, "cache_gigabytes": 0}
    expected = ts.predict(ts.fit(images, [0, 1] * 4, **options).model, images)
    with torch.device("meta"):
        actual = ts.predict(ts.fit(images, [0, 1] * 4, **options).model, images)
        assert torch.empty(0).is_meta
    assert actual.equals(expected)


@settings(max_examples=200)
@given(input_size=st.tuples(st.integers(1, 700), st.integers(1, 90)), size=st.tuples(*[st.integers(1, 120)] * 2))
def test_fixed_point_resizing_equals_the_cpu_kernel(input_size, size):
    images = torch.randint(256, (1, 3, *input_size), dtype=torch.uint8).to(memory_format=torch.channels_last)
    expected = F.interpolate(images, size, mode="bilinear", antialias=True)
    assert torch.equal(resizing._interpolate_fixed_point(images, size), expected)


def test_preprocess_gives_the_same_bytes_on_a_device():
    images = generate_images(2, 75, 130)
    preprocess = ts.Preprocess(32)
    with simulate_device():
        actual = preprocess.scale(images.to(DEVICE)).cpu()
    assert torch.equal(actual, preprocess.scale(images))


def test_warm_descriptor_builds_no_constant_for_two_dozen_shapes(monkeypatch):
    descriptor = ts.HybridDescriptor(codes=0).to("meta")
    batches = [torch.empty(1, 3, 160 + 4 * index, 300 - 5 * index, device="meta") for index in range(24)]
    build_tensors = bases._build_tensors
    builders = []
    monkeypatch.setattr(bases, "_build_tensors", lambda *args: builders.append(args[0]) or build_tensors(*args))
    for images in batches:
        descriptor.local(images)
    assert len(builders) > bases._get_cached_tensors.cache_info().maxsize
    builders.clear()
    for images in batches:
        descriptor.local(images)
    assert builders == []


@pytest.mark.parametrize(("gibibytes", "expected_sizes"), [(2, [4, 4, 2]), (80, [10])])
def test_blocks_grow_with_the_memory_of_the_gpu(gibibytes, expected_sizes, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=gibibytes << 30))
    monkeypatch.setattr(torch.Tensor, "device", torch.device("cuda"))
    block_sizes = []

    def record_block(block):
        block_sizes.append(len(block))
        return block

    values = torch.arange(1000.0).view(10, 100)
    assert torch.equal(tensors._transform_eager_batch(record_block, [values], block_element_count=100), values)
    assert block_sizes == expected_sizes
