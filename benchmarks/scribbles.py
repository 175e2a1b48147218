"""Compare ``LocalFeatures`` with scikit-image's features in a pixel classifier: ``python -m benchmarks.scribbles``."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from skimage.feature import multiscale_basic_features
from torch import Tensor

import torchsig
from benchmarks.tables import print_table
from examples.pixel_classifier import (
    TRAINING_IMAGE_STRIDE,
    SegmentationDataset,
    compute_feature_maps,
    compute_mean_dice,
    draw_scribbles,
    predict_masks,
    read_dataset,
)
from torchsig.functional.grid import compute_grid_coordinates


class FeatureConfiguration(NamedTuple):
    name: str
    extract_features: Callable[[Tensor], Tensor]
    downscale_factor: int


def compute_skimage_features(images: Tensor, stride: int = 1, is_centered: bool = False) -> Tensor:
    """Compute ``multiscale_basic_features`` with its default options, subsampled by ``stride``.

    With ``is_centered``, append each map minus its spatial mean, and the distance from the image center.
    """
    image_maps = []
    for image in images:
        dense_maps = multiscale_basic_features(image.numpy(), channel_axis=0, workers=1)
        image_maps.append(torch.from_numpy(dense_maps[stride // 2 :: stride, stride // 2 :: stride].copy()))
        # Free the full-resolution maps before computing the next.
        del dense_maps
    maps = torch.stack(image_maps).permute(0, 3, 1, 2).float()
    if not is_centered:
        return maps
    radius = compute_grid_coordinates(maps).radius.expand_as(maps[:, :1])
    return torch.cat([maps, maps - maps.mean((2, 3), keepdim=True), radius], dim=1)


def build_configurations(include_full_size: bool) -> list[FeatureConfiguration]:
    """Return configurations that all yield about the same number of points, unless the image has fewer pixels."""
    skimage_name = "multiscale_basic_features"
    configurations = [
        FeatureConfiguration("LocalFeatures, centered", torchsig.LocalFeatures(grid=(32, 128), centred=True), 4),
        FeatureConfiguration("LocalFeatures", torchsig.LocalFeatures(grid=(32, 128)), 4),
    ]
    if include_full_size:
        configurations.append(FeatureConfiguration(skimage_name, partial(compute_skimage_features, stride=10), 1))
    return [
        *configurations,
        FeatureConfiguration(skimage_name, partial(compute_skimage_features, stride=3), 4),
        FeatureConfiguration(skimage_name, compute_skimage_features, 10),
        FeatureConfiguration(skimage_name, compute_skimage_features, 16),
        FeatureConfiguration(f"{skimage_name}, centered", partial(compute_skimage_features, is_centered=True), 10),
    ]


def evaluate_configuration(
    configuration: FeatureConfiguration, dataset: SegmentationDataset, scribbles: list[np.ndarray]
) -> list[str]:
    """Train on each ninth of the images. The time is that of the features plus the mean of one fit and prediction."""
    name, extract_features, downscale_factor = configuration
    # This warm-up compiles the kernels.
    compute_feature_maps(extract_features, dataset.images[:1], downscale_factor)
    start_time = time.process_time()
    maps = compute_feature_maps(extract_features, dataset.images, downscale_factor)
    seconds = time.process_time() - start_time

    mask_shapes = [mask.shape for mask in dataset.masks]
    dice_scores = []
    for offset in range(TRAINING_IMAGE_STRIDE):
        training_indices = range(offset, len(dataset.images), TRAINING_IMAGE_STRIDE)
        start_time = time.process_time()
        predicted_masks = predict_masks(maps, {index: scribbles[index] for index in training_indices}, mask_shapes)
        seconds += (time.process_time() - start_time) / TRAINING_IMAGE_STRIDE
        dice_scores.append(compute_mean_dice(predicted_masks, dataset.masks, training_indices))
    dice_range = f"{min(dice_scores):.2f}–{max(dice_scores):.2f}"
    return [name, f"{downscale_factor}×", f"{np.mean(dice_scores):.3f}", dice_range, f"{seconds:.2f}"]


def main(directory: Path, include_full_size: bool) -> None:
    torch.set_num_threads(1)
    dataset = read_dataset(directory)
    scribbles = [draw_scribbles(mask, seed) for seed, mask in enumerate(dataset.masks)]
    configurations = build_configurations(include_full_size)
    rows = (evaluate_configuration(configuration, dataset, scribbles) for configuration in configurations)
    print_table(["Features", "Downscaling", "Dice", "Range over the splits", "Seconds"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", type=Path, default=Path("../shared/data/masked_lesions"))
    parser.add_argument("--full_size", action="store_true", help="also run scikit-image at the original resolution")
    arguments = parser.parse_args()
    main(arguments.directory, arguments.full_size)
