"""Evaluate the detection of groups: ``python -m benchmarks.groups DATA_DIRECTORY [decisions leaks errors speed]``.

``decisions`` prints the groups of each real data set with its id column as it is, renamed and removed. ``leaks``
scores BreaKHis slides with random labels, for which chance is 0.5. ``errors`` counts the misses and false alarms on
small samples of that set. ``speed`` times the detection for 100,000 images.
"""

import argparse
import contextlib
import io
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import torchsig
from benchmarks.labeled_datasets import SUITE_DATASETS
from torchsig.data.groups.appearance import compute_appearance_features
from torchsig.data.groups.candidates import GroupSearch, create_candidate
from torchsig.data.groups.detection import ScannedImages, detect_groups
from torchsig.data.images import read_image
from torchsig.errors import InputError
from torchsig.tasks import ClassificationTask
from torchsig.training import ImageData
from torchsig.training.reading import read_dataset, read_samples

ID_COLUMNS = ("lesion_id", "patient", "group")
IMAGES_PER_SLIDE = 6
TRIAL_COUNT = 200
TIMED_IMAGE_COUNT = 100_000

# The path of an image by its class, slide, index within the slide, and index within the data set.
PATH_FORMATS = {
    "directory": "{label}/person {slide}/{view}.jpg",
    "field of the name": "{label}/{view}_case{slide}_HE.jpg",
    "prefix without a separator": "{label}/{slide:03}{view:02}.jpg",
    "one counter": "{label}/IMG_{index}.jpg",
}


def describe_groups(root: Path, **options: Any) -> str:
    """Scan a data set, and return the number and the source of its groups, and any question."""
    data_options, task = ImageData(root, **options).options, ClassificationTask()
    with contextlib.redirect_stdout(io.StringIO()):
        samples = read_dataset(data_options, task, None, read_samples(data_options, task, None), {}).samples
    question = f" ASKS: {samples.group_question}" if samples.group_question else ""
    return f"{len(set(samples.groups)):,} groups of {len(samples):,} from {samples.group_source}.{question}"


def print_decisions(data_directory: Path) -> None:
    print("outex_tc10:", describe_groups(data_directory / "outex_tc10"))
    ham_directory = data_directory / "ham10000"
    isic_groups = describe_groups(
        ham_directory / "images",
        labels=ham_directory / "ISIC_2019_Training_GroundTruth.csv",
        metadata=ham_directory / "ISIC_2019_Training_Metadata.csv",
    )
    print("ham10000 with the ISIC tables:", isic_groups)
    tables = [
        ("ham10000/HAM10000_metadata.csv", "dx"),
        ("breakhis/labels.csv", "tumour"),
        ("breakhis/labels.csv", "subtype"),
        ("masked_lesions/labels.csv", "label"),
        *((f"suite/{name}/labels.csv", "label") for name in SUITE_DATASETS),
    ]
    for table_name, label_column in tables:
        path = data_directory / table_name
        table = pd.read_csv(path, dtype=str, keep_default_na=False)
        variants = {"as it is": table}
        if id_columns := list(table.columns.intersection(ID_COLUMNS)):
            variants["renamed"] = table.rename(columns=dict.fromkeys(id_columns, "code"))
            variants["removed"] = table.drop(columns=id_columns)
        for variant, labels in variants.items():
            groups = describe_groups(path.parent / "images", labels=labels, label_column=label_column)
            print(f"{path.parent.name}, {label_column}, {variant}: {groups}")


def read_square_image(path: Path) -> torch.Tensor:
    return read_image(path, torchsig.Preprocess(resize="crop"))


def read_slides(data_directory: Path) -> list[list[Path]]:
    """Return the image paths of each BreaKHis slide, in random order."""
    table = pd.read_csv(data_directory / "breakhis/labels.csv").sample(frac=1, random_state=0)
    slides = table.groupby("patient", sort=False).file
    return [[data_directory / "breakhis/images" / name for name in names] for _, names in slides]


def format_score(root: Any, **options: Any) -> str:
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            scores = torchsig.evaluate(root, image_size=64, folds=3, **options).scores
    except InputError as error:
        return f"ASKS: {error}"
    lower_bound, upper_bound = scores["intervals"]["balanced_accuracy"]
    return f"{scores['balanced_accuracy']:.2f} ({lower_bound:.2f} to {upper_bound:.2f}) in {scores['groups']} groups"


