"""Run the Hermite paper's protocol on each variant of its method: ``python -m benchmarks.signature_readings``."""

import argparse
import time
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from benchmarks import scenes
from benchmarks.signature_papers import CLASSES, TEST_FRACTION, sample_paper_images
from benchmarks.signature_variants import (
    PLANE_COUNT,
    Augmentation,
    BandFeatures,
    FeatureExtractor,
    LBPFeatures,
    compute_feature_blocks,
)
from benchmarks.tables import print_table
from torchsig import MLPHead
from torchsig.data.images.views import PAPER_VIEWS_PER_CLASS, VIEWS
from torchsig.data.splits import split_holdout
from torchsig.internals import raise_mmap_threshold


class Variant(NamedTuple):
    """One interpretation of the paper, by default that of the ``hermite_paper`` recipe. None omits an extractor."""

    augmentation: Augmentation = Augmentation()
    bands: BandFeatures | None = BandFeatures()
    lbp: LBPFeatures | None = LBPFeatures()
    standardize: bool = True

    @property
    def extractors(self) -> list[FeatureExtractor]:
        return [extractor for extractor in (self.bands, self.lbp) if extractor is not None]


VARIANTS = {
    "ours": Variant(),
    "sigma-1": Variant(bands=BandFeatures(sigma=1.0)),
    "sigma-4": Variant(bands=BandFeatures(sigma=4.0)),
    "sigma-8": Variant(bands=BandFeatures(sigma=8.0)),
    "no-hermite": Variant(bands=BandFeatures(sigma=None)),
    "wedges": Variant(bands=BandFeatures(masks="wedges")),
    "plain-rings": Variant(bands=BandFeatures(masks="rings")),
    "cartesian-mellin": Variant(bands=BandFeatures(mellin="cartesian")),
    "no-mellin": Variant(bands=BandFeatures(mellin=None)),
    "lbp-of-hermite": Variant(lbp=LBPFeatures(sigma=2.0)),
    "only-rings": Variant(lbp=None),
    "only-lbp": Variant(bands=None),
    "unstandardised": Variant(standardize=False),
    "only-lbp-mirrored": Variant(Augmentation(padding="reflect"), bands=None),
    "only-lbp-resized": Variant(Augmentation(scaling="resize"), bands=None),
}


def sample_views(dataset_directory: Path) -> pd.DataFrame:
    """Return the ``path``, ``label``, ``lesion``, ``angle`` and ``scale`` of 1,840 views of each class."""
    metadata = pd.read_csv(dataset_directory / "ISIC_2019_Training_Metadata.csv")
    table = sample_paper_images(dataset_directory, fraction=1).merge(metadata, on="image")
    images = pd.DataFrame(
        {
            "path": [dataset_directory / f"images/{name}.jpg" for name in table.image],
            "label": table[CLASSES].to_numpy().argmax(1),
            "lesion": table.lesion_id.factorize()[0],
        }
    )
    views = images.merge(pd.DataFrame(VIEWS, columns=["angle", "scale"]), how="cross")
    return views.groupby("label").sample(PAPER_VIEWS_PER_CLASS, random_state=0).sort_index()


def extract_features(
    views: pd.DataFrame, augmentation: Augmentation, extractors: list[FeatureExtractor]
) -> list[Tensor]:
    """Render each view once, and return each extractor's features of all views."""

    # The views of one image are consecutive.
    @lru_cache(maxsize=1)
    def read_image(path: Path) -> np.ndarray:
        return np.array(Image.open(path))

    outputs = [torch.empty(len(views), PLANE_COUNT, extractor.features_per_plane) for extractor in extractors]
    for index, (path, angle, scale) in enumerate(zip(views.path, views.angle, views.scale, strict=True)):
        images = scenes.stack_images([augmentation(read_image(path), angle, scale)])
        for output, block in zip(outputs, compute_feature_blocks(images, extractors), strict=True):
            output[index] = block[0]
    return outputs


