"""A rank's part in following the cards: it asks the launcher between steps, and takes up new shares."""

import time

from dnnlib.terminal import RUN_LOG
from training.inputs import CYCLE_STEPS
from training.launch.task import Linked, RankTiming, Rebalancing, ShouldMove
from training.worker.setup import Worker

_ASKING_SECONDS = 0.1
_AFTER_A_FAILED_MOVE_SECONDS = 60


class Steering:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._next_question = 0.0

    def report_link(self) -> None:
        if self._worker.link and self._worker.rank.number == 0:
            self._worker.rank.send("question", Linked(self._worker.link))

    def should_move(self) -> bool:
        """Says on rank 0 whether the launcher wants the ranks to save and leave."""
        rank = self._worker.rank
        if rank.number or not rank.attempt.may_move or time.monotonic() < self._next_question:
            return False
        self._next_question = time.monotonic() + _ASKING_SECONDS
        return bool(rank.send("question", ShouldMove()))

    def put_off_moving(self) -> None:
        self._next_question = time.monotonic() + _AFTER_A_FAILED_MOVE_SECONDS

    def rebalance(self) -> str:
        """Reports the ranks' times when a cycle ends. Returns why the shares have changed, or "" if they have not.

        All ranks call this together, after each step. Only whole cycles compare, since they all hold the same phases.
        """
        worker = self._worker
        step = worker.trainer.state.step
        if not worker.rank.attempt.rebalances or step % CYCLE_STEPS:
            return ""
        worked = worker.clock.lap() / CYCLE_STEPS
        with worker.clock.stopped():
            report = RankTiming(worker.process_group.gather(worked), worker.inputs.recipe.kimg_at(step))
            answer = worker.rank.send("question", report) if worker.rank.number == 0 else None
            change: Rebalancing | None = worker.process_group.gather(answer)[0]
        if change is None:
            return ""
        with worker.rank.heartbeat.patience():  # This counts as work, so that the next cycle shows what it has cost.
            worker.reshare(change.sharing)
        worker.rank.heartbeat.beat(patient=True)  # The next step tunes the convolutions for the new sizes.
        if worker.rank.number == 0:
            worker.log_graph_problems(RUN_LOG)
        return change.reason
