"""Decides each card's share of the batch. `share_out` is the entry point.

A step has two kinds of samples. The reals are loaded from the dataset and make up the batch. The fakes are generated,
so any card can take any number of them. The decision has two stages:

1. `RealsBalancer` shares the reals as `--balance` says: by memory, equally, or by speed. Under `--gpus auto` it also
   drops cards that are so slow that the run is better off without them.
2. `FakesBalancer` starts with the fakes shared like the reals, and then moves them to the cards that would otherwise
   wait. Under `--balance speed` it moves the reals too. `--balance even` and `--batch-split` turn that off, unless
   `--balance-fakes 1` is given. In any case it gives each card the largest micro-batch that fits.

A job whose samples come in units that cannot be divided goes through the same stages: see units.py.

The shares affect only speed and memory. What the job computes is the same for any of them, up to rounding.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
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
from gpu_planner.plans.units import InUnits
from gpu_planner.plans.workload import Division, Workload, largest_micro_batch

# This gives the reals of each card that gets any, in rank order.
Shares = dict[Card, int]

# Slow cards are left out only if the run is this many times as fast without them.
_MIN_SPEEDUP_TO_DROP = 1.25
# Cards whose speeds are within this factor of each other are dropped or kept together.
_SIMILAR_SPEED = 1.1
# The cost of gradient accumulation is the least certain part of an estimate. So shares that need none are preferred,
# even if they seem this many times as slow.
_MAX_SLOWDOWN_TO_AVOID_ACCUMULATION = 1.07
# Multiplying a time by this rules that share out, while keeping the times in rising order for the search.
_ACCUMULATION_PENALTY = 1e6

# A more complicated division replaces a simpler one only if it is this many times as fast.
_MIN_SPEEDUP = 1.01
# For a small model, a micro-batch's fixed cost is estimated to be nearly its whole cost. The search would then hand a
# whole pass to one card, on the strength of a weak estimate. So until the cards have been timed, this part of each
# card's time is assumed to be proportional to its samples.
_PROPORTIONAL_PART = 0.5

UNKNOWN_SPEEDS = "Cards whose speed is unknown count as P100s."

# A plan without a time estimate suggests --balance speed if that is this many times as fast.
_MIN_SPEEDUP_FOR_HINT = 1.1


class Timing(NamedTuple):
    """The seconds of a mean step."""

    step: float
    # This is each rank's time at work. For the rest of the step it waits.
    work: list[float]


class _RealsDecision(NamedTuple):
    """The shares of the reals, with the explanations that the plan will show."""

    shares: Shares
    why_shares: str
    why_left_out: str
    dropped_slow_cards: bool = False


def share_out(chosen: Shortlist, request: Request, batch: int, workload: Workload, thorough: bool = True) -> Plan:
    """Splits `batch` and the job's fakes among the chosen cards, and returns the plan with each rank's micro-batch.

    `batch` must agree with the request's split: see `Request.settle_batch`. Unless it is `thorough`, the search for the
    fakes' shares is brief.
    """
    if not chosen.cards:
        return plan_for_cpus(chosen, request, batch, [None], workload)
    cards = list(chosen.cards)
    _check_split(request, [str(card) for card in cards], chosen)
    if sizes_of_units := workload.units(batch):
        return _share_out_units(chosen, request, InUnits(workload, sizes_of_units), thorough)
    balancer = RealsBalancer(cards, batch, request.max_micro_batch, workload)
    fakes_balancer = FakesBalancer(batch, request.max_micro_batch, workload, thorough)
    shares, why_shares, why_left_out, dropped_slow_cards = _share_reals(cards, request, batch, balancer, workload)
    if request.split and request.fakes_split:
        division = fakes_balancer.with_micro_batches(cards, Split(request.split, request.fakes_split))
    else:
        division = fakes_balancer.with_fakes_like_reals(shares)
    sizes = dict(zip(division.cards, division.micro_batches, strict=True))
    # A card that cannot hold its share even one sample at a time is left out, and the rest share again.
    if unfit := {card: shortfall(workload, card, shares[card]) for card, size in sizes.items() if not size}:
        if len(unfit) == len(cards) or (chosen.why_master and cards[0] in unfit):
            raise nothing_fits(workload, {card: shares[card] for card in unfit})
        return share_out(chosen.without(unfit), request, batch, workload, thorough)

    has_fakes = bool(division.split.fakes)
    if has_fakes and request.frees_fakes:
        if request.frees_reals:
            division = fakes_balancer.all_by_speed(division, balancer)
        elif dropped_slow_cards:
            division, gain = fakes_balancer.without_slow_cards(division, balancer, by_memory=request.balance == "vram")
            why_left_out = _too_slow(gain, workload)
        else:
            division = fakes_balancer.with_balanced_fakes(division)
    notes = [f"Rank 0 is {cards[0]}: {chosen.why_master or why_largest(list(division.cards))}."]
    if len(division.cards) > 1:
        notes.append(f"{why_shares} {_why_fakes(request)}" if has_fakes else why_shares)
    if not has_fakes and request.balance_fakes is not None:
        notes.append("Warning: --balance-fakes has no effect without a model. train.py --dry-run has one.")
    if workload.samples is None and not request.frees_reals:
        notes += _speed_hint(balancer, shares, workload)
    in_use = set(division.cards)
    skipped = [*chosen.skipped, *((card, why_left_out) for card in cards if card not in in_use)]
    timing = fakes_balancer.timing(division) if len(in_use) > 1 and workload.can_compare(cards) else None
    return Plan(
        ranks=_ranks(division, workload, timing),
        simulated=chosen.simulated,
        skipped=tuple(sorted(skipped, key=lambda pair: (pair[0].node or 0, pair[0].index))),
        notes=(*notes, *chosen.notes),
    )


def plan_for_cpus(chosen: Shortlist, request: Request, batch: int, nodes: list[int | None], workload: Workload) -> Plan:
    """Returns a plan with one CPU rank on each machine that gets a sample of the batch."""
    _check_split(request, [Rank(None, 0, 0, node=node).place for node in nodes], chosen)
    if sizes_of_units := workload.units(batch):
        units = InUnits(workload, sizes_of_units)
        return units.in_samples(plan_for_cpus(chosen, units.request_for(request), units.batch, nodes, units), request)
    split = in_proportion_to(request.split or apportion(batch, [1] * len(nodes)), workload.fake_counts(batch))
    ranks = tuple(
        Rank(None, share, min(share, request.max_micro_batch or share), node=node, fakes=split.fakes_of(number))
        for number, (share, node) in enumerate(zip(split.reals, nodes, strict=True))
        if share
    )
    return Plan(ranks, chosen.simulated, notes=chosen.notes)


def timing_of(division: Division, workload: Workload) -> Timing:
    """Returns the step's time: simulated if the job has a timeline, or else the slowest card's plus the all-reduce."""
    cards, split, micro_batches = division
    if not all(micro_batches):
        return Timing(math.inf, [math.inf] * len(cards))
    if len(cards) > 1 and (timeline := workload.timeline(division)):
        return Timing(*timeline.seconds(split))
    work = list(map(workload.seconds, cards, split.reals, micro_batches))
    return Timing(max(work) + workload.exchange_seconds(len(cards)), work)


class RealsBalancer:
    """Shares the reals among `cards`, of which the first is the master. `limit` caps the micro-batch."""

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

    def without_slow_cards(self, by_memory: bool, least: int = 1) -> Shares:
        """Splits the batch as `in_proportion` does, after dropping the cards that would hold the others up."""
        best = self.in_proportion(by_memory)
        best_seconds = self.slowest(best)
        for cards in self.ever_fewer_cards():
            shares = self.in_proportion(by_memory, cards)
            seconds = self.slowest(shares)
            if best_seconds > _MIN_SPEEDUP_TO_DROP * seconds and len(cards) >= least:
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
        preferred = self._fastest(
            [functools.partial(self._seconds_without_accumulation, card) for card in self.cards], least
        )
        fits = all(share <= self._micro_batch(card) for card, share in preferred.items())
        return (
            preferred
            if fits and self.step_seconds(preferred) < _MAX_SLOWDOWN_TO_AVOID_ACCUMULATION * self.step_seconds(fastest)
            else fastest
        )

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
        """Returns the fastest shares by those timers, with at least `least` cards in use."""
        # If the user has asked for a range of cards, the cost of the all-reduce is no reason to leave one out.
        exchange = self._workload.exchange_seconds if least is None else lambda cards: 0
        shares = dict(zip(self.cards, fastest_shares(timers, self._batch, exchange), strict=True))
        wanted = min(least or 1, self._batch, len(self.cards))
        if sum(map(bool, shares.values())) < wanted:
            helpers = sorted(range(1, len(timers)), key=lambda place: timers[place](1))
            places = [0, *sorted(helpers[: wanted - 1])]
            forced = fastest_shares_for_all([timers[place] for place in places], self._batch)
            shares = {self.cards[place]: share for place, share in zip(places, forced, strict=True)}
        return {card: share for card, share in shares.items() if share}

    def _seconds_without_accumulation(self, card: Card, share: int) -> float:
        return self.seconds(card, share) * (1 if share <= self._micro_batch(card) else _ACCUMULATION_PENALTY)

    def ever_fewer_cards(self) -> Iterator[list[Card]]:
        """Yields ever smaller sets of cards, each without the slowest of the last. The master and the fastest stay."""
        share = math.ceil(self._batch / len(self.cards))
        seconds_of = {card: self.seconds(card, share) for card in self.cards}
        threshold = max(seconds_of.values())
        fastest = min(seconds_of.values())
        while threshold > _SIMILAR_SPEED * fastest:
            threshold = max(seconds for seconds in seconds_of.values() if _SIMILAR_SPEED * seconds < threshold)
            yield [self.cards[0], *(card for card in self.cards[1:] if seconds_of[card] <= threshold)]

    def _micro_batch(self, card: Card) -> int:
        if card not in self._micro_batches:
            size = largest_micro_batch(self._workload, card, self._batch, self._limit, card == self.cards[0])
            self._micro_batches[card] = max(size, 1)
        return self._micro_batches[card]


class FakesBalancer:
    """Gives each pass of a step its own shares, and each card its micro-batch.

    `limit` caps the micro-batch. With `thorough=False` the searches are brief, for comparing many options.
    """

    def __init__(self, batch: int, limit: int | None, workload: Workload, thorough: bool = True) -> None:
        self._batch = batch
        self._limit = limit
        self._workload = workload
        self._thorough = thorough
        self._counts = workload.fake_counts(batch)
        self._timings: list[tuple[Division, Timing]] = []

    def with_micro_batches(self, cards: Sequence[Card], split: Split) -> Division:
        """Gives each card the largest micro-batch that it can hold under that split."""
        sizes = [
            largest_micro_batch(self._workload, card, split.reals[rank], self._limit, rank == 0, split.fakes_of(rank))
            for rank, card in enumerate(cards)
        ]
        return Division(cards, split, sizes)

    def with_fakes_like_reals(self, shares: Shares) -> Division:
        return self.with_micro_batches(list(shares), in_proportion_to(list(shares.values()), self._counts))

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

    def with_balanced_fakes(self, start: Division, free_reals: bool = False, thorough: bool = True) -> Division:
        """Returns the fastest division that a search finds among the same cards. It is never slower than `start`."""
        # The search needs numpy, and the commands that have no job start faster without it.
        from gpu_planner.plans.genetic_search import fastest_split

        workload = self._workload
        seen = self.with_micro_batches([workload.as_searched(card) for card in start.cards], start.split)
        can_move = len(seen.cards) > 1 and all(seen.micro_batches)
        timeline = workload.timeline(seen, self.capacities(seen)) if can_move else None
        if timeline is None:
            return start
        if not workload.measured:
            timeline = timeline.as_measured(seen.split, self.timing(seen).work, _PROPORTIONAL_PART)
        split = fastest_split(timeline, seen.split, free_reals, thorough and self._thorough)
        sizes = map(
            min,
            self.with_micro_batches(seen.cards, split).micro_batches,
            self.with_micro_batches(start.cards, split).micro_batches,
        )
        # The search had to assume the micro-batches. Compare again with those that really fit.
        return self._faster(start, Division(start.cards, split, list(sizes)))

    def all_by_speed(self, plain: Division, balancer: RealsBalancer) -> Division:
        """Searches over the shares of both the reals and the fakes, starting from `plain`.

        A card that has no share in `plain` may still be useful for a few samples of one pass, so a second search starts
        from all the cards.
        """
        best = self.with_balanced_fakes(plain, free_reals=True)
        everyone = balancer.in_proportion(by_memory=True)
        if len(everyone) > len(plain.cards):
            return self._faster(best, self.with_balanced_fakes(self.with_fakes_like_reals(everyone), free_reals=True))
        return best

    def without_slow_cards(self, plain: Division, balancer: RealsBalancer, by_memory: bool) -> tuple[Division, float]:
        """Decides again which slow cards to drop, now that the fakes can move.

        `plain` has dropped the cards that would hold the others up with a full share of every pass. Such a card may
        keep up once it has only its reals to do. This returns the division with the most cards that is fast enough, and
        how many times as fast it is as the one with all the cards.
        """
        larger = [cards for cards in (balancer.cards, *balancer.ever_fewer_cards()) if len(cards) > len(plain.cards)]
        starts = [*(self.with_fakes_like_reals(balancer.in_proportion(by_memory, cards)) for cards in larger), plain]
        # Only the division among all the cards, and the one that is chosen, get a thorough search.
        found = [self.with_balanced_fakes(start, thorough=start is starts[0]) for start in starts]
        seconds = list(map(self._seconds, found))
        # The result must not be slower than `plain`, which is what the run would get with --balance-fakes 0.
        threshold = min(self._seconds(plain), _MIN_SPEEDUP_TO_DROP * min(seconds))
        place = next(place for place, value in enumerate(seconds) if value <= threshold)
        best = min(self.with_balanced_fakes(starts[place]), found[place], key=self._seconds) if place else found[0]
        return best, seconds[0] / self._seconds(best)

    def _faster(self, preferred: Division, other: Division) -> Division:
        return other if _MIN_SPEEDUP * self._seconds(other) < self._seconds(preferred) else preferred

    def _seconds(self, division: Division) -> float:
        return self.timing(division).step


def _share_out_units(chosen: Shortlist, asked: Request, units: InUnits, thorough: bool) -> Plan:
    request = units.request_for(asked)
    if request.split and not request.fakes_split:
        idle = [card for card, count in zip(chosen.cards, request.split, strict=True) if not count]
        chosen = chosen.without(dict.fromkeys(idle, units.why_no_share(units.batch)))
        request = replace(request, split=tuple(filter(None, request.split)))
    return units.in_samples(share_out(chosen, request, units.batch, units, thorough), asked)


def _share_reals(
    cards: list[Card], request: Request, batch: int, balancer: RealsBalancer, workload: Workload
) -> _RealsDecision:
    source = _source_of_speeds(workload)
    least = request.gpus.least if isinstance(request.gpus, Span) else None
    no_sample = workload.why_no_share(batch)
    shared = "reals" if workload.fake_counts(batch) else "shares"
    if request.split:
        return _RealsDecision(
            dict(zip(cards, request.split, strict=True)), f"The {shared} are those of --batch-split.", ""
        )
    if request.balance == "speed":
        reason = f"The {shared} follow {source} speed (--balance speed)."
        # For a job with known times, the estimate adds this note instead.
        if not workload.can_compare(cards) and workload.samples is None:
            reason += f" {UNKNOWN_SPEEDS}"
        shares = balancer.by_speed(least)
        no_faster = f"by its {source} speed, the run is no faster with it"
        return _RealsDecision(shares, reason, no_sample if len(shares) == batch else no_faster)
    by_memory = request.balance == "vram"
    reason = (
        f"The {shared} follow memory (--balance vram)." if by_memory else f"The {shared} are equal (--balance even)."
    )
    shares = balancer.in_proportion(by_memory)
    if (request.gpus == "auto" or least) and len(cards) > 1 and workload.can_compare(cards):
        fewer = balancer.without_slow_cards(by_memory, least or 1)
        if fewer != shares:
            speedup = balancer.slowest(shares) / balancer.slowest(fewer)
            return _RealsDecision(fewer, reason, _too_slow(speedup, workload), dropped_slow_cards=True)
    return _RealsDecision(shares, reason, no_sample)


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


def _too_slow(gain: float, workload: Workload) -> str:
    how_much = f"{gain - 1:.0%}" if gain >= 1.01 else "a little"
    return f"too slow: the run is {how_much} faster without ({_source_of_speeds(workload)}); see --gpus all"


def _why_fakes(request: Request) -> str:
    if request.fakes_split:
        return "The fakes are shared as they were before."
    if request.frees_fakes:
        return "The fakes go where they shorten the step."
    return "The fakes are shared likewise (--balance-fakes 0)."


def _speed_hint(balancer: RealsBalancer, shares: Shares, workload: Workload) -> list[str]:
    if len(balancer.cards) < 2 or not workload.can_compare(balancer.cards):
        return []
    fastest = balancer.by_speed()
    gain = balancer.step_seconds(shares) / balancer.step_seconds(fastest)
    if gain <= _MIN_SPEEDUP_FOR_HINT:
        return []
    split = first_few([str(fastest.get(card, 0)) for card in balancer.cards], 16)
    return [f"--balance speed would be {gain - 1:.0%} faster ({_source_of_speeds(workload)}), with shares of {split}."]


def _source_of_speeds(workload: Workload) -> str:
    return "measured" if workload.measured else "estimated"
