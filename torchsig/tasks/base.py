"""The interface of a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol

from torch import Tensor
from torchmetrics import MetricCollection

from torchsig.data.files import ImageFile
from torchsig.data.images.dataset import ImageDataset
from torchsig.data.samples import SampleTable
from torchsig.data.splitting.provenance import HeldOutPredictions
from torchsig.descriptors.base import Descriptor
from torchsig.evaluation.curves import Curve
from torchsig.functional.primitives.statistics import Rows
from torchsig.heads.base import Head
from torchsig.layers.base import Module
from torchsig.model.classifier import Classifier
from torchsig.model.preprocess import Preprocess
from torchsig.types import Array

if TYPE_CHECKING:
    # These import pandas and matplotlib, which `torchsig fit --help` does not need.
    from torchsig.data.feature_files import OutputTable
    from torchsig.evaluation.report import Report, Result

# Maps a model's outputs and the encoded targets to the loss of each sample.
LossFunction = Callable[[Tensor, Tensor], Tensor]


class LabeledFeatures(NamedTuple):
    """The ``features`` ``(N, F)`` of N samples, with their encoded ``targets`` and their ``groups`` ``(N,)``."""

    features: Rows
    targets: Tensor
    groups: Tensor


class PredictionWriter(Protocol):
    """The steps of ``predict`` that depend on the task.

    Attributes:
        module: Maps prepared images to rows of float values.
        column_names: The name of each output column of ``module``, for error messages.
        map_paths: The files that ``draw_maps`` writes.
    """

    module: Module
    column_names: list[str]
    map_paths: list[Path]

    def build_table(self, rows: OutputTable) -> OutputTable:
        """Convert the ``rows`` of ``module`` for one shard to the table that ``predict`` returns."""

    def draw_maps(self, table: OutputTable) -> None:
        """Write ``map_paths`` from the result of ``build_table``."""

    def write_table(self, path: Path, table: OutputTable) -> None:
        """Write the result of ``build_table`` to ``path``."""

    def format_notes(self, table: OutputTable) -> list[str]:
        """Return the console notes about the result of ``build_table``."""


class Task(ABC):
    """The logic that depends on the target type. A task is stateless, so runs can share an instance.

    Attributes:
        padding_target: The encoded target of a row that only equalizes the batches of several processes.
        curve_metrics: The name of each metric that the report plots by epoch, keyed by chart title.
    """

    padding_target: ClassVar[float]
    curve_metrics: ClassVar[Mapping[str, str]]

    # Targets

    @abstractmethod
    def read_samples(self, files: Sequence[ImageFile], label_options: Mapping[str, Any]) -> SampleTable:
        """Return a row for each of ``files`` that has a target. ``label_options`` are arguments of ``ImageData``."""

    @abstractmethod
    def compute_strata(self, targets: Sequence[Any]) -> list[str]:
        """Return the stratification key of each of ``targets``."""

    @abstractmethod
    def summarize_targets(self, samples: SampleTable) -> str:
        """Return a sentence that describes the targets of ``samples``."""

    @abstractmethod
    def check_training_samples(self, training_samples: SampleTable, all_samples: SampleTable) -> list[str]:
        """Raise ``InputError`` if no model can be fitted on ``training_samples``. Otherwise return warnings."""

    @abstractmethod
    def encode_targets(self, model: Classifier, samples: SampleTable) -> Tensor:
        """Convert the targets of ``samples`` to the target tensor for the loss function of ``model``."""

    @abstractmethod
    def encode_batch_targets(self, model: Classifier, targets: Tensor, data_loader: object) -> Tensor:
        """Validate and convert the ``targets`` of a batch from a user's ``data_loader``, as ``encode_targets`` does."""

    # Model

    @abstractmethod
    def build_default_head(self) -> Head:
        """Return the head for ``ImageModel(head=None)``."""

    @abstractmethod
    def build_model(
        self, preprocess: Preprocess, descriptor: Descriptor, head: Head, samples: SampleTable
    ) -> Classifier:
        """Build an unfitted model for the targets of the training ``samples``."""

    @abstractmethod
    def build_model_for_loader(
        self, preprocess: Preprocess, descriptor: Descriptor, head: Head, targets: Tensor, data_loader: object
    ) -> Classifier:
        """Build an unfitted model for all ``targets`` of a custom ``data_loader``."""

    @abstractmethod
    def fit_head(self, model: Classifier, training_set: LabeledFeatures) -> None:
        """Fit the head of ``model`` in closed form."""

    @abstractmethod
    def calibrate_head(self, model: Classifier, validation_set: LabeledFeatures) -> None:
        """Calibrate the head of ``model`` after gradient descent."""

    @abstractmethod
    def get_head_curves(self, model: Classifier) -> list[Curve]:
        """Return the curves that describe the result of ``fit_head``."""

    @abstractmethod
    def check_baseline_name(self, name: str) -> None:
        """Raise ``InputError`` unless ``name`` is a valid ``baseline_name`` for ``predict_with_baseline``."""

    @abstractmethod
    def predict_with_baseline(
        self, baseline_name: str, model: Classifier, training_set: LabeledFeatures, test_features: Tensor, seed: int
    ) -> Array:
        """Fit the scikit-learn model ``baseline_name`` on ``training_set``, and predict ``test_features``."""

    # Loss and metrics

    @abstractmethod
    def build_loss(self, model: Classifier, training_targets: Tensor) -> LossFunction:
        """Return the training loss of ``model``, whose weights may depend on all encoded ``training_targets``."""

    @abstractmethod
    def compute_validation_loss(self, model: Classifier, outputs: Tensor, targets: Tensor) -> float:
        """Return the mean loss of all ``outputs`` of a validation or test split."""

    @abstractmethod
    def convert_outputs(self, outputs: Tensor) -> Tensor:
        """Convert the ``outputs`` of a model to predictions, such as logits to probabilities."""

    @abstractmethod
    def build_metrics(self, model: Classifier) -> MetricCollection:
        """Return the metrics of ``model``, whose inputs are predictions and encoded targets."""

    @abstractmethod
    def compute_selection_score(self, metric_values: Mapping[str, float]) -> float:
        """Combine the ``loss`` and the metrics in ``metric_values`` into the validation score. Higher is better."""

    # Results

    @abstractmethod
    def score_predictions(
        self, name: str, model: Classifier, samples: SampleTable, folds: Sequence[HeldOutPredictions], seed: int
    ) -> Result:
        """Score the pooled predictions of ``folds``, which index ``samples`` and have the classes of ``model``."""

    @abstractmethod
    def build_held_out_table(
        self, model: Classifier, samples: SampleTable, values: Array, identifying_columns: OutputTable
    ) -> OutputTable:
        """Append to ``identifying_columns`` the targets of ``samples`` and their predicted ``values``."""

    @abstractmethod
    def format_scores(self, scores: Mapping[str, Any], unit: str) -> str:
        """Return the console summary of ``scores``. ``unit`` is the plural noun for the samples, such as ``tiles``."""

    @abstractmethod
    def render_report(self, report: Report) -> str:
        """Return ``report`` as an HTML page with this task's sections."""

    @abstractmethod
    def build_prediction_writer(
        self,
        model: Classifier,
        images: ImageDataset,
        output_path: Path | None,
        format: str,
        maps_directory: Path | None,
    ) -> PredictionWriter:
        """Validate the arguments of ``predict``, and return the ``PredictionWriter`` for its outputs."""
