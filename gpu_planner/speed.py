"""The shares that make a step shortest. Pure arithmetic, on each card's time as a growing function of its share."""

import bisect
import heapq
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

Timer = Callable[[int], float]


def fastest_shares(timers: Sequence[Timer], batch: int, exchange: Callable[[int], float]) -> list[int]:
    """Minimises the slowest card's time plus `exchange(cards in use)`. Card 0 gets a sample; others may get none."""
    deadline, helpers = _best_deadline(timers, batch, exchange)
    capacity = [bisect.bisect_right(range(1, batch + 1), deadline, key=timer) for timer in timers]
    chosen = [0, *sorted(sorted(range(1, len(timers)), key=lambda card: -capacity[card])[:helpers])]
    shares = [0] * len(timers)
    for card in chosen:
        shares[card] = 1
    growing = _cheapest_samples([timers[card] for card in chosen], first=2, last=batch)
    for _ in range(batch - len(chosen)):
        shares[chosen[next(growing)[1]]] += 1
    return shares


def _best_deadline(timers: Sequence[Timer], batch: int, exchange: Callable[[int], float]) -> tuple[float, int]:
    """The slowest card's time in the best plan, and how many cards help card 0 in it.

    As the deadline passes each time at which some card could finish one more sample, fewer helpers will do.
    """
    best = timers[0](batch) + exchange(1), timers[0](batch), 0
    own, capacities = 0, [0] * (len(timers) - 1)  # the helpers', largest first
    above: Counter[int] = Counter()  # how many helpers can do more than so many samples
    helpers, helped = len(capacities), 0  # the first so many of `capacities`, and their sum
    for deadline, card, share in _cheapest_samples(timers, first=1, last=batch):
        if not helpers or deadline + exchange(2) >= best[0]:
            break
        if card == 0:
            own = share
        else:
            place = above[share - 1]
            above[share - 1] += 1
            capacities[place] = share
            helped += place < helpers
        if own and own + helped >= batch:
            while helpers and own + helped - capacities[helpers - 1] >= batch:
                helpers -= 1
                helped -= capacities[helpers]
            best = min(best, (deadline + exchange(1 + helpers), deadline, helpers))
    return best[1], best[2]


def _cheapest_samples(timers: Sequence[Timer], first: int, last: int) -> Iterator[tuple[float, int, int]]:
    """(time, card, share) for every share from `first` to `last`, the quickest first."""
    heap = sorted((timer(first), card, first) for card, timer in enumerate(timers))
    while heap:
        time, card, share = heapq.heappop(heap)
        yield time, card, share
        if share < last:
            heapq.heappush(heap, (timers[card](share + 1), card, share + 1))
