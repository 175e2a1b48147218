"""Creating a Lightning Trainer, and reading its processes and limits."""

import copy
import math
from collections.abc import Mapping
from typing import Any

from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch import Trainer

from torchsig.data.loading.processes import ProcessGroup
from torchsig.errors import InputError
from torchsig.option_names import format_option


def format_cluster_advice() -> str:
    """Return the sentences that explain how to match a cluster job's tasks to the Trainer's options."""
    return (
        "For one process, request one task, with --cpus-per-task under SLURM. For a distributed run, start each task "
        f"with srun or torchrun, and set {format_option('trainer.devices')} to the tasks per node and "
        f"{format_option('trainer.num_nodes')} to the node count."
    )


def create_trainer(trainer_options: Mapping[str, Any], **overrides: Any) -> Trainer:
    """Create a Trainer from a deep copy of ``trainer_options``, since strategies and plugins are stateful."""
    try:
        return Trainer(**copy.deepcopy(dict(trainer_options)) | overrides)
    except (MisconfigurationException, ValueError, RuntimeError) as error:
        raise InputError(f"{error} {format_cluster_advice()}" if "--ntasks" in str(error) else str(error)) from error


def get_process_group(trainer: Trainer) -> ProcessGroup:
    """Return the processes of ``trainer``."""
    return ProcessGroup(
        device=trainer.strategy.root_device,
        rank=trainer.global_rank,
        world_size=trainer.world_size,
        local_world_size=trainer.num_devices,
        shows_progress=trainer.progress_bar_callback is not None and trainer.is_global_zero,
    )


def is_fast_dev_run(trainer: Trainer) -> bool:
    """Return whether ``trainer`` was created with ``fast_dev_run``."""
    return bool(getattr(trainer, "fast_dev_run", False))


def limit_sample_count(sample_count: int, batch_size: int, batch_limit: int | float) -> int:
    """Apply a Trainer's ``limit_*_batches`` to ``sample_count``. A float is a fraction of the batches."""
    if isinstance(batch_limit, float):
        batch_limit = math.ceil(batch_limit * math.ceil(sample_count / batch_size))
    return min(sample_count, batch_size * batch_limit)
