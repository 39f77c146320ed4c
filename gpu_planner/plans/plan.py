"""The plan: which card is which rank, and how much of each pass it takes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gpu_planner.cards.card import Card
from gpu_planner.cards.links import Link
from gpu_planner.plans.arithmetic import Split
from gpu_planner.plans.workload import Division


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
