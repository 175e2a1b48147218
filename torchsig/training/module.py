"""``ImageModel``, the ``LightningModule`` that trains a model by gradient descent."""

import copy
import io
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torchmetrics import Metric, MetricCollection

from torchsig.data.images.batches import DescriptorInput, stack_images_by_shape
from torchsig.data.splitting.provenance import read_provenance, serialize_provenance
from torchsig.descriptors.base import Descriptor
from torchsig.errors import InputError
from torchsig.heads.base import Head
from torchsig.model.checkpoint import (
    CHECKPOINT_KEY,
    has_same_recipe,
    pack_classifier,
    read_checkpoint,
    unpack_classifier,
)
from torchsig.model.classifier import Classifier
from torchsig.model.defaults import DEFAULT_DESCRIPTOR
from torchsig.model.migration import deserialize_legacy_module
from torchsig.model.preprocess import Preprocess
from torchsig.model.serialization import is_library_class, register_module_classes, serialize_module
from torchsig.option_names import format_option
from torchsig.tasks import DEFAULT_TASK, Task, resolve_task
from torchsig.training.batches import MaskedBatch, get_batch_targets, parse_batch
from torchsig.training.examples import ExampleLoader
from torchsig.training.fold_datamodule import BaseFoldDataModule
from torchsig.training.loader_data import LoaderData, list_data_loaders
from torchsig.training.metrics import compute_metric_values, validate_metrics
from torchsig.training.stages import finalize_head, fit_closed_form, synchronize_state
from torchsig.training.trainers import get_process_group, is_fast_dev_run
from torchsig.training.training_data import TrainingData

# Only numbers are stored, since a checkpoint must never name code to run.
_STORED_HYPERPARAMETERS = ("learning_rate", "weight_decay")
# The entries of the training state that differ in the finalized model under `CHECKPOINT_KEY`.
_RESUME_STATE_KEY = "torchsig_resume_state"
_CLASSIFIER_PREFIX = "classifier."


class _StepResult(NamedTuple):
    outputs: Tensor
    targets: Tensor


