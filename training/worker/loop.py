"""The training loop: steps, and between them ticks, checkpoints, snapshots and metrics.

Every rank runs it. Rank 0 also writes the files that hold tensors, and emits the events.
"""

import enum
import time
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path

from dnnlib.errors import ReportedError
from dnnlib.terminal import RUN_LOG
from metrics.catalogue import Metric
from torch_utils.collectives import ProcessGroup
from torch_utils.statistics import Moments, combine
from training.config.recipe import whole_images
from training.config.resume_command import to_continue
from training.data.loader import Loader
from training.engine.state import TrainingState
from training.events import TRAINING, ProgressUpdate, Started
from training.inputs import CYCLE_STEPS, Inputs
from training.launch.task import MOVED, OUT_OF_TIME, RankContext
from training.rundir.checkpoint import Diverged, Progress
from training.rundir.folder import OpenFolder
from training.rundir.logs import scored_kimgs, scoring_seconds
from training.worker.checkpointer import Checkpointer, finish
from training.worker.deadline import Deadline, TimeLimit
from training.worker.evaluator import Evaluator
from training.worker.setup import Worker, set_up_worker
from training.worker.steering import Steering
from training.worker.ticks import TickTimer, take_rank_figures

_PROGRESS_SECONDS = 0.25


class StopRequest(enum.IntEnum):
    """What a rank asks for after a step. All ranks act on the strongest request."""

    NONE = 0
    CHECKPOINT = 1  # and then go on
    MOVE = 2  # save and leave, for the run to go on with other cards or a new loader
    SCORE_AND_STOP = 3  # while --max-time still has room for the metrics
    STOP = 4


def train(
    inputs: Inputs,
    rank: RankContext,
    loader: Loader | None,
    folder: OpenFolder | None,
    limit: TimeLimit,
    snapshot_steps: frozenset[int] | None,
) -> str | None:
    """Returns MOVED if the run is to go on with other cards."""
    worker = set_up_worker(inputs, rank, loader)
    checkpointer = None
    if rank.number == 0:
        assert folder is not None and loader is not None
        worker.log_kernels(RUN_LOG)
        differ = len(set(worker.all_numerics)) > 1
        RUN_LOG.info(f"Numerics{' by rank' * differ}: {', '.join(worker.all_numerics[: None if differ else 1])}.")
        RUN_LOG.info(f"Run folder: {folder.path}\n")
        checkpointer = Checkpointer(inputs, worker, folder, loader)
    loop = Loop(inputs, worker, checkpointer, limit if checkpointer else TimeLimit(), snapshot_steps)
    try:
        failure = loop.run()
    except Diverged as error:
        error.step = worker.trainer.state.step
        raise
    worker.leave()
    if failure:
        raise failure
    return MOVED if loop.moving else None


