"""What only rank 0 does between steps: it saves the run, emits the events, writes the log and keeps to --max-time.

No other rank runs this code, so nothing here may call a collective.
"""

import os
import time
from collections.abc import Sequence

from dnnlib.terminal import RUN_LOG
from metrics.catalogue import Metric
from torch_utils.statistics import Moments
from training.config.resume_command import to_continue
from training.data.loader import Loader
from training.events import TRAINING, ProgressUpdate, Started
from training.launch.task import OUT_OF_TIME
from training.rundir.folder import OpenFolder, writing
from training.rundir.logs import scored_kimgs, scoring_seconds
from training.rundir.patience import describe_best, judged
from training.rundir.progress import Progress, Standing
from training.worker.checkpointer import Checkpointer, finish
from training.worker.deadline import Deadline
from training.worker.setup import Worker
from training.worker.ticks import TickTimer

_PROGRESS_BAR_SECONDS = 0.25
# The report takes up to two minutes more to show a grid, which makes half an hour.
_GRID_SECONDS = 28 * 60


class Master:
    """Rank 0's own part of the training loop."""

    def __init__(
        self, worker: Worker, folder: OpenFolder, loader: Loader, progress: Progress, deadline: Deadline
    ) -> None:
        self._worker = worker
        self._inputs = worker.inputs
        self._folder = folder
        self._progress = progress
        self._deadline = deadline
        self._next_progress_bar = 0.0
        self._last_grid = time.monotonic()
        # --patience goes by this metric.
        self._deciding_metric = next(iter(worker.inputs.scoring.weights), None)
        self._log_setup()
        self.checkpointer = Checkpointer(worker.inputs, worker, folder, loader)
        self.timer = TickTimer(progress)

    def announce_start(self) -> None:
        rank = self._worker.rank
        rank.emit(Started(self._folder.path, self.checkpointer.kimg, rank.attempt.reason))

    def begin(self, ends_at_once: bool) -> None:
        """Writes an attempt's first files, and works out whether the step that it starts from lacks a snapshot."""
        progress = self._progress
        metric = self._deciding_metric
        if metric and not (progress.standing and progress.standing.metric == metric.name):
            progress.standing = Standing(metric.name)
        self.checkpointer.begin(progress)
        progress.snapshot_due = (progress.snapshot_due or ends_at_once) and not self.checkpointer.has_snapshot
        self._reserve_time_to_score()

    def show_progress(self) -> None:
        if time.monotonic() >= self._next_progress_bar:
            self._next_progress_bar = time.monotonic() + _PROGRESS_BAR_SECONDS
            recipe = self._inputs.recipe
            images = recipe.images_at(self._worker.trainer.state.step)
            self._worker.rank.emit(ProgressUpdate(TRAINING, images, recipe.images_at(recipe.steps)))

    def warn_of(self, drifted: Sequence[int], unreadable: Sequence[dict[str, str]]) -> None:
        """Warns of the ranks that have drifted, and once in a run of each image that some rank could not read."""
        for rank in drifted:
            name = self._worker.rank.placement.name_rank(rank)
            RUN_LOG.warning(f"{name} had drifted from rank 0, and took its state.")
        causes = {name: cause for machine in unreadable for name, cause in machine.items()}
        for name in sorted(causes.keys() - set(self._progress.unreadable)):
            RUN_LOG.warning(f"{causes[name]}. The next readable image takes its place.")
            self._progress.unreadable.append(name)

    def report_tick(self, figures: Sequence[dict[str, Moments]]) -> None:
        rank = self._worker.rank
        state = self._worker.trainer.state
        rank.emit(self.timer.end_tick(state, self._inputs.recipe, figures, rank.placement.plan.simulated))
        if counts := ", ".join(f"{count} of {phase}" for phase, count in self._progress.not_finite.items()):
            RUN_LOG.warning(f"gradients that were not finite in this tick: {counts}. NaN counted as 0.")

    def save_checkpoint(self) -> None:
        with self._deadline.timing("checkpoint"):
            self.checkpointer.save_checkpoint(self._progress)
        # Nothing more can be saved in a folder that has been removed, so the run stops, and `end` saves it elsewhere.
        if self._folder.is_gone:
            self._worker.rank.stop.set()

    def save_snapshot(self) -> None:
        with self._deadline.timing("snapshot"):
            self.checkpointer.save_snapshot()
        self._note_plain_grid()

    @property
    def is_grid_overdue(self) -> bool:
        return not self._inputs.config.img_snap and time.monotonic() >= self._last_grid + _GRID_SECONDS

    def save_grid(self) -> None:
        self.checkpointer.save_grid()
        self._note_plain_grid()

    def save_timed_grid(self) -> None:
        """Names the grid after its exact kimg if that whole kimg has one already, which may be a snapshot's."""
        kimg = self.checkpointer.kimg
        is_taken = os.path.exists(self._folder.handle / f"fakes{int(kimg):06}.png")
        self.checkpointer.save_grid(f"fakes{kimg:010.3f}.png" if is_taken else None)
        self._last_grid = time.monotonic()

    @property
    def is_out_of_patience(self) -> bool:
        standing = self._progress.standing
        return bool(standing and standing.exhausts(self._inputs.config.patience)) and self.checkpointer.has_snapshot

    def metrics_to_compute(self) -> list[Metric]:
        """Returns the metrics that are due at this step, less those whose results the run folder has already."""
        if not self._progress.metrics_due:
            return []
        kimg = self.checkpointer.kimg
        metrics = self._inputs.scoring.weights
        return [metric for metric in metrics if kimg not in scored_kimgs(self._folder.handle, metric)]

    def after_scoring(self, metrics: Sequence[Metric]) -> None:
        """Notes any new score, removes the snapshots that --keep no longer spares, and plans for the next metrics."""
        progress, metric = self._progress, self._deciding_metric
        if metric and progress.standing and self.checkpointer.has_snapshot:
            kimg = self.checkpointer.kimg
            progress.standing = judged(progress.standing, metric, self._folder, kimg, progress.metrics_scheduled)
        if self._progress.gradients_finite:
            self.checkpointer.prune()
        # If --max-time leaves no time to score a later snapshot, the run ends with the one that has just been scored.
        if self._progress.metrics_due and self._deadline.is_time_to_score and not self._finished:
            self._worker.rank.stop.set(OUT_OF_TIME)
        elif metrics:
            self._reserve_time_to_score()

    def hand_over(self) -> None:
        """Makes sure that the next ranks have this step's checkpoint to start from, or else fails as a stop would."""
        if not self.checkpointer.has_checkpoint:
            with self._worker.rank.heartbeat.patience():
                finish(self.checkpointer, self._progress, self._deadline.limit.end)

    def end(self) -> None:
        """Makes sure that a run that has finished or stopped is saved, and says where it is."""
        rank = self._worker.rank
        checkpointer = self.checkpointer
        if self._finished and not self.metrics_to_compute():
            self._deadline.lift()
        with rank.heartbeat.patience():
            # This step's checkpoint was written before its score, and so does not yet say that the run has ended.
            if self.is_out_of_patience:
                checkpointer.save_checkpoint(self._progress)
            finish(checkpointer, self._progress, self._deadline.limit.end)
        if self.is_out_of_patience and (standing := self._progress.standing):
            best = describe_best(standing, self._folder.path)
            RUN_LOG.info(f"\nFinished at {checkpointer.kimg:g} kimg. {standing.summary} {best}")
            return
        if self._finished:
            RUN_LOG.info(f"\nFinished at {checkpointer.kimg:g} kimg: {checkpointer.snapshot_path}")
            return
        why = ", to end within --max-time" if rank.stop.status == OUT_OF_TIME else ""
        RUN_LOG.info(f"\nStopped at {checkpointer.kimg:g} kimg{why}: {checkpointer.snapshot_path}")
        command = checkpointer.resume_command(self._folder.path)
        RUN_LOG.info(to_continue(command, rank.placement.node, checkpointer.has_unsaved_changes))

    @property
    def _finished(self) -> bool:
        return self._worker.trainer.state.step >= self._inputs.recipe.steps or self.is_out_of_patience

    def _note_plain_grid(self) -> None:
        """A grid with a plain name replaces all the earlier ones of its whole kimg, which would sort after it."""
        self._last_grid = time.monotonic()
        with writing("the folder"):
            for path in self._folder.handle.glob(f"fakes{int(self.checkpointer.kimg):06}.[0-9][0-9][0-9].png"):
                path.unlink()

    def _log_setup(self) -> None:
        self._worker.log_kernels(RUN_LOG)
        numerics = self._worker.all_numerics
        if len(set(numerics)) > 1:
            RUN_LOG.info(f"Numerics by rank: {', '.join(numerics)}.")
        else:
            RUN_LOG.info(f"Numerics: {numerics[0]}.")
        RUN_LOG.info(f"Run folder: {self._folder.path}\n")

    def _reserve_time_to_score(self) -> None:
        cards = len(self._worker.rank.placement.plan.cards)
        metrics = self._inputs.scoring.weights
        self._deadline.reserve(sum(scoring_seconds(self._folder.handle, metric, cards) for metric in metrics))
