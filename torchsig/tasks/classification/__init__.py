"""The classification task."""

from torchsig.tasks.classification.task import ClassificationTask

__all__ = ["ClassificationTask"]