class Loop:
    """The training loop of one rank. Only rank 0 has a `checkpointer`."""

    def __init__(
        self,
        inputs: Inputs,
        worker: Worker,
        checkpointer: Checkpointer | None,
        limit: TimeLimit,
        snapshot_steps: frozenset[int] | None,
    ) -> None:
        self._inputs = inputs
        self._worker = worker
        self._checkpointer = checkpointer
        self._snapshot_steps = snapshot_steps
        self._rank = worker.rank
        self._state = worker.trainer.state
        checkpoint = worker.rank.attempt.checkpoint
        self._progress = checkpoint.progress_for(inputs.recipe) if checkpoint else Progress()
        self._timer = TickTimer(self._progress)
        self._evaluator = Evaluator(inputs.scoring, worker.rank, worker.process_group, worker.numerics)
        self._checkpoint_seconds = 60 * inputs.options["state_minutes"]
        self._next_checkpoint = self._next_progress = 0.0
        self._limit = limit
        self._deadline = Deadline(limit, worker.rank.stop)
        self._steering = Steering(worker)
        self._stopping = False
        self.moving = False
        self._failure: ReportedError | None = None

    def run(self) -> ReportedError | None:
        """Trains, and saves the run. Returns the loader's failure, if that is what has stopped it."""
        self._begin()
        first_step = self._state.step
        while not (self._finished or self._stopping or self.moving):
            with self._deadline.timing("step") if self._state.step > first_step else nullcontext():  # The first tunes.
                request = self._worker.step(self._request)
            if request < StopRequest.MOVE and not self._finished and (reason := self._steering.rebalance()):
                if self._checkpointer:
                    self._checkpointer.record_plan(reason)
                request = self._worker.process_group.largest(self._request())  # The new feed may have failed.
            self._stopping = request >= StopRequest.SCORE_AND_STOP
            self._show_progress()
            if self._tick_due or request or self._snapshot_due(tick_ends=False):
                self._pause(request)
            elif self._state.step % CYCLE_STEPS == 0:
                self._progress.count(self._worker.trainer.take_finiteness())
            if request == StopRequest.MOVE and not (self._finished or self._stopping):
                self._move()
            elif request == StopRequest.SCORE_AND_STOP and not self._finished:
                self._rank.stop.set(OUT_OF_TIME)
        if self._checkpointer and not self.moving:
            if self._finished and not (self._progress.metrics_due and self._unscored()):
                self._deadline.lift()
            with self._rank.heartbeat.patience():
                finish(self._checkpointer, self._progress, self._limit.end)
            self._announce_end(self._checkpointer)
        # A run that has stopped needs no new loader.
        return None if self._stopping and self._failure and self._failure.transient else self._failure

    @property
    def _finished(self) -> bool:
        return self._state.step >= self._inputs.recipe.steps

    @property
    def _kimg(self) -> float:
        return self._inputs.recipe.kimg_at(self._state.step)

    @property
    def _tick_due(self) -> bool:
        images = self._progress.tick_images(self._state.step, self._inputs.recipe.batch)
        return self._finished or self._progress.tick == 0 or images >= whole_images(self._inputs.tick_kimg)

    def _snapshot_due(self, tick_ends: bool) -> bool:
        if self._finished or self._snapshot_steps is not None:
            return self._finished or self._state.step in (self._snapshot_steps or ())
        return tick_ends and self._progress.tick % self._inputs.snapshot_ticks == 0

    def _request(self) -> StopRequest:
        if (failure := self._worker.feed.failure) and not self._rank.stop.is_set():
            self._failure = failure
            if failure.transient:
                return StopRequest.MOVE
            self._rank.stop.set()
        if self._rank.stop.is_set():
            self._rank.send("stopping", None)
            return StopRequest.STOP
        if self._deadline.is_time_to_score:
            return StopRequest.SCORE_AND_STOP
        if self._steering.should_move():
            return StopRequest.MOVE
        return StopRequest.CHECKPOINT if time.monotonic() >= self._next_checkpoint else StopRequest.NONE

    def _move(self) -> None:
        """Leaves for other cards, but only if this step has its checkpoint. Otherwise steps would be lost."""
        saved = bool(self._checkpointer and self._checkpointer.has_checkpoint)
        self.moving = self._worker.process_group.gather(saved)[0]
        # Bad gradients pass by themselves, and a loader that has failed ends the attempt anyway.
        if self._checkpointer and not saved and self._progress.gradients_finite and not self._failure:
            RUN_LOG.warning("the cards cannot change until a checkpoint has been saved. Training goes on.")
            self._steering.put_off_moving()

    def _stop_requested(self) -> bool:
        """Says whether any rank has been asked to stop. All ranks call this together."""
        return any(self._worker.process_group.gather(self._rank.stop.is_set()))

    def _show_progress(self) -> None:
        if self._checkpointer and time.monotonic() >= self._next_progress:
            self._next_progress = time.monotonic() + _PROGRESS_SECONDS
            recipe = self._inputs.recipe
            self._rank.emit(
                ProgressUpdate(TRAINING, recipe.images_at(self._state.step), recipe.images_at(recipe.steps))
            )

    def _begin(self) -> None:
        """Starts the attempt, and catches up on any snapshot and metrics that were due when the run last ended."""
        progress = self._progress
        checkpointer = self._checkpointer
        attempt = self._rank.attempt
        # A stop that has come while the loader is stuck must be saved without another step.
        starved = any(self._worker.process_group.gather(bool(self._worker.feed.failure) and self._rank.stop.is_set()))
        if checkpointer:
            self._rank.emit(Started(checkpointer.folder.path, self._kimg, attempt.reason))
            self._steering.report_link()
            checkpointer.begin(progress)
            progress.snapshot_due |= self._finished or starved
            progress.snapshot_due &= not checkpointer.has_snapshot
        progress.metrics_due &= not attempt.restarted  # One of them may be what failed.
        has_changed = bool(checkpointer and checkpointer.has_unsaved_changes)
        self._next_checkpoint = time.monotonic() + (0 if has_changed else self._checkpoint_seconds)
        self._reserve_time_to_score()
        self._snapshot_and_score()
        # A step is made however short the time is, or a job that requeues itself might never get on. Changes too
        # need a step to be saved.
        self._stopping &= not self._worker.process_group.gather(has_changed or self._rank.stop.status == OUT_OF_TIME)[0]
        self._stopping |= starved
        self._worker.clock.restart()

    def _pause(self, request: int) -> None:
        """Does all that is due between two steps. The other ranks wait for rank 0 on the host."""
        worker = self._worker
        progress = self._progress
        tick_ends = self._tick_due
        scheduled = self._snapshot_due(tick_ends)
        # The first snapshot is of networks that have learned nothing yet, and is not worth scoring.
        progress.metrics_due = scheduled and (progress.tick > 0 or self._finished)
        progress.metrics_due |= request == StopRequest.SCORE_AND_STOP
        worker.trainer.flush()
        progress.count(worker.trainer.take_finiteness())
        own = worker.trainer.statistics.take(), worker.feed.unreadable, take_rank_figures(worker) if tick_ends else {}
        with worker.clock.stopped():
            statistics, unreadable, figures = zip(*worker.process_group.gather(own), strict=True)
            so_far = {name: Moments(*values) for name, values in progress.statistics.items()}
            progress.statistics = {name: list(sums) for name, sums in combine([so_far, *statistics]).items()}
            drifted = repair_drift(self._state, worker.process_group)
            with self._rank.heartbeat.patience():
                self._timer.pause()
                if self._checkpointer:
                    self._warn_of(drifted, unreadable)
                    every = self._inputs.config.img_snap
                    if tick_ends and every and progress.tick % every == 0 and not scheduled:
                        self._checkpointer.save_grid()
                if tick_ends:
                    self._end_tick(figures)
                self._stopping |= self._stop_requested()  # A callback may have asked for that at the tick.
                # A stop may come before the next ranks have started, so those that leave save a snapshot too.
                leaving = request == StopRequest.MOVE and progress.gradients_finite
                progress.snapshot_due = scheduled or self._stopping or leaving
                if progress.snapshot_due or request:
                    self._save_checkpoint()
                self._snapshot_and_score()

    def _warn_of(self, drifted: Sequence[int], unreadable: Sequence[dict[str, str]]) -> None:
        for rank in drifted:
            RUN_LOG.warning(f"{self._rank.placement.name_rank(rank)} had drifted from rank 0, and took its state.")
        causes = {name: cause for machine in unreadable for name, cause in machine.items()}
        for name in sorted(causes.keys() - set(self._progress.unreadable)):
            RUN_LOG.warning(f"{causes[name]}. The next readable image takes its place.")
            self._progress.unreadable.append(name)

    def _end_tick(self, figures: Sequence[dict[str, Moments]]) -> None:
        progress = self._progress
        if self._checkpointer:
            simulated = self._rank.placement.plan.simulated
            self._rank.emit(self._timer.end_tick(self._state, self._inputs.recipe, figures, simulated))
            if counts := ", ".join(f"{count} of {phase}" for phase, count in progress.not_finite.items()):
                RUN_LOG.warning(f"gradients that were not finite in this tick: {counts}. NaN counted as 0.")
        progress.start_tick(self._state.step)

    def _save_checkpoint(self) -> None:
        """Saves a checkpoint. That is put off while gradients are not finite, so that the last good one stays."""
        self._next_checkpoint = time.monotonic()
        if self._progress.gradients_finite or self._finished or self._stopping:
            self._next_checkpoint += self._checkpoint_seconds
            if self._checkpointer:
                with self._deadline.timing("checkpoint"):
                    self._checkpointer.save_checkpoint(self._progress)
                if self._checkpointer.folder.is_gone:  # Nothing more could be saved, so the run is rescued now.
                    self._rank.stop.set()

    def _snapshot_and_score(self) -> None:
        """Makes the snapshot and metrics that are due. The checkpoint lists them first, so a cut-off run catches up."""
        progress = self._progress
        checkpointer = self._checkpointer
        if checkpointer and progress.snapshot_due:
            with self._deadline.timing("snapshot"):
                checkpointer.save_snapshot()
        metrics = self._worker.process_group.gather(self._unscored() if progress.metrics_due else [])[0]
        with self._deadline.nothing_to_save():
            if metrics and not self._stop_requested():
                snapshot = checkpointer.snapshot_path if checkpointer else Path()
                for problem in self._evaluator.score(self._state.G_ema, metrics, snapshot, self._kimg):
                    if checkpointer:
                        RUN_LOG.warning(f"{problem} Training goes on.")
        if checkpointer and progress.gradients_finite:
            checkpointer.prune()
        if checkpointer and progress.metrics_due and self._deadline.is_time_to_score and not self._finished:
            self._rank.stop.set(OUT_OF_TIME)  # There would be no time to score a later snapshot.
        elif metrics:
            self._reserve_time_to_score()
        # A stop at a snapshot needs no further step. Any metrics that it cuts short are due when the run continues.
        at_snapshot = bool(checkpointer and checkpointer.has_snapshot)
        self._stopping |= (
            self._stop_requested() and self._worker.process_group.gather(at_snapshot)[0] and progress.gradients_finite
        )
        self._timer.resume()

    def _reserve_time_to_score(self) -> None:
        if self._checkpointer:
            folder = self._checkpointer.folder.handle
            cards = len(self._rank.placement.plan.cards)
            metrics = self._inputs.scoring.weights
            self._deadline.reserve(sum(scoring_seconds(folder, metric, cards) for metric in metrics))

    def _announce_end(self, checkpointer: Checkpointer) -> None:
        why = ", to end within --max-time" * (self._rank.stop.status == OUT_OF_TIME and not self._finished)
        ended = f"{'Finished' if self._finished else 'Stopped'} at {self._kimg:g} kimg{why}"
        RUN_LOG.info(f"\n{ended}: {checkpointer.snapshot_path}")
        if not self._finished:
            command = checkpointer.resume_command(checkpointer.folder.path)
            RUN_LOG.info(to_continue(command, self._rank.placement.node, checkpointer.has_unsaved_changes))

    def _unscored(self) -> list[Metric]:
        if not self._checkpointer:
            return []
        folder = self._checkpointer.folder.handle
        return [metric for metric in self._inputs.scoring.weights if self._kimg not in scored_kimgs(folder, metric)]


def repair_drift(state: TrainingState, process_group: ProcessGroup) -> list[int]:
    """Gives every rank the training state of rank 0 if any differs from it. Returns the ranks that differed."""
    checksums = process_group.gather(state.checksum())
    drifted = [rank for rank, checksum in enumerate(checksums) if checksum != checksums[0]]
    if drifted:
        state.copy_from_master(process_group)
    return drifted
