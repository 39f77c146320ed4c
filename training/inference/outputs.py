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

# The most images, or frames of a video, that one command draws.
MAX_IMAGES = 1_000_000

# The new names of the earlier files that were moved aside. Several threads add to it, and `writing_in` reports it.
_kept: list[str] = []

_log = logging.getLogger(__name__)


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    """Makes the folder and checks that it is writable, so that no work is done whose result could not be saved."""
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
    """Writes a file atomically, and keeps a different one of that name as NAME.~1~, as `cp --backup=numbered` does.

    Because of that ending, neither a glob nor a dataset mistakes the earlier file for one of the new results.
    """
    with atomic_write(path) as file:
        yield file
        file.flush()
        if path.is_file() and not filecmp.cmp(file.name, path, shallow=False):
            # If the disk is full, that must come to light before the earlier file is moved.
            os.fsync(file.fileno())
            names = (path.with_name(f"{path.name}.~{number}~") for number in itertools.count(1))
            _kept.append(path.rename(next(itertools.filterfalse(os.path.lexists, names))).name)
