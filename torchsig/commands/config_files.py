"""Reading YAML configs. The parser receives text, because it changes the working directory when reading a file."""

import re
from contextlib import suppress
from os import PathLike
from pathlib import Path

import yaml

from torchsig.commands.recipes import list_recipes, resolve_config_path
from torchsig.data.text import read_text
from torchsig.errors import InputError

_INCLUDE_SUFFIXES = (".yaml", ".yml")
_MAX_INCLUDE_DEPTH = 16
# A quoted value on one line. Word processors and some editors replace straight quotes with typographic quotes.
_QUOTED_VALUE = r"(?<=[\s\[,]){opening}(?P<content>[^{closing}\n]*)[{closing}](?= *(?:[,\]}}#]|$))"
_DOUBLE_QUOTED_VALUE = re.compile(_QUOTED_VALUE.format(opening='"', closing='"'), re.MULTILINE)
_TYPOGRAPHIC_QUOTES = "\u2018\u2019\u201a\u201c\u201d\u201e"
_TYPOGRAPHIC_VALUE = re.compile(
    _QUOTED_VALUE.format(opening=f"[{_TYPOGRAPHIC_QUOTES}]", closing=_TYPOGRAPHIC_QUOTES), re.MULTILINE
)
# The results of the escapes that occur by accident in a Windows path or a regular expression, such as \n and \b.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x85\xa0\u2028\u2029]")


def read_config(source: str | PathLike[str]) -> yaml.MappingNode:
    """Parse a YAML file, a recipe's name, or the text of a mapping, and expand included files."""
    path = resolve_config_path(source)
    if path.exists():
        return _read_file(path, include_depth=0)
    if isinstance(source, str) and (": " in source or ":\n" in source or source.startswith("{")):
        return _parse_text(source, "The config", Path(), include_depth=0)
    raise InputError(f"The config {source} is neither a file nor one of the recipes {', '.join(list_recipes())}.")


def select_section(config: yaml.MappingNode, command: str) -> yaml.Node:
    """Return the section of ``config`` for ``command``, or ``config`` if no such section exists."""
    return next((value_node for key_node, value_node in config.value if key_node.value == command), config)


def serialize_config(config: yaml.Node) -> str:
    """Return ``config`` as ASCII text. The parser probes the text as a path, which some locales limit to ASCII."""
    return str(yaml.serialize(config, allow_unicode=False))


def _read_file(path: Path, include_depth: int) -> yaml.MappingNode:
    if include_depth > _MAX_INCLUDE_DEPTH:
        raise InputError(f"The config {path} has a circular include or an include depth over {_MAX_INCLUDE_DEPTH}.")
    return _parse_text(_normalize_text(read_text(path)), str(path), path.parent, include_depth)


def _normalize_text(text: str) -> str:
    """Convert tabs, non-breaking spaces, typographic quotes and unescaped backslashes in ``text`` to valid YAML."""
    text = text.replace("\xa0", " ")
    # A tab is one level of indentation.
    indent_width = min(map(len, re.findall(r"^ +(?=[^\s#])", text, re.MULTILINE)), default=2)
    text = text.expandtabs(indent_width)
    text = _TYPOGRAPHIC_VALUE.sub(r'"\g<content>"', text)
    return _DOUBLE_QUOTED_VALUE.sub(_escape_literal_backslashes, text)


def _escape_literal_backslashes(quoted_value: re.Match[str]) -> str:
    """Double the backslashes of ``quoted_value``, unless all are valid escapes of printable characters."""
    with suppress(yaml.YAMLError):
        if not _CONTROL_CHARACTER.search(yaml.safe_load(quoted_value[0])):
            return quoted_value[0]
    return quoted_value[0].replace("\\", "\\\\")


def _parse_text(text: str, source_name: str, directory: Path, include_depth: int) -> yaml.MappingNode:
    try:
        root_node = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        location = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise InputError(
            f"{source_name} is not valid YAML{location}. Indent with spaces, and enclose strings in 'single quotes'."
        ) from error
    if not isinstance(root_node, yaml.MappingNode):
        raise InputError(f"{source_name} is empty, or is not a mapping of options.")
    _check_unique_keys(root_node, source_name)
    _expand_includes(root_node, directory, include_depth)
    return root_node


def _check_unique_keys(node: yaml.Node, source_name: str) -> None:
    """Raise ``InputError`` if ``node`` has a duplicate key, which would silently override the earlier value."""
    if not isinstance(node, yaml.MappingNode):
        return
    keys = set()
    for key_node, value_node in node.value:
        if key_node.value in keys and key_node.value != "<<":
            line_number = key_node.start_mark.line + 1
            raise InputError(f"Line {line_number} of {source_name} repeats {key_node.value}. Keys must be unique.")
        keys.add(key_node.value)
        _check_unique_keys(value_node, source_name)


def _expand_includes(node: yaml.Node, directory: Path, include_depth: int) -> yaml.Node:
    """Replace each value that names a YAML file in ``directory``, as in ``model: model.yaml``, by that file."""
    if isinstance(node, yaml.MappingNode):
        node.value = [(key, _expand_includes(value, directory, include_depth)) for key, value in node.value]
    elif isinstance(node, yaml.SequenceNode):
        node.value = [_expand_includes(element, directory, include_depth) for element in node.value]
    elif node.value.endswith(_INCLUDE_SUFFIXES) and (directory / node.value).is_file():
        return _read_file(directory / node.value, include_depth + 1)
    return node
