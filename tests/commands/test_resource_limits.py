"""Options and inputs that would exhaust memory or time are bounded or rejected."""

import numpy as np
import pytest
import torch

import torchsig
from tests.support import GRID_MEAN_FLAGS, GridMeanDescriptor, run_command
from torchsig.data.images.regions import MaskedImageDataset
from torchsig.sklearn import DescriptorTransformer
from torchsig.training import ImageData

IMAGES = np.random.default_rng(0).integers(0, 200, (12, 24, 24, 3), dtype=np.uint8)
LABELS = ["a", "b"] * 6


def run_evaluation(**options):
    return torchsig.evaluate(IMAGES, LABELS, descriptor=GridMeanDescriptor(), image_size=16, **options)


def test_repeats_above_limit_is_rejected():
    with pytest.raises(torchsig.InputError, match="repeats=1000000000 is over the limit of 1,000 "):
        run_evaluation(protocol="holdout", repeats=10**9)


def test_folds_limit_depends_on_row_count(monkeypatch):
    monkeypatch.setattr("torchsig.data.splitting.protocols.MAX_SPLIT_INDICES", 100)
    with pytest.raises(torchsig.InputError, match="folds=1000000000 is over the limit of 8 for 12 images"):
        run_evaluation(folds=10**9)


def test_batch_size_and_copies_per_class_are_bounded_by_data_size():
    run = run_evaluation(protocol="holdout", repeats=1, batch_size=10**12, copies_per_class=10**12)
    assert "480 images" in run.scores["split"]


@pytest.mark.parametrize("allocate_array", [torch.empty, np.empty], ids=["torch", "numpy"])
def test_allocation_failure_prints_short_error(allocate_array, image_directory, capture_cli_error, monkeypatch):
    monkeypatch.setattr(GridMeanDescriptor, "describe", lambda self, batch: allocate_array(1 << 50))
    message = capture_cli_error(run_command, "extract", GRID_MEAN_FLAGS, root=image_directory)
    assert message.startswith("Out of memory.")


@pytest.mark.parametrize(
    "call_api",
    [
        lambda **options: torchsig.fit(IMAGES, LABELS, **options),
        lambda **options: torchsig.extract(IMAGES, **options),
        lambda **options: DescriptorTransformer(**options).fit(IMAGES),
    ],
    ids=["fit", "extract", "transformer"],
)
def test_image_size_above_upscaling_limit_is_rejected(call_api):
    with pytest.raises(torchsig.InputError, match=r"^image_size=8192 is over the limit of 2048 "):
        call_api(image_size=8192)


def test_region_sample_above_memory_limit_is_loaded_lazily(monkeypatch):
    datamodule = ImageData(IMAGES, LABELS, masks=list(IMAGES[..., 0] > 99), image_size=24)
    fold_data = datamodule.get_fold_data()
    expected = fold_data.draw_fit_sample()
    monkeypatch.setattr("torchsig.data.sampling.MAX_FIT_SAMPLE_BYTES", 1)
    read_indices = []
    original_getitem = MaskedImageDataset.__getitem__

    def record_read(dataset, index):
        read_indices.append(index)
        return original_getitem(dataset, index)

    monkeypatch.setattr(MaskedImageDataset, "__getitem__", record_read)
    actual = fold_data.draw_fit_sample()
    assert len(read_indices) == 1
    torch.testing.assert_close(list(actual.images), list(expected.images))
    torch.testing.assert_close(list(actual.masks), list(expected.masks))
