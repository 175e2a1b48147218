"""The ``Task`` of predicting one class for each sample."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from torch import Tensor
from torch.nn import functional as F
from torchmetrics import MetricCollection

from torchsig.data.files import ImageFile
from torchsig.data.images.dataset import ImageDataset
from torchsig.data.notes import format_list_note, format_truncated_list
from torchsig.data.samples import SampleTable
from torchsig.data.splitting.provenance import HeldOutPredictions
from torchsig.data.tables.reader import read_sample_table
from torchsig.descriptors.base import Descriptor
from torchsig.errors import InputError
from torchsig.evaluation.curves import Curve
from torchsig.heads.base import Head
from torchsig.heads.calibration import compute_sample_weights
from torchsig.heads.rbf import RBFHead
from torchsig.model.classifier import Classifier
from torchsig.model.preprocess import Preprocess
from torchsig.option_names import format_option
from torchsig.tasks.base import LabeledFeatures, LossFunction, PredictionWriter, Task
from torchsig.tasks.classification.classical import CLASSIFIERS, fit_predict
from torchsig.tasks.classification.metrics import BalancedAccuracy
from torchsig.tasks.classification.targets import (
    PADDING_INDEX,
    convert_to_class_indices,
    encode_class_names,
    get_dataset_classes,
    remap_class_indices,
)
from torchsig.types import Array

if TYPE_CHECKING:
    from torchsig.data.feature_files import OutputTable
    from torchsig.evaluation.report import Report, Result

MAX_LISTED_CLASSES = 10
# Small enough for the loss to break only ties in the balanced accuracy.
_LOSS_WEIGHT_IN_SCORE = 1e-3


class ClassificationTask(Task):
    """Targets are class names, a model's outputs are logits, and its predictions are probabilities."""

    padding_target = PADDING_INDEX
    curve_metrics: ClassVar[Mapping[str, str]] = {"Balanced accuracy": "balanced_accuracy"}

    def read_samples(self, files: Sequence[ImageFile], label_options: Mapping[str, Any]) -> SampleTable:
        return read_sample_table(files, **label_options)

    def compute_strata(self, targets: Sequence[Any]) -> list[str]:
        return [str(target) for target in targets]

    def summarize_targets(self, samples: SampleTable) -> str:
        sample_counts = Counter(samples.targets)
        descriptions = [f"{name} ({sample_counts[name]:,})" for name in samples.classes]
        return f"The classes are {format_truncated_list(descriptions, MAX_LISTED_CLASSES)}."

    def check_training_samples(self, training_samples: SampleTable, all_samples: SampleTable) -> list[str]:
        all_classes, training_classes = all_samples.classes, training_samples.classes
        if len(all_classes) < 2:
            raise InputError(f"Classification requires at least two classes, got only the label {all_classes[0]!r}.")
        if len(training_classes) < 2:
            raise InputError(f"The training split must contain at least two classes, got {training_classes}.")
        return format_list_note("Classes with no training images", sorted(set(all_classes) - set(training_classes)))

    def encode_targets(self, model: Classifier, samples: SampleTable) -> Tensor:
        sample_classes = samples.classes
        if model.classes and set(sample_classes).isdisjoint(model.classes):
            raise InputError(
                f"The images are labeled {format_truncated_list(sample_classes)}, but the model's classes are "
                f"{format_truncated_list(model.classes)}. Check {format_option('data.labels')} and "
                f"{format_option('data.label_column')}."
            )
        return encode_class_names(samples.targets, model.classes)

    def encode_batch_targets(self, model: Classifier, targets: Tensor, data_loader: object) -> Tensor:
        return remap_class_indices(convert_to_class_indices(targets), get_dataset_classes(data_loader), model.classes)

    def build_default_head(self) -> Head:
        return RBFHead()

    def build_model(
        self, preprocess: Preprocess, descriptor: Descriptor, head: Head, samples: SampleTable
    ) -> Classifier:
        classes = samples.classes
        return Classifier(preprocess, descriptor, head, classes, samples.declared_classes, samples.label_type)

    def build_model_for_loader(
        self, preprocess: Preprocess, descriptor: Descriptor, head: Head, targets: Tensor, data_loader: object
    ) -> Classifier:
        if dataset_classes := get_dataset_classes(data_loader):
            return Classifier(preprocess, descriptor, head, dataset_classes)
        class_count = int(convert_to_class_indices(targets).max()) + 1
        return Classifier(preprocess, descriptor, head, [str(index) for index in range(class_count)], label_type="int")

    def fit_head(self, model: Classifier, training_set: LabeledFeatures) -> None:
        features, targets, groups = training_set
        model.head.fit(features, targets, groups, model.descriptor.feature_blocks, num_classes=len(model.classes))

    def calibrate_head(self, model: Classifier, validation_set: LabeledFeatures) -> None:
        is_known_class = validation_set.targets < len(model.classes)
        if is_known_class.any():
            features = validation_set.features[:]
            model.head.calibrate(features[is_known_class], validation_set.targets[is_known_class])

    def get_head_curves(self, model: Classifier) -> list[Curve]:
        if not (selection := getattr(model.head, "selection", None)):
            return []
        series = {"validation": selection["balanced accuracy"]}
        caption = "The score of each candidate ridge penalty on held-out groups of the training split."
        return [Curve("Balanced accuracy", "Ridge strength", selection["ridge"], series, log_x=True, caption=caption)]

    def check_baseline_name(self, name: str) -> None:
        if name not in CLASSIFIERS:
            raise InputError(
                f"{format_option('model.compare')} requires a head or one of {', '.join(CLASSIFIERS)}, got {name!r}."
            )

    def predict_with_baseline(
        self, baseline_name: str, model: Classifier, training_set: LabeledFeatures, test_features: Tensor, seed: int
    ) -> Array:
        training_features, targets = training_set.features[:].numpy(), training_set.targets.numpy()
        return fit_predict(baseline_name, training_features, targets, test_features.numpy(), len(model.classes), seed)

    def build_loss(self, model: Classifier, training_targets: Tensor) -> LossFunction:
        class_count = len(model.classes)
        if training_targets.max() >= class_count:
            raise InputError(
                f"The training labels must be among the model's {class_count} classes "
                f"({format_truncated_list(model.classes)}), got an unknown class with index "
                f"{int(training_targets.max())}."
            )
        weights = compute_sample_weights(training_targets, model.head.balanced).float()
        class_weights = weights.new_ones(class_count).index_put((training_targets,), weights)
        return partial(_compute_weighted_cross_entropy, class_weights)

    def compute_validation_loss(self, model: Classifier, outputs: Tensor, targets: Tensor) -> float:
        is_known_class = targets < outputs.shape[1]
        losses = F.cross_entropy(outputs[is_known_class], targets[is_known_class], reduction="none")
        return float((losses * compute_sample_weights(targets[is_known_class], model.head.balanced)).mean())

    def convert_outputs(self, outputs: Tensor) -> Tensor:
        return outputs.softmax(-1)

    def build_metrics(self, model: Classifier) -> MetricCollection:
        return MetricCollection({"balanced_accuracy": BalancedAccuracy()})

    def compute_selection_score(self, metric_values: Mapping[str, float]) -> float:
        return metric_values["balanced_accuracy"] - _LOSS_WEIGHT_IN_SCORE * metric_values["loss"] / (
            1 + metric_values["loss"]
        )

    def score_predictions(
        self, name: str, model: Classifier, samples: SampleTable, folds: Sequence[HeldOutPredictions], seed: int
    ) -> Result:
        from torchsig.evaluation.report import Result
        from torchsig.evaluation.scores import Predictions, score

        test_samples = samples.select_rows(np.concatenate([fold.indices for fold in folds]))
        predictions = Predictions(
            classes=model.classes,
            images=test_samples.names,
            labels=test_samples.targets,
            groups=test_samples.groups,
            probabilities=np.concatenate([fold.values for fold in folds]),
            folds=np.repeat(np.arange(1, len(folds) + 1), [len(fold.indices) for fold in folds]),
        )
        scores = score(predictions, seed)
        if samples.group_source is None and samples.unit != "tiles":
            # Without group ids, the groups are only sets of duplicates, so group-level scores are uninformative.
            scores["per_group"] = None
        return Result(name=name, predictions=predictions, scores=scores, curves=[])

    def build_held_out_table(
        self, model: Classifier, samples: SampleTable, values: Array, identifying_columns: OutputTable
    ) -> OutputTable:
        from torchsig.tasks.classification.predictions import build_held_out_table

        return build_held_out_table(model, samples, values, identifying_columns)

    def format_scores(self, scores: Mapping[str, Any], unit: str) -> str:
        lower_limit, upper_limit = scores["intervals"]["balanced_accuracy"]
        summary = (
            f"balanced accuracy {scores['balanced_accuracy']:.3f} (95% interval {lower_limit:.3f} to "
            f"{upper_limit:.3f}) on {scores['images']:,} {unit}"
        )
        if unseen_classes := [f"{name} ({count:,})" for name, count in scores["unseen_classes"].items()]:
            summary += f"\nClasses absent from the training data, counted as errors: {', '.join(unseen_classes)}."
        return summary

    def render_report(self, report: Report) -> str:
        from torchsig.tasks.classification.report import render_classification_report

        return render_classification_report(report)

    def build_prediction_writer(
        self,
        model: Classifier,
        images: ImageDataset,
        output_path: Path | None,
        format: str,
        maps_directory: Path | None,
    ) -> PredictionWriter:
        from torchsig.tasks.classification.predictions import ClassPredictionWriter

        return ClassPredictionWriter(model, images, output_path, format, maps_directory)


def _compute_weighted_cross_entropy(class_weights: Tensor, logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits, targets, class_weights.to(logits), reduction="none")
