"""Messages spell options with ``format_option``, so that Python callers see keywords and not flags."""

import ast
import re

from tests.support import REPOSITORY_ROOT

COMMAND_LINE_MODULES = {"cli.py", "commands/command_line.py", "commands/config.py"}
FLAG_PATTERN = re.compile(r"--(data|model|trainer)\.")


def find_literal_flags(source):
    """Return the line numbers of the strings in ``source`` that contain a flag, except docstrings."""
    if not FLAG_PATTERN.search(source):
        return []
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    constants = [node for node in nodes if isinstance(node, ast.Constant) and node not in docstrings]
    return sorted(node.lineno for node in constants if FLAG_PATTERN.search(str(node.value)))


def test_find_literal_flags_finds_messages_and_ignores_docstrings():
    assert find_literal_flags('"""--data.root"""\nraise Error(f"--data.{name}")\nnote = "--model.head"') == [2, 3]


def test_messages_contain_no_literal_flags():
    package_directory = REPOSITORY_ROOT / "torchsig"
    locations = [
        f"{path.relative_to(package_directory)}:{line_number}"
        for path in package_directory.rglob("*.py")
        if path.relative_to(package_directory).as_posix() not in COMMAND_LINE_MODULES
        for line_number in find_literal_flags(path.read_text(encoding="utf-8"))
    ]
    assert locations == []
