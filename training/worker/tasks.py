"""The tasks of training, benchmarking, scoring and timing a link. Each imports torch only inside a rank."""

import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dnnlib.imports import lasting_imports
from gpu_planner.cards.links import Link
from training.data.dataset import Dataset
from training.data.loader import Loader, Patience
from training.inputs import Inputs
from training.launch.health import HANG_SECONDS
from training.launch.task import OUT_OF_TIME, RankContext, Task
from training.rundir.folder import OpenFolder
from training.scoring.settings import Scoring, Wanted
from training.worker.deadline import TimeLimit

# Unless --hang-seconds is given, a rank waits this long for a dataset that has gone away, as on a network drive.
_DATASET_TIMEOUT_SECONDS = 60
# Once a stop has been asked for, a rank waits only this long for a loader worker before it saves the run.
_WORKER_TIMEOUT_IN_A_STOP_SECONDS = 2


@dataclass(frozen=True)
class TrainingTask(Task):
    inputs: Inputs
    # Only rank 0's machine has the run's folder.
    folder: OpenFolder | None
    limit: TimeLimit
    # If these steps are given, they take the place of --snap.
    snapshot_steps: frozenset[int] | None = None

    saves_when_stopped = True

    def run(self, rank: RankContext) -> str | None:
        with starting_up(rank, self.inputs, self.limit.latest) as loader:
            from training.worker.loop import train

            return train(self.inputs, rank, loader, self.folder, self.limit, self.snapshot_steps)


@dataclass(frozen=True)
class BenchmarkTask(Task):
    inputs: Inputs

    def run(self, rank: RankContext) -> dict[str, Any] | None:
        """Returns the timings, or None if the ranks were stopped."""
        with starting_up(rank, self.inputs) as loader:
            from training.worker.benchmark import benchmark

            return benchmark(self.inputs, rank, loader)


@dataclass(frozen=True)
class ScoringTask(Task):
    """Computes the scores that are `wanted` of each snapshot, or of `pictures` under their own path."""

    scoring: Scoring
    wanted: dict[Path, tuple[Wanted, ...]]
    pictures: Dataset | None

    sums_on_cards = False

    def run(self, rank: RankContext) -> list[str]:
        """Emits each result, and returns the error of each metric that failed."""
        with starting_up(rank):
            from training.worker.evaluator import score_all

            return score_all(self.scoring, self.wanted, self.pictures, rank)


@dataclass(frozen=True)
class LinkTask(Task):
    """Times the link between the ranks."""

    sums_on_cards = False

    def run(self, rank: RankContext) -> Link:
        with starting_up(rank):
            from training.worker.device import join_and_time_link, open_device

            process_group, link = join_and_time_link(rank, open_device(rank))
            process_group.leave()
            return link


@contextmanager
def starting_up(rank: RankContext, inputs: Inputs | None = None, deadline: float = math.inf) -> Iterator[Loader | None]:
    """Imports torch, and yields the loader on each machine's first rank. Its workers fork first, without torch."""
    with ExitStack() as stack:
        loader = None
        if inputs and rank.number == rank.placement.local_ranks[0]:
            patience = _patience(rank, inputs.config.hang_seconds, deadline)
            loader = stack.enter_context(closing(Loader(inputs.dataset, rank.placement.workers, patience)))
        # The first backward pass would import this part of torch anyway, and it is quicker to import it here.
        with lasting_imports():
            import torch.fx.experimental.symbolic_shapes  # noqa: F401
        yield loader


def _patience(rank: RankContext, hang_seconds: float | None, deadline: float) -> Patience:
    """Returns how long to wait for the loader. The rank decides, since it can save the run and the launcher cannot."""

    def for_dataset(seconds: float) -> bool:
        rank.heartbeat.beat(patient=True)
        return seconds < (hang_seconds or _DATASET_TIMEOUT_SECONDS) and not rank.stop.is_set()

    def for_worker(seconds: float) -> bool:
        rank.heartbeat.beat(patient=True)
        # Rank 0 normally keeps the time, but it may be stuck waiting for this machine.
        if seconds >= _WORKER_TIMEOUT_IN_A_STOP_SECONDS and time.monotonic() >= deadline:
            rank.stop.set(OUT_OF_TIME)
        return seconds < (_WORKER_TIMEOUT_IN_A_STOP_SECONDS if rank.stop.is_set() else hang_seconds or HANG_SECONDS)

    return Patience(for_dataset, for_worker)
