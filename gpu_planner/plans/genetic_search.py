"""Searches for the split with which the simulator gives the shortest step.

There are far too many splits to try them all. Hill climbing does badly too, because only the slowest rank counts at
each wait, so most small changes leave the time exactly as it was. This is a small genetic algorithm instead:

1. Build some dozens of plausible splits, by sharing each pass according to the ranks' speeds.
2. Simulate them all at once, and keep the best as parents. The score also rewards even work, which gives the search a
   direction where the time alone is flat.
3. Make children by moving a few samples from one rank to another, and go back to 2.

The work is linear in the number of ranks. The random generator has a fixed seed, so the same timeline always gives the
same split.
"""

import functools
import itertools

import numpy as np
from numpy.typing import NDArray

from gpu_planner.plans.arithmetic import Split, fastest_shares_for_all, in_proportion_to
from gpu_planner.plans.simulator import Counts, Seconds, Timeline

_MAX_GENERATIONS = 16
# The search ends early after this many generations without an improvement.
_PATIENCE = 6
_PARENTS = 24
_CHILDREN = 384
# A generation simulates at most this many clocks, which are ranks times children. Among hundreds of ranks a single move
# gains little, so fewer children are tried there.
_MAX_CLOCKS = 1 << 14
# A split's score is its step time plus this multiple of the root mean square of the ranks' work.
_EVENNESS_WEIGHT = 0.05
# In the starting splits, each pass compensates for none, half or all of the imbalance that the earlier ones left.
_COMPENSATIONS = (0.0, 0.5, 1.0)


def fastest_split(timeline: Timeline, start: Split, free_reals: bool, thorough: bool = True) -> Split:
    """Returns a split that is no slower than `start`. The reals stay as they are, unless `free_reals` is set.

    Every rank keeps some work in every step, so that its speed can still be measured. With `thorough=False` only the
    starting splits are tried.
    """
    rows = [row for row, count in enumerate(timeline.fakes.values(), 1) if count]
    rows = [0, *rows] if free_reals else rows
    best, best_seconds = timeline.counts_of(start), np.inf
    splits = np.stack([best, *_starting_splits(timeline, best, rows)], axis=-1)
    random = np.random.default_rng(0)
    children = min(_CHILDREN, max(_PARENTS, _MAX_CLOCKS // timeline.ranks))
    last_gain = 0
    for generation in itertools.count():
        seconds, work = timeline.play(splits)
        seconds = np.where(_every_rank_works(timeline, splits), seconds, np.inf)
        if seconds.min() < best_seconds:
            best, best_seconds, last_gain = splits[..., seconds.argmin()], seconds.min(), generation
        if not thorough or generation == min(_MAX_GENERATIONS, last_gain + _PATIENCE):
            break
        score = seconds + _EVENNESS_WEIGHT * np.sqrt(np.square(work).mean(axis=0))
        # Splits with equal scores nearly always differ only by swapping two identical cards, so one of them is enough.
        parents = splits[..., np.unique(score.astype(np.float32), return_index=True)[1][:_PARENTS]]
        splits = np.concatenate([parents, _children(parents, children, rows, max(timeline.groups), random)], axis=-1)
    return timeline.split_of(best)


def fastest_in_proportion(timeline: Timeline) -> Split:
    """Returns the split that minimises the slowest rank's work, of those whose fakes are shared as the reals are."""
    batch = sum(timeline.groups)
    totals = [batch, *timeline.fakes.values()]
    shares = np.arange(batch + 1)[None]
    work = np.sum(
        [each.per_step * each.seconds(shares * totals[each.row] / batch)[0] for each in timeline.passes], axis=0
    )
    timers = [functools.partial(work.item, rank) for rank in range(timeline.ranks)]
    return in_proportion_to(fastest_shares_for_all(timers, batch), timeline.fakes)


def _every_rank_works(timeline: Timeline, splits: Counts) -> NDArray[np.bool_]:
    every_step = [each.row for each in timeline.passes if each.per_step == 1]
    return splits[every_step].sum(axis=0).min(axis=0) > 0


def _starting_splits(timeline: Timeline, start: NDArray[np.int64], rows: list[int]) -> list[NDArray[np.int64]]:
    """Returns plausible splits, made by sharing one row after the other according to speed.

    Each row is tried in single samples and in whole groups, and with each of `_COMPENSATIONS`.
    """
    # This is what one sample of each row adds to the mean step on each rank.
    cost = np.zeros(start.shape)
    for each in timeline.passes:
        cost[each.row] += each.per_step * (each.sample + each.extra + each.micro_batch / each.most)[:, 0]
    fixed = [row for row in range(len(start)) if row not in rows]
    found = [(start, (cost * start)[fixed].sum(axis=0))]
    group = max(timeline.groups)
    for row in rows:
        total = int(start[row].sum())
        units = {1, group} if total % group == 0 else {1}
        extended = {}
        # The reals come first, so they have nothing to compensate for.
        ways = _COMPENSATIONS if row else (0.0,)
        for (split, load), compensation, unit in itertools.product(found, ways, sorted(units)):
            split = split.copy()
            split[row] = unit * _level_loads(total // unit, unit * cost[row], compensation * load)
            extended[split.tobytes()] = split, load + cost[row] * split[row]
        found = list(extended.values())
    return [split for split, _ in found]


def _level_loads(total: int, cost: Seconds, load: Seconds) -> NDArray[np.int64]:
    """Shares `total` samples so that the ranks, which already have that `load`, finish as nearly together as possible.

    It finds the common finishing time as if samples could be divided, rounds the shares down, and gives what is left to
    the ranks that would finish it soonest.
    """
    order = np.argsort(load, kind="stable")
    level = ((total + np.cumsum((load / cost)[order])) / np.cumsum(1 / cost[order])).min()
    shares = np.maximum((level - load) / cost, 0).astype(np.int64)
    while (left := total - int(shares.sum())) > 0:
        ends = load + (shares + 1) * cost
        # A fast rank may finish several more samples before a slow one has finished its next.
        soonest = np.argsort(ends, kind="stable")[:left]
        shares[soonest[ends[soonest] <= (ends + cost).min()]] += 1
    return shares


def _children(parents: Counts, count: int, rows: list[int], group: int, random: np.random.Generator) -> Counts:
    """Returns copies of the parents, in each of which one rank has handed samples to another, once or more."""
    ranks = parents.shape[1]
    # Squaring favours the better parents.
    children = parents[..., (random.random(count) ** 2 * parents.shape[2]).astype(np.int64)]
    everyone = np.arange(count)
    giver = taker = random.integers(ranks, size=count)
    # Every child has one move, and may have a second and a third.
    for chance in (1.0, 0.6, 0.2):
        # One move alone often only shifts the bottleneck. So in the next move the last taker usually gives: either back
        # to the last giver, in what may be another pass, or on to a third rank.
        kind = random.random(count)
        other = random.integers(ranks, size=(2, count))
        repays = (kind < 0.4) & (giver != taker)
        giver, taker = np.where(kind < 0.7, taker, other[0]), np.where(repays, giver, other[1])
        row = random.choice(rows, count)
        held = children[row, giver, everyone]
        # Most moves are of one sample. The others are of two, of a whole group, or of any part of what the giver has.
        size = random.random(count)
        amount = np.select([size < 0.65, size < 0.8, size < 0.9], [1, 2, group], np.ceil(held * (size - 0.9) * 11))
        amount = np.minimum(amount.astype(np.int64), held) * (random.random(count) < chance)
        children[row, giver, everyone] -= amount
        children[row, taker, everyone] += amount
    return children
