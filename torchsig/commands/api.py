"""The commands as Python functions."""

from concurrent.futures import Executor
from os import PathLike
from typing import Any, Literal

import pandas as pd

from torchsig.commands.config import read_config_options
from torchsig.commands.fitting import run_evaluate, run_fit
from torchsig.commands.inference import run_extract, run_predict
from torchsig.commands.options import Command, CommandOptions
from torchsig.commands.runs import Run
from torchsig.commands.signatures import declare_options
from torchsig.commands.testing import run_test
from torchsig.errors import InputError
from torchsig.model.classifier import Classifier
from torchsig.training import ImageModel
from torchsig.training.datamodule import PathOrData

FilePath = str | PathLike[str]
ModelSource = Classifier | ImageModel | Run | str | PathLike[str]


@declare_options("fit")
def fit(
    root: PathOrData | None = None,
    labels: PathOrData | None = None,
    *,
    output: FilePath | None = None,
    ckpt_path: FilePath | None = None,
    config: FilePath | None = None,
    **options: Any,
) -> Run:
    """Train a model, and estimate its scores on held-out images, by a holdout split or by cross-validation.

    Args:
        root: The images: a directory, a glob, an archive, a manifest or paths, each local or at a URL. Or arrays or
            tensors, in a sequence or in a dict by name.
        labels: A table's path, a DataFrame, or a class for each image. If None, each directory is a class.
        output: The directory for the model, the scores and the report. If None, no files are written.
        ckpt_path: The last.ckpt of an interrupted run, from which training resumes.
        config: The name of a recipe, or a YAML file as on the command line. The other arguments override it.
        **options: Generated.

    Returns:
        The ``Run``, with the ``model``, its ``scores`` and the ``held_out`` predictions.
    """
    return run_fit(_resolve_options("fit", config, options, root=root, labels=labels), output, ckpt_path)


@declare_options("evaluate")
def evaluate(
    root: PathOrData | None = None,
    labels: PathOrData | None = None,
    *,
    output: FilePath | None = None,
    config: FilePath | None = None,
    **options: Any,
) -> Run:
    """Cross-validate ``descriptor`` with ``head`` and with each model in ``compare``, on the same splits.

    Args:
        root: The images: a directory, a glob, an archive, a manifest or paths, each local or at a URL. Or arrays or
            tensors, in a sequence or in a dict by name.
        labels: A table's path, a DataFrame, or a class for each image. If None, each directory is a class.
        output: The directory for the scores and the report. If None, no files are written.
        config: The name of a recipe, or a YAML file as on the command line. The other arguments override it.
        **options: Generated.

    Returns:
        A ``Run`` with ``scores`` and ``held_out`` predictions, and no model.
    """
    return run_evaluate(_resolve_options("evaluate", config, options, root=root, labels=labels), output)


@declare_options("test")
def test(
    model: ModelSource,
    root: PathOrData | None = None,
    labels: PathOrData | None = None,
    *,
    output: FilePath | None = None,
    side: Literal["val", "test"] = "test",
    config: FilePath | None = None,
    **options: Any,
) -> Run:
    """Score a trained model on labeled images, excluding the training images of ``model`` and their groups.

    Args:
        model: A ``Classifier``, an ``ImageModel``, the ``Run`` of ``fit``, or a checkpoint's path.
        root: The images: a directory, a glob, an archive, a manifest or paths, each local or at a URL. Or arrays or
            tensors, in a sequence or in a dict by name.
        labels: A table's path, a DataFrame, or a class for each image. If None, each directory is a class.
        output: The directory for the scores and the report. If None, no files are written.
        side: The split to score if the data has predefined splits. 'val' is equivalent to the command ``validate``.
        config: The name of a recipe, or a YAML file as on the command line. The other arguments override it.
        **options: Generated.

    Returns:
        A ``Run`` with ``scores`` and ``held_out`` predictions, and no model.
    """
    if side not in ("val", "test"):
        raise InputError(f"side must be 'val' or 'test', got {side!r}.")
    command: Command = "validate" if side == "val" else "test"
    return run_test(_resolve_options(command, config, options, root=root, labels=labels), model, output)


