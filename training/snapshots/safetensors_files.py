"""Reads the safetensors files that legacy.py and blend.py write."""

import re
from typing import Annotated, Any, BinaryIO

import msgspec
import safetensors.torch

from dnnlib.errors import InputError
from training.snapshots.stored import StoredWeights
from training.snapshots.unpickler import Source

_NETWORKS = ("G", "D", "G_ema", "augment_pipe")
_MAX_HEADER_BYTES = 1 << 25  # This has room for the names of 100,000 classes.
_MAX_INDEX_BYTES = 1 << 20  # A 1024 px snapshot's list of tensors takes about 50,000.

_Options = Annotated[str, msgspec.Meta(max_length=1 << 16)]


class _Notes(msgspec.Struct):
    """The metadata, each entry of which is JSON."""

    G: _Options | None = None
    D: _Options | None = None
    G_ema: _Options | None = None
    augment_pipe: _Options | None = None
    training_set_kwargs: str | None = None
    labels: str | None = None
    checkpoint: str | None = msgspec.field(default=None, name="stylegan2-hetero")


class _Header(msgspec.Struct):
    notes: msgspec.Raw = msgspec.field(default=msgspec.Raw(b"{}"), name="__metadata__")


def is_safetensors(head: bytes) -> bool:
    return bool(re.match(rb'.{4}\0{4}\{"', head, re.DOTALL))


def read_safetensors(file: BinaryIO, head: bytes) -> dict[str, Any]:
    """Returns the file's parts, under a snapshot's keys. `head` has been read from `file` already."""
    source = Source(file, head)
    start = source.read(8)
    if (length := int.from_bytes(start, "little")) > _MAX_HEADER_BYTES:
        raise InputError(f"it is a safetensors file whose header is over the limit of {_MAX_HEADER_BYTES >> 20} MiB")
    header = source.read(length)
    notes = _notes_of(header)  # before the tensors, since another program's may fill the memory
    tensors = safetensors.torch.load(b"".join([start, header, head[source.length :], file.read()]))
    parts: dict[str, Any] = {
        key: msgspec.json.decode(text) for key in ("training_set_kwargs", "labels") if (text := getattr(notes, key))
    }
    for key in _NETWORKS:
        if options := getattr(notes, key):
            own = {name.partition(".")[2]: tensor for name, tensor in tensors.items() if name.startswith(f"{key}.")}
            parts[key] = StoredWeights(options, own)
    return parts


def _notes_of(header: bytes) -> _Notes:
    stored = msgspec.json.decode(header, type=_Header).notes
    notes = msgspec.json.decode(stored, type=_Notes)
    if notes.checkpoint:
        raise InputError("it is a run's checkpoint, and no snapshot; give the run's folder or one of its snapshots")
    if not (notes.G or notes.G_ema or notes.D):
        raise InputError("it is another program's safetensors file, which does not say how its networks are built")
    if len(header) - len(stored) > _MAX_INDEX_BYTES:
        raise InputError("it has far more tensors than a snapshot")
    return notes
