"""The files of a folder or a zip, under the same names."""

import functools
import io
import os
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from dnnlib.errors import InputError

_UTF8_FLAG = 0x800


class Archive:
    """Safe to pickle and to fork: each process opens the zip for itself."""

    def __init__(self, path: Path) -> None:
        self.path, self.is_folder = path, os.path.isdir(path)
        self._zip: tuple[int, _Zip] | None = None  # with the process that opened it

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_zip": None}

    def names(self) -> list[str]:
        """Sorted, without the hidden files and folders that systems and editors leave about."""
        try:
            names = _walk(self.path, "", set()) if self.is_folder else list(self._opened().members)
        except OSError as error:
            raise InputError(f"cannot read {error.filename or 'it'}: {error.strerror}") from None
        except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError):
            raise InputError("it is neither a folder nor a complete zip file") from None
        return sorted(name for name in names if not any(map(_is_clutter, name.replace("\\", "/").split("/"))))

    def open(self, name: str) -> IO[bytes]:
        return (self.path / name).open("rb") if self.is_folder else self._opened().open(self._member(name))

    def checksum(self, name: str) -> int:
        """The file's CRC-32. A zip lists it; in a folder the file is read."""
        if not self.is_folder:
            return self._member(name).CRC
        crc = 0
        with self.open(name) as file:
            while block := file.read(1 << 20):
                crc = zlib.crc32(block, crc)
        return crc

    def _member(self, name: str) -> zipfile.ZipInfo:
        return self._opened().members[name]

    def _opened(self) -> "_Zip":
        if self._zip is None or self._zip[0] != os.getpid():
            self._zip = os.getpid(), _Zip(self.path)
        return self._zip[1]


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Makes a sentence of an error's clause."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}.") from None


@contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # decoders and zip members fail in many ways
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise InputError(f"{name} cannot be read ({cause})") from None


class _SharedFile(io.FileIO):
    """Each thread has its own position. The zipfile of Python 3.12.3, for one, seeks from where another has left it."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._own = threading.local()

    def tell(self) -> int:
        return getattr(self._own, "position", 0)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._own.position = offset + (self.tell() if whence == os.SEEK_CUR else 0)  # members never seek from the end
        return self.tell()

    def read(self, size: int | None = -1) -> bytes:
        assert size is not None and size >= 0
        data = os.pread(self.fileno(), size, self.tell())
        self.seek(len(data), os.SEEK_CUR)
        return data


class _Zip(zipfile.ZipFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        assert self.fp is not None
        self.fp.close()
        self.fp = _SharedFile(path)

    @functools.cached_property
    def members(self) -> dict[str, zipfile.ZipInfo]:
        """The files, by the names that they had before they were zipped."""
        members = {}
        for member in self.infolist():
            name = member.filename.replace("\\", "/")
            if not member.flag_bits & _UTF8_FLAG:  # macOS and Linux write UTF-8 without saying so
                with suppress(UnicodeError):
                    name = name.encode("cp437").decode()
            if not name.endswith("/"):
                members[name] = member
        return members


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
