"""Compare the recipes with probes on pretrained networks, on the same folds: ``python -m benchmarks.accuracy``."""

import argparse
import copy
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import pandas as pd
import torch
import yaml
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, PredefinedSplit
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

import torchsig
from benchmarks.labeled_datasets import (
    CROSS_VALIDATED_DATASETS,
    PROTOCOLS,
    LabeledDataset,
    draw_balanced_sample,
    load_dataset,
)
from torchsig.data.sampling import MAX_FIT_SAMPLE_SIZE, interleave_strata
from torchsig.data.splits import TrainTestSplit
from torchsig.descriptors.base import Descriptor
from torchsig.descriptors.concat import get_descriptor_parts
from torchsig.descriptors.pooled import PooledDescriptor
from torchsig.evaluation.scores import Predictions, score
from torchsig.functional.perturbations import adjust_exposure, apply_jpeg_compression, rotate_images
from torchsig.heads.validation import assign_validation_folds
from torchsig.internals import raise_mmap_threshold

type BatchFunction = Callable[[Tensor], Tensor]

RECIPES = ("default", "dermoscopy", "fusion")
BACKBONES = {"resnet18": "resnet18", "dinov2": "vit_small_patch14_dinov2"}
# Each maps uint8 images to floats in [0, 1].
PERTURBATIONS: dict[str, BatchFunction] = {
    "unchanged": lambda images: images / 255,
    "rotated": lambda images: rotate_images(images, 2 * torch.pi * float(torch.rand(()))),
    "exposure +20%": lambda images: adjust_exposure(images, 1.2),
    "exposure -20%": lambda images: adjust_exposure(images, 0.8),
    "tint 5%": lambda images: adjust_exposure(images, torch.tensor([1.05, 1, 0.95])[:, None, None]),
    "gamma 0.8": lambda images: adjust_exposure(images, 1, 0.8),
    "gamma 1.25": lambda images: adjust_exposure(images, 1, 1.25),
    "JPEG 50": lambda images: apply_jpeg_compression(images, 50),
    "scale 0.8": lambda images: rotate_images(images, 0, 0.8),
    "scale 1.25": lambda images: rotate_images(images, 0, 1.25),
}
DISTRIBUTION_SHIFT_PROTOCOLS = ("ham10000", "breakhis", "kather")
# The sample size in each test fold.
PERTURBED_IMAGES_PER_CLASS = 20


class FoldResult(NamedTuple):
    """One fold's probabilities for the images of ``dataset`` at ``indices``. ``name`` is its row in the table."""

    name: str
    dataset: LabeledDataset
    indices: np.ndarray
    probabilities: Tensor


class FittedPart(NamedTuple):
    """A descriptor that was fitted on one training split, and its features of all images."""

    descriptor: Descriptor
    features: Tensor


def instantiate_config(node: Any) -> Any:
    """Instantiate each ``class_path`` in ``node`` with its ``init_args``, recursively."""
    if isinstance(node, list):
        return [instantiate_config(item) for item in node]
    if not isinstance(node, dict):
        return node
    init_args = {name: instantiate_config(value) for name, value in node.get("init_args", {}).items()}
    return getattr(torchsig, node["class_path"].removeprefix("torchsig."))(**init_args)


def read_recipe(name: str) -> dict[str, Any]:
    return yaml.safe_load((Path(__file__).parents[1] / f"configs/{name}.yaml").read_text())


def compute_outputs(model: BatchFunction, dataset: LabeledDataset, indices: np.ndarray) -> Tensor:
    """Return the outputs of ``model`` for the images at ``indices``, in that order."""
    processed_indices = []
    outputs = []
    for batch in dataset.iterate_batches(indices):
        processed_indices += batch.indices
        outputs.append(model(batch.images))
    position_by_index = {index: position for position, index in enumerate(processed_indices)}
    return torch.cat(outputs)[[position_by_index[index] for index in indices]]


