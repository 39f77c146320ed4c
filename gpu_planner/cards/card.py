"""What is known of one card and of a machine's inventory, and the order in which cards are preferred.

The orderings use a card's slot only as the last tie-breaker, so moving cards between slots does not change a plan.
run.py uses this module before any library is installed, so it must need only the standard library.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

Capability = tuple[int, int]

# Each of these completes the sentence "The card is ...".
MIG_PROBLEM = "split by MIG, which is not supported"
PROHIBITED_PROBLEM = "closed by its compute mode, Prohibited"
LOST_PROBLEM = "lost: it fell off the bus"
RESET_PROBLEM = "unfit: the driver asks for a reset"
REBOOT_PROBLEM = "unfit: the driver asks for a reboot"
DRAIN_PROBLEM = "unfit: the driver asks for its peer-to-peer traffic to stop"
REMAP_PROBLEM = "unfit: it failed to remap a faulty row of its memory"
HIDDEN = "hidden by CUDA_VISIBLE_DEVICES"

_BUSY_UTILIZATION = 50
# A card with less than this in use counts as empty, because the driver's own reserve is reported as used.
_EMPTY_MIB = 512
# These chips have no memory of their own: the GB10 and those of the Jetsons. No other card has their capabilities.
_INTEGRATED_NAMES = re.compile(r"\b(GB10|Jetson|Tegra|Xavier|Orin|Thor|nvgpu)\b", re.IGNORECASE)
_INTEGRATED_CAPABILITIES = {(5, 3), (6, 2), (7, 2), (8, 7), (10, 1), (11, 0), (12, 1)}

# Cards of one nominal size differ by up to 2% in memory, so such a difference counts as a tie.
_SAME_SIZE_RATIO = 0.98


def gib(mib: float) -> str:
    """Formats a size in MiB as a number of GiB, without the unit."""
    return f"{mib / 1024:.1f}".removesuffix(".0")


class Hardware(NamedTuple):
    """A card's peak figures."""

    # This is the rate in float32.
    tflops: float
    # This is the rate in float16 with float32 accumulation. It is 0 without tensor cores.
    tensor_tflops: float
    gb_per_sec: float


class Holder(NamedTuple):
    """A run that has claimed a card."""

    user: str
    pid: int
    command: str
    rank: int
    # This says whether the run gives a card up when it is asked to.
    releases: bool = False

    def __str__(self) -> str:
        return f"{self.user} (pid {self.pid}, rank {self.rank}: {self.command})"


class Waiter(NamedTuple):
    """A job in the queue for cards."""

    # The first job has place 1.
    place: int
    user: str
    pid: int
    command: str
    # These are the flags that say which cards it wants, and the cards that it could use.
    request: str
    uuids: frozenset[str]
    # This is when it came, by time.monotonic.
    arrived: float
    suspended: bool
    # This names the claim of the `gpu_planner run` that has started the job, or is empty.
    inside: str

    def __str__(self) -> str:
        return f"{self.user} (pid {self.pid}, place {self.place} in the queue: {self.command})"


@dataclass(frozen=True)
class Card:
    """One GPU, as it was when it was read. It has three numbers: see `index`, `cuda_index` and `position`."""

    # This is the number that nvidia-smi shows.
    index: int
    name: str
    # Only a card with a problem can lack a UUID.
    uuid: str | None
    memory_mib: int
    free_mib: int
    # The load is in percent.
    utilization: int | None = None
    capability: Capability | None = None
    # The speed is an estimate, on a scale where a P100 has 1.
    speed: float | None = None
    # This is the number that CUDA gives the card when none is hidden.
    cuda_index: int | None = None
    # This is the card's place in CUDA_VISIBLE_DEVICES, if that is set and lists it.
    position: int | None = None
    # If nobody can use the card, this says why, in words that complete "The card is ...".
    problem: str | None = None
    # The temperature is in degrees Celsius.
    temperature: int | None = None
    holders: tuple[Holder, ...] = ()
    # These jobs could use the card, and come before the one that has read it.
    waiters: tuple[Waiter, ...] = ()
    # In a run on several machines, this is the number of the card's machine.
    node: int | None = None
    # This is None if the peak figures are unknown, or if a rig file has stated the speed instead.
    hardware: Hardware | None = None

    @property
    def number(self) -> int:
        """The number by which `--gpus` and `--master-gpu` name this card."""
        return self.index if self.position is None else self.position

    @property
    def shares_host_memory(self) -> bool:
        return self.capability in _INTEGRATED_CAPABILITIES or bool(_INTEGRATED_NAMES.search(self.name))

    @property
    def used_mib(self) -> int:
        return self.memory_mib - self.free_mib

    @property
    def is_empty(self) -> bool:
        return self.used_mib < _EMPTY_MIB

    @property
    def best_free_mib(self) -> int:
        """The most memory that could become free by waiting."""
        return self.free_mib if self.is_empty else self.memory_mib

    @property
    def claim(self) -> str | None:
        return f"claimed by {' and '.join(map(str, self.holders))}" if self.holders else None

    @property
    def reservation(self) -> str | None:
        return f"reserved for {self.waiters[0]}" if self.waiters else None

    @property
    def busyness(self) -> str | None:
        """The reason why the card counts as busy, or None if it does not."""
        if 2 * self.free_mib < self.memory_mib:
            return f"busy: {gib(self.used_mib)} of {gib(self.memory_mib)} GiB in use"
        if (self.utilization or 0) > _BUSY_UTILIZATION:
            return f"busy: {self.utilization}% load"
        return None

    @property
    def obstacle(self) -> str | None:
        """The reason why the card is not free, or None if it is."""
        return self.problem or self.claim or self.reservation or self.busyness

    def __hash__(self) -> int:
        # The planner looks cards up very often, and hashing every field would be slow.
        return hash((self.node, self.index))

    def __str__(self) -> str:
        place = "" if self.position is None else f", position {self.position}"
        return f"card {self.index} ({self.name}{place}){'' if self.node is None else f' of node {self.node}'}"


