"""Fast, differentiable, invariant image descriptors for PyTorch."""

from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

from torchsig.descriptors.backbone import Backbone
from torchsig.descriptors.base import Descriptor
from torchsig.descriptors.concat import Concat
from torchsig.descriptors.hybrid import HybridDescriptor
from torchsig.descriptors.invariant import FourierMellinDescriptor, InvariantSignature
from torchsig.descriptors.moments import MomentDescriptor
from torchsig.descriptors.regions import IntensityDescriptor, ShapeDescriptor
from torchsig.descriptors.signatures import HermiteSignature, RadialSignature
from torchsig.descriptors.texture import HaralickDescriptor, LBPDescriptor
from torchsig.errors import InputError, NotFittedError
from torchsig.heads.base import Head
from torchsig.heads.mlp import MLPHead
from torchsig.heads.rbf import RBFHead
from torchsig.layers.canonical import Canonicalize
from torchsig.layers.codebook import CodebookPool
from torchsig.layers.cooccurrence import CooccurrenceMatrix
from torchsig.layers.fourier import FFTMagnitude
from torchsig.layers.hermite import HermiteTransform
from torchsig.layers.invariants import HermiteInvariants
from torchsig.layers.lbp import LBPHistogram
from torchsig.layers.local import LocalFeatures
from torchsig.layers.moments import QuaternionMoments
from torchsig.layers.polar import LogPolar, MellinMagnitude
from torchsig.layers.pools import CovariancePool
from torchsig.layers.rings import HilbertRingPool
from torchsig.model.checkpoint import load, save
from torchsig.model.classifier import Classifier
from torchsig.model.preprocess import Preprocess
from torchsig.model.serialization import register

if TYPE_CHECKING:
    from torchsig.commands.api_stubs import evaluate, extract, fit, predict, test

    __version__: str
else:

    def __getattr__(name: str) -> Any:
        """Import a command when it is first used, since the commands load Lightning and pandas."""
        if name == "__version__":
            from importlib import metadata

            with suppress(metadata.PackageNotFoundError):
                return metadata.version("torchsig-features")
        if name not in __all__:
            raise AttributeError(f"module 'torchsig' has no attribute {name!r}")
        return getattr(import_module("torchsig.commands.api"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


__all__ = [
    "Backbone",
    "Canonicalize",
    "Classifier",
    "CodebookPool",
    "Concat",
    "CooccurrenceMatrix",
    "CovariancePool",
    "Descriptor",
    "FFTMagnitude",
    "FourierMellinDescriptor",
    "HaralickDescriptor",
    "Head",
    "HermiteInvariants",
    "HermiteSignature",
    "HermiteTransform",
    "HilbertRingPool",
    "HybridDescriptor",
    "InputError",
    "IntensityDescriptor",
    "InvariantSignature",
    "LBPDescriptor",
    "LBPHistogram",
    "LocalFeatures",
    "LogPolar",
    "MLPHead",
    "MellinMagnitude",
    "MomentDescriptor",
    "NotFittedError",
    "Preprocess",
    "QuaternionMoments",
    "RBFHead",
    "RadialSignature",
    "ShapeDescriptor",
    "evaluate",
    "extract",
    "fit",
    "load",
    "predict",
    "register",
    "save",
    "test",
]
