"""The policies of `--balance`, which split a batch of reals among the chosen cards. passes.py shares the fakes."""

import functools
import math
from collections.abc import Iterator, Sequence

from gpu_planner.cards.card import Card, best_first, fastest_first, nominal_memory
from gpu_planner.plans.shares import Timer, apportion_at_least_one, fastest_shares, fastest_shares_for_all
from gpu_planner.plans.workload import Workload, largest_micro_batch

Shares = dict[Card, int]  # samples per step, for the cards that get any, in rank order

DROP_GAIN = 1.25  # a card is left out if the run is so much faster without it
_ALIKE = 1.1  # cards within this factor in speed are dropped or kept together
# What a second pass costs is the least certain part of a step's time, so shares without one may seem this much slower.
_ONE_PASS = 1.07
_PROHIBITIVE = 1e6


class Balancer:
    """Splits a batch among `cards`, of which the first is the master. `limit` caps the micro-batch."""

    def __init__(self, cards: Sequence[Card], batch: int, limit: int | None, workload: Workload) -> None:
        self.cards = list(cards)
        self._batch = batch
        self._limit = limit
        self._workload = workload
        self._micro_batches: dict[Card, int] = {}

    def in_proportion(self, by_memory: bool, cards: Sequence[Card] = ()) -> Shares:
        """Splits the batch by memory, or equally. With fewer samples than cards, the smallest cards get none.

        Where rounding leaves a sample to one of several cards, the master comes first, and then the fastest.
        """
        master, *others = cards or self.cards
        working = [master, *fastest_first(best_first(others)[: self._batch - 1])]
        sizes = nominal_memory(working)
        weights = [sizes[card] if by_memory else 1 for card in working]
        shares = dict(zip(working, apportion_at_least_one(self._batch, weights), strict=True))
        return {card: shares[card] for card in (master, *others) if card in shares}

    def without_laggards(self, by_memory: bool, least: int = 1) -> Shares:
        """Splits the batch as `in_proportion` does, after dropping the cards that would hold the others up."""
        best = self.in_proportion(by_memory)
        best_seconds = self.slowest(best)
        for cards in self.without_the_slowest():
            shares = self.in_proportion(by_memory, cards)
            seconds = self.slowest(shares)
            if best_seconds > DROP_GAIN * seconds and len(cards) >= least:
                best = shares
                best_seconds = seconds
        return best

    def by_speed(self, least: int | None = None) -> Shares:
        """Returns the shares with the shortest step, or ones nearly as fast with which no card accumulates gradients.

        With `least`, at least that many cards get a share, and so does any other unless it would hold them up.
        """
        fastest = self._fastest([functools.partial(self.seconds, card) for card in self.cards], least)
        if all(share <= self._micro_batch(card) for card, share in fastest.items()):
            return fastest
        simpler = self._fastest([functools.partial(self._in_one_pass, card) for card in self.cards], least)
        fits = all(share <= self._micro_batch(card) for card, share in simpler.items())
        return simpler if fits and self.step_seconds(simpler) < _ONE_PASS * self.step_seconds(fastest) else fastest

    def seconds(self, card: Card, share: int) -> float:
        return self._workload.seconds(card, share, self._micro_batch(card))

    def slowest(self, shares: Shares) -> float:
        """Returns the seconds that the slowest card takes for its share."""
        return max(self.seconds(card, share) for card, share in shares.items())

    def step_seconds(self, shares: Shares) -> float:
        return self.slowest(shares) + self._workload.exchange_seconds(len(shares))

    def top_speed(self, card: Card) -> float:
        """Returns the most samples a second that the card could do by itself."""
        return max(share / self.seconds(card, share) for share in (self._micro_batch(card), self._batch))

    def _fastest(self, timers: list[Timer], least: int | None) -> Shares:
        exchange = self._workload.exchange_seconds if least is None else lambda cards: 0
        shares = dict(zip(self.cards, fastest_shares(timers, self._batch, exchange), strict=True))
        wanted = min(least or 1, self._batch, len(self.cards))
        if sum(map(bool, shares.values())) < wanted:
            helpers = sorted(range(1, len(timers)), key=lambda place: timers[place](1))
            places = [0, *sorted(helpers[: wanted - 1])]
            forced = fastest_shares_for_all([timers[place] for place in places], self._batch)
            shares = {self.cards[place]: share for place, share in zip(places, forced, strict=True)}
        return {card: share for card, share in shares.items() if share}

    def _in_one_pass(self, card: Card, share: int) -> float:
        return self.seconds(card, share) * (1 if share <= self._micro_batch(card) else _PROHIBITIVE)

    def without_the_slowest(self) -> Iterator[list[Card]]:
        """Yields ever fewer cards, dropping the slowest at an equal share. The master stays, and so do the fastest."""
        share = math.ceil(self._batch / len(self.cards))
        pace = {card: self.seconds(card, share) for card in self.cards}
        bar = max(pace.values())
        fastest = min(pace.values())
        while bar > _ALIKE * fastest:
            bar = max(seconds for seconds in pace.values() if _ALIKE * seconds < bar)
            yield [self.cards[0], *(card for card in self.cards[1:] if pace[card] <= bar)]

    def _micro_batch(self, card: Card) -> int:
        if card not in self._micro_batches:
            size = largest_micro_batch(self._workload, card, self._batch, self._limit, card == self.cards[0])
            self._micro_batches[card] = max(size, 1)
        return self._micro_batches[card]
