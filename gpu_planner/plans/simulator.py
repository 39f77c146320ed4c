"""Simulates a job's steps on a clock for each rank, to find how long a step takes under given shares.

No simple formula gives that time. Ranks do not meet after every pass: an all-reduce runs in the background, and a rank
waits for it only when it needs the result. So a rank that falls behind in one pass can catch up in the next. Here rank
1 has more of the generator's pass and less of the discriminator's, and nobody waits:

    rank 0  | G's pass | D on the reals         | D on the fakes, which needs the new G
    rank 1  | G's pass        | D on the reals  | D on the fakes
    link                      | sum G's grad |

What counts is each rank's work between the points where it must wait for others. A job therefore describes its steps as
a list of events (`Work`, `AllReduce`, `WaitForGradient` and so on), in the order in which its ranks meet them.
`Timeline.play` advances each rank's clock through that list, along with one clock for the link, on which the
collectives queue.

The clocks are arrays with a row for each rank and a column for each split, so that a search can evaluate hundreds of
splits in one call.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_planner.plans.arithmetic import Split

Seconds = NDArray[np.float64]
# This holds many splits at once, as [row, rank, split]. Row 0 has the reals' shares, and each later row those of one
# pass of fakes.
Counts = NDArray[np.int64]

# The host launches kernels while the card works, so a pass takes the longer of their two times. The overlap is not
# perfect, so this fraction of the shorter one is added.
OVERLAP_LOSS = 0.05


@dataclass(frozen=True, eq=False)
class Pass:
    """The cost of one pass over one row of shares. Each array is a column with a value for each rank."""

    row: int
    # The pass runs this many times in the mean step: 1/16 if it runs in every 16th.
    per_step: float
    # The card takes `sample` seconds for each sample, and `micro_batch` seconds more for each micro-batch.
    sample: Seconds
    micro_batch: Seconds
    # The host takes this long to launch a micro-batch, which overlaps with the card's work.
    host: Seconds
    # A share of up to `most` samples goes through at once. A larger one is cut into micro-batches of `packed`.
    most: NDArray[np.int64]
    packed: NDArray[np.int64]
    # A share that is cut takes this many times as long, because part of it is computed twice.
    recomputing: Seconds
    # Each sample takes this much longer, whatever the host does. See `Timeline.as_measured`.
    extra: Seconds | float = 0.0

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
    """Each rank does that fraction of its first micro-batch in a pass. The fraction may differ by rank.

    Here and in the other events, `of` is the index of the pass in `Timeline.passes`.
    """

    of: int
    part: float | Seconds


class Finish(NamedTuple):
    """Each rank does what is left of the pass."""

    of: int


class WaitForGradient(NamedTuple):
    """The ranks that have samples in the pass wait for the latest all-reduce of that network."""

    of: int
    network: str
    # This is 1 for each rank that the event applies to, and 0 for the others.
    ranks: float | Seconds = 1.0


class EnterPass(NamedTuple):
    """A pass begins in which ranks may have to exchange features.

    A rank that shares no group with another still takes part in the collective, but joins it now and does not wait.
    """


class Exchange(NamedTuple):
    """The ranks whose samples share a group exchange their features, and so wait for each other."""

    of: int


class AllReduce(NamedTuple):
    """Each rank starts to sum that network's gradient, and then waits for the previous all-reduce to end."""

    network: str
    seconds: float


class StartSmallSum(NamedTuple):
    """Each rank starts an all-reduce of a few numbers, which takes only the latency."""


class WaitForSmallSum(NamedTuple):
    """Each rank waits for the latest of the small all-reduces."""


Event = Work | Finish | WaitForGradient | EnterPass | Exchange | AllReduce | StartSmallSum | WaitForSmallSum


class Stretch(NamedTuple):
    """Some consecutive steps, timed from the end of the all-reduce before them to the end of their last one.

    `per_step` is their weight in the mean step. A stretch with a weight of 0 only warms the clocks up, so that the next
    one starts with an all-reduce under way, as it would in a real run.
    """

    events: Sequence[Event]
    per_step: float


