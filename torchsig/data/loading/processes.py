"""Collective operations among the processes of one job, of which there are several under Lightning's DDP."""

import sys
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, cast

import torch
import torch.distributed as dist
from tqdm import tqdm

from torchsig.errors import InputError

CPU = torch.device("cpu")


class ProgressBar(tqdm):  # type: ignore[type-arg]
    """A tqdm bar without its default multiprocessing lock, whose creation would fix the caller's start method."""


ProgressBar.set_lock(threading.RLock())


@dataclass(frozen=True)
class ProcessGroup:
    """The calling process and its peers. All must call the methods with a ``function`` in the same order.

    If ``function`` raises ``InputError`` or ``OSError`` in one process, all raise that error, to prevent a deadlock.

    Attributes:
        device: This process's device.
        rank: This process's index among all processes.
        world_size: The number of processes.
        local_world_size: The number of processes on this machine.
        shows_progress: Whether this process displays progress bars.
    """

    device: torch.device = CPU
    rank: int = 0
    world_size: int = 1
    local_world_size: int = 1
    shows_progress: bool = False

    def get_local_group(self) -> ProcessGroup:
        """Return a group of only the calling process, on its device."""
        return ProcessGroup(self.device, shows_progress=self.shows_progress)

    def select_local_items[Item](self, items: Sequence[Item]) -> Sequence[Item]:
        """Return this process's partition of ``items``. No item is repeated to make the partitions equal."""
        return items[self.rank :: self.world_size]

    def gather_results[Result](self, function: Callable[[], Result]) -> list[Result]:
        """Call ``function`` in every process, and return the list of results, ordered by rank."""
        if self.world_size == 1:
            return [function()]
        local_outcome: Any
        try:
            local_outcome = function()
        except (InputError, OSError) as error:
            local_outcome = error
        outcomes: list[Any] = [None] * self.world_size
        try:
            dist.all_gather_object(outcomes, local_outcome, _get_long_timeout_group(dist.group.WORLD))
        except RuntimeError as error:
            raise OSError(
                f"Rank {self.rank} lost the connection to another process, which failed or ran out of memory."
            ) from error
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def gather_items[Item](self, function: Callable[[], Iterable[Item]]) -> list[Item]:
        """Call ``function`` in every process, and return the concatenation of their items."""
        return [item for items in self.gather_results(lambda: list(function())) for item in items]

    def run_on_rank_zero[Result](self, function: Callable[[], Result]) -> Result:
        """Call ``function`` on rank 0 only, and return its result in every process."""
        results_by_rank = self.gather_results(function if self.rank == 0 else lambda: None)
        return cast(Result, results_by_rank[0])

    def run_on_all_ranks[Result](self, function: Callable[[], Result]) -> Result:
        """Call ``function`` in every process, and return the local result. Only an error is communicated."""
        local_results: list[Result] = []
        self.gather_results(lambda: local_results.append(function()))
        return local_results[0]

    def wait_for_all_ranks(self) -> None:
        """Block until every process has called this method."""
        self.gather_results(lambda: None)

    def check_consistency(self, compute_hash: Callable[[], str], subject: str) -> None:
        """Raise ``InputError`` if ``compute_hash`` differs among the processes. ``subject`` names the hashed data."""
        if self.world_size > 1 and len(set(self.gather_results(compute_hash))) > 1:
            raise InputError(f"All {self.world_size} processes must load the same {subject}, but the hashes differ.")

    def print_lines(self, *lines: str) -> None:
        """Print ``lines`` on rank 0, above any progress bar."""
        if self.rank == 0:
            for line in lines:
                ProgressBar.write(line, file=sys.stdout)


@cache
def _get_long_timeout_group(world_group: object) -> Any:
    """Return a group of ``world_group``'s ranks, since a fit may exceed Lightning's 30-minute timeout."""
    return dist.new_group(backend="gloo", timeout=timedelta(days=20))
