"""The policies of `--balance`, which split a batch of reals among the chosen cards. passes.py shares the fakes.

Gives each pass of a step its own shares, and says how long such a step takes.

The reals stay as `--balance` has shared them. The fakes need no data, so they go to cards that would otherwise wait.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dnnlib.errors import InputError
from dnnlib.text import counted, first_few
from gpu_planner.cards.card import Card, best_first, fastest_first, nominal_memory, why_largest
from gpu_planner.plans.arithmetic import (
    Split,
    Timer,
    apportion,
    apportion_at_least_one,
    fastest_shares,
    fastest_shares_for_all,
    in_proportion_to,
)
from gpu_planner.plans.plan import Plan, Rank
from gpu_planner.plans.request import Request, Span, spell
from gpu_planner.plans.selection import Shortlist, nothing_fits, shortfall
from gpu_planner.plans.workload import Division, Workload, largest_micro_batch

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
        from gpu_planner.plans.genetic_search import fastest_split  # and numpy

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


UNKNOWN_SPEEDS = "Cards whose speed is unknown count as P100s."

_HINT_GAIN = 1.1  # A plan without an estimate names the shares by speed if they are so much faster


class _Sharing(NamedTuple):
    shares: Shares
    why_shares: str
    why_none: str  # for a card without a share
    has_dropped_laggards: bool = False


def share_out(chosen: Shortlist, request: Request, batch: int, workload: Workload, thorough: bool = True) -> Plan:
    """Splits `batch` and the job's fakes among the chosen cards, and returns the plan with each rank's micro-batch.

    `batch` must agree with the request's split: see `Request.settle_batch`. Unless it is `thorough`, the search for the
    fakes' shares is brief.
    """
    if not chosen.cards:
        return plan_for_cpus(chosen, request, batch, [None], workload)
    cards = list(chosen.cards)
    _check_split(request, [str(card) for card in cards], chosen)
    balancer = Balancer(cards, batch, request.max_micro_batch, workload)
    passes = PassBalancer(batch, request.max_micro_batch, workload, thorough)
    shares, why_shares, why_none, has_dropped_laggards = _shares(cards, request, batch, balancer, workload)
    if request.split and request.fakes_split:
        division = passes.fitted(cards, Split(request.split, request.fakes_split))
    else:
        division = passes.like_the_reals(shares)
    sizes = dict(zip(division.cards, division.micro_batches, strict=True))
    if unfit := {card: shortfall(workload, card, shares[card]) for card, size in sizes.items() if not size}:
        if len(unfit) == len(cards) or (chosen.why_master and cards[0] in unfit):
            raise nothing_fits(workload, {card: shares[card] for card in unfit})
        return share_out(chosen.without(unfit), request, batch, workload, thorough)

    has_fakes = bool(division.split.fakes)
    if has_fakes and request.frees_fakes:
        if request.frees_reals:
            division = passes.all_by_speed(division, balancer)
        elif has_dropped_laggards:
            division, gain = passes.without_laggards(division, balancer, by_memory=request.balance == "vram")
            why_none = _too_slow(gain, workload)
        else:
            division = passes.with_free_fakes(division)
    notes = [f"Rank 0 is {cards[0]}: {chosen.why_master or why_largest(list(division.cards))}."]
    if len(division.cards) > 1:
        notes.append(f"{why_shares} {_why_fakes(request)}" if has_fakes else why_shares)
    if not has_fakes and request.balance_fakes is not None:
        notes.append("Warning: --balance-fakes has no effect without a model. train.py --dry-run has one.")
    if workload.samples is None and not request.frees_reals:
        notes += _hint(balancer, shares, workload)
    in_use = set(division.cards)
    skipped = [*chosen.skipped, *((card, why_none) for card in cards if card not in in_use)]
    timing = passes.timing(division) if len(in_use) > 1 and workload.can_compare(cards) else None
    return Plan(
        ranks=_ranks(division, workload, timing),
        simulated=chosen.simulated,
        skipped=tuple(sorted(skipped, key=lambda pair: (pair[0].node or 0, pair[0].index))),
        notes=(*notes, *chosen.notes),
    )


def plan_for_cpus(chosen: Shortlist, request: Request, batch: int, nodes: list[int | None], workload: Workload) -> Plan:
    """Returns a plan with one CPU rank on each machine that gets a sample of the batch."""
    _check_split(request, [Rank(None, 0, 0, node=node).place for node in nodes], chosen)
    split = in_proportion_to(request.split or apportion(batch, [1] * len(nodes)), workload.fake_counts(batch))
    ranks = tuple(
        Rank(None, share, min(share, request.max_micro_batch or share), node=node, fakes=split.fakes_of(number))
        for number, (share, node) in enumerate(zip(split.reals, nodes, strict=True))
        if share
    )
    return Plan(ranks, chosen.simulated, notes=chosen.notes)


def _ranks(division: Division, workload: Workload, timing: Timing | None) -> tuple[Rank, ...]:
    ranks = []
    for number, (card, size) in enumerate(zip(division.cards, division.micro_batches, strict=True)):
        share, fakes = division.split.reals[number], division.split.fakes_of(number)
        need = workload.need_mib(card, share, size, number == 0, fakes)
        waiting = max(1 - timing.work[number] / timing.step, 0) if timing else None
        ranks.append(Rank(card, share, size, need, waiting, card.node, fakes))
    return tuple(ranks)


def _check_split(request: Request, places: list[str], chosen: Shortlist) -> None:
    if request.split and len(request.split) != len(places):
        left_out = first_few([f"{card} is {reason}" for card, reason in chosen.skipped])
        raise InputError(
            f"--batch-split {spell(request.split)} has {counted(len(request.split), 'share')}, but the run would use "
            f"{first_few(places, 16)}{f' ({left_out})' if left_out else ''}. "
            "Give one share to each, or choose the cards with --gpus."
        )


def _shares(cards: list[Card], request: Request, batch: int, balancer: Balancer, workload: Workload) -> _Sharing:
    source = _source(workload)
    least = request.gpus.least if isinstance(request.gpus, Span) else None
    no_sample = f"a batch of {batch} leaves no sample for it"
    shared = "reals" if workload.fake_counts(batch) else "shares"
    if request.split:
        return _Sharing(dict(zip(cards, request.split, strict=True)), f"The {shared} are those of --batch-split.", "")
    if request.balance == "speed":
        reason = f"The {shared} follow {source} speed (--balance speed)."
        if not workload.can_compare(cards) and workload.samples is None:  # Otherwise the estimate says so.
            reason += f" {UNKNOWN_SPEEDS}"
        shares = balancer.by_speed(least)
        no_faster = f"by its {source} speed, the run is no faster with it"
        return _Sharing(shares, reason, no_sample if len(shares) == batch else no_faster)
    by_memory = request.balance == "vram"
    reason = (
        f"The {shared} follow memory (--balance vram)." if by_memory else f"The {shared} are equal (--balance even)."
    )
    shares = balancer.in_proportion(by_memory)
    if (request.gpus == "auto" or least) and len(cards) > 1 and workload.can_compare(cards):
        fewer = balancer.without_laggards(by_memory, least or 1)
        if fewer != shares:
            return _Sharing(
                fewer, reason, _too_slow(balancer.slowest(shares) / balancer.slowest(fewer), workload), True
            )
    return _Sharing(shares, reason, no_sample)


def _too_slow(gain: float, workload: Workload) -> str:
    how_much = f"{gain - 1:.0%}" if gain >= 1.01 else "a little"
    return f"too slow: the run is {how_much} faster without ({_source(workload)}); see --gpus all"


def _why_fakes(request: Request) -> str:
    if request.fakes_split:
        return "The fakes are shared as they were before."
    if request.frees_fakes:
        return "The fakes go where they shorten the step."
    return "The fakes are shared likewise (--balance-fakes 0)."


def _hint(balancer: Balancer, shares: Shares, workload: Workload) -> list[str]:
    if len(balancer.cards) < 2 or not workload.can_compare(balancer.cards):
        return []
    fastest = balancer.by_speed()
    gain = balancer.step_seconds(shares) / balancer.step_seconds(fastest)
    if gain <= _HINT_GAIN:
        return []
    split = first_few([str(fastest.get(card, 0)) for card in balancer.cards], 16)
    return [f"--balance speed would be {gain - 1:.0%} faster ({_source(workload)}), with shares of {split}."]


def _source(workload: Workload) -> str:
    return "measured" if workload.measured else "estimated"
