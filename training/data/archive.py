"""The files of a folder or a zip, under the same names."""

import functools
import os
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

from dnnlib.errors import InputError


class Archive:
    """Safe to pickle and to fork: each process opens the zip for itself."""

    def __init__(self, path: Path) -> None:
        self.path, self.is_folder = path, os.path.isdir(path)
        self._zip: tuple[int, zipfile.ZipFile] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_zip": None}

    def names(self) -> list[str]:
        """Sorted, without the hidden files and folders that systems and editors leave about."""
        try:
            names = _walk(self.path, "", set()) if self.is_folder else self._opened().namelist()
        except OSError as error:
            raise InputError(f"cannot read {error.filename or 'it'}: {error.strerror}") from None
        except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError):
            raise InputError("it is neither a folder nor a complete zip file") from None
        return sorted({name for name in names if not any(map(_is_clutter, name.replace("\\", "/").split("/")))})

    def open(self, name: str) -> IO[bytes]:
        return (self.path / name).open("rb") if self.is_folder else self._opened().open(name)

    def size(self, name: str) -> int:
        return (self.path / name).stat().st_size if self.is_folder else self._opened().getinfo(name).file_size

    def checksum(self, name: str) -> int:
        """The file's CRC-32. A zip lists it; in a folder the file is read."""
        if not self.is_folder:
            return self._opened().getinfo(name).CRC
        with self.open(name) as file:
            return functools.reduce(lambda crc, block: zlib.crc32(block, crc), iter(lambda: file.read(1 << 20), b""), 0)

    def _opened(self) -> zipfile.ZipFile:
        if self._zip is None or self._zip[0] != os.getpid():
            self._zip = os.getpid(), zipfile.ZipFile(self.path)
        return self._zip[1]


def _is_clutter(part: str) -> bool:
    return part == "__MACOSX" or (part.startswith(".") and part not in (".", ".."))


def _walk(folder: Path, prefix: str, above: set[Path]) -> list[str]:
    """Follows links to folders, except those that lead back up."""
    if (real := folder.resolve()) in above:
        return []
    names = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.is_dir():
                names.append(prefix + entry.name)
            elif not _is_clutter(entry.name):
                names += _walk(Path(entry.path), f"{prefix}{entry.name}/", above | {real})
    return names
