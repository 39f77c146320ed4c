"""A rank's part in changing a run's shares or cards while it trains.

The ranks decide nothing here. Rank 0 asks the launcher's `ElasticController` (training/runs/elastic_controller.py,
which describes the whole exchange), and all ranks act on its answer. They take up new shares between two steps. To give
a card back or to take another, they save the run and exit, and the launcher starts new ranks on the new cards.
"""

import time

from dnnlib.terminal import RUN_LOG
from training.inputs import CYCLE_STEPS
from training.launch.task import LinkTiming, RankTiming, Rebalancing, ShouldMove
from training.worker.setup import Worker

# A question is a round trip to the launcher, so a run with very short steps does not ask after each of them.
_POLL_SECONDS = 0.1
_RETRY_MOVE_SECONDS = 60


class ElasticClient:
    """Talks to the launcher's `ElasticController` on behalf of one rank."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._next_poll = 0.0

    def report_link(self) -> None:
        """Tells the launcher how fast the ranks found their link to be, which bears on the best shares and cards."""
        if self._worker.link and self._worker.rank.number == 0:
            self._worker.rank.send("question", LinkTiming(self._worker.link))

    def should_move(self) -> bool:
        """Says whether the launcher wants the ranks to save and exit. Only rank 0 asks, and the others get False."""
        rank = self._worker.rank
        if rank.number != 0 or not rank.attempt.may_move or time.monotonic() < self._next_poll:
            return False
        self._next_poll = time.monotonic() + _POLL_SECONDS
        return bool(rank.send("question", ShouldMove()))

    def postpone_move(self) -> None:
        self._next_poll = time.monotonic() + _RETRY_MOVE_SECONDS

    def rebalance(self) -> Rebalancing | None:
        """Reports the ranks' times, and takes up the new shares if the launcher answers with any.

        All ranks call this together at the end of a cycle, and all get the same result.
        """
        worker = self._worker
        if not worker.rank.attempt.rebalances:
            return None
        step_seconds = worker.clock.lap() / CYCLE_STEPS
        kimg = worker.inputs.recipe.kimg_at(worker.trainer.state.step)
        with worker.clock.stopped():
            timing = RankTiming(worker.process_group.gather(step_seconds), kimg)
            answer = worker.rank.send("question", timing) if worker.rank.number == 0 else None
            change: Rebalancing | None = worker.process_group.gather(answer)[0]
        if change is None:
            return None
        # The clock runs during the change, so that the rebalancer learns from the next cycle what a change costs.
        with worker.rank.heartbeat.patience():
            worker.reshare(change.sharing)
        # The next step will be slow, because cuDNN tunes its convolutions for the new sizes.
        worker.rank.heartbeat.beat(patient=True)
        if worker.rank.number == 0:
            worker.log_graph_problems(RUN_LOG)
        return change
