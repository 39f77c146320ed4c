"""Reads a snapshot of any origin, without executing anything in it."""

import re
from collections.abc import Callable
from typing import Any, BinaryIO

from torch import Tensor

from dnnlib.errors import InputError, ran_out_of_memory
from dnnlib.text import printable
from torch_utils.snapshots.contents import contents_of
from torch_utils.snapshots.pickle_machine import Source
from torch_utils.snapshots.safetensors_files import is_safetensors, read_safetensors
from torch_utils.snapshots.snapshot_machine import SnapshotMachine
from torch_utils.snapshots.torch_files import read_torch_file

_Found = tuple[dict[str, Any], dict[str, str]]  # the contents, and why each other part is left out

_MAX_NOTES = 5
_TOO_LARGE = "it does not fit in this machine's free memory"
_TORCH_SAVE = rb"PK\x03\x04|\x80.(\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46|L119547037146038801333356L"
_PICKLE = rb"\x80|\(dp0\n|\}q\0|c[\w.]+\n\w+\n[pq]"  # from protocol 2, or else a dict or an object
_OTHER_FILES = {  # by how they start
    rb"\Z": "empty",
    rb"version https://git-lfs": "a Git LFS pointer; `git lfs pull` fetches the file itself",
    rb"(?i)(\xef\xbb\xbf)?\s*<": "a web page (HTML or XML), probably from a download that failed, and no snapshot",
    rb"\x1f\x8b": "compressed with gzip; unpack it first",
    rb"\x89PNG|\xff\xd8\xff": "a picture, and no snapshot",
}


def read_snapshot(file: BinaryIO, name: str, note: Callable[[str], object] = lambda _: None) -> dict[str, Any]:
    """Returns a snapshot's contents, with its networks rebuilt. `name` is what messages call the file.

    `note` is told of each part that is left out. Whoever reads a file for the user must pass that on.
    """
    try:
        contents, left_out = _read(file)
    except InputError as error:
        raise InputError(f"Cannot read {name}: {error}.") from None
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror or error}.") from error
    for key, reason in list(left_out.items())[:_MAX_NOTES]:
        note(printable(f"'{key}' of {name} is left out, and none of it was executed: {reason}."))
    if len(left_out) > _MAX_NOTES:
        note(f"likewise for the other parts of that file, {len(left_out):,} in all.")
    return contents


def _read(file: BinaryIO) -> _Found:
    head = file.read(64)
    if is_safetensors(head):  # first, since it starts with a length, which may look like anything
        return _unless_damaged("a safetensors file", lambda: read_safetensors(file, head))
    for start, kind in _OTHER_FILES.items():
        if re.match(start, head, re.DOTALL):
            raise InputError(f"it is {kind}")
    if re.match(_TORCH_SAVE, head, re.DOTALL):
        return _unless_damaged("a zip or a file of torch.save", lambda: _saved_by_torch(file, head))
    return _pickled(file, head)


def _unless_damaged(kind: str, read: Callable[[], Any]) -> _Found:
    try:
        return contents_of(read())
    except InputError:
        raise
    except Exception as error:  # A damaged zip makes a seek fail with an OSError.
        if ran_out_of_memory(error):
            raise InputError(_TOO_LARGE) from None
        raise InputError(f"it is {kind}, but cut short or damaged; fetch it again") from None


def _saved_by_torch(file: BinaryIO, head: bytes) -> Any:
    stored = read_torch_file(file, head)
    if isinstance(stored, dict) and all(isinstance(value, Tensor) for value in stored.values()):
        raise InputError(
            "it was written by torch.save, but holds only tensors, and has no g or g_ema as rosinality's checkpoints do"
        )
    return stored


def _pickled(file: BinaryIO, head: bytes) -> _Found:
    source = Source(file, head)
    try:
        return contents_of(SnapshotMachine(lambda: source.length).run(source))
    except (InputError, OSError):
        raise
    except Exception as error:  # its own text could quote anything in the file, at any length
        if ran_out_of_memory(error):
            raise InputError(_TOO_LARGE) from None
        if not re.match(_PICKLE, head):
            raise InputError("it is no snapshot, nor any other pickle") from None
        if isinstance(error, EOFError):
            raise InputError(f"it is cut short after {source.length:,} bytes, or damaged; fetch it again") from None
        raise InputError(f"it is damaged, at byte {source.length:,} or before") from None
