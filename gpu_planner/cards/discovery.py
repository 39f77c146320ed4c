"""Builds the inventory of a machine's cards, or of a simulated rig.

NVML knows each card's memory and load, while CUDA knows which cards it can use and how it numbers them. The two lists
are joined by UUID. NVML ignores CUDA_VISIBLE_DEVICES, so that variable is applied here.
"""

import os
import re
from collections.abc import Mapping
from dataclasses import replace

from dnnlib.errors import InputError, NoCardError
from dnnlib.text import counted
from gpu_planner.cards import nvml
from gpu_planner.cards.card import Card, Inventory, with_uuid_prefix
from gpu_planner.cards.cuda import ask_cuda
from gpu_planner.cards.pci import unserved_cards
from gpu_planner.cards.rigs import read_rig

_VARIABLE = "CUDA_VISIBLE_DEVICES"


def discover(
    rig: str | None = None, environment: Mapping[str, str] = os.environ, window: float | None = None
) -> Inventory:
    """Returns the machine's cards, or the simulated GPUs of `rig`. `nvml.read_cards` explains `window`."""
    if rig is not None:
        return restrict(_simulated(read_rig(rig), environment), environment)
    # Asking for the CPU must work even with a broken driver, so the driver is not touched.
    if asks_for_cpu(environment):
        return restrict(Inventory(()), environment)
    inventory = _real_cards(environment, window)
    if missing := unserved_cards():
        notes = (*inventory.notes, *(f"Warning: {cards}" for cards in missing))
        inventory = replace(inventory, notes=notes, absence="the NVIDIA driver serves none of this machine's cards")
    return restrict(inventory, environment)


def refresh(inventory: Inventory) -> Inventory:
    """Returns the same real cards with new readings, without asking CUDA again."""
    readings = zip(inventory.cards, nvml.read_cards(window=0).cards, strict=False)
    cards = (replace(new, cuda_index=old.cuda_index, position=old.position) for old, new in readings)
    return replace(inventory, cards=tuple(cards))


def asks_for_cpu(environment: Mapping[str, str]) -> bool:
    value = environment.get(_VARIABLE)
    return value is not None and (not value.strip() or value.split(",")[0].strip() == "-1")


def restrict(inventory: Inventory, environment: Mapping[str, str]) -> Inventory:
    """Gives each card that CUDA_VISIBLE_DEVICES lists its position there, and so hides the rest."""
    value = environment.get(_VARIABLE)
    if asks_for_cpu(environment):
        return replace(inventory, restricted=True, absence=f"{_VARIABLE}={value} hides every card")
    if value is None or not inventory.cards:
        return inventory

    setting = f"{_VARIABLE}={value}"
    cards = inventory.cards
    notes = list(inventory.notes)
    smi_numbers = {card.index: card for card in cards}
    cuda_numbers = {card.cuda_index: card for card in cards if card.cuda_index is not None}
    order = environment.get("CUDA_DEVICE_ORDER")
    if order and order != "PCI_BUS_ID" and not cuda_numbers and "GPU-" not in value:
        raise InputError(f"{setting} uses CUDA's numbering, which is unknown here. Name the cards by UUID.")
    numbers = cuda_numbers if order and cuda_numbers else smi_numbers

    listed, invalid = _read_list(value, cards, numbers)
    if not listed:
        why = "MIG instances are not supported" if (invalid or "").startswith("MIG-") else f"'{invalid}' names no card"
        known = ", ".join(f"{number} {card.name}" for number, card in sorted(numbers.items()))
        raise InputError(f"{setting}: {why}. This machine has: {known}.")
    if len(set(listed)) < len(listed):
        raise InputError(f"{setting} lists a card twice.")
    if invalid not in (None, "", "-1"):
        notes.append(f"{setting}: '{invalid}' names no card, so the list ends before it.")
    if not order and cuda_numbers and (theirs := _read_list(value, cards, cuda_numbers)[0]) != listed:
        notes.append(
            f"{setting} is read in nvidia-smi's numbering. Other CUDA programs would take it for nvidia-smi's "
            f"{','.join(str(card.index) for card in theirs) or 'none'}, unless CUDA_DEVICE_ORDER=PCI_BUS_ID is set."
        )
    positions = {card.index: position for position, card in enumerate(listed)}
    placed = tuple(replace(card, position=positions.get(card.index)) for card in cards)
    return replace(inventory, cards=placed, restricted=True, notes=tuple(notes))


def _read_list(value: str, cards: tuple[Card, ...], numbers: dict[int, Card]) -> tuple[list[Card], str | None]:
    """Returns the cards up to the first invalid entry, where CUDA stops too, and that entry."""
    listed: list[Card] = []
    for entry in map(str.strip, value.split(",")):
        if re.fullmatch(r"[0-9]{1,9}", entry) and int(entry) in numbers:
            listed.append(numbers[int(entry)])
        elif entry.startswith("GPU-") and len(matches := with_uuid_prefix(cards, entry)) == 1:
            listed.append(matches[0])
        else:
            return listed, entry
    return listed, None


def _real_cards(environment: Mapping[str, str], window: float | None) -> Inventory:
    inventory = nvml.read_cards(window)
    cuda = ask_cuda(environment)
    if not inventory.cards:
        if cuda.cards:
            raise NoCardError(
                f"CUDA sees {counted(len(cuda.cards), 'card')} but NVML (libnvidia-ml.so.1) sees none. "
                "In a container, set NVIDIA_DRIVER_CAPABILITIES=compute,utility."
            )
        return inventory
    # One lost card can make cuInit fail, while the others work once it is hidden. So carry on with NVML's list.
    if cuda.error:
        return replace(inventory, notes=(f"CUDA's numbering is unknown: {cuda.error}.",))
    ordinals = {uuid: ordinal for ordinal, uuid in enumerate(cuda.cards)}

    def join(card: Card) -> Card:
        if card.uuid not in ordinals:
            return replace(card, problem=card.problem or "not listed by CUDA")
        return replace(card, cuda_index=ordinals[card.uuid], capability=cuda.cards[card.uuid])

    return replace(inventory, cards=tuple(map(join, inventory.cards)))


def _simulated(cards: list[Card], environment: Mapping[str, str]) -> Inventory:
    """Numbers simulated GPUs as CUDA would, taking its 'fastest first' to mean the newest architecture first."""
    by_bus = environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    order = cards if by_bus else sorted(cards, key=lambda card: card.capability or (0, 0), reverse=True)
    ordinals = {card.index: ordinal for ordinal, card in enumerate(order)}
    return Inventory(tuple(replace(card, cuda_index=ordinals[card.index]) for card in cards), simulated=True)
