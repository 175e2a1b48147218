"""Deterministic figure output, so that an identical rerun creates no backup file."""

from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from torchsig.outputs.files import publish_file

FIGURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".pdf", ".svg")
_METADATA_WITHOUT_TIMESTAMP: dict[str, Any] = {".pdf": {"CreationDate": None}, ".svg": {"Date": None}}


def save_figure(figure: Figure, path: Path) -> None:
    """Write ``figure`` to ``path`` atomically. The suffix of ``path`` selects the file format."""
    # Without a salt, the IDs in an SVG file are random.
    with publish_file(path) as temporary_path, matplotlib.rc_context({"svg.hashsalt": "torchsig"}):
        figure.savefig(temporary_path, metadata=_METADATA_WITHOUT_TIMESTAMP.get(path.suffix.lower()))
