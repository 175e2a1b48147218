"""Spelling an option in a message as the user passes it: as a command-line flag, or as a Python keyword."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager

# This is process-wide rather than a context variable, because the threads that read images raise errors too.
_is_command_line = False


@contextmanager
def use_command_line_spelling() -> Iterator[None]:
    """Make ``format_option`` return flags inside the block."""
    global _is_command_line
    previous_value = _is_command_line
    _is_command_line = True
    try:
        yield
    finally:
        _is_command_line = previous_value


def format_option(name: str, value: object = None) -> str:
    """Return ``--data.tile 256`` on the command line and ``tile=256`` in Python, for ``("data.tile", 256)``.

    Without ``value``, the result is ``--data.tile`` or ``tile``.
    """
    if not _is_command_line:
        keyword = name.rpartition(".")[2]
        return keyword if value is None else f"{keyword}={value!r}"
    if value is None:
        return f"--{name}"
    value_text = str(value).lower() if isinstance(value, bool) else str(value)
    separator = "=" if value_text.startswith("-") else " "
    return f"--{name}{separator}{shlex.quote(value_text)}"
