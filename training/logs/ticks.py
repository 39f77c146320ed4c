"""The subscriber that logs each tick and each metric, and warns of what the ticks show."""

import collections
import statistics
import time
from collections.abc import Iterator, Sequence

from dnnlib.spelling import as_typed
from dnnlib.terminal import RUN_LOG
from dnnlib.text import duration, rough_duration
from training.config.recipe import Recipe
from training.events import Event, MetricComputed, ProgressUpdate, Tick
from training.launch.task import Attempt, Placement

# ADA's p counts as being at its limit from this value on, since even there it dips now and then.
_SATURATED_P = 0.99
# A card gets a warning once it has slowed down by this factor more than the others have.
_SLOWDOWN_FACTOR = 1.25
# The time left is estimated over this many ticks, which by default include one snapshot and its metrics.
_RECENT_TICKS = 51
# Speeds are compared over at least this many steps, since shorter stretches differ in their lazy regularisers.
_MIN_COMPARED_STEPS = 16


class TickLog:
    def __init__(self, recipe: Recipe, placement: Placement, attempt: Attempt) -> None:
        self._recipe = recipe
        self._placement = placement
        self._attempt = attempt
        self._slowdowns = SlowdownWatch()
        self._last_kimg: float | None = None
        self._saturated_ticks = 0
        # For each of the latest ticks, the run's total seconds and kimg at its end.
        self._recent = collections.deque[tuple[float, float]](maxlen=_RECENT_TICKS)

    def __call__(self, event: Event | ProgressUpdate) -> None:
        if isinstance(event, Tick):
            RUN_LOG.info(self._lines(event))
            for warning in self._warnings(event):
                RUN_LOG.warning(warning)
        elif isinstance(event, MetricComputed):
            values = "  ".join(f"{name} {value:.6g}" for name, value in event.results.items())
            RUN_LOG.info(f"  {values}  in {duration(event.seconds)}")

    def _by_rank(self, tick: Tick, name: str) -> list[float]:
        return [tick.stats[f"Rank{rank}/{name}"]["mean"] for rank in range(len(self._placement.plan.ranks))]

    def _lines(self, tick: Tick) -> str:
        def timing(name: str) -> float:
            return tick.stats[f"Timing/{name}"]["mean"]

        def loss(network: str) -> str:
            mean = tick.stats.get(f"Loss/{network}/loss", {}).get("mean")
            return "nan" if mean is None else f"{mean:.3f}"

        cpu = self._by_rank(tick, "cpu_mem_gb")
        gpu = self._by_rank(tick, "peak_gpu_mem_gb")
        line = (
            f"tick {tick.tick}  kimg {tick.kimg:.1f}  time {duration(timing('total_sec'))}  "
            f"sec/tick {timing('sec_per_tick'):.1f}  sec/kimg {timing('sec_per_kimg'):.2f}  "
            f"maintenance {timing('maintenance_sec'):.1f}  cpumem {max(cpu):.2f}  gpumem {max(gpu):.2f}  "
            f"augment {tick.stats['Progress/augment']['mean']:.3f}"
            f"{'  (simulated)' if self._placement.plan.simulated else ''}"
            f"  left {self._time_left(tick)}  G-loss {loss('G')}  D-loss {loss('D')}"
        )
        if len(cpu) == 1:
            return line
        sizes = " ".join(f"{size:.2f}" for size in (gpu if self._placement.cards else cpu))
        times = zip(self._by_rank(tick, "work_sec"), self._by_rank(tick, "waiting_sec"), strict=True)
        return (
            f"{line}\n  by rank  GiB {sizes}  waiting {' '.join(f'{wait / (work + wait):.0%}' for work, wait in times)}"
        )

    def _time_left(self, tick: Tick) -> str:
        """Estimates the time until --kimg or --max-time. Tick 0 gives no estimate, as it is mostly start-up."""
        self._recent.append((tick.stats["Timing/total_sec"]["mean"], tick.kimg))
        if not tick.tick:
            return "-"
        (began, first), (now, last) = self._recent[0], self._recent[-1]
        pace = (now - began) / (last - first) if last > first else tick.stats["Timing/sec_per_kimg"]["mean"]
        seconds = min((self._recipe.kimg - tick.kimg) * pace, self._attempt.end - time.monotonic())
        return rough_duration(max(seconds, 0))

    def _warnings(self, tick: Tick) -> Iterator[str]:
        # The first tick of a process is spent on building and tuning. A run that rebalances names slow cards itself.
        if self._last_kimg is not None and self._placement.plan.cards and not self._attempt.rebalances:
            steps = round((tick.kimg - self._last_kimg) * 1000 / self._placement.plan.batch)
            for rank, factor in self._slowdowns.slowed(self._by_rank(tick, "work_sec"), steps).items():
                slowed = f"{self._placement.name_rank(rank)} takes {factor:.1f} times as long as it did."
                yield f"{slowed} {as_typed(self._slowdown_advice(rank))}"
        self._last_kimg = tick.kimg
        saturated = self._recipe.ada_target is not None and tick.stats["Progress/augment"]["mean"] >= _SATURATED_P
        self._saturated_ticks = self._saturated_ticks + 1 if saturated else 0
        if self._saturated_ticks == 2:
            yield (
                "ADA's p is held at 1, so the discriminator still overfits, and augmentations may leak into the "
                "images. More data, --mirror 1, or a higher --gamma or --target would help."
            )

    def _slowdown_advice(self, rank: int) -> str:
        plan = self._placement.plan
        advice = "See whether it is hot or shared: python -m gpu_planner watch"
        if len(plan.cards) > 1 and not self._placement.compute.deterministic:
            advice += "\nContinued with --balance speed, the run would give it less of the batch."
        if len(plan.cards) > 1 and self._attempt.may_move:
            advice += f"\nTo go on without it: python -m gpu_planner release {plan.cards[rank].uuid}"
        return advice


class SlowdownWatch:
    """Notices a card that has become slower during a run, as a hot or shared one does."""

    def __init__(self) -> None:
        self._steps = 0
        self._work = list[float]()
        self._best: list[float] = []
        self._reported: set[int] = set()

    def slowed(self, work_seconds: Sequence[float], steps: int) -> dict[int, float]:
        """Takes each rank's work in the latest steps, and returns the ranks that have newly slowed, with the factor.

        A rank is measured against its own best, and against how the others fare, which allows for a busy host.
        """
        self._work = [old + new for old, new in zip(self._work or [0] * len(work_seconds), work_seconds, strict=True)]
        self._steps += steps
        if self._steps < _MIN_COMPARED_STEPS:
            return {}
        now = [max(seconds, 1e-9) / self._steps for seconds in self._work]
        self._best = list(map(min, self._best or now, now))
        self._steps = 0
        self._work = []
        factors = [seconds / best for seconds, best in zip(now, self._best, strict=True)]
        slow = set()
        for rank, factor in enumerate(factors):
            others = factors[:rank] + factors[rank + 1 :]
            if factor > _SLOWDOWN_FACTOR * statistics.median_low(others or [1]):
                slow.add(rank)
        newly_slow = slow - self._reported
        self._reported = slow
        return {rank: factors[rank] for rank in sorted(newly_slow)}
