"""Segment images from a few scribbles: ``python examples/pixel_classifier.py [DIRECTORY --shrink 4 --centred]``.

The directory contains ``images/`` and ``masks/``. Without one, the script generates patches of gravel in grass from
scikit-image's sample images. The scribbles are simulated from the masks of the training images.
"""

import argparse
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from skimage import data, draw, io, segmentation
from sklearn.ensemble import RandomForestClassifier
from torch import Tensor
from torch.nn import functional as F

import torchsig

# Every ninth image is a training image.
TRAINING_IMAGE_STRIDE = 9
STROKES_PER_CLASS = 3


class SegmentationDataset(NamedTuple):
    """Images ``(C, H, W)`` of any sizes, and their boolean masks ``(H, W)``."""

    images: list[Tensor]
    masks: list[np.ndarray]


def read_dataset(directory: Path) -> SegmentationDataset:
    paths = sorted((directory / "images").iterdir())
    images = [torch.from_numpy(np.atleast_3d(io.imread(path))).permute(2, 0, 1) for path in paths]
    masks = [io.imread(directory / "masks" / f"{path.stem}.png", as_gray=True) > 0 for path in paths]
    return SegmentationDataset(images, masks)


def generate_dataset(size: int = 256) -> SegmentationDataset:
    """Generate nine images of gravel in grass: image 0 from the textures' top halves, the rest from the bottom."""
    textures = F.instance_norm(torch.tensor(np.stack([data.grass(), data.gravel()]))[None].float())[0]
    grass, gravel = (128 + 30 * textures).clamp(0, 255).byte()
    windows = [np.s_[:size, :size]] + [np.s_[-size:, left : left + size] for left in range(0, 256, 32)]
    dataset = SegmentationDataset(images=[], masks=[])
    for seed, window in enumerate(windows):
        mask = data.binary_blobs(size, 0.4, volume_fraction=0.4, rng=seed)
        dataset.images.append(torch.where(torch.tensor(mask), gravel[window], grass[window])[None])
        dataset.masks.append(mask)
    return dataset


def draw_scribbles(mask: np.ndarray, seed: int) -> np.ndarray:
    """Draw lines between random pixels of each class. The labels are 1 outside ``mask``, 2 inside, and 0 unlabeled."""
    rng = np.random.default_rng(seed)
    label_image = np.zeros(mask.shape, np.uint8)
    for label, region in ((1, ~mask), (2, mask)):
        for start, end in rng.choice(np.argwhere(region), (STROKES_PER_CLASS, 2)):
            line = draw.line(*start, *end)
            label_image[line] = np.where(region[line], label, label_image[line])
    return label_image


