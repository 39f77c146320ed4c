"""What a job needs of a card, in memory and in time. The planner knows jobs through this alone."""

import bisect
from collections.abc import Sequence

from gpu_planner.cards import Card

_LEAST_RESERVE_MIB = 256
_RESERVE = 0.03


def room_mib(card: Card) -> int:
    """What a job may take of the card: its free memory, less a reserve."""
    return card.free_mib - max(_LEAST_RESERVE_MIB, round(_RESERVE * card.memory_mib))


class Workload:
    """Of an unknown job: it fits anywhere, and its time follows the card's speed. Programs subclass this."""

    measured = False  # whether the times come from trials
    advice = ""  # on how to need less memory

    def need_mib(self, card: Card, share: int, micro_batch: int, master: bool) -> int | None:
        return None

    def fits(self, card: Card, share: int, micro_batch: int, master: bool) -> bool:
        need = self.need_mib(card, share, micro_batch, master)
        return need is None or need <= room_mib(card)

    def seconds(self, card: Card, share: int, micro_batch: int) -> float:
        """Of a step without the exchange. It must grow with the share, and `micro_batch` may exceed that."""
        return share / (card.speed or 1)

    def exchange_seconds(self, cards: int) -> float:
        """What the exchange adds to a step. It must not fall as cards are added."""
        return 0

    def least_seconds(self) -> float:
        """However little a card has to do in a step, the host takes so long to launch it."""
        return 0

    def can_compare(self, cards: Sequence[Card]) -> bool:
        return self.measured or all(card.speed for card in cards) or len({card.name for card in cards}) == 1


def largest_micro_batch(workload: Workload, card: Card, share: int, limit: int | None, master: bool) -> int:
    """Or 0, if not even one sample fits."""

    def too_large(size: int) -> bool:
        return not workload.fits(card, share, size, master)

    top = min(share, limit or share)
    return bisect.bisect_left(range(1, top), True, key=too_large) if too_large(top) else top
