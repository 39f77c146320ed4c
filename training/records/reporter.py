"""What rank 0 tells of a run: its ticks, its warnings and its sample sheets."""

import json
import math
import time
from collections.abc import Iterator, Sequence

from dnnlib.files import append, write_text
from dnnlib.spelling import as_typed
from dnnlib.text import duration
from gpu_planner.documents import plan_json
from metrics.catalogue import Metric
from training.data.loader import Loader
from training.jobs.job import Job
from training.learning.state import State
from training.learning.statistics import Moments, combine
from training.networks.numerics import Numerics
from training.records.board import Board
from training.records.grids import Grid
from training.records.log import Log
from training.records.metric_files import best_snapshots, record_metric, scored_kimgs
from training.records.progress import Progress
from training.records.rewind import STATS_NAME
from training.records.slowdown import SlowdownWatch
from training.report import Report
from training.scoring.judging import Outcome

_BY_RANK = ("Resources/peak_gpu_mem_gb", "Resources/cpu_mem_gb", "Timing/work_sec", "Timing/waiting_sec")
_SATURATED = 0.99  # at its limit, ADA's p still dips now and then


class Reporter:
    def __init__(
        self, job: Job, state: State, progress: Progress, numerics: Numerics, loader: Loader, log: Log
    ) -> None:
        assert job.folder is not None
        self._job, self._state, self._progress, self._numerics = job, state, progress, numerics
        self._folder, self._log = job.folder, log
        self._grid, self._slowdowns = Grid(job.dataset, job.recipe.seed), SlowdownWatch()
        # Before anything is written, so that a dataset that cannot be read leaves no folder.
        self._reals = None if state.step else next(loader.read([self._grid.indices]))
        logged_kimg = progress.tick_start * job.recipe.batch // 1000
        self._board = Board(job.folder, void_from=logged_kimg + 1 if state.step else 0)
        self._report = Report(job.folder)
        self._since, self._maintenance = time.monotonic(), 0.0
        self._first_step, self._saturated_ticks = state.step, 0

    def begin(self) -> None:
        with self._log.writing("the settings"):
            write_text(self._folder / "plan.json", plan_json(self._job.plan))
            write_text(self._folder / "training_options.json", json.dumps(self._job.training_options, indent=2))
        if self._reals is not None:
            with self._log.writing("reals.png"):
                self._grid.save(self._reals, self._folder / "reals.png")
            self.save_fakes("fakes_init.png")

    def advance(self) -> None:
        self._log.advance(self._images)

    def pause(self, drifted: Sequence[int], unreadable: dict[str, str]) -> None:
        """From here to `resume` is maintenance."""
        self._progress.tick_seconds += self._lap()
        for rank in drifted:
            self._log.say(f"Warning: {self._job.name_rank(rank)} had drifted from rank 0, and took its state.")
        for name in sorted(unreadable.keys() - set(self._progress.unreadable)):
            self._log.say(f"Warning: {unreadable[name]}. The next readable image takes its place.")
            self._progress.unreadable.append(name)

    def resume(self) -> None:
        with self._log.writing("the report", errors=Exception):  # it reads files that people edit
            self._report.update(best_snapshots(self._folder))
        self._maintenance += self._lap()

    def end_tick(self, ranks: Sequence[dict[str, Moments]]) -> None:
        progress, images = self._progress, self._images
        total, seconds, steps = progress.seconds, progress.tick_seconds, self._state.step - progress.tick_start
        figures = {
            "Progress/tick": progress.tick,
            "Progress/kimg": images / 1000,
            "Progress/augment": self._state.augment_p,
            "Progress/nonfinite_gradients": sum(progress.not_finite.values()),
            "Timing/total_sec": total,
            "Timing/total_hours": total / 3600,
            "Timing/total_days": total / 86400,
            "Timing/sec_per_tick": seconds,
            "Timing/sec_per_kimg": seconds / (steps * self._job.recipe.batch) * 1000,
            "Timing/maintenance_sec": self._maintenance,
            **({"Resources/simulated": 1} if self._job.plan.simulated else {}),
        }
        self._maintenance = 0
        lines = [self._tick_line(figures, ranks)]
        if len(ranks) > 1:
            lines.append(self._ranks_line(ranks))
        self._log.say("\n".join([*lines, *self._warnings(ranks, steps)]))
        figures |= {
            f"Rank{n}/{name.partition('/')[2]}": rank[name].total for n, rank in enumerate(ranks) for name in _BY_RANK
        }
        losses = {name: Moments(*sums) for name, sums in progress.statistics.items()}
        self._record(combine([losses, *ranks, {name: Moments.of(value) for name, value in figures.items()}]))

    def unscored(self) -> list[Metric]:
        kimg = self._images / 1000
        return [metric for metric in self._job.scoring.weights if kimg not in scored_kimgs(self._folder, metric)]

    def advance_metric(self, metric: Metric, done: int, total: int) -> None:
        self._log.show(f"{metric.name}: {done:,} of {total:,} images")

    def add_metric(self, outcome: Outcome, snapshot: str) -> None:
        metric, results, seconds, problem = outcome
        if problem:
            self._log.say(f"Warning: {problem} Training goes on.")
            return
        values = "  ".join(f"{name} {value:.6g}" for name, value in results.items())
        self._log.say(f"  {values}  in {duration(seconds)}")
        line = metric.record(results, seconds, len(self._job.plan.cards), snapshot, kimg=self._images / 1000)
        with self._log.writing(metric.name):
            record_metric(self._folder, metric, line)
            self._board.add(self._images // 1000, {f"Metrics/{name}": value for name, value in results.items()})

    def save_fakes(self, name: str | None = None) -> None:
        fakes = self._grid.fakes(self._state.G_ema, self._numerics, self._job.plan.ranks[0].micro_batch)
        with self._log.writing("the sample sheet"):
            self._grid.save(fakes, self._folder / (name or f"fakes{self._images // 1000:06}.png"))

    @property
    def _images(self) -> int:
        return self._state.step * self._job.recipe.batch

    def _lap(self) -> float:
        seconds = time.monotonic() - self._since
        self._since += seconds
        self._progress.seconds += seconds
        return seconds

    def _tick_line(self, figures: dict[str, float], ranks: Sequence[dict[str, Moments]]) -> str:
        cpu, gpu = (
            max(rank[f"Resources/{name}"].total for rank in ranks) for name in ("cpu_mem_gb", "peak_gpu_mem_gb")
        )
        return (
            f"tick {figures['Progress/tick']}  kimg {figures['Progress/kimg']:.1f}  "
            f"time {duration(figures['Timing/total_sec'])}  sec/tick {figures['Timing/sec_per_tick']:.1f}  "
            f"sec/kimg {figures['Timing/sec_per_kimg']:.2f}  maintenance {figures['Timing/maintenance_sec']:.1f}  "
            f"cpumem {cpu:.2f}  gpumem {gpu:.2f}  augment {figures['Progress/augment']:.3f}"
            f"{'  (simulated)' if self._job.plan.simulated else ''}"
        )

    def _ranks_line(self, ranks: Sequence[dict[str, Moments]]) -> str:
        """Each figure comes from that rank's own card, or process."""
        memory = "Resources/peak_gpu_mem_gb" if self._job.cards else "Resources/cpu_mem_gb"
        times = [(rank["Timing/work_sec"].total, rank["Timing/waiting_sec"].total) for rank in ranks]
        sizes = " ".join(f"{rank[memory].total:.2f}" for rank in ranks)
        return f"  by rank  GiB {sizes}  waiting {' '.join(f'{wait / (work + wait):.0%}' for work, wait in times)}"

    def _warnings(self, ranks: Sequence[dict[str, Moments]], steps: int) -> Iterator[str]:
        if self._progress.tick_start > self._first_step:  # the first tick of a process is spent on building and tuning
            work = [rank["Timing/work_sec"].total for rank in ranks]
            for rank, factor in self._slowdowns.slowed(work, steps).items():
                yield (
                    f"Warning: {self._job.name_rank(rank)} takes {factor:.1f} times as long as it did. "
                    + as_typed("See whether it is hot or shared: python -m gpu_planner watch")
                )
        if counts := ", ".join(f"{count} of {phase}" for phase, count in self._progress.not_finite.items()):
            yield f"Warning: gradients that were not finite in this tick: {counts}. NaN counted as 0."
        saturated = self._job.recipe.ada_target is not None and self._state.augment_p >= _SATURATED
        self._saturated_ticks = self._saturated_ticks + 1 if saturated else 0
        if self._saturated_ticks == 2:
            yield (
                "Warning: ADA's p is held at 1, so the discriminator still overfits, and augmentations may leak into "
                "the images. More data, --mirror 1, or a higher --gamma or --target would help."
            )

    def _record(self, moments: dict[str, Moments]) -> None:
        summaries = {name: value.summary() for name, value in moments.items()}
        line = {  # JSON has no NaN
            name: {key: value if math.isfinite(value) else None for key, value in summary.items()}
            for name, summary in summaries.items()
        }
        with self._log.writing("the statistics"):
            append(self._folder / STATS_NAME, f"{json.dumps({**line, 'timestamp': time.time()})}\n".encode())
            self._board.add(self._images // 1000, {name: summary["mean"] for name, summary in summaries.items()})
