"""What rank 0 asks the launcher between steps, so that a run can follow its cards."""

from typing import NamedTuple

from gpu_planner.cards.links import Link
from training.launch.task import Sharing

MOVED = "moved"  # the result of ranks that have saved the run and left, for it to go on with other cards


class ShouldMove(NamedTuple):
    """Asks whether the run's cards are to change. The answer is a bool."""


class Linked(NamedTuple):
    """Reports the link that the ranks have timed. There is no answer."""

    link: Link


class Worked(NamedTuple):
    """Reports each rank's seconds of work in the latest cycle's mean step. The answer is a Rebalancing, or None."""

    seconds: list[float]
    kimg: float


class Rebalancing(NamedTuple):
    sharing: Sharing
    reason: str
