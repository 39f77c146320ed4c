"""The training loop, which every rank runs: steps, and between them ticks, checkpoints, snapshots and metrics.

After each step the ranks pool their requests in one all-reduce on the host, and training/worker/decision.py turns the
result into a `Decision`, which is the same on all of them. Every collective here is reached either unconditionally or
under a condition that all ranks have agreed on. What only rank 0 does is in training/worker/master.py.
"""

import time
from contextlib import nullcontext
from pathlib import Path

from dnnlib.errors import ReportedError
from dnnlib.terminal import RUN_LOG
from metrics.catalogue import Metric
from torch_utils.collectives import ProcessGroup
from torch_utils.statistics import Moments, combine
from training.data.loader import Loader
from training.engine.state import TrainingState
from training.inputs import Inputs
from training.launch.task import GROWN, MOVED, OUT_OF_TIME, RankContext
from training.rundir.folder import OpenFolder
from training.rundir.progress import Diverged, Progress
from training.worker.algorithms import apart_from_training
from training.worker.deadline import Deadline, TimeLimit
from training.worker.decision import Decision, Due, Outcome, Request, Status, confirm, decide, revise, what_is_due
from training.worker.elastic_client import ElasticClient
from training.worker.evaluator import Evaluator
from training.worker.master import Master
from training.worker.setup import Worker, set_up_worker
from training.worker.ticks import take_rank_figures


def train(
    inputs: Inputs,
    rank: RankContext,
    loader: Loader | None,
    folder: OpenFolder | None,
    limit: TimeLimit,
    snapshot_steps: frozenset[int] | None,
) -> str | None:
    """Trains as one rank. Returns MOVED if the run is to go on with other cards, or GROWN with a larger batch."""
    worker = set_up_worker(inputs, rank, loader)
    with worker.threads:
        loop = Loop(worker, folder, limit, snapshot_steps)
        try:
            outcome = loop.run()
        except Diverged as error:
            error.step = worker.trainer.state.step
            raise
    worker.leave()
    # A loader's failure is raised only now that the run is saved. A transient one makes the launcher restart the
    # ranks, so it is not raised if the run has ended anyway.
    if (failure := loop.loader_failure) and not (failure.transient and outcome.ends_run):
        raise failure
    return {Outcome.MOVE: MOVED, Outcome.GROW: GROWN}.get(outcome)


