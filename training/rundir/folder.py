"""Makes, locks and holds open the folder of one run.

The lock file also records who last held the run and how far it got, which is how other programs know a run's state.
"""

import fcntl
import json
import logging
import os
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import psutil
from msgspec.structs import replace

from dnnlib import files
from dnnlib.errors import InputError
from dnnlib.files import append
from dnnlib.terminal import RUN_LOG, line_of
from dnnlib.text import printable, printable_lines
from training.rundir.codec import Record, encode, read_object, salvage
from training.rundir.outdir import next_number

LOCK_NAME = ".lock"
LOG_NAME = "log.txt"
# A branch starts from this copy of its parent's checkpoint, since the parent may delete the original.
PARENT_COPY = ".parent-checkpoint"

# The reason that is recorded for a run that --max-time has stopped.
TIME_RAN_OUT = "Its --max-time ran out."
# The start of the message about a run that had to be saved outside its folder. The supervisor looks for these words.
RESCUED = "The run is saved in"
# A live run rewrites its report more often than this, so a folder that is unchanged for longer has no live run.
SILENCE_SECONDS = 900

# The ranks of a killed run take a moment to exit, and hold its lock until they have.
_LOCK_WAIT_SECONDS = 3
_MAX_REASON_CHARACTERS = 300

Stage = Literal["starting", "running", "stopped", "finished", "failed"]

# What `writing` has already warned about, and has not seen written since.
_failing: set[str] = set()


class Holder(Record, frozen=True, kw_only=True):
    """The contents of the lock file: the launcher that last held the run, and the stage that it reached."""

    host: str | None = None
    pid: int | None = None
    node: int | None = None
    torchrun: str | None = None
    stage: str = ""
    reason: str = ""


class RunState(NamedTuple):
    """`name` is a Stage, or "died", or empty if nothing is recorded."""

    name: str
    reason: str = ""


def last_holder(folder: Path) -> Holder:
    return salvage(read_object(folder / LOCK_NAME), Holder)


def run_state(folder: Path) -> RunState:
    """Returns the recorded stage of a run, or "died" if it should be going on and nobody holds its lock."""
    holder = last_holder(folder)
    stage = printable(holder.stage)
    if stage in ("stopped", "finished", "failed"):
        return RunState(stage, printable(holder.reason))
    if _is_held(folder) or (stage and holder.host != socket.gethostname() and _is_written_to(folder)):
        return RunState(stage or "running")
    return RunState("died", "Its launcher was killed, or its machine went down.") if stage else RunState("")


def _try_lock(descriptor: int, kind: int = fcntl.LOCK_EX) -> bool:
    try:
        return files.try_lock(descriptor, kind)
    except OSError:
        # Some network file systems have no locks, which is no reason not to train.
        return True


def torchrun_agent() -> str | None:
    """Identifies the torchrun agent that started this process, if any. The result stays the same through restarts."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    # The agent's log folder has a random name, and holds one folder for each attempt.
    logs, found, _ = os.environ.get("TORCHELASTIC_ERROR_FILE", "").partition("/attempt_")
    return logs if found else f"{socket.gethostname()} {os.getppid()} {psutil.Process(os.getppid()).create_time():.0f}"


def _is_held(folder: Path) -> bool:
    try:
        with (folder / LOCK_NAME).open("rb") as file:
            return not _try_lock(file.fileno(), fcntl.LOCK_SH)
    except OSError:
        return False


def _is_written_to(folder: Path) -> bool:
    """Says whether the folder has changed lately. On some clusters one machine cannot see another's locks."""
    return time.time() - folder.stat().st_mtime < SILENCE_SECONDS


@contextmanager
def writing(
    what: str, suffix: str = "", errors: type[Exception] | tuple[type[Exception], ...] = OSError
) -> Iterator[None]:
    """Turns a failure to write into a warning, which is not repeated until that thing has been written again."""
    try:
        yield
    except errors as error:
        if what not in _failing:
            RUN_LOG.warning(f"cannot write {what}: {getattr(error, 'strerror', None) or error}.{suffix}")
        _failing.add(what)
    else:
        _failing.discard(what)


@dataclass(frozen=True)
class OpenFolder:
    """A folder that is held open, and so is still found after it has been renamed. Ranks inherit the descriptor."""

    descriptor: int
    first_path: Path

    @property
    def handle(self) -> Path:
        """The path to read and write through. It always leads to the folder, but means nothing to other programs."""
        return Path(f"/proc/self/fd/{self.descriptor}")

    @property
    def path(self) -> Path:
        """The path to show: as the user gave it, until the folder has moved."""
        with suppress(OSError):
            if os.path.samefile(self.first_path, self.handle):
                return self.first_path
        return self.first_path if self.is_gone else self.handle.readlink()

    @property
    def is_gone(self) -> bool:
        """Whether it has been removed, as it also is by a move to another disk."""
        return os.readlink(self.handle).endswith(" (deleted)")


