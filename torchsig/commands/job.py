"""The start of every command: building its model and data options, starting its processes and locking its output."""

import copy
import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

from torchsig.commands.isolation import isolate_command
from torchsig.commands.options import CommandOptions
from torchsig.data.files import ImageFile
from torchsig.data.storage.blocks import clear_blocks
from torchsig.errors import InputError
from torchsig.model.checkpoint import load
from torchsig.model.classifier import Classifier
from torchsig.option_names import format_option
from torchsig.outputs.paths import StrPath, check_not_inputs, parse_local_path
from torchsig.outputs.run_directory import lock_run_directory
from torchsig.training import ImageData, ImageModel
from torchsig.training.module import check_requested_parts
from torchsig.training.trainers import (
    create_trainer,
    format_cluster_advice,
    get_process_group,
    is_fast_dev_run,
    limit_sample_count,
)

_INPUT_PATH_OPTIONS = ("root", "labels", "metadata", "masks", "objects")


class Job:
    """The objects that the options of a command describe.

    Attributes:
        options: The options of the command.
        module: The model, whose descriptor and head are copies of the caller's modules.
        task: The task of ``module``.
        data_options: How images are read and split.
        trainer_options: The arguments of each Trainer, except ``callbacks`` and ``logger``.
        callbacks: The user's callbacks.
        processes: The processes that run the command together.
        output_path: The file or directory that the command writes, if any.
        exit_stack: Closes when the job ends.
    """

    def __init__(
        self, options: CommandOptions, output: StrPath | None, exit_stack: ExitStack, shares_output: bool
    ) -> None:
        unused_option_notes = options.check_command_options()
        self.options = options
        self.exit_stack = exit_stack
        self.module = ImageModel(**copy.deepcopy(options.get_option_values("model")))
        self.task = self.module.task
        data_options = ImageData(**options.get_option_values("data")).options

        trainer_options = options.get_option_values("trainer")
        trainer_options.pop("logger", None)
        callbacks = trainer_options.pop("callbacks", None) or []
        self.callbacks: list[Callback] = callbacks if isinstance(callbacks, list) else [callbacks]
        root_directory = trainer_options.get("default_root_dir")
        root_directory = parse_local_path(root_directory, "default_root_dir") if root_directory else None
        self.output_path = parse_local_path(output) if output else root_directory
        # Without a shared output, each task of a cluster job runs independently.
        shares_output = shares_output or self.output_path is not None
        is_independent = not shares_output and not {"devices", "num_nodes", "plugins"} & trainer_options.keys()
        # Multiple devices re-execute the caller's script, so the Python API defaults to one device.
        self.trainer_options: dict[str, Any] = {"devices": 1, "enable_model_summary": False} | trainer_options
        if is_independent:
            self.trainer_options["plugins"] = LightningEnvironment()
        self._trainer = create_trainer(self.trainer_options, logger=False)
        _start_processes(self._trainer, is_independent)

        self.processes = get_process_group(self._trainer)
        self.data_options = data_options.bind_processes(self.processes, is_fast_dev_run(self._trainer))
        inputs = [options.values.get(name) for name in _INPUT_PATH_OPTIONS]
        self._input_paths = [Path(value).expanduser() for value in inputs if isinstance(value, str | os.PathLike)]
        self.processes.print_lines(*unused_option_notes)

    def acquire_lock(self, lock: AbstractContextManager[None]) -> None:
        """Acquire ``lock`` on rank 0 until the job ends. If acquisition fails, every rank raises the error."""
        self.processes.run_on_rank_zero(lambda: self.exit_stack.enter_context(lock))

    def check_outputs(self, output_paths: Iterable[Path], files: Iterable[ImageFile] = ()) -> None:
        """Raise ``InputError`` if any of ``output_paths`` is an input table, a checkpoint or one of ``files``."""
        image_paths = (path for file in files for path in file.paths_with_mask)
        self.processes.run_on_rank_zero(lambda: check_not_inputs(output_paths, chain(self._input_paths, image_paths)))

    def has_sample_limit(self, stage: str) -> bool:
        """Return whether the Trainer limits the batches of ``stage``. The default is the fraction 1.0."""
        batch_limit = getattr(self._trainer, f"limit_{stage}_batches")
        return isinstance(batch_limit, int) or batch_limit < 1

    def limit_sample_count(self, stage: str, sample_count: int) -> int:
        """Apply the Trainer's limit for ``stage``, which is ``val``, ``test`` or ``predict``, to ``sample_count``."""
        batch_limit = getattr(self._trainer, f"limit_{stage}_batches")
        if not batch_limit:
            raise InputError(f"{format_option(f'trainer.limit_{stage}_batches')} must be positive, got {batch_limit}.")
        return limit_sample_count(sample_count, self.data_options.loader.batch_size, batch_limit)

    def load_model(self, source: Any) -> Classifier:
        """Copy or load the trained model ``source``, which must match the options ``descriptor`` and ``head``.

        ``source`` is a ``Classifier``, an ``ImageModel``, a ``Run`` or a path.
        """
        if source is None:
            raise InputError("--ckpt_path (model in Python) is required, such as RUN/model.ckpt.")
        model_or_path = getattr(source, "classifier", getattr(source, "model", source))
        if isinstance(model_or_path, Classifier):
            model = copy.deepcopy(model_or_path)
        elif isinstance(model_or_path, str | os.PathLike):
            model = load(model_or_path)
            self._input_paths.append(Path(model_or_path).expanduser())
        else:
            raise InputError(
                f"model must be a Classifier, a checkpoint's path or the Run of `fit`, got {type(source).__name__}."
            )
        check_requested_parts(model, self.options.values.get("descriptor"), self.options.values.get("head"))
        if self.module.compiles_descriptor:
            model.descriptor.compile()
        return model.eval()


