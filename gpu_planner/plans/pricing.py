"""Says how long a plan will take, and which other flags, or fewer machines, would be faster."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from dnnlib.errors import ReportedError
from gpu_planner.cards.card import Card, in_rank_order
from gpu_planner.plans.plan import Estimate, Plan, Price
from gpu_planner.plans.request import Request, spell, spell_gpus
from gpu_planner.plans.selection import Shortlist
from gpu_planner.plans.shares import UNKNOWN_SPEEDS, Balancer, share_out, timing_of
from gpu_planner.plans.workload import Workload

_WORTH_NAMING = 1.03
_BATCH_REACH = 3  # A nearby batch differs by no more than this, nor by more than an eighth.
_MOST_KINDS_LEFT_OUT = 3
_ROUGH_SEARCH_LOSS = 1.06  # A brief search may miss so much of what a thorough one finds.


class _Option(NamedTuple):
    """Another way to run the job."""

    flags: str
    chosen: Shortlist
    request: Request
    batch: int


def with_estimate(plan: Plan, chosen: Shortlist, request: Request, workload: Workload) -> Plan:
    """Returns the plan, which was made of those cards for that request, with its estimate."""
    pricer = _Pricer(plan, chosen, request, workload)
    link = workload.link(plan.cards) if len(plan.cards) > 1 else None
    estimate = Estimate(pricer.price(plan), workload.measured, pricer.better_choices(), link, pricer.fewer_machines())
    notes = list(plan.notes)
    if not workload.measured and not all(card.speed for card in chosen.cards):
        notes.append(UNKNOWN_SPEEDS)
    if request.split and estimate.better:
        notes.append("The faster flags below take the place of --batch-split.")
    return replace(plan, estimate=estimate, notes=tuple(dict.fromkeys(notes)))  # A plan may be priced again.


def price_of(step_seconds: float, batch: int, top_speed: float, workload: Workload) -> Price:
    """`top_speed` is the samples a second that the cards would do if each worked by itself."""
    each = step_seconds / batch
    return Price(1000 * each, each * (workload.samples or 0), min(1 / each / top_speed, 1))


class _Pricer:
    def __init__(self, plan: Plan, chosen: Shortlist, request: Request, workload: Workload) -> None:
        self._plan = plan
        self._chosen = chosen
        self._request = replace(request, split=None, fakes_split=None)
        self._asked = request
        self._workload = workload
        balancer = Balancer(chosen.cards, plan.batch, request.max_micro_batch, workload)
        self._timing = functools.cache(lambda plan: timing_of(plan.division, workload))
        self._top_speeds = {card: balancer.top_speed(card) for card in chosen.cards}

    def price(self, plan: Plan) -> Price:
        seconds = self._timing(plan).step
        return price_of(seconds, plan.batch, sum(self._top_speeds.values()), self._workload)

    def better_choices(self) -> tuple[tuple[str, Price], ...]:
        """Returns the best choice of each kind that is worth naming, the fastest first."""
        if len(self._chosen.cards) < 2 or not self._workload.can_compare(self._chosen.cards):
            return ()
        if _WORTH_NAMING * self.price(self._plan).of_sum > 1:
            return ()
        balanced = [*self._best(self._free_fakes(), self._plan), *self._best(self._by_speed(), self._plan)]
        # Another batch changes what is learned. It has to beat the best plan for this one, and by fitting the rig
        # better: a larger one is always a little faster.
        to_beat = min([self._plan, *(plan for _, plan in balanced)], key=self._sec_per_kimg)
        evenness = _WORTH_NAMING * self._evenness(to_beat)
        fitting = [pair for pair in self._another_batch(to_beat) if self._evenness(pair[1]) > evenness]
        found = [*balanced, *fitting, *self._best(list(self._fewer_cards()), self._plan)]
        return tuple(sorted(((option.flags, self.price(plan)) for option, plan in found), key=lambda pair: pair[1]))

    def fewer_machines(self) -> tuple[tuple[int, ...], Price] | None:
        """Returns the machines that would be faster by themselves, if any: the fastest one, or half, or all but one."""
        speeds = defaultdict[int | None, float](float)
        for card in self._plan.cards:
            speeds[card.node] += self._top_speeds[card]
        nodes = sorted(speeds, key=lambda node: -speeds[node])
        options = []
        for count in sorted({1, len(nodes) // 2, len(nodes) - 1} - {0, len(nodes)}):
            kept = set(nodes[:count])
            cards = in_rank_order([card for card in self._plan.cards if card.node in kept], None)
            options.append(
                _Option("", replace(self._chosen, cards=cards, why_master=""), self._request, self._plan.batch)
            )
        for _, plan in self._best(options, self._plan):
            return tuple(sorted({card.node or 0 for card in plan.cards})), self.price(plan)
        return None

    def _best(self, options: Sequence[_Option], to_beat: Plan) -> list[tuple[_Option, Plan]]:
        """Returns the fastest option with its plan, or none. The plan is the one that a run would make."""
        for option in options if len(options) == 1 else self._most_promising(options, to_beat):
            with suppress(ReportedError):  # It does not fit.
                plan = self._plan_for(option, thorough=True)
                if _WORTH_NAMING * self._sec_per_kimg(plan) < self._sec_per_kimg(to_beat):
                    return [(option, plan)]
        return []

    def _most_promising(self, options: Sequence[_Option], to_beat: Plan) -> list[_Option]:
        """Returns the fastest option by brief searches, or none. An earlier one stays unless a later clearly gains."""
        best = []
        bar = _ROUGH_SEARCH_LOSS * self._sec_per_kimg(to_beat)
        for option in options:
            with suppress(ReportedError):  # It does not fit.
                seconds = self._sec_per_kimg(self._plan_for(option, thorough=False))
                if _WORTH_NAMING * seconds < bar:
                    best, bar = [option], seconds
        return best

    def _plan_for(self, option: _Option, thorough: bool) -> Plan:
        return share_out(option.chosen, option.request, option.batch, self._workload, thorough)

    def _sec_per_kimg(self, plan: Plan) -> float:
        return self.price(plan).sec_per_kimg

    def _evenness(self, plan: Plan) -> float:
        """Returns the part of the busiest card's time that the mean card works."""
        work = self._timing(plan).work
        return sum(work) / max(work) / len(self._chosen.cards)

    def _free_fakes(self) -> list[_Option]:
        if self._asked.frees_fakes or self._asked.fakes_split:
            return []
        same_reals = f"--batch-split {spell(self._asked.split)} " if self._asked.split else ""
        request = replace(self._asked, balance_fakes=True)
        return [_Option(f"{same_reals}--balance-fakes 1", self._chosen, request, self._plan.batch)]

    def _by_speed(self) -> list[_Option]:
        if self._asked.frees_reals:
            return []
        flags = f"--balance speed{self._request.same_batch if self._asked.split else ''}"
        return [_Option(flags, self._chosen, replace(self._request, balance="speed"), self._plan.batch)]

    def _another_batch(self, to_beat: Plan) -> list[tuple[_Option, Plan]]:
        """Finds the nearby batch that is fastest by speed. It keeps the present balance if that is nearly as fast."""
        reach = min(_BATCH_REACH, self._plan.batch // 8)
        batches = sorted(range(self._plan.batch - reach, self._plan.batch + reach + 1), key=self._distance)[1:]
        by_speed = replace(self._request, balance="speed")
        options = [_Option(f"--batch {batch} --balance speed", self._chosen, by_speed, batch) for batch in batches]
        for option in self._most_promising(options, to_beat):
            as_now = _Option(f"--batch {option.batch}", self._chosen, self._request, option.batch)
            return self._best([as_now] if self._request == by_speed else [as_now, option], to_beat)
        return []

    def _fewer_cards(self) -> Iterator[_Option]:
        """Leaves out the slowest kind of card, then the next too, and so on. Unless it was named, the master may go."""
        cards = self._plan.cards
        if cards[0].node is not None:  # --gpus names the cards of one machine.
            return
        named = cards[0] if self._chosen.why_master else None
        share = -(-self._plan.batch // len(cards))
        pace = {card: self._workload.seconds(card, share, share) for card in cards}
        for bar in _kinds(pace)[:_MOST_KINDS_LEFT_OUT]:
            kept = [card for card in cards if pace[card] < bar or card == named]
            numbers = tuple(sorted(card.number for card in kept))
            chosen = replace(self._chosen, cards=in_rank_order(kept, named))
            flags = f"--gpus {spell_gpus(numbers)}{self._request.same_batch}"
            yield _Option(flags, chosen, replace(self._request, gpus=numbers), self._plan.batch)

    def _distance(self, batch: int) -> int:
        return abs(batch - self._plan.batch)


def _kinds(pace: dict[Card, float]) -> list[float]:
    """Groups the cards' times, and returns the shortest of each group but the fastest, from the slowest group on."""
    bars = [min(pace.values())]
    for seconds in sorted(pace.values()):
        if seconds > _WORTH_NAMING * bars[-1]:
            bars.append(seconds)
    return bars[:0:-1]
