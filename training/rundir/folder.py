"""Makes and holds the folder of one run.

A run folder's lock file, which also records who has held the run last, and what became of it.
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

from dnnlib import files
from dnnlib.errors import InputError
from dnnlib.files import append
from dnnlib.lenient_json import Json, as_text, read_document
from dnnlib.terminal import RUN_LOG, line_of
from dnnlib.text import printable_lines
from training.rundir.outdir import next_number

LOCK_NAME = ".lock"

Stage = Literal["starting", "running", "stopped", "finished", "failed"]

TIME_RAN_OUT = "Its --max-time ran out."  # the reason of such a stop
SILENCE_SECONDS = 900  # A run rewrites its report more often than this.


class RunState(NamedTuple):
    name: str  # a Stage, "died", or "" if nothing is recorded
    reason: str = ""


def last_holder(folder: Path) -> Json:
    """Returns what the last process to lock the folder recorded of itself, or {} if that is unknown."""
    return read_document(folder / LOCK_NAME)


def run_state(folder: Path) -> RunState:
    """Returns the recorded stage of a run, or "died" if it should be going on and nobody holds its lock."""
    holder = last_holder(folder)
    stage = as_text(holder.get("stage"))
    if stage in ("stopped", "finished", "failed"):
        return RunState(stage, as_text(holder.get("reason")))
    if _is_held(folder) or (stage and holder.get("host") != socket.gethostname() and _is_written_to(folder)):
        return RunState(stage or "running")
    return RunState("died", "Its launcher was killed, or its machine went down.") if stage else RunState("")


def try_lock(descriptor: int, kind: int = fcntl.LOCK_EX) -> bool:
    try:
        return files.try_lock(descriptor, kind)
    except OSError:  # some network file systems have no locks, which is no reason not to train
        return True


def torchrun_agent() -> str | None:
    """Identifies the torchrun agent that started this process, if any. The result stays the same through restarts."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    # Its log folder has a random name, and holds one folder for each attempt.
    logs, found, _ = os.environ.get("TORCHELASTIC_ERROR_FILE", "").partition("/attempt_")
    return logs if found else f"{socket.gethostname()} {os.getppid()} {psutil.Process(os.getppid()).create_time():.0f}"


def _is_held(folder: Path) -> bool:
    try:
        with (folder / LOCK_NAME).open("rb") as file:
            return not try_lock(file.fileno(), fcntl.LOCK_SH)
    except OSError:
        return False


def _is_written_to(folder: Path) -> bool:
    """Says whether the folder has changed lately. On some clusters one machine cannot see another's locks."""
    return time.time() - folder.stat().st_mtime < SILENCE_SECONDS


LOG_NAME = "log.txt"
PARENT_COPY = ".parent-checkpoint"  # A branch starts from this copy, since its parent may delete the original.
RESCUED = "The run is saved in"  # begins the words on a copy that was made since the folder had no room

_LOCK_SECONDS = 3  # the ranks of a killed run take a moment to go
_REASON_CHARACTERS = 300

_failing: set[str] = set()  # the things whose last write failed


@contextmanager
def writing(
    what: str, comfort: str = "", errors: type[Exception] | tuple[type[Exception], ...] = OSError
) -> Iterator[None]:
    """Turns a failure to write into a warning, which is not repeated until that thing has been written again."""
    try:
        yield
    except errors as error:
        if what not in _failing:
            RUN_LOG.warning(f"cannot write {what}: {getattr(error, 'strerror', None) or error}.{comfort}")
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
        self._holder: Json = {}
        self._earlier_holder: Json = {}
        self._made: list[Path] = []  # the run's folder, and then any above it that were made for it

    @property
    def path(self) -> Path | None:
        return self.opened.path if self.opened else None

    @property
    def descriptors(self) -> tuple[int, ...]:
        """The open files that the ranks must inherit."""
        return (self._lock_file, self.opened.descriptor) if self.opened and self._lock_file is not None else ()

    def make(self, outdir: Path, description: str, node: int | None) -> None:
        """Makes the next numbered folder in `outdir`, and locks it."""
        while not self._made:  # A run that starts at the same moment may take the name first.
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
        deadline = time.monotonic() + _LOCK_SECONDS
        while not try_lock(self._lock_file):
            if time.monotonic() > deadline:
                self._made = []
                holder = last_holder(path)
                raise InputError(f"{path} is in use by process {holder.get('pid')} on {holder.get('host')}.")
            time.sleep(0.05)
        self.opened = OpenFolder(os.open(path, os.O_PATH | os.O_DIRECTORY), path)
        self._earlier_holder = last_holder(path)
        self._holder = {"host": socket.gethostname(), "pid": os.getpid(), "node": node, "torchrun": torchrun_agent()}
        self.record("starting")

    def record(self, stage: Stage, reason: str = "") -> None:
        """Records what the run is doing, or how it has ended."""
        self._holder |= {"stage": stage, "reason": reason.partition("\n")[0][:_REASON_CHARACTERS]}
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
        if self._holder.get("stage") == "starting":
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

    def _write_holder(self, holder: Json) -> None:
        """Writes in place, which needs no room on the disk and keeps the lock."""
        if self._lock_file is not None:
            with suppress(OSError):
                os.ftruncate(self._lock_file, os.pwrite(self._lock_file, json.dumps(holder).encode(), 0))
