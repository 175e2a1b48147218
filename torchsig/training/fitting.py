"""``fit_model``, which fits a model on the training rows of one fold."""

import copy
import signal
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities.exceptions import SIGTERMException

from torchsig.data.samples import NO_INDICES
from torchsig.data.sampling import interleave_strata
from torchsig.data.splitting.protocols import Fold, ensure_validation_split
from torchsig.data.splitting.provenance import read_provenance
from torchsig.errors import InputError
from torchsig.evaluation.curves import Curve
from torchsig.model.checkpoint import has_same_recipe, read_checkpoint, unpack_classifier
from torchsig.model.classifier import Classifier
from torchsig.randomness import seed_global_generator
from torchsig.training.callbacks import BestEpoch, SafeCheckpointIO
from torchsig.training.fold_datamodule import FoldDataModule
from torchsig.training.inference import compute_model_output
from torchsig.training.module import ImageModel
from torchsig.training.stages import fit_closed_form
from torchsig.training.trainers import create_trainer, limit_sample_count
from torchsig.training.training_data import FoldData

DEFAULT_EPOCHS = 10
UNLIMITED_EPOCHS = -1
# The minimum that fitting a head requires.
MIN_ROWS_PER_STRATUM = 2


@dataclass(frozen=True)
class TrainingSettings:
    """The Trainer configuration and the checkpoint paths of ``fit_model``.

    Attributes:
        trainer_options: The Trainer's arguments, except ``callbacks`` and ``logger``.
        callbacks: The user's callbacks.
        logger: The Trainer's argument ``logger``.
        checkpoint_path: The file that each epoch overwrites.
        resume_path: The checkpoint from which training continues.
        prepare_directory: Called once the closed-form fit has succeeded, before any file is written.
    """

    trainer_options: Mapping[str, Any]
    callbacks: Sequence[Callback] = ()
    logger: Sequence[Logger] | bool | None = False
    checkpoint_path: Path | None = None
    resume_path: Path | None = None
    prepare_directory: Callable[[], None] = lambda: None


class FitResult(NamedTuple):
    """A fitted ``model`` in eval mode, the ``fold`` used for training and validation, and the training ``curves``."""

    model: Classifier
    fold: Fold
    curves: list[Curve]


def fit_model(module: ImageModel, data: FoldData, settings: TrainingSettings) -> FitResult:
    """Fit a copy of ``module`` in closed form, and then by gradient descent unless ``max_epochs`` is 0.

    A fitted descriptor is not refitted. The test rows of ``data`` are never read.
    """
    module = copy.deepcopy(module)
    max_epochs = get_max_epochs(module, settings.trainer_options)
    if max_epochs:
        data = replace(data, fold=ensure_validation_split(data.dataset.samples, data.fold, data.split_options))
    else:
        data = replace(data, fold=_limit_training_rows(data, settings.trainer_options.get("limit_train_batches")))
    if resume_path := settings.resume_path:
        module.classifier = data.processes.run_on_all_ranks(
            lambda: _load_resumed_model(resume_path, module, data, max_epochs)
        )
    else:
        module.classifier = fit_closed_form(module.descriptor, module.classifier.head, data)
    settings.prepare_directory()
    if max_epochs:
        curves = _run_gradient_descent(module, data, settings, max_epochs)
    else:
        curves = module.task.get_head_curves(module.classifier)
    return FitResult(module.classifier.eval(), data.fold, curves)


def get_max_epochs(module: ImageModel, trainer_options: Mapping[str, Any]) -> int:
    """Return the limit on the epochs of gradient descent. With 0, the closed-form fit is the final model."""
    if trainer_options.get("max_epochs") is not None:
        return int(trainer_options["max_epochs"])
    if trainer_options.get("max_steps", -1) > 0 or trainer_options.get("max_time"):
        return UNLIMITED_EPOCHS
    max_epochs = module.classifier.head.default_epochs
    has_custom_optimizer = bool(module.build_optimizer or module.build_scheduler)
    if module.trains_on_images or (has_custom_optimizer and not max_epochs):
        max_epochs = DEFAULT_EPOCHS
    return max(max_epochs, trainer_options.get("min_epochs") or 0)