def load_backbone_features(name: str, dataset: LabeledDataset, arguments: argparse.Namespace) -> Tensor:
    """Return a frozen backbone's features of all images, computing them only if they are not in ``--cache``."""
    dtype_suffix = "-bfloat16" if arguments.bfloat16 else ""
    path = arguments.cache / f"{dataset.name}-{name}{dtype_suffix}.pt"
    if not path.exists():
        arguments.cache.mkdir(parents=True, exist_ok=True)
        with torch.autocast("cpu", torch.bfloat16, enabled=arguments.bfloat16):
            torch.save(compute_outputs(torchsig.Backbone(name), dataset, np.arange(len(dataset))), path)
    return torch.load(path)


def fit_part_on_splits(
    part: Descriptor, dataset: LabeledDataset, splits: list[TrainTestSplit], arguments: argparse.Namespace
) -> list[FittedPart]:
    """Fit a copy of ``part``, which is a backbone or a pooled descriptor, on each training split."""
    if isinstance(part, torchsig.Backbone):
        return [FittedPart(part, load_backbone_features(part.name, dataset, arguments))] * len(splits)
    descriptors = []
    for split in splits:
        sample_indices = interleave_strata(split.train, dataset.labels.numpy(), seed=0)[:MAX_FIT_SAMPLE_SIZE]
        descriptor = copy.deepcopy(cast(PooledDescriptor, part))
        descriptors.append(descriptor.fit([dataset.images[index] for index in sample_indices]))

    def compute_split_features(images: Tensor) -> Tensor:
        # The local maps have no fitted parameters, so they are computed once for all splits.
        local_maps = descriptors[0].local.analyse(images)
        return torch.stack(
            [descriptor.pool_local_maps(local_maps, has_masks=False) for descriptor in descriptors], dim=1
        )

    features = compute_outputs(compute_split_features, dataset, np.arange(len(dataset)))
    return [FittedPart(descriptor, features[:, index]) for index, descriptor in enumerate(descriptors)]


def fit_head(
    features: Tensor,
    dataset: LabeledDataset,
    train_indices: np.ndarray,
    blocks: list[int] | None = None,
    recipe_name: str = "default",
) -> torchsig.RBFHead:
    torch.manual_seed(0)
    head = instantiate_config(read_recipe(recipe_name)["model"]["head"])
    groups = torch.from_numpy(dataset.groups[train_indices])
    return head.fit(features[train_indices], dataset.labels[train_indices], groups, blocks)


def evaluate_probes(
    name: str, dataset: LabeledDataset, splits: list[TrainTestSplit], arguments: argparse.Namespace
) -> Iterator[FoldResult]:
    """Evaluate an ``RBFHead`` and a linear probe, with ``alpha`` tuned by grouped cross-validation, on a backbone."""
    features = load_backbone_features(BACKBONES[name], dataset, arguments)
    probe = make_pipeline(StandardScaler(), LogisticRegression(class_weight="balanced", max_iter=500, tol=1e-3))
    parameter_grid = {"logisticregression__alpha": [1000, 100, 10, 1]}
    for train_indices, test_indices in splits:
        head = fit_head(features, dataset, train_indices)
        yield FoldResult(f"{name}, RBF head", dataset, test_indices, head(features[test_indices]).softmax(1))

        labels = dataset.labels[train_indices]
        fold_ids = assign_validation_folds(labels, torch.from_numpy(dataset.groups[train_indices]), 3)
        search = GridSearchCV(probe, parameter_grid, scoring="balanced_accuracy", cv=PredefinedSplit(fold_ids))
        search.fit(features[train_indices].numpy(), labels.numpy())
        probabilities = torch.from_numpy(search.predict_proba(features[test_indices].numpy()))
        yield FoldResult(f"{name}, linear probe", dataset, test_indices, probabilities)


