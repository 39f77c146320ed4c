"""The interface through which a job tells the planner its memory needs and its times."""

import bisect
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from gpu_planner.cards.card import Card
from gpu_planner.cards.links import Link, usual_link
from gpu_planner.plans.arithmetic import Split

# The simulator needs numpy, and the commands that have no job start faster without it.
if TYPE_CHECKING:
    from gpu_planner.plans.simulator import Timeline

# This gives one card's fakes in each pass. None means that they are in proportion to its reals.
Fakes = Mapping[str, int] | None

_MIN_RESERVE_MIB = 256
_RESERVE_FRACTION = 0.03


def room_mib(card: Card) -> int:
    """Returns the MiB that a job may take of the card: its free memory, less a reserve."""
    return card.free_mib - max(_MIN_RESERVE_MIB, round(_RESERVE_FRACTION * card.memory_mib))


class Division(NamedTuple):
    """Some cards in rank order, and how a step is divided among them."""

    cards: Sequence[Card]
    split: Split
    # A micro-batch of 0 means that the card cannot hold its part even one sample at a time.
    micro_batches: Sequence[int]


class Workload:
    """A job's needs, for programs to subclass. By default it fits anywhere, and its time follows the card's speed."""

    # This says whether the times come from trials.
    measured = False
    # The job has this many samples left. A job that sets this must give its times in real seconds, not relative ones.
    samples: int | None = None
    # The job takes this much longer than its samples would at this batch, as when it begins with a smaller one.
    extra_seconds = 0.0
    # This sentence tells the user how to make the job need less memory.
    advice = ""
    # A card must hold this many samples at once. It is the largest of the `units`.
    unit_size = 1

    def units(self, batch: int) -> Split | None:
        """Returns None if a share may be any number, or else the sizes of the units that make up each pass.

        The units of a pass are consecutive, with the largest first. A card takes whole units, and one at a time.
        """
        return None

    def why_no_share(self, batch: int) -> str:
        """Returns the reason for leaving out a card when there are more of them than the batch can serve."""
        return f"a batch of {batch} leaves no sample for it"

    def need_mib(self, card: Card, share: int, micro_batch: int, master: bool, fakes: Fakes = None) -> int | None:
        """Returns the memory that the job needs on the card, or None if that is unknown."""
        return None

    def fits(self, card: Card, share: int, micro_batch: int, master: bool, fakes: Fakes = None) -> bool:
        need = self.need_mib(card, share, micro_batch, master, fakes)
        return need is None or need <= room_mib(card)

    def seconds(self, card: Card, share: int, micro_batch: int) -> float:
        """Returns the time of a step without the gradient exchange, if the fakes are in proportion to the reals.

        It must grow with `share`. `micro_batch` may be larger than `share`.
        """
        return share / (card.speed or 1)

    def exchange_seconds(self, cards: int) -> float:
        """Returns what the gradient exchange adds to a step. It must not fall as cards are added."""
        return 0

    def fake_counts(self, batch: int) -> dict[str, int]:
        """Returns the number of samples in each pass that needs no data, and so can be shared freely.

        A job that has such passes must also provide a `timeline`.
        """
        return {}

    def timeline(self, division: Division, capacities: Sequence[int] | None = None) -> "Timeline | None":
        """Returns the job's steps on those cards, or None if only `seconds` is known.

        With `capacities`, the micro-batches may grow to those sizes under other shares.
        """
        return None

    def as_searched(self, card: Card) -> Card:
        """Returns the card as the search for shares should see it. A job may hide readings that vary."""
        return card

    def link(self, cards: Sequence[Card]) -> Link:
        return usual_link(cards)

    def can_compare(self, cards: Sequence[Card]) -> bool:
        """Says whether the relative speeds of those cards are known."""
        return self.measured or all(card.speed for card in cards) or len({card.name for card in cards}) == 1


def largest_micro_batch(
    workload: Workload, card: Card, share: int, limit: int | None, master: bool, fakes: Fakes = None
) -> int:
    """Returns the largest micro-batch, up to the card's largest pass and `limit`, that fits, or 0 if none does."""

    def too_large(size: int) -> bool:
        return not workload.fits(card, share, size, master, fakes)

    largest_pass = max([share, *(fakes or {}).values()])
    top = min(largest_pass, limit or largest_pass)
    return bisect.bisect_left(range(1, top), True, key=too_large) if too_large(top) else top
