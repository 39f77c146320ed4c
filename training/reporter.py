"""What rank 0 writes into the run folder."""

import importlib.util
import json
import math
import time
from pathlib import Path
from typing import Any

from dnnlib.files import atomic_write
from dnnlib.text import duration
from gpu_planner.documents import plan_json
from torch_utils.persistence import write_snapshot
from training.data.loader import Loader
from training.grids import Grid
from training.job import Job
from training.log import Log
from training.networks.numerics import Numerics
from training.run_folder import LOG_NAME, make_run_folder
from training.slowdown import SlowdownWatch
from training.state import State
from training.statistics import Moments, combine

_BY_RANK = ("Resources/peak_gpu_mem_gb", "Resources/cpu_mem_gb", "Timing/work_sec", "Timing/waiting_sec")


class Reporter:
    def __init__(self, job: Job, state: State, numerics: Numerics, loader: Loader) -> None:
        self._job, self._state, self._numerics = job, state, numerics
        self._started = self._tick_started = time.monotonic()
        self._tick_images, self._maintenance = 0, 0.0
        self._slowdowns = SlowdownWatch()
        self._grid = Grid(job.dataset, job.recipe.seed)
        reals = next(loader.read([self._grid.indices]))  # first, so that an unreadable image leaves no folder

        self.folder = make_run_folder(job.outdir, job.description)
        self._log = Log(self.folder / LOG_NAME, job.summary, job.recipe.steps * job.recipe.batch, job.plan.simulated)
        self.say, self.advance = self._log.say, self._log.advance
        self._board = _tensorboard(self.folder)
        for name, text in (
            ("plan", plan_json(job.plan)),
            ("training_options", json.dumps(job.training_options, indent=2)),
        ):
            with atomic_write(self.folder / f"{name}.json") as file:
                file.write(f"{text}\n".encode())
        self._grid.save(reals, self.folder / "reals.png")

    def __enter__(self) -> "Reporter":
        return self

    def __exit__(self, *exception: object) -> None:
        self._log.close()
        if self._board:
            self._board.close()

    def begin(self, notes: str) -> None:
        self.say(f"{notes}\nRun folder: {self.folder}\n")
        self._save_fakes("fakes_init.png")
        self._restart_tick(self._started)

    def end_tick(self, tick: int, ranks: list[dict[str, Moments]], snapshot: bool) -> None:
        now, images = time.monotonic(), self._images
        total, seconds = now - self._started, now - self._tick_started
        figures = {
            "Progress/tick": tick,
            "Progress/kimg": images / 1000,
            "Progress/augment": self._state.augment_p,
            "Timing/total_sec": total,
            "Timing/total_hours": total / 3600,
            "Timing/total_days": total / 86400,
            "Timing/sec_per_tick": seconds,
            "Timing/sec_per_kimg": seconds / (images - self._tick_images) * 1000,
            "Timing/maintenance_sec": self._maintenance,
            **({"Resources/simulated": 1} if self._job.plan.simulated else {}),
        }
        self.say(self._tick_line(figures, ranks))
        if len(ranks) > 1:
            self.say(self._ranks_line(ranks))
        if tick:  # the first is spent on building and tuning
            self._name_slowed_cards(ranks, (images - self._tick_images) // self._job.recipe.batch)
        figures |= {
            f"Rank{n}/{name.partition('/')[2]}": rank[name].total for n, rank in enumerate(ranks) for name in _BY_RANK
        }
        self._record(combine([*ranks, {name: Moments.of(value) for name, value in figures.items()}]), images)
        if snapshot:
            self._save_snapshot()
            self._save_fakes(f"fakes{images // 1000:06}.png")
        self._restart_tick(now)

    def finish(self) -> None:
        verb = "Finished" if self._state.step == self._job.recipe.steps else "Stopped"
        self.say(f"\n{verb} at {self._images / 1000:g} kimg: {self._snapshot_path}")

    @property
    def _images(self) -> int:
        return self._state.step * self._job.recipe.batch

    @property
    def _snapshot_path(self) -> Path:
        return self.folder / f"network-snapshot-{self._images // 1000:06}.pkl"

    def _restart_tick(self, maintenance_started: float) -> None:
        self._tick_started, self._tick_images = time.monotonic(), self._images
        self._maintenance = self._tick_started - maintenance_started

    def _tick_line(self, figures: dict[str, float], ranks: list[dict[str, Moments]]) -> str:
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

    def _ranks_line(self, ranks: list[dict[str, Moments]]) -> str:
        """Each figure comes from that rank's own card, or process."""
        memory = "Resources/peak_gpu_mem_gb" if self._job.cards else "Resources/cpu_mem_gb"
        times = [(rank["Timing/work_sec"].total, rank["Timing/waiting_sec"].total) for rank in ranks]
        sizes = " ".join(f"{rank[memory].total:.2f}" for rank in ranks)
        return f"  by rank  GiB {sizes}  waiting {' '.join(f'{wait / (work + wait):.0%}' for work, wait in times)}"

    def _name_slowed_cards(self, ranks: list[dict[str, Moments]], steps: int) -> None:
        for rank, factor in self._slowdowns.slowed([rank["Timing/work_sec"].total for rank in ranks], steps).items():
            self.say(
                f"Warning: {self._job.name_rank(rank)} takes {factor:.1f} times as long as it did. "
                "See whether it is hot or shared: python -m gpu_planner watch"
            )

    def _record(self, moments: dict[str, Moments], images: int) -> None:
        summaries = {name: value.summary() for name, value in moments.items()}
        line = {  # JSON has no NaN
            name: {key: value if math.isfinite(value) else None for key, value in summary.items()}
            for name, summary in summaries.items()
        }
        with (self.folder / "stats.jsonl").open("a", encoding="utf-8") as file:
            print(json.dumps({**line, "timestamp": time.time()}), file=file)
        if self._board:
            for name, summary in summaries.items():
                self._board.add_scalar(name, summary["mean"], global_step=images // 1000)
            self._board.flush()

    def _save_snapshot(self) -> None:
        networks = {name: getattr(self._state, name) for name in ("G", "D", "G_ema", "augment_pipe")}
        write_snapshot(self._snapshot_path, {"training_set_kwargs": self._job.training_set_kwargs, **networks})

    def _save_fakes(self, name: str) -> None:
        fakes = self._grid.fakes(self._state.G_ema, self._numerics, self._job.plan.ranks[0].micro_batch)
        self._grid.save(fakes, self.folder / name)


def _tensorboard(folder: Path) -> Any:
    if importlib.util.find_spec("tensorboard") is None:
        return None
    try:
        from torch.utils.tensorboard import SummaryWriter
    except Exception:  # its protobuf often clashes with another package's, which is no reason to lose a run
        return None
    return SummaryWriter(str(folder))