class ImageModel(LightningModule):
    """Maps images to logits, and trains under any Trainer on ``ImageData`` or on batches of ``(images, labels)``.

    Before the first step, the descriptor and the head are fitted in closed form on the Trainer's training data. After
    the last step, and in each checkpoint, the head's detector of unfamiliar images is refitted, and the head
    is calibrated on the validation split of ``ImageData``.

    Args:
        descriptor: Maps images to features. The default is HybridDescriptor, and for `extract` its parts that require
            no fitting.
        head: Maps features to classes. The default is RBFHead.
        compare: Additional heads, or names of classical classifiers such as fine_knn, that `evaluate` scores on the
            same splits.
        refit: Whether `fit` refits the saved model's head on all images after scoring a hold-out. This applies only
            to a head that is fitted without gradient descent.
        learning_rate: The learning rate of AdamW. By default 1e-4 for RBFHead, which is initialized in closed
            form, and otherwise 1e-3.
        weight_decay: The weight decay of AdamW.
        patience: The number of epochs without a better validation score after which `fit` and `evaluate` stop and
            restore the best epoch. None (null in YAML) disables early stopping, so the last epoch is saved.
        augmentation: Transforms for each training image of ImageData, for example from torchvision.transforms.v2.
        compile: Whether to run the descriptor through torch.compile, which saves time on large jobs.
        optimizer: Builds an optimizer from the parameters, instead of AdamW.
        lr_scheduler: Builds a scheduler from the optimizer. The scheduler steps after each epoch.
        task: The prediction task, as a name or a Task instance.
        metrics: Additional torchmetrics metrics by name, which are computed from the probabilities and the class
            indices of each validation and test split.

    Attributes:
        classifier: The underlying ``Classifier``, which is independent of Lightning.
    """

    def __init__(
        self,
        descriptor: Descriptor | None = None,
        head: Head | None = None,
        compare: list[Head | str] | None = None,
        refit: bool = True,
        learning_rate: float | None = None,
        weight_decay: float = 0.0,
        patience: int | None = 40,
        augmentation: list[nn.Module] | None = None,
        compile: bool = False,
        optimizer: Callable[[Iterable[nn.Parameter]], torch.optim.Optimizer] | None = None,
        lr_scheduler: Callable[[torch.optim.Optimizer], LRScheduler] | None = None,
        task: str | Task = DEFAULT_TASK,
        metrics: dict[str, Metric] | MetricCollection | None = None,
    ) -> None:
        super().__init__()
        if learning_rate is not None and learning_rate <= 0:
            raise InputError(f"{format_option('model.learning_rate')} must be positive, got {learning_rate}.")
        if patience is not None and patience <= 0:
            raise InputError(f"{format_option('model.patience')} must be positive, got {patience}.")
        if weight_decay < 0:
            raise InputError(f"{format_option('model.weight_decay')} must be 0 or more, got {weight_decay}.")
        if not isinstance(descriptor, Descriptor | None):
            raise InputError(f"descriptor must be an instance, such as torchsig.LBPDescriptor(), got {descriptor!r}.")
        if not isinstance(head, Head | None):
            raise InputError(f"head must be an instance, such as torchsig.MLPHead(), got {head!r}.")
        self.save_hyperparameters(*_STORED_HYPERPARAMETERS)
        self.task = resolve_task(task)
        self.classifier = Classifier(
            Preprocess(), descriptor or DEFAULT_DESCRIPTOR(), head or self.task.build_default_head(), classes=[]
        )
        # Classes passed by the caller are trusted for deserialization.
        register_module_classes(self.classifier)
        self.compare = compare or []
        self.refit = refit
        self.patience = patience
        self.augmentation = augmentation or []
        self.compiles_descriptor = compile
        self.build_optimizer = optimizer
        self.build_scheduler = lr_scheduler
        # A dict instead of a ModuleDict excludes the metrics from `state_dict`.
        self.extra_metrics = validate_metrics(metrics)
        self.finalizes_checkpoints = True
        self._training_data: TrainingData | None = None
        self._state_before_fast_dev_run: list[Classifier] = []
        self._step_results: defaultdict[int, list[_StepResult]] = defaultdict(list)

    def __getstate__(self) -> dict[str, Any]:
        # These attributes are valid for one fit, and reference open files and closures, which cannot be pickled.
        return super().__getstate__() | {"_training_data": None, "_compute_losses": None}

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | PathLike[str], map_location: Any = None, **options: Any
    ) -> Self:
        """Load a checkpoint of a Trainer, of ``fit`` or of ``torchsig.save``.

        Args:
            checkpoint_path: A local file.
            map_location: The device of the result. By default the CPU.
            **options: Arguments of the constructor. A ``descriptor`` or a ``head`` must match the checkpoint.

        Returns:
            The model, in eval mode.
        """
        contents = read_checkpoint(Path(checkpoint_path).expanduser())
        hyperparameters = contents.get("hyper_parameters", {})
        arguments = {name: hyperparameters[name] for name in _STORED_HYPERPARAMETERS if name in hyperparameters}
        # Loading is always strict, and never unpickles code.
        arguments |= {name: value for name, value in options.items() if name not in ("strict", "weights_only")}
        module = cls(**arguments)
        module.classifier = unpack_classifier(contents, checkpoint_path)
        check_requested_parts(module.classifier, options.get("descriptor"), options.get("head"))
        module.load_state_dict(module._select_subclass_state(contents), strict=False)
        return module.to(map_location if isinstance(map_location, str | torch.device) else "cpu").eval()

    @property
    def trained(self) -> Classifier | None:
        """The classifier if it has been fitted or loaded, and otherwise None."""
        return self.classifier if self.classifier.is_trained else None

    @property
    def descriptor(self) -> Descriptor:
        """The classifier's descriptor, which is compiled if ``compile`` is set."""
        if self.compiles_descriptor and not self.classifier.descriptor.is_compiled:
            self.classifier.descriptor.compile()
        return self.classifier.descriptor

    @property
    def trains_on_images(self) -> bool:
        """Whether training batches must contain images instead of cached features."""
        return bool(self.augmentation) or self._has_learnable_descriptor

    def get_classifier(self) -> Classifier:
        return self.classifier

    def forward(self, images: Tensor, mask: Tensor | None = None) -> Tensor:
        """Compute the logits.

        Args:
            images: ``(..., C, H, W)``.
            mask: ``(..., 1, H, W)``, the region to classify.

        Returns:
            ``(..., K)`` for K classes.
        """
        return self.classifier.logits(images, mask)

    def setup(self, stage: str) -> None:
        # After an exception, Lightning skips `teardown`.
        self._training_data = None
        self._step_results.clear()
        if stage != "fit":
            return
        # Restore the classifier from before a `fast_dev_run`, which fits on only a few images.
        if self._state_before_fast_dev_run:
            self.classifier = self._state_before_fast_dev_run.pop()
        if is_fast_dev_run(self.trainer):
            self._state_before_fast_dev_run.append(copy.deepcopy(self.classifier))
        datamodule = getattr(self.trainer, "datamodule", None)
        data: TrainingData
        if isinstance(datamodule, BaseFoldDataModule):
            data = datamodule.get_fold_data()
        elif self.augmentation:
            raise InputError(
                "augmentation requires ImageData, got a DataLoader. Apply the transforms in the loader's data set."
            )
        else:
            data = LoaderData(self.trainer, self.task, self.classifier)
        if not self.classifier.is_trained:
            self.classifier = fit_closed_form(self.descriptor, self.classifier.head, data)
        self._training_data = data
        self._compute_losses = self.task.build_loss(self.classifier, data.encode_training_targets(self.classifier))
        self._float32_descriptor_state = self.descriptor.state_dict()

    def teardown(self, stage: str) -> None:
        self._training_data = None

    def configure_optimizers(self) -> Any:
        learning_rate = self.hparams["learning_rate"] or self.classifier.head.default_learning_rate
        build_adamw = partial(torch.optim.AdamW, lr=learning_rate, weight_decay=self.hparams["weight_decay"])
        parameters = [parameter for parameter in self.parameters() if parameter.requires_grad]
        try:
            optimizer = (self.build_optimizer or build_adamw)(parameters)
            scheduler = self.build_scheduler(optimizer) if self.build_scheduler else None
        except ValueError as error:
            raise InputError(str(error)) from error
        if isinstance(scheduler, ReduceLROnPlateau):
            return [optimizer], [{"scheduler": scheduler, "monitor": getattr(scheduler, "monitor", "val_loss")}]
        return [optimizer], [scheduler] if scheduler else []

    def on_fit_start(self) -> None:
        data = cast(TrainingData, self._training_data)
        self.train()
        self.classifier.records |= serialize_provenance(read_provenance(self.classifier.records) | data.provenance)
        if self._has_learnable_descriptor:
            if self.trainer.max_epochs != 0:
                # Training changes the features of every image.
                self.classifier.head.familiarity.mark_unfitted()
            return
        if self.trainer.precision in ("16-true", "bf16-true"):
            # The head was fitted on the features of the descriptor before Lightning cast it to 16 bits.
            self.descriptor.float().load_state_dict(self._float32_descriptor_state)
        if isinstance(data, LoaderData):
            # A checkpoint may have replaced the descriptor since `setup`.
            data.select_descriptor(self.descriptor)

    def on_fit_end(self) -> None:
        data = cast(TrainingData, self._training_data)
        # Buffers, such as those of batch normalization, differ among the processes.
        synchronize_state(self.classifier.float(), data.processes)
        finalize_head(self.classifier, data, has_optimizer_steps=self.global_step > 0)
        self.classifier.to(self.device)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if not self._has_learnable_descriptor:
            return
        # A callback may have unfrozen the descriptor since the fit started.
        if getattr(parse_batch(batch).image, "ndim", None) == 2:
            raise InputError(
                "A descriptor that is unfrozen during the fit requires batches of images, got cached features. "
                "Pass augmentation=[torch.nn.Identity()] to ImageModel to disable feature caching."
            )
        self.classifier.head.familiarity.mark_unfitted()

    def training_step(self, batch: Any) -> Tensor:
        outputs, targets = self._run_step(batch, self.trainer.train_dataloader)
        # Normalizing by the sum of weights instead of the batch size would reduce the weight of a rare class.
        loss_sum = self._compute_losses(outputs, targets).sum()
        local_totals = torch.stack([loss_sum.detach().float(), loss_sum.new_tensor(len(targets), dtype=torch.float32)])
        total_loss, sample_count = self.trainer.strategy.reduce(local_totals, reduce_op="sum").tolist()
        self._log_metrics({"train_loss": total_loss / sample_count}, int(sample_count))
        # DDP averages the per-process gradients, so this scaling yields the gradient of the global mean loss.
        return loss_sum * self.trainer.world_size / float(sample_count)

    def validation_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> None:
        loaders = list_data_loaders(
            self.trainer.test_dataloaders if self.trainer.testing else self.trainer.val_dataloaders
        )
        outputs, targets = self._run_step(batch, loaders[dataloader_idx] if dataloader_idx < len(loaders) else None)
        self._step_results[dataloader_idx].append(_StepResult(outputs.float().cpu(), targets.cpu()))

    def on_validation_epoch_end(self) -> None:
        prefix = "test" if self.trainer.testing else "val"
        has_several_loaders = len(self._step_results) > 1
        for loader_index in sorted(self._step_results):
            step_results = get_process_group(self.trainer).gather_items(partial(self._step_results.pop, loader_index))
            outputs = torch.cat([step_result.outputs for step_result in step_results])
            targets = torch.cat([step_result.targets for step_result in step_results])
            suffix = f"/dataloader_idx_{loader_index}" if has_several_loaders else ""
            values = self.compute_validation_values(outputs, targets)
            self._log_metrics({f"{prefix}_{name}{suffix}": value for name, value in values.items()})

    test_step = validation_step
    on_test_epoch_end = on_validation_epoch_end

    def predict_step(self, batch: Any, batch_idx: int = 0, dataloader_idx: int = 0) -> Tensor:
        """Compute the probabilities of one batch.

        Args:
            batch: Images ``(N, C, H, W)``, alone, before their labels, or under the key ``image`` of a dict.
            batch_idx: Unused.
            dataloader_idx: Unused.

        Returns:
            ``(N, K)`` for K classes.
        """
        return self.task.convert_outputs(self._compute_outputs(parse_batch(batch)))

    def compute_validation_values(self, outputs: Tensor, targets: Tensor) -> dict[str, float]:
        # The keys are `loss`, each metric name, and `score`, which early stopping maximizes.
        predictions = self.task.convert_outputs(outputs)
        values = {"loss": self.task.compute_validation_loss(self.classifier, outputs, targets)}
        values |= compute_metric_values(self.task, self.classifier, self.extra_metrics, predictions, targets)
        return values | {"score": self.task.compute_selection_score(values)}

    def on_save_checkpoint(self, contents: dict[str, Any]) -> None:
        data = self._training_data
        if data is None or not self.finalizes_checkpoints or self.trainer.interrupted:
            contents[CHECKPOINT_KEY] = pack_classifier(self.classifier)
            return
        # Training continues from the original state, so that the checkpoint frequency does not affect it.
        training_state = copy.deepcopy(self.classifier.state_dict())
        # A callback may have replaced the weights to store, as weight averaging does.
        stored_state = contents["state_dict"]
        try:
            self.classifier.load_state_dict({name: stored_state[_CLASSIFIER_PREFIX + name] for name in training_state})
            finalize_head(self.classifier, data, has_optimizer_steps=self.global_step > 0)
            contents[CHECKPOINT_KEY] = copy.deepcopy(pack_classifier(self.classifier))
        finally:
            self.classifier.load_state_dict(training_state)
        final_state = contents[CHECKPOINT_KEY]["state"]
        stored_state.update({_CLASSIFIER_PREFIX + name: value for name, value in final_state.items()})
        contents[_RESUME_STATE_KEY] = {
            name: value.cpu()
            for name, value in training_state.items()
            if not torch.equal(value.cpu(), final_state[name])
        }

    def on_load_checkpoint(self, contents: dict[str, Any]) -> None:
        loaded_model = unpack_classifier(contents)
        loaded_state = loaded_model.state_dict()
        if self._training_data is not None:
            loaded_state |= contents.get(_RESUME_STATE_KEY, {})
        self._replace_classifier(loaded_model)
        classifier_state = {_CLASSIFIER_PREFIX + name: value for name, value in loaded_state.items()}
        contents["state_dict"] = self.state_dict() | self._select_subclass_state(contents) | classifier_state
        self._float32_descriptor_state = loaded_model.descriptor.state_dict()

    def get_extra_state(self) -> Tensor:
        # A spawned process returns the classes, the preprocessing and the records through its `state_dict`.
        buffer = io.BytesIO()
        torch.save([serialize_module(self.classifier), self.classifier.records], buffer)
        return torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        description, records = torch.load(io.BytesIO(state.numpy(force=True).tobytes()), weights_only=True)
        loaded_model = deserialize_legacy_module(description)
        loaded_model.records = records
        self._replace_classifier(loaded_model)

    @property
    def _has_learnable_descriptor(self) -> bool:
        return any(parameter.requires_grad for parameter in self.descriptor.parameters())

    def _select_subclass_state(self, contents: dict[str, Any]) -> dict[str, Tensor]:
        """Return the entries of a checkpoint's ``state_dict`` that a subclass adds to this module."""
        stored_state = contents.get("state_dict", {})
        added_names = [name for name in self.state_dict() if not name.startswith((_CLASSIFIER_PREFIX, "_extra_state"))]
        return {name: stored_state[name] for name in added_names if name in stored_state}

    def _replace_classifier(self, loaded_model: Classifier) -> None:
        """Copy the records of ``loaded_model``, and replace ``self.classifier`` if the configurations differ."""
        # An optimizer or the caller may reference the parameters of `self.classifier`, so avoid replacing it.
        if serialize_module(loaded_model) != serialize_module(self.classifier):
            self.classifier = loaded_model
        self.classifier.records = loaded_model.records

    def _run_step(self, raw_batch: Any, data_loader: object) -> _StepResult:
        """Return the outputs and the encoded targets of a batch from ``data_loader``, without its padding rows."""
        batch = parse_batch(raw_batch)
        outputs = self._compute_outputs(batch)
        targets = get_batch_targets(batch)
        if not isinstance(data_loader, ExampleLoader):
            targets = self.task.encode_batch_targets(self.classifier, targets, data_loader)
        targets = targets.to(outputs.device)
        is_sample = (targets != self.task.padding_target).reshape(len(targets), -1).all(1)
        return _StepResult(outputs[is_sample], targets[is_sample])

    def _compute_outputs(self, batch: MaskedBatch) -> Tensor:
        """Run the model on images, on a list of images that differ in size, or on stored features."""
        if isinstance(batch.image, list):
            masks = [None] * len(batch.image) if batch.region_mask is None else batch.region_mask
            inputs = [DescriptorInput(image, mask) for image, mask in zip(batch.image, masks, strict=True)]
            stacks, positions = stack_images_by_shape(inputs)
            outputs_by_shape = torch.cat([self(*stack.arguments) for stack in stacks])
            return outputs_by_shape[np.argsort(positions)]
        features = batch.image
        if batch.image.ndim != 2:
            is_storable = batch.region_mask is None and not self.trains_on_images
            if not is_storable or not isinstance(self._training_data, LoaderData):
                return cast(Tensor, self(batch.image, batch.region_mask))
            features = self._training_data.get_batch_features(self.classifier, batch.image).to(self.device)
        head = self.classifier.head
        return cast(Tensor, head(features)) if self.training else head.judge(features).logits

    def _log_metrics(self, value_by_metric: dict[str, float], batch_size: int = 1) -> None:
        for name, value in value_by_metric.items():
            if "_loss" in name and not math.isfinite(value):
                raise InputError(
                    f"The {name} is {value} in epoch {self.current_epoch + 1}. Decrease "
                    f"{format_option('model.learning_rate')}, or increase {format_option('trainer.precision')}."
                )
        self.log_dict(
            value_by_metric,
            prog_bar=True,
            on_step=False,
            on_epoch=True,
            batch_size=batch_size,
            sync_dist=True,
            add_dataloader_idx=False,
        )


def check_requested_parts(model: Classifier, descriptor: Descriptor | None, head: Head | None) -> None:
    """Raise ``InputError`` if the trained ``model`` does not have the requested ``descriptor`` or ``head``."""
    for part_name, requested_part in {"descriptor": descriptor, "head": head}.items():
        if requested_part is None:
            continue
        actual = getattr(model, part_name)
        if is_library_class(type(requested_part)):
            is_match = has_same_recipe(requested_part, actual)
        else:
            # A custom class may be passed only to allowlist it, so ignore its options and match any submodule.
            is_match = any(type(part) is type(requested_part) for part in actual.modules())
        if not is_match:
            raise InputError(
                f"{part_name} must match the trained model's {type(actual).__name__} and its options, got a different "
                f"{part_name} of type {type(requested_part).__name__}. "
                f"Omit {format_option(f'model.{part_name}')}."
            )
