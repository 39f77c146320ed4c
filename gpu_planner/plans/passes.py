"""Gives each pass of a step its own shares, and says how long such a step takes.

The reals stay as `--balance` has shared them. The fakes need no data, so they go to cards that would otherwise wait.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gpu_planner.cards.card import Card
from gpu_planner.plans.balance import DROP_GAIN, Balancer, Shares
from gpu_planner.plans.shares import Split, in_proportion_to
from gpu_planner.plans.workload import Division, Workload, largest_micro_batch

_WORTH_IT = 1.01  # The simpler of two plans stays, unless the other is so many times as fast.
# The cost of a micro-batch, apart from its samples, is the least certain part of an estimate. For a small model it
# seems to be the whole cost, and one card would be given a whole pass. So the search takes this part of an estimated
# time to be in proportion to the samples.
_DOUBT = 0.5


class Timing(NamedTuple):
    """The seconds of a mean step."""

    step: float
    work: list[float]  # of each rank, which waits for the rest of the step


def timing_of(division: Division, workload: Workload) -> Timing:
    cards, split, micro_batches = division
    if not all(micro_batches):
        return Timing(math.inf, [math.inf] * len(cards))
    if len(cards) > 1 and (timeline := workload.timeline(division)):
        return Timing(*timeline.seconds(split))
    work = list(map(workload.seconds, cards, split.reals, micro_batches))
    return Timing(max(work) + workload.exchange_seconds(len(cards)), work)


class PassBalancer:
    """Divides the steps of a job. `limit` caps the micro-batch. Unless it is `thorough`, a search is brief."""

    def __init__(self, batch: int, limit: int | None, workload: Workload, thorough: bool = True) -> None:
        self._batch = batch
        self._limit = limit
        self._workload = workload
        self._thorough = thorough
        self._counts = workload.fake_counts(batch)
        self._timings: list[tuple[Division, Timing]] = []

    def fitted(self, cards: Sequence[Card], split: Split) -> Division:
        """Gives each card the largest micro-batch that it can hold under that split."""
        sizes = [
            largest_micro_batch(self._workload, card, split.reals[rank], self._limit, rank == 0, split.fakes_of(rank))
            for rank, card in enumerate(cards)
        ]
        return Division(cards, split, sizes)

    def like_the_reals(self, shares: Shares) -> Division:
        return self.fitted(list(shares), in_proportion_to(list(shares.values()), self._counts))

    def timing(self, division: Division) -> Timing:
        """Returns `timing_of` the division, which it works out only once."""
        for known, timing in self._timings:
            if known == division:
                return timing
        self._timings.append((division, timing_of(division, self._workload)))
        return self._timings[-1][1]

    def capacities(self, division: Division) -> list[int]:
        """Returns the largest micro-batch that each card could hold if it had all the fakes."""
        return [
            max(1, largest_micro_batch(self._workload, card, share, self._limit, rank == 0, self._counts))
            for rank, (card, share) in enumerate(zip(division.cards, division.split.reals, strict=True))
        ]

    def with_free_fakes(self, start: Division, free_reals: bool = False, thorough: bool = True) -> Division:
        """Returns the fastest division that a search finds among the same cards. It is never slower than `start`."""
        from gpu_planner.plans.timeline import fastest_split  # and numpy

        workload = self._workload
        seen = self.fitted([workload.as_searched(card) for card in start.cards], start.split)
        can_move = len(seen.cards) > 1 and all(seen.micro_batches)
        timeline = workload.timeline(seen, self.capacities(seen)) if can_move else None
        if timeline is None:
            return start
        if not workload.measured:
            timeline = timeline.as_measured(seen.split, self.timing(seen).work, _DOUBT)
        split = fastest_split(timeline, seen.split, free_reals, thorough and self._thorough)
        sizes = map(min, self.fitted(seen.cards, split).micro_batches, self.fitted(start.cards, split).micro_batches)
        # The search has had to guess the micro-batches. Now that they are known, they have the last word.
        return self._faster(start, Division(start.cards, split, list(sizes)))

    def all_by_speed(self, plain: Division, balancer: Balancer) -> Division:
        """Frees the reals too. A card that had no share in `plain` may yet be of use for a few samples of one pass."""
        best = self.with_free_fakes(plain, free_reals=True)
        everyone = balancer.in_proportion(by_memory=True)
        if len(everyone) > len(plain.cards):
            return self._faster(best, self.with_free_fakes(self.like_the_reals(everyone), free_reals=True))
        return best

    def without_laggards(self, plain: Division, balancer: Balancer, by_memory: bool) -> tuple[Division, float]:
        """Takes back the slow cards that `plain` has dropped, as far as they hold nobody up once the fakes are free.

        Also returns how many times as fast that is as with all the cards.
        """
        larger = [cards for cards in (balancer.cards, *balancer.without_the_slowest()) if len(cards) > len(plain.cards)]
        starts = [*(self.like_the_reals(balancer.in_proportion(by_memory, cards)) for cards in larger), plain]
        # Only the division among all the cards, and the one that is chosen, get a thorough search.
        found = [self.with_free_fakes(start, thorough=start is starts[0]) for start in starts]
        seconds = list(map(self._seconds, found))
        # Nothing may be slower than `plain`, which is what the run would get if the fakes were not free.
        bar = min(self._seconds(plain), DROP_GAIN * min(seconds))
        place = next(place for place, value in enumerate(seconds) if value <= bar)
        best = min(self.with_free_fakes(starts[place]), found[place], key=self._seconds) if place else found[0]
        return best, seconds[0] / self._seconds(best)

    def _faster(self, simpler: Division, other: Division) -> Division:
        return other if _WORTH_IT * self._seconds(other) < self._seconds(simpler) else simpler

    def _seconds(self, division: Division) -> float:
        return self.timing(division).step