@contextmanager
def start_job(
    options: CommandOptions, output: StrPath | None, *, writes_run: bool = True, shares_output: bool = False
) -> Iterator[Job]:
    """Yield a job. With ``writes_run``, ``output`` is a run directory, which is locked before any input is read.

    ``shares_output`` states that the tasks of a cluster job write one output other than ``output``.
    """
    with isolate_command(), ExitStack() as exit_stack:
        job = Job(options, output, exit_stack, shares_output)
        if writes_run and job.output_path:
            job.acquire_lock(lock_run_directory(job.output_path))
        exit_stack.callback(clear_blocks)
        yield job


def _start_processes(trainer: Trainer, is_independent: bool) -> None:
    """Launch and connect the processes of ``trainer``, as Lightning does at the start of ``Trainer.fit``."""
    expected_count = trainer.num_devices * trainer.num_nodes
    task_count = _count_cluster_tasks()
    if task_count not in (1, expected_count) and not is_independent:
        raise InputError(
            f"This job has {task_count} tasks, and the Trainer expects {expected_count}. " + format_cluster_advice()
        )
    strategy = trainer.strategy
    if isinstance(strategy, SingleDeviceStrategy):
        strategy.setup_environment()
    elif isinstance(strategy, DDPStrategy) and strategy.launcher and hasattr(strategy.launcher, "num_nodes"):
        # Only the subprocess script launcher has `num_nodes`. The multiprocessing launchers spawn a function.
        strategy.launcher.launch(strategy.setup_environment, trainer=trainer)
    else:
        ddp_option = format_option("trainer.strategy", "ddp")
        raise InputError(f"Unsupported strategy {type(strategy).__name__}. Use one device, or {ddp_option}.")


def _count_cluster_tasks() -> int:
    if world_size := os.environ.get("WORLD_SIZE"):
        return int(world_size)
    return int(os.environ["SLURM_NTASKS"]) if SLURMEnvironment.detect() else 1
