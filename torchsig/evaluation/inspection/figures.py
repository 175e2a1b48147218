"""The figures that ``inspect`` writes: an overview of the transforms, or a prediction with its evidence map."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from torch import Tensor

from torchsig.data.images.preparation import convert_to_preview
from torchsig.data.images.source_image import SourceImage
from torchsig.errors import InputError
from torchsig.evaluation.charts import MUTED_COLOR, PALETTE
from torchsig.evaluation.evidence import apply_descriptor, compute_evidence
from torchsig.evaluation.inspection.layout import draw_panel, truncate_text, write_figure, write_figure_with_header
from torchsig.evaluation.inspection.panels import Panel, Section, build_channel_panels
from torchsig.evaluation.inspection.region_overlay import draw_region_overlay
from torchsig.evaluation.inspection.stages import build_stage_sections
from torchsig.evaluation.inspection.transforms import build_transform_sections
from torchsig.functional.channels import RGB_CHANNEL_NAMES, resolve_channel_names
from torchsig.functional.color import gray
from torchsig.model.classifier import Classifier
from torchsig.option_names import format_option
from torchsig.types import Array

HEADER_HEIGHT_INCHES = 4.6
MAX_PLOTTED_CLASSES = 8
MAX_CLASS_NAME_LENGTH = 28
# The evidence map displays the log-odds per this number of pixels.
EVIDENCE_UNIT_PIXELS = 100
# The overlay is nearly transparent if the total log-odds are below 0.1, which is this value in displayed units.
MIN_TOTAL_EVIDENCE = 10
MAX_EVIDENCE_OPACITY = 0.8


class RegionOverview(NamedTuple):
    """An image with several regions, the predicted class index of each region, and the inspected region's index."""

    source_image: SourceImage
    predicted_indices: Array
    selected_index: int


@torch.no_grad()
def draw_transform_overview(image: Tensor, channel_names: Sequence[str] | None, output_path: Path) -> None:
    """Write a figure of a preprocessed ``image`` ``(C, H, W)`` and the library's transforms of it."""
    channel_panels = build_channel_panels(image, channel_names or resolve_channel_names(len(image)))
    image_section = Section("Image", [Panel("Image", convert_to_preview(image)), *channel_panels])
    write_figure([image_section, *build_transform_sections(image)], image.shape, output_path)


@torch.no_grad()
def draw_prediction(
    classifier: Classifier,
    image: Tensor,
    mask: Tensor | None,
    output_path: Path,
    overview: RegionOverview | None = None,
) -> None:
    """Write a figure of the class probabilities, the evidence map and the descriptor's stages for an image.

    Args:
        classifier: A trained model.
        image: A preprocessed image ``(C, H, W)``.
        mask: The region of interest ``(1, H, W)``, or None.
        output_path: The file to write.
        overview: The source image to add to the header, if ``image`` is a tile or an object.
    """
    logits, is_out_of_distribution = classifier.head.judge(apply_descriptor(classifier.descriptor, image[None], mask))
    if not logits.isfinite().all():
        raise InputError("The model's features for image contain NaN or infinite values.")
    evidence = compute_evidence(classifier, image, mask, int(logits.argmax()))

    sections = build_stage_sections(classifier, image, mask, evidence)
    channel_names = classifier.preprocess.channels or resolve_channel_names(len(image))
    if len(image) > 1 and list(channel_names) != RGB_CHANNEL_NAMES:
        sections.insert(0, Section("Channels", build_channel_panels(image, channel_names)))

    with write_figure_with_header(sections, image.shape, HEADER_HEIGHT_INCHES, output_path) as header:
        if overview is None:
            input_axes, evidence_axes, probability_axes = header.subplots(1, 3)
        else:
            overview_axes, input_axes, evidence_axes, probability_axes = header.subplots(1, 4)
            _draw_region_overview(overview_axes, overview, classifier.classes)
        preview = convert_to_preview(image)
        height, width = image.shape[1:]
        draw_panel(input_axes, Panel(f"Model input, {width}×{height}", preview))
        _draw_evidence_map(evidence_axes, gray(preview)[0], evidence.heatmap)
        if mask is not None and not mask.all():
            for axes in (input_axes, evidence_axes):
                axes.contour(mask[0].numpy(), [0.5], colors="gold", linewidths=1)
        _draw_probabilities(probability_axes, logits[0].softmax(0), classifier.classes, bool(is_out_of_distribution))


