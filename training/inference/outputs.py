"""Puts the commands' files in their folders, without losing any that were there."""

import filecmp
import itertools
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from dnnlib.errors import InputError, ReportedError
from dnnlib.files import atomic_write
from dnnlib.text import counted, first_few

_kept: list[str] = []  # Several threads add to these names, and `writing_in` reports them.

_log = logging.getLogger(__name__)


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    """Makes the folder and tries it, before any work whose result could not be kept."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        reason = "it is not a folder" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"Cannot write in {folder}: {reason}.") from None
    _kept.clear()
    try:
        yield
    except OSError as error:
        raise ReportedError(f"Cannot write in {folder}: {error.strerror or error}.") from error
    finally:
        if _kept:
            _log.info(f"Kept {counted(len(_kept), 'earlier file')} in {folder}, as {first_few(sorted(_kept), 3)}")


@contextmanager
def output_file(path: Path) -> Iterator[BinaryIO]:
    """Is like `atomic_write`, but keeps a different file of that name as NAME.~1~, as `cp --backup=numbered` does.

    With that ending it is not taken for one of the new results, by a glob or as a dataset's image.
    """
    with atomic_write(path) as file:
        yield file
        file.flush()
        if path.is_file() and not filecmp.cmp(file.name, path, shallow=False):
            os.fsync(file.fileno())  # A full disk must show before the earlier file moves.
            names = (path.with_name(f"{path.name}.~{number}~") for number in itertools.count(1))
            _kept.append(path.rename(next(itertools.filterfalse(os.path.lexists, names))).name)
