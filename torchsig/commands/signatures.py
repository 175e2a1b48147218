"""Generating the signature and the docstring of each public command from its options."""

import inspect
import textwrap
from collections.abc import Callable, Iterator
from typing import Any

import docstring_parser

from torchsig.commands.options import OPTIONS_BY_COMMAND, Command, declare_trainer_options
from torchsig.training import ImageData, ImageModel

_DECLARATIONS: tuple[Callable[..., object], ...] = (ImageData, ImageModel, declare_trainer_options)
# The entry of a command's docstring that is replaced by the entries of its options.
_PLACEHOLDER = "    **options: Generated.\n"
_DOCSTRING_WIDTH = 116


def declare_options[Function: Callable[..., Any]](command: Command) -> Callable[[Function], Function]:
    """Return a decorator that expands ``**options`` in a signature and docstring to the options of ``command``.

    ``python -m scripts.build_stubs`` writes the resulting signatures to a stub file for editors and type checkers.
    """

    def decorate_function(function: Function) -> Function:
        signature = inspect.signature(function)
        *parameters, variadic_parameter = signature.parameters.values()
        entries = []
        for parameter, description in _iterate_options(command):
            if parameter.name not in signature.parameters:
                parameters.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))
                entries.append(_format_entry(parameter.name, description))
        parameters.append(variadic_parameter.replace(name="trainer_options"))
        entries.append(_format_entry("**trainer_options", "Other arguments of Lightning's Trainer."))
        function.__dict__["__signature__"] = signature.replace(parameters=parameters)
        function.__doc__ = (inspect.getdoc(function) or "").replace(_PLACEHOLDER, "".join(entries))
        return function

    return decorate_function


def get_argument_descriptions(declaration: Callable[..., object]) -> dict[str, str]:
    """Return the description of each argument in the docstring of ``declaration``, on one line."""
    docstring = docstring_parser.parse(inspect.getdoc(declaration) or "", docstring_parser.Style.GOOGLE)
    return {entry.arg_name: " ".join((entry.description or "").split()) for entry in docstring.params}


def _iterate_options(command: Command) -> Iterator[tuple[inspect.Parameter, str]]:
    for declaration in _DECLARATIONS:
        descriptions = get_argument_descriptions(declaration)
        for name, parameter in inspect.signature(declaration).parameters.items():
            if name in OPTIONS_BY_COMMAND[command]:
                yield parameter, descriptions.get(name, "")


def _format_entry(name: str, description: str) -> str:
    entry = textwrap.fill(f"{name}: {description}", _DOCSTRING_WIDTH, initial_indent=" " * 4, subsequent_indent=" " * 8)
    return f"{entry}\n"
