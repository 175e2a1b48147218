"""The callback and the plugin that ``fit_model`` adds to the Trainer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping
from lightning.pytorch.plugins.io import TorchCheckpointIO

from torchsig.evaluation.curves import Curve
from torchsig.model.checkpoint import read_checkpoint, write_checkpoint
from torchsig.outputs.atomic import overwrite_file_atomically
from torchsig.outputs.locks import lock_file_for_write
from torchsig.outputs.paths import parse_output_file


class BestEpoch(Callback):
    """Records the logged values of each epoch, and restores the weights with the best ``val_score`` after the fit.

    The initial weights are a candidate too, so gradient descent never lowers the validation score of a fitted head.
    Checkpoints store the name of this class and the keys of its state.
    """

    def __init__(self, early_stopping: EarlyStopping | None) -> None:
        self.early_stopping = early_stopping
        self.max_wait_count = early_stopping.patience if early_stopping else 0
        self.state: dict[str, Any] = {"history": [], "weights": None}

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self.early_stopping is None:
            return
        # Resuming restores `patience` from the checkpoint, and `wait_count` may already exceed the configured limit.
        self.early_stopping.patience = self.max_wait_count
        trainer.should_stop = self.early_stopping.wait_count >= self.max_wait_count
        if self.state["weights"] is None:
            self._store_weights(module)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self.early_stopping and trainer.callback_metrics["val_score"] > self.early_stopping.best_score:
            self._store_weights(module)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.state["history"].append({name: float(value) for name, value in trainer.callback_metrics.items()})

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self.state["weights"] is not None:
            module.load_state_dict(self.state["weights"])

    def state_dict(self) -> dict[str, Any]:
        return self.state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.state = state_dict

    def build_curves(self, metric_by_title: Mapping[str, str]) -> list[Curve]:
        """Return the losses and the validation metrics of ``metric_by_title``, by epoch."""
        history = self.state["history"]
        if not history:
            return []
        keys_by_title = {"Loss": {"training": "train_loss", "validation": "val_loss"}}
        for title, metric_name in metric_by_title.items():
            keys_by_title[title] = {"validation": f"val_{metric_name}"}
        # Epochs without validation log fewer keys than the last epoch, and are omitted.
        logged_keys = history[-1].keys()
        values_by_epoch = {
            epoch: values for epoch, values in enumerate(history, start=1) if values.keys() == logged_keys
        }
        curves = []
        for title, key_by_label in keys_by_title.items():
            series = {
                label: [values[key] for values in values_by_epoch.values()]
                for label, key in key_by_label.items()
                if key in logged_keys
            }
            if series:
                curves.append(Curve(title, "Epoch", list(values_by_epoch), series))
        return curves

    def _store_weights(self, module: LightningModule) -> None:
        self.state["weights"] = {name: value.to("cpu", copy=True) for name, value in module.state_dict().items()}


class SafeCheckpointIO(TorchCheckpointIO):
    """Writes a checkpoint atomically, and reads only tensors and primitive types."""

    def save_checkpoint(self, contents: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        # Each epoch's checkpoint supersedes the previous checkpoint, so no backup is written.
        path = parse_output_file(path, parameter_name="The checkpoint path")
        with lock_file_for_write(path), overwrite_file_atomically(path) as temporary_path:
            write_checkpoint(contents, temporary_path)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return read_checkpoint(Path(path))