def load_features(variant: Variant, views: pd.DataFrame, all_variants: list[Variant], cache_directory: Path) -> Tensor:
    """Return the features of ``variant``. One pass caches those of ``all_variants`` with the same augmentation."""

    def get_cache_path(extractor: FeatureExtractor) -> Path:
        return cache_directory / f"{variant.augmentation}{extractor}.pt"

    required_extractors: set[FeatureExtractor] = set()
    for candidate in all_variants:
        if candidate.augmentation == variant.augmentation:
            required_extractors.update(candidate.extractors)
    uncached_extractors = [extractor for extractor in required_extractors if not get_cache_path(extractor).exists()]
    if uncached_extractors:
        blocks = extract_features(views, variant.augmentation, uncached_extractors)
        for extractor, block in zip(uncached_extractors, blocks, strict=True):
            torch.save(block, get_cache_path(extractor))
    return torch.cat([torch.load(get_cache_path(extractor)) for extractor in variant.extractors], dim=-1).flatten(1)


def train_head(features: Tensor, labels: Tensor, standardize: bool, is_quick_run: bool) -> MLPHead:
    """Train with Adam for the paper's 400 epochs, or with ``is_quick_run`` for 30 on a one-cycle schedule."""
    head = MLPHead().fit(features, labels)
    if not standardize:
        head.set_fitted(mean=torch.zeros_like(head.mean), scale=torch.ones_like(head.scale))
    epoch_count = 30 if is_quick_run else 400
    batch_size = 128 if is_quick_run else 64
    batches: list[Tensor] = []
    for _ in range(epoch_count):
        batches += torch.randperm(len(labels)).split(batch_size)
    inputs = head.standardise(features)
    optimizer = torch.optim.Adam(head.parameters(), fused=True)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, len(batches)) if is_quick_run else None
    for batch_indices in batches:
        optimizer.zero_grad()
        F.cross_entropy(head.score(inputs[batch_indices]), labels[batch_indices]).backward()
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
    return head


def compute_recalls(
    variant: Variant, features: Tensor, views: pd.DataFrame, by_lesion: bool, is_quick_run: bool, seed: int
) -> Tensor:
    """Return the recall of each class in percent, on the split that ``seed`` selects."""
    labels = torch.tensor(views.label.to_numpy())
    groups = views.lesion.to_numpy() if by_lesion else np.arange(len(views))
    split = split_holdout(labels.tolist(), groups, TEST_FRACTION, seed)
    torch.manual_seed(seed)
    head = train_head(features[split.train], labels[split.train], variant.standardize, is_quick_run)
    test_labels = labels[split.test]
    is_correct = head(features[split.test]).argmax(1) == test_labels
    return 100 * test_labels.bincount(is_correct.float()) / test_labels.bincount()


def evaluate_variants(arguments: argparse.Namespace) -> Iterator[list[str]]:
    """Yield a row for each of ``--readings``, with each split's balanced accuracy and each class's mean recall."""
    views = sample_views(arguments.data / "ham10000")
    variants = [VARIANTS[name] for name in arguments.readings]
    for name, variant in zip(arguments.readings, variants, strict=True):
        features = load_features(variant, views, variants, arguments.runs)
        split_recalls = [
            compute_recalls(variant, features, views, arguments.by_lesion, arguments.quick, seed)
            for seed in range(arguments.repeats)
        ]
        recalls = torch.stack(split_recalls)
        accuracies = ", ".join(f"{accuracy:.1f}" for accuracy in recalls.mean(1))
        yield [name, accuracies, *(f"{recall:.1f}" for recall in recalls.mean(0)), f"{time.process_time():.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--readings", nargs="+", choices=VARIANTS, default=list(VARIANTS), help="the variants to run")
    parser.add_argument("--quick", action="store_true", help="train for 30 epochs instead of the paper's 400")
    parser.add_argument("--by-lesion", action="store_true", help="group the split by lesion, which prevents leakage")
    parser.add_argument("--repeats", type=int, default=1, help="the number of splits, which is 30 in the paper")
    parser.add_argument("--data", type=Path, default=scenes.DEFAULT_DATA_DIRECTORY)
    parser.add_argument(
        "--runs", type=Path, default=Path("runs/signature_readings"), help="the feature cache directory"
    )
    arguments = parser.parse_args()

    raise_mmap_threshold()
    cv2.setNumThreads(torch.get_num_threads())
    # Adam's moment estimates for inactive units decay to denormal numbers, which are slow.
    torch.set_flush_denormal(True)
    arguments.runs.mkdir(parents=True, exist_ok=True)
    title = "Balanced accuracy by lesion" if arguments.by_lesion else "Balanced accuracy, with leakage"
    print_table(["Variant", title, *CLASSES, "Cumulative CPU seconds"], evaluate_variants(arguments))


if __name__ == "__main__":
    main()
