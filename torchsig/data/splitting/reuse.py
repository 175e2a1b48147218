"""Reusing the folds of an earlier run, so that two runs are scored on the same samples."""

from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from torchsig.data.notes import MAX_LISTED_NAMES, format_list_note, format_truncated_list
from torchsig.data.samples import SampleTable
from torchsig.data.splitting.protocols import SplitPlan, create_fold
from torchsig.data.splitting.provenance import compute_sample_keys, read_held_out_keys
from torchsig.errors import InputError
from torchsig.model.checkpoint import read_records
from torchsig.option_names import format_option
from torchsig.types import Array


class _TestRows(NamedTuple):
    """The rows that an earlier run scored. ``keys`` has their pixel keys, or is None without a model from ``fit``."""

    image_names: Array
    fold_numbers: Array
    keys: Array | None


def plan_reused_folds(samples: SampleTable, reused_run: Any) -> SplitPlan:
    """Return folds with the test rows of ``reused_run``. The training rows of a fold are all other groups.

    A row is matched by its pixel key if ``reused_run`` recorded keys, and otherwise by its image name.

    Args:
        samples: The table to split. Its targets and groups may differ from those of the earlier run.
        reused_run: A ``Run``, its directory, or its held_out.csv as a path or a DataFrame.
    """
    if samples.predefined_splits:
        raise InputError(f"This data has a predefined split, so {format_option('data.reuse_folds')} does not apply.")
    earlier_rows = _read_test_rows(reused_run)
    earlier_ids, current_ids = _identify_rows(earlier_rows, samples)
    folds = []
    for fold_number in np.unique(earlier_rows.fold_numbers):
        is_in_fold = earlier_rows.fold_numbers == fold_number
        test_indices = np.flatnonzero(np.isin(current_ids, earlier_ids[is_in_fold]))
        if not len(test_indices):
            raise InputError(
                f"None of the images of fold {fold_number} in {format_option('data.reuse_folds')} is in the current "
                f"data: {format_truncated_list(earlier_rows.image_names[is_in_fold].tolist())}. "
                "Pass the images of the reused run."
            )
        training_indices = np.flatnonzero(~np.isin(samples.groups, samples.groups[test_indices]))
        if missing_strata := set(samples.strata) - {samples.strata[index] for index in training_indices}:
            raise InputError(
                f"Fold {fold_number} of {format_option('data.reuse_folds')} leaves no training images of "
                f"{format_truncated_list(sorted(missing_strata))}. Omit the option to draw new folds."
            )
        folds.append(create_fold(training_indices, test_indices, samples.groups))
    missing_names = np.unique(earlier_rows.image_names[~np.isin(earlier_ids, current_ids)]).tolist()
    notes = format_list_note("Images of the reused folds that are missing or changed", missing_names)
    tested_samples = samples.select_rows(np.flatnonzero(np.isin(current_ids, earlier_ids)))
    description = (
        f"The folds of an earlier run ({len(folds)}), which score {tested_samples.format_size()} of "
        f"{samples.format_size()}. {samples.format_grouping()}"
    )
    return SplitPlan("reused", folds, description, notes)


def _identify_rows(earlier_rows: _TestRows, samples: SampleTable) -> tuple[Array, Array]:
    """Return the join keys of ``earlier_rows`` and ``samples``: content keys if any match, otherwise names."""
    current_names = np.array([file.name for file in samples.files])
    if earlier_rows.keys is not None:
        current_keys = np.array(compute_sample_keys(samples))
        # Content keys depend on the image size and region, so they can all differ between runs.
        if np.isin(earlier_rows.keys, current_keys).any():
            return earlier_rows.keys, current_keys
    has_positional_names = all(file.array is not None and file.name.isdecimal() for file in samples.files)
    if has_positional_names and not np.isin(earlier_rows.image_names, current_names).all():
        raise InputError(
            f"Images in a sequence are named by position, and {format_option('data.reuse_folds')} has positions that "
            f"are missing from the {len(set(current_names)):,} current images. Pass the same sequence, or pass both "
            "runs a dict of images by name."
        )
    return earlier_rows.image_names, current_names


def _read_test_rows(reused_run: Any) -> _TestRows:
    from torchsig.data.feature_files import read_output_csv

    if isinstance(reused_run, str | PathLike):
        path = Path(reused_run).expanduser()
        table_path = path / "held_out.csv" if path.is_dir() else path
        try:
            table = read_output_csv(table_path)
        except (OSError, ValueError) as error:
            raise InputError(
                f"{format_option('data.reuse_folds')}: cannot read {table_path} as a held_out.csv: {error}"
            ) from error
        records = read_records(path / "model.ckpt") if (path / "model.ckpt").is_file() else {}
    else:
        table = getattr(reused_run, "held_out", reused_run)
        records = getattr(getattr(reused_run, "model", None), "records", {})
    if not {"image", "fold"} <= set(getattr(table, "columns", ())) or table["fold"].dtype.kind != "i":
        raise InputError(
            f"{format_option('data.reuse_folds')} must be a run, or a table with the columns image and fold "
            f"(integers), got a {type(table).__name__} with the columns "
            f"{list(getattr(table, 'columns', ()))[:MAX_LISTED_NAMES]}."
        )
    if "model" in table and table["model"].astype(str).str.startswith("LEAKING").any():
        raise InputError(
            f"{format_option('data.reuse_folds')} does not support the protocol paper, whose folds split "
            "augmented views."
        )
    keys = read_held_out_keys(records if isinstance(records, dict) else {})
    image_names = np.array([str(name) for name in table["image"]])
    return _TestRows(image_names, table["fold"].to_numpy(), keys if len(keys) == len(table) else None)