@declare_options("predict")
def predict(
    model: ModelSource,
    root: PathOrData | None = None,
    *,
    output: FilePath | None = None,
    format: Literal["table", "isic"] = "table",
    maps: FilePath | None = None,
    return_table: bool = True,
    num_shards: int | None = None,
    shard_index: int | None = None,
    executor: Executor | None = None,
    config: FilePath | None = None,
    **options: Any,
) -> pd.DataFrame | None:
    """Predict the class of each image, object or tile.

    Args:
        model: A ``Classifier``, an ``ImageModel``, the ``Run`` of ``fit``, or a checkpoint's path.
        root: The images: a directory, a glob, an archive, a manifest or paths, each local or at a URL. Or arrays or
            tensors, in a sequence or in a dict by name.
        output: A .parquet, .csv or .npz file, or a directory, as a path or an fsspec URL. An interrupted job resumes.
            An existing file with different content is backed up as ``NAME.previous-N.SUFFIX``. A directory is a Parquet
            dataset, which a rerun brings up to date.
        format: 'isic' writes image ids without directory or suffix, and the training table's class columns.
        maps: A directory in which to draw each image with the classes of its tiles or objects.
        return_table: Whether to return the rows. If False, rows are only streamed to ``output``, in constant memory.
        num_shards: The number of tasks in a job array, which share the directory ``output``.
        shard_index: The index of this task in the job array, from 0. It selects a subset of the images.
        executor: Runs the computation of the rows: any ``concurrent.futures.Executor``, such as Dask's.
        config: The name of a recipe, or a YAML file as on the command line. The other arguments override it.
        **options: Generated.

    Returns:
        A DataFrame with the columns ``image`` and ``prediction``, the probability of each class, and ``unfamiliar``.
        None if ``return_table`` is false.
    """
    command_options = _resolve_options("predict", config, options, root=root)
    return run_predict(command_options, model, output, format, maps, return_table, num_shards, shard_index, executor)


@declare_options("extract")
def extract(
    root: PathOrData | None = None,
    *,
    model: ModelSource | None = None,
    output: FilePath | None = None,
    return_table: bool = True,
    num_shards: int | None = None,
    shard_index: int | None = None,
    executor: Executor | None = None,
    config: FilePath | None = None,
    **options: Any,
) -> pd.DataFrame | None:
    """Compute the features of each image, object or tile.

    Args:
        root: The images: a directory, a glob, an archive, a manifest or paths, each local or at a URL. Or arrays or
            tensors, in a sequence or in a dict by name.
        model: A trained model or a checkpoint's path, whose fitted descriptor and image size are used.
        output: A .parquet, .csv or .npz file, or a directory, as a path or an fsspec URL. An interrupted job resumes.
            An existing file with different content is backed up as ``NAME.previous-N.SUFFIX``. A directory is a Parquet
            dataset, which a rerun brings up to date.
        return_table: Whether to return the rows. If False, rows are only streamed to ``output``, in constant memory.
        num_shards: The number of tasks in a job array, which share the directory ``output``.
        shard_index: The index of this task in the job array, from 0. It selects a subset of the images.
        executor: Runs the computation of the rows: any ``concurrent.futures.Executor``, such as Dask's.
        config: The name of a recipe, or a YAML file as on the command line. The other arguments override it.
        **options: Generated.

    Returns:
        A DataFrame with the column ``image`` and a float32 column for each feature. None if ``return_table`` is false.
    """
    if "ckpt_path" in options:
        raise InputError("Unknown option ckpt_path. Pass the checkpoint as model=.")
    command_options = _resolve_options("extract", config, options, root=root)
    return run_extract(command_options, model, output, return_table, num_shards, shard_index, executor)


def _resolve_options(
    command: Command, config: FilePath | None, options: dict[str, Any], **positional_options: Any
) -> CommandOptions:
    """Combine the keywords ``options``, the ``positional_options`` that are not None, and ``config``."""
    explicit_values = {name: value for name, value in positional_options.items() if value is not None} | options
    if explicit_values.get("seed") is None:
        explicit_values.pop("seed", None)
    config_values = {} if config is None else read_config_options(command, config, explicit_values.get("seed"))
    return CommandOptions(command, config_values | explicit_values, explicit_names=explicit_values.keys())
