"""The rig file: {"cards": [{"name": ..., "memory_mib": ...}, ...]}."""

import json
import re
from dataclasses import replace
from typing import Any

from dnnlib.errors import InputError
from gpu_planner.cards import Capability, Card
from gpu_planner.catalogue import model_named, stand_in_uuid

_KEYS = ("name", "memory_mib", "used_mib", "utilization", "capability", "speed", "uuid", "problem")
# Ignored, so that the output of `list --json` is a rig file.
_DERIVED_KEYS = ("index", "cuda_index", "position", "free_mib", "temperature", "status")
_MAX_MEMORY_MIB = 1 << 24


def cards_from_json(text: str) -> list[Card]:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"the JSON is broken: {error}") from None
    entries = document.get("cards") if isinstance(document, dict) else None
    if not isinstance(entries, list):
        raise InputError('expected {"cards": [{"name": "Tesla P40", "memory_mib": 24576}, ...]}')
    cards = []
    for index, entry in enumerate(entries):
        try:
            cards.append(_card(index, entry))
        except InputError as error:
            raise InputError(f"card {index}: {error}") from None
    # Stated speeds are on a scale of the file's own, which the catalogue's would not match.
    stated = any(card.speed for card in cards)
    return [replace(card, speed=card.speed or (1.0 if stated else model_named(card.name).speed)) for card in cards]


def _card(index: int, entry: Any) -> Card:
    if not isinstance(entry, dict):
        raise InputError('expected an object with "name" and "memory_mib"')
    if unknown := sorted(set(entry) - {*_KEYS, *_DERIVED_KEYS}):
        raise InputError(f'unknown key "{unknown[0]}"; the keys are {", ".join(_KEYS)}')
    given = {key: value for key, value in entry.items() if value is not None}
    for key in ("name", "memory_mib"):
        if key not in given:
            raise InputError(f'"{key}" is missing')
    values = {"used_mib": 0, "utilization": 0, "uuid": stand_in_uuid(index), "problem": ""} | given

    problem, uuid = _text(values, "problem") or None, _text(values, "uuid")
    if not re.fullmatch(r"GPU-[\w.-]+", uuid, flags=re.ASCII):
        raise InputError(f'"uuid" must look like GPU-3f2a..., not {json.dumps(uuid)}')
    memory_mib = round(_number(values, "memory_mib", 0 if problem else 1, _MAX_MEMORY_MIB))
    return Card(
        index,
        _text(values, "name"),
        uuid,
        memory_mib,
        free_mib=memory_mib - round(_number(values, "used_mib", 0, memory_mib)),
        utilization=round(_number(values, "utilization", 0, 100)),
        capability=_capability(values["capability"]) if "capability" in values else None,
        speed=_number(values, "speed", 0.001, 1000) if "speed" in values else None,
        problem=problem,
    )


def _text(values: dict[str, Any], key: str) -> str:
    if not isinstance(values[key], str):
        raise InputError(f'"{key}" must be text, not {json.dumps(values[key])}')
    return values[key].strip()


def _number(values: dict[str, Any], key: str, low: float, high: float) -> float:
    value = values[key]
    if type(value) not in (int, float) or not low <= value <= high:
        raise InputError(f'"{key}" must be a plain number from {low} to {high}, not {json.dumps(value)}')
    return value


def _capability(value: Any) -> Capability:
    if match := re.fullmatch(r"([0-9]{1,2})(?:\.([0-9]))?", str(value).strip()):
        return int(match[1]), int(match[2] or 0)
    raise InputError(f'"capability" must look like "6.1", not {json.dumps(value)}')
