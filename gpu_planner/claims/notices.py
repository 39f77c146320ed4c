"""The folder in which a machine's jobs leave notices for each other.

A notice is a JSON file, and is live for as long as its writer has it locked, so the system ends it when the writer
dies. Others only ever read it, which works between users. Anyone may have put anything in the folder, so nothing that
is read from it is trusted.

There are two kinds: claims, in gpu_planner/claims/claims.py, and requests to give a card back, in elastic.py beside it.
"""

import fcntl
import json
import os
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from dnnlib.errors import InputError, ReportedError
from dnnlib.files import try_lock

FOLDER_VARIABLE = "GPU_PLANNER_LOCK_DIR"
# A notice shows no more than this of a user's name or of a command.
MAX_TEXT_LENGTH = 80

# The folder does not follow TMPDIR, which differs between users.
_DEFAULT_FOLDER = "/tmp/gpu-planner-claims"
_LOCK_TIMEOUT_SECONDS = 30
_MAX_NOTICE_BYTES = 1 << 20


class Posted(NamedTuple):
    """A notice of this process. It is live until its file is closed."""

    path: Path
    file: BinaryIO


class Notice(NamedTuple):
    """A notice as read from the folder, with its file's user id and modification time."""

    document: dict[str, Any]
    live: bool
    owner: int
    changed: float


def claims_folder() -> Path:
    return Path(os.environ.get(FOLDER_VARIABLE) or _DEFAULT_FOLDER)


@contextmanager
def exclusive_access() -> Iterator[None]:
    """Lets one process at a time post notices. The lock is on the folder, which every user can open."""
    folder = claims_folder()
    deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
    try:
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            folder.chmod(0o1777)
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            while not try_lock(descriptor, fcntl.LOCK_EX):
                if time.monotonic() > deadline:
                    raise ReportedError(
                        f"Some process has kept {folder} locked for {_LOCK_TIMEOUT_SECONDS} s. Is it stopped?"
                    )
                time.sleep(0.01)
            yield
        finally:
            os.close(descriptor)
    except OSError as error:
        raise InputError(
            f"Cannot claim cards in {folder}: {error.strerror}. "
            f"Set {FOLDER_VARIABLE} to a local folder that all users of this machine can write to."
        ) from None


def post(suffix: str, document: Mapping[str, object]) -> Posted:
    """Writes a live notice. Call it with `exclusive_access`."""
    path = claims_folder() / f"{os.getpid()}-{secrets.token_hex(4)}{suffix}"
    file = path.open("xb", buffering=0)
    # Other users must be able to read it, whatever the umask.
    os.fchmod(file.fileno(), 0o644)
    fcntl.flock(file, fcntl.LOCK_EX)
    file.write(json.dumps(document).encode())
    return Posted(path, file)


def files_named(suffix: str) -> list[Path]:
    try:
        return sorted(path for path in claims_folder().iterdir() if path.suffix == suffix)
    except OSError:
        return []


def read_notice(path: Path) -> Notice | None:
    try:
        with _opened(path) as file:
            status = os.fstat(file.fileno())
            live = _is_locked(file)
            document = json.loads(file.read(_MAX_NOTICE_BYTES))
    except (OSError, ValueError, TypeError, RecursionError):
        return None
    return Notice(document, live, status.st_uid, status.st_mtime) if isinstance(document, dict) else None


def remove_ended(suffix: str, older_than: float = 0) -> None:
    """Deletes the notices that are not live, and are `older_than` seconds old. Those of other users stay."""
    for path in files_named(suffix):
        with suppress(OSError), _opened(path) as file:
            if not _is_locked(file) and (not older_than or time.time() - os.fstat(file.fileno()).st_mtime > older_than):
                path.unlink()


def _opened(path: Path) -> BinaryIO:
    """Opens a file unless it is a symbolic link, and without waiting on a pipe."""
    return open(
        path, "rb", buffering=0, opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK)
    )


def _is_locked(file: BinaryIO) -> bool:
    return not try_lock(file.fileno(), fcntl.LOCK_SH)
