"""The contents of an evaluation report, and the HTML sections that every task's report has."""

import base64
import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from PIL import Image, ImageOps

from torchsig.data.duplicates.search import DuplicatePair
from torchsig.evaluation.charts import MUTED_COLOR, LineChart, build_training_chart
from torchsig.evaluation.curves import Curve
from torchsig.model.preprocess import Preprocess

MAX_GALLERY_PAIRS = 6
MAX_LISTED_CONFLICTS = 200
THUMBNAIL_SIZE = 224


@dataclass(frozen=True)
class Result:
    """The evaluation of a model.

    Args:
        name: The model's name.
        predictions: The out-of-sample predictions, in the type that the task defines.
        scores: The JSON-serializable metrics of ``predictions``.
        curves: The training curves, if any.
    """

    name: str
    predictions: Any
    scores: dict[str, Any]
    curves: list[Curve]


@dataclass(frozen=True)
class Report:
    """The contents of a report.

    Args:
        title: The heading of the page.
        results: A result for each model. ``results[0]`` is shown in full, and the others in a comparison table.
        split_description: Sentences that describe how the images were split.
        training_description: Sentences that describe the saved model's training images. It is empty if no model was
            saved.
        notes: Further sentences that affect the interpretation of the scores.
        is_leaking: Whether versions of the same image were in both the training split and the test split.
        load_thumbnail: A function that loads the thumbnail for an image name.
        preprocess: The preprocessing of the images.
        duplicates: A pair for each image that duplicates another image.
    """

    title: str
    results: list[Result]
    split_description: str
    training_description: str
    notes: list[str]
    is_leaking: bool
    load_thumbnail: Callable[[str], Image.Image]
    preprocess: Preprocess | None = None
    duplicates: list[DuplicatePair] = field(default_factory=list)

    @property
    def unit(self) -> str:
        """The plural noun for the scored samples: ``images``, ``objects`` or ``tiles``."""
        return self.preprocess.unit if self.preprocess else "images"


class DuplicateExample(NamedTuple):
    """A pair in the gallery of duplicates, and the data URL of each thumbnail."""

    pair: DuplicatePair
    thumbnail_urls: list[str]


def render_report_template(report: Report, package: str, template_name: str, variables: Mapping[str, Any]) -> str:
    """Render a task's report as a self-contained HTML page, which needs no script and no network access.

    Args:
        report: The contents of the report.
        package: The task's package, which has a ``templates`` directory.
        template_name: A template in that directory that extends ``report.html``.
        variables: The variables that the task's template uses in addition to ``report``.
    """
    conflicting_pairs = [pair for pair in report.duplicates if pair.has_label_conflict]
    duplicate_examples = []
    for pair in _select_gallery_pairs(report.duplicates):
        thumbnail_urls = [encode_thumbnail(report.load_thumbnail(name)) for name in pair.images]
        duplicate_examples.append(DuplicateExample(pair, thumbnail_urls))

    template = _create_environment(package).get_template(template_name)
    return template.render(
        variables,
        report=report,
        training_charts=[build_training_chart(curve) for curve in report.results[0].curves],
        duplicate_examples=duplicate_examples,
        conflicting_pairs=conflicting_pairs,
        max_listed_conflicts=MAX_LISTED_CONFLICTS,
    )


def encode_thumbnail(image: Image.Image) -> str:
    """Resize ``image`` to fit a square of ``THUMBNAIL_SIZE`` pixels, and return it as a JPEG data URL."""
    buffer = io.BytesIO()
    thumbnail = ImageOps.contain(image.convert("RGB"), (THUMBNAIL_SIZE, THUMBNAIL_SIZE))
    thumbnail.save(buffer, "JPEG", quality=85)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode("ascii")


def _create_environment(package: str) -> Environment:
    """Create the Jinja environment for a single page, with the shared templates and those of ``package``."""
    # Import matplotlib's SVG backend only when a page is rendered.
    from torchsig.evaluation.chart_svg import render_chart_svg

    chart_indices = count()

    def render_svg(chart: LineChart) -> str:
        return render_chart_svg(chart, id_prefix=f"chart{next(chart_indices)}")

    environment = Environment(
        loader=ChoiceLoader([PackageLoader("torchsig.evaluation"), PackageLoader(package)]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(MUTED_COLOR=MUTED_COLOR, render_svg=render_svg, zip=zip)
    environment.filters["format_integer"] = "{:,}".format
    return environment


def _select_gallery_pairs(pairs: list[DuplicatePair]) -> list[DuplicatePair]:
    """Select up to ``MAX_GALLERY_PAIRS`` pairs, reserving half of that number for label conflicts."""
    conflicting_pairs = [pair for pair in pairs if pair.has_label_conflict]
    consistent_pairs = [pair for pair in pairs if not pair.has_label_conflict]
    max_conflict_count = max(MAX_GALLERY_PAIRS // 2, MAX_GALLERY_PAIRS - len(consistent_pairs))
    selected_pairs = conflicting_pairs[:max_conflict_count]
    # The pairs are sorted by distance, so evenly spaced indices show the range of similarity that counts as duplicate.
    sample_count = min(MAX_GALLERY_PAIRS - len(selected_pairs), len(consistent_pairs))
    sample_indices = np.linspace(0, len(consistent_pairs) - 1, sample_count, dtype=int)
    return selected_pairs + [consistent_pairs[index] for index in sample_indices]