@torch.no_grad()
def draw_regions(
    classifier: Classifier, source_image: SourceImage, region: int | Sequence[int] | None, output_path: Path
) -> None:
    """Write the figure of ``draw_prediction`` for an object or a tile, with the predicted class of every region.

    Args:
        classifier: A trained model.
        source_image: The image and its objects or tiles.
        region: An object's ID, or the ``[x, y]`` of a tile's top left corner. None selects the most confident region
            of the least frequent predicted class.
        output_path: The file to write.
    """
    if len(source_image.boxes) == 0:
        raise InputError(
            f"{format_option('data.objects')} requires at least one object, got a label image with no objects."
        )
    stacks = source_image.crop_all_regions()
    logit_batches = []
    for stack in stacks.stacks:
        features = classifier.descriptor(*stack.arguments)
        logit_batches.append(classifier.head.judge(features).logits)
    # The stacks are sorted by region size, so restore the order of the regions.
    region_logits = torch.cat(logit_batches)[np.argsort(stacks.positions)]
    top_classes = region_logits.log_softmax(1).max(1)
    predicted_indices = top_classes.indices.numpy()

    if region is None:
        class_frequencies = np.bincount(predicted_indices)[predicted_indices]
        log_confidences = top_classes.values.numpy()
        ranked_indices = np.lexsort((-log_confidences, class_frequencies))
        selected_index = int(ranked_indices[0])
    else:
        selected_index = _find_region_index(source_image, region)
    image, region_mask = source_image.crop_region(selected_index)
    overview = RegionOverview(source_image, predicted_indices, selected_index)
    draw_prediction(classifier, image, region_mask, output_path, overview)


def _find_region_index(source_image: SourceImage, region: int | Sequence[int]) -> int:
    if source_image.preprocess.regions == "objects":
        valid_regions = source_image.boxes.ids.tolist()
        expected = "an object's ID"
    else:
        valid_regions = [[left, top] for top, left in source_image.boxes.corners.tolist()]
        expected = "the [x,y] of a tile's top left corner"
    if region not in valid_regions:
        example = str(valid_regions[-1]).replace(" ", "")
        raise InputError(f"--region must be {expected}, such as {example}, got {region}.")
    return int(valid_regions.index(region))


def _draw_region_overview(axes: Axes, overview: RegionOverview, classes: Sequence[str]) -> None:
    source_image, predicted_indices, selected_index = overview
    class_names = [truncate_text(name, MAX_CLASS_NAME_LENGTH) for name in classes]
    legend = draw_region_overlay(axes, source_image, predicted_indices, class_names)
    axes.legend(legend.handles, legend.labels, loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2, frameon=False)

    top, left = source_image.boxes.corners[selected_index]
    height, width = source_image.boxes.sizes[selected_index]
    axes.add_artist(Rectangle((left, top), width, height, fill=False, color="gold", linewidth=1.5))
    if source_image.preprocess.regions == "objects":
        region_name = f"Object {source_image.boxes.ids[selected_index]}"
    else:
        region_name = f"Tile [{left},{top}]"
    axes.set(title=f"{region_name}, of {len(predicted_indices):,}", xticks=[], yticks=[])


def _draw_evidence_map(axes: Axes, gray_image: Tensor, heatmap: Tensor | None) -> None:
    title = "Too small for an evidence map" if heatmap is None else "Evidence map"
    draw_panel(axes, Panel(title, gray_image, "gray", (0, 1)))
    if heatmap is None:
        return
    heatmap = EVIDENCE_UNIT_PIXELS * heatmap
    limit = max(MIN_TOTAL_EVIDENCE / heatmap.numel(), float(heatmap.abs().max()))
    opacity = (2 * heatmap.abs() / limit).clamp(max=MAX_EVIDENCE_OPACITY).numpy()
    overlay = axes.imshow(heatmap.numpy(), cmap="bwr", vmin=-limit, vmax=limit, alpha=opacity)
    colorbar_axes = axes.inset_axes((1.04, 0, 0.05, 1))
    axes.figure.colorbar(overlay, colorbar_axes, label=f"against ← log-odds per {EVIDENCE_UNIT_PIXELS} pixels → for")


def _draw_probabilities(
    axes: Axes, probabilities: Tensor, classes: Sequence[str], is_out_of_distribution: bool
) -> None:
    top_indices = probabilities.argsort(descending=True, stable=True)[:MAX_PLOTTED_CLASSES].tolist()
    top_probabilities = probabilities[top_indices].tolist()
    names = [truncate_text(classes[index], MAX_CLASS_NAME_LENGTH) for index in top_indices]
    colors = [PALETTE[0] if rank == 0 else MUTED_COLOR for rank in range(len(names))]
    labels = [f"{probability:.1%}  {name}" for probability, name in zip(top_probabilities, names, strict=True)]
    bars = axes.barh(range(len(names)), top_probabilities, color=colors)
    axes.bar_label(bars, labels, padding=5)
    axes.set(xlim=(0, 1.7), ylim=(MAX_PLOTTED_CLASSES + 0.5, -0.5))
    axes.set_axis_off()
    axes.set_title(f"Prediction: {names[0]}", loc="left", fontsize=14)

    note = "A research tool, not a medical device."
    if is_out_of_distribution:
        note = f"The image is outside the training distribution.\n{note}"
    axes.text(0, MAX_PLOTTED_CLASSES + 0.5, note, color="dimgray", fontsize=9)
