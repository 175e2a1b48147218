"""Reproduce the experiments of the quaternion moments paper: ``python -m benchmarks.moments_paper``."""

import argparse
import itertools
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import get_args

import numpy as np
import pandas as pd
import torch
from PIL import Image
from skimage.data import immunohistochemistry

import torchsig
from benchmarks import scenes
from benchmarks.tables import print_table
from torchsig.functional.moments import inscribed_disc
from torchsig.functional.radial import RadialBasis

BASES = get_args(RadialBasis)
ORDERS = (10, 20, 30, 50, 60, 80, 100, 200)
SHIFTS = ((0, 0), (8, 5), (-2, 7), (2, -3), (-5, -3), (3, 7), (0, 5), (5, 0))
ANGLES = tuple(range(0, 360, 30))
# The test poses include the smallest and the largest scale.
TRAINING_POSES = tuple(itertools.product(ANGLES[::2], (0.75, 1, 1.5, 2), SHIFTS[::2]))
TEST_POSES = tuple(itertools.product(ANGLES[1::2], (0.5, 1.25, 1.75, 2.25), SHIFTS[1::2]))
GAUSSIAN_NOISE_STDS = (0.01, 0.05, 0.1)
SALT_AND_PEPPER_DENSITIES = (0, 0.01, 0.02, 0.03, 0.04, 0.05)
IMAGE_COUNT_BY_SUBTYPE = {"PT": 5, "TA": 6, "F": 6, "A": 5, "PC": 6, "MC": 5, "LC": 5, "DC": 6}
PATCH_SIZE = 96
# The canvas contains a rotated patch at the largest scale and shift.
CANVAS_SIZE = 328


def load_tissue_image(size: int) -> np.ndarray:
    return np.array(Image.fromarray(immunohistochemistry()).resize((size, size), Image.Resampling.LANCZOS))


def report_reconstruction_errors(data_directory: Path) -> None:
    """Print the mean squared reconstruction error within the unit disk for each basis and order."""
    lesions = [scenes.read_center_crop(path, 256) for path in scenes.read_lesion_table(data_directory).path[-20:]]
    images = scenes.stack_images([load_tissue_image(256), *lesions]) / 255
    errors = torch.empty(len(BASES), len(ORDERS), len(images))
    for basis_index, basis in enumerate(BASES):
        for order_index, order in enumerate(ORDERS):
            layer = torchsig.QuaternionMoments(order, order, basis)
            squared_errors = (layer.reconstruct(layer(images), 256) - images).square()
            errors[basis_index, order_index] = squared_errors[:, :, inscribed_disc(256, 256)].mean((1, 2))
    tables = {"immunohistochemistry": errors[..., 0], "Mean of 20 lesions": errors[..., 1:].mean(-1)}
    for title, table in tables.items():
        rows = [[basis, *(f"{error:.6f}" for error in row)] for basis, row in zip(BASES, table, strict=True)]
        print_table([title, *(str(order) for order in ORDERS)], rows)
    has_increase = (errors.diff(dim=1) > 0).any(1)
    print(f"Maximum over the lesions, legendre at order 200: {errors[0, -1, 1:].max():.6f}")
    print(f"Error curves that increase at any order: {has_increase.sum()} of {has_increase.numel()}\n")


def generate_relative_error_rows() -> Iterator[list[str]]:
    """Yield the relative change of the moduli under rotation and Gaussian noise, for each order and basis."""
    rng = np.random.default_rng(0)
    image = load_tissue_image(128)
    rotated_images = [
        np.array(Image.fromarray(image).rotate(angle, Image.Resampling.BICUBIC)) for angle in range(5, 90, 10)
    ]
    noisy = [scenes.add_gaussian_noise(image, std, rng) for std in GAUSSIAN_NOISE_STDS]
    images = scenes.stack_images([image, *rotated_images, *noisy])
    for order, basis in itertools.product((20, 360), BASES):
        moduli = torchsig.MomentDescriptor(order, order, basis)(images)
        errors = (moduli[1:] - moduli[0]).norm(dim=1) / moduli[0].norm()
        rotation_errors, noise_errors = errors.split([len(rotated_images), len(noisy)])
        yield [str(order), basis, f"{rotation_errors.max():.4f}", *(f"{error:.4f}" for error in noise_errors)]