def evaluate_recipes(
    names: list[str],
    dataset: LabeledDataset,
    splits: list[TrainTestSplit],
    arguments: argparse.Namespace,
    test_shifts: bool,
) -> Iterator[FoldResult]:
    """Fit each recipe on each training split. A part that occurs in several recipes is computed once."""
    part_cache: dict[str, list[FittedPart]] = {}
    for name in names:
        unfitted_descriptor = instantiate_config(read_recipe(name)["model"]["descriptor"])
        parts = get_descriptor_parts(unfitted_descriptor.set_channels(dataset.channels))
        for part in parts:
            if repr(part) not in part_cache:
                part_cache[repr(part)] = fit_part_on_splits(part, dataset, splits, arguments)
        for split_index, split in enumerate(splits):
            fitted_parts = [part_cache[repr(part)][split_index] for part in parts]
            descriptor = torchsig.Concat([part.descriptor for part in fitted_parts])
            features = torch.cat([part.features for part in fitted_parts], dim=1)
            head = fit_head(features, dataset, split.train, descriptor.feature_blocks, name)
            yield FoldResult(name, dataset, split.test, head.judge(features[split.test]).logits.softmax(1))
            if not test_shifts:
                continue
            model = torch.nn.Sequential(descriptor, head)
            if name == "default":
                if dataset.name == "ham10000" and split_index == 0:
                    report_ood_rates(descriptor, head, features[split.test], arguments.data)
                yield from evaluate_perturbations(name, model, dataset, split.test)
            if name != "fusion" and dataset.name == "ham10000":
                yield from evaluate_external_lesions(name, model, dataset.classes, arguments.data)


def apply_to_perturbed_images(model: BatchFunction, perturb_images: BatchFunction, images: Tensor) -> Tensor:
    return model((perturb_images(images) * 255).round().byte())


def evaluate_perturbations(
    recipe_name: str, model: BatchFunction, dataset: LabeledDataset, test_indices: np.ndarray
) -> Iterator[FoldResult]:
    """Evaluate ``model`` on a sample of the test images under each of ``PERTURBATIONS``."""
    indices = draw_balanced_sample(dataset, test_indices, PERTURBED_IMAGES_PER_CLASS)
    for perturbation_name, perturb_images in PERTURBATIONS.items():
        logits = compute_outputs(partial(apply_to_perturbed_images, model, perturb_images), dataset, indices)
        yield FoldResult(f"{recipe_name}, {perturbation_name}", dataset, indices, logits.softmax(1))


def evaluate_external_lesions(
    recipe_name: str, model: BatchFunction, classes: list[str], data_directory: Path
) -> Iterator[FoldResult]:
    """Evaluate a HAM10000 ``model`` on lesions from other clinics, with all ``classes`` and with only theirs."""
    resize = read_recipe(recipe_name).get("data", {}).get("resize", "whole")
    dataset = load_dataset("masked_lesions", data_directory, resize)
    indices = np.arange(len(dataset))
    logits = compute_outputs(model, dataset, indices)
    yield FoldResult(f"{recipe_name}, other clinics", dataset, indices, logits.softmax(1))
    is_absent = torch.tensor([name not in dataset.classes for name in classes])
    masked_logits = torch.where(is_absent, logits - 100, logits)
    yield FoldResult(f"{recipe_name}, other clinics, among their classes", dataset, indices, masked_logits.softmax(1))


def report_ood_rates(
    descriptor: Descriptor, head: torchsig.RBFHead, test_features: Tensor, data_directory: Path
) -> None:
    """Print the fractions of each data set that a lesion model flags as out of distribution, and scores above 0.8."""
    features_by_dataset = {"held-out lesions": test_features}
    for name in (*CROSS_VALIDATED_DATASETS[1:], "outex_tc10"):
        dataset = load_dataset(name, data_directory)
        sample_indices = np.random.default_rng(0).permutation(len(dataset))[:200]
        features_by_dataset[name] = compute_outputs(descriptor, dataset, sample_indices)
    for name, features in features_by_dataset.items():
        output = head.judge(features)
        is_confident = output.logits.softmax(1).amax(1) > 0.8
        print(f"{name}: {output.unfamiliar.float().mean():.1%} unfamiliar, {is_confident.float().mean():.1%} over 0.8")


