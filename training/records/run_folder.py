"""Names, makes and locks run folders: OUTDIR/00000-DESCRIPTION."""

import fcntl
import json
import os
import re
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from dnnlib.errors import InputError
from dnnlib.files import append, nearest_existing
from dnnlib.text import printable_lines
from training.data.dataset import Dataset
from training.recipe import Recipe

LOG_NAME = "log.txt"

_LOCK_NAME = ".lock"
_LOCK_SECONDS = 3  # the ranks of a killed run take a moment to go
_MAX_DESC_BYTES = 100


def describe_run(dataset: Dataset, recipe: Recipe, simulated: bool, desc: str | None) -> str:
    if desc and ("/" in desc or not desc.isprintable() or len(desc.encode()) > _MAX_DESC_BYTES):
        raise InputError(f"--desc {desc}: a folder name takes up to {_MAX_DESC_BYTES} bytes of text, without '/'.")
    words = (
        re.sub(r"[^\w.-]+", "_", dataset.archive.path.name.removesuffix(".zip"))[:24],
        dataset.labels.width and "cond",
        dataset.mirror and "mirror",
        recipe.cfg,
        f"batch{recipe.batch}",
        simulated and "simulated",
        desc,
    )
    return "-".join(str(word) for word in words if word)


def check_outdir(outdir: Path) -> None:
    """Writes nothing, so that a later refusal leaves nothing behind."""
    nearest = nearest_existing(outdir)
    if not os.path.isdir(nearest):
        raise InputError(f"--outdir {outdir}: {nearest} is not a folder.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"--outdir {outdir}: {nearest} is not writable.")


def numbered_runs(outdir: Path) -> list[Path]:
    """The highest number first."""
    return [outdir / name for _, name in sorted(_numbered(outdir), reverse=True) if os.path.isdir(outdir / name)]


def last_holder(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / _LOCK_NAME).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def torchrun_agent() -> str | None:
    """Tells the torchrun that started this process from any other. It stays the same through restarts."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    # Its log folder has a random name, and holds one folder for each attempt.
    logs, found, _ = os.environ.get("TORCHELASTIC_ERROR_FILE", "").partition("/attempt_")
    return logs if found else f"{socket.gethostname()} {os.getppid()} {psutil.Process(os.getppid()).create_time():.0f}"


class RunFolder:
    """The right to write one run folder, which the system ends when the last of its holders dies. Empty at first."""

    def __init__(self) -> None:
        self.path: Path | None = None
        self.descriptors: tuple[int, ...] = ()
        self._made: list[Path] = []  # the run's folder, and then any above it that were made for it

    def make(self, outdir: Path, description: str, node: int | None) -> None:
        try:
            missing = [path for path in (outdir, *outdir.parents) if not os.path.lexists(path)]
            while not self._made:
                outdir.mkdir(parents=True, exist_ok=True)
                highest = max((number for number, _ in _numbered(outdir)), default=-1)
                folder = outdir / f"{highest + 1:05}-{description}"
                with suppress(FileExistsError):  # a run that started at the same moment
                    folder.mkdir()
                    self._made = [folder, *missing]
        except OSError as error:
            raise InputError(f"--outdir {outdir}: cannot make a folder there: {error.strerror}.") from None
        self.take(folder, node)

    def take(self, path: Path, node: int | None) -> None:
        try:
            self.descriptors = (os.open(path / _LOCK_NAME, os.O_RDWR | os.O_CREAT, 0o666),)
        except OSError as error:
            raise InputError(f"Cannot write to {path}: {error.strerror}.") from None
        (lock,), deadline = self.descriptors, time.monotonic() + _LOCK_SECONDS
        while not _locked(lock):
            if time.monotonic() > deadline:
                holder = last_holder(path)
                raise InputError(f"{path} is in use by process {holder.get('pid')} on {holder.get('host')}.")
            time.sleep(0.05)
        self.path = path
        holder = {"host": socket.gethostname(), "pid": os.getpid(), "node": node, "torchrun": torchrun_agent()}
        with suppress(OSError):
            length = os.pwrite(lock, json.dumps(holder).encode(), 0)
            os.ftruncate(lock, length)

    def log(self, text: str) -> None:
        if self.path:
            with suppress(OSError):
                append(self.path / LOG_NAME, f"{printable_lines(text)}\n".encode())

    def __enter__(self) -> "RunFolder":
        return self

    def __exit__(self, *exception: object) -> None:
        """A run that never began leaves nothing behind."""
        for descriptor in self.descriptors:
            os.close(descriptor)
        with suppress(OSError):
            if self._made and set(names := os.listdir(self._made[0])) <= {_LOCK_NAME, LOG_NAME}:
                for name in names:
                    (self._made[0] / name).unlink()
                for folder in self._made:
                    folder.rmdir()


def _numbered(outdir: Path) -> list[tuple[int, str]]:
    names = os.listdir(outdir) if os.path.isdir(outdir) and os.access(outdir, os.R_OK) else []
    return [(int(match[0]), name) for name in names if (match := re.match(r"[0-9]+(?=-|$)", name))]


def _locked(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # some network file systems have no locks, which is no reason not to train
        pass
    return True
