"""The command ``fit`` and an unmodified Trainer produce the same model."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torchvision.transforms import v2

import torchsig
from tests.training.trainer_support import build_trainer
from torchsig.training import ImageData, ImageModel

pytestmark = [pytest.mark.usefixtures("isolated_environment"), pytest.mark.filterwarnings("ignore")]

DATA_OPTIONS = {"image_size": 16, "batch_size": 8, "seed": 1, "cache_gigabytes": 0}
GRADIENT_MODELS = {
    "frozen": {"descriptor": torchsig.HybridDescriptor(codes=2), "head": torchsig.MLPHead(hidden=[4])},
    "learnable": {
        "descriptor": torchsig.HybridDescriptor(codes=2, learnable=True),
        "augmentation": [v2.ColorJitter(0.1)],
    },
}


def assert_same_model(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), atol=0, rtol=0)
    assert actual.classes == expected.classes
    assert actual.preprocess.options == expected.preprocess.options
    actual_provenance = actual.records["exposure"]
    expected_provenance = expected.records["exposure"]
    torch.testing.assert_close(actual_provenance["trained"], expected_provenance["trained"])
    assert actual.head.knows_distances


def test_default_model_is_identical(image_directory):
    expected = torchsig.fit(image_directory, protocol="holdout", refit=False, accelerator="cpu", **DATA_OPTIONS).model
    module = ImageModel()
    build_trainer(max_epochs=0).fit(module, ImageData(image_directory, val_fraction=0, **DATA_OPTIONS))
    assert_same_model(module.classifier, expected)


@pytest.mark.parametrize("model_options", GRADIENT_MODELS.values(), ids=GRADIENT_MODELS)
def test_model_and_last_checkpoint_after_gradient_descent_are_identical(model_options, image_directory):
    data_options = DATA_OPTIONS | {"val_fraction": 0.25}
    command_options = {"protocol": "holdout", "patience": None, "max_epochs": 2, "accelerator": "cpu"}
    expected = torchsig.fit(image_directory, **command_options, **data_options, **model_options).model
    module = ImageModel(**model_options)
    checkpoint_callback = ModelCheckpoint("checkpoints")
    build_trainer(max_epochs=2, callbacks=[checkpoint_callback]).fit(module, ImageData(image_directory, **data_options))
    assert_same_model(module.classifier, expected)
    saved_model = torchsig.load(checkpoint_callback.best_model_path)
    assert_same_model(saved_model, expected)
    red_square = torch.zeros(1, 3, 16, 16, dtype=torch.uint8)
    red_square[:, 0, 4:12, 4:12] = 255
    assert saved_model.judge(red_square).unfamiliar.all()