def compute_metrics(classes: list[str], fold_results: list[FoldResult]) -> dict[str, float]:
    """Compute one row of the table from the results of all its folds."""
    dataset = fold_results[0].dataset
    indices = np.concatenate([result.indices for result in fold_results])
    fold_ids = np.concatenate([np.full(len(result.indices), fold_id) for fold_id, result in enumerate(fold_results)])
    probabilities = torch.cat([result.probabilities for result in fold_results]).numpy()
    samples = dataset.samples.select_rows(indices)
    scores = score(
        Predictions(classes, samples.names, samples.targets, dataset.groups[indices], probabilities, fold_ids)
    )
    lower_bound, upper_bound = scores["intervals"]["balanced_accuracy"]
    metrics = {
        "balanced accuracy": scores["balanced_accuracy"],
        "95% lower": lower_bound,
        "95% upper": upper_bound,
        "macro AUC": scores["macro_auc"],
        "calibration error": scores["calibration_error"],
    }
    if "malignant" in classes:
        is_malignant = np.array(samples.targets) == "malignant"
        metrics["sensitivity"] = (probabilities[is_malignant, classes.index("malignant")] > 0.5).mean()
    return metrics


def evaluate_protocol(protocol_name: str, arguments: argparse.Namespace) -> pd.DataFrame:
    """Print and return the metrics of each of ``--models`` under one protocol."""
    protocol = PROTOCOLS[protocol_name]
    dataset = load_dataset(protocol.dataset_name, arguments.data)
    splits = protocol.create_splits(dataset)
    recipe_names = [name for name in arguments.models if name in RECIPES]
    if dataset.name != "ham10000":
        recipe_names = [name for name in recipe_names if name != "dermoscopy"]
    test_shifts = arguments.shifts and protocol_name in DISTRIBUTION_SHIFT_PROTOCOLS
    evaluations = [evaluate_recipes(recipe_names, dataset, splits, arguments, test_shifts)]
    evaluations += [evaluate_probes(name, dataset, splits, arguments) for name in arguments.models if name in BACKBONES]
    results_by_name = defaultdict(list)
    for result in chain.from_iterable(evaluations):
        results_by_name[result.name].append(result)
    table = pd.DataFrame(
        {name: compute_metrics(dataset.classes, results) for name, results in results_by_name.items()}
    ).T
    print(f"\n{protocol_name}\n{table.to_string(float_format='%.3f')}", flush=True)
    return table


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="the directory of the data sets")
    parser.add_argument("--models", nargs="+", choices=[*RECIPES, *BACKBONES], default=[*RECIPES, *BACKBONES])
    parser.add_argument("--protocols", nargs="+", choices=list(PROTOCOLS), default=list(PROTOCOLS))
    parser.add_argument("--shifts", action="store_true", help="also test on perturbed images and on other data sets")
    parser.add_argument("--cache", type=Path, default=Path("runs/accuracy"), help="the directory for backbone features")
    parser.add_argument("--bfloat16", action="store_true", help="run the backbones under autocast")
    arguments = parser.parse_args()
    raise_mmap_threshold()
    table = pd.DataFrame(
        {name: evaluate_protocol(name, arguments)["balanced accuracy"] for name in arguments.protocols}
    )
    if set(CROSS_VALIDATED_DATASETS) <= set(table):
        table["mean of nine"] = table[list(CROSS_VALIDATED_DATASETS)].mean(axis=1, skipna=False)
    print(f"\n{table.to_string(float_format='%.3f', na_rep='')}")


if __name__ == "__main__":
    main()
