"""Panels with the intermediate results of a classifier's descriptor."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from torchsig.descriptors.backbone import Backbone
from torchsig.descriptors.base import Descriptor
from torchsig.descriptors.concat import get_descriptor_parts
from torchsig.descriptors.invariant import CANONICAL_EXTENT, CANONICAL_SIZE, FourierMellinDescriptor, InvariantSignature
from torchsig.descriptors.moments import MomentDescriptor
from torchsig.descriptors.pooled import PooledDescriptor
from torchsig.descriptors.signatures import HermiteSignature
from torchsig.descriptors.texture import HaralickDescriptor, LBPDescriptor
from torchsig.evaluation.evidence import Evidence, LocalEvidence, apply_descriptor, is_pooled_descriptor
from torchsig.evaluation.inspection.panels import Panel, Section, build_reconstruction_panel, build_signed_panel
from torchsig.functional.canonical import center_and_scale_object, subtract_background
from torchsig.functional.color import gray
from torchsig.functional.lbp import lbp_labels
from torchsig.functional.masks import fill_background
from torchsig.functional.primitives.sampling import apply_taps
from torchsig.functional.signature import build_spectrum_taps, compute_channel_spectra
from torchsig.functional.tensors import as_float
from torchsig.layers.fourier import FFTMagnitude
from torchsig.layers.hermite import HermiteTransform
from torchsig.model.classifier import Classifier

MAX_PANELS_PER_SECTION = 70
MAX_LOCAL_FEATURE_PANELS = 9
MAX_PANELS_PER_LAYER = 4
# `compute_channel_spectra` multiplies the gray channel by this factor.
GRAY_SPECTRUM_SCALE = 1000


def build_stage_sections(
    classifier: Classifier, image: Tensor, mask: Tensor | None, evidence: Evidence
) -> list[Section]:
    """Build a section for each part of the descriptor, whose last panel shows the standardized features.

    Args:
        classifier: A trained model.
        image: A preprocessed image ``(C, H, W)``.
        mask: The region of interest ``(1, H, W)``, or None.
        evidence: The result of ``compute_evidence`` for the same arguments.
    """
    parts = get_descriptor_parts(classifier.descriptor)
    part_sizes = [len(features) for features in evidence.part_features]
    standardized_features = classifier.head.standardise(torch.cat(evidence.part_features)).split(part_sizes)

    sections = []
    for part, local_evidence, features in zip(parts, evidence.local_evidence, standardized_features, strict=True):
        if local_evidence is not None and is_pooled_descriptor(part):
            title = "Local features with the largest attribution"
            if part.local.zoom != 1:
                title += f", at zoom {part.local.zoom:g}"
            panels = _build_local_feature_panels(part, local_evidence)
        else:
            title = type(part).__name__
            panels = _build_descriptor_panels(part, image, mask)
        feature_panel = Panel(f"{len(features):,} standardized features", features)
        sections.append(Section(title, [*panels[: MAX_PANELS_PER_SECTION - 1], feature_panel]))
    return sections


def _build_local_feature_panels(descriptor: PooledDescriptor, evidence: LocalEvidence) -> list[Panel]:
    """Build panels for the pooled local features with the largest total absolute attribution."""
    feature_names = descriptor.local.feature_names
    pooled_names = {name for block in descriptor.parts for name in block.inputs}
    sorted_indices = evidence.log_odds.abs().sum((1, 2)).argsort(descending=True, stable=True).tolist()
    pooled_indices = [index for index in sorted_indices if feature_names[index] in pooled_names]
    maps = evidence.maps.where(evidence.coverage > evidence.coverage.max() / 10, torch.nan)
    return [Panel(feature_names[index], maps[index], "viridis") for index in pooled_indices[:MAX_LOCAL_FEATURE_PANELS]]


def _build_descriptor_panels(descriptor: Descriptor, image: Tensor, mask: Tensor | None) -> list[Panel]:
    # The key is the `describe` method, because a subclass that overrides it has different stages.
    builders: dict[Any, Callable[[Any, Tensor, Tensor | None], list[Panel]]] = {
        HermiteSignature.describe: _build_signature_panels,
        MomentDescriptor.describe: _build_moment_panels,
        FourierMellinDescriptor.describe: _build_foreground_panels,
        InvariantSignature.describe: _build_foreground_panels,
        LBPDescriptor.describe: _build_lbp_panels,
        HaralickDescriptor.describe: _build_cooccurrence_panels,
        Backbone.describe: _build_backbone_panels,
    }
    build_panels = builders.get(type(descriptor).describe, _build_layer_output_panels)
    return build_panels(descriptor, image, mask)


def _build_signature_panels(descriptor: HermiteSignature, image: Tensor, mask: Tensor | None) -> list[Panel]:
    """Build the panels of the gray channel. The red, green and blue channels have the same stages."""
    rgb_image = as_float(fill_background(descriptor.checked(image), mask))
    height, width = rgb_image.shape[1:]
    gray_image = gray(rgb_image)
    sigma = descriptor.filter_scale

    panels = []
    filtered_image = gray_image
    if sigma is not None:
        filtered_image = HermiteTransform([(1, 1)], sigma)(gray_image)
        panels.append(build_signed_panel("Gray: Hermite response (1, 1)", filtered_image[0]))
    spectrum = FFTMagnitude()(filtered_image - filtered_image.mean())
    channel_spectra = compute_channel_spectra(rgb_image[None])
    log_polar_spectra = apply_taps(channel_spectra, build_spectrum_taps, height, width, sigma)[0]
    # The gray channel is the last channel.
    log_polar_spectrum = log_polar_spectra[-1:] / GRAY_SPECTRUM_SCALE
    return [
        *panels,
        Panel("Gray: spectrum (log)", spectrum[0].log1p()),
        Panel("Gray: log-polar (log)", log_polar_spectrum[0].log1p()),
        Panel("Gray: Fourier–Mellin (log)", FFTMagnitude()(log_polar_spectrum)[0].log1p()),
        Panel("Gray: LBP codes (u2)", _mask_lbp_codes(lbp_labels(gray_image)[0], mask), "viridis"),
    ]


def _build_moment_panels(descriptor: MomentDescriptor, image: Tensor, mask: Tensor | None) -> list[Panel]:
    image = descriptor.checked(image)
    if not descriptor.canonicalize:
        return [build_reconstruction_panel(descriptor.moments, image, mask)]
    canonical_image = descriptor.canonicalize(image, mask)
    return [
        Panel("Centered and scaled", canonical_image),
        build_reconstruction_panel(descriptor.moments, canonical_image),
    ]


def _build_foreground_panels(descriptor: Descriptor, image: Tensor, mask: Tensor | None) -> list[Panel]:
    denoise = descriptor.options.get("denoise", True)
    masks = None if mask is None else mask[None]
    foreground = subtract_background(descriptor.checked(image)[None], denoise, masks)[0]
    panels = [
        Panel("After background subtraction", foreground[0].abs()),
        Panel("Spectrum (log)", FFTMagnitude()(foreground)[0].norm(dim=0).log1p()),
    ]
    if isinstance(descriptor, InvariantSignature):
        canonical_images = center_and_scale_object(foreground, CANONICAL_SIZE, CANONICAL_EXTENT)
        panels.append(Panel("Centered and scaled", canonical_images[0].abs()))
    return panels


def _build_lbp_panels(descriptor: LBPDescriptor, image: Tensor, mask: Tensor | None) -> list[Panel]:
    histogram = descriptor.histogram
    channel_codes = lbp_labels(descriptor.checked(image), histogram.points, histogram.radius, histogram.mapping)
    return [
        Panel(f"{name}: LBP codes", _mask_lbp_codes(codes, mask), "viridis")
        for name, codes in zip(descriptor.channels, channel_codes, strict=True)
    ]


def _build_cooccurrence_panels(descriptor: HaralickDescriptor, image: Tensor, mask: Tensor | None) -> list[Panel]:
    mean_matrices = descriptor.compute_matrices(descriptor.checked(image), mask).mean((1, 2))
    return [
        Panel(f"{name}: mean co-occurrence (sqrt)", matrix.sqrt())
        for name, matrix in zip(descriptor.channels, mean_matrices, strict=True)
    ]


def _build_backbone_panels(descriptor: Backbone, image: Tensor, mask: Tensor | None) -> list[Panel]:
    size = descriptor.image_size
    filled_image = as_float(fill_background(descriptor.checked(image), mask))
    resized_image = interpolate(filled_image[None], size, mode="bilinear", antialias=True)[0]
    return [Panel(f"Resized to {size}×{size}", resized_image)]


def _build_layer_output_panels(descriptor: Descriptor, image: Tensor, mask: Tensor | None) -> list[Panel]:
    """Build panels for the leading output maps of each submodule that runs in a forward pass."""
    layer_names = {layer: name for name, layer in descriptor.named_modules() if name}
    layer_outputs: dict[nn.Module, Any] = {}

    def record_output(layer: nn.Module, _inputs: Any, output: Any) -> None:
        layer_outputs[layer] = output

    with ExitStack() as hook_handles:
        for layer in layer_names:
            hook_handles.enter_context(layer.register_forward_hook(record_output))
        apply_descriptor(descriptor, image[None], mask)

    panels = []
    for layer, output in layer_outputs.items():
        if isinstance(output, Tensor) and output.ndim >= 4 and not output.is_complex():
            for index, feature_map in enumerate(output.flatten(0, -3)[:MAX_PANELS_PER_LAYER]):
                panels.append(Panel(f"{layer_names[layer]}: map {index}", feature_map, "viridis"))
    return panels


def _mask_lbp_codes(codes: Tensor, mask: Tensor | None) -> Tensor:
    """Set ``codes`` to NaN outside ``mask``, which is larger than ``codes`` by the LBP margin."""
    if mask is None:
        return codes
    margin = (mask.shape[1] - len(codes)) // 2
    cropped_mask = mask[0, margin:-margin, margin:-margin]
    return codes.float().where(cropped_mask > 0, torch.nan)
