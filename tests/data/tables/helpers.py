"""Helpers for the tests of label tables."""

from pathlib import Path

from torchsig.data.files import ImageFile


def make_image_files(*names):
    """Return image files with the paths ``names``, which need not exist."""
    return [ImageFile(name, Path(name)) for name in names]


def get_labels_by_name(samples):
    return {file.name: label for file, label in zip(samples.files, samples.targets, strict=True)}
