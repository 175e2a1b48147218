"""Matching labels to a trained model's classes after a spreadsheet changed their spelling."""

from collections import defaultdict
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

from torchsig.data.notes import format_list_note
from torchsig.data.samples import SampleTable
from torchsig.data.tables.cells import parse_boolean
from torchsig.data.tables.label_checks import normalize_label


def match_model_classes(samples: SampleTable, model_classes: Collection[str]) -> SampleTable:
    """Replace each unknown label, such as ``WAHR`` or ``0,5``, by the only class with an equal value."""
    labels = set(samples.declared_classes)
    classes_by_value = defaultdict(list)
    for class_name in set(model_classes) - labels:
        classes_by_value[_parse_label_value(class_name)].append(class_name)
    candidates = {label: classes_by_value[_parse_label_value(label)] for label in labels - set(model_classes)}
    replacements = {label: class_names[0] for label, class_names in candidates.items() if len(class_names) == 1}
    if not replacements:
        return samples

    def replace_label(label: str) -> str:
        return replacements.get(label, label)

    descriptions = [f"{label} as {class_name}" for label, class_name in sorted(replacements.items())]
    return replace(
        samples,
        targets=[replace_label(label) for label in samples.targets],
        declared_classes=list(dict.fromkeys(map(replace_label, samples.declared_classes))),
        object_targets=[
            {object_id: replace_label(label) for object_id, label in labels_by_id.items()}
            for labels_by_id in samples.object_targets
        ],
    ).append_notes(format_list_note("Labels read as the model's classes", descriptions))


def _parse_label_value(label: str) -> str | float:
    """Return the number or the boolean literal that ``label`` denotes, or else its normalized text."""
    key = normalize_label(label)
    with suppress(ValueError):
        return float(key.replace(",", "."))
    flag = parse_boolean(key) if len(key) > 1 else None
    return key if flag is None else str(flag)
