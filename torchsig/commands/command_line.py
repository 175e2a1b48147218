"""The ``LightningCLI`` that parses a command's flags, and the dispatch to that command."""

import inspect
import re
from argparse import ArgumentError
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any, cast

from lightning.pytorch.cli import LightningArgumentParser, LightningCLI

import torchsig
from torchsig.commands.config import (
    DEFAULT_OUTPUTS,
    TRAINING_COMMANDS,
    check_parsed_config,
    create_command_parser,
    create_parser,
    instantiate_options,
)
from torchsig.commands.export import export_model
from torchsig.commands.inspection import inspect_image
from torchsig.commands.options import PARAMETERS, Command, CommandOptions
from torchsig.data.notes import format_suggestion
from torchsig.outputs.paths import parse_local_path
from torchsig.outputs.urls import redact_urls
from torchsig.training import ImageData, ImageModel

_SINGLE_FILE_COMMANDS: dict[str, Callable[..., None]] = {"inspect": inspect_image, "export": export_model}


class CommandLine(LightningCLI):
    """Parses ``arguments`` into ``options``. Only the parser of ``command`` is built, to reduce startup time."""

    def __init__(self, command: str, arguments: list[str]) -> None:
        self.command = command
        self.arguments = arguments
        super().__init__(ImageModel, ImageData, run=False, load_from_checkpoint_support=False)

    def setup_parser(self, *_: Any) -> None:
        self.parser = create_command_parser(self.command)
        # Registering a subcommand allows a config before the command name to contain a section for the command.
        self.main_parser = create_parser()
        self.main_parser.add_subcommands().add_subcommand(self.command, self.parser)

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        try:
            self.config = self.main_parser.parse_args(self.arguments)[self.command]
        except ArgumentError:
            _check_flag_names(self.arguments, parser)
            _check_flag_values(self.arguments, parser)
            raise
        check_parsed_config(self.config)

    def instantiate_classes(self) -> None:
        config_text = None
        if self.command in TRAINING_COMMANDS:
            # Without ckpt_path, the saved config is valid for every command.
            saved_config = self.config.clone()
            saved_config.pop("ckpt_path", None)
            config_text = redact_urls(self.parser.dump(saved_config, skip_unset=False))
        self.options = CommandOptions(
            command="fit" if self.command == "demo" else cast(Command, self.command),
            values=instantiate_options(self.parser, self.config),
            explicit_names={_get_option_name(flag) for flag in _list_flags(self.arguments)},
            config_text=config_text,
        )


def run_command(command: str, arguments: list[str]) -> None:
    """Parse ``arguments``, which include the name ``command``, and run the command. Imports are lazy."""
    if command in _SINGLE_FILE_COMMANDS:
        _run_single_file_command(command, arguments[arguments.index(command) + 1 :])
        return
    command_line = CommandLine(command, arguments)
    options, config = command_line.options, command_line.config
    root_directory = options.values["default_root_dir"]
    output_directory = parse_local_path(root_directory, "default_root_dir") if root_directory else None
    if command in TRAINING_COMMANDS:
        output_directory = output_directory or Path("runs", command)
    if command == "demo":
        from torchsig.commands.demo import run_demo

        run_demo(options, cast(Path, output_directory))
    elif command in TRAINING_COMMANDS:
        from torchsig.commands.fitting import run_evaluate, run_fit

        if command == "fit":
            run_fit(options, output_directory, config.ckpt_path)
        else:
            run_evaluate(options, output_directory)
    elif command in DEFAULT_OUTPUTS:
        from torchsig.commands.inference import run_extract, run_predict

        arguments_by_name = {
            "return_table": False,
            "num_shards": config.get("num_shards"),
            "shard_index": config.get("shard_index"),
        }
        if command == "predict":
            run_predict(options, config.ckpt_path, config.output, config.format, config.maps, **arguments_by_name)
        else:
            run_extract(options, config.ckpt_path, config.output, **arguments_by_name)
    else:
        from torchsig.commands.testing import run_test

        default_directory = Path(config.ckpt_path or "").parent / ("val" if command == "validate" else "test")
        run_test(options, config.ckpt_path, output_directory or default_directory)


def _run_single_file_command(command: str, arguments: list[str]) -> None:
    function = _SINGLE_FILE_COMMANDS[command]
    parser = LightningArgumentParser(prog=f"torchsig {command}", description="", exit_on_error=False)
    parser.add_function_arguments(function, as_positional=command == "inspect")
    arguments = [
        f"--{argument.removeprefix('--data.')}" if argument.startswith("--data.") else argument
        for argument in arguments
    ]
    function(**parser.parse_args(arguments).as_dict())


def _list_flags(arguments: list[str]) -> list[str]:
    return [argument.partition("=")[0].removesuffix("+") for argument in arguments if argument.startswith("--")]


def _get_option_name(flag: str) -> str:
    """Return the option that ``flag`` sets, such as ``head`` for ``--model.head.units``."""
    group, *keys = flag.removeprefix("--").split(".")
    return keys[0] if group in PARAMETERS and keys else group


def _check_flag_names(arguments: list[str], parser: LightningArgumentParser) -> None:
    """Raise ``ArgumentError`` with the closest valid name if ``arguments`` contains an unknown flag."""
    known_flags = [f"--{key}" for key in parser.get_defaults().keys()]  # noqa: SIM118
    known_names = {*PARAMETERS, "optimizer", "lr_scheduler", "print_config", *map(_get_option_name, known_flags)}
    for flag in _list_flags(arguments):
        if flag == "--output" and flag not in known_flags:
            raise ArgumentError(None, "Unknown option --output. --trainer.default_root_dir sets the output directory.")
        if _get_option_name(flag) not in known_names:
            raise ArgumentError(None, f"Unknown option {flag}.{format_suggestion(flag, known_flags)}")


def _check_flag_values(arguments: list[str], parser: LightningArgumentParser) -> None:
    """Raise a concise ``ArgumentError`` if an option in ``arguments`` has a value of the wrong type."""
    tokens: list[str] = []
    for argument in arguments:
        tokens += argument.split("=", 1) if argument.startswith("--") else [argument]
    for flag, flag_value in pairwise(tokens):
        group, _, option_name = flag.removeprefix("--").partition(".")
        # For a class with arguments, only the parser's message identifies the invalid argument.
        if option_name not in PARAMETERS.get(group, {}) or "{" in flag_value:
            continue
        try:
            parser.parse_args([f"{flag}={flag_value}"])
        except ArgumentError as error:
            if (
                option_name in ("descriptor", "head")
                and flag_value.isidentifier()
                and flag_value not in torchsig.__all__
            ):
                message = f"{flag}: unknown class {flag_value}.{format_suggestion(flag_value, torchsig.__all__)}"
            else:
                annotation = inspect.formatannotation(PARAMETERS[group][option_name].annotation)
                type_name = re.sub(r"\b(\w+\.)+", "", annotation)
                hint = " Write a list as '[a]' or '[a, b]'." if type_name.startswith("list") else ""
                message = f"{flag} must be {type_name}, got {flag_value!r}.{hint}"
            raise ArgumentError(None, message) from error
