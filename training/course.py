"""The training loop: steps, and between them ticks, states and snapshots. Every rank runs it, and rank 0 writes."""

import enum
import threading
import time
from dataclasses import dataclass

import psutil

from torch_utils.collectives import Team
from training.archivist import Archivist
from training.data.feed import Feed
from training.device import take_peak_memory
from training.job import CYCLE_STEPS, Job
from training.progress import Progress
from training.pulse import Pulse
from training.recipe import whole_images
from training.reporter import Reporter
from training.state import State
from training.statistics import Moments, combine
from training.step import Trainer
from training.workclock import WorkClock

_GIB = 2**30


class Wish(enum.IntEnum):
    """After each step the ranks agree on the strongest."""

    GO_ON = 0
    SAVE = 1
    STOP = 2


@dataclass
class Course:
    job: Job
    trainer: Trainer
    feed: Feed
    team: Team
    clock: WorkClock
    pulse: Pulse
    stop: threading.Event
    progress: Progress
    reporter: Reporter | None = None  # rank 0 has these two
    archivist: Archivist | None = None
    _save_at: float = float("inf")

    def advance(self) -> Wish:
        self.trainer.step(self.feed.take())
        self.pulse.beat()
        wish = Wish.STOP if self.stop.is_set() else Wish.SAVE if time.monotonic() >= self._save_at else Wish.GO_ON
        return Wish(self.team.largest(wish))

    def train(self) -> None:
        job, state, progress, wish = self.job, self.trainer.state, self.progress, Wish.GO_ON
        self._begin()
        while state.step < job.recipe.steps and wish != Wish.STOP:
            wish = self.advance()
            if self.reporter:
                self.reporter.advance()
            last = state.step == job.recipe.steps
            images = (state.step - progress.tick_start) * job.recipe.batch
            tick = last or progress.tick == 0 or images >= whole_images(job.tick_kimg)
            snapshot = last or wish == Wish.STOP or job.snapshot_due(state.step, progress.tick if tick else None)
            if tick or snapshot or wish == Wish.SAVE:
                self._pause(tick, snapshot, save=snapshot or wish == Wish.SAVE, ending=last or wish == Wish.STOP)
            elif state.step % CYCLE_STEPS == 0:
                progress.count(self.trainer.take_finiteness())
        if self.archivist:
            self.archivist.finish()

    def _begin(self) -> None:
        """Also writes the snapshot that a run was about to when it ended."""
        due = False
        if self.reporter and self.archivist:
            self.archivist.begin(self.progress)
            self.reporter.begin()
            due = self.progress.snapshot_due or self.trainer.state.step == self.job.recipe.steps
            due = due and not self.archivist.has_snapshot
        self._save_at = time.monotonic() + 60 * self.job.state_minutes
        if self.team.gather(due)[0]:
            self._take_snapshot()
        self.clock.restart()

    def _pause(self, tick: bool, snapshot: bool, save: bool, ending: bool) -> None:
        trainer, progress = self.trainer, self.progress
        trainer.settle()
        progress.count(trainer.take_finiteness())
        own = trainer.statistics.take(), self.feed.unreadable, self._take_figures() if tick else {}
        with self.clock.stopped():
            statistics, unreadable, figures = zip(*self.team.gather(own), strict=True)
            so_far = {name: Moments(*values) for name, values in progress.statistics.items()}
            progress.statistics = {name: list(sums) for name, sums in combine([so_far, *statistics]).items()}
            drifted = repair_drift(trainer.state, self.team)
            with self.pulse.patience():
                if self.reporter:
                    self.reporter.pause(drifted, {name: why for part in unreadable for name, why in part.items()})
                    if tick:
                        self.reporter.end_tick(figures)
                if tick:
                    progress.start_tick(trainer.state.step)
                progress.snapshot_due = snapshot
                if save:
                    self._save_state(ending)
                if snapshot:
                    self._take_snapshot()
                if self.reporter:
                    self.reporter.resume()
                self.team.gather(None)  # the others wait here, and not in NCCL, whose patience is shorter

    def _save_state(self, ending: bool) -> None:
        """While gradients are not finite it is put off, so that the last good state stays."""
        self._save_at = time.monotonic()
        if self.progress.sound or ending:
            self._save_at += 60 * self.job.state_minutes
            if self.archivist:
                self.archivist.save_state(self.progress)

    def _take_snapshot(self) -> None:
        if self.reporter and self.archivist:
            self.reporter.save_fakes()
            self.archivist.save_snapshot()
            if self.progress.sound:
                self.archivist.prune()

    def _take_figures(self) -> dict[str, Moments]:
        work, waiting = self.clock.take()
        self.clock.restart()
        phases = self.trainer.stopwatch.take_milliseconds()
        return {
            "Timing/work_sec": Moments.of(work),
            "Timing/waiting_sec": Moments.of(waiting),
            **{f"Timing/{phase}": Moments.of(milliseconds) for phase, milliseconds in phases.items()},
            "Resources/cpu_mem_gb": Moments.of(psutil.Process().memory_info().rss / _GIB),
            "Resources/peak_gpu_mem_gb": Moments.of(take_peak_memory(self.trainer.state.pl_mean.device) / _GIB),
        }


def repair_drift(state: State, team: Team) -> list[int]:
    """The ranks whose state differed from rank 0's, which all now have."""
    checksums = team.gather(state.checksum())
    drifted = [rank for rank, checksum in enumerate(checksums) if checksum != checksums[0]]
    if drifted:
        state.take_masters(team)
    return drifted
