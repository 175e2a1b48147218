"""The options of each command. ``ImageData``, ``ImageModel`` and ``Trainer`` declare their types and defaults."""

import inspect
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any, Literal

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger

from torchsig.data.notes import format_suggestion
from torchsig.errors import InputError
from torchsig.option_names import format_option
from torchsig.training import ImageData, ImageModel

Command = Literal["fit", "evaluate", "validate", "test", "predict", "extract"]


def declare_trainer_options(
    accelerator: str = "auto",
    devices: list[int] | str | int = 1,
    num_nodes: int = 1,
    logger: Logger | Iterable[Logger] | bool | None = None,
    enable_progress_bar: bool | None = None,
    fast_dev_run: bool | int = False,
    default_root_dir: str | PathLike[str] | None = None,
    max_epochs: int | None = None,
    precision: str | int | None = None,
    callbacks: list[Callback] | Callback | None = None,
) -> None:
    """Declare the arguments of Lightning's ``Trainer`` that appear in the command signatures.

    Args:
        accelerator: The kind of device, such as 'cpu' or 'cuda'.
        devices: The number of devices per machine, or their indices. Multiple devices re-execute the calling script.
        num_nodes: The number of machines.
        logger: Receives the options, the metrics of each fold and epoch, and the final metrics.
        enable_progress_bar: Whether a terminal or a notebook shows progress.
        fast_dev_run: Whether to check the setup on a few images.
        default_root_dir: The directory of a run and its logs if there is no `output`. For `predict` and `extract`,
            the log directory.
        max_epochs: The limit on the epochs of gradient descent. The default depends on the model.
        precision: The floating-point precision of gradient descent, such as 'bf16-mixed'.
        callbacks: Lightning callbacks for gradient descent.
    """


# The parameters of the classes that receive the options, by their prefix on the command line.
PARAMETERS = {
    "data": inspect.signature(ImageData).parameters,
    "model": inspect.signature(ImageModel).parameters,
    "trainer": inspect.signature(Trainer).parameters,
}
_NAMESPACE_BY_OPTION = {name: namespace for namespace, parameters in PARAMETERS.items() for name in parameters}

_SHARED_OPTIONS = {
    *("root", "image_size", "resize", "white_level", "channels", "channel_pattern", "masks", "objects", "tile"),
    *("nodata", "pixel_size", "mask_value", "mask_threshold", "mask_orientation", "object_ids", "image_column"),
    *("skip_unreadable", "batch_size", "num_workers", "cache_dir", "cache_gigabytes", "seed"),
    *("descriptor", "head", "compile", "task"),
    *("accelerator", "devices", "num_nodes", "strategy", "plugins", "deterministic", "benchmark"),
    *("logger", "enable_progress_bar", "default_root_dir", "fast_dev_run"),
}
_SCORING_OPTIONS = {
    *_SHARED_OPTIONS,
    *("labels", "metadata", "label_column", "class_level", "missing_labels", "unmarked_class"),
    *("groups", "group_column", "group_pattern", "split_column", "metrics"),
}
_CLOSED_FORM_OPTIONS = {
    *_SCORING_OPTIONS,
    *(
        "protocol",
        "folds",
        "test_fraction",
        "val_fraction",
        "reuse_folds",
        "limit_train_batches",
        "enable_checkpointing",
    ),
}
GRADIENT_DESCENT_OPTIONS = {
    *("learning_rate", "weight_decay", "patience", "augmentation", "optimizer", "lr_scheduler"),
    *PARAMETERS["trainer"].keys() - _CLOSED_FORM_OPTIONS - {"limit_test_batches", "limit_predict_batches"},
}
OPTIONS_BY_COMMAND: dict[Command, set[str]] = {
    "fit": _CLOSED_FORM_OPTIONS | GRADIENT_DESCENT_OPTIONS | {"refit"},
    "evaluate": _CLOSED_FORM_OPTIONS | GRADIENT_DESCENT_OPTIONS | {"compare", "repeats", "copies_per_class"},
    "validate": _SCORING_OPTIONS | {"limit_val_batches"},
    "test": _SCORING_OPTIONS | {"limit_test_batches"},
    "predict": _SHARED_OPTIONS | {"limit_predict_batches"},
    "extract": _SHARED_OPTIONS | {"limit_predict_batches"},
}
# These options imply a split protocol even when passed with their default values.
_PROTOCOL_OPTIONS = ("folds", "repeats", "test_fraction")
# Values that mean the same as an option's default.
_DEFAULT_EQUIVALENTS = {"precision": (32, "32", "32-true")}


