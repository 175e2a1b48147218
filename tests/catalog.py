"""Small configurations of every public layer and descriptor, for the parametrized property tests."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch.nn import functional as F

import torchsig as ts


def generate_images(count=2, height=40, width=44, seed=0, channels=3):
    """Return ``uint8`` images ``(count, channels, height, width)`` of low-frequency noise plus per-pixel noise."""
    generator = torch.Generator().manual_seed(seed)
    coarse_noise = torch.rand(count, channels, 5, 5, generator=generator)
    pixel_noise = torch.rand(count, channels, height, width, generator=generator)
    return (200 * F.interpolate(coarse_noise, (height, width), mode="bilinear") + 55 * pixel_noise).to(torch.uint8)


def assert_close_to_scale(actual, expected, tolerance=2e-4, check_dtype=True):
    """Assert that the absolute error is at most ``tolerance`` times the largest magnitude in ``expected``."""
    scale = float(expected.detach().abs().max())
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance * scale, check_dtype=check_dtype)


@dataclass(frozen=True)
class ModuleSpec:
    """A named configuration of a layer or descriptor.

    ``has_exact_gradient`` is false if the output is piecewise constant and the backward pass uses a surrogate gradient.
    """

    name: str
    factory: Callable[[], torch.nn.Module]
    has_exact_gradient: bool = True
    requires_fit: bool = False

    def build_module(self):
        """Construct the module with a fixed seed, and fit it if ``requires_fit`` is true."""
        torch.manual_seed(0)
        module = self.factory()
        if self.requires_fit:
            module.fit(generate_images(8, seed=9))
        return module


build_cached_module = cache(ModuleSpec.build_module)

LAYER_SPECS = [
    ModuleSpec("hermite", ts.HermiteTransform),
    ModuleSpec("hermite-learnable", lambda: ts.HermiteTransform(3, 1.2, stride=2, padding=2, learnable=True)),
    ModuleSpec("invariants", lambda: ts.HermiteInvariants([1.5, 3.0], stride=2)),
    ModuleSpec("invariants-learnable", lambda: ts.HermiteInvariants([1.5], learnable=True)),
    ModuleSpec("fft", ts.FFTMagnitude),
    ModuleSpec("log-polar", lambda: ts.LogPolar(12, 10)),
    ModuleSpec("log-polar-learnable", lambda: ts.LogPolar(12, 10, learnable=True)),
    ModuleSpec("mellin", lambda: ts.MellinMagnitude(12, 10)),
    ModuleSpec("rings", lambda: ts.HilbertRingPool(4, order=2)),
    ModuleSpec("rings-learnable", lambda: ts.HilbertRingPool(4, spacing="log", learnable=True)),
    ModuleSpec("lbp", ts.LBPHistogram, has_exact_gradient=False),
    ModuleSpec("lbp-wide", lambda: ts.LBPHistogram(12, 1.5, "fourier"), has_exact_gradient=False),
    ModuleSpec("lbp-soft", lambda: ts.LBPHistogram(soft=True, temperature=0.05, learnable=True)),
    ModuleSpec("lbp-soft-wide", lambda: ts.LBPHistogram(12, 2, "riu2", soft=True, temperature=0.05)),
    ModuleSpec(
        "lbp-windows", lambda: ts.LBPHistogram(mapping="ri", window=8, stride=4, padding=1), has_exact_gradient=False
    ),
    ModuleSpec("cooccurrence", lambda: ts.CooccurrenceMatrix(8, [1, 3]), has_exact_gradient=False),
    ModuleSpec("cooccurrence-soft", lambda: ts.CooccurrenceMatrix(5, soft=True)),
    ModuleSpec("moments", lambda: ts.QuaternionMoments(4, 3)),
    ModuleSpec("moments-zernike", lambda: ts.QuaternionMoments(14, 3, "zernike")),
    ModuleSpec("canonicalize", lambda: ts.Canonicalize(16)),
    ModuleSpec("canonicalize-learnable", lambda: ts.Canonicalize(16, denoise=False, learnable=True)),
    ModuleSpec("local", ts.LocalFeatures),
    ModuleSpec("local-centered", lambda: ts.LocalFeatures(3, centred=True, vignette=True, learnable=True)),
    ModuleSpec("covariance", ts.CovariancePool),
    ModuleSpec("codebook", lambda: ts.CodebookPool(3, 4), requires_fit=True),
    ModuleSpec("codebook-windows", lambda: ts.CodebookPool(3, 4, window=8, learnable=True)),
]
DESCRIPTOR_SPECS = [
    ModuleSpec("hermite-signature", ts.HermiteSignature, has_exact_gradient=False),
    ModuleSpec("radial-signature", ts.RadialSignature, has_exact_gradient=False),
    ModuleSpec("lbp-descriptor", ts.LBPDescriptor, has_exact_gradient=False),
    ModuleSpec("haralick", ts.HaralickDescriptor, has_exact_gradient=False),
    # ShapeDescriptor has no gradient with respect to the image, so it is tested together with a descriptor that has.
    ModuleSpec("regions", lambda: ts.Concat([ts.ShapeDescriptor(), ts.IntensityDescriptor(value_ranges=[[0, 2]])])),
    ModuleSpec("moment-descriptor", ts.MomentDescriptor),
    ModuleSpec("canonical-moments", lambda: ts.MomentDescriptor(4, 4, canonicalize=True)),
    ModuleSpec("fourier-mellin", ts.FourierMellinDescriptor),
    ModuleSpec("invariant-signature", ts.InvariantSignature),
    ModuleSpec("hybrid", ts.HybridDescriptor, requires_fit=True),
    ModuleSpec("concat", lambda: ts.Concat([ts.MomentDescriptor(2, 2), ts.MomentDescriptor(2, 1)])),
]
MODULE_SPECS = LAYER_SPECS + DESCRIPTOR_SPECS
