"""Reads a snapshot of any origin, without executing anything in it.

It tells the file's format from its first bytes, finds the networks among the file's parts, and rebuilds them. Any
other part that cannot be used is left out with a note, so that a fork's extra objects do not make a file unreadable.
"""

import collections
import functools
import logging
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import msgspec
from torch import Tensor, nn

from dnnlib.errors import InputError, ran_out_of_memory
from dnnlib.text import first_few, printable
from training.data.dataset import read_label_table
from training.networks.generator import Generator
from training.snapshots.restore import network_of, with_fp16
from training.snapshots.safetensors_files import is_safetensors, read_safetensors
from training.snapshots.stored import TENSORFLOW_NETWORK, DamageError, StoredArray, StoredModule, Unknown
from training.snapshots.torch_files import read_torch_file
from training.snapshots.unpickler import Source, Unpickler

# A snapshot's contents, and the reason for each part of the file that has been left out of them.
_Found = tuple[dict[str, Any], dict[str, str]]

_CLASSES = {"G": "Generator", "D": "Discriminator", "G_ema": "Generator", "augment_pipe": "AugmentPipe"}
# Other programs' keys for the networks, in lower case.
_OTHER_KEYS = {
    **dict.fromkeys(("g", "generator"), "G"),
    **dict.fromkeys(("d", "discriminator"), "D"),
    **dict.fromkeys(("g_ema", "gs", "ema", "generator_ema"), "G_ema"),
}
_GENERATOR_CLASSES = ("Generator", TENSORFLOW_NETWORK)

# A file of torch.save is a zip, or a stream that starts with a pickle of torch's magic number.
_TORCH_SAVE_START = rb"PK\x03\x04|\x80.(\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46|L119547037146038801333356L"
# A pickle of protocol 2 or later starts with a marker. An older one is known by its first dict or object.
_PICKLE_START = rb"\x80|\(dp0\n|\}q\0|c[\w.]+\n\w+\n[pq]"
# How the files start that are most often mistaken for snapshots, and what the user is told that they are.
_OTHER_FILE_STARTS = {
    rb"\Z": "empty",
    rb"version https://git-lfs": "a Git LFS pointer; `git lfs pull` fetches the file itself",
    rb"(?i)(\xef\xbb\xbf)?\s*<": "a web page (HTML or XML), probably from a download that failed, and no snapshot",
    rb"\x1f\x8b": "compressed with gzip; unpack it first",
    rb"\x89PNG|\xff\xd8\xff": "a picture, and no snapshot",
}

_MAX_NOTES = 5
_TOO_LARGE = "it does not fit in this machine's free memory"

_log = logging.getLogger(__name__)


class _LabelFacts(msgspec.Struct):
    vectors: bool
    names: list[Annotated[str, msgspec.Meta(max_length=1024)]]
    empty: list[int]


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


def load_snapshot(file: BinaryIO, name: str, force_fp16: bool = False) -> dict[str, Any]:
    """Reads a snapshot and logs what is left out. With `force_fp16`, the four largest blocks use 16 bits on a card."""
    contents = read_snapshot(file, name, _log.warning)
    changed = [key for key in ("G", "D", "G_ema") if force_fp16 and contents.get(key) is not None]
    # A generator that is both G and G_ema stays one object.
    converted = functools.cache(with_fp16)
    return contents | {key: converted(contents[key]) for key in changed}


def load_file(path: Path, force_fp16: bool = False) -> dict[str, Any]:
    """Loads only a snapshot's networks, `labels` and `training_set_kwargs`, since all else in it is unchecked."""
    try:
        with path.open("rb") as file:
            contents = load_snapshot(file, str(path), force_fp16)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    return {
        key: contents[key]
        for key in ("training_set_kwargs", "G", "D", "G_ema", "augment_pipe", "labels")
        if key in contents
    }


def generator_of(contents: dict[str, Any], name: object) -> Generator:
    """Returns the generator to draw with."""
    if (G := contents.get("G_ema")) is None:
        raise InputError(f"{name} holds no generator.")
    return G


def label_facts(c_dim: int, contents: dict[str, Any]) -> dict[str, Any] | None:
    """Returns what a snapshot says of its labels, or else asks the dataset that it names, if that is still there."""
    path = (contents.get("training_set_kwargs") or {}).get("path")
    if c_dim and not contents.get("labels") and isinstance(path, str):
        with suppress(InputError):
            if (table := read_label_table(Path(path))).width == c_dim:
                return table.facts
    return contents.get("labels")


def _read(file: BinaryIO) -> _Found:
    head = file.read(64)
    # This test comes first, because such a file starts with a length, whose bytes may look like any other format.
    if is_safetensors(head):
        return _unless_damaged("a safetensors file", lambda: read_safetensors(file, head))
    for start, kind in _OTHER_FILE_STARTS.items():
        if re.match(start, head, re.DOTALL):
            raise InputError(f"it is {kind}")
    if re.match(_TORCH_SAVE_START, head, re.DOTALL):
        return _unless_damaged("a zip or a file of torch.save", lambda: _saved_by_torch(file, head))
    return _pickled(file, head)


def _unless_damaged(kind: str, read: Callable[[], Any]) -> _Found:
    try:
        return _contents_of(read())
    except InputError:
        raise
    except Exception as error:
        # Here even an OSError means damage, since a damaged zip makes a seek fail with one.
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
        return _contents_of(Unpickler(lambda: source.bytes_read).load(source))
    except (InputError, OSError):
        raise
    except Exception as error:
        # The error's own text is never shown, because it could quote anything in the file, at any length.
        if ran_out_of_memory(error):
            raise InputError(_TOO_LARGE) from None
        if not re.match(_PICKLE_START, head):
            raise InputError("it is no snapshot, nor any other pickle") from None
        if isinstance(error, EOFError):
            raise InputError(f"it is cut short after {source.bytes_read:,} bytes, or damaged; fetch it again") from None
        raise InputError(f"it is damaged, at byte {source.bytes_read:,} or before") from None


