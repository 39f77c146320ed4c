"""Finds the networks among the parts of a file, rebuilds them, and leaves out whatever cannot be used."""

import collections
from collections.abc import Iterable
from typing import Annotated, Any

import msgspec
from torch import nn

from dnnlib.errors import InputError
from dnnlib.text import first_few, printable
from torch_utils.snapshots.pickle_machine import Unknown
from torch_utils.snapshots.stored_module import TENSORFLOW_NETWORK, DamageError, StoredArray, StoredModule, restore_as

_CLASSES = {"G": "Generator", "D": "Discriminator", "G_ema": "Generator", "augment_pipe": "AugmentPipe"}
_OTHER_KEYS = {  # what other programs call the networks, in lower case
    **dict.fromkeys(("g", "generator"), "G"),
    **dict.fromkeys(("d", "discriminator"), "D"),
    **dict.fromkeys(("g_ema", "gs", "ema", "generator_ema"), "G_ema"),
}
_GENERATORS = ("Generator", TENSORFLOW_NETWORK)


class _LabelFacts(msgspec.Struct):
    vectors: bool
    names: list[Annotated[str, msgspec.Meta(max_length=1024)]]
    empty: list[int]


def contents_of(stored: Any) -> tuple[dict[str, Any], dict[str, str]]:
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
            return _flat(value)
        if unknown := unknowns.get(id(value)):
            raise InputError(unknown.reason)
        if key in _CLASSES and value is not None:
            return _network(key, value, parts.get("latent_avg"))
        if isinstance(value, StoredModule):
            raise InputError(f"it is none of {', '.join(_CLASSES)}")
        if key == "labels":
            return _label_facts(value)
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
    return isinstance(value, StoredModule) and value.class_name in _GENERATORS


def _network(key: str, stored: Any, latent_avg: Any) -> nn.Module:
    if (network := restore_as(_CLASSES[key], stored, latent_avg)) is None:
        raise InputError(f"its {key} is not a StyleGAN2 {_CLASSES[key]}")
    return network


def _unknowns_within(root: Any) -> dict[int, Unknown]:
    """Returns an Unknown for the id of each part that holds one, at any depth. Shared parts are visited once."""
    holders = collections.defaultdict[int, list[Any]](list, {id(root): []})
    parts = [root]
    for part in parts:  # The list grows as the loop finds new parts.
        for member in _members(part):
            if id(member) not in holders:
                parts.append(member)
            holders[id(member)].append(part)
    found: dict[int, Unknown] = {}
    pending = [(part, part) for part in parts if isinstance(part, Unknown)]
    for part, unknown in pending:  # Each find is passed on to the parts that hold it.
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


def _label_facts(facts: Any) -> dict[str, Any] | None:
    """Returns what a snapshot says of its labels, or None unless that is as we write it."""
    try:
        return msgspec.to_builtins(msgspec.convert(facts, _LabelFacts))
    except msgspec.ValidationError:
        return None


def _flat(options: dict[Any, Any]) -> dict[str, Any]:
    """Returns the options that are plain numbers, None or short strings, since callers print and save them."""
    return {
        key: value
        for key, value in options.items()
        if isinstance(key, str)
        and (isinstance(value, int | float | None) or (isinstance(value, str) and len(value) <= 4096))
    }
