"""The files of a folder or a zip, under the same names."""

import io
import os
import threading
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from dnnlib.errors import InputError

_UTF8_FLAG = 0x800
_ENCRYPTED_FLAG = 1
_DEFLATE64 = 9
_LARGE_BYTES = 64 << 20  # A larger member of a zip is not read into memory whole.


class DatasetAway(InputError):
    """The dataset as a whole cannot be read just now, as when its disk is being mounted again."""


class Archive:
    """A folder or a zip of files. It is safe to pickle and to fork, since each process opens the zip for itself."""

    def __init__(self, path: Path, is_folder: bool | None = None, directory_crc: int | None = None) -> None:
        self.path = path
        self.is_folder = os.path.isdir(path) if is_folder is None else is_folder
        # A checksum of the zip's directory when it was first opened, which shows if another zip has replaced it.
        self._directory_crc = directory_crc
        # The zip's size and time when it was last opened, which show if it has been written to since.
        self._stamp = (0, 0)
        self._zip: zipfile.ZipFile | None = None
        self._members: dict[str, zipfile.ZipInfo] = {}
        # The process that opened the zip. A forked one must open it again, or the two would share a file position.
        self._pid = 0
        self._lock = threading.RLock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Archive, (self.path, self.is_folder, self._directory_crc)

    def names(self) -> list[str]:
        """Returns the sorted file names, without the hidden files and folders that systems and editors leave about."""
        try:
            names = _walk(self.path, "", set()) if self.is_folder else list(_members(self._open_zip()))
        except OSError as error:
            raise InputError(f"cannot read {error.filename or 'it'}: {error.strerror}") from None
        except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError):
            raise InputError("it is neither a folder nor a complete zip file") from None
        return sorted(name for name in names if not any(map(_is_clutter, name.replace("\\", "/").split("/"))))

    def check_packing(self, names: Sequence[str], tolerated: int = 0) -> None:
        """Raises once, with the cause, if more of those files than `tolerated` are packed unreadably."""
        if self.is_folder:
            return
        causes = [cause for name in names if (cause := _why_unreadable(self._member(name)))]
        if len(causes) > tolerated:
            raise InputError(
                f"{len(causes):,} of its {len(names):,} images are {causes[0]}, which cannot be read. "
                "Unpack the zip, with 7-Zip or unzip, and give the folder"
            )

    def open(self, name: str) -> IO[bytes]:
        """Opens a file from any thread. In Python 3.12.3, for one, threads sharing a ZipFile disturb each other."""
        if self.is_folder:
            return self.stream(name)
        if (member := self._member(name)).file_size > _LARGE_BYTES:
            with zipfile.ZipFile(self.path) as own:  # The member keeps the file open.
                return own.open(member)
        with self._lock:
            return io.BytesIO(self._open_zip().read(member))

    def stream(self, name: str) -> IO[bytes]:
        """Opens a file without reading all of it, as for a header. No other thread may use the archive meanwhile."""
        return (self.path / name).open("rb") if self.is_folder else self._open_zip().open(self._member(name))

    def checksum(self, name: str) -> int:
        """Returns the file's CRC-32. A zip lists it; in a folder the file is read."""
        if not self.is_folder:
            return self._member(name).CRC
        crc = 0
        with self.open(name) as file:
            while block := file.read(1 << 20):
                crc = zlib.crc32(block, crc)
        return crc

    def check_presence(self, name: str) -> None:
        """Raises if a failure to read that file is not the file's own fault: DatasetAway, or InputError for good."""
        try:
            if self.is_folder:
                with os.scandir((self.path / name).parent) as entries:
                    if not any(entries):  # An unmounted disk leaves an empty folder.
                        raise DatasetAway(f"--data {self.path}: the folder of {name} is empty.")
                return
            with self._lock:
                if _stamp(self._open_zip()) != self._stamp:  # It has been written to.
                    self._zip = None
                    self._open_zip()
        except (OSError, zipfile.BadZipFile) as error:
            self._zip = None
            raise DatasetAway(f"--data {self.path} cannot be read: {getattr(error, 'strerror', error)}.") from None

    def _member(self, name: str) -> zipfile.ZipInfo:
        self._open_zip()
        return self._members[name]

    def _open_zip(self) -> zipfile.ZipFile:
        with self._lock:
            if self._zip is None or self._pid != os.getpid():
                opened = zipfile.ZipFile(self.path)
                members = _members(opened)
                directory_crc = zlib.crc32(ascii(sorted((name, each.CRC) for name, each in members.items())).encode())
                if self._directory_crc not in (None, directory_crc):
                    opened.close()
                    raise InputError(
                        f"--data {self.path} has been replaced by other images. Put the earlier zip back, or continue "
                        "the run with --accept-data-change."
                    )
                self._zip = opened
                self._members = members
                self._directory_crc = directory_crc
                self._stamp = _stamp(opened)
                self._pid = os.getpid()
            return self._zip


@contextmanager
def naming(subject: str) -> Iterator[None]:
    """Turns the message of an InputError in the block into a full sentence that begins with `subject`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{subject}: {error}.") from None


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Turns any error in the block into an InputError that says that `name` cannot be read."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Decoders and zip members fail in many ways.
        cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise InputError(f"{name} cannot be read ({cause})") from None


def _members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """Returns the files, by the names that they had before they were zipped."""
    members = {}
    for member in archive.infolist():
        name = member.filename.replace("\\", "/")
        if not member.flag_bits & _UTF8_FLAG:  # macOS and Linux write UTF-8 without saying so.
            with suppress(UnicodeError):
                name = name.encode("cp437").decode()
        if not name.endswith("/"):
            members[name] = member
    return members


def _why_unreadable(member: zipfile.ZipInfo) -> str:
    if member.flag_bits & _ENCRYPTED_FLAG:
        return "encrypted"
    if member.compress_type == _DEFLATE64:
        return "packed with Deflate64, as Windows packs large zips"
    known = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA
    readable = member.compress_type in (*known, getattr(zipfile, "ZIP_ZSTANDARD", 0))
    return "" if readable else f"packed with method {member.compress_type}"


def _stamp(archive: zipfile.ZipFile) -> tuple[int, int]:
    """Returns the size and time of the open file. It reads a byte, which fails if the file's disk has gone."""
    assert archive.fp is not None
    os.pread(archive.fp.fileno(), 1, 0)
    status = os.fstat(archive.fp.fileno())
    return status.st_size, status.st_mtime_ns


def _is_clutter(part: str) -> bool:
    return part == "__MACOSX" or (part.startswith(".") and part not in (".", ".."))


def _walk(folder: Path, prefix: str, above: set[Path]) -> list[str]:
    """Lists the files under a folder. It follows links to folders, except those that lead back up."""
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