def _contents_of(stored: Any) -> _Found:
    """Returns a snapshot's contents, and the reason for each part that is left out.

    The file is refused if its generator cannot be used, or if any network is damaged.
    """
    unknowns = _unknowns_within(stored)
    parts = _under_our_keys(stored)
    needed = next((key for key in ("G_ema", "G", "D") if parts.get(key) is not None), None)
    if needed is None:
        unknown = unknowns.get(id(stored))
        raise InputError(unknown.reason if unknown else "it holds no G, D or G_ema, of PyTorch or of TensorFlow")

    def restored(key: str, value: Any) -> Any:
        if key == "training_set_kwargs" and isinstance(value, dict):
            return _plain_options(value)
        if unknown := unknowns.get(id(value)):
            raise InputError(unknown.reason)
        if key == "G" and needed == "G_ema" and value is parts["G_ema"]:
            return contents["G_ema"]
        if key in _CLASSES and value is not None:
            return _network(key, value, parts.get("latent_avg"))
        if isinstance(value, StoredModule):
            raise InputError(f"it is none of {', '.join(_CLASSES)}")
        if key == "labels":
            return _checked_label_facts(value)
        return None if key == "training_set_kwargs" else value

    contents: dict[str, Any] = {"augment_pipe": None, "training_set_kwargs": None}
    left_out = {}
    for key in sorted(parts, key=lambda key: key != needed):
        try:
            contents[key] = restored(key, parts[key])
        except InputError as error:
            if key == needed or (key == "G" and _is_generator(parts[key])) or isinstance(error, DamageError):
                raise
            left_out[key] = str(error)
    return contents | ({"G_ema": contents["G"]} if needed == "G" else {}), left_out


def _under_our_keys(stored: Any) -> dict[str, Any]:
    """Returns the parts of a dict, of a sequence (G, D, G_ema), or of a file with a bare generator."""
    if isinstance(stored, StoredModule):
        if not _is_generator(stored):
            raise InputError(f"it holds only a {printable(stored.class_name)}, which is no StyleGAN2 Generator")
        stored = [stored]
    if isinstance(stored, list | tuple) and any(map(_is_generator, stored)):
        keys = ("G", "D", "G_ema") if len(stored) >= 3 else ()
        stored = {keys[at] if at < len(keys) else f"item {at}": part for at, part in enumerate(stored)}
    if not isinstance(stored, dict):
        return {}
    parts = {str(key): value for key, value in stored.items() if not isinstance(key, Unknown)}
    # Beside a whole generator, a dict or an unknown object under a key such as "ema" is a setting or a helper.
    networks = StoredModule if any(map(_is_generator, parts.values())) else StoredModule | Unknown | dict
    for key in list(parts):
        ours = _OTHER_KEYS.get(key.lower(), key)
        if parts.get(ours) is None and isinstance(parts[key], networks):
            parts[ours] = parts.pop(key)
    if parts.get("G") is None and parts.get("G_ema") is None:
        generators = [key for key, value in parts.items() if _is_generator(value)]
        if len(generators) > 1:
            raise InputError(
                f"it holds several generators, and none is named G_ema: {printable(first_few(generators))}"
            )
        if generators:
            parts["G_ema"] = parts.pop(generators[0])
    return parts


def _is_generator(value: Any) -> bool:
    return isinstance(value, StoredModule) and value.class_name in _GENERATOR_CLASSES


def _network(key: str, stored: Any, latent_avg: Any) -> nn.Module:
    if (network := network_of(_CLASSES[key], stored, latent_avg)) is None:
        raise InputError(f"its {key} is not a StyleGAN2 {_CLASSES[key]}")
    return network


def _unknowns_within(root: Any) -> dict[int, Unknown]:
    """Returns an Unknown for the id of each part that holds one, at any depth. Shared parts are visited once."""
    holders = collections.defaultdict[int, list[Any]](list, {id(root): []})
    parts = [root]
    # The list grows while the loop runs, until it has every part.
    for part in parts:
        for member in _members(part):
            if id(member) not in holders:
                parts.append(member)
            holders[id(member)].append(part)
    found: dict[int, Unknown] = {}
    pending = [(part, part) for part in parts if isinstance(part, Unknown)]
    # Each Unknown is passed up to the parts that hold it, and then to those that hold them.
    for part, unknown in pending:
        if id(part) not in found:
            found[id(part)] = unknown
            pending += [(holder, unknown) for holder in holders[id(part)]]
    return found


def _members(part: Any) -> Iterable[Any]:
    if isinstance(part, dict):
        return [*part, *dict.values(part)]
    if isinstance(part, StoredModule):
        return [part.state]
    if isinstance(part, StoredArray):
        return [part.values]
    return part if isinstance(part, list | tuple | set | frozenset) else ()


def _checked_label_facts(facts: Any) -> dict[str, Any] | None:
    """Returns what a snapshot says of its labels, or None unless it has the form that we write."""
    try:
        return msgspec.to_builtins(msgspec.convert(facts, _LabelFacts))
    except msgspec.ValidationError:
        return None


def _plain_options(options: dict[Any, Any]) -> dict[str, Any]:
    """Returns the options that are plain numbers, None or short strings, since callers print and save them."""
    return {
        key: value
        for key, value in options.items()
        if isinstance(key, str)
        and (isinstance(value, int | float | None) or (isinstance(value, str) and len(value) <= 4096))
    }
