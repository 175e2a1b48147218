from pathlib import Path

import pytest

from torchsig.data.files import find_images
from torchsig.data.tables.reader import read_sample_table


@pytest.fixture
def build_test_samples(tmp_path):
    """Return a function that creates empty image files and builds their samples.

    ``image_names`` is separated by spaces. A table is a path, or CSV text in which ``|`` ends a line.
    """

    def write_table(table, file_name):
        if table is None or isinstance(table, Path):
            return table
        path = tmp_path / file_name
        path.write_text(table.replace("|", "\n"), encoding="utf-8")
        return path

    def build_table_from_names(image_names, labels=None, metadata=None, root="images", **table_options):
        for name in image_names.split():
            path = tmp_path / "images" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        return read_sample_table(
            find_images(tmp_path / root),
            write_table(labels, "labels.csv"),
            metadata=write_table(metadata, "metadata.csv"),
            **table_options,
        )

    return build_table_from_names