def print_leaks(data_directory: Path) -> None:
    slides = read_slides(data_directory)
    slide_labels = np.random.default_rng(0).permutation(np.resize(["a", "b"], len(slides)))
    rows = pd.DataFrame(
        {"path": path, "label": slide_labels[slide], "slide": slide, "view": view}
        for slide, paths in enumerate(slides)
        for view, path in enumerate(paths[:IMAGES_PER_SLIDE])
    )
    for name, path_format in PATH_FORMATS.items():
        with tempfile.TemporaryDirectory() as directory:
            for index, row in rows.iterrows():
                path = Path(directory, path_format.format(index=index, **row))
                path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(row.path, path)
            print(f"{name}: {format_score(directory)}")

    rows = rows.sort_values(["label", "slide"])
    print("arrays in order:", format_score([read_square_image(path) for path in rows.path], labels=list(rows.label)))
    rows = rows.sample(frac=1, random_state=0)
    images = [read_square_image(path) for path in rows.path]
    # Each donor has one slide of each class.
    table = pd.DataFrame({"label": rows.label, "donor": rows.groupby("label").slide.rank(method="dense").astype(int)})
    print("column:", format_score(images, labels=table))
    print("no detection:", format_score(images, labels=table, group_column="none"))


def print_error_rates(data_directory: Path) -> None:
    """Test 10 slides of 4 images, with a slide id and with three attributes that are random for each image."""
    slides = read_slides(data_directory)
    features = [compute_appearance_features(torch.stack(list(map(read_square_image, paths)))) for paths in slides]
    generator = np.random.default_rng(0)
    slide_indices = np.arange(40) // 4
    miss_count = false_alarm_count = 0
    for _ in range(TRIAL_COUNT):
        sampled_slides = generator.permutation(len(slides))[:10]
        sampled_features = np.concatenate([generator.permutation(features[slide])[:4] for slide in sampled_slides])
        names = [f"{number}.jpg" for number in generator.permutation(40)]
        images = ScannedImages(names, sampled_features, slide_indices % 2, np.arange(40), np.arange(40))
        attributes = [
            create_candidate(f"column {count}", map(str, generator.integers(count, size=40))) for count in (2, 6, 20)
        ]
        slide_ids = create_candidate("column slide", map(str, slide_indices))
        detection = detect_groups(images, GroupSearch("auto", candidates=[*attributes, slide_ids]))
        miss_count += slide_ids not in detection.accepted
        detection = detect_groups(images, GroupSearch("auto", candidates=attributes))
        false_alarm_count += bool(detection.accepted or detection.question)
    print(f"Of {TRIAL_COUNT} samples of 40 images: {miss_count} misses and {false_alarm_count} false alarms")


def print_speed(data_directory: Path) -> None:
    images = torch.stack([read_square_image(paths[0]) for paths in read_slides(data_directory)])
    start_time = time.process_time()
    for _ in range(100):
        feature_count = compute_appearance_features(images).shape[1]
    feature_seconds = (time.process_time() - start_time) * TIMED_IMAGE_COUNT / (100 * len(images))
    generator = np.random.default_rng(0)
    for image_count in (TIMED_IMAGE_COUNT // 10, TIMED_IMAGE_COUNT):
        indices = np.arange(image_count)
        patients = indices // 5
        features = generator.normal(size=(image_count, feature_count))
        features += 2 * generator.normal(size=(image_count, feature_count))[patients]
        names = [f"class{index // 5 % 4}/P{index // 5:06}_left_{index % 5}.jpg" for index in indices]
        start_time = time.process_time()
        detection = detect_groups(ScannedImages(names, features, patients % 4, indices, indices), GroupSearch("auto"))
        group_counts = [len(candidate.values) for candidate in detection.accepted]
        print(f"{image_count:,} images: {time.process_time() - start_time:.1f} s to find {group_counts} groups")
    print(f"Describing {TIMED_IMAGE_COUNT:,} images, extrapolated: {feature_seconds:.1f} s")


def main() -> None:
    parts: dict[str, Callable[[Path], None]] = {
        "decisions": print_decisions,
        "leaks": print_leaks,
        "errors": print_error_rates,
        "speed": print_speed,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("parts", nargs="*", choices=parts)
    arguments = parser.parse_args()
    for name in arguments.parts or parts:
        parts[name](arguments.data_directory)


if __name__ == "__main__":
    main()