def _limit_training_rows(data: FoldData, batch_limit: int | float | None) -> Fold:
    """Apply ``limit_train_batches`` to a closed-form fit, which has no validation rows."""
    indices, strata = data.fold.training_indices, data.dataset.samples.strata
    if batch_limit is not None:
        row_count = limit_sample_count(len(indices), data.dataset.loader.batch_size, batch_limit)
        stratum_count = len({strata[index] for index in indices})
        row_count = max(row_count, MIN_ROWS_PER_STRATUM * stratum_count)
        indices = np.sort(interleave_strata(indices, strata, data.seed)[:row_count])
    return replace(data.fold, training_indices=indices, validation_indices=NO_INDICES)


def _load_resumed_model(path: Path, module: ImageModel, data: FoldData, max_epochs: int) -> Classifier:
    contents = read_checkpoint(path)
    if "optimizer_states" not in contents:
        raise InputError(f"ckpt_path={path} has no optimizer state. Resume from last.ckpt, which each epoch writes.")
    actual = unpack_classifier(contents, path)
    expected = data.build_model(module.classifier.descriptor, module.classifier.head)
    if not max_epochs or not has_same_recipe([expected.descriptor, expected.head], [actual.descriptor, actual.head]):
        raise InputError(
            f"ckpt_path={path} has a different model configuration. Resume with the original command or config.yaml."
        )
    if actual.classes != expected.classes or read_provenance(actual.records) != data.provenance:
        raise InputError(
            f"ckpt_path={path} has different training images. Resume with the original data, image size and seed."
        )
    return actual


def _run_gradient_descent(
    module: ImageModel, data: FoldData, settings: TrainingSettings, max_epochs: int
) -> list[Curve]:
    """Train ``module`` in place with a Lightning Trainer, restore the best epoch's weights, and return the curves."""
    callbacks = list(settings.callbacks)
    # The file at `checkpoint_path` is only for resuming, so finalizing it in each epoch would waste time.
    module.finalizes_checkpoints = any(isinstance(callback, Checkpoint) for callback in callbacks)
    if settings.checkpoint_path:
        callbacks.append(
            ModelCheckpoint(
                settings.checkpoint_path.parent,
                settings.checkpoint_path.stem,
                monitor="epoch",
                mode="max",
                save_on_train_epoch_end=True,
                enable_version_counter=False,
            )
        )
    early_stopping = _create_early_stopping(module, data, settings)
    best_epoch = BestEpoch(early_stopping)
    # `best_epoch` must read `early_stopping.best_score` before `early_stopping` updates the value.
    callbacks += [best_epoch, early_stopping] if early_stopping else [best_epoch]
    trainer = create_trainer(
        settings.trainer_options,
        callbacks=callbacks,
        logger=settings.logger,
        enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in callbacks),
        max_epochs=max_epochs,
        num_sanity_val_steps=0,
    )
    trainer.strategy.checkpoint_io = SafeCheckpointIO()
    # Layers such as dropout draw from the global generator.
    with seed_global_generator(data.seed, data.processes.device):
        _run_trainer(trainer, module, FoldDataModule(data), settings.resume_path)
    return best_epoch.build_curves(module.task.curve_metrics)


def _create_early_stopping(module: ImageModel, data: FoldData, settings: TrainingSettings) -> EarlyStopping | None:
    """Return a callback with the initial weights' score as ``best_score``, or None if early stopping is disabled."""
    indices = data.fold.validation_indices
    trainer_options = settings.trainer_options
    has_validation = len(indices) > 0 and trainer_options.get("limit_val_batches") != 0
    if not module.patience or not has_validation or trainer_options.get("fast_dev_run"):
        return None
    outputs = compute_model_output(module.classifier, data.dataset, indices).logits
    targets = module.task.encode_targets(module.classifier, data.dataset.samples)[indices]
    early_stopping = EarlyStopping("val_score", mode="max", patience=module.patience, check_on_train_epoch_end=False)
    initial_metrics = module.compute_validation_values(outputs, targets)
    early_stopping.best_score = torch.tensor(initial_metrics["score"])
    return early_stopping


def _run_trainer(trainer: Trainer, module: ImageModel, datamodule: FoldDataModule, resume_path: Path | None) -> None:
    try:
        trainer.fit(module, datamodule=datamodule, ckpt_path=resume_path)
    except MisconfigurationException as error:
        raise InputError(str(error)) from error
    except SystemExit as exit_request:
        # After Ctrl-C, Lightning ignores further interrupts and exits. After SIGTERM, it exits with status 0.
        if isinstance(exit_request, SIGTERMException) or isinstance(exit_request.__context__, KeyboardInterrupt):
            signal.signal(signal.SIGINT, signal.default_int_handler)
            raise KeyboardInterrupt from exit_request
        raise
