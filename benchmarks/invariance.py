"""Measure invariance by the retrieval of transformed lesion images: ``python -m benchmarks.invariance``."""

import argparse
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import torchsig
from benchmarks import scenes
from benchmarks.tables import print_table

GALLERY_SIZE = 100
DISK_DIAMETER = 96
CANVAS_SIZE = 256
MAX_SHIFT = 16
BACKGROUNDS = {"black": 0, "white": 255, "gray": 128}
WIDE_SCALE_RANGE = (0.5, 2.25)
NARROW_SCALE_RANGE = (0.8, 1.25)

type Corruption = Callable[[np.ndarray, np.random.Generator], np.ndarray]

CORRUPTIONS: dict[str, Corruption] = {
    "none": lambda image, rng: image,
    "5% salt and pepper": lambda image, rng: scenes.add_salt_and_pepper_noise(image, 0.05, rng),
    "Gaussian noise, σ = 0.02": lambda image, rng: scenes.add_gaussian_noise(image, 0.02, rng),
    "Gaussian noise, σ = 0.05": lambda image, rng: scenes.add_gaussian_noise(image, 0.05, rng),
    "JPEG, quality 50": lambda image, rng: scenes.apply_jpeg_compression(image, 50),
}


class Pose(NamedTuple):
    """The last three arguments of ``scenes.render_scene``."""

    angle: float = 0
    scale: float = 1
    shift: tuple[float, float] | np.ndarray = (0, 0)


class RetrievalCounts(NamedTuple):
    """The number of queries for which each descriptor retrieves the correct reference."""

    invariant_signature: int
    fourier_mellin: int
    canonicalized_moments: int
    moments: int
    mean_color: int


def count_top1_matches(references: Tensor, queries: Tensor) -> int:
    """Count the queries whose strictly nearest reference, by Euclidean distance, is the one with the same index."""
    distances = torch.cdist(queries.flatten(1).double(), references.flatten(1).double())
    positive_distances = distances.diagonal().clone()
    min_negative_distances = distances.fill_diagonal_(torch.inf).amin(1)
    return int((positive_distances < min_negative_distances).sum())


def render_scenes(disks: list[np.ndarray], poses: list[Pose], background: int = 0) -> list[np.ndarray]:
    return [scenes.render_scene(disk, CANVAS_SIZE, background, *pose) for disk, pose in zip(disks, poses, strict=True)]


def evaluate_retrieval(
    patches: list[np.ndarray], background: int, standardize: bool, scale_range: tuple[float, float], corrupt: Corruption
) -> RetrievalCounts:
    """Query a gallery of ``patches`` with a rotated, scaled, translated and corrupted view of each."""
    rng = np.random.default_rng(0)
    disks = [scenes.mask_to_disk(patch, background, standardize) for patch in patches]
    reference_poses = [Pose()] * len(disks)
    query_poses = [
        Pose(rng.uniform(0, 360), scale, rng.uniform(-MAX_SHIFT, MAX_SHIFT, 2))
        for scale in rng.permutation(np.geomspace(*scale_range, len(disks)))
    ]
    references = render_scenes(disks, reference_poses, background)
    queries = [corrupt(query, rng) for query in render_scenes(disks, query_poses, background)]
    images = scenes.stack_images(references + queries)

    # The mean color baseline receives the ground-truth mask of the pixels that lie entirely within each disk.
    white_disk = scenes.mask_to_disk(np.full_like(disks[0], 255), 0)
    masks = scenes.stack_images(render_scenes([white_disk] * len(images), reference_poses + query_poses)) == 255

    def count_matches(features: Tensor) -> int:
        reference_features, query_features = features.chunk(2)
        return count_top1_matches(reference_features, query_features)

    return RetrievalCounts(
        invariant_signature=count_matches(torchsig.InvariantSignature()(images)),
        fourier_mellin=count_matches(torchsig.FourierMellinDescriptor()(images)),
        canonicalized_moments=count_matches(torchsig.MomentDescriptor(canonicalize=True)(images)),
        moments=count_matches(torchsig.MomentDescriptor()(images)),
        mean_color=count_matches((images * masks).sum((2, 3)) / masks.sum((2, 3))),
    )


def generate_retrieval_rows(galleries: list[list[np.ndarray]]) -> Iterator[list[str]]:
    """Yield a row for each condition. A cell has the mean count over ``galleries`` for each background."""
    conditions = [
        (False, NARROW_SCALE_RANGE, "none"),
        *itertools.product((False, True), [WIDE_SCALE_RANGE], CORRUPTIONS),
    ]
    for standardize, scale_range, corruption_name in conditions:
        mean_counts = []
        for background in BACKGROUNDS.values():
            counts = [
                evaluate_retrieval(patches, background, standardize, scale_range, CORRUPTIONS[corruption_name])
                for patches in galleries
            ]
            mean_counts.append(np.mean(counts, axis=0))
        cells = [" / ".join(f"{round(count, 1):g}" for count in column) for column in np.transpose(mean_counts)]
        yield [
            "standardized" if standardize else "original",
            f"{scale_range[0]}–{scale_range[1]}",
            corruption_name,
            *cells,
        ]


