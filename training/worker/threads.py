"""The threads of a rank that trains on the CPU, if its networks are small or the run is invariant.

The step of a small network is made of hundreds of parallel sections, each a fraction of a millisecond long. If other
work has taken one of the cores, every section waits for a thread that is not running, and the step takes several times
as long as on one thread. So the number of threads must follow the number of free cores.

But torch's results depend on its number of threads, and a run must not depend on the machine's load. The project's own
kernels give the same bits on any number, and do nearly all the arithmetic of such a step. So they alone follow the free
cores, and torch keeps to one thread. Under --invariant torch does so for networks of any size.
"""

import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import psutil
import torch

from torch_utils.kernels.cpu import set_kernel_threads

# The system counts idle time in hundredths of a second, so a shorter measurement would be mostly rounding.
_MEASURING_SECONDS = 0.25
# A core still counts as free if others use this much of it, as the loader and the launcher do.
_TOLERATED_LOAD = 0.25


class _Clocks(NamedTuple):
    wall: float
    # This is the time for which this process's cores have either been idle or worked for it, summed over the cores.
    available: float


class StepThreads:
    """Sets the threads of torch and of the kernels within a `with` block, if it `adapts` or the run is `invariant`."""

    def __init__(self, adapts: bool, invariant: bool = False) -> None:
        # The rank has been given this many threads, and never uses more.
        self._most = torch.get_num_threads()
        self._adapts = adapts and self._most > 1 and sys.platform == "linux"
        self._restricts_torch = self._adapts or invariant

    def __enter__(self) -> "StepThreads":
        if self._restricts_torch:
            torch.set_num_threads(1)
            set_kernel_threads(1 if self._adapts else self._most)
        if self._adapts:
            self._last = _read_clocks()
        return self

    def __exit__(self, *_: object) -> None:
        if self._restricts_torch:
            torch.set_num_threads(self._most)
            set_kernel_threads(None)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Gives torch all its threads back for the block, for work on larger networks such as those of the metrics."""
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()

    def follow_free_cores(self) -> None:
        """Gives the kernels one thread for each core that has lately been free. Call this between steps."""
        if self._adapts and time.monotonic() - self._last.wall >= _MEASURING_SECONDS:
            now = _read_clocks()
            free_cores = (now.available - self._last.available) / (now.wall - self._last.wall)
            set_kernel_threads(max(1, min(math.floor(free_cores + _TOLERATED_LOAD), self._most)))
            self._last = now


def _read_clocks() -> _Clocks:
    allowed = os.sched_getaffinity(0)
    idle = sum(times.idle + times.iowait for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in allowed)
    return _Clocks(time.monotonic(), idle + time.process_time())
