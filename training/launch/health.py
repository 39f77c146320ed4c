"""Heartbeats of the ranks, by which the launcher tells a hung run from a slow one.

Why the ranks ended early.
"""

import enum
import os
import re
import struct
import time
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from dnnlib.errors import NO_ENGINE, InputError, KernelFault, ReportedError, RunError, first_line, ran_out_of_memory
from training.rundir.progress import Diverged

_LAYOUT = struct.Struct("<QQ?q")
# By default a run has hung after this long without progress, or `_SLOWER` times its longest wait if that is more.
HANG_SECONDS = 300
_SLOWER = 5
_PATIENT_SECONDS = 1500  # the least limit while a rank is starting or writing files
_FROZEN_SECONDS = 30  # the limit while a process is known to be suspended


class Reading(NamedTuple):
    """The contents of a rank's heartbeat file."""

    arrivals: int = 0  # how many sums over all ranks it has reached
    beats: int = 0
    patient: bool = True  # it is starting, or writing files, which may take minutes
    step: int = -1  # the last that it has begun


class Heartbeat:
    """Writes one rank's progress to a file that the launcher reads."""

    def __init__(self, path: Path) -> None:
        self._file = os.open(path, os.O_WRONLY | os.O_CREAT)
        self._reading = Reading()

    def __enter__(self) -> "Heartbeat":
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self._file)

    def arrive(self) -> None:
        """Records that the rank has reached a collective."""
        self._post(arrivals=self._reading.arrivals + 1)

    def begin_step(self, step: int) -> None:
        self._post(step=step)

    def beat(self, patient: bool = False) -> None:
        self._post(beats=self._reading.beats + 1, patient=patient)

    @contextmanager
    def patience(self) -> Iterator[None]:
        """Allows the block minutes without a heartbeat."""
        before = self._reading.patient
        self.beat(patient=True)
        yield
        self.beat(before)

    def _post(self, **changes: int) -> None:
        self._reading = self._reading._replace(**changes)  # type: ignore[arg-type]
        with suppress(OSError):
            os.pwrite(self._file, _LAYOUT.pack(*self._reading), 0)


def heartbeat_file(folder: Path, rank: int) -> Path:
    return folder / f"heartbeat-{rank}"


def read_heartbeat(path: Path) -> Reading:
    try:
        return Reading(*_LAYOUT.unpack(path.read_bytes()))
    except (OSError, struct.error):
        return Reading()


class HangWatch:
    """Detects a hang. All ranks soon stand still, and the one to blame has not arrived where the others wait."""

    def __init__(self, limit: float | None) -> None:
        self._limit = limit
        self._looked = time.monotonic()
        self._readings: dict[int, Reading] = {}
        self._longest = self.quiet_seconds = 0.0

    def hung(self, readings: dict[int, Reading], frozen: Sequence[int]) -> list[int]:
        """Returns the ranks that may be to blame for a hang, or none until the limit has passed."""
        now = time.monotonic()
        self.quiet_seconds += min(now - self._looked, 1)  # time in which the launcher too was stopped does not count
        self._looked = now
        if readings != self._readings:
            if any(reading.arrivals for reading in self._readings.values()):
                self._longest = max(self._longest, self.quiet_seconds)
            self._readings = readings
            self.quiet_seconds = 0
        limit = self._limit or max(HANG_SECONDS, _SLOWER * self._longest)
        if frozen:
            return list(frozen) if self.quiet_seconds > min(limit, _FROZEN_SECONDS) else []
        if any(reading.patient for reading in readings.values()):
            limit = max(limit, _PATIENT_SECONDS)
        if self.quiet_seconds <= limit:
            return []
        least = min(reading.arrivals for reading in readings.values())
        return [rank for rank, reading in readings.items() if reading.arrivals == least]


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
