"""The plan: which card is which rank, and how much of the batch it takes."""

from dataclasses import dataclass

from dnnlib.errors import InputError
from dnnlib.text import counted, first_few
from gpu_planner.cards import Card, Inventory
from gpu_planner.request import Request, spell
from gpu_planner.selection import best_first, choose, why_master
from gpu_planner.shares import apportion_at_least_one


@dataclass(frozen=True)
class Rank:
    card: Card | None  # None is the CPU
    share: int
    micro_batch: int

    @property
    def place(self) -> str:
        return str(self.card or "the CPU")


@dataclass(frozen=True)
class Plan:
    ranks: tuple[Rank, ...]
    simulated: bool = False
    skipped: tuple[tuple[Card, str], ...] = ()  # each with its reason
    notes: tuple[str, ...] = ()  # the reasons for the choices, and warnings

    @property
    def batch(self) -> int:
        return sum(rank.share for rank in self.ranks)

    @property
    def cards(self) -> list[Card]:
        return [rank.card for rank in self.ranks if rank.card]


def make_plan(inventory: Inventory, request: Request, batch: int) -> Plan:
    """`batch` must agree with the request's split: see `Request.settle_batch`."""
    if not inventory.visible and request.gpus == "auto" and request.master is None:
        _check_split(request, ["the CPU"])
        note = f"Using the CPU: {inventory.absence}."
        return Plan((_rank(None, batch, request),), inventory.simulated, notes=(*inventory.notes, note))

    chosen = choose(inventory, request)
    _check_split(request, [str(card) for card in chosen])
    idle = set(best_first(chosen[1:])[batch - 1 :])
    working = [card for card in chosen if card not in idle]
    shares, why_shares = _shares(working, request, batch)

    def why_skipped(card: Card) -> str:
        if inventory.hides(card):
            return "hidden by CUDA_VISIBLE_DEVICES"
        if card in idle:
            return f"a batch of {batch} leaves no sample for it"
        return card.obstacle or "not chosen by --gpus"

    in_use = set(working)
    return Plan(
        ranks=tuple(_rank(card, share, request) for card, share in zip(working, shares, strict=True)),
        simulated=inventory.simulated,
        skipped=tuple((card, why_skipped(card)) for card in inventory.cards if card not in in_use),
        notes=(
            f"Rank 0 is {working[0]}: {why_master(working, request)}.",
            *([why_shares] if len(working) > 1 else []),
            *inventory.notes,
            *(f"Warning: {card} is {card.obstacle}." for card in working if card.obstacle),
        ),
    )


def _check_split(request: Request, places: list[str]) -> None:
    if request.split and len(request.split) != len(places):
        raise InputError(
            f"--batch-split {spell(request.split)} has {counted(len(request.split), 'share')}, but the run would use "
            f"{first_few(places, 16)}. Give one share to each, or choose the cards with --gpus."
        )


def _shares(cards: list[Card], request: Request, batch: int) -> tuple[list[int], str]:
    if request.split:
        return list(request.split), "The shares are those of --batch-split."
    if request.balance == "even":
        return apportion_at_least_one(batch, [1] * len(cards)), "The shares are equal (--balance even)."
    memories = [card.memory_mib for card in cards]
    return apportion_at_least_one(batch, memories), "The shares follow memory (--balance vram)."


def _rank(card: Card | None, share: int, request: Request) -> Rank:
    return Rank(card, share, min(share, request.max_micro_batch or share))
