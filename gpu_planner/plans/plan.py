"""The plan: which card is which rank, and how much of each pass it takes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dnnlib.errors import InputError
from dnnlib.text import counted, first_few
from gpu_planner.cards.card import Card, why_largest
from gpu_planner.cards.links import Link
from gpu_planner.plans.balance import Balancer, Shares
from gpu_planner.plans.passes import PassBalancer, Timing
from gpu_planner.plans.request import Request, Span, spell
from gpu_planner.plans.selection import Shortlist, nothing_fits, shortfall
from gpu_planner.plans.shares import Split, apportion, in_proportion_to
from gpu_planner.plans.workload import Division, Workload

UNKNOWN_SPEEDS = "Cards whose speed is unknown count as P100s."

_HINT_GAIN = 1.1  # A plan without an estimate names the shares by speed if they are so much faster


@dataclass(frozen=True)
class Rank:
    card: Card | None  # None is the CPU
    share: int  # of the batch: the reals that it loads
    micro_batch: int  # the most samples at once, in any pass
    predicted_mib: int | None = None
    waiting: float | None = None  # the estimated fraction of a step that it waits for the others
    node: int | None = None
    fakes: Mapping[str, int] = field(default_factory=dict, hash=False)  # that it generates in each pass, if known

    @property
    def place(self) -> str:
        return str(self.card or ("the CPU" if self.node is None else f"the CPU of node {self.node}"))


class Price(NamedTuple):
    """How long a plan takes."""

    sec_per_kimg: float  # for a thousand samples
    seconds: float  # for all that the job has left
    of_sum: float  # the part of the cards' summed speed that it uses


@dataclass(frozen=True)
class Estimate:
    price: Price
    measured: bool  # The cards' speeds come from trials.
    better: tuple[tuple[str, Price], ...] = ()  # faster choices, as the flags to add
    link: Link | None = None  # between the ranks, if there are several
    fewer_machines: tuple[tuple[int, ...], Price] | None = None  # the nodes that would be faster by themselves


@dataclass(frozen=True)
class Plan:
    ranks: tuple[Rank, ...]
    simulated: bool = False
    skipped: tuple[tuple[Card, str], ...] = ()  # each with its reason
    notes: tuple[str, ...] = ()  # the reasons for the choices, and warnings
    estimate: Estimate | None = None  # for a job whose times are known

    @property
    def batch(self) -> int:
        return sum(rank.share for rank in self.ranks)

    @property
    def cards(self) -> list[Card]:
        return [rank.card for rank in self.ranks if rank.card]

    @property
    def split(self) -> Split:
        fakes = {name: tuple(rank.fakes[name] for rank in self.ranks) for name in self.ranks[0].fakes}
        return Split(tuple(rank.share for rank in self.ranks), fakes)

    @property
    def division(self) -> Division:
        return Division(self.cards, self.split, [rank.micro_batch for rank in self.ranks])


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