@dataclass(frozen=True)
class CommandOptions:
    """The options of one call of a command.

    Attributes:
        command: The command that receives these options.
        values: Arguments of ``ImageData``, ``ImageModel`` and the ``Trainer``, by name.
        explicit_names: The options that were passed as keywords or flags, rather than in a config.
        config_text: All options as YAML, if they come from the command line.
    """

    command: Command
    values: Mapping[str, Any]
    explicit_names: Collection[str]
    config_text: str | None = None

    def __post_init__(self) -> None:
        for name in self.values:
            if name not in _NAMESPACE_BY_OPTION:
                raise InputError(f"Unknown option {name}.{format_suggestion(name, _NAMESPACE_BY_OPTION)}")

    def get_option_values(self, namespace: str) -> dict[str, Any]:
        """Return the values of the options of ``namespace`` that the command uses."""
        names = OPTIONS_BY_COMMAND[self.command] & PARAMETERS[namespace].keys()
        return {name: value for name, value in self.values.items() if name in names}

    def select_command_options(self, command: Command) -> CommandOptions:
        """Return a copy that contains only the options that ``command`` uses."""
        values = {name: value for name, value in self.values.items() if name in OPTIONS_BY_COMMAND[command]}
        return replace(self, command=command, values=values)

    def check_command_options(self) -> list[str]:
        """Call ``check_unused_options`` on the options that the command never uses."""
        unused_names = self.values.keys() - OPTIONS_BY_COMMAND[self.command]
        return self.check_unused_options(unused_names, f"in `{self.command}`")

    def check_unused_options(self, names: Iterable[str], condition: str) -> list[str]:
        """Raise ``InputError`` if an option in ``names``, which have no effect under ``condition``, is explicit.

        Several commands can share a config, so options from a config are only listed in the returned notes.
        """
        active_names = self.find_active_options(names)
        for name in active_names:
            if name in self.explicit_names:
                raise InputError(f"{_format_keyword(name)} has no effect {condition}. Remove this option.")
        return self.format_unused_note(active_names, condition)

    def find_active_options(self, names: Iterable[str]) -> list[str]:
        """Return the options in ``names`` whose value is neither the default nor a value that disables the option."""
        return [name for name in sorted(names) if name in self.values and self._is_active(name)]

    def format_unused_note(self, names: Collection[str], condition: str) -> list[str]:
        """Return a note that the options ``names`` have no effect under ``condition``, if there are any."""
        if not names:
            return []
        return [f"These options have no effect {condition}: {', '.join(_format_keyword(name) for name in names)}."]

    def _is_active(self, name: str) -> bool:
        value = self.values[name]
        if name == "repeats" and value == 1:
            return False
        if name in _PROTOCOL_OPTIONS and name in self.explicit_names:
            return True
        is_disabled = value is None or (isinstance(value, int | float | str | list | tuple) and not value)
        return not is_disabled and not is_default_value(name, value)


def _format_keyword(name: str) -> str:
    """Apply ``format_option`` to an option ``name`` that has no namespace."""
    is_top_level = name in ("optimizer", "lr_scheduler")
    return format_option(name if is_top_level else f"{_NAMESPACE_BY_OPTION[name]}.{name}")


def is_default_value(name: str, value: object) -> bool:
    """Return whether ``value`` is the default of the option ``name``."""
    default = PARAMETERS[_NAMESPACE_BY_OPTION[name]][name].default
    if isinstance(value, int | float | str):
        return value == default or value in _DEFAULT_EQUIVALENTS.get(name, ())
    return value is default
