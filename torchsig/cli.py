"""The entry point of the ``torchsig`` command, which prints its help and converts errors to short messages."""

import atexit
import gc
import io
import json
import logging
import os
import sys
from argparse import ArgumentError
from collections.abc import Sequence
from importlib import import_module
from itertools import pairwise, takewhile
from typing import NoReturn, cast

from torchsig.commands.recipes import list_recipes
from torchsig.errors import InputError, NotFittedError
from torchsig.internals import is_allocation_failure, raise_mmap_threshold
from torchsig.option_names import use_command_line_spelling
from torchsig.outputs.urls import redact_urls

COMMANDS = {
    "demo": "Train, test and predict on scikit-image's sample images, with no download.",
    "fit": "Train a classifier, score it on held-out images and write a report.",
    "evaluate": "Cross-validate a descriptor with one or more heads or classifiers.",
    "validate": "Score a trained model on validation images.",
    "test": "Score a trained model on labeled images outside its training set.",
    "predict": "Write each image's class and probabilities.",
    "extract": "Write each image's features.",
    "inspect": "Draw the processing stages and a model's evidence map for one image.",
    "export": "Write a trained model as ONNX.",
}
_STANDARD_ERROR_DESCRIPTOR = 2
_EXIT_FAILURE = 1
_EXIT_USAGE_ERROR = 2
_EXIT_INTERRUPTED = 130
_CONFIG_FLAGS = ("-c", "--config")
_OUT_OF_MEMORY_MESSAGE = (
    "Out of memory. Lower --data.batch_size, --data.image_size or --data.num_workers, or split large images into "
    "tiles with --data.tile."
)


def main(args: Sequence[str] | None = None) -> None:
    """Run the command in ``args``, by default ``sys.argv``. Invalid input exits with a short message."""
    owns_process = args is None
    if owns_process:
        _configure_process()
    arguments = _join_root_arguments(list(sys.argv[1:] if args is None else args))
    command = _find_command(arguments)
    if command not in COMMANDS:
        if "-h" in arguments or "--help" in arguments:
            print(_format_usage())
            return
        print(_format_usage(), file=sys.stderr)
        message = f"{command!r} is not a command." if command else "COMMAND is required."
        _exit_with_error(message, status=_EXIT_USAGE_ERROR)
    try:
        if owns_process:
            _import_commands_without_collection()
        from torchsig.commands.command_line import run_command

        with use_command_line_spelling():
            run_command(command, arguments)
    except KeyboardInterrupt:
        _exit_with_error("Interrupted.", status=_EXIT_INTERRUPTED)
    except ArgumentError as error:
        message = " ".join(str(error).split())
        _exit_with_error(f"{message}\nSee torchsig {command} --help.", status=_EXIT_USAGE_ERROR)
    except (InputError, NotFittedError, OSError) as error:
        _exit_with_error(str(error), status=_EXIT_FAILURE)
    except (MemoryError, RuntimeError) as error:
        if not is_allocation_failure(error):
            raise
        _exit_with_error(_OUT_OF_MEMORY_MESSAGE, status=_EXIT_FAILURE)


def _configure_process() -> None:
    """Apply the process-wide settings of the command line, which a call of ``main`` with arguments skips."""
    raise_mmap_threshold()
    cast(io.TextIOWrapper, sys.stdout).reconfigure(encoding="utf-8", errors="backslashreplace")
    kernel_logger = logging.getLogger("torchsig.kernels")
    kernel_logger.setLevel(logging.INFO)
    kernel_logger.addHandler(logging.StreamHandler())


def _find_command(arguments: list[str]) -> str:
    """Return the first of ``arguments`` that is neither a config flag nor the value of a config flag."""
    for previous_argument, argument in pairwise(["", *arguments]):
        if previous_argument not in _CONFIG_FLAGS and argument.partition("=")[0] not in _CONFIG_FLAGS:
            return argument
    return ""


def _import_commands_without_collection() -> None:
    """Import the commands, and exclude the millions of objects that this creates from garbage collection.

    This saves seconds during the imports and at exit. Extension modules, such as Triton's, then report the excluded
    objects as leaks after Python has finalized, so standard error is detached once the later exit handlers have run.
    """
    atexit.register(_detach_standard_error)
    gc.disable()
    import_module("torchsig.commands.command_line")
    gc.freeze()
    gc.enable()


def _detach_standard_error() -> None:
    sys.stderr.flush()
    os.dup2(os.open(os.devnull, os.O_WRONLY), _STANDARD_ERROR_DESCRIPTOR)


def _join_root_arguments(arguments: list[str]) -> list[str]:
    """Convert ``--data.root a.jpg b.jpg``, as a shell expands a pattern, to one argument that is a JSON list."""
    if "--data.root" not in arguments:
        return arguments
    start = arguments.index("--data.root") + 1
    roots = list(takewhile(lambda argument: not argument.startswith("-"), arguments[start:]))
    if len(roots) < 2:
        return arguments
    return [*arguments[:start], json.dumps(roots, ensure_ascii=False), *arguments[start + len(roots) :]]


def _format_usage() -> str:
    command_lines = "\n".join(f"  {name:10}{description}" for name, description in COMMANDS.items())
    return (
        f"usage: torchsig COMMAND [--config RECIPE] [OPTIONS]\n\nCommands:\n{command_lines}\n\n"
        f"Recipes: {', '.join(list_recipes())}\n\nFor a command's options, run torchsig COMMAND --help."
    )


def _exit_with_error(message: str, status: int) -> NoReturn:
    print(f"torchsig: error: {redact_urls(message)}", file=sys.stderr)
    raise SystemExit(status)
