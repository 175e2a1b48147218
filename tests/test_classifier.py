"""The output of Classifier.judge, and the stored label type."""

import pytest
import torch
from torch.testing import assert_close

import torchsig as ts
from tests.catalog import generate_images
from torchsig.heads.base import ClassifierOutput
from torchsig.model.labels import parse_label


def fit_classifier(**options):
    descriptor = ts.MomentDescriptor(1, 1)
    head = ts.RBFHead().fit(descriptor(generate_images(8, 16, 16)), torch.arange(8) % 2)
    return ts.Classifier(ts.Preprocess(16), descriptor, head, ["0", "1"], **options).eval()


def test_judge_returns_named_fields_when_eager_and_compiled():
    classifier = fit_classifier()
    images = generate_images(3, 16, 16) / 255
    expected = classifier.judge(images)
    assert expected.unfamiliar.shape == (3,)
    assert_close(expected.logits.softmax(-1), classifier(images))
    actual = torch.compile(classifier.judge, fullgraph=True, backend="eager")(images)
    assert isinstance(actual, ClassifierOutput)
    assert_close(actual, expected)


def test_label_type_round_trips_through_checkpoint(tmp_path):
    ts.save(fit_classifier(label_type="int"), tmp_path / "model.ckpt")
    classifier = ts.load(tmp_path / "model.ckpt")
    assert classifier.label_type == classifier.options["label_type"] == "int"
    assert classifier.classes == ["0", "1"]


def test_label_type_defaults_to_str():
    assert fit_classifier().label_type == "str"


def test_unknown_label_type_is_rejected():
    with pytest.raises(ts.InputError, match="label_type must be one of str, int, float, bool, got 'bytes'"):
        fit_classifier(label_type="bytes")


@pytest.mark.parametrize("label", ["007", "True", 0, -3, 2.5, 1.0, 1e-07, True, False])
def test_parse_label_inverts_str(label):
    parsed_label = parse_label(str(label), type(label).__name__)
    assert parsed_label == label
    assert type(parsed_label) is type(label)


@pytest.mark.parametrize(("class_name", "label_type"), [("2.5", "int"), ("benign", "float"), ("1", "bool")])
def test_parse_label_rejects_name_of_different_type(class_name, label_type):
    with pytest.raises(ts.InputError, match=f"'{class_name}' cannot be parsed with label_type='{label_type}'"):
        parse_label(class_name, label_type)
