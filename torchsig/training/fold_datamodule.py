"""The ``LightningDataModule`` of one fold, whose batches contain images or cached features."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
from lightning.pytorch import LightningDataModule
from torch import nn

from torchsig.data.dataset import SampleDataset
from torchsig.descriptors.base import Descriptor
from torchsig.model.classifier import Classifier
from torchsig.tasks import DEFAULT_TASK, Task, resolve_task
from torchsig.training.examples import ExampleDataset, ExampleLoader, PaddedSampler, build_example_loader
from torchsig.training.training_data import FoldData
from torchsig.types import Array


@runtime_checkable
class BatchConsumer(Protocol):
    """The attributes of ``ImageModel`` that a data module reads."""

    task: Task
    augmentation: Sequence[nn.Module]

    @property
    def descriptor(self) -> Descriptor: ...

    @property
    def trains_on_images(self) -> bool: ...

    def get_classifier(self) -> Classifier: ...


class BaseFoldDataModule(LightningDataModule):
    """A data module with loaders for the training and validation splits of ``get_fold_data()``."""

    def __init__(self) -> None:
        super().__init__()
        self._consumer: BatchConsumer | None = None

    def get_fold_data(self) -> FoldData:
        """Return the ``FoldData`` from which the loaders are built."""
        raise NotImplementedError

    def setup(self, stage: str) -> None:
        module = self.trainer.lightning_module if self.trainer else None
        self._consumer = module if isinstance(module, BatchConsumer) else None

    def teardown(self, stage: str) -> None:
        self._consumer = None

    def train_dataloader(self) -> Any:
        data = self.get_fold_data()
        return self._build_loader(data.dataset, data.fold.training_indices, shuffle_seed=data.seed)

    def val_dataloader(self) -> Any:
        data = self.get_fold_data()
        indices = data.fold.validation_indices
        return self._build_loader(data.dataset, indices) if len(indices) else []

    @property
    def _model(self) -> Classifier | None:
        return self._consumer.get_classifier() if self._consumer else None

    @property
    def _task(self) -> Task:
        return self._consumer.task if self._consumer else resolve_task(DEFAULT_TASK)

    def _build_loader(self, dataset: SampleDataset, indices: Array, shuffle_seed: int | None = None) -> ExampleLoader:
        """Build a loader of ``dataset`` at ``indices``. A ``shuffle_seed`` enables shuffling and augmentation."""
        consumer, model, processes = self._consumer, self._model, dataset.loader.processes
        if model is None or not model.is_trained:
            # Encoding targets requires the classes of the training split, so build an unfitted placeholder model.
            model = self.get_fold_data().build_model(Descriptor(), self._task.build_default_head())
        targets = self._task.encode_targets(model, dataset.samples)[indices]
        if consumer and not consumer.trains_on_images:
            examples = ExampleDataset(
                dataset.get_features(consumer.descriptor, indices), np.arange(len(indices)), targets
            )
        else:
            examples = ExampleDataset(dataset.images, indices, targets, model_preprocess=model.preprocess)
            if consumer and shuffle_seed is not None:
                examples.augmentation = consumer.augmentation
        examples.padding_target = self._task.padding_target
        examples.processes = processes
        sampler = PaddedSampler(examples, dataset.loader.batch_size, processes, shuffle_seed)
        return build_example_loader(examples, dataset.loader, sampler)


class FoldDataModule(BaseFoldDataModule):
    """A data module for an existing ``FoldData``."""

    def __init__(self, fold_data: FoldData) -> None:
        super().__init__()
        self._fold_data = fold_data

    def get_fold_data(self) -> FoldData:
        return self._fold_data
