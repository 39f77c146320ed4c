"""Lets the planner share out a job whose samples come in units that cannot be divided.

The planner is shown the same job with each unit as one sample, and plans that as it would any other. The counts of
units in its plan are then turned back into samples.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from gpu_planner.cards.card import Card
from gpu_planner.cards.links import Link
from gpu_planner.plans.arithmetic import Split, apportion_at_least_one
from gpu_planner.plans.plan import Plan
from gpu_planner.plans.request import Request, spell
from gpu_planner.plans.workload import Division, Fakes, Workload

if TYPE_CHECKING:
    from gpu_planner.plans.simulator import Timeline


class InUnits(Workload):
    """A job as it is seen if every share and micro-batch counts units. `sizes` is the job's `units`."""

    def __init__(self, job: Workload, sizes: Split) -> None:
        self._job = job
        self._sizes = sizes
        # Units differ in size by at most one sample, so the estimates take all to be as large as the first.
        self._fakes_in_a_unit = {name: max(row, default=0) for name, row in sizes.fakes.items()}
        self.unit_size = sizes.reals[0]
        self.batch = len(sizes.reals)
        self.measured = job.measured
        self.samples = job.samples
        self.advice = job.advice

    def request_for(self, request: Request) -> Request:
        """Returns the request in units. Shares that would divide a unit are rounded, and the smallest may become 0."""
        request = replace(request, max_micro_batch=1)
        if not request.split:
            return request
        reals = _counts(request.split, self._sizes.reals)
        fakes = {name: _counts(row, self._sizes.fakes[name]) for name, row in (request.fakes_split or {}).items()}
        whole_fakes = {name: row for name, row in fakes.items() if row is not None}
        is_whole = reals is not None and len(whole_fakes) == len(fakes)
        return replace(
            request, split=reals or _rounded(request.split, self.batch), fakes_split=whole_fakes if is_whole else None
        )

    def in_samples(self, plan: Plan, asked: Request) -> Plan:
        """Returns a plan that was made for this workload, as one for the job. `asked` is the request in samples."""
        split = self._split_in_samples(plan.split)
        ranks = []
        for number, rank in enumerate(plan.ranks):
            share, fakes = split.reals[number], split.fakes_of(number)
            need = self._job.need_mib(rank.card, share, self.unit_size, number == 0, fakes) if rank.card else None
            ranks.append(replace(rank, share=share, micro_batch=self.unit_size, predicted_mib=need, fakes=fakes))
        notes = plan.notes
        if asked.split and asked.split != split.reals:
            rounded = f"--batch-split {spell(asked.split)} becomes {spell(split.reals)}"
            notes = (*notes, f"Warning: {rounded}, since a unit of {self.unit_size} samples cannot be divided.")
        return replace(plan, ranks=tuple(ranks), notes=notes)

    def need_mib(self, card: Card, share: int, micro_batch: int, master: bool, fakes: Fakes = None) -> int | None:
        return self._job.need_mib(card, share * self.unit_size, self.unit_size, master, self._fakes_in_samples(fakes))

    def fits(self, card: Card, share: int, micro_batch: int, master: bool, fakes: Fakes = None) -> bool:
        return self._job.fits(card, share * self.unit_size, self.unit_size, master, self._fakes_in_samples(fakes))

    def seconds(self, card: Card, share: int, micro_batch: int) -> float:
        return self._job.seconds(card, share * self.unit_size, self.unit_size)

    def exchange_seconds(self, cards: int) -> float:
        return self._job.exchange_seconds(cards)

    def fake_counts(self, batch: int) -> dict[str, int]:
        return {name: len(row) for name, row in self._sizes.fakes.items()}

    def timeline(self, division: Division, capacities: Sequence[int] | None = None) -> "Timeline | None":
        cards = division.cards
        timeline = self._job.timeline(
            Division(cards, self._split_in_samples(division.split), [self.unit_size] * len(cards))
        )
        if timeline is None:
            return None
        in_a_unit = [self.unit_size, *(self._fakes_in_a_unit[name] for name in timeline.fakes)]
        passes = [
            replace(each, sample=each.sample * in_a_unit[each.row], most=(one := each.most.clip(max=1)), packed=one)
            for each in timeline.passes
        ]
        return replace(timeline, passes=passes, fakes=self.fake_counts(self.batch), groups=[1] * self.batch)

    def as_searched(self, card: Card) -> Card:
        return self._job.as_searched(card)

    def link(self, cards: Sequence[Card]) -> Link:
        return self._job.link(cards)

    def why_no_share(self, batch: int) -> str:
        return f"a batch of {sum(self._sizes.reals)} in units of {self.unit_size} samples leaves no unit for it"

    def _fakes_in_samples(self, fakes: Fakes) -> Fakes:
        return fakes and {name: count * self._fakes_in_a_unit[name] for name, count in fakes.items()}

    def _split_in_samples(self, counts: Split) -> Split:
        fakes = {name: _samples(row, self._sizes.fakes[name]) for name, row in counts.fakes.items()}
        return Split(_samples(counts.reals, self._sizes.reals), fakes)


def _samples(counts: Sequence[int], sizes: Sequence[int]) -> tuple[int, ...]:
    """Returns each rank's samples, if the ranks take so many of the units in turn."""
    units = iter(sizes)
    return tuple(sum(itertools.islice(units, count)) for count in counts)


def _counts(shares: Sequence[int], sizes: Sequence[int]) -> tuple[int, ...] | None:
    """Returns each rank's number of units, or None if the shares divide one."""
    units_before = {border: count for count, border in enumerate(itertools.accumulate(sizes, initial=0))}
    borders = list(itertools.accumulate(shares, initial=0))
    if not all(border in units_before for border in borders):
        return None
    return tuple(units_before[stop] - units_before[start] for start, stop in itertools.pairwise(borders))


def _rounded(shares: Sequence[int], units: int) -> tuple[int, ...]:
    """Divides the units in proportion to the shares. The master gets one, and then each rank from the largest on."""
    served = sorted(range(len(shares)), key=lambda rank: (rank > 0, -shares[rank]))[:units]
    counts = dict(zip(served, apportion_at_least_one(units, [max(shares[rank], 1) for rank in served]), strict=True))
    return tuple(counts.get(rank, 0) for rank in range(len(shares)))
