"""Estimates how long a plan will take, and finds the flags that would make it faster.

Four kinds of change are tried: balancing the fakes, `--balance speed`, a slightly different batch, and leaving out the
slowest cards. Each is planned by `share_out` just as a run would plan it, so a user who adds the suggested flags gets
the promised time.
"""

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
from gpu_planner.plans.shares import UNKNOWN_SPEEDS, RealsBalancer, share_out, timing_of
from gpu_planner.plans.workload import Workload

# A change is suggested only if it makes the run this many times as fast.
_MIN_SPEEDUP = 1.03
# A suggested batch differs by at most this many samples, and by at most an eighth.
_MAX_BATCH_CHANGE = 3
_MAX_KINDS_LEFT_OUT = 3
# The result of a brief search may be this many times as slow as that of a thorough one.
_BRIEF_SEARCH_SLACK = 1.06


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
    # A plan may be priced twice, which must not repeat its notes.
    return replace(plan, estimate=estimate, notes=tuple(dict.fromkeys(notes)))


def price_of(step_seconds: float, batch: int, top_speed: float, workload: Workload) -> Price:
    """Returns the price of such a step. `top_speed` is the cards' summed samples a second, if each worked alone."""
    each = step_seconds / batch
    return Price(1000 * each, each * (workload.samples or 0) + workload.extra_seconds, min(1 / each / top_speed, 1))


class _Pricer:
    def __init__(self, plan: Plan, chosen: Shortlist, request: Request, workload: Workload) -> None:
        self._plan = plan
        self._chosen = chosen
        self._request = replace(request, split=None, fakes_split=None)
        self._original_request = request
        self._workload = workload
        balancer = RealsBalancer(chosen.cards, plan.batch, request.max_micro_batch, workload)
        self._timing = functools.cache(lambda plan: timing_of(plan.division, workload))
        self._top_speeds = {card: balancer.top_speed(card) for card in chosen.cards}

    def price(self, plan: Plan) -> Price:
        seconds = self._timing(plan).step
        return price_of(seconds, plan.batch, sum(self._top_speeds.values()), self._workload)

    def better_choices(self) -> tuple[tuple[str, Price], ...]:
        """Returns the best choice of each kind that is worth naming, the fastest first."""
        if len(self._chosen.cards) < 2 or not self._workload.can_compare(self._chosen.cards):
            return ()
        if _MIN_SPEEDUP * self.price(self._plan).efficiency > 1:
            return ()
        balanced = [*self._best(self._with_balanced_fakes(), self._plan), *self._best(self._by_speed(), self._plan)]
        # Another batch changes what is learned, so it must beat the best plan for the present batch. It must also share
        # the work more evenly, because otherwise any larger batch would win by a little.
        to_beat = min([self._plan, *(plan for _, plan in balanced)], key=self._sec_per_kimg)
        evenness = _MIN_SPEEDUP * self._evenness(to_beat)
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
            # An option that does not fit in memory raises this error.
            with suppress(ReportedError):
                plan = self._plan_for(option, thorough=True)
                if _MIN_SPEEDUP * self._sec_per_kimg(plan) < self._sec_per_kimg(to_beat):
                    return [(option, plan)]
        return []

    def _most_promising(self, options: Sequence[_Option], to_beat: Plan) -> list[_Option]:
        """Returns the fastest option by brief searches, if any. Of two that are close, the earlier wins."""
        best = []
        threshold = _BRIEF_SEARCH_SLACK * self._sec_per_kimg(to_beat)
        for option in options:
            # An option that does not fit in memory raises this error.
            with suppress(ReportedError):
                seconds = self._sec_per_kimg(self._plan_for(option, thorough=False))
                if _MIN_SPEEDUP * seconds < threshold:
                    best, threshold = [option], seconds
        return best

    def _plan_for(self, option: _Option, thorough: bool) -> Plan:
        return share_out(option.chosen, option.request, option.batch, self._workload, thorough)

    def _sec_per_kimg(self, plan: Plan) -> float:
        return self.price(plan).sec_per_kimg

    def _evenness(self, plan: Plan) -> float:
        """Returns the mean card's work as a fraction of the busiest card's."""
        work = self._timing(plan).work
        return sum(work) / max(work) / len(self._chosen.cards)

    def _with_balanced_fakes(self) -> list[_Option]:
        if self._original_request.frees_fakes or self._original_request.fakes_split:
            return []
        same_reals = f"--batch-split {spell(self._original_request.split)} " if self._original_request.split else ""
        request = replace(self._original_request, balance_fakes=True)
        return [_Option(f"{same_reals}--balance-fakes 1", self._chosen, request, self._plan.batch)]

    def _by_speed(self) -> list[_Option]:
        if self._original_request.frees_reals:
            return []
        flags = f"--balance speed{self._request.same_batch if self._original_request.split else ''}"
        return [_Option(flags, self._chosen, replace(self._request, balance="speed"), self._plan.batch)]

    def _another_batch(self, to_beat: Plan) -> list[tuple[_Option, Plan]]:
        """Finds the nearby batch that is fastest by speed. It keeps the present balance if that is nearly as fast."""
        reach = min(_MAX_BATCH_CHANGE, self._plan.batch // 8)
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
        # --gpus names the cards of one machine, so it cannot express this for a run on several.
        if cards[0].node is not None:
            return
        named = cards[0] if self._chosen.why_master else None
        share = -(-self._plan.batch // len(cards))
        seconds_of = {card: self._workload.seconds(card, share, share) for card in cards}
        for threshold in _speed_thresholds(seconds_of)[:_MAX_KINDS_LEFT_OUT]:
            kept = [card for card in cards if seconds_of[card] < threshold or card == named]
            numbers = tuple(sorted(card.number for card in kept))
            chosen = replace(self._chosen, cards=in_rank_order(kept, named))
            flags = f"--gpus {spell_gpus(numbers)}{self._request.same_batch}"
            yield _Option(flags, chosen, replace(self._request, gpus=numbers), self._plan.batch)

    def _distance(self, batch: int) -> int:
        return abs(batch - self._plan.batch)


def _speed_thresholds(seconds_of: dict[Card, float]) -> list[float]:
    """Groups cards with similar times, and returns the shortest time of each group, from the slowest group on.

    The fastest group has no entry, since it is never left out.
    """
    thresholds = [min(seconds_of.values())]
    for seconds in sorted(seconds_of.values()):
        if seconds > _MIN_SPEEDUP * thresholds[-1]:
            thresholds.append(seconds)
    return thresholds[:0:-1]
