"""Keeps a run within --max-time: rank 0 works out how early to stop, so that saving and scoring end in time."""

import collections
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from training.inputs import CYCLE_STEPS
from training.launch.task import OUT_OF_TIME, StopFlag

# A tenth of the time is kept back, within these limits, for exiting and for a save that has not been timed yet.
_MIN_MARGIN_SECONDS = 2
_MAX_MARGIN_SECONDS = 60
# The metrics are allowed this many times as long as they took before.
_SCORING_ALLOWANCE = 1.25


class TimeLimit(NamedTuple):
    """The length of --max-time, and its end by time.monotonic, which is the same in every process of a machine."""

    seconds: float = math.inf
    end: float = math.inf
    # This is when the run's first ranks were started, which may be after a wait for cards.
    start: float = 0

    @classmethod
    def from_now(cls, seconds: float) -> "TimeLimit":
        return cls(seconds, time.monotonic() + seconds)

    @property
    def margin(self) -> float:
        return min(max(self.seconds / 10, _MIN_MARGIN_SECONDS), _MAX_MARGIN_SECONDS)

    @property
    def latest(self) -> float:
        """When the work must be over, for the command to end in time."""
        return self.end - self.margin


def reserve_for_scoring(scoring_seconds: float, job_seconds: float) -> float:
    """Returns the time to keep back for metrics: none if theirs is unknown (NaN), or would exceed the training's."""
    seconds = _SCORING_ALLOWANCE * scoring_seconds
    return seconds if seconds <= job_seconds / 2 else 0.0


class Deadline:
    """Sets the stop flag's deadline early enough for the run to be saved within the limit.

    Besides the limit's margin, it allows twice the longest recent time of a step, a checkpoint and a snapshot.
    """

    def __init__(self, limit: TimeLimit, stop: StopFlag) -> None:
        self.limit = limit
        self._stop = stop
        self._latest = limit.latest
        self._recent_seconds: dict[str, collections.deque[float]] = {}
        self._seconds_for_these_ranks = self._latest - time.monotonic()
        self._reserved = 0.0
        stop.deadline = self._latest

    @property
    def is_time_to_score(self) -> bool:
        """Whether training must end now, for its last snapshot to be scored in time."""
        return self._reserved > 0 and time.monotonic() >= self._stop.deadline - self._reserved

    def reserve(self, scoring_seconds: float) -> None:
        """Keeps time back for metrics that have taken so long, unless these ranks have started too late for them."""
        can_fit = scoring_seconds < self._seconds_for_these_ranks
        self._reserved = reserve_for_scoring(scoring_seconds, self._latest - self.limit.start) if can_fit else 0.0

    @contextmanager
    def timing(self, work: str) -> Iterator[None]:
        """Times work that a stop will have to wait for."""
        began = time.monotonic()
        yield
        self._recent_seconds.setdefault(work, collections.deque(maxlen=CYCLE_STEPS)).append(time.monotonic() - began)
        self._stop.deadline = self._latest - 2 * sum(map(max, self._recent_seconds.values()))

    @contextmanager
    def nothing_to_save(self) -> Iterator[None]:
        """Lets the block use the time that is kept back for a step and a save, as the run is saved already."""
        before, self._stop.deadline = self._stop.deadline, self._latest
        yield
        self._stop.deadline = before

    def lift(self) -> None:
        """Forgets that the time has run out, so that a finished run does not exit as if it had been stopped."""
        self._stop.deadline = math.inf
        if self._stop.status == OUT_OF_TIME:
            self._stop.status = 0
