"""A stored HybridDescriptor computes the same features after the default recipe changes."""

import copy
import inspect
import io
import pickle
import tarfile

import pytest
import torch

import torchsig as ts
from tests.catalog import generate_images
from tests.released.generate_0_1_0 import RELEASE_DIRECTORY, make_input_batches
from torchsig.descriptors.hybrid_recipe import HybridRecipe
from torchsig.descriptors.pooled import Block, Composition, PooledDescriptor
from torchsig.layers.pools import MeanPool
from torchsig.model import serialization
from torchsig.model.checkpoint import has_same_recipe
from torchsig.model.migration import deserialize_legacy_module
from torchsig.model.serialization import get_module_config, serialize_module


class CustomHybridDescriptor(ts.HybridDescriptor):
    pass


def patch_recipe_and_defaults(monkeypatch):
    """Simulate a later release, with different blocks and different defaults of ``LocalFeatures``."""

    def build_composition(recipe, channel_names):
        local_features = ts.LocalFeatures(channel_names)
        return Composition(
            local_features, [Block("mean", local_features.feature_names, MeanPool())], recipe.focus, None
        )

    defaults = {name: parameter.default for name, parameter in inspect.signature(ts.LocalFeatures).parameters.items()}
    defaults.update(measures=[["gradient"]], clamp=True, step=5, grid=(3, 7))
    monkeypatch.setattr(ts.LocalFeatures.__init__, "__defaults__", tuple(defaults.values()))
    monkeypatch.setattr(HybridRecipe, "build_composition", build_composition)
    assert ts.HybridDescriptor().out_features == 4


def save_descriptor(descriptor, path):
    head = ts.MLPHead(descriptor.out_features, 2, hidden=[2])
    ts.save(ts.Classifier(ts.Preprocess(), descriptor, head, ["a", "b"]), path)
    return path


def assert_log_probabilities_match(model, expected_outputs):
    batches = make_input_batches(include_12_bit=True)
    for batch_name, expected in expected_outputs.items():
        torch.testing.assert_close(model(batches[batch_name]).log(), expected.log(), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("descriptor_class", "options", "shape"),
    [
        (ts.HybridDescriptor, {"codes": 1}, (3, 162, 162)),
        (ts.HybridDescriptor, {"codes": 1, "lesion": True, "zoom": 1.2, "learnable": True}, (1, 32, 32)),
        (ts.HybridDescriptor, {"codes": 1, "channels": ["dna", "actin"]}, (2, 32, 32)),
        (ts.HybridDescriptor, {"codes": 0, "step": 6}, (3, 32, 32)),
        (CustomHybridDescriptor, {"codes": 1}, (3, 32, 32)),
    ],
    ids=["fitted_step", "gray_lesion", "named_channels", "stateless", "subclass"],
)
def test_checkpoint_reproduces_features_after_recipe_change(descriptor_class, options, shape, tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "_registered_classes", {})
    ts.register(CustomHybridDescriptor)
    channel_count, height, width = shape
    images = generate_images(2, height, width, channels=channel_count)
    descriptor = descriptor_class(**options).fit(images)
    path = save_descriptor(descriptor, tmp_path / "model.ckpt")

    patch_recipe_and_defaults(monkeypatch)
    loaded_descriptor = ts.load(path).descriptor
    assert type(loaded_descriptor) is descriptor_class
    assert loaded_descriptor.options == descriptor.options
    assert loaded_descriptor.feature_names == descriptor.feature_names
    assert loaded_descriptor.feature_blocks == descriptor.feature_blocks
    assert serialize_module(loaded_descriptor) == serialize_module(descriptor)
    assert torch.equal(loaded_descriptor(images), descriptor(images))
    assert has_same_recipe(descriptor_class(**options), loaded_descriptor)
    assert not has_same_recipe(descriptor_class(**options, focus=0.3), loaded_descriptor)


def test_loaded_descriptor_supports_copy_pickle_and_refit_after_recipe_change(tmp_path, monkeypatch):
    images = generate_images(2, 32, 32)
    descriptor = ts.HybridDescriptor(codes=1).fit(images)
    path = save_descriptor(descriptor, tmp_path / "model.ckpt")

    patch_recipe_and_defaults(monkeypatch)
    loaded_descriptor = ts.load(path).descriptor
    for duplicate in (copy.deepcopy(loaded_descriptor), pickle.loads(pickle.dumps(loaded_descriptor))):
        assert torch.equal(duplicate(images), descriptor(images))
    new_images = generate_images(2, 32, 32, seed=1)
    assert torch.equal(loaded_descriptor.fit(new_images)(images), descriptor.fit(new_images)(images))


def test_format_1_checkpoint_reproduces_probabilities_after_recipe_change(monkeypatch):
    patch_recipe_and_defaults(monkeypatch)
    model = ts.load(RELEASE_DIRECTORY / "default.ckpt")
    assert_log_probabilities_match(model, model.records["expected"])
    assert has_same_recipe(ts.HybridDescriptor(codes=2), model.descriptor)
    assert not has_same_recipe(ts.HybridDescriptor(codes=3), model.descriptor)


def test_format_2_checkpoint_reproduces_probabilities_after_recipe_change(tmp_path, monkeypatch):
    with tarfile.open(RELEASE_DIRECTORY.with_name("0.2.0.tar.xz")) as archive:
        (tmp_path / "model.ckpt").write_bytes(archive.extractfile("./runs/default/model.ckpt").read())
        expected_outputs = torch.load(io.BytesIO(archive.extractfile("./runs/default/outputs.pt").read()))
    patch_recipe_and_defaults(monkeypatch)
    generator_state = torch.get_rng_state()
    model = ts.load(tmp_path / "model.ckpt")
    assert torch.equal(torch.get_rng_state(), generator_state)
    assert type(model.descriptor) is ts.HybridDescriptor
    assert_log_probabilities_match(model, expected_outputs)


def test_legacy_deserialization_infers_format_of_nested_descriptions():
    format_1_options = {"codes": 0, "focus": 0.5, "lesion": False, "zoom": 1.0, "learnable": False}
    descriptions = [
        {"class": "HybridDescriptor", "options": format_1_options},
        {"class": "HybridDescriptor", "options": format_1_options | {"channels": 2, "step": 4}},
        serialize_module(ts.HybridDescriptor(codes=0)),
    ]
    concat = deserialize_legacy_module({"class": "Concat", "options": {"descriptors": descriptions}})
    assert [type(part) for part in concat.parts] == [PooledDescriptor, ts.HybridDescriptor, ts.HybridDescriptor]
    _, format_2_part, current_format_part = concat.parts
    assert format_2_part.channels == ["channel_0", "channel_1"]
    assert format_2_part.local.step == 4
    assert serialize_module(current_format_part) == descriptions[2]


def test_only_full_description_depends_on_recipe(monkeypatch):
    original_descriptor = ts.HybridDescriptor(codes=0)
    patch_recipe_and_defaults(monkeypatch)
    modified_descriptor = ts.HybridDescriptor(codes=0)
    assert get_module_config(modified_descriptor) == get_module_config(original_descriptor)
    assert get_module_config(original_descriptor) == {
        "class": "HybridDescriptor",
        "options": original_descriptor.options,
    }
    assert serialize_module(modified_descriptor) != serialize_module(original_descriptor)
