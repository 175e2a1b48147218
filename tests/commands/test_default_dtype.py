"""The commands work in a program that has called ``torch.set_default_dtype(torch.float64)``."""

import numpy as np
import pytest
import torch

import torchsig as ts
from tests.catalog import generate_images
from torchsig.onnx import export_onnx

OPTION_FACTORIES = {
    "default": dict,
    "mlp": lambda: {"descriptor": ts.MomentDescriptor(), "head": ts.MLPHead(), "max_epochs": 2},
    "learnable": lambda: {"descriptor": ts.HybridDescriptor(codes=2, learnable=True), "max_epochs": 1},
    "signatures": lambda: {"descriptor": ts.Concat([ts.InvariantSignature(), ts.HaralickDescriptor()])},
}


@pytest.fixture
def default_dtype_guard():
    """Restore float32 as the default dtype after the test."""
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.usefixtures("default_dtype_guard")
@pytest.mark.parametrize("model_name", OPTION_FACTORIES)
def test_commands_run_with_float64_as_default_dtype(model_name, tmp_path):
    images = generate_images(24, 32, 32)
    labels = ["fine", "coarse"] * 12
    images[1::2] = images[1::2, :, ::2, ::2].repeat_interleave(2, 2).repeat_interleave(2, 3)
    torch.set_default_dtype(torch.float64)
    options = {"image_size": 32, "protocol": "holdout", "val_fraction": 0.25, "logger": False}
    options |= OPTION_FACTORIES[model_name]()
    run = ts.fit(list(images[:16]), labels[:16], output=tmp_path, **options)
    assert ts.test(run.model, list(images[16:]), labels[16:]).scores["images"] == 8
    predictions = ts.predict(run.model, list(images))
    assert torch.get_default_dtype() == torch.float64

    torch.set_default_dtype(torch.float32)
    expected = ts.predict(tmp_path / "model.ckpt", list(images))
    np.testing.assert_allclose(predictions[["coarse", "fine"]], expected[["coarse", "fine"]], atol=1e-4)


@pytest.mark.usefixtures("default_dtype_guard")
def test_export_runs_with_float64_as_default_dtype(checkpoint_path, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    images = generate_images(2, 16, 16) / 255
    expected = ts.load(checkpoint_path)(images).detach()
    torch.set_default_dtype(torch.float64)
    export_onnx(ts.load(checkpoint_path), tmp_path / "model.onnx")
    assert torch.get_default_dtype() == torch.float64
    (actual,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": images.numpy()})
    np.testing.assert_allclose(actual, expected, atol=1e-4)
