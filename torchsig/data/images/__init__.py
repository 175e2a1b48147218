"""Converting decoded images to a model's channels, value range and size, and cropping their regions."""

from torchsig.data.images.reading import read_image

__all__ = ["read_image"]
