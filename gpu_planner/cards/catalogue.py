"""The cards of catalogue.csv, by the names that people type and that NVML gives; and estimates for any other card.

The rates that convolutional networks reach on a card, from its peak figures. All of this is estimated.

The fractions for the P100, V100 and A100 are fitted to published training times. The others are guesses.
"""

import csv
import difflib
import functools
import re
import uuid
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gpu_planner.cards.card import Capability, Card, Hardware

P100_HARDWARE = Hardware(9.5, 0, 732)
P100_CAPABILITY = (6, 0)

# Of the float32 peak, by capability. From 8.6 half of the cores also do the integer work, so the peak is out of reach.
_OF_PEAK = {(6, 0): 0.7, (7, 0): 0.74, (7, 5): 0.74, (8, 0): 0.92}
_OF_PEAK_BEFORE_VOLTA = 0.6
_OF_LATER_PEAKS = 0.44
_OF_TENSOR_PEAK = 0.44
_OF_GEFORCE_TENSOR_PEAK = 0.65  # Their tensor cores are held to half speed, and so are easier to keep fed.
_OF_BANDWIDTH = 0.85

# A step of a typical network in mixed precision: its operations, their part in float32, and its other bytes.
_TYPICAL = 8e12, 0.15, 9e10


class Rates(NamedTuple):
    """Operations and bytes a second."""

    plain: float  # convolutions off the tensor cores
    half: float  # on them in 16 bits, or 0
    tf32: float  # on them in TF32, or 0
    bandwidth: float


def rates_of(hardware: Hardware, capability: Capability) -> Rates:
    plain = _OF_PEAK.get(capability, _OF_PEAK_BEFORE_VOLTA if capability < (7, 0) else _OF_LATER_PEAKS)
    held_back = hardware.tensor_tflops < (5 if capability < (8, 0) else 3) * hardware.tflops
    half = 1e12 * hardware.tensor_tflops * (_OF_GEFORCE_TENSOR_PEAK if held_back else _OF_TENSOR_PEAK)
    tf32 = half / 2 if capability >= (8, 0) else 0
    return Rates(1e12 * hardware.tflops * plain, half, tf32, 1e9 * hardware.gb_per_sec * _OF_BANDWIDTH)


def typical_speed(hardware: Hardware, capability: Capability) -> float:
    """Returns the card's speed for a job of which nothing is known, with a P100 as 1."""

    def seconds(rates: Rates) -> float:
        operations, in_float32, traffic = _TYPICAL
        arithmetic = in_float32 / rates.plain + (1 - in_float32) / (rates.half or rates.plain)
        return operations * arithmetic + traffic / rates.bandwidth

    return round(seconds(rates_of(P100_HARDWARE, P100_CAPABILITY)) / seconds(rates_of(hardware, capability)), 3)


_FILE = Path(__file__).with_name("catalogue.csv")
# Cards for desktops report the highest clock of their range. Their boost clock is about this much of it.
_OF_TOP_CLOCK = 0.83


class Model(NamedTuple):
    names: tuple[str, ...]  # for --rig
    name: str
    memory_mib: int
    capability: Capability
    hardware: Hardware


class Readings(NamedTuple):
    """What NVML says of a card's build. Each is None where the card or the driver does not tell."""

    cores: int | None = None
    core_mhz: int | None = None
    bus_bits: int | None = None
    memory_mhz: int | None = None


@functools.cache
def models() -> tuple[Model, ...]:
    lines = [line for line in _FILE.read_text(encoding="utf-8").splitlines() if not line.startswith("#")]
    return tuple(map(_model, csv.DictReader(lines)))


def model_typed(text: str) -> Model | None:
    """Returns the model that someone means by 3090, RTX 4090, a100-80 or Tesla P40."""
    return _by_typed_name().get(_plain(text))


def names_like(text: str) -> list[str]:
    known = _by_typed_name()
    return list(dict.fromkeys(known[name].names[0] for name in difflib.get_close_matches(_plain(text), known, 6)))[:3]


def with_hardware(card: Card, readings: Readings = Readings()) -> Card:  # noqa: B008 (it is frozen)
    """Returns the card with its hardware and its speed, if the catalogue has its name or it has a capability.

    For another name, whatever `readings` leave open is taken from the most similar card of the catalogue.
    """
    if card.hardware is None and (namesakes := _by_nvml_name().get(_plain(card.name))):
        model = min(namesakes, key=lambda model: abs(model.memory_mib - card.memory_mib))
        card = replace(card, hardware=model.hardware, capability=card.capability or model.capability)
    if card.capability is None:
        return card
    hardware = card.hardware or _estimated(card.name, card.capability, card.memory_mib, readings)
    return replace(card, hardware=hardware, speed=typical_speed(hardware, card.capability))


def is_listed(card: Card) -> bool:
    return _plain(card.name) in _by_nvml_name()


def simulated_uuid(index: int) -> str:
    """Returns a UUID that is the same in every run, so that a simulated GPU can be named by UUID too."""
    return f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'stand-in card {index}')}"


def _estimated(name: str, capability: Capability, memory_mib: int, readings: Readings) -> Hardware:
    def distance(model: Model) -> tuple[float, ...]:
        major, minor = (abs(ours - theirs) for ours, theirs in zip(capability, model.capability, strict=True))
        other_brand = any((brand in name) != (brand in model.name) for brand in ("GeForce", "GTX"))
        return major, minor, other_brand, abs(model.memory_mib - memory_mib), model.hardware.tflops

    tflops, tensor_tflops, gb_per_sec = min(models(), key=distance).hardware
    if readings.cores and readings.core_mhz:
        mhz = readings.core_mhz * (_OF_TOP_CLOCK if re.search("GeForce|RTX|Quadro|TITAN", name) else 1)
        own = 2 * readings.cores * mhz / 1e6  # A core multiplies and adds in each cycle.
        tflops, tensor_tflops = round(own, 2), round(own * tensor_tflops / tflops, 1)
    if readings.bus_bits and readings.memory_mhz:
        gb_per_sec = round(2 * readings.memory_mhz * readings.bus_bits / 8e3, 1)  # It moves data twice in each cycle.
    return Hardware(tflops, tensor_tflops, gb_per_sec)


def _model(row: dict[str, str]) -> Model:
    major, minor = map(int, row["capability"].split("."))
    hardware = Hardware(*(float(row[name]) for name in Hardware._fields))
    return Model(tuple(row["names"].split()), row["name"], int(row["memory_mib"]), (major, minor), hardware)


@functools.lru_cache(maxsize=1024)
def _plain(name: str) -> str:
    """Returns a name without the words, marks and units that people may or may not type."""
    letters = re.sub(r"[\W_]", "", name.lower())
    return re.sub(r"nvidia|geforce|tesla|quadro|generation|[gr]tx(?=.)|(?<=\d)gi?b", "", letters)


@functools.cache
def _by_nvml_name() -> dict[str, list[Model]]:
    found: dict[str, list[Model]] = {}
    for model in models():
        found.setdefault(_plain(model.name), []).append(model)
    return found


@functools.cache
def _by_typed_name() -> dict[str, Model]:
    found = {_plain(name): model for model in models() for name in model.names}
    for model in models():
        for name in (*model.names, model.name):
            found.setdefault(_plain(name), model)
            found.setdefault(f"{_plain(name)}{round(model.memory_mib / 1024)}", model)
    return found
