import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import torchsig as ts
from tests.released.generate_0_1_0 import make_wave_images
from torchsig.cli import main
from torchsig.model import checkpoint, serialization

CLASS_NAMES = ["007", "<b>x</b>", "é"]


class RandomlyInitializedDescriptor(ts.RadialSignature):
    """A user-defined class whose constructor samples from the global generator."""

    def __init__(self):
        super().__init__()
        self.register_buffer("offset", torch.randn(1))


def fit_classifier(descriptor, head, **preprocess_options):
    preprocess = ts.Preprocess(32, **preprocess_options)
    images = preprocess(make_wave_images())
    with torch.no_grad():
        head.fit(descriptor.fit(images).eval()(images), torch.arange(len(images)) % 3)
    return ts.Classifier(preprocess, descriptor, head, CLASS_NAMES).eval()


@contextmanager
def edit_checkpoint(path):
    contents = torch.load(path)
    yield contents
    torch.save(contents, path)


@pytest.fixture
def checkpoint_path(tmp_path):
    ts.save(fit_classifier(ts.MomentDescriptor(1, 1), ts.MLPHead(hidden=[2])), tmp_path / "model.ckpt")
    return tmp_path / "model.ckpt"


@pytest.fixture
def empty_registry(monkeypatch):
    monkeypatch.setattr(serialization, "_registered_classes", {})