@dataclass(frozen=True)
class Timeline:
    """A job's steps on some ranks."""

    passes: Sequence[Pass]
    stretches: Sequence[Stretch]
    # This has the name and the total of each row of fakes, in the order of the rows.
    fakes: Mapping[str, int]
    # The batch is divided into consecutive groups of these sizes. A group that straddles ranks needs an exchange.
    groups: Sequence[int]
    # An exchange or a small sum takes this many seconds.
    latency: float

    @property
    def ranks(self) -> int:
        return len(self.passes[0].sample)

    def seconds(self, split: Split) -> tuple[float, list[float]]:
        """Returns the time of the mean step, and how much of it each rank works."""
        step, work = self.play(self.counts_of(split)[..., None])
        return float(step[0]), work[:, 0].tolist()

    def counts_of(self, split: Split) -> NDArray[np.int64]:
        """Returns the split as an array of [row, rank]."""
        return np.array([split.reals, *(split.fakes[name] for name in self.fakes)], np.int64)

    def split_of(self, counts: NDArray[np.int64]) -> Split:
        reals, *fakes = map(tuple, counts.tolist())
        return Split(reals, dict(zip(self.fakes, fakes, strict=True)))

    def as_measured(self, split: Split, seconds: Sequence[float], doubt: float) -> "Timeline":
        """Returns the timeline rescaled so that, under that split, each rank works for so many seconds a step.

        `doubt` says how little to trust the model's fixed costs. That fraction of each rank's time is made proportional
        to its samples, and only the rest keeps the shape that the model gives it.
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
        # For each pass, these are the seconds of a rank's whole share and of one micro-batch.
        whole, first = zip(*(each.seconds(counts[each.row]) for each in self.passes), strict=True)
        has_samples = (counts > 0).astype(np.float64)
        exchanges = self._shares_a_group(counts)
        any_exchange = exchanges.max(axis=1)
        left = list(whole)
        clocks = entered = np.zeros(counts.shape[1:])
        # Collectives run one after the other, so an exchange queues behind a gradient that is still on its way.
        link_free = last_all_reduce_ends = small_sum_ends = step = np.zeros(counts.shape[2])
        gradient_arrives: dict[str, Seconds] = {}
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
                    case WaitForGradient(of, network, ranks) if network in gradient_arrives:
                        clocks = np.maximum(
                            clocks, has_samples[self.passes[of].row] * ranks * gradient_arrives[network]
                        )
                    case EnterPass():
                        entered = clocks
                    case Exchange(of):
                        row = self.passes[of].row
                        # The exchange starts once the last rank has joined. Under a split that needs none, the factors
                        # of 0 leave all clocks as they are.
                        joined = np.maximum(entered, clocks * exchanges[row]).max(axis=0)
                        link_free = np.maximum(link_free, any_exchange[row] * joined) + any_exchange[row] * self.latency
                        clocks = np.maximum(clocks, exchanges[row] * link_free)
                    case AllReduce(network, duration):
                        link_free = gradient_arrives[network] = np.maximum(link_free, clocks.max(axis=0)) + duration
                        clocks = np.maximum(clocks, last_all_reduce_ends)
                        last_all_reduce_ends = link_free
                    case StartSmallSum():
                        link_free = small_sum_ends = np.maximum(link_free, clocks.max(axis=0)) + self.latency
                    case WaitForSmallSum():
                        clocks = np.maximum(clocks, small_sum_ends)
            step = step + per_step * (link_free - began)
        return step, np.sum([each.per_step * seconds for each, seconds in zip(self.passes, whole, strict=True)], axis=0)

    def _shares_a_group(self, counts: Counts) -> Seconds:
        """Returns 1 where a rank's range of samples begins or ends within a group, and 0 elsewhere."""
        within = np.ones(sum(self.groups) + 1, bool)
        within[np.cumsum([0, *self.groups])] = False
        stops = counts.cumsum(axis=1)
        return ((within[stops] | within[stops - counts]) & (counts > 0)).astype(np.float64)
