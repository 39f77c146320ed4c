"""Looks for what commonly breaks or slows a run on this machine, and gives the cure for each finding."""

import os
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import click
import psutil

from dnnlib.errors import ReportedError
from dnnlib.files import nearest_existing
from dnnlib.spelling import as_typed
from dnnlib.text import counted, first_few, printable_lines
from gpu_planner.cards import nvml
from gpu_planner.cards.card import (
    DRAIN_PROBLEM,
    MIG_PROBLEM,
    PROHIBITED_PROBLEM,
    REBOOT_PROBLEM,
    REMAP_PROBLEM,
    RESET_PROBLEM,
    Inventory,
)
from gpu_planner.cards.discovery import discover
from gpu_planner.cards.host import NCCL_SHM_MIB_PER_RANK, read_host
from gpu_planner.cards.pci import unserved_cards
from gpu_planner.claims.claims import with_holders
from gpu_planner.claims.notices import FOLDER_VARIABLE, claims_folder
from gpu_planner.torch_check import check_torch

# A process that holds less than this on a card has little more than a CUDA context there.
_BARE_CONTEXT_MIB = 1300
_CURES = {
    MIG_PROBLEM: "Turn MIG off: sudo nvidia-smi -i {} -mig 0",
    PROHIBITED_PROBLEM: "Open it: sudo nvidia-smi -i {} -c DEFAULT",
    RESET_PROBLEM: "End the programs that use it, then reset it, or reboot if that fails: sudo nvidia-smi -i {} -r",
    REBOOT_PROBLEM: "Reboot the machine. A reset of the card is not enough.",
    DRAIN_PROBLEM: "End the programs that use it with other cards, then see what the driver asks: nvidia-smi -i {} -q",
    REMAP_PROBLEM: "A reset does not cure that. Show its vendor the output of: nvidia-smi -i {} -q -d ROW_REMAPPER",
}


class Finding(NamedTuple):
    topic: str
    text: str
    # This is None if all is well.
    cure: str | None = None

    def __str__(self) -> str:
        head = f"{'ok     ' if self.cure is None else 'PROBLEM'}  {self.topic}: {self.text}"
        return printable_lines(f"{head}\n{textwrap.indent(self.cure, ' ' * 9)}" if self.cure else head)


def print_findings() -> int:
    """Prints each finding as it is made. Returns the exit status, which is 1 if any is a problem."""
    status = 0
    for finding in examine():
        click.echo(finding)
        if finding.cure is not None:
            status = 1
    return status


def examine() -> Iterator[Finding]:
    try:
        inventory = with_holders(discover())
    except ReportedError as error:
        yield Finding("Driver", "the cards cannot be listed.", str(error))
        return
    missing = unserved_cards()
    yield from (Finding("Driver", *cards) for cards in missing)
    if missing and not inventory.cards:
        return
    if not inventory.visible:
        cure = "Training will use the CPU. If there are cards, install the driver, or start Docker with --gpus all."
        yield Finding("Driver", f"{inventory.absence}.", "Unset it to use the cards." if inventory.restricted else cure)
        return
    yield Finding("Driver", f"{nvml.driver_version() or 'unknown version'}, {counted(len(inventory.cards), 'card')}.")
    for check in (_cards, _torch, _numbering, _shared_memory, _claims, _contexts):
        yield from check(inventory)


def _cards(inventory: Inventory) -> Iterator[Finding]:
    for card in inventory.cards:
        # A lost card is reported even if it is hidden, because NCCL fails on it all the same.
        if card.problem and (card.uuid is None or not inventory.hides(card)):
            otherwise = "See nvidia-smi and dmesg. After a card is lost, check its power and cooling, and reboot."
            yield Finding("Cards", f"{card} is {card.problem}.", _CURES.get(card.problem, otherwise).format(card.index))


def _torch(inventory: Inventory) -> Iterator[Finding]:
    try:
        if version := check_torch([card for card in inventory.visible if not card.problem]):
            yield Finding("Torch", f"{version} has code for every card.")
    except ReportedError as error:
        yield Finding("Torch", "it cannot run on these cards.", str(error))


def _numbering(inventory: Inventory) -> Iterator[Finding]:
    known = [card for card in inventory.cards if card.cuda_index is not None]
    if [card.cuda_index for card in known] == list(range(len(known))):
        yield Finding("Numbering", "CUDA and nvidia-smi list the cards in the same order." if known else "unknown.")
        return
    moved = first_few([f"{card} is CUDA's {card.cuda_index}" for card in known if card.cuda_index != card.index], 3)
    advice = "The planner allows for that. For other programs: export CUDA_DEVICE_ORDER=PCI_BUS_ID"
    yield Finding("Numbering", f"CUDA's differs from nvidia-smi's: {moved}. {advice}")


def _shared_memory(inventory: Inventory) -> Iterator[Finding]:
    free = read_host().shm_mib or 0
    cards = len(inventory.visible)
    short = cards > 1 and free < cards * NCCL_SHM_MIB_PER_RANK
    cure = "NCCL needs more to be quick. Start Docker with --shm-size=1g, or: sudo mount -o remount,size=1g /dev/shm"
    yield Finding("Shared memory", f"/dev/shm has {free:,} MiB free.", cure if short else None)


def _claims(inventory: Inventory) -> Iterator[Finding]:
    folder = claims_folder()
    nearest = nearest_existing(folder)
    if os.path.isdir(nearest) and os.access(nearest, os.R_OK | os.W_OK | os.X_OK):
        yield Finding(
            "Claims", f"{counted(sum(bool(card.holders) for card in inventory.cards), 'card')} claimed in {folder}."
        )
    else:
        yield Finding("Claims", f"{nearest} is not writable.", f"chmod it to 1777, or set {FOLDER_VARIABLE}.")


def _contexts(inventory: Inventory) -> Iterator[Finding]:
    """Reports each process that works on one card and holds a bare CUDA context on another."""
    held: dict[int, dict[int, int]] = defaultdict(dict)
    for index, pid, mib in nvml.read_processes():
        held[pid][index] = mib
    strays: dict[int, list[str]] = defaultdict(list)
    for pid, cards in held.items():
        for index, mib in cards.items():
            if mib < _BARE_CONTEXT_MIB and max(cards.values()) > 2 * mib:
                strays[index].append(
                    f"{_process_name(pid)} ({mib} MiB; it works on card {max(cards, key=cards.__getitem__)})"
                )
    cure = as_typed(
        "Have each process call torch.cuda.set_device first, or show it its own card only: python -m gpu_planner run"
    )
    for index, names in sorted(strays.items()):
        yield Finding(
            "Contexts", f"card {index} holds {counted(len(names), 'stray context')}: {first_few(names, 8)}.", cure
        )
    if not strays:
        yield Finding("Contexts", "no stray one is listed. In a container or WSL the list may be incomplete.")


def _process_name(pid: int) -> str:
    try:
        return f"pid {pid}, {psutil.Process(pid).name()}"
    except psutil.Error:
        # In a container NVML lists the host's pids, which do not exist here.
        return f"pid {pid}"
