"""Prices a split by playing a job's steps on a clock for each rank, with their waits and their overlap.

A card's total work does not decide a step's time, and nor does the slowest card of each pass. What counts is each
rank's work between the points where it must wait for the others. So a job describes its steps as a list of events.

The clocks are arrays with a row for each rank and a column for each split, so that a search prices hundreds of splits
in one go.

Searches for the split that makes a timeline's step shortest.

There are far too many splits to try, and the step's time has wide plateaus, since only the slowest rank counts at each
wait. So the search builds some dozens of plausible splits, and then breeds from the best for a limited number of
generations. Its work is linear in the number of ranks, and the same timeline always gives the same split.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_planner.plans.arithmetic import Split

Seconds = NDArray[np.float64]
Counts = NDArray[np.int64]  # splits, as [row of shares, rank, split]. Row 0 has the reals, and the fakes follow.

OVERLAP_LOSS = 0.05  # of the shorter of the host's and the card's time, which the longer does not hide


@dataclass(frozen=True, eq=False)
class Pass:
    """Work on one row of shares. Each array is a column with a value for each rank."""

    row: int
    per_step: float  # how often it runs in the mean step
    sample: Seconds
    micro_batch: Seconds  # what a micro-batch costs besides its samples
    host: Seconds  # to launch a micro-batch, while the card works
    most: NDArray[np.int64]  # the largest share that goes through at once
    packed: NDArray[np.int64]  # the micro-batch of a larger share
    recomputing: Seconds  # multiplies the time of a larger share, part of which is computed twice
    extra: Seconds | float = 0.0  # more for each sample, which the host never hides

    def seconds(self, shares: NDArray[np.int64] | Seconds) -> tuple[Seconds, Seconds]:
        """Returns the time for those shares, and for one of their micro-batches."""
        accumulates = shares > self.most
        micro_batches = np.where(accumulates, np.ceil(shares / self.packed), shares > 0)
        card = micro_batches * self.micro_batch + shares * self.sample
        host = micro_batches * self.host
        whole = np.maximum(card, host) + OVERLAP_LOSS * np.minimum(card, host)
        whole = whole * np.where(accumulates, self.recomputing, 1) + shares * self.extra
        return whole, whole / np.maximum(micro_batches, 1)


class Work(NamedTuple):
    """Each rank does that part of the pass's first micro-batch. The part may differ by rank."""

    of: int  # the pass's place in `Timeline.passes`
    part: float | Seconds


class Finish(NamedTuple):
    """Each rank does what is left of the pass."""

    of: int


class Need(NamedTuple):
    """The ranks that have samples in the pass wait for the latest all-reduce of that network."""

    of: int
    network: str
    ranks: float | Seconds = 1.0  # 1 for each rank that this applies to, and 0 for the others


class Enter(NamedTuple):
    """A pass with exchanges begins. Ranks that share no group with another rank join those now, and do not wait."""


class Exchange(NamedTuple):
    """The ranks that share a group in the pass wait for each other."""

    of: int


class AllReduce(NamedTuple):
    """Each rank starts to send that network's gradient, and then waits for the all-reduce before it."""

    network: str
    seconds: float


class Tell(NamedTuple):
    """Each rank starts a tiny all-reduce."""


class Hear(NamedTuple):
    """Each rank waits for the latest tiny all-reduce."""


Event = Work | Finish | Need | Enter | Exchange | AllReduce | Tell | Hear


class Stretch(NamedTuple):
    """Some consecutive steps. They last from the end of the all-reduce before them to the end of their last."""

    events: Sequence[Event]
    per_step: float  # how often it occurs in the mean step; 0 for one that only sets the clocks going