class RunFolder(logging.Handler):
    """The lock on one run folder, which the system releases when the last of its holders dies.

    It has no folder until `make`, `make_named` or `take` is called. As a logging handler, it writes log.txt.
    """

    def __init__(self) -> None:
        super().__init__()
        self.opened: OpenFolder | None = None
        self._lock_file: int | None = None
        self._holder = Holder()
        self._earlier_holder = Holder()
        # The folders that this object has made: the run's own, and then any above it.
        self._made: list[Path] = []

    @property
    def path(self) -> Path | None:
        return self.opened.path if self.opened else None

    @property
    def descriptors(self) -> tuple[int, ...]:
        """The open files that the ranks must inherit."""
        return (self._lock_file, self.opened.descriptor) if self.opened and self._lock_file is not None else ()

    def make(self, outdir: Path, description: str, node: int | None) -> None:
        """Makes the next numbered folder in `outdir`, and locks it."""
        # Another run that starts at the same moment may take the name first, and then the next number is tried.
        while not self._made:
            self._create(outdir / f"{next_number(outdir):05}-{description}")
        self.take(self._made[0], node)

    def make_named(self, path: Path, node: int | None) -> None:
        """Locks that folder, after making it if it is not there."""
        self._create(path)
        self.take(path, node)

    def take(self, path: Path, node: int | None) -> None:
        """Locks an existing run folder, or raises InputError if another process holds it."""
        try:
            self._lock_file = os.open(path / LOCK_NAME, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            raise InputError(f"Cannot write to {path}: {error.strerror}.") from None
        deadline = time.monotonic() + _LOCK_WAIT_SECONDS
        while not _try_lock(self._lock_file):
            if time.monotonic() > deadline:
                self._made = []
                holder = last_holder(path)
                raise InputError(f"{path} is in use by process {holder.pid} on {holder.host}.")
            time.sleep(0.05)
        self.opened = OpenFolder(os.open(path, os.O_PATH | os.O_DIRECTORY), path)
        self._earlier_holder = last_holder(path)
        self._holder = Holder(host=socket.gethostname(), pid=os.getpid(), node=node, torchrun=torchrun_agent())
        self.record("starting")

    def record(self, stage: Stage, reason: str = "") -> None:
        """Records what the run is doing, or how it has ended."""
        self._holder = replace(self._holder, stage=stage, reason=reason.partition("\n")[0][:_MAX_REASON_CHARACTERS])
        self._write_holder(self._holder)

    def copy_in(self, checkpoint: Path) -> Path:
        """Copies the checkpoint that a branch starts from into the folder, and returns the copy."""
        assert self.opened is not None
        try:
            shutil.copyfile(checkpoint, self.opened.handle / PARENT_COPY)
        except OSError as error:
            raise InputError(f"Cannot copy {checkpoint} into {self.path}: {error.strerror}.") from None
        return self.opened.path / PARENT_COPY

    def emit(self, record: logging.LogRecord) -> None:
        self.log(line_of(record))

    def log(self, text: str) -> None:
        if self.opened:
            with suppress(OSError):
                append(self.opened.handle / LOG_NAME, f"{printable_lines(text)}\n".encode())

    def __enter__(self) -> "RunFolder":
        return self

    def __exit__(self, *exception: object) -> None:
        """Releases the lock. If the run never began, its folder is removed or left as it was found."""
        if self._holder.stage == "starting":
            self._write_holder(self._earlier_holder)
        if self.opened:
            with suppress(OSError):
                (self.opened.handle / PARENT_COPY).unlink()
            os.close(self.opened.descriptor)
        if self._lock_file is not None:
            os.close(self._lock_file)
        self.opened = None
        self._lock_file = None
        with suppress(OSError):
            if self._made and set(names := os.listdir(self._made[0])) <= {LOCK_NAME, LOG_NAME}:
                for name in names:
                    (self._made[0] / name).unlink()
                for folder in self._made:
                    folder.rmdir()

    def _create(self, folder: Path) -> None:
        try:
            missing = [path for path in folder.parents if not os.path.lexists(path)]
            folder.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                folder.mkdir()
                self._made = [folder, *missing]
        except OSError as error:
            raise InputError(f"--outdir {folder.parent}: cannot make a folder there: {error.strerror}.") from None

    def _write_holder(self, holder: Holder) -> None:
        """Writes in place, which needs no room on the disk and keeps the lock."""
        if self._lock_file is not None:
            with suppress(OSError):
                os.ftruncate(self._lock_file, os.pwrite(self._lock_file, json.dumps(encode(holder)).encode(), 0))
