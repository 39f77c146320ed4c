"""Reads the safetensors files that `export` writes."""

import re
from typing import Annotated, Any, BinaryIO

import msgspec
import safetensors.torch

from dnnlib.errors import InputError
from training.snapshots.stored import StoredWeights
from training.snapshots.unpickler import Source

_NETWORKS = ("G", "D", "G_ema", "augment_pipe")
# A header of this size has room for the names of 100,000 classes.
_MAX_HEADER_BYTES = 1 << 25
# The list of a 1024 px snapshot's tensors takes about 50,000 bytes.
_MAX_INDEX_BYTES = 1 << 20

_Options = Annotated[str, msgspec.Meta(max_length=1 << 16)]


class _Metadata(msgspec.Struct):
    """The entries that we write. Each is a text of JSON."""

    G: _Options | None = None
    D: _Options | None = None
    G_ema: _Options | None = None
    augment_pipe: _Options | None = None
    training_set_kwargs: str | None = None
    labels: str | None = None
    checkpoint: str | None = msgspec.field(default=None, name="stylegan2-hetero")


class _Header(msgspec.Struct):
    metadata: msgspec.Raw = msgspec.field(default=msgspec.Raw(b"{}"), name="__metadata__")


def is_safetensors(head: bytes) -> bool:
    return bool(re.match(rb'.{4}\0{4}\{"', head, re.DOTALL))


def read_safetensors(file: BinaryIO, head: bytes) -> dict[str, Any]:
    """Returns the file's parts, under a snapshot's keys. `head` has been read from `file` already."""
    source = Source(file, head)
    start = source.read(8)
    if (length := int.from_bytes(start, "little")) > _MAX_HEADER_BYTES:
        raise InputError(f"it is a safetensors file whose header is over the limit of {_MAX_HEADER_BYTES >> 20} MiB")
    header = source.read(length)
    # The metadata is checked first, because another program's tensors might not fit in memory.
    metadata = _metadata_of(header)
    tensors = safetensors.torch.load(b"".join([start, header, head[source.bytes_read :], file.read()]))
    parts: dict[str, Any] = {
        key: msgspec.json.decode(text) for key in ("training_set_kwargs", "labels") if (text := getattr(metadata, key))
    }
    for key in _NETWORKS:
        if options := getattr(metadata, key):
            own = {name.partition(".")[2]: tensor for name, tensor in tensors.items() if name.startswith(f"{key}.")}
            parts[key] = StoredWeights(options, own)
    return parts


def _metadata_of(header: bytes) -> _Metadata:
    stored = msgspec.json.decode(header, type=_Header).metadata
    metadata = msgspec.json.decode(stored, type=_Metadata)
    if metadata.checkpoint:
        raise InputError("it is a run's checkpoint, and no snapshot; give the run's folder or one of its snapshots")
    if not (metadata.G or metadata.G_ema or metadata.D):
        raise InputError("it is another program's safetensors file, which does not say how its networks are built")
    if len(header) - len(stored) > _MAX_INDEX_BYTES:
        raise InputError("it has far more tensors than a snapshot")
    return metadata
