"""How one rank works through its range of a pass. This is pure arithmetic, and the same in every step.

The range is divided into bundles of stddev groups, which go through the discriminator's head together (see `cut.py`).
A bundle is one micro-batch where its groups fit, and is divided into several where they do not.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from training.config.recipe import Recipe
from training.config.sizes import ImageShape, group_sizes
from training.engine.phases import Phase, unit_sizes

Samples = tuple[int, ...]  # places in the global batch

# A micro-batch with no more activations than this, counting one layer of each block, is small: doubling a pass over it
# costs 0.5 GiB at most, so it is not worth any time to save memory on it.
_MAX_SMALL_ACTIVATIONS = 1 << 26


@dataclass(frozen=True)
class Bundle:
    """Stddev groups that go through the discriminator's head together.

    Their members are `before` samples of earlier ranks, this rank's own, and `after` samples of later ranks.
    """

    groups: tuple[range, ...]
    micro_batches: tuple[Samples, ...]  # the own samples, in micro-batches
    before: int
    after: int

    @property
    def members(self) -> Samples:
        return tuple(itertools.chain(*self.groups))

    @property
    def own_rows(self) -> slice:
        return slice(self.before, sum(map(len, self.groups)) - self.after)


@dataclass(frozen=True)
class Exchange:
    """This rank's part of the table with a row for each sample of each group that straddles ranks."""

    rows: int  # of the whole table; 0 when no group straddles
    start: int  # the first of this rank's rows
    leading: int  # how many of them are the first own samples of its first bundle
    trailing: int  # how many are the last own samples of that bundle

    @property
    def own_rows(self) -> int:
        return self.leading + self.trailing


@dataclass(frozen=True)
class Schedule:
    """One rank's samples in a pass, divided into bundles and micro-batches. It may have none."""

    own: range
    # The first bundle has the straddling groups, so that the ranks meet at the start of a pass and not at its end.
    bundles: tuple[Bundle, ...]
    exchange: Exchange
    # A pass that does not use the discriminator has no groups, and is simply divided into these.
    micro_batches: tuple[Samples, ...]


def make_schedule(shares: Sequence[int], rank: int, micro_batch: int, group: int) -> Schedule:
    ranges = consecutive(shares)
    own = ranges[rank]
    groups = consecutive(group_sizes(sum(shares), group))
    borders = {other.start for other in ranges}
    straddling = [group for group in groups if borders.intersection(group[1:])]
    rows = sum(map(len, straddling))
    if not own:
        return Schedule(own, bundles=(), exchange=Exchange(rows, 0, 0, 0), micro_batches=())

    # The groups that this rank shares with earlier ranks, and with later ones only.
    left = [group for group in straddling if own.start in group[1:]]
    right = [group for group in straddling if own.stop in group[1:] and group not in left]
    leading, trailing = (len(_within(own, side)) for side in (left, right))
    start = sum(sample < own.start for group in straddling for sample in group)

    inside = [group for group in groups if group[0] in own and group[-1] in own]
    packs = _packs(inside, micro_batch, first_load=leading + trailing)
    packs[0] = [*left, *packs[0], *right]

    return Schedule(
        own=own,
        bundles=tuple(_bundle(pack, own, micro_batch) for pack in packs),
        exchange=Exchange(rows, start, leading, trailing),
        micro_batches=in_micro_batches(own, micro_batch),
    )


def make_unit_schedule(shares: Sequence[int], rank: int, sizes: Sequence[int]) -> Schedule:
    """Returns the schedule of --invariant, in which each unit is a bundle and a micro-batch of its own."""
    own = consecutive(shares)[rank]
    units = [unit for unit in consecutive(sizes) if unit.start in own]
    if list(itertools.chain(*units)) != list(own):
        raise ValueError(f"The shares {list(shares)} divide one of the units, which have the sizes {list(sizes)}.")
    bundles = tuple(Bundle((unit,), (tuple(unit),), before=0, after=0) for unit in units)
    return Schedule(own, bundles, Exchange(0, 0, 0, 0), micro_batches=tuple(map(tuple, units)))


def consecutive(sizes: Sequence[int]) -> list[range]:
    """Returns ranges of those sizes that follow each other from 0."""
    return [range(*ends) for ends in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def in_micro_batches(samples: Sequence[int], micro_batch: int) -> tuple[Samples, ...]:
    """Splits samples into micro-batches. A short one comes first, since only the last is never computed twice."""
    stops = range(len(samples), 0, -micro_batch)
    return tuple(tuple(samples[max(0, stop - micro_batch) : stop]) for stop in reversed(stops))


def _packs(groups: list[range], micro_batch: int, first_load: int) -> list[list[range]]:
    """Packs as many groups as fit one micro-batch, whose graph is kept until the head has run, and so computed once."""
    packs: list[list[range]] = [[]]
    load = first_load
    for group in groups:
        if load and load + len(group) > micro_batch:
            packs.append([])
            load = 0
        packs[-1].append(group)
        load += len(group)
    return packs


def _within(own: range, groups: list[range]) -> list[int]:
    return [sample for group in groups for sample in group if sample in own]


def _bundle(groups: list[range], own: range, micro_batch: int) -> Bundle:
    before = max(0, own.start - groups[0].start)
    after = max(0, groups[-1].stop - own.stop)
    return Bundle(tuple(groups), in_micro_batches(_within(own, groups), micro_batch), before, after)


@dataclass(frozen=True)
class MicroBatchSizes:
    """How much a rank puts through the networks at once. That changes the result only by rounding."""

    micro_batch: int
    regulariser_micro_batch: int
    # Reals and fakes go through the discriminator together, in one pass of twice the size. Only a lone rank does this.
    joint: bool = False
    # Dmain makes an early start (see `trainer.py`), so the reals' activations stay in memory while Greg runs.
    early_reals: bool = False
    # Each micro-batch is one unit of --invariant, and `micro_batch` is the largest of those.
    in_units: bool = False

    def in_phase(self, phase: Phase) -> int:
        if self.in_units:
            # A phase that has half of the samples has half of them in each unit too, rounded up.
            return min(self.micro_batch, phase.samples(self.micro_batch + 1))
        return self.regulariser_micro_batch if phase.second_derivative else self.micro_batch


def choose_micro_batch_sizes(
    recipe: Recipe,
    shape: ImageShape,
    micro_batch: int,
    has_spare_memory: bool = False,
    alone: bool = True,
    invariant: bool = False,
) -> MicroBatchSizes:
    """Returns the sizes that need the least memory, or with memory to spare those that take the least time.

    In an `invariant` run the recipe alone decides them.
    """
    early_reals = has_spare_memory and not alone
    if invariant:
        unit = unit_sizes(recipe)[0]
        return MicroBatchSizes(unit, unit, early_reals=early_reals, in_units=True)
    if micro_batch * sum(map(math.prod, recipe.activations_for(shape).values())) > _MAX_SMALL_ACTIVATIONS:
        # A second derivative takes about twice the memory.
        return MicroBatchSizes(
            micro_batch, micro_batch if has_spare_memory else max(1, micro_batch // 2), early_reals=early_reals
        )
    # Small passes are joined, with two exceptions. Among several ranks the reals go first by themselves, to hide the
    # generator's all-reduce. And a rank that accumulates gradients is short of memory already.
    return MicroBatchSizes(micro_batch, micro_batch, alone and micro_batch == recipe.batch, early_reals)


def grid_micro_batch(shape: ImageShape, micro_batch: int) -> int:
    """Returns the micro-batch for the sample grid. It has hundreds of small images, which are cheap without a graph."""
    return micro_batch * (4 if shape.resolution <= 64 else 1)
