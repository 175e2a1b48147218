"""The descriptors that are used when none is specified."""

from torchsig.descriptors.base import Descriptor
from torchsig.descriptors.hybrid import HybridDescriptor

DEFAULT_DESCRIPTOR = HybridDescriptor


def build_unfitted_descriptor() -> Descriptor:
    """Return the stateless variant of the default descriptor, which ``extract`` uses without a model."""
    return HybridDescriptor(codes=0)
