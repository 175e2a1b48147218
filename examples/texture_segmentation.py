"""Segment a mosaic of textures without labels: ``python examples/texture_segmentation.py``."""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import torch
from matplotlib.figure import Figure
from scipy.optimize import linear_sum_assignment
from skimage import data
from sklearn.cluster import KMeans
from sklearn.metrics import confusion_matrix
from torch import Tensor
from torch.nn import functional as F

import torchsig

IMAGE_SIZE = 384
WINDOW_SIZE = 41
STRIDE = 4


class Mosaic(NamedTuple):
    """An ``image`` ``(1, H, W)``, and the index of each pixel's texture as ``labels`` ``(H, W)``."""

    image: Tensor
    labels: Tensor


def create_mosaic() -> Mosaic:
    """Combine three textures of equal mean and variance: two with a sinusoidal boundary, and one in a central disk."""
    sources = [data.brick(), data.grass(), data.gravel()]
    textures = torch.stack([torch.tensor(source[:IMAGE_SIZE, :IMAGE_SIZE]) for source in sources])
    textures = 0.5 + 0.12 * F.instance_norm(textures[None].float())[0]
    coordinates = torch.linspace(-1, 1, IMAGE_SIZE)
    y, x = torch.meshgrid(coordinates, coordinates, indexing="ij")
    labels = (x > 0.2 * (4 * y).sin()).long()
    labels[x.hypot(y) < 0.55] = 2
    return Mosaic(textures.gather(0, labels[None]), labels)


def compute_texture_maps(image: Tensor) -> dict[str, Tensor]:
    """Return three feature maps ``(F, H / STRIDE, W / STRIDE)``, each pooled over a sliding window."""
    window_options: dict[str, Any] = {"window": WINDOW_SIZE, "stride": STRIDE, "padding": "same"}
    # Invariant 0 of each scale is the local mean, which does not describe texture.
    responses = torchsig.HermiteInvariants((1.5, 3.0))(image).unflatten(0, (-1, 4))[:, 1:].flatten(0, 1)
    log_magnitudes = (responses.abs() + 0.005).log()
    histograms = [torchsig.LBPHistogram(8, radius, "riu2", **window_options)(image) for radius in (1, 2)]
    codebook_pool = torchsig.CodebookPool(codes=16, **window_options).fit(responses)
    return {
        "Hermite": F.avg_pool2d(log_magnitudes, WINDOW_SIZE, STRIDE, WINDOW_SIZE // 2, count_include_pad=False),
        "LBP": torch.cat(histograms).sqrt(),
        "Codebook": codebook_pool(responses).sqrt(),
    }


def cluster_pixels(maps: Tensor, cluster_count: int) -> Tensor:
    """Cluster the feature vectors of ``maps`` with k-means, and return the cluster index of each image pixel."""
    cluster_indices = KMeans(cluster_count, n_init=4, random_state=0).fit_predict(maps.flatten(1).T)
    cluster_map = torch.from_numpy(cluster_indices).view(maps.shape[1:])
    return cluster_map.repeat_interleave(STRIDE, 0).repeat_interleave(STRIDE, 1)


def match_clusters_to_labels(cluster_indices: Tensor, labels: Tensor) -> Tensor:
    """Replace the arbitrary cluster indices with the one-to-one assignment of labels that maximizes accuracy."""
    overlaps = confusion_matrix(cluster_indices.flatten(), labels.flatten())
    _, label_by_cluster = linear_sum_assignment(overlaps, maximize=True)
    return torch.from_numpy(label_by_cluster)[cluster_indices]


def plot_images(images_by_title: dict[str, Tensor], figure_path: Path) -> None:
    figure = Figure((9, 1.8), layout="constrained")
    for axes, (title, image) in zip(figure.subplots(1, len(images_by_title)), images_by_title.items(), strict=True):
        axes.imshow(image.numpy(), cmap="gray" if image.is_floating_point() else "viridis")
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(figure_path)


def main(figure_path: Path | None = None) -> dict[str, float]:
    """Print and return the pixel accuracy of each feature map, and of their concatenation."""
    mosaic = create_mosaic()
    maps_by_name = compute_texture_maps(mosaic.image)
    unit_variance_maps = [maps / maps.var((1, 2)).sum().sqrt() for maps in maps_by_name.values()]
    maps_by_name["All three"] = torch.cat(unit_variance_maps)
    predictions = {}
    accuracies = {}
    for name, maps in maps_by_name.items():
        predictions[name] = match_clusters_to_labels(cluster_pixels(maps, cluster_count=3), mosaic.labels)
        accuracies[name] = (predictions[name] == mosaic.labels).float().mean().item()
        print(f"{name}: {accuracies[name]:.3f}")
    if figure_path:
        plot_images({"Mosaic": mosaic.image[0], "Truth": mosaic.labels} | predictions, figure_path)
    return accuracies


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--picture", type=Path, help="the output file for a figure of the segmentations")
    main(parser.parse_args().picture)
