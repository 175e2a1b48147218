"""Trainers, models and data loaders for the tests of ``ImageModel``."""

import lightning
import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

import torchsig
from tests.support import GRAY_LEVELS, GridMeanDescriptor, make_noise_image
from torchsig.training import ImageModel

DEFAULT_TRAINER_OPTIONS = {
    "logger": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "accelerator": "cpu",
    "max_epochs": 2,
}


def build_trainer(**overrides):
    return lightning.Trainer(**DEFAULT_TRAINER_OPTIONS | overrides)


def run_test_stage(module, *args, **kwargs):
    """Call ``Trainer.test`` on a new Trainer, and return the metrics of its single data loader."""
    (metrics,) = build_trainer().test(module, *args, **kwargs)
    return metrics


def make_labeled_images(seed, images_per_class=7):
    """Return uint8 images ``(3 * images_per_class, 3, 16, 16)`` and their class indices, sorted by class."""
    arrays = []
    for gray_level in GRAY_LEVELS.values():
        arrays += [make_noise_image(gray_level, [seed, gray_level, index]) for index in range(images_per_class)]
    images = torch.from_numpy(np.stack(arrays)).permute(0, 3, 1, 2)
    return images, torch.arange(3).repeat_interleave(images_per_class)


def build_data_loader(seed, **loader_options):
    return DataLoader(TensorDataset(*make_labeled_images(seed)), batch_size=8, **loader_options)


def build_mlp_model():
    return ImageModel(GridMeanDescriptor(), torchsig.MLPHead(hidden=[16]), learning_rate=0.03)
