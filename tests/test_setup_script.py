"""``scripts/setup`` selects the interpreter that ``.python-version`` names, and never deletes an environment."""

import shutil
import subprocess
import sys

import pytest

from tests.support import REPOSITORY_ROOT

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the scripts need a POSIX shell")

CURRENT_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
# Runs `-c` on the real interpreter, and replaces `-m venv` and `-m pip`, which run for minutes.
MOCK_INTERPRETER = f"""#!/bin/sh
case "$1 $2" in
"-m venv") mkdir -p "$3/bin" && cp "$0" "$3/bin/python" && touch "$3/bin/pip" "$3/pyvenv.cfg" ;;
"-m pip") echo "$@" >>pip_calls.txt ;;
*) "{sys.executable}" "$@" >/dev/null && echo "$0" ;;
esac
"""


@pytest.fixture
def checkout(tmp_path):
    """A checkout whose ``bin`` has a failing ``pythonX.Y``, as a pyenv shim may be, and a valid ``python3``."""
    shutil.copytree(REPOSITORY_ROOT / "scripts", tmp_path / "scripts")
    (tmp_path / "pyproject.toml").touch()
    (tmp_path / ".python-version").write_text(f"{CURRENT_VERSION}\n")
    (tmp_path / "bin").mkdir()
    for name, script in {f"python{CURRENT_VERSION}": "#!/bin/sh\nexit 127\n", "python3": MOCK_INTERPRETER}.items():
        (tmp_path / "bin" / name).write_text(script)
        (tmp_path / "bin" / name).chmod(0o755)
    for name in ("bash", "cat", "cksum", "cp", "dirname", "grep", "mkdir", "mktemp", "mv", "touch", "tr"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    return tmp_path


def run_setup(checkout, *args):
    environment = {"PATH": str(checkout / "bin")}
    return subprocess.run([checkout / "scripts/setup", *args], env=environment, capture_output=True, text=True)


def test_missing_interpreter_prints_one_line_error(checkout):
    (checkout / ".python-version").write_text("3.99\n")
    process = run_setup(checkout)
    assert process.returncode == 1
    (message,) = (process.stdout + process.stderr).splitlines()
    assert "Python 3.99" in message
    assert "install" in message
    assert not (checkout / ".venv").exists()


def test_pip_runs_again_only_when_requirements_change(checkout):
    for args in ((), (), ("dev",), ("dev",)):
        assert run_setup(checkout, *args).returncode == 0
    (checkout / "pyproject.toml").write_text("# edited")
    assert run_setup(checkout, "dev").returncode == 0
    requirements = [call.split()[-1] for call in (checkout / "pip_calls.txt").read_text().splitlines()]
    assert requirements == [".", ".[dev]", ".[dev]"]


def test_environment_of_different_python_version_is_backed_up(checkout):
    (checkout / ".venv").mkdir()
    (checkout / ".venv/pyvenv.cfg").write_text("version = 3.11")
    assert run_setup(checkout).returncode == 0
    assert (checkout / ".venv/bin/python").exists()
    assert [path.read_text() for path in checkout.glob(".venv-previous-*/.venv/pyvenv.cfg")] == ["version = 3.11"]
