"""Reads `--rig`, which describes simulated GPUs.

Its value is a list, in which each entry is one of:

- a model or a size, perhaps with a count: `p40`, `7xp100`, `2x24gb`;
- `here`, for this machine's own cards;
- a JSON file: `{"cards": [{"name": ..., "memory_mib": ...}, ...]}`;
- a file with the output of `nvidia-smi -q -x`, which this module calls a capture.
"""

import json
import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any
from xml.etree import ElementTree

import msgspec
from msgspec import Meta

from dnnlib.decoding import decoded
from dnnlib.errors import InputError
from dnnlib.files import read_limited, user_path
from gpu_planner.cards import nvml
from gpu_planner.cards.card import (
    DRAIN_PROBLEM,
    LOST_PROBLEM,
    MIG_PROBLEM,
    PROHIBITED_PROBLEM,
    REBOOT_PROBLEM,
    REMAP_PROBLEM,
    RESET_PROBLEM,
    Capability,
    Card,
    Hardware,
)
from gpu_planner.cards.catalogue import is_listed, model_typed, names_like, simulated_uuid, with_hardware
from gpu_planner.cards.host import integrated_size

_Mib = Annotated[float, Meta(ge=0, le=1 << 24)]
_Peak = Annotated[float, Meta(ge=0.01, le=1e6)]

_XML_ROOT = "nvidia_smi_log"

# A capture has no capability. For a card that is not in the catalogue, this is its architecture's commonest.
_CAPABILITIES = {
    "Maxwell": (5, 2),
    "Pascal": (6, 1),
    "Volta": (7, 0),
    "Turing": (7, 5),
    "Ampere": (8, 6),
    "Ada Lovelace": (8, 9),
    "Hopper": (9, 0),
    "Blackwell": (12, 0),
}
# A card that works may show these for a fan or a sensor, so they count only where its memory should be.
_FAILED_READINGS = ("ERR!", "Unknown Error")
_UNSIZED_PROBLEM = "of unknown size: it shares the host's memory, which a capture omits (`list --json` there has it)"

_MAX_CARDS = 4096
_MAX_FILE_MIB = 16


class _JsonHardware(msgspec.Struct, forbid_unknown_fields=True):
    tflops: _Peak
    gb_per_sec: _Peak
    tensor_tflops: Annotated[float, Meta(ge=0, le=1e6)] = 0


