"""The parser of flags and YAML configs, which the command line and the argument ``config`` share."""

from argparse import ArgumentError
from functools import partial
from os import PathLike
from types import NoneType
from typing import Any, Literal, get_args

import lightning
from jsonargparse import ActionConfigFile, Namespace  # type: ignore[attr-defined]
from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser, LRSchedulerTypeTuple, instantiate_class
from torch.optim import Optimizer

from torchsig.commands.config_files import read_config, select_section, serialize_config
from torchsig.commands.options import PARAMETERS, is_default_value
from torchsig.commands.signatures import get_argument_descriptions
from torchsig.errors import InputError
from torchsig.model.defaults import DEFAULT_DESCRIPTOR
from torchsig.option_names import format_option
from torchsig.randomness import get_default_seed, normalize_seed, seed_global_generator
from torchsig.tasks import DEFAULT_TASK, resolve_task
from torchsig.training import ImageData, ImageModel

TRAINING_COMMANDS = ("fit", "evaluate", "demo")
DEFAULT_OUTPUTS = {"predict": "predictions.csv", "extract": "features.parquet"}
MAX_SEED = 2**32 - 1
_BATCH_LIMITS = ("limit_train_batches", "limit_val_batches", "limit_test_batches", "limit_predict_batches")
# These options accept in-memory data in Python, but only paths on the command line.
_PATH_TYPES = {"root": str | list[str] | None} | dict.fromkeys(
    ("labels", "metadata", "masks", "objects", "reuse_folds", "cache_dir"), str | None
)


class ConfigAction(ActionConfigFile):
    """Passes the result of ``read_config`` to the parser as text."""

    def __call__(self, parser: Any, namespace: Any, source: Any, option_string: str | None = None) -> None:
        super().__call__(parser, namespace, serialize_config(read_config(source)), option_string)  # type: ignore[no-untyped-call]


def create_parser() -> LightningArgumentParser:
    """Return a parser with only the option ``--config``, which raises ``ArgumentError`` instead of exiting."""
    parser = LightningArgumentParser(
        prog="torchsig", exit_on_error=False, dump_header=[f"lightning.pytorch=={lightning.__version__}"]
    )
    parser.add_argument("-c", "--config", action=ConfigAction, help="A YAML file, or the name of a recipe.")
    return parser


def create_command_parser(command: str) -> LightningArgumentParser:
    """Return a parser with the options of ``command``."""
    parser = create_parser()
    parser.add_argument("--seed_everything", type=bool | int, default=0, help="The seed of the splits and the fitting.")
    skipped_names = {*_BATCH_LIMITS, "overfit_batches"}
    parser.add_class_arguments(Trainer, "trainer", fail_untyped=False, skip=set(skipped_names), sub_configs=True)
    for name in sorted(skipped_names):
        # Python's cache of Union types can put float first in Lightning's hints, so that 1 batch is parsed as 100%.
        default = PARAMETERS["trainer"][name].default
        description = "The number of batches (int) or the fraction of batches (float)."
        parser.add_argument(f"--trainer.{name}", type=int | float | None, default=default, help=description)
    parser.set_defaults({"trainer.enable_model_summary": False})
    parser.add_class_arguments(ImageModel, "model", skip={"optimizer", "lr_scheduler"}, sub_configs=True)
    parser.add_class_arguments(ImageData, "data", skip={"groups", "seed", *_PATH_TYPES}, sub_configs=True)
    descriptions = get_argument_descriptions(ImageData)
    for name, path_type in _PATH_TYPES.items():
        parser.groups["data"].add_argument(f"--data.{name}", type=path_type, help=descriptions[name])  # type: ignore[index]
    parser.add_optimizer_args((Optimizer,))
    parser.add_lr_scheduler_args(LRSchedulerTypeTuple)
    if command in TRAINING_COMMANDS:
        # With a default class, flags such as --model.head.units need no --model.head.
        default_head = resolve_task(DEFAULT_TASK).build_default_head()
        class_names = {"model.descriptor": DEFAULT_DESCRIPTOR.__name__, "model.head": type(default_head).__name__}
        parser.set_defaults({key: {"class_path": f"torchsig.{name}"} for key, name in class_names.items()})
    if command not in ("evaluate", "demo"):
        parser.add_argument("--ckpt_path", type=str | None, help="The model. For `fit`, a last.ckpt to resume from.")
    if command in DEFAULT_OUTPUTS:
        description = "A .csv, .parquet or .npz file, or a directory for a Parquet dataset. It may be an fsspec URL."
        parser.add_argument("--output", type=str, default=DEFAULT_OUTPUTS[command], help=description)
        parser.add_argument("--num_shards", type=int | None, help="The number of tasks in a job array.")
        parser.add_argument("--shard_index", type=int | None, help="The index of this task in the job array, from 0.")
    if command == "predict":
        description = "'isic' writes image ids without directory or suffix, and the training table's class columns."
        parser.add_argument("--format", type=Literal["table", "isic"], default="table", help=description)
        parser.add_argument("--maps", type=str | None, help="A directory for maps of each image's tiles or objects.")
    return parser


