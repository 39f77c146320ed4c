"""The types that hold a finished plan: which card is which rank, what it takes of each pass, and how long that is."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from gpu_planner.cards.card import Card
from gpu_planner.cards.links import Link
from gpu_planner.plans.arithmetic import Split
from gpu_planner.plans.workload import Division


@dataclass(frozen=True)
class Rank:
    """One process of the job, with its card and its part of the work."""

    # A rank without a card runs on the CPU.
    card: Card | None
    # This is the number of reals that it loads in each step.
    share: int
    # It never puts more samples than this through the networks at once, in any pass.
    micro_batch: int
    predicted_mib: int | None = None
    # It is estimated to wait for the other ranks for this fraction of a step.
    waiting: float | None = None
    node: int | None = None
    # This is the number of fakes that it generates in each pass. It is empty for a job that has none.
    fakes: Mapping[str, int] = field(default_factory=dict, hash=False)

    @property
    def place(self) -> str:
        return str(self.card or ("the CPU" if self.node is None else f"the CPU of node {self.node}"))


class Price(NamedTuple):
    """How long a plan takes: for a thousand samples, and for all that the job has left.

    `efficiency` compares the plan's speed with the sum of the speeds that the cards would have if each worked alone.
    """

    sec_per_kimg: float
    seconds: float
    efficiency: float


@dataclass(frozen=True)
class Estimate:
    """A plan's time, and the ways to shorten it."""

    price: Price
    # This says whether the cards' speeds come from trials.
    measured: bool
    # Each entry has the flags to add for a faster run, and its time.
    better: tuple[tuple[str, Price], ...] = ()
    # This is the link between the ranks, if there are several.
    link: Link | None = None
    # These nodes would be faster by themselves than with the others.
    fewer_machines: tuple[tuple[int, ...], Price] | None = None
    # A run with --invariant would take this many seconds a kimg without it, on the plan that it would then have.
    without_invariant: float | None = None


class Forecast(NamedTuple):
    """How far a job is estimated to get within its time limit, once it has paid for saving and scoring its work."""

    # This is the job's count where it stops, which includes any that it began with.
    kimg: float
    # This is true if the job's end comes before the limit.
    finishes: bool
    seconds: float
    snapshots: int
    # So many of those get their scores.
    scored: int
    # The metrics take this long for one snapshot, and this long in all.
    scoring_seconds: float
    metrics_seconds: float
    metrics: tuple[str, ...] = ()
    # This is true if the job has run on such cards before, and its times from then were used.
    from_own_times: bool = False

    @property
    def metrics_share(self) -> float:
        return self.metrics_seconds / self.seconds


@dataclass(frozen=True)
class Plan:
    ranks: tuple[Rank, ...]
    simulated: bool = False
    # These cards are not used, each for the reason beside it.
    skipped: tuple[tuple[Card, str], ...] = ()
    # The notes give the reasons for the choices, and any warnings.
    notes: tuple[str, ...] = ()
    # Only a job whose times are known has an estimate.
    estimate: Estimate | None = None
    # Only a job with a time limit has a forecast.
    forecast: Forecast | None = None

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