def build_modules(training_images: Tensor) -> dict[str, nn.Module]:
    """Return every layer and descriptor by name, fitted on ``training_images`` where it requires fitting."""
    return {
        "HermiteTransform(stride=4)": torchsig.HermiteTransform(stride=4),
        "HermiteInvariants(stride=4)": torchsig.HermiteInvariants(stride=4),
        "FFTMagnitude()": torchsig.FFTMagnitude(),
        "LogPolar()": torchsig.LogPolar(),
        "MellinMagnitude()": torchsig.MellinMagnitude(),
        "HilbertRingPool(order=4)": torchsig.HilbertRingPool(order=4),
        'LBPHistogram(mapping="u2")': torchsig.LBPHistogram(mapping="u2"),
        'LBPHistogram(mapping="riu2")': torchsig.LBPHistogram(mapping="riu2"),
        'LBPHistogram(mapping="fourier")': torchsig.LBPHistogram(mapping="fourier"),
        "QuaternionMoments(8, 8)": torchsig.QuaternionMoments(8, 8),
        "Canonicalize()": torchsig.Canonicalize(),
        "CodebookPool()": torchsig.CodebookPool().fit(training_images),
        "HermiteSignature()": torchsig.HermiteSignature(),
        "RadialSignature()": torchsig.RadialSignature(),
        "HybridDescriptor()": torchsig.HybridDescriptor().fit(training_images),
        "MomentDescriptor()": torchsig.MomentDescriptor(),
        "MomentDescriptor(canonicalize=True)": torchsig.MomentDescriptor(canonicalize=True),
        "FourierMellinDescriptor()": torchsig.FourierMellinDescriptor(),
        "InvariantSignature()": torchsig.InvariantSignature(),
    }


def render_standardized_batch(patches: list[np.ndarray], poses: list[Pose]) -> Tensor:
    """Return the standardized disks of ``patches`` on black, as float ``(N, 3, H, W)``."""
    disks = [scenes.mask_to_disk(patch, 0, standardize=True) for patch in patches]
    return scenes.stack_images(render_scenes(disks, poses)) / 255


def generate_invariance_rows(patches: list[np.ndarray], training_patches: list[np.ndarray]) -> Iterator[list[str]]:
    """Yield a row for each module, with its count of top-1 matches under each transformation."""
    rng = np.random.default_rng(0)
    translations = [Pose(shift=rng.integers(4, MAX_SHIFT + 1, 2) * rng.choice([-1, 1], 2)) for _ in patches]
    rotations = [Pose(angle=rng.uniform(0, 360)) for _ in patches]
    scalings = [Pose(scale=rng.choice([0.5, 0.75, 1.25, 1.5, 1.75, 2, 2.25])) for _ in patches]
    references = render_standardized_batch(patches, [Pose()] * len(patches))
    geometric_queries = [
        render_standardized_batch(patches, translations),
        references.rot90(1, (2, 3)),
        render_standardized_batch(patches, rotations),
        references.flip(3),
        render_standardized_batch(patches, scalings),
    ]
    # The references vary too, because a change that is common to all queries would shift all their features equally.
    torch.manual_seed(0)
    uniform_samples = torch.rand(2, len(patches), 1, 1, 1)
    photometric_pairs = [references + 0.25 * uniform_samples, references * (0.4 + 0.6 * uniform_samples)]
    training_images = render_standardized_batch(training_patches, [Pose()] * len(training_patches))
    for name, module in build_modules(training_images).items():
        reference_features = module(references)
        counts = [count_top1_matches(reference_features, module(queries)) for queries in geometric_queries]
        for image_pair in photometric_pairs:
            pair_features = module(image_pair)
            counts.append(count_top1_matches(pair_features[0], pair_features[1]))
        yield [f"`{name}`", *(str(count) for count in counts)]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=scenes.DEFAULT_DATA_DIRECTORY)
    parser.add_argument("--only", choices=["retrieval", "library"])
    parser.add_argument(
        "--galleries", type=int, default=3, help=f"the number of disjoint sets of {GALLERY_SIZE} lesions"
    )
    arguments = parser.parse_args()
    lesion_count = scenes.TUNING_LESION_COUNT + arguments.galleries * GALLERY_SIZE
    paths = scenes.read_lesion_table(arguments.data).path[:lesion_count]
    patches = [scenes.read_center_crop(path, DISK_DIAMETER) for path in paths]
    gallery_offsets = range(scenes.TUNING_LESION_COUNT, len(patches), GALLERY_SIZE)
    galleries = [patches[offset : offset + GALLERY_SIZE] for offset in gallery_offsets]
    if arguments.only != "library":
        columns = ["InvariantSignature", "Fourier–Mellin", "Moments, canonicalized", "Moments", "Mean color"]
        print(f"Top-1 accuracy in percent, on {' / '.join(BACKGROUNDS)}\n")
        print_table(["Colors", "Scales", "Corruption", *columns], generate_retrieval_rows(galleries))
    if arguments.only != "retrieval":
        columns = ["Translation", "90° rotation", "Any rotation", "Reflection", "Scale", "Brightness", "Contrast"]
        print_table(["", *columns], generate_invariance_rows(galleries[0], patches[:GALLERY_SIZE]))


if __name__ == "__main__":
    main()
