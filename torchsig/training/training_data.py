"""The ``TrainingData`` protocol, and its implementation for one fold of a ``SampleDataset``."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from torchsig.data.dataset import SampleDataset
from torchsig.data.disk_cache import DiskCache
from torchsig.data.loading.processes import ProcessGroup
from torchsig.data.sampling import FitSample, draw_fit_sample
from torchsig.data.splitting.protocols import Fold, SplitOptions
from torchsig.data.splitting.provenance import Provenance, compute_provenance
from torchsig.descriptors.base import Descriptor
from torchsig.functional.primitives.statistics import LazyRows, Rows
from torchsig.heads.base import Head
from torchsig.model.classifier import Classifier
from torchsig.tasks.base import LabeledFeatures, Task
from torchsig.types import Array


class TrainingData(Protocol):
    """Labeled images for fitting, from a ``SampleTable`` or from a user's ``DataLoader``."""

    @property
    def task(self) -> Task:
        """The task that encodes the targets."""

    @property
    def processes(self) -> ProcessGroup:
        """The processes that fit the model together."""

    @property
    def seed(self) -> int:
        """The seed of every random step of the fit."""

    @property
    def provenance(self) -> Provenance:
        """The hashes of the training and validation samples, which are stored in ``model.records``."""

    def build_model(self, descriptor: Descriptor, head: Head) -> Classifier:
        """Build an unfitted model from ``descriptor`` and ``head`` for the training images and targets."""

    def draw_fit_sample(self) -> FitSample:
        """Return a bounded, stratified sample of the prepared images, on which a descriptor is fitted."""

    def encode_training_targets(self, model: Classifier) -> Tensor:
        """Return the targets of all training samples, encoded for ``model``."""

    def extract_training_features(self, model: Classifier) -> LabeledFeatures:
        """Return the features that the descriptor of ``model`` computes for all training samples."""

    def extract_reference_features(self, model: Classifier) -> LabeledFeatures:
        """Return the features to which the OOD detector is fitted. Called only on rank 0, possibly mid-epoch."""

    def extract_calibration_features(self, model: Classifier) -> LabeledFeatures | None:
        """Return the features on which the head is calibrated, or None. Called only on rank 0, possibly mid-epoch."""


@dataclass(frozen=True)
class FoldData:
    """The ``TrainingData`` of one ``fold`` of a ``dataset``."""

    task: Task
    dataset: SampleDataset
    fold: Fold
    split_options: SplitOptions

    @property
    def processes(self) -> ProcessGroup:
        return self.dataset.loader.processes

    @property
    def seed(self) -> int:
        return self.split_options.seed

    @cached_property
    def provenance(self) -> Provenance:
        return compute_provenance(self.dataset.samples, self.fold.training_indices, self.fold.validation_indices)

    def build_model(self, descriptor: Descriptor, head: Head) -> Classifier:
        training_samples = self.dataset.samples.select_rows(self.fold.training_indices)
        model = self.task.build_model(self.dataset.images.preprocess, descriptor, head, training_samples)
        model.records["shapes"] = self.dataset.image_shapes
        return model

    def draw_fit_sample(self) -> FitSample:
        return draw_fit_sample(
            self.dataset.images, self.fold.descriptor_indices, self.dataset.samples.strata, self.seed
        )

    def encode_training_targets(self, model: Classifier) -> Tensor:
        return self._encode_targets(model, self.fold.training_indices)

    def extract_training_features(self, model: Classifier) -> LabeledFeatures:
        indices = self.fold.training_indices
        return self._label_features(model, self.dataset.get_features(model.descriptor, indices), indices)

    def extract_reference_features(self, model: Classifier) -> LabeledFeatures:
        return self._extract_uncached_features(model, self.fold.training_indices)

    def extract_calibration_features(self, model: Classifier) -> LabeledFeatures | None:
        indices = self.fold.validation_indices
        return self._extract_uncached_features(model, indices) if len(indices) else None

    def _encode_targets(self, model: Classifier, indices: Array) -> Tensor:
        return self.task.encode_targets(model, self.dataset.samples)[indices]

    def _label_features(self, model: Classifier, features: Rows, indices: Array) -> LabeledFeatures:
        groups = torch.from_numpy(self.fold.groups[indices])
        return LabeledFeatures(features, self._encode_targets(model, indices), groups)

    def _extract_uncached_features(self, model: Classifier, indices: Array) -> LabeledFeatures:
        """Return lazily computed, process-local features. They bypass the cache, since each epoch changes them."""
        loader = replace(self.dataset.loader, processes=self.processes.get_local_group())
        dataset = replace(self.dataset, loader=loader, cache=DiskCache(self.dataset.cache.directory, gigabytes=0))
        features = LazyRows(
            lambda positions: dataset.get_features(model.descriptor, indices[positions])[:],
            (len(indices), model.descriptor.out_features),
        )
        return self._label_features(model, features, indices)