@dataclass(frozen=True)
class Inventory:
    """All the cards of a machine or of a simulated rig."""

    # The cards are in nvidia-smi's order, and include the hidden ones.
    cards: tuple[Card, ...]
    simulated: bool = False
    # This says whether CUDA_VISIBLE_DEVICES is set.
    restricted: bool = False
    # If no card is visible, this is the reason.
    absence: str = "no NVIDIA card was found"
    notes: tuple[str, ...] = ()

    @property
    def visible(self) -> list[Card]:
        return sorted((card for card in self.cards if not self.hides(card)), key=lambda card: card.number)

    @property
    def all_notes(self) -> list[str]:
        """The notes, followed by the reason if no card is visible."""
        return list(self.notes) if self.visible else [*self.notes, f"No card: {self.absence}."]

    def hides(self, card: Card) -> bool:
        return self.restricted and card.position is None


def with_uuid_prefix(cards: Iterable[Card], prefix: str) -> list[Card]:
    return [card for card in cards if card.uuid and card.uuid.lower().startswith(prefix.lower())]


def visible_devices(cards: Iterable[Card]) -> str:
    """Returns the value of CUDA_VISIBLE_DEVICES that shows those cards, in that order."""
    return ",".join(str(card.uuid) for card in cards)


def nominal_memory(cards: Iterable[Card]) -> dict[Card, int]:
    """Returns each card's MiB, with cards of nearly the same size all counted as the largest of them."""
    sizes: dict[Card, int] = {}
    leader = 0
    for card in sorted(cards, key=lambda card: -card.memory_mib):
        if not sizes or card.memory_mib < _SAME_SIZE_RATIO * leader:
            leader = card.memory_mib
        sizes[card] = leader
    return sizes


def in_rank_order(cards: Sequence[Card], master: Card | None) -> tuple[Card, ...]:
    """Returns the master, by default the card with the most memory, and then the others by machine and number."""
    sizes = nominal_memory(cards)
    ordered = sorted(cards, key=_slot)
    master = master or min(
        ordered, key=lambda c: (-sizes[c], -(c.speed or 1), -(c.free_mib // 1024), *_specification(c))
    )
    return master, *(card for card in ordered if card is not master)


def best_first(cards: Iterable[Card]) -> list[Card]:
    """Sorts the cards: unclaimed before claimed, then by the most memory, the most speed, and the least load."""
    sizes = nominal_memory(cards)

    def key(card: Card) -> tuple[object, ...]:
        load = card.utilization or 0, card.used_mib // 1024
        return len(card.holders), -sizes[card], -(card.speed or 1), *load, *_specification(card), *_slot(card)

    return sorted(sizes, key=key)


def fastest_first(cards: Iterable[Card]) -> list[Card]:
    return sorted(
        cards, key=lambda card: (-(card.speed or 1), -(card.free_mib // 1024), *_specification(card), *_slot(card))
    )


def why_largest(chosen: list[Card]) -> str:
    """Returns the reason why the first of the cards is the master, when it was chosen for its memory."""
    master, *others = chosen
    if not others:
        return "it is the only card in use"
    sizes = nominal_memory(chosen)
    rivals = [card for card in others if sizes[card] == sizes[master]]
    if not rivals:
        return f"it has the most memory, {gib(master.memory_mib)} GiB"
    as_fast = [card for card in rivals if (card.speed or 1) == (master.speed or 1)]
    tied = any(card.free_mib // 1024 == master.free_mib // 1024 for card in as_fast)
    why = "comes first" if tied else "has the most memory free" if as_fast else "is the fastest"
    return f"of the {gib(sizes[master])} GiB cards it {why}"


def _specification(card: Card) -> tuple[object, ...]:
    """Returns a sort key for all else that could affect a plan, so that the slot decides only between twins."""
    return -card.memory_mib, [-part for part in card.capability or (0, 0)], card.hardware or ()


def _slot(card: Card) -> tuple[int, int]:
    return card.node or 0, card.number
