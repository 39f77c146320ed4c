"""Notices a card that has become slower during a run, as a hot or shared one does."""

import statistics
from collections.abc import Sequence

_SLOWER = 1.25
_LEAST_STEPS = 16  # fewer do not hold the same phases


class SlowdownWatch:
    def __init__(self) -> None:
        self._steps, self._work = 0, list[float]()
        self._best: list[float] = []
        self._named: set[int] = set()

    def slowed(self, work_seconds: Sequence[float], steps: int) -> dict[int, float]:
        """From each rank's work in the latest steps: those that have newly slowed, with the factor.

        A rank is measured against its own best, and against how the others fare, which allows for a busy host.
        """
        self._work = [old + new for old, new in zip(self._work or [0] * len(work_seconds), work_seconds, strict=True)]
        self._steps += steps
        if self._steps < _LEAST_STEPS:
            return {}
        now = [max(seconds, 1e-9) / self._steps for seconds in self._work]
        self._best = list(map(min, self._best or now, now))
        self._steps, self._work = 0, []
        factors = [seconds / best for seconds, best in zip(now, self._best, strict=True)]
        slow = set()
        for rank, factor in enumerate(factors):
            others = factors[:rank] + factors[rank + 1 :]
            if factor > _SLOWER * statistics.median_low(others or [1]):
                slow.add(rank)
        fresh, self._named = slow - self._named, slow
        return {rank: factors[rank] for rank in sorted(fresh)}