class _JsonCard(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    memory_mib: _Mib
    used_mib: _Mib | None = None
    utilization: Annotated[float, Meta(ge=0, le=100)] | None = None
    capability: str | float | None = None
    speed: Annotated[float, Meta(ge=0.001, le=1000)] | None = None
    hardware: _JsonHardware | None = None
    uuid: Annotated[str, Meta(pattern=r"(?a)^\s*GPU-[\w.-]+\s*$")] | None = None
    problem: str | None = None
    # The rest are ignored, so that the output of `list --json` is a rig file.
    index: Any = None
    cuda_index: Any = None
    position: Any = None
    free_mib: Any = None
    temperature: Any = None
    status: Any = None


class _JsonRig(msgspec.Struct):
    cards: list[_JsonCard]


def read_rig(spec: str) -> list[Card]:
    """Returns the cards that `spec` describes, numbered from 0. Any mistake in it raises InputError."""
    cards: list[Card] = []
    try:
        entries = [spec] if _is_file(spec) else list(filter(None, map(str.strip, spec.split(","))))
        taken: set[str] = set()
        for entry in entries:
            for card in _cards_of(entry, alone=len(entries) == 1):
                index = len(cards)
                # A file may be listed twice, and a made-up UUID must follow the card's new index.
                keeps_uuid = card.uuid and card.uuid.lower() not in taken and card.uuid != simulated_uuid(card.index)
                cards.append(replace(card, index=index, uuid=card.uuid if keeps_uuid else simulated_uuid(index)))
                taken.add(str(cards[-1].uuid).lower())
                _check_count(len(cards))
        if not cards:
            raise InputError("it lists no card")
        _check_uuids(cards)
    except InputError as error:
        raise InputError(f"--rig {spec}: {error}.") from None
    return cards


def _is_file(text: str) -> bool:
    return os.path.exists(text) and not os.path.isdir(text)


def _check_count(count: int) -> None:
    if count > _MAX_CARDS:
        raise InputError(f"a rig may have {_MAX_CARDS:,} cards at most")


def _check_uuids(cards: list[Card]) -> None:
    if len({(card.uuid or "").lower() for card in cards}) < len(cards):
        raise InputError("two cards have the same UUID")


def _cards_of(entry: str, alone: bool) -> list[Card]:
    if not (_is_file(entry) or "/" in entry or entry.lower().endswith((".json", ".xml", ".txt"))):
        return _here() if entry.lower() == "here" else _cards_by_name(entry)
    try:
        cards = _from_file(user_path(entry))
        _check_uuids(cards)
    except InputError as error:
        raise InputError(str(error) if alone else f"{entry}: {error}") from None
    return cards


def _here() -> list[Card]:
    """Returns this machine's cards as they would be if nothing were running on them."""
    inventory = nvml.read_cards(window=0)
    if not inventory.cards:
        raise InputError(f"'here' is this machine's cards, but {inventory.absence}")
    return [replace(card, free_mib=card.best_free_mib, utilization=0) for card in inventory.cards]


def _cards_by_name(entry: str) -> list[Card]:
    found = re.fullmatch(r"([0-9]{1,18})\s*[x\N{MULTIPLICATION SIGN}*]\s*(.+)", entry.lower())
    count, name = (int(found[1]), found[2]) if found else (1, entry.lower())
    if count == 0:
        raise InputError(f"'{entry}' is no card at all")
    _check_count(count)
    size = re.fullmatch(r"([0-9]{1,4}(?:\.[0-9]+)?)\s*gi?b", name)
    if size and (mib := round(float(size[1]) * 1024)):
        return [Card(0, f"{size[1]} GB card", None, mib, mib, utilization=0)] * count
    if model := model_typed(name):
        return [with_hardware(Card(0, model.name, None, model.memory_mib, model.memory_mib, utilization=0))] * count
    hint = f". The nearest are {', '.join(near)}" if (near := names_like(name[:64])) else ""
    raise InputError(f"'{name}' is no file, no size such as 24gb, and no card that the catalogue knows{hint}")


def _from_file(path: Path) -> list[Card]:
    text = decoded(read_limited(path, _MAX_FILE_MIB, "a rig file"), f"--rig {path}")
    if text.lstrip().startswith(("{", "[")) and f"\n<{_XML_ROOT}" not in text:
        return _cards_from_json(text)
    if f"<{_XML_ROOT}" in text:
        return cards_from_xml(text)
    raise InputError("the file is neither JSON nor the output of `nvidia-smi -q -x`")


def _cards_from_json(text: str) -> list[Card]:
    try:
        rig = msgspec.convert(json.loads(text), _JsonRig)
    except msgspec.ValidationError as error:
        raise InputError(
            f'{error}. A rig looks like {{"cards": [{{"name": "Tesla P40", "memory_mib": 24576}}]}}'
        ) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"the JSON is broken: {error}") from None
    cards = [_json_card(index, entry) for index, entry in enumerate(rig.cards)]
    # Stated speeds are on the file's own scale, so they cannot be mixed with estimates from the catalogue.
    if any(card.speed for card in cards):
        return [replace(card, speed=card.speed or 1.0, hardware=None) for card in cards]
    return list(map(with_hardware, cards))


def _json_card(index: int, entry: _JsonCard) -> Card:
    problem = (entry.problem or "").strip() or None
    memory_mib = round(entry.memory_mib)
    if entry.memory_mib < 1 and not problem:
        raise InputError(f'card {index}: "memory_mib" must be at least 1')
    if (entry.used_mib or 0) > memory_mib:
        raise InputError(f'card {index}: "used_mib" is more than "memory_mib"')
    if entry.hardware and entry.capability is None:
        raise InputError(f'card {index}: "hardware" needs "capability"')
    return Card(
        index,
        entry.name.strip(),
        (entry.uuid or simulated_uuid(index)).strip(),
        memory_mib,
        free_mib=memory_mib - round(entry.used_mib or 0),
        utilization=round(entry.utilization or 0),
        capability=None if entry.capability is None else _capability(index, entry.capability),
        speed=entry.speed,
        problem=problem,
        hardware=None if entry.hardware is None else Hardware(**msgspec.structs.asdict(entry.hardware)),
    )