def check_parsed_config(config: Namespace) -> None:
    """Raise ``InputError`` if ``config`` has an out-of-range seed, or a null that the option's type does not allow."""
    # The parser accepts null for an option of any type.
    for group, parameters in PARAMETERS.items():
        for name, parameter in parameters.items():
            is_optional = parameter.default is None or NoneType in get_args(parameter.annotation)
            if not is_optional and config[group].get(name, "") is None:
                option = format_option(f"{group}.{name}")
                raise InputError(f"{option} has no value. Set a value, or remove the key from the config.")
    if config.seed_everything is None or not 0 <= config.seed_everything <= MAX_SEED:
        option = format_option("seed_everything")
        raise InputError(f"{option} must be from 0 to {MAX_SEED}, got {config.seed_everything}.")


def instantiate_options(parser: LightningArgumentParser, config: Namespace) -> dict[str, Any]:
    """Build the objects that ``config`` describes. Return the arguments of the data, the model and the Trainer."""
    try:
        instances = parser.instantiate(config, instantiate_groups=False)
    except ValueError as error:
        # The parser wraps exceptions from the constructor of a descriptor, head, callback or transform.
        raise InputError(str(error if isinstance(error, InputError) else error.__cause__ or error)) from error
    option_values = {
        name: value
        for group, parameters in PARAMETERS.items()
        for name, value in vars(instances[group]).items()
        if name in parameters
    }
    for name in ("optimizer", "lr_scheduler"):
        if instances.get(name):
            option_values[name] = partial(instantiate_class, init=instances[name].as_dict())
    if isinstance(option_values["root"], list):
        option_values["root"] = sorted(set(option_values["root"]))
    return option_values


def read_config_options(command: str, source: str | PathLike[str], seed: int | None) -> dict[str, Any]:
    """Return the options in the recipe or YAML file ``source`` that differ from their defaults.

    The configured modules are initialized with ``seed``, or with the config's ``seed_everything`` if ``seed`` is None.
    """
    if not isinstance(source, str | PathLike):
        raise InputError(f"config must be the name of a recipe or the path of a YAML file, got {source!r:.100}.")
    parser = create_command_parser(command)
    parser.set_defaults({"seed_everything": get_default_seed()})
    try:
        config = parser.parse_args(["--config", serialize_config(select_section(read_config(source), command))])
    except ArgumentError as error:
        raise InputError(f"The config {source} is invalid: {' '.join(str(error).split())}") from error
    check_parsed_config(config)
    for key in ("ckpt_path", "output", "format", "maps", "num_shards", "shard_index"):
        if key in config and config[key] != parser.get_default(key):
            raise InputError(f"The config {source} sets {key}, which the Python API accepts only as an argument.")
    seed = normalize_seed(config.seed_everything if seed is None else seed)
    with seed_global_generator(seed):
        option_values = instantiate_options(parser, config)
    # A saved config contains its run directory, which the Python API must overwrite only if passed as `output`.
    del option_values["default_root_dir"]
    return {name: value for name, value in option_values.items() if not is_default_value(name, value)} | {"seed": seed}
