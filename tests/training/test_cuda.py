"""End-to-end runs on a GPU. ``scripts/check-gpu`` runs these tests."""

import numpy as np
import pytest
import torch

import torchsig as ts
from tests.catalog import generate_images

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("learnable", [False, True])
def test_cuda_fit_learns_and_predictions_match_cpu(learnable):
    images = generate_images(24, 48, 48)
    labels = ["fine", "coarse"] * 12
    downsampled_images = images[1::2, :, ::2, ::2]
    images[1::2] = downsampled_images.repeat_interleave(2, dim=2).repeat_interleave(2, dim=3)
    fit_options = {"descriptor": ts.HybridDescriptor(learnable=learnable), "max_epochs": 2 if learnable else 0}
    run = ts.fit(list(images), labels, image_size=48, folds=2, accelerator="cuda", **fit_options)
    assert run.scores["balanced_accuracy"] > 0.9
    actual = ts.predict(run.model, list(images), accelerator="cuda")
    expected = ts.predict(run.model, list(images), accelerator="cpu")
    np.testing.assert_allclose(actual.select_dtypes("float"), expected.select_dtypes("float"), atol=1e-2)


def test_cuda_fit_is_deterministic_and_accepts_a_default_device(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    images = list(generate_images(24, 48, 48))
    descriptor = ts.Concat([ts.HybridDescriptor(), ts.LBPDescriptor(), ts.HaralickDescriptor()])
    options = {"image_size": 48, "folds": 2, "accelerator": "cuda", "deterministic": True, "cache_gigabytes": 0}
    try:
        expected = ts.fit(images, [0, 1] * 12, descriptor=descriptor, **options).held_out
        with torch.device("cuda"):
            actual = ts.fit(images, [0, 1] * 12, descriptor=descriptor, **options).held_out
    finally:
        torch.use_deterministic_algorithms(False)
    assert actual.equals(expected)


def test_cuda_memory_is_bounded_for_a_large_multichannel_batch():
    images = torch.randint(256, (64, 64, 512, 512), dtype=torch.uint8, device="cuda")
    descriptor = ts.HybridDescriptor(codes=0).set_channels([f"band_{index}" for index in range(64)]).cuda()
    torch.cuda.reset_peak_memory_stats()
    with torch.no_grad():
        assert descriptor(images).isfinite().all()
    assert torch.cuda.max_memory_allocated() < torch.cuda.get_device_properties().total_memory / 3


@pytest.mark.parametrize("channels", [None, ["gray"]])
def test_cuda_preprocess_gives_the_bytes_of_the_cpu(channels):
    images = generate_images(4, 450, 600)
    preprocess = ts.Preprocess(channels=channels)
    assert torch.equal(preprocess.scale(images.cuda()).cpu(), preprocess.scale(images))
