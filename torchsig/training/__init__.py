"""A LightningModule and a LightningDataModule for any Trainer, and the fitting stages of the commands."""

from torchsig.training.datamodule import ImageData
from torchsig.training.module import ImageModel

__all__ = ["ImageData", "ImageModel"]
