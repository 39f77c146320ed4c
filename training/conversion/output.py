"""Writes a dataset that appears whole or not at all."""

import io
import json
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO

from dnnlib.errors import InputError, ReportedError
from dnnlib.files import nearest_existing
from training.data.labels import LISTING, Label

_Store = Callable[[str, IO[bytes]], None]


class Output:
    """A dataset that is being written: numbered PNG files, and their labels and sources in dataset.json.

    The two lists of dataset.json are written to temporary files as they grow, so that they take no memory.
    """

    def __init__(self, store: _Store, listing: IO[bytes], sources: IO[bytes]) -> None:
        self._store = store
        self._listing = listing
        self._sources = sources
        self._count = 0
        self._labelled = False

    def add(self, png: bytes, label: Label | None, source: str) -> None:
        name = f"{self._count // 1000:05}/img{self._count:08}.png"
        self._store(name, io.BytesIO(png))
        if label is not None:
            self._append_to_listing((", " if self._labelled else '{"labels": [') + json.dumps([name, label]))
            self._labelled = True
        separator = ", " if self._count else ""
        self._sources.write((separator + json.dumps([name, source])).encode())
        self._count += 1

    def finish(self, facts: Mapping[str, object]) -> None:
        self._append_to_listing("]" if self._labelled else '{"labels": null')
        self._append_to_listing("".join(f', "{name}": {json.dumps(value)}' for name, value in facts.items() if value))
        self._append_to_listing(', "sources": [')
        self._sources.seek(0)
        shutil.copyfileobj(self._sources, self._listing)
        self._append_to_listing("]}")
        self._store(LISTING, self._listing)

    def _append_to_listing(self, text: str) -> None:
        self._listing.write(text.encode())


def check_vacant(dest: Path) -> None:
    if not os.path.lexists(dest):
        return
    if _is_zip(dest) or not os.path.isdir(dest):
        raise InputError(f"--dest {dest}: it exists already, and nothing is overwritten.")
    with _writing(dest, InputError):
        if entry := next(dest.iterdir(), None):
            raise InputError(f"--dest {dest}: the folder must be empty, but holds {entry.name}.")


@contextmanager
def new_dataset(dest: Path, facts: Mapping[str, object]) -> Iterator[Output]:
    """Yields an Output that is built in a hidden folder on the same file system, and moved to `dest` at the end.

    If `dest` is an empty folder, the hidden one lies within it, since `dest` may be a mount point. `facts` go into
    dataset.json.
    """
    with _writing(dest, InputError):
        nearest = nearest_existing(dest)
        scratch = tempfile.TemporaryDirectory(prefix=".dataset-", suffix=".tmp", dir=nearest)
    with _writing(dest, ReportedError), scratch:
        draft = Path(scratch.name, "draft")
        with (
            (_zip if _is_zip(dest) else _folder)(draft) as store,
            tempfile.TemporaryFile(dir=scratch.name) as listing,
            tempfile.TemporaryFile(dir=scratch.name) as sources,
        ):
            output = Output(store, listing, sources)
            yield output
            output.finish(facts)
        if nearest == dest:
            _move_contents(dest, draft)
        else:
            # The conversion may have taken hours, and something may have appeared there meanwhile.
            check_vacant(dest)
            dest.parent.mkdir(parents=True, exist_ok=True)
            draft.rename(dest)


def _is_zip(dest: Path) -> bool:
    return dest.suffix.lower() == ".zip"


@contextmanager
def _writing(dest: Path, kind: type[ReportedError]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise kind(f"--dest {dest}: cannot write there: {error.strerror or error}.") from None


def _move_contents(dest: Path, draft: Path) -> None:
    """Moves all that is in `draft` into the folder `dest`. If that fails, it moves everything back."""
    with ExitStack() as undo:
        for name in sorted(os.listdir(draft)):
            check_vacant(dest / name)
            undo.callback((draft / name).rename(dest / name).rename, draft / name)
        undo.pop_all()


@contextmanager
def _folder(path: Path) -> Iterator[_Store]:
    def store(name: str, content: IO[bytes]) -> None:
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        content.seek(0)
        with (path / name).open("wb") as file:
            shutil.copyfileobj(content, file)

    yield store


@contextmanager
def _zip(path: Path) -> Iterator[_Store]:
    def store(name: str, content: IO[bytes]) -> None:
        # A new ZipInfo has a fixed date, so the same images always give the same zip.
        member = zipfile.ZipInfo(name)
        member.external_attr = 0o100644 << 16
        member.file_size = content.seek(0, os.SEEK_END)
        content.seek(0)
        with archive.open(member, "w") as stream:
            shutil.copyfileobj(content, stream)

    with path.open("wb") as file:
        with zipfile.ZipFile(file, "w") as archive:
            yield store
        file.flush()
        os.fsync(file.fileno())
