"""`train.py --benchmark` on one rank: the real step with the real images, timed in whole cycles."""

import resource
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from training.jobs.job import CYCLE_STEPS, WARM_UP_STEPS
from training.learning.step import Trainer
from training.rank.device import take_peak_memory
from training.rank.workclock import WorkClock


class Measurement(NamedTuple):
    cycle_seconds: list[float]
    milliseconds: dict[str, float]  # of each phase and of "waiting", over all the cycles
    peak_bytes: int
    warm_up_peak_bytes: int


def measure(trainer: Trainer, clock: WorkClock, steps: int, advance: Callable[[], bool]) -> Measurement | None:
    """`advance` makes a step, and says whether the run was told to stop. Then there is no result."""
    device, stopwatch = trainer.state.pl_mean.device, trainer.stopwatch
    stopwatch.totals = True
    seconds: list[float] = []
    totals: dict[str, float] = {}

    def run(count: int) -> dict[str, float] | None:
        clock.restart()
        if any(advance() for _ in range(count)):
            return None
        trainer.settle()
        return {**stopwatch.take_milliseconds(), "waiting": 1000 * clock.take()[1]}  # which waits for the card

    if run(WARM_UP_STEPS) is None:
        return None
    warm_up_peak = _peak_memory(device)
    for _ in range((steps - WARM_UP_STEPS) // CYCLE_STEPS):
        start, spans = time.perf_counter(), run(CYCLE_STEPS)
        if spans is None:
            return None
        seconds.append(time.perf_counter() - start)
        totals = {name: totals.get(name, 0) + value for name, value in spans.items()}
    return Measurement(seconds, totals, _peak_memory(device), warm_up_peak)


def _peak_memory(device: torch.device) -> int:
    """Of the tensors on a card since the last call, or else of the whole process since its start."""
    if device.type == "cuda":
        return take_peak_memory(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
