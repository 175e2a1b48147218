"""The tables of predicted classes: the output of ``predict``, and held_out.csv."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from torchsig.data.feature_files import OutputTable, TableChunk, create_table, write_table
from torchsig.data.images.batches import DescriptorInput
from torchsig.data.images.dataset import ImageDataset
from torchsig.data.samples import SampleTable
from torchsig.errors import InputError
from torchsig.functional.masks import fill_background_same_dtype
from torchsig.layers.base import Module
from torchsig.model.classifier import Classifier
from torchsig.model.labels import LABEL_TYPES, parse_label
from torchsig.tasks.classification.isic import check_isic_output, write_isic_table
from torchsig.types import Array


class Predictor(Module):
    """Maps prepared images to a classifier's probabilities, followed by 1 for an unfamiliar image and 0 otherwise."""

    # `compute_rows` sets this column for the objects or tiles of a dark image, which a single region cannot reveal.
    flag_column_index = -1

    def __init__(self, classifier: Classifier) -> None:
        super().__init__(classifier=classifier)
        self.classifier = classifier

    def forward(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        """Map images ``(N, C, H, W)`` and optional masks to ``(N, K + 1)``: K probabilities and the OOD flag."""
        output = self.classifier.head.judge(self.classifier.descriptor(*DescriptorInput(images, mask).arguments))
        unfamiliar = output.unfamiliar
        preprocess = self.classifier.preprocess
        if preprocess.familiar and not preprocess.cuts_frames:
            filled_images = images if mask is None else fill_background_same_dtype(images, mask)
            unfamiliar = unfamiliar | preprocess.value_range.is_too_dark(filled_images)
        return torch.cat([output.logits.softmax(-1), unfamiliar[:, None]], dim=1)


class ClassPredictionWriter:
    """The ``PredictionWriter`` of classification. The arguments are documented in ``Task.build_prediction_writer``."""

    def __init__(
        self,
        model: Classifier,
        images: ImageDataset,
        output_path: Path | None,
        format: str,
        maps_directory: Path | None,
    ) -> None:
        if format not in ("table", "isic"):
            raise InputError(f"format must be 'table' or 'isic', got {format!r}.")
        if format == "isic":
            check_isic_output(output_path, images)
        self.model = model
        self.images = images
        self.format = format
        self.module: Module = Predictor(model)
        self.column_names = [*(f"The probability of {name}" for name in model.classes), "unfamiliar"]
        self.map_paths: list[Path] = []
        if maps_directory:
            from torchsig.tasks.classification.class_maps import get_map_paths

            self.map_paths = get_map_paths(maps_directory, images)

    def build_table(self, rows: OutputTable) -> OutputTable:
        """Add the predicted class to ``rows``. For a tiled image, also add the argmax of its mean probabilities."""
        labels = [parse_label(name, self.model.label_type) for name in self.model.classes]
        label_type = LABEL_TYPES[self.model.label_type]
        leading_columns = rows.leading_columns | {"prediction": label_type}
        trailing_columns: dict[str, type] = {}
        if self.images.preprocess.tile:
            trailing_columns["image_prediction"] = label_type
        if self.model.head.knows_distances:
            trailing_columns["unfamiliar"] = bool

        def iterate_chunks() -> Iterator[TableChunk]:
            for columns, values in rows.iterate_chunks():
                probabilities = values[:, :-1]
                # The chunk of a tiled image contains all of its tiles.
                image_label = labels[probabilities.sum(0).argmax()]
                predicted_columns = {
                    "prediction": [labels[index] for index in probabilities.argmax(1)],
                    "image_prediction": [image_label] * len(probabilities),
                    "unfamiliar": _get_unfamiliar_flags(values).tolist(),
                }
                yield TableChunk({**columns, **predicted_columns}, probabilities)

        probability_columns = build_probability_column_names(self.model.classes, leading_columns | trailing_columns)
        return OutputTable(leading_columns, probability_columns, iterate_chunks, trailing_columns)

    def draw_maps(self, table: OutputTable) -> None:
        """Draw each image with the classes of its tiles or objects."""
        if self.map_paths:
            from torchsig.tasks.classification.class_maps import draw_class_maps

            draw_class_maps(self.map_paths, self.images, self.model.classes, table)

    def write_table(self, path: Path, table: OutputTable) -> None:
        """Write ``table`` to ``path`` in the requested format."""
        if self.format == "isic":
            write_isic_table(path, table, self.model)
        else:
            write_table(path, table)

    def format_notes(self, table: OutputTable) -> list[str]:
        """Return a note that counts the unfamiliar rows, if there are any."""
        unfamiliar_count = sum(np.count_nonzero(columns.get("unfamiliar", ())) for columns, _ in table.iterate_chunks())
        unit = self.images.preprocess.unit
        if not unfamiliar_count:
            return []
        return [f"Unfamiliar {unit} (outside the training distribution): {unfamiliar_count:,}."]


def _get_unfamiliar_flags(predictor_output: Array) -> Array:
    """Return the last column of the output ``(N, K + 1)`` of ``Predictor`` as booleans ``(N,)``."""
    flag_column = predictor_output[:, -1]
    return flag_column > 0


def build_held_out_table(
    model: Classifier, samples: SampleTable, probabilities: Array, identifying_columns: OutputTable
) -> OutputTable:
    """Append to ``identifying_columns`` each sample's label, its predicted class and its ``probabilities``."""
    # The two columns must be comparable, so they are text unless the model's classes have the labels' type.
    label_type = samples.label_type
    try:
        class_labels = [parse_label(name, label_type) for name in model.classes]
    except InputError:
        label_type, class_labels = "str", list(model.classes)
    label_columns = {
        "label": [parse_label(name, label_type) for name in samples.targets],
        "prediction": [class_labels[index] for index in probabilities.argmax(1)],
    }
    (identifying_chunk,) = identifying_columns.iterate_chunks()
    column_types = identifying_columns.leading_columns | dict.fromkeys(label_columns, LABEL_TYPES[label_type])
    chunk = TableChunk({**identifying_chunk.columns, **label_columns}, probabilities.astype(np.float32))
    return create_table(column_types, build_probability_column_names(model.classes, column_types), chunk)


def build_probability_column_names(classes: Sequence[str], reserved_names: Collection[str]) -> list[str]:
    """Return ``classes`` as column names, with ``p(name)`` for each name in ``reserved_names``."""
    return [f"p({name})" if name in reserved_names else name for name in classes]