@dataclass(frozen=True)
class Timeline:
    """A job's steps on some ranks."""

    passes: Sequence[Pass]
    stretches: Sequence[Stretch]
    fakes: Mapping[str, int]  # the samples of each row of shares after the reals'
    groups: Sequence[int]  # the sizes of the runs of samples that need an exchange if they straddle ranks
    latency: float  # of an exchange

    @property
    def ranks(self) -> int:
        return len(self.passes[0].sample)

    def seconds(self, split: Split) -> tuple[float, list[float]]:
        """Returns the time of the mean step, and how much of it each rank works."""
        step, work = self.play(self.counts_of(split)[..., None])
        return float(step[0]), work[:, 0].tolist()

    def counts_of(self, split: Split) -> NDArray[np.int64]:
        return np.array([split.reals, *(split.fakes[name] for name in self.fakes)], np.int64)

    def split_of(self, counts: NDArray[np.int64]) -> Split:
        reals, *fakes = map(tuple, counts.tolist())
        return Split(reals, dict(zip(self.fakes, fakes, strict=True)))

    def as_measured(self, split: Split, seconds: Sequence[float], doubt: float) -> "Timeline":
        """Returns the timeline in which each rank works so many seconds a step under that split.

        The part `doubt` of a rank's time is taken to be in proportion to its samples, whatever its costs say.
        """
        counts = self.counts_of(split)[..., None]
        measured = np.array(seconds)[:, None]
        modelled = sum(each.per_step * each.seconds(counts[each.row])[0] for each in self.passes)
        in_samples = sum(each.per_step * each.sample * counts[each.row] for each in self.passes)
        scale = (1 - doubt) * measured / modelled
        passes = [
            dataclasses.replace(
                each,
                sample=each.sample * scale,
                micro_batch=each.micro_batch * scale,
                host=each.host * scale,
                extra=each.sample * doubt * measured / in_samples,
            )
            for each in self.passes
        ]
        return dataclasses.replace(self, passes=passes)

    def play(self, counts: Counts) -> tuple[Seconds, Seconds]:
        """Returns the mean step's seconds for each split, and each rank's seconds of work in it."""
        whole, first = zip(*(each.seconds(counts[each.row]) for each in self.passes), strict=True)
        has_samples = (counts > 0).astype(np.float64)
        exchanges = self._shares_a_group(counts)
        any_exchange = exchanges.max(axis=1)
        left = list(whole)
        clocks = entered = np.zeros(counts.shape[1:])
        # Collectives run one after the other, so an exchange queues behind a gradient that is still on its way.
        link_free = pending = told = step = np.zeros(counts.shape[2])
        arrives: dict[str, Seconds] = {}
        for events, per_step in self.stretches:
            began = link_free
            for event in events:
                match event:
                    case Work(of, part):
                        seconds = first[of] * part
                        clocks = clocks + seconds
                        left[of] = left[of] - seconds
                    case Finish(of):
                        clocks = clocks + left[of]
                        left[of] = whole[of]
                    case Need(of, network, ranks) if network in arrives:
                        clocks = np.maximum(clocks, has_samples[self.passes[of].row] * ranks * arrives[network])
                    case Enter():
                        entered = clocks
                    case Exchange(of):
                        row = self.passes[of].row
                        joined = np.maximum(entered, clocks * exchanges[row]).max(axis=0)
                        link_free = np.maximum(link_free, any_exchange[row] * joined) + any_exchange[row] * self.latency
                        clocks = np.maximum(clocks, exchanges[row] * link_free)
                    case AllReduce(network, duration):
                        link_free = arrives[network] = np.maximum(link_free, clocks.max(axis=0)) + duration
                        clocks = np.maximum(clocks, pending)
                        pending = link_free
                    case Tell():
                        link_free = told = np.maximum(link_free, clocks.max(axis=0)) + self.latency
                    case Hear():
                        clocks = np.maximum(clocks, told)
            step = step + per_step * (link_free - began)
        return step, np.sum([each.per_step * seconds for each, seconds in zip(self.passes, whole, strict=True)], axis=0)

    def _shares_a_group(self, counts: Counts) -> Seconds:
        """Returns 1 where a rank's range of samples begins or ends within a group, and 0 elsewhere."""
        within = np.ones(sum(self.groups) + 1, bool)
        within[np.cumsum([0, *self.groups])] = False
        stops = counts.cumsum(axis=1)
        return ((within[stops] | within[stops - counts]) & (counts > 0)).astype(np.float64)