def compute_feature_maps(
    extract_features: Callable[[Tensor], Tensor], images: Sequence[Tensor], downscale_factor: int
) -> Tensor:
    """Resize all images to the shape of ``images[0]`` divided by ``downscale_factor``, and run them as one batch."""
    shape = [length // downscale_factor for length in images[0].shape[1:]]
    batch = torch.cat([F.interpolate(image[None], shape, mode="bilinear", antialias=True) for image in images])
    return extract_features(batch)


def fit_random_forest(maps: Tensor, scribbles: dict[int, np.ndarray]) -> RandomForestClassifier:
    """Fit on the feature vectors at every third labeled pixel. ``scribbles`` maps image indices to label images."""
    vectors = maps.permute(0, 2, 3, 1).numpy()
    map_height, map_width = maps.shape[2:]
    features = []
    labels = []
    for index, label_image in scribbles.items():
        height, width = label_image.shape
        rows, columns = np.argwhere(label_image)[::3].T
        features.append(vectors[index, rows * map_height // height, columns * map_width // width])
        labels.append(label_image[rows, columns])
    forest = RandomForestClassifier(30, max_depth=10, max_samples=0.3, class_weight="balanced", random_state=0)
    return forest.fit(np.concatenate(features), np.concatenate(labels))


def predict_masks(maps: Tensor, scribbles: dict[int, np.ndarray], shapes: Sequence[Sequence[int]]) -> list[np.ndarray]:
    """Fit a random forest on ``scribbles``, and return a mask of each of ``shapes`` for ``maps`` ``(N, F, H, W)``."""
    forest = fit_random_forest(maps, scribbles)
    vectors = maps.permute(0, 2, 3, 1).flatten(0, 2).numpy()
    probabilities = torch.from_numpy(forest.predict_proba(vectors)[:, 1]).float().view(-1, 1, *maps.shape[2:])
    smoothed_probabilities = F.avg_pool2d(probabilities, 3, stride=1, padding=1, count_include_pad=False)
    return [
        F.interpolate(probability_map, shape, mode="bilinear")[0, 0].numpy() > 0.5
        for probability_map, shape in zip(smoothed_probabilities.split(1), shapes, strict=True)
    ]


def compute_mean_dice(
    predicted_masks: Sequence[np.ndarray], true_masks: Sequence[np.ndarray], training_indices: Sequence[int]
) -> float:
    """Return the mean Dice score of the images that are not in ``training_indices``."""
    scores = [
        2 * (predicted_mask & true_mask).sum() / (predicted_mask.sum() + true_mask.sum())
        for predicted_mask, true_mask in zip(predicted_masks, true_masks, strict=True)
    ]
    return float(np.delete(scores, training_indices).mean())


def plot_segmentations(
    dataset: SegmentationDataset, label_image: np.ndarray, predicted_masks: list[np.ndarray], figure_path: Path
) -> None:
    """Plot image 0 with its scribbles, and four test images with their true (white) and predicted (red) contours."""
    height, width = label_image.shape
    figure = Figure((10, 0.4 + 2 * height / width), layout="constrained")
    for index, axes in enumerate(figure.subplots(1, 5, subplot_kw={"xticks": [], "yticks": []})):
        axes.imshow(dataset.images[index].expand(3, -1, -1).permute(1, 2, 0).numpy())
        if index == 0:
            axes.set_title("Scribbles")
            overlay = np.ma.masked_equal(segmentation.expand_labels(label_image, 2), 0)
            axes.imshow(overlay, cmap="bwr", interpolation="none")
        else:
            axes.set_title("Unseen")
            axes.contour(dataset.masks[index], [0.5], colors="white", linewidths=1)
            axes.contour(predicted_masks[index], [0.5], colors="red", linewidths=1)
    figure.savefig(figure_path)


def main(
    directory: Path | None = None, downscale_factor: int = 1, centered: bool = False, figure_path: Path | None = None
) -> float:
    """Print and return the mean Dice score on the test images."""
    dataset = read_dataset(directory) if directory else generate_dataset()
    training_indices = range(0, len(dataset.images), TRAINING_IMAGE_STRIDE)
    scribbles = {index: draw_scribbles(dataset.masks[index], seed=index) for index in training_indices}

    start_time = time.perf_counter()
    local_features = torchsig.LocalFeatures(centred=centered, grid=(32, 128))
    maps = compute_feature_maps(local_features, dataset.images, downscale_factor)
    predicted_masks = predict_masks(maps, scribbles, [mask.shape for mask in dataset.masks])
    seconds = time.perf_counter() - start_time

    dice = compute_mean_dice(predicted_masks, dataset.masks, training_indices)
    print(f"Dice {dice:.3f} on {len(dataset.images) - len(training_indices)} test images, in {seconds:.1f} s")
    if figure_path:
        plot_segmentations(dataset, scribbles[0], predicted_masks, figure_path)
    return dice


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, nargs="?", help="the directory that contains images/ and masks/")
    parser.add_argument("--shrink", type=int, default=1, help="downscale the images by this factor, for large objects")
    parser.add_argument("--centred", action="store_true", help="add position features, for a single central object")
    parser.add_argument("--picture", type=Path, help="the output file for a figure of the segmentations")
    arguments = parser.parse_args()
    main(arguments.directory, arguments.shrink, arguments.centred, arguments.picture)