def _capability(index: int, value: str | float) -> Capability:
    if match := re.fullmatch(r"([0-9]{1,2})(?:\.([0-9]))?", str(value).strip()):
        return int(match[1]), int(match[2] or 0)
    raise InputError(f'card {index}: "capability" must look like "6.1", not {json.dumps(value)}')


def cards_from_xml(text: str) -> list[Card]:
    # Cutting out the root drops prompts and warnings around it, and with them any entity definitions.
    start = text.index(f"<{_XML_ROOT}")
    end = text.find(f"</{_XML_ROOT}>")
    if end < start:
        raise InputError(f"the capture is cut short: </{_XML_ROOT}> is missing")
    # Keeping the lines before the root as blanks lets a parse error give the right line number.
    blank_lines = "\n" * text.count("\n", 0, start)
    try:
        root = ElementTree.fromstring(f"{blank_lines}{text[start:end]}</{_XML_ROOT}>")
    except ElementTree.ParseError as error:
        raise InputError(f"the XML is broken: {error}") from None
    return [_xml_card(index, gpu) for index, gpu in enumerate(root.findall("gpu"))]


def _xml_card(index: int, gpu: ElementTree.Element) -> Card:
    def text(path: str) -> str:
        return (gpu.findtext(path) or "").strip()

    def number(path: str, unit: str) -> int | None:
        return _number(text(path), unit)

    name = text("product_name") or "unknown"
    total = number("fb_memory_usage/total", "MiB") or 0
    free = number("fb_memory_usage/free", "MiB")
    if free is None:
        free = total - (number("fb_memory_usage/used", "MiB") or 0)
    integrated = Card(index, name, None, 0, 0).shares_host_memory
    if integrated:
        total, free = _integrated_memory(gpu, name, total)
    problem = None
    if fault := _reported_fault(gpu):
        problem = fault
    elif text("mig_mode/current_mig") == "Enabled":
        problem = MIG_PROBLEM
    elif text("compute_mode") == "Prohibited":
        problem = PROHIBITED_PROBLEM
    elif integrated:
        problem = None if total else _UNSIZED_PROBLEM
    elif not total:
        problem = f"unreadable: its memory is given as '{text('fb_memory_usage/total')}'"
    elif text("fb_memory_usage/free") in _FAILED_READINGS and number("fb_memory_usage/used", "MiB") is None:
        problem = f"unreadable: its free memory is given as '{text('fb_memory_usage/free')}'"
    card = Card(
        index,
        name,
        text("uuid") if text("uuid").startswith("GPU-") else simulated_uuid(index),
        total,
        free_mib=max(0, min(free, total)),
        utilization=number("utilization/gpu_util", "%"),
        problem=problem,
        temperature=number("temperature/gpu_temp", "C"),
    )
    if not is_listed(card):
        card = replace(card, capability=_CAPABILITIES.get(text("product_architecture")))
    return with_hardware(card)


def _number(text: str | None, unit: str) -> int | None:
    match = re.fullmatch(rf"([0-9]{{1,9}})\s*{unit}", (text or "").strip())
    return int(match[1]) if match else None


def _integrated_memory(gpu: ElementTree.Element, name: str, stated_mib: int) -> tuple[int, int]:
    """Returns the size, or 0 if it is unknown, and the free MiB of a card that shares the host's memory."""
    model = model_typed(name)
    size = integrated_size(stated_mib) or (model.memory_mib if model else 0)
    used = sum(_number(field.text, "MiB") or 0 for field in gpu.iterfind("processes/process_info/used_memory"))
    return size, size - used


def _reported_fault(gpu: ElementTree.Element) -> str | None:
    """Returns why the driver calls the card unfit, or None if it does not."""

    def values_at(path: str) -> set[str]:
        return {(field.text or "").strip().strip("[]").lower() for field in gpu.iterfind(path)}

    # An error that is about the whole card can stand in place of any field's value.
    anywhere = values_at(".//*")
    action = " ".join(values_at("gpu_recovery_action"))
    if "gpu is lost" in anywhere:
        return LOST_PROBLEM
    if "reboot" in action:
        return REBOOT_PROBLEM
    if "reset" in action or "yes" in values_at("gpu_reset_status/*"):
        return RESET_PROBLEM
    if action == "drain p2p":
        return DRAIN_PROBLEM
    if "gpu requires reset" in anywhere:
        return RESET_PROBLEM
    return REMAP_PROBLEM if "yes" in values_at("remapped_rows/remapped_row_failure") else None
