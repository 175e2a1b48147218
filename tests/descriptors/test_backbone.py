import pytest
import torch

from torchsig import Backbone
from torchsig.errors import InputError

pytest.importorskip("timm")


@pytest.mark.parametrize("model_name", ["test_resnet", "test_vit", "test_efficientnet"])
def test_backbone_accepts_any_size_and_dtype(model_name):
    backbone = Backbone(model_name, image_size=32, pretrained=False)
    images = torch.randint(256, (2, 1, 1, 50, 70), dtype=torch.uint8)
    assert backbone(images).shape == (2, 1, backbone.out_features)
    batch_index = (1, 0)
    batch_features = backbone(images)
    torch.testing.assert_close(batch_features[batch_index], backbone(images[batch_index] / 255))


def test_backbone_applies_network_normalization():
    backbone = Backbone("test_resnet", image_size=32, pretrained=False)
    images = torch.rand(2, 3, 32, 32)
    mean = torch.tensor(backbone.network.pretrained_cfg["mean"]).view(3, 1, 1)
    std = torch.tensor(backbone.network.pretrained_cfg["std"]).view(3, 1, 1)
    torch.testing.assert_close(backbone(images), backbone.network((images - mean) / std))


@pytest.mark.parametrize("learnable", [False, True])
def test_backbone_is_frozen_unless_learnable(learnable):
    backbone = Backbone("test_resnet", image_size=32, pretrained=False, learnable=learnable).train()
    assert backbone.network.training == learnable
    assert backbone(torch.rand(2, 3, 32, 32)).requires_grad == learnable


@pytest.mark.parametrize(
    "model_name", ["hf-hub:timm/resnet18", "local-dir:weights", "../resnet18", "resnet18.a/b", "nope"]
)
def test_backbone_rejects_name_outside_timm_registry(model_name, monkeypatch):
    monkeypatch.setattr("timm.create_model", lambda *args, **kwargs: pytest.fail("timm.create_model was called"))
    with pytest.raises(InputError, match="list_models"):
        Backbone(model_name, pretrained=False)


@pytest.mark.parametrize(("model_name", "expected_size"), [("halonet26t", 256), ("test_resnet", 224)])
def test_backbone_defaults_to_native_size_if_224_is_unsupported(model_name, expected_size):
    backbone = Backbone(model_name, pretrained=False)
    assert backbone.options["image_size"] == expected_size
    assert backbone(torch.rand(1, 3, 50, 70)).shape == (1, backbone.out_features)


def test_backbone_runs_network_whose_supported_sizes_depend_on_timm_version():
    backbone = Backbone("crossvit_tiny_240", pretrained=False)
    assert backbone(torch.rand(1, 3, 50, 70)).shape == (1, backbone.out_features)


def test_backbone_reports_native_size_for_unsupported_image_size():
    with pytest.raises(InputError, match="native size is 256"):
        Backbone("halonet26t", image_size=224, pretrained=False)


def test_backbone_compiles_as_single_graph():
    graphs = []

    def record_graph(graph, _example_inputs):
        graphs.append(graph)
        return graph

    backbone = Backbone("test_resnet", 32, pretrained=False)
    images = torch.rand(2, 3, 32, 32)
    expected = backbone(images)
    backbone.compile(backend=record_graph, fullgraph=True)
    torch.testing.assert_close(backbone(images), expected)
    assert len(graphs) == 1
