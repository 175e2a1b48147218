"""``Run``, the result of a command that scores."""

import html
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pandas as pd

from torchsig.data.feature_files import OutputTable
from torchsig.evaluation.report import Report
from torchsig.model.classifier import Classifier
from torchsig.tasks import Task


@dataclass(frozen=True)
class Run:
    """The result of ``fit``, ``evaluate`` and ``test``. ``repr`` is a summary, and a notebook displays the report.

    Attributes:
        model: The trained ``Classifier`` from ``fit``, and otherwise None.
        report: The contents of the report.
        task: The task that scored the predictions.
        held_out_table: ``held_out`` in the form that is written to a file.
    """

    model: Classifier | None
    report: Report
    task: Task
    held_out_table: OutputTable

    @cached_property
    def scores(self) -> dict[str, Any]:
        """The contents of metrics.json."""
        report = self.report
        main_result, *compared_results = report.results
        scores = main_result.scores | {
            "model": main_result.name,
            "leaking": report.is_leaking,
            "split": report.split_description,
            "trained_on": report.training_description,
        }
        if report.preprocess:
            scores |= {"preparation": report.preprocess.summary, "preprocess": report.preprocess.options}
        label_conflicts = [
            {"images": list(pair.images), "labels": list(pair.labels)}
            for pair in report.duplicates
            if pair.has_label_conflict
        ]
        return scores | {
            "copies": {"images": len(report.duplicates), "labels_disagree": label_conflicts},
            "notes": report.notes,
            "compared": {result.name: result.scores for result in compared_results},
        }

    @cached_property
    def held_out(self) -> pd.DataFrame:
        """The contents of held_out.csv: the fold, group, label and probabilities of each scored image."""
        return self.held_out_table.build_frame()

    def __repr__(self) -> str:
        report = self.report
        lines = [report.split_description, report.training_description]
        for result in report.results:
            name = format_result_name(result.name, report.is_leaking)
            lines.append(f"{name}: {self.task.format_scores(result.scores, report.unit)}")
        return "\n".join(line for line in lines if line)

    def _repr_html_(self) -> str:
        page = html.escape(self.task.render_report(self.report))
        return f'<iframe sandbox srcdoc="{page}" style="width: 100%; height: 900px; border: 0"></iframe>'


def format_result_name(model_name: str, is_leaking: bool) -> str:
    """Return ``model_name``, marked if its score comes from the leaking protocol."""
    return f"LEAKING {model_name}" if is_leaking else model_name
