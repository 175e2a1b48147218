"""Measure how often the maximum of the evidence map locates a detected defect: ``python -m benchmarks.evidence``."""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from scipy.ndimage import distance_transform_edt
from torch import Tensor
from torch.nn import functional as F

import torchsig
from torchsig.data.images import read_image
from torchsig.data.splits import k_fold
from torchsig.evaluation.evidence import evidence_map

NORMAL_CLASS_BY_DATASET = {"kolektor": "good", "magnetic_tile": "Free"}
# A maximum within this distance of the defect is a hit. The unit is a pixel of the original image.
HIT_TOLERANCE = 16


def score_evidence_map(model: torchsig.Classifier, image: Tensor, mask: np.ndarray) -> dict[str, float]:
    """Return the CPU time of the evidence map, whether its maximum is a hit, and the hit rate of a random pixel."""
    hit_region = distance_transform_edt(mask <= mask.max() / 2) <= HIT_TOLERANCE
    start_time = time.process_time()
    evidence = evidence_map(model, image)
    milliseconds = 1000 * (time.process_time() - start_time)
    peak_index = int(F.interpolate(evidence[None, None], mask.shape, mode="bilinear").argmax())
    return {"milliseconds": milliseconds, "hit rate": float(hit_region.flat[peak_index]), "chance": hit_region.mean()}


def evaluate_defects(directory: Path, normal_class: str, fold_count: int) -> Iterator[dict[str, Any]]:
    """Yield a row for each image with a defect mask, from the model of the fold that holds it out."""
    table = pd.read_csv(directory / "labels.csv")
    preprocess = torchsig.Preprocess(channels=["gray"])
    images = [read_image(directory / "images" / name, preprocess) for name in table.image]
    labels, classes = pd.factorize(table.label)
    groups, _ = pd.factorize(table.group)
    is_defective = table.label.to_numpy() != normal_class
    for split in k_fold(list(table.label), groups, fold_count, seed=0):
        training_images = [images[index] for index in split.train]
        descriptor = torchsig.HybridDescriptor().fit(training_images)
        features = torch.stack([descriptor(image) for image in training_images])
        head = torchsig.RBFHead().fit(
            features, torch.tensor(labels[split.train]), torch.tensor(groups[split.train]), descriptor.feature_blocks
        )
        model = torchsig.Classifier(preprocess, descriptor, head, list(classes)).eval()
        for index in split.test[is_defective[split.test]]:
            mask_path = directory / "masks" / Path(table.image[index]).with_suffix(".png")
            mask = np.asarray(Image.open(mask_path).convert("L"))
            if not mask.any():
                continue
            is_detected = int(model(images[index]).argmax()) == labels[index]
            row = {"class": table.label[index], "detected": is_detected}
            if is_detected:
                row |= score_evidence_map(model, images[index], mask)
            yield row


@torch.no_grad()
def main(data_directory: Path, dataset_names: list[str], fold_count: int) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for name in dataset_names:
        rows = pd.DataFrame(
            evaluate_defects(data_directory / "suite" / name, NORMAL_CLASS_BY_DATASET[name], fold_count)
        )
        rows_by_class = pd.concat([rows, rows.assign(**{"class": "all"})]).groupby("class")
        summary = rows_by_class.mean().assign(detected=rows_by_class.detected.sum(), defects=rows_by_class.size())
        print(name, summary.round(2).to_string(), sep="\n", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--sets", nargs="+", choices=NORMAL_CLASS_BY_DATASET, default=list(NORMAL_CLASS_BY_DATASET))
    parser.add_argument("--folds", type=int, default=5)
    arguments = parser.parse_args()
    main(arguments.data, arguments.sets, arguments.folds)
