"""Handles files safely: writes that happen whole or not at all, the paths and files that users give, and the cache.

The cache holds only what is slow to make and safe to lose.
"""

import atexit
import fcntl
import functools
import hashlib
import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from dnnlib.errors import InputError


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yields a file under a temporary name, then syncs and renames it. A failure leaves `path` as it was."""
    temporary = path.with_name(f".{path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    _sync_folder(path.parent)


def remove_unfinished(folder: Path) -> None:
    """Removes the temporary files that killed processes left in `atomic_write`. Nobody else may be writing there."""
    for path in folder.glob(".*." + "[0-9a-f]" * 8 + ".tmp"):
        path.unlink(missing_ok=True)


def _sync_folder(folder: Path) -> None:
    """Makes a rename outlast a power cut, before an older file is removed. Not every file system supports this."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(f"{text}\n".encode())


def rewrite(path: Path, change: Callable[[bytes], bytes]) -> None:
    """Replaces a file's contents by what `change` makes of them, if that differs. A missing file counts as empty."""
    old = path.read_bytes() if path.exists() else b""
    new = change(old)
    if new != old:
        with atomic_write(path) as file:
            file.write(new)


def append(path: Path, data: bytes) -> None:
    """Appends all of `data`, or none of it if the disk is full."""
    with path.open("ab", buffering=0) as file:
        size = file.tell()
        try:
            while data:
                data = data[file.write(data) :]
        except OSError:
            file.truncate(size)
            raise


def try_lock(descriptor: int, kind: int) -> bool:
    """Takes a lock with flock, or returns False at once if someone else holds it."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def user_path(text: str | Path) -> Path:
    # Shells do not expand the ~ in --outdir=~/runs.
    return Path(os.path.expanduser(text))


def nearest_existing(path: Path) -> Path:
    """Returns `path` if it exists, and otherwise its closest ancestor that does."""
    return next(place for place in (path, *path.absolute().parents) if os.path.lexists(place))


def read_limited(path: Path, max_mib: int, kind: str) -> bytes:
    """Reads a user's file, and refuses one that is too large. `kind` names it in that message, as in "a table"."""
    try:
        with path.open("rb") as file:
            data = file.read((max_mib << 20) + 1)
    except OSError as error:
        raise InputError(f"cannot read the file: {error.strerror}") from None
    if len(data) > max_mib << 20:
        raise InputError(f"{kind} may be {max_mib} MiB at most")
    return data


def cache_folder(name: str) -> Path:
    """Returns a writable folder in the user's cache, or a temporary one where that is read-only."""
    home_cache = os.environ.get("XDG_CACHE_HOME") or user_path("~/.cache")
    folder = Path(os.environ.get("SG2_CACHE_DIR") or Path(home_cache, "stylegan2-hetero")).absolute() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError:
        return _temporary_cache(name)
    return folder if os.access(folder, os.W_OK) else _temporary_cache(name)


def cache_key(subject: object) -> str:
    """Returns a short hash for a file name. The `repr` of `subject` must show all that the file depends on."""
    return hashlib.sha256(repr(subject).encode()).hexdigest()[:20]


@functools.cache
def _temporary_cache(name: str) -> Path:
    folder = tempfile.mkdtemp(prefix=f"sg2-{name}-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


class Memo:
    """A dictionary that is kept in the cache, as JSON.

    The `repr` of `subject` must show all that the values depend on, besides their keys.
    """

    def __init__(self, folder: str, subject: object) -> None:
        self._path = cache_folder(folder) / f"{cache_key(subject)}.json"
        self._values = self._load()

    def get(self, key: object) -> Any:
        return self._values.get(repr(key))

    def put(self, key: object, value: Any) -> None:
        self._values = self._load() | self._values | {repr(key): value}
        with suppress(OSError), atomic_write(self._path) as file:
            file.write(json.dumps(self._values).encode())

    def _load(self) -> dict[str, Any]:
        try:
            return dict(json.loads(self._path.read_bytes()))
        except (OSError, ValueError, TypeError):
            return {}