class Loop:
    """The training loop of one rank."""

    def __init__(
        self, worker: Worker, folder: OpenFolder | None, limit: TimeLimit, snapshot_steps: frozenset[int] | None
    ) -> None:
        self._worker = worker
        self._inputs = inputs = worker.inputs
        self._rank = rank = worker.rank
        self._group = worker.process_group
        self._state = worker.trainer.state
        self._first_step = self._state.step
        self._snapshot_steps = snapshot_steps
        checkpoint = rank.attempt.checkpoint
        self._progress = checkpoint.progress_for(inputs.recipe) if checkpoint else Progress()
        self._evaluator = Evaluator(inputs.scoring, rank, self._group, worker.numerics)
        self._elastic = ElasticClient(worker)
        self._next_checkpoint = 0.0
        # Rank 0 keeps the time for all, since only it knows how long saving takes.
        self._deadline = Deadline(limit if rank.number == 0 else TimeLimit(), rank.stop)
        self._master: Master | None = None
        if rank.number == 0:
            assert folder is not None and worker.loader is not None
            self._master = Master(worker, folder, worker.loader, self._progress, self._deadline)
        self.loader_failure: ReportedError | None = None

    def run(self) -> Outcome:
        """Trains until the run finishes, stops or moves to other cards, and leaves it saved."""
        outcome = self._begin()
        while outcome is Outcome.CONTINUE:
            request = self._train_step()
            decision = decide(request, self._due())
            if decision.rebalance:
                decision = self._rebalance(decision)
            if self._master:
                self._master.show_progress()
            if decision.pause:
                outcome = self._pause(decision)
            elif decision.due.cycle_end:
                self._check_gradients()
        self._end(outcome)
        return outcome

    def _begin(self) -> Outcome:
        """Starts the attempt, and catches up on any snapshot and metrics that were due when the run last ended."""
        stop = self._rank.stop
        # If the run was stopped while the loader was stuck, there is no batch, so it must stop without a step.
        stopped_without_batch = self._group.gather(bool(self._worker.feed.failure) and stop.is_set())
        intended = Outcome.STOP if any(stopped_without_batch) else Outcome.CONTINUE
        if self._due().finish:
            intended = Outcome.FINISH

        has_changes = False
        if self._master:
            self._master.announce_start()
            self._elastic.report_link()
            self._master.begin(ends_at_once=intended.ends_run)
            has_changes = self._master.checkpointer.has_unsaved_changes
        self._next_checkpoint = time.monotonic() + (0 if has_changes else self._inputs.checkpoint_seconds)
        # After a restart the metrics are not tried again, because one of them may be what failed.
        if self._rank.attempt.restarted:
            self._progress.metrics_due = False
        self._snapshot_and_score()

        status = self._gather_status()
        # Changed settings reach a checkpoint only after one more step. A step is also made however short --max-time is,
        # or a job that requeues itself might never get any further.
        needs_step = self._group.gather(has_changes or (stop.status == OUT_OF_TIME and not status.out_of_patience))[0]
        self._worker.clock.restart()
        return intended if needs_step else confirm(intended, status)

    def _train_step(self) -> Request:
        """Makes one step, and returns the highest request of any rank."""
        # The first step tunes the convolutions, so its time says nothing of how long a stop will have to wait.
        is_first = self._state.step == self._first_step
        with nullcontext() if is_first else self._deadline.timing("step"):
            return Request(self._worker.step(self._own_request))

    def _own_request(self) -> Request:
        stop = self._rank.stop
        if (failure := self._worker.feed.failure) and not stop.is_set():
            self.loader_failure = failure
            if failure.transient:
                return Request.MOVE
            stop.set()
        if stop.is_set():
            # From here on the launcher must not answer a failure with a restart.
            self._rank.send("stopping", None)
            return Request.STOP
        if self._deadline.is_time_to_score:
            return Request.SCORE_AND_STOP
        if self._elastic.should_move():
            return Request.MOVE
        if time.monotonic() >= self._next_checkpoint:
            return Request.CHECKPOINT
        return Request.GRID if self._master and self._master.is_grid_overdue else Request.NONE

    def _due(self) -> Due:
        return what_is_due(self._state.step, self._progress, self._inputs, self._snapshot_steps)

    def _rebalance(self, decision: Decision) -> Decision:
        change = self._elastic.rebalance()
        if change is None:
            return decision
        if self._master:
            self._master.checkpointer.record_plan(change.reason)
        # New shares come with a new feed, which may have failed to get its first batch. So the ranks ask again.
        request = Request(self._group.largest(self._own_request()))
        return decide(request, decision.due)

    def _check_gradients(self) -> None:
        """Counts the gradients that were not finite, and raises if the run has diverged. This waits for the card."""
        self._progress.count(self._worker.trainer.take_finite_flags())

    def _pause(self, decision: Decision) -> Outcome:
        """Does all that has been decided between two steps. The other ranks wait for rank 0 on the host."""
        worker = self._worker
        worker.trainer.flush()
        self._check_gradients()
        statistics = worker.trainer.statistics.take()
        figures = take_rank_figures(worker) if decision.due.tick else {}
        with worker.clock.stopped():
            self._add_statistics(statistics)
            drifted = repair_drift(self._state, self._group)
            with self._rank.heartbeat.patience():
                self._report(decision, figures, drifted)
                decision = revise(decision, self._gather_status())
                self._checkpoint(decision)
                self._snapshot_and_score()
                outcome = confirm(decision.then, self._gather_status())
        if decision.then is Outcome.MOVE and outcome is Outcome.CONTINUE:
            self._postpone_move()
        return outcome

    def _add_statistics(self, own: dict[str, Moments]) -> None:
        """Adds all ranks' statistics to the tick's. Those are part of a checkpoint, so that a tick can span a stop."""
        earlier = {name: Moments(*values) for name, values in self._progress.statistics.items()}
        total = combine([earlier, *self._group.gather(own)])
        self._progress.statistics = {name: list(sums) for name, sums in total.items()}

    def _report(self, decision: Decision, own_figures: dict[str, Moments], drifted: list[int]) -> None:
        """Has rank 0 warn of what went wrong since the last pause, and ends the tick if that is due."""
        due = decision.due
        unreadable, figures = zip(*self._group.gather((self._worker.feed.unreadable, own_figures)), strict=True)
        if self._master:
            self._master.timer.pause()
            self._master.warn_of(drifted, unreadable)
            if due.grid:
                self._master.save_grid()
            elif self._master.is_grid_overdue and not decision.snapshot:
                self._master.save_timed_grid()
            if due.tick:
                self._master.report_tick(figures)
        if due.tick:
            self._progress.start_tick(self._state.step)

    def _gather_status(self) -> Status:
        own = Status(self._rank.stop.is_set(), self._progress.gradients_finite)
        if self._master:
            saved = self._master.checkpointer
            own = own._replace(
                has_checkpoint=saved.has_checkpoint,
                has_snapshot=saved.has_snapshot,
                out_of_patience=self._master.is_out_of_patience,
            )
        statuses = self._group.gather(own)
        return statuses[0]._replace(stop_requested=any(status.stop_requested for status in statuses))

    def _checkpoint(self, decision: Decision) -> None:
        # The checkpoint lists the snapshot and metrics that follow it, so that a run that is cut off catches up.
        self._progress.snapshot_due = decision.snapshot
        self._progress.metrics_due = decision.score
        self._progress.metrics_scheduled = decision.due.metrics
        if decision.checkpoint_postponed:
            self._next_checkpoint = time.monotonic()
        elif decision.checkpoint:
            self._next_checkpoint = time.monotonic() + self._inputs.checkpoint_seconds
            if self._master:
                self._master.save_checkpoint()

    def _snapshot_and_score(self) -> None:
        """Saves the snapshot and computes the metrics that the progress lists as due. A stop skips the metrics."""
        master = self._master
        if master and self._progress.snapshot_due:
            master.save_snapshot()
        metrics = self._group.gather(master.metrics_to_compute() if master else [])[0]
        if metrics:
            with self._deadline.nothing_to_save():
                status = self._gather_status()
                if not status.stop_requested:
                    with self._worker.threads.suspended():
                        apart_from_training(self._worker.device, self._rank.compute, lambda: self._score(metrics))
        if master:
            master.after_scoring(metrics)
            master.timer.resume()

    def _score(self, metrics: list[Metric]) -> None:
        snapshot = self._master.checkpointer.snapshot_path if self._master else Path()
        kimg = self._inputs.recipe.kimg_at(self._state.step)
        for problem in self._evaluator.score(self._state.G_ema, metrics, snapshot, kimg):
            if self._master:
                RUN_LOG.warning(f"{problem} Training goes on.")

    def _postpone_move(self) -> None:
        # After a loader's failure there is nothing to postpone, since the next step raises it and ends the attempt.
        if self._master and not self.loader_failure:
            RUN_LOG.warning("the cards cannot change until a checkpoint has been saved. Training goes on.")
            self._elastic.postpone_move()

    def _end(self, outcome: Outcome) -> None:
        # The stop flag is set only now. Setting it earlier would have cancelled the last metrics.
        if outcome is Outcome.OUT_OF_TIME:
            self._rank.stop.set(OUT_OF_TIME)
        if self._master and outcome.ends_run:
            self._master.end()
        if self._master and outcome is Outcome.GROW:
            self._master.hand_over()


def repair_drift(state: TrainingState, process_group: ProcessGroup) -> list[int]:
    """Gives every rank the training state of rank 0 if any differs from it. Returns the ranks that differed."""
    checksums = process_group.gather(state.checksum())
    drifted = [rank for rank, checksum in enumerate(checksums) if checksum != checksums[0]]
    if drifted:
        state.copy_from_master(process_group)
    return drifted
