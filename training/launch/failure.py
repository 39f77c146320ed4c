"""Why the ranks ended early."""

import enum
import re
import time
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field

from dnnlib.errors import NO_ENGINE, InputError, KernelFault, ReportedError, RunError, first_line, ran_out_of_memory
from training.rundir.checkpoint import Diverged

_CUDNN_HINT = "cuDNN failed with memory to spare. CUDNN_LOGLEVEL_DBG=2 CUDNN_LOGDEST_DBG=stderr makes it say why."


class Cause(enum.IntEnum):
    """The kinds of failure. One failure brings others about, and the lowest of them is taken for the root cause."""

    BAD_INPUT = enum.auto()
    DIVERGED = enum.auto()
    FINAL = enum.auto()  # a restart would only meet it again
    KERNEL_FAULT = enum.auto()  # while the project's kernels were being checked
    OUT_OF_MEMORY = enum.auto()
    NCCL_UNUSABLE = enum.auto()  # with or without peer-to-peer copies
    DIED = enum.auto()
    HUNG = enum.auto()
    FAULT = enum.auto()
    LOST_PEER = enum.auto()


@dataclass(frozen=True)
class Failure:
    """Why a launch failed, in a form that can be sent between processes and machines."""

    cause: Cause
    text: str
    rank: int | None = None
    linking: bool = False  # the ranks had met, and were checking their links
    gist: str = ""  # The error in one line, the same on every rank. Set only if it may be a bug.
    step: int = -1  # the last that the rank had begun, if any
    time: float = field(default_factory=time.time)

    def error(self, more: str = "") -> ReportedError:
        gap = "\n" if "\n" in self.text else " "
        kind = {Cause.BAD_INPUT: InputError, Cause.DIVERGED: Diverged}.get(self.cause, ReportedError)
        error = kind(f"{self.text}{gap}{more}".strip())
        if isinstance(error, Diverged):
            error.step = self.step
        return error

    def repeats(self, earlier: "Failure | None") -> bool:
        """Says whether `earlier` was the same error at the same step, as with a bug, and seldom with hardware."""
        return earlier is not None and bool(self.gist) and (self.gist, self.step) == (earlier.gist, earlier.step)


def root_of(failures: Iterable[Failure | None]) -> Failure | None:
    """Returns the failure that most likely caused the others."""
    return min(filter(None, failures), key=lambda failure: (failure.cause, failure.time), default=None)


def failure_from(error: Exception, rank: int, name: str) -> Failure:
    cause, text = _classify(error)
    # Torch and the driver raise RuntimeError for a failing card and for a caller's mistake alike.
    doubtful = cause is Cause.FAULT and isinstance(error, RuntimeError) and "NCCL" not in str(error)
    gist = re.sub(r"0x[0-9a-f]+|cuda:\d+", "...", first_line(error)) if doubtful else ""
    text = text if isinstance(error, InputError | RunError) else f"{name} failed: {text}"
    return Failure(cause, text, rank, gist=gist)


def _classify(error: Exception) -> tuple[Cause, str]:
    text = str(error)
    if isinstance(error, InputError):
        return Cause.BAD_INPUT, text
    if isinstance(error, Diverged):
        return Cause.DIVERGED, text
    if isinstance(error, KernelFault):
        return Cause.KERNEL_FAULT, text
    if isinstance(error, ReportedError) and not error.transient:
        return Cause.FINAL, text
    if "NCCL" in text:  # its "out of memory" is seldom about the batch
        return _classify_nccl(text)
    if ran_out_of_memory(error):
        return Cause.OUT_OF_MEMORY, f"it ran out of memory ({first_line(error).partition('. ')[0][:200]})."
    if isinstance(error, ReportedError):
        return Cause.FAULT, text
    if "Connection" in text and "peer" in text:  # Gloo's words
        return Cause.LOST_PEER, "it lost contact with another rank."
    if isinstance(error, OSError) and error.strerror:
        return Cause.FAULT, f"{error.strerror}{f': {error.filename}' if error.filename else ''}."
    trace = "\n" + "".join(traceback.format_exception(error)).rstrip()
    if NO_ENGINE in text:
        trace += f"\n{_CUDNN_HINT}"
    return Cause.FAULT if isinstance(error, RuntimeError) else Cause.FINAL, trace


def _classify_nccl(text: str) -> tuple[Cause, str]:
    if refusal := re.search(r"nvmlDevice\w+\((\d+).*", text):
        return Cause.NCCL_UNUSABLE, (
            f"NCCL opens every card that nvidia-smi lists, hidden or not, and card {refusal[1]} does not answer "
            f"({refusal[0]}). Reboot to get that card back, or use a container that is given only the others."
        )
    if shortage := re.search(r".*/dev/shm/nccl.*", text):
        return Cause.NCCL_UNUSABLE, f"/dev/shm is too small for NCCL ({shortage[0]}). In Docker, add --shm-size=1g."
    return Cause.FAULT, f"{text}\nNCCL_DEBUG=INFO shows more."
