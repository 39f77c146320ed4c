"""Why the ranks ended early."""

import enum
import time
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field

from dnnlib.errors import InputError, ReportedError, ran_out_of_memory
from training.records.progress import RunError


class Cause(enum.IntEnum):
    """One failure brings others about. The lowest of these is taken for the true one."""

    BAD_INPUT = enum.auto()
    FINAL = enum.auto()  # a restart would only meet it again
    OUT_OF_MEMORY = enum.auto()
    DIED = enum.auto()
    HUNG = enum.auto()
    FAULT = enum.auto()
    LOST_PEER = enum.auto()


@dataclass(frozen=True)
class Failure:
    cause: Cause
    text: str
    rank: int | None = None
    linking: bool = False  # the ranks had met, and were checking their links
    time: float = field(default_factory=time.time)

    def error(self, more: str = "") -> ReportedError:
        return (InputError if self.cause is Cause.BAD_INPUT else ReportedError)(f"{self.text} {more}".strip())


def root_of(failures: Iterable[Failure | None]) -> Failure | None:
    return min(filter(None, failures), key=lambda failure: (failure.cause, failure.time), default=None)


def failure_from(error: Exception, rank: int, name: str) -> Failure:
    cause, text = _classify(error)
    return Failure(cause, text if isinstance(error, InputError | RunError) else f"{name} failed: {text}", rank)


def _classify(error: Exception) -> tuple[Cause, str]:
    text = str(error)
    if isinstance(error, InputError):
        return Cause.BAD_INPUT, text
    if isinstance(error, ReportedError):
        return Cause.FAULT if error.transient else Cause.FINAL, text
    if "NCCL" in text:  # its "out of memory" is seldom about the batch
        return Cause.FAULT, f"{text}\nNCCL_DEBUG=INFO shows more. In Docker, NCCL needs --shm-size=1g."
    if "Connection" in text and "peer" in text:  # Gloo's words
        return Cause.LOST_PEER, "it lost contact with another rank."
    if ran_out_of_memory(error):
        return (
            Cause.OUT_OF_MEMORY,
            f"it ran out of memory ({text.partition('. ')[0].strip()[:200] or type(error).__name__}).",
        )
    if isinstance(error, OSError) and error.strerror:
        return Cause.FAULT, f"{error.strerror}{f': {error.filename}' if error.filename else ''}."
    # Torch and the driver raise RuntimeError. Anything else is a mistake in this program.
    trace = "\n" + "".join(traceback.format_exception(error)).rstrip()
    return Cause.FAULT if isinstance(error, RuntimeError) else Cause.FINAL, trace
