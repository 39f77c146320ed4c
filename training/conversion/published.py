"""Reads the published datasets as streams of images: CIFAR-10, MNIST and LSUN.

CIFAR-10 is an archive of pickles. They are read without running anything that they name.
"""

import gzip
import io
import itertools
import os
import pickle
import struct
import tarfile
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dnnlib.errors import InputError
from dnnlib.spelling import pip_install
from training.conversion.items import Item, Source
from training.data.archive import reading
from training.data.images import MAX_PIXELS, header_of, opened

_CIFAR_BATCHES = [f"data_batch_{number}" for number in range(1, 6)]
# A real batch has 30 MiB, so a far larger one is refused before it is unpickled.
_MAX_BATCH_BYTES = 128 << 20
_NUMPY_NAMES = ("_reconstruct", "_frombuffer", "ndarray", "dtype")
# LSUN has millions of images, so only the headers of the first ones are read, unless all so far are grey.
_MIN_LSUN_HEADERS = 1000

_Batch = tuple[list[NDArray[np.uint8]], list[int]]


def reader_for(path: Path) -> Callable[[Path], Source] | None:
    """Returns the function that opens that dataset, or None if it is none of these."""
    if os.path.isdir(path):
        return _open_lmdb if os.path.isfile(path / "data.mdb") else None
    if path.name.endswith((".tar.gz", ".tgz", ".tar")):
        return _open_cifar
    return _open_idx if _is_idx(path) else None


def _raw_item(index: int, pixels: NDArray[np.uint8], label: int) -> Item:
    return Item(f"image {index}", lambda: nullcontext(Image.fromarray(pixels)), label)


def _open_cifar(path: Path) -> Source:
    images, labels = _read_cifar_batches(path)
    return Source(len(labels), lambda: map(_raw_item, itertools.count(), images, labels), labelled=True)


def _read_cifar_batches(path: Path) -> _Batch:
    """Returns the training images, each [32, 32, 3], and their classes."""
    batches = {}
    # The archive is read in one pass, although its batches are out of order.
    with reading(path.name), tarfile.open(path, "r|*") as archive:
        for member in archive:
            name = member.name.rpartition("/")[2]
            if name in _CIFAR_BATCHES and (file := archive.extractfile(member)):
                with reading(name):
                    if member.size > _MAX_BATCH_BYTES:
                        raise ValueError(f"it is over the limit of {_MAX_BATCH_BYTES >> 20} MiB")
                    batches[name] = _unpack_batch(_Unpickler(file, encoding="latin1").load())
    if missing := [name for name in _CIFAR_BATCHES if name not in batches]:
        raise InputError(f"it is not cifar-10-python.tar.gz, for it lacks {missing[0]}. Unpack any other tar file")
    images, labels = zip(*map(batches.__getitem__, _CIFAR_BATCHES), strict=True)
    return [image for part in images for image in part], [label for part in labels for label in part]


class _NumpyStandIn:
    """Takes the place of NumPy's constructors, and only keeps what they are given."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.arguments = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in _NUMPY_NAMES:
            return _NumpyStandIn
        # This is how Python 3 writes bytes into a pickle that Python 2 can read.
        if (module, name) == ("_codecs", "encode"):
            return lambda text, encoding: text
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which CIFAR-10 does not use")


def _unpack_batch(batch: Any) -> _Batch:
    # The two patterns are the arguments that NumPy pickles for an array, before protocol 5 and from it on.
    match {key.decode() if isinstance(key, bytes) else key: value for key, value in dict(batch).items()}:
        case {"data": _NumpyStandIn(arguments=(_, _, _, order, data) | (data, _, _, order)), "labels": list(labels)}:
            pixels = np.frombuffer(data.encode("latin1") if isinstance(data, str) else data, np.uint8)
            if len(pixels) == len(labels) * 3072 and all(type(label) is int and 0 <= label < 10 for label in labels):
                rows = pixels.reshape((-1, 3072), order="F" if order in (True, "F") else "C")
                return list(rows.reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)), labels
    raise ValueError("it does not hold 32 px images, each with a class from 0 to 9")


def _is_idx(path: Path) -> bool:
    return path.name.removesuffix(".gz").endswith(("images-idx3-ubyte", "images.idx3-ubyte"))


def _open_idx(path: Path) -> Source:
    """Reads MNIST's format: a type, the number of dimensions, their sizes, and the bytes."""
    labels_path = path.with_name("labels".join(path.name.replace("idx3", "idx1").rsplit("images", 1)))
    with reading(path.name), _gunzipped(path) as file:
        count, height, width = _idx_shape(file, 3)
        if not 0 < height * width <= MAX_PIXELS:
            raise ValueError(f"it claims images of {width}x{height}")
    with reading(labels_path.name), _gunzipped(labels_path) as file:
        if _idx_shape(file, 1) != (count,):
            raise ValueError(f"it does not hold one label for each of {count:,} images")
    # MNIST's 28 px are padded to 32, which a network can have.
    border = 2 if (height, width) == (28, 28) else 0

    def items() -> Iterator[Item]:
        for index, (data, label) in enumerate(
            zip(_idx_records(path, 3, height * width), _idx_records(labels_path, 1, 1), strict=True)
        ):
            yield _raw_item(index, np.pad(np.frombuffer(data, np.uint8).reshape(height, width), border), label[0])

    return Source(count, items, labelled=True)


def _gunzipped(path: Path) -> IO[bytes] | gzip.GzipFile:
    """Opens a file, unpacking it if its bytes are gzip. Browsers unpack some downloads and keep their names."""
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if packed else path.open("rb")


def _idx_shape(file: IO[bytes] | gzip.GzipFile, dimensions: int) -> tuple[int, ...]:
    if file.read(4) != bytes([0, 0, 8, dimensions]):
        raise ValueError("it is not in MNIST's format")
    return struct.unpack(f">{dimensions}I", file.read(4 * dimensions))


def _idx_records(path: Path, dimensions: int, size: int) -> Iterator[bytes]:
    with reading(path.name), _gunzipped(path) as file:
        for _ in range(_idx_shape(file, dimensions)[0]):
            if len(record := file.read(size)) < size:
                raise EOFError("it is cut short")
            yield record
        # gzip checks its checksum only when a read reaches the end.
        file.read(1)


def _open_lmdb(path: Path) -> Source:
    """Reads LSUN's format: an LMDB database in which each value is an image file."""
    try:
        import lmdb
    except ImportError:
        raise InputError(f"the package lmdb is missing. Install it with: {pip_install('lmdb')}") from None
    with reading("data.mdb"):
        database = lmdb.open(str(path), readonly=True, lock=False)
        # The file is mapped into memory, where reading past its end would kill the process.
        if (path / "data.mdb").stat().st_size < (database.info()["last_pgno"] + 1) * database.stat()["psize"]:
            raise EOFError("it is cut short")

    def item(key: bytes, value: bytes) -> Item:
        name = key.decode(errors="backslashreplace")
        return Item(name, lambda: opened(name, lambda _: io.BytesIO(value)))

    def items() -> Iterator[Item]:
        with reading("data.mdb"), database.begin() as transaction:
            yield from itertools.starmap(item, transaction.cursor())

    def headers() -> Iterator[Item]:
        for number, one in enumerate(items()):
            yield one
            with suppress(InputError), one.open() as image:
                if number >= _MIN_LSUN_HEADERS and not header_of(image).grey:
                    return

    return Source(database.stat()["entries"], items, headers)
