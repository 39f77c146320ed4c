"""Reads what `torch.save` has written, in a zip or in its older stream, without executing anything."""

import io
import os
import re
import zipfile
from typing import Any, BinaryIO

import torch
from torch import Tensor

from dnnlib.errors import InputError
from training.snapshots.stored import Unknown
from training.snapshots.unpickler import Source, Unpickler, checked_keys

_CHUNK_BYTES = 1 << 24
# Protocol 0 stores a persistent id as `str` prints it.
_PRINTED_ID = re.compile(r"\('(\w+)', <class '([\w.]{1,200})'>(?:, '(\w+)', '[\w:]+', ([0-9]{1,18}))?")


def read_torch_file(file: BinaryIO, head: bytes) -> Any:
    """Returns the saved object. `head` has been read from `file` already."""
    if file.seekable() and file.tell() == len(head):
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
    else:
        file = io.BytesIO(head + file.read())
        size = len(file.getbuffer())
    # The unpickler gets twice the usual budget, because tensors may share their data, as G's and G_ema's do at first.
    storages = _Storages(Unpickler(lambda: 2 * size), size)
    return storages.from_zip(file) if head.startswith(b"PK") else storages.from_stream(file)


class _Storages:
    """Allocates each storage when the pickle first names it. Its data lies after the pickle, and is read in then."""

    def __init__(self, unpickler: Unpickler, size: int) -> None:
        self._unpickler = unpickler
        self._bytes_left = size
        self._by_key: dict[Any, Tensor] = {}

    def from_zip(self, file: BinaryIO) -> Any:
        with zipfile.ZipFile(file) as archive:
            name = next((name for name in archive.namelist() if name.partition("/")[2] == "data.pkl"), None)
            if name is None:
                raise InputError("it is a zip, such as a dataset is kept in, and no snapshot")
            if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
                raise InputError("it is compressed, as TorchScript is, and so no checkpoint that torch.save wrote")
            saved = self._unpickler.load(Source(io.BytesIO(archive.read(name))), self._storage)
            for key, storage in self._by_key.items():
                with archive.open(f"{name.removesuffix('.pkl')}/{key}") as member:
                    _read_into(storage, member)
                    if member.read(1):
                        raise ValueError("the data is too long")
        return saved

    def from_stream(self, file: BinaryIO) -> Any:
        """The stream has five pickles: three of versions, the object, and the keys of the data that then follows."""
        *_, saved, keys = [self._unpickler.load(Source(file), self._storage) for _ in range(5)]
        if sorted(checked_keys(keys)) != sorted(self._by_key):
            raise ValueError("other data is listed")
        for key in keys:
            if int.from_bytes(file.read(8), "little") != len(self._by_key[key]):
                raise ValueError("the data has another length")
            _read_into(self._by_key[key], file)
        return saved

    def _storage(self, identity: Any) -> Any:
        if isinstance(identity, str) and (printed := _PRINTED_ID.match(identity)):
            module, _, name = printed[2].rpartition(".")
            identity = printed[1], self._unpickler.find(module, name), printed[3], None, int(printed[4] or 0)
        # The stream format also gives each module's class a persistent id.
        if identity[0] == "module" or isinstance(identity[1], Unknown):
            return identity[1]
        _, dtype, key, _, count, *view = identity
        if not isinstance(dtype, torch.dtype) or type(count) is not int or count < 0 or any(view):
            raise ValueError("no storage")
        if checked_keys([key])[0] not in self._by_key:
            self._bytes_left -= count * dtype.itemsize
            if self._bytes_left < 0:
                raise EOFError
            self._by_key[key] = torch.empty(count, dtype=dtype)
        return self._by_key[key]


def _read_into(storage: Tensor, file: Any) -> None:
    memory = storage.view(torch.uint8).numpy().data
    for start in range(0, len(memory), _CHUNK_BYTES):
        part = memory[start : start + _CHUNK_BYTES]
        if len(data := file.read(len(part))) < len(part):
            raise EOFError
        part[:] = data