@pytest.fixture
def import_marker_path(tmp_path, monkeypatch):
    """The file that the importable module ``untrusted_module`` creates when it is imported."""
    marker_path = tmp_path / "imported"
    source = f"open({str(marker_path)!r}, 'w').close()\nclass UntrustedClass: pass\n"
    (tmp_path / "untrusted_module.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    return marker_path


def test_load_reproduces_outputs_of_each_model_type_in_new_process(tmp_path):
    backbone = ts.Backbone("test_resnet", 32, pretrained=False)
    # Simulate downloaded weights, which loading must not download again.
    backbone.options["pretrained"] = True
    descriptors = [
        ts.HermiteSignature(sigma=1.5),
        ts.RadialSignature(),
        ts.MomentDescriptor(3, 2, "zernike", canonicalize=True),
        ts.InvariantSignature(),
        ts.FourierMellinDescriptor(2, 2),
        ts.HybridDescriptor(codes=2, lesion=True, learnable=True),
        ts.Concat([ts.HybridDescriptor(codes=0), backbone]),
    ]
    models = []
    for index, descriptor in enumerate(descriptors):
        if index % 2 == 0:
            models.append(fit_classifier(descriptor, ts.RBFHead(), resize="crop"))
        else:
            models.append(fit_classifier(descriptor, ts.MLPHead(hidden=[5]), resize="pad"))
        ts.save(models[-1], tmp_path / f"{index}.ckpt")
    images = make_wave_images(3, (50, 70))
    torch.save(images, tmp_path / "images.pt")
    script = f"""
import sys, torch, torchsig
models = [torchsig.load(f"{{index}}.ckpt") for index in range({len(models)})]
torch.save([(model.classes, model(torch.load("images.pt"))) for model in models], "outputs.pt")
assert "lightning" not in sys.modules
"""
    environment = os.environ | {"PYTHONPATH": str(Path(ts.__file__).parents[1]), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    for model, (class_names, outputs) in zip(models, torch.load(tmp_path / "outputs.pt"), strict=True):
        assert class_names == CLASS_NAMES
        torch.testing.assert_close(outputs, model(images))


@pytest.mark.parametrize("head_class", [ts.MLPHead, ts.RBFHead])
def test_load_preserves_global_generator_state(head_class, empty_registry, tmp_path):
    ts.register(RandomlyInitializedDescriptor)
    backbone = ts.Backbone("test_resnet", 32, pretrained=False)
    descriptor = ts.Concat([ts.HybridDescriptor(codes=1), backbone, RandomlyInitializedDescriptor()])
    head = head_class(descriptor.out_features, len(CLASS_NAMES))
    ts.save(ts.Classifier(ts.Preprocess(), descriptor, head, CLASS_NAMES), tmp_path / "model.ckpt")
    expected_state = torch.get_rng_state()
    ts.load(tmp_path / "model.ckpt")
    assert torch.equal(torch.get_rng_state(), expected_state)


def test_load_rejects_newer_format_version(checkpoint_path):
    with edit_checkpoint(checkpoint_path) as contents:
        contents["torchsig"]["format_version"] = checkpoint.FORMAT_VERSION + 1
    with pytest.raises(ts.InputError, match="Upgrade torchsig"):
        ts.load(checkpoint_path)


def test_load_rejects_corrupt_file_unless_state_is_intact(checkpoint_path):
    original_bytes = checkpoint_path.read_bytes()
    expected_state = ts.load(checkpoint_path).state_dict()
    for length in (0, 10, len(original_bytes) // 2, len(original_bytes) - 1):
        checkpoint_path.write_bytes(original_bytes[:length])
        with pytest.raises(ts.InputError, match="corrupt"):
            ts.load(checkpoint_path)

    # The external attributes, which include the directory flag, are at offset 38 of a central directory header.
    attribute_offsets = [header.start() + 38 for header in re.finditer(b"PK\x01\x02", original_bytes)]
    for offset in [*range(0, len(original_bytes), 17), *attribute_offsets]:
        corrupt_bytes = bytearray(original_bytes)
        corrupt_bytes[offset] ^= 0x55
        checkpoint_path.write_bytes(corrupt_bytes)
        try:
            torch.testing.assert_close(ts.load(checkpoint_path).state_dict(), expected_state)
        except ts.InputError as error:
            assert checkpoint_path.name in str(error)


@pytest.mark.parametrize(
    "mutate_contents",
    [
        lambda contents: contents.pop("torchsig"),
        lambda contents: contents["torchsig"]["state"].popitem(),
        lambda contents: contents["torchsig"].update(model=None),
        lambda contents: contents["torchsig"].update(model={"class": "RadialSignature", "options": {}}, state={}),
        lambda contents: contents["torchsig"]["model"]["options"].update(color="red"),
        lambda contents: contents["torchsig"]["model"]["options"]["descriptor"].update(composition={}),
    ],
    ids=["no_payload", "missing_tensor", "no_model", "not_classifier", "unknown_option", "invalid_composition"],
)
def test_load_error_names_file_with_invalid_description(mutate_contents, checkpoint_path):
    with edit_checkpoint(checkpoint_path) as contents:
        mutate_contents(contents)
    with pytest.raises(ts.InputError, match=r"model\.ckpt"):
        ts.load(checkpoint_path)


def test_cli_does_not_parse_stored_hyperparameters(checkpoint_path, import_marker_path, tmp_path):
    class_path = "untrusted_module.UntrustedClass"
    hyperparameters = {"_instantiator": class_path, "descriptor": {"class_path": class_path}}
    with edit_checkpoint(checkpoint_path) as contents:
        contents.update(hyper_parameters=hyperparameters, datamodule_hyper_parameters=hyperparameters)
    image_path = tmp_path / "image.png"
    Image.new("RGB", (16, 16)).save(image_path)
    output_path = tmp_path / "predictions.csv"
    main(["predict", "--ckpt_path", str(checkpoint_path), "--data.root", str(image_path), "--output", str(output_path)])
    assert output_path.exists()
    assert not import_marker_path.exists()


@pytest.mark.parametrize("class_name", ["untrusted_module.UntrustedClass", "torch.nn.Identity"])
def test_load_does_not_import_unregistered_class(class_name, checkpoint_path, import_marker_path):
    with edit_checkpoint(checkpoint_path) as contents:
        model_options = contents["torchsig"]["model"]["options"]
        model_options["head"] = {"class": class_name, "options": {}}
    with pytest.raises(ts.InputError, match=r"torchsig\.register"):
        ts.load(checkpoint_path)
    assert not import_marker_path.exists()


def test_load_does_not_execute_pickled_call(checkpoint_path, tmp_path):
    marker_path = tmp_path / "called"

    class PickledCall:
        def __reduce__(self):
            return os.mkdir, (str(marker_path),)

    with edit_checkpoint(checkpoint_path) as contents:
        contents["extra"] = PickledCall()
    with pytest.raises(ts.InputError, match="other than tensors"):
        ts.load(checkpoint_path)
    assert not marker_path.exists()


def test_load_builds_user_class_only_after_register(empty_registry, tmp_path):
    class CustomDescriptor(ts.RadialSignature):
        pass

    path = tmp_path / "model.ckpt"
    ts.save(fit_classifier(CustomDescriptor(), ts.MLPHead(hidden=[2])), path)
    with pytest.raises(ts.InputError, match="CustomDescriptor"):
        ts.load(path)
    ts.register(CustomDescriptor)
    assert type(ts.load(path).descriptor) is CustomDescriptor


def test_save_converts_numpy_options_and_class_names(tmp_path):
    descriptor = ts.MomentDescriptor(np.int64(1), np.int64(1))
    head = ts.MLPHead(descriptor.out_features, 2)
    ts.save(ts.Classifier(ts.Preprocess(), descriptor, head, np.array(["a", "b"])), tmp_path / "model.ckpt")
    assert ts.load(tmp_path / "model.ckpt").classes == ["a", "b"]
