"""Shares of a step's samples, and how a whole number is split in proportion to weights.

Finds the shares that make a step shortest, from each card's time as a growing function of its share.
"""

import bisect
import functools
import heapq
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple


class Split(NamedTuple):
    """Each rank's samples in each pass of a step, in rank order. A rank may have none in a pass."""

    reals: tuple[int, ...]  # the samples that are loaded, which make up the batch
    fakes: Mapping[str, tuple[int, ...]]  # the samples that any card can generate, by the name of their pass

    def fakes_of(self, rank: int) -> dict[str, int]:
        return {name: shares[rank] for name, shares in self.fakes.items()}

    def __str__(self) -> str:
        rows = {"reals": self.reals, **self.fakes}
        return ", ".join(f"{name} {'/'.join(map(str, shares))}" for name, shares in rows.items() if any(shares))


def apportion(total: int, weights: Sequence[int]) -> list[int]:
    """Splits `total` by the largest remainder method, with ties to the earlier weight. It uses no floating point."""
    whole = sum(weights)
    quotas = [divmod(total * weight, whole) for weight in weights]
    shares = [floor for floor, _ in quotas]
    for place in sorted(range(len(quotas)), key=lambda place: -quotas[place][1])[: total - sum(shares)]:
        shares[place] += 1
    return shares


def apportion_at_least_one(total: int, weights: Sequence[int]) -> list[int]:
    """Splits `total` like `apportion`, but gives 1 to any weight that would get 0. Needs `total >= len(weights)`."""
    places = list(range(len(weights)))
    while True:
        shares = apportion(total - (len(weights) - len(places)), [weights[place] for place in places])
        served = {place: share for place, share in zip(places, shares, strict=True) if share}
        if len(served) == len(places):
            return [served.get(place, 1) for place in range(len(weights))]
        places = list(served)


def in_proportion_to(reals: Sequence[int], counts: Mapping[str, int]) -> Split:
    """Returns the split in which so many fakes of each pass are shared as the reals are."""
    return Split(tuple(reals), {name: tuple(apportion(count, reals)) for name, count in counts.items()})


Timer = Callable[[int], float]  # a card's seconds for a share

# Among more cards than this, the search ends once they could do so many batches together. That keeps its time linear.
_SEARCH = 16


class _Choice(NamedTuple):
    step_seconds: float
    deadline: float  # the slowest card's time
    helpers: int  # how many cards help card 0


def fastest_shares(timers: Sequence[Timer], batch: int, exchange: Callable[[int], float]) -> list[int]:
    """Returns the shares that minimise the slowest card's time plus `exchange(cards in use)`.

    Card 0 gets at least one sample. The others may get none.
    """
    _, deadline, helpers = _best_choice(timers, batch, exchange)
    capacity = [bisect.bisect_right(range(1, batch + 1), deadline, key=timer) for timer in timers]
    ablest = sorted(range(1, len(timers)), key=lambda card: -capacity[card])
    chosen = [0, *sorted(ablest[:helpers])]
    shares = [0] * len(timers)
    for card, share in zip(chosen, fastest_shares_for_all([timers[card] for card in chosen], batch), strict=True):
        shares[card] = share
    return shares


def fastest_shares_for_all(timers: Sequence[Timer], batch: int) -> list[int]:
    """Returns the shares that minimise the slowest card's time, given that each card gets at least one sample."""
    shares = [1] * len(timers)
    for _, card, _ in itertools.islice(_cheapest_samples(timers, first=2, last=batch), batch - len(timers)):
        shares[card] += 1
    return shares


def _best_choice(timers: Sequence[Timer], batch: int, exchange: Callable[[int], float]) -> _Choice:
    """Returns the deadline and the number of helper cards that give the shortest step.

    As the deadline passes each time at which some card could finish one more sample, fewer helpers will do.
    """
    best = _Choice(timers[0](batch) + exchange(1), timers[0](batch), helpers=0)
    own = 0  # the samples that card 0 can do by the deadline
    capacities = [0] * (len(timers) - 1)  # likewise for the others, largest first
    above: Counter[int] = Counter()  # how many helpers can do more than so many samples
    helpers = len(capacities)  # how many of those cards are in use
    helped = 0  # the sum of their capacities
    exchange = functools.cache(exchange)
    samples = _cheapest_samples(timers, first=1, last=batch)
    for count, (deadline, card, share) in enumerate(samples):
        if count > _SEARCH * batch and best.helpers:
            break
        if not helpers or deadline + exchange(2) >= best.step_seconds:
            break
        if card == 0:
            own = share
        else:
            place = above[share - 1]
            above[share - 1] += 1
            capacities[place] = share
            if place < helpers:
                helped += 1
        if own and own + helped >= batch:
            while helpers and own + helped - capacities[helpers - 1] >= batch:
                helpers -= 1
                helped -= capacities[helpers]
            best = min(best, _Choice(deadline + exchange(1 + helpers), deadline, helpers))
    return best


def _cheapest_samples(timers: Sequence[Timer], first: int, last: int) -> Iterator[tuple[float, int, int]]:
    """Yields (time, card, share) for every card and every share from `first` to `last`, the quickest first."""
    heap = sorted((timer(first), card, first) for card, timer in enumerate(timers))
    while heap:
        time, card, share = heapq.heappop(heap)
        yield time, card, share
        if share < last:
            heapq.heappush(heap, (timers[card](share + 1), card, share + 1))
