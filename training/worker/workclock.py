"""Divides a rank's time into work and waiting. It also slows a simulated GPU down to its stated speed."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from torch_utils.timing import Stopwatch


class WorkClock:
    """One rank's clock. A `pace` below 1 makes the rank sleep, as if it worked at that fraction of its speed.

    It has two readers with periods of their own: each tick calls `take` and `restart`, and the rebalancer calls `lap`.
    """

    def __init__(self, device: torch.device, pace: float) -> None:
        self._device = device
        self.pace = pace
        self._waits = Stopwatch(device, totals=True)
        self._started = self._resumed = time.perf_counter()
        self._waited = 0.0
        # This is the work from the last restart to the last lap. It is negative if the lap came before the restart.
        self._lapped = 0.0

    def restart(self) -> None:
        self._lapped -= self.take()[0]
        self._waited = 0
        self._started = self._resumed = time.perf_counter()

    def take(self) -> tuple[float, float]:
        """Returns the seconds of work and of waiting since the last restart. On a card, it is the card's waiting."""
        self._waited += self._waits.take_milliseconds().get("waiting", 0) / 1000
        return max(time.perf_counter() - self._started - self._waited, 0), self._waited

    def lap(self) -> float:
        """Returns the seconds of work since the last lap, whatever restarts there have been."""
        before, self._lapped = self._lapped, self.take()[0]
        return self._lapped - before

    def hold_back(self) -> None:
        """Sleeps, so that the work since the last wait takes as long as it would at this rank's pace."""
        if self.pace < 1:
            if self._device.type == "cuda":
                torch.cuda.current_stream(self._device).synchronize()
            time.sleep((time.perf_counter() - self._resumed) * (1 / self.pace - 1))
            self._resumed = time.perf_counter()

    @contextmanager
    def stopped(self) -> Iterator[None]:
        """Counts the block's time as neither work nor waiting."""
        start = time.perf_counter()
        yield
        self._resumed = time.perf_counter()
        self._started += self._resumed - start

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self.hold_back()
        with self._waits.timing("waiting"):
            yield
        self._resumed = time.perf_counter()
