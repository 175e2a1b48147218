"""ONNX export, verified with onnxruntime."""

import json

import numpy as np
import pytest
import torch

import torchsig as ts
from tests.catalog import generate_images
from torchsig.cli import main
from torchsig.data.images import read_image
from torchsig.onnx import export_onnx

onnxruntime = pytest.importorskip("onnxruntime")

IMAGE_SIZE = 48


def fit_classifier(descriptor):
    """Fit a classifier whose three classes are the terciles of the red channel's mean."""
    images = generate_images(24, IMAGE_SIZE, IMAGE_SIZE)
    red_means = images[:, 0].float().mean((1, 2))
    brightness_ranks = red_means.argsort().argsort()
    features = descriptor.fit(images)(images)
    head = ts.RBFHead().fit(features, brightness_ranks // 8)
    return ts.Classifier(ts.Preprocess(IMAGE_SIZE), descriptor, head, ["dark", "mid", "light"]).eval()


def run_session(session, **inputs):
    (probabilities,) = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
    return probabilities


@pytest.mark.parametrize(
    "descriptor_class",
    [ts.HybridDescriptor, ts.HermiteSignature, ts.RadialSignature, ts.MomentDescriptor, ts.InvariantSignature],
)
def test_export_matches_pytorch_at_any_batch_size(descriptor_class, tmp_path, capfd):
    classifier = fit_classifier(descriptor_class())
    checkpoint_path = tmp_path / "model.ckpt"
    onnx_path = tmp_path / "model.onnx"
    ts.save(classifier, checkpoint_path)
    main(["export", "--ckpt_path", str(checkpoint_path), "--output", str(onnx_path)])
    assert capfd.readouterr() == (f"Wrote {onnx_path}\n", "")
    session = onnxruntime.InferenceSession(onnx_path)
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == classifier.classes
    for batch_size in (1, 7):
        images = generate_images(batch_size, IMAGE_SIZE, IMAGE_SIZE, seed=4)
        with torch.no_grad():
            expected = classifier(images).numpy()
        np.testing.assert_allclose(run_session(session, images=images / 255), expected, atol=1e-3)
    assert expected.std(0).max() > 0.01


def test_export_supports_training_shapes_and_stores_preprocessing_metadata(tmp_path):
    classifier = fit_classifier(ts.MomentDescriptor(2, 2))
    classifier.preprocess = ts.Preprocess(
        IMAGE_SIZE, "native", white_level=1023, channels=["gray"], ranges=[[-1000, -200]], floats=True
    )
    training_shapes = [(40, 70), (41, 70), (70, 40)]
    classifier.records["shapes"] = training_shapes
    export_onnx(classifier, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["preprocess"])["ranges"] == [[-1000, -200]]
    assert "-1000 to -200" in metadata["preparation"]
    for height, width in training_shapes:
        uint8_images = generate_images(4, height, width)[:, 0].numpy()
        raw_images = uint8_images / 255 * 800 - 1000
        gray_images = torch.stack([read_image(image, classifier.preprocess) for image in raw_images])
        assert list(gray_images.shape[2:]) in json.loads(metadata["shapes"])
        expected = classifier(gray_images).detach().numpy()
        assert expected.std(0).max() > 0.01
        for images in (gray_images, gray_images.repeat(1, 3, 1, 1)):
            np.testing.assert_allclose(run_session(session, images=images), expected, atol=1e-3)
    with pytest.raises(Exception, match="Expand"):
        run_session(session, images=torch.zeros(1, 1, 42, 70))


def test_export_rejects_too_many_shapes(tmp_path):
    classifier = fit_classifier(ts.MomentDescriptor(1, 1))
    classifier.preprocess = ts.Preprocess(resize="native")
    with pytest.raises(ts.InputError, match="--shapes"):
        export_onnx(classifier, tmp_path / "model.onnx", [(40, width) for width in range(40, 200)])


def test_export_writes_no_file_if_verification_fails(tmp_path):
    class ExportDependentDescriptor(ts.MomentDescriptor):
        def describe(self, images):
            return super().describe(1 - images if torch.compiler.is_exporting() else images / 2)

    classifier = fit_classifier(ts.MomentDescriptor(1, 1))
    classifier.descriptor = ExportDependentDescriptor(1, 1)
    with pytest.raises(ts.InputError, match="differ"):
        export_onnx(classifier, tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("descriptor_class", "image_sizes"),
    [(ts.LBPDescriptor, [24, IMAGE_SIZE]), (ts.HybridDescriptor, [IMAGE_SIZE])],
    ids=["LBPDescriptor", "HybridDescriptor"],
)
def test_export_of_object_model_has_mask_input(descriptor_class, image_sizes, tmp_path):
    classifier = fit_classifier(descriptor_class())
    classifier.preprocess = ts.Preprocess(IMAGE_SIZE, "native", regions="objects")
    export_onnx(classifier, tmp_path / "model.onnx", [(size, size) for size in image_sizes])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    mask_widths = torch.tensor([3, 12, 16, 20, 99]).view(5, 1, 1, 1)
    for size in image_sizes:
        images = generate_images(5, size, size, seed=4)
        masks = (torch.arange(size) < mask_widths).expand(5, 1, size, size)
        expected = classifier(images, masks).detach().numpy()
        actual = run_session(session, images=(images / 255).where(masks, 1), mask=masks.float())
        np.testing.assert_allclose(actual, expected, atol=1e-3)
    unmasked_probabilities = classifier(images, torch.ones_like(masks)).detach().numpy()
    assert abs(expected - unmasked_probabilities).max() > 0.01
