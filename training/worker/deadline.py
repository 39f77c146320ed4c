"""--max-time in rank 0: decides how early to stop, so that the run is saved and has ended in time."""

import collections
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from training.inputs import CYCLE_STEPS
from training.launch.task import OUT_OF_TIME, StopFlag

# A tenth of the time is kept back, within these limits, for leaving and for a save that has not been timed yet.
_LEAST_MARGIN_SECONDS = 2
_MOST_MARGIN_SECONDS = 60
_SCORING_ALLOWANCE = 1.25  # The metrics may take this many times as long as they did.


class TimeLimit(NamedTuple):
    seconds: float = math.inf
    end: float = math.inf  # by time.monotonic, which is the same in every process of a machine

    @classmethod
    def from_now(cls, seconds: float) -> "TimeLimit":
        return cls(seconds, time.monotonic() + seconds)

    @property
    def latest(self) -> float:
        """When the work must be over, for the command to end in time."""
        return self.end - min(max(self.seconds / 10, _LEAST_MARGIN_SECONDS), _MOST_MARGIN_SECONDS)


class Deadline:
    """Keeps the stop flag's deadline ahead of the limit by a margin, and twice the time of a step and a save."""

    def __init__(self, limit: TimeLimit, stop: StopFlag) -> None:
        self.limit = limit
        self._stop = stop
        self._latest = limit.latest
        self._recent: dict[str, collections.deque[float]] = {}  # the seconds of each kind of work
        self._most_reserved = (self._latest - time.monotonic()) / 2
        self._reserved = 0.0
        stop.deadline = self._latest

    @property
    def is_time_to_score(self) -> bool:
        """Whether training must end now, for its last snapshot to be scored in time."""
        return self._reserved > 0 and time.monotonic() >= self._stop.deadline - self._reserved

    def reserve(self, scoring_seconds: float) -> None:
        """Keeps time back for the metrics, unless theirs is unknown (NaN) or they would take more than training."""
        seconds = _SCORING_ALLOWANCE * scoring_seconds
        self._reserved = seconds if seconds <= self._most_reserved else 0.0

    @contextmanager
    def timing(self, work: str) -> Iterator[None]:
        """Times work that a stop will have to wait for."""
        began = time.monotonic()
        yield
        self._recent.setdefault(work, collections.deque(maxlen=CYCLE_STEPS)).append(time.monotonic() - began)
        self._stop.deadline = self._latest - 2 * sum(map(max, self._recent.values()))

    @contextmanager
    def nothing_to_save(self) -> Iterator[None]:
        """Gives the block the time that is kept back for a step and a save."""
        before, self._stop.deadline = self._stop.deadline, self._latest
        yield
        self._stop.deadline = before

    def lift(self) -> None:
        """Forgets that the time has run out. Call it when nothing is left to do."""
        self._stop.deadline = math.inf
        if self._stop.status == OUT_OF_TIME:
            self._stop.status = 0
