"""Predictions in the submission format of the ISIC challenge."""

from collections import Counter
from pathlib import Path, PurePosixPath

import pandas as pd

from torchsig.data.feature_files import OutputTable, escape_formula, publish_table_file
from torchsig.data.files import split_suffix
from torchsig.data.images.dataset import ImageDataset
from torchsig.data.notes import format_truncated_list
from torchsig.errors import InputError
from torchsig.model.classifier import Classifier


def check_isic_output(output_path: Path | None, images: ImageDataset) -> None:
    """Raise ``InputError`` if the predictions for ``images`` cannot be written to ``output_path`` as ISIC CSV."""
    if output_path is None:
        raise InputError("format='isic' requires an output path with the suffix .csv, got output=None.")
    if output_path.suffix.lower() != ".csv":
        raise InputError(f"format='isic' requires an output path with the suffix .csv, got output='{output_path}'.")
    if images.preprocess.cuts_frames:
        raise InputError(f"format='isic' requires one row for each image, got rows of {images.preprocess.unit}.")
    id_counts = Counter(_get_image_id(file.name) for file in images.files)
    if repeated_ids := [image_id for image_id, count in id_counts.items() if count > 1]:
        raise InputError(
            f"format='isic' requires a unique id for each image, got the duplicate ids "
            f"{format_truncated_list(repeated_ids)}."
        )


def write_isic_table(output_path: Path, table: OutputTable, model: Classifier) -> None:
    """Write the probabilities of ``table`` by image id, with a column for each declared class of ``model``."""
    # The challenge's scorer rejects a column of zeros unless it is written as 0.0, as pandas does and Arrow does not.
    with (
        publish_table_file(output_path) as temporary_path,
        temporary_path.open("w", encoding="utf-8", newline="") as stream,
    ):
        for columns, probabilities in table.iterate_chunks():
            image_ids = pd.Index([escape_formula(_get_image_id(name)) for name in columns["image"]], name="image")
            frame = pd.DataFrame(probabilities.clip(0, 1), image_ids, model.classes)
            frame = frame.reindex(columns=model.declared_classes, fill_value=0.0).rename(columns=escape_formula)
            frame.to_csv(stream, header=stream.tell() == 0, lineterminator="\n")


def _get_image_id(image_name: str) -> str:
    stem, _ = split_suffix(PurePosixPath(image_name).name)
    return stem