def report_recognition_accuracy(title: str, table: pd.DataFrame, view_count: int) -> None:
    """Train on noise-free views in ``TRAINING_POSES``, and print the accuracy on noisy views in ``TEST_POSES``."""
    rng = np.random.default_rng(0)
    patches = [scenes.read_center_crop(path, PATCH_SIZE) for path in table.path]
    labels = torch.from_numpy(pd.factorize(table.label)[0]).repeat_interleave(view_count)
    descriptors = {
        "MomentDescriptor()": torchsig.MomentDescriptor(),
        "MomentDescriptor(canonicalize=True)": torchsig.MomentDescriptor(canonicalize=True),
        "InvariantSignature()": torchsig.InvariantSignature(),
    }

    def extract_features(poses: tuple, noise_density: float) -> dict[str, torch.Tensor]:
        feature_batches = defaultdict(list)
        for patch in patches:
            pose_indices = rng.choice(len(poses), view_count, replace=False)
            views = [scenes.render_scene(patch, CANVAS_SIZE, 0, *poses[index]) for index in pose_indices]
            images = scenes.stack_images([scenes.add_salt_and_pepper_noise(view, noise_density, rng) for view in views])
            for name, descriptor in descriptors.items():
                feature_batches[name].append(descriptor(images))
        return {name: torch.cat(batches) for name, batches in feature_batches.items()}

    torch.manual_seed(0)
    training_features = extract_features(TRAINING_POSES, 0)
    heads = {name: torchsig.RBFHead().fit(features, labels) for name, features in training_features.items()}
    test_sets = [extract_features(TEST_POSES, density) for density in SALT_AND_PEPPER_DENSITIES]
    rows = []
    for name, head in heads.items():
        accuracies = [(head(test_set[name]).argmax(1) == labels).float().mean() for test_set in test_sets]
        rows.append([name, *(f"{100 * accuracy:.1f}" for accuracy in accuracies)])
    print_table([title, *(f"{density:.0%}" for density in SALT_AND_PEPPER_DENSITIES)], rows)


def read_histology_table(data_directory: Path) -> pd.DataFrame:
    """Return the ``path`` and ``label`` of a random sample of BreaKHis with ``IMAGE_COUNT_BY_SUBTYPE``."""
    table = pd.read_csv(data_directory / "breakhis/labels.csv").sample(frac=1, random_state=0)
    table = table[table.groupby("subtype").cumcount() < table.subtype.map(IMAGE_COUNT_BY_SUBTYPE)]
    paths = [data_directory / "breakhis/images" / name for name in table.file]
    return pd.DataFrame({"path": paths, "label": table.subtype})


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=scenes.DEFAULT_DATA_DIRECTORY)
    parser.add_argument("--only", choices=["reconstruction", "errors", "recognition"])
    parser.add_argument("--copies", type=int, default=32, help="the views of each image in each split, at most 96")
    arguments = parser.parse_args()
    if arguments.only in (None, "reconstruction"):
        report_reconstruction_errors(arguments.data)
    if arguments.only in (None, "errors"):
        noise_columns = [f"Noise σ = {std}" for std in GAUSSIAN_NOISE_STDS]
        print_table(["Order", "Basis", "Rotation, maximum", *noise_columns], generate_relative_error_rows())
    if arguments.only in (None, "recognition"):
        lesions = scenes.read_lesion_table(arguments.data)[scenes.TUNING_LESION_COUNT :].groupby("label").head(5)
        histology_images = read_histology_table(arguments.data)
        report_recognition_accuracy(f"{len(lesions)} lesions", lesions, arguments.copies)
        report_recognition_accuracy(f"{len(histology_images)} histology images", histology_images, arguments.copies)


if __name__ == "__main__":
    main()
