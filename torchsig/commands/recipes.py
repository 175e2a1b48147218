"""The recipes, which are config files that the package includes."""

import re
from os import PathLike
from pathlib import Path


def list_recipes() -> dict[str, Path]:
    """Return the path of each recipe by name. ``configs/`` is in the installed package, or in the repository root."""
    package_directory = Path(__file__).parents[1]
    directory = package_directory / "configs"
    if not directory.is_dir():
        directory = package_directory.parent / "configs"
    return {path.stem: path for path in sorted(directory.glob("*.yaml"))}


def resolve_config_path(name: str | PathLike[str]) -> Path:
    """Return the path ``name`` if the file exists, else the recipe that matches ``NAME`` or ``configs/NAME.yaml``."""
    path = Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return path
    return list_recipes().get(re.sub(r"^configs/|\.yaml$", "", path.as_posix()), path)
