"""Long work that each rank does at its own pace, in such a way that either all of them finish it or all fail."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

from torch import Tensor

from dnnlib.errors import ReportedError, first_line, ran_out_of_memory
from dnnlib.micro_batches import ShrinkingMicroBatches
from gpu_planner.plans.arithmetic import apportion
from metrics.catalogue import MetricCancelled, MetricError
from torch_utils.collectives import ProcessGroup
from training.engine.schedule import Samples, consecutive

# This gets the samples done and their total, and returns True to cancel the work.
Progress = Callable[[int, int], bool | None]

_T = TypeVar("_T")
_MEETING_SECONDS = 2.0


class _Status(NamedTuple):
    """What a rank reports at a meeting, where all ranks exchange their progress."""

    finished: bool
    done: int
    messages: list[Any]
    problem: str | None
    cancel: bool


def _ignore(message: Any) -> None:
    pass


class SharedWork:
    """Divides work among the ranks in stages, during which they meet every few seconds to exchange their status.

    Within a stage the only collective is the meeting. All meetings are alike, so it does not matter where in its work a
    rank is when it comes to one. A rank that has failed or finished just keeps coming, and so nobody waits for ever.
    """

    def __init__(
        self, name: str, process_group: ProcessGroup, shares: Sequence[int], batch: int, progress: Progress
    ) -> None:
        self._name = name
        self._process_group = process_group
        self._shares = shares
        self._progress = progress
        self._micro_batches = ShrinkingMicroBatches(batch)
        # The caller sets this to the samples of all stages. Until then no progress is reported.
        self.total = 0
        self._receive: Callable[[Any], None] = _ignore
        self._arrived: list[Any] = []
        self._unsent: list[Any] = []
        self._own_done = self._all_done = 0
        self._met = time.monotonic()
        self._in_meeting = False

    def stage(self, work: Callable[[], _T], receive: Callable[[Any], None] = _ignore) -> _T:
        """Runs `work` on all ranks together. Returns once all have finished, and rank 0 has received all they sent."""
        self._receive = receive if self._process_group.rank == 0 else _ignore
        try:
            result = work()
        except Exception as error:
            # An error from within a meeting is either known to all ranks, or means that they cannot be reached.
            if self._in_meeting:
                raise
            self._meet(finished=True, failure=error)
        while not self._meet(finished=True):
            pass
        return result

    def from_master(self, work: Callable[[], _T]) -> _T:
        """Runs a stage in which rank 0 alone works, and returns its result on all ranks."""
        result = self.stage(lambda: work() if self._process_group.rank == 0 else None)
        return cast(_T, self._process_group.gather(result)[0])

    def pause(self) -> None:
        """Meets the other ranks if a meeting is due. Long work must call this often."""
        if time.monotonic() - self._met >= _MEETING_SECONDS:
            self._meet(finished=False)

    def send(self, message: Any) -> None:
        """Queues a message for rank 0, which gets it after the next meeting."""
        self._unsent.append(message)

    def micro_batches(
        self, samples: Sequence[int], compute: Callable[[Samples], Tensor]
    ) -> Iterator[tuple[int, Tensor]]:
        """Yields the start and the result of each micro-batch of this rank's share. They halve if memory runs out."""
        own = consecutive(apportion(len(samples), self._shares))[self._process_group.rank]
        for part, rows in self._micro_batches.over(own, lambda at: compute(tuple(samples[at.start : at.stop]))):
            yield part.start, rows
            self._own_done += len(part)
            self.pause()

    def _meet(self, finished: bool, failure: Exception | None = None) -> bool:
        """Exchanges status with the other ranks, and returns whether all have finished."""
        cancel = False
        try:
            # Messages from the last meeting are handled just before this one, so that a failure can be reported at it.
            while self._arrived:
                self._receive(self._arrived.pop(0))
            cancel = bool(self.total and self._progress(self._all_done, self.total))
        except Exception as error:
            failure = failure or error
        self._in_meeting = True
        problem = None if failure is None else _describe(failure)
        statuses = self._process_group.gather(_Status(finished, self._own_done, self._unsent, problem, cancel))
        for rank, status in enumerate(statuses):
            if status.problem:
                where = f" on rank {rank}" if len(statuses) > 1 else ""
                raise MetricError(f"{self._name} failed{where}: {status.problem}.") from failure
        if any(status.cancel for status in statuses):
            raise MetricCancelled(f"{self._name} was cancelled.")
        self._arrived = [message for status in statuses for message in status.messages]
        self._unsent = []
        self._all_done = sum(status.done for status in statuses)
        self._met = time.monotonic()
        self._in_meeting = False
        return all(status.finished for status in statuses) and not self._arrived


def _describe(error: Exception) -> str:
    if isinstance(error, ReportedError):
        return first_line(error)
    return f"{'out of memory' if ran_out_of_memory(error) else type(error).__name__} ({first_line(error)})"
