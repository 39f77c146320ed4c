"""Measures a tick, and makes its record: the line of stats.jsonl."""

import math
import time
from collections.abc import Sequence

import psutil

from torch_utils.statistics import Moments, combine
from training.config.recipe import Recipe
from training.engine.state import TrainingState
from training.events import Tick
from training.rundir.progress import Progress
from training.worker.device import take_peak_memory
from training.worker.setup import Worker

_GIB = 2**30
_FIGURES_OF_EACH_RANK = ("Resources/peak_gpu_mem_gb", "Resources/cpu_mem_gb", "Timing/work_sec", "Timing/waiting_sec")


def take_rank_figures(worker: Worker) -> dict[str, Moments]:
    """Returns this rank's times and memory since the last call."""
    work, waiting = worker.clock.take()
    worker.clock.restart()
    phases = worker.trainer.stopwatch.take_milliseconds()
    return {
        "Timing/work_sec": Moments.of(work),
        "Timing/waiting_sec": Moments.of(waiting),
        **{f"Timing/{phase}": Moments.of(milliseconds) for phase, milliseconds in phases.items()},
        "Resources/cpu_mem_gb": Moments.of(psutil.Process().memory_info().rss / _GIB),
        "Resources/peak_gpu_mem_gb": Moments.of(take_peak_memory(worker.device, worker.trainer.replays) / _GIB),
    }


class TickTimer:
    """Divides a run's time into training and maintenance, which is the time from `pause` to `resume`."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._since = time.monotonic()
        self._maintenance = 0.0

    def pause(self) -> None:
        self._progress.tick_seconds += self._lap()

    def resume(self) -> None:
        self._maintenance += self._lap()

    def end_tick(
        self, state: TrainingState, recipe: Recipe, ranks: Sequence[dict[str, Moments]], simulated: bool
    ) -> Tick:
        """Returns the event for the tick that has ended. `ranks` has each rank's result of `take_rank_figures`."""
        progress = self._progress
        kimg = recipe.kimg_at(state.step)
        figures = {
            "Progress/tick": progress.tick,
            "Progress/kimg": kimg,
            "Progress/augment": state.augment_p,
            "Progress/nonfinite_gradients": sum(progress.not_finite.values()),
            "Timing/total_sec": progress.seconds,
            "Timing/total_hours": progress.seconds / 3600,
            "Timing/total_days": progress.seconds / 86400,
            "Timing/sec_per_tick": progress.tick_seconds,
            "Timing/sec_per_kimg": progress.tick_seconds / progress.tick_images(state.step, recipe) * 1000,
            "Timing/maintenance_sec": self._maintenance,
            **({"Resources/simulated": 1} if simulated else {}),
        }
        self._maintenance = 0
        for number, rank in enumerate(ranks):
            figures |= {f"Rank{number}/{name.partition('/')[2]}": rank[name].total for name in _FIGURES_OF_EACH_RANK}
        losses = {name: Moments(*sums) for name, sums in progress.statistics.items()}
        moments = combine([losses, *ranks, {name: Moments.of(value) for name, value in figures.items()}])
        # JSON has no NaN, so a value that is not finite is stored as null.
        record = {
            name: {key: value if math.isfinite(value) else None for key, value in sums.summary().items()}
            for name, sums in moments.items()
        }
        return Tick(progress.tick, kimg, {**record, "timestamp": time.time()})

    def _lap(self) -> float:
        seconds = time.monotonic() - self._since
        self._since += seconds
        self._progress.seconds += seconds
        return seconds
