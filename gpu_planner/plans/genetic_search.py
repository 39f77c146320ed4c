"""Searches for the split that makes a simulated step shortest."""

import functools
import itertools

import numpy as np
from numpy.typing import NDArray

from gpu_planner.plans.arithmetic import Split, fastest_shares_for_all, in_proportion_to
from gpu_planner.plans.simulator import Counts, Seconds, Timeline

_GENERATIONS = 16
_PATIENCE = 6  # The search ends sooner after so many generations without a gain.
_PARENTS = 24
_CHILDREN = 384
_MOST_CLOCKS = 1 << 14  # in a generation. Among hundreds of ranks one move gains little, so fewer are tried.
_EVENNESS = 0.05  # the weight of the ranks' root mean square of work, which leads the search across plateaus
# The search starts from splits in which each pass evens out none, half or all of the uneven work of the earlier ones.
_MAKING_UP = (0.0, 0.5, 1.0)


def fastest_split(timeline: Timeline, start: Split, free_reals: bool, thorough: bool = True) -> Split:
    """Returns a split that is no slower than `start`, and that has the same reals unless those are free too.

    Every rank keeps some work in every step, so that its speed can still be measured. A search that is not
    `thorough` ends with the first splits.
    """
    rows = [row for row, count in enumerate(timeline.fakes.values(), 1) if count]
    rows = [0, *rows] if free_reals else rows
    best, best_seconds = timeline.counts_of(start), np.inf
    splits = np.stack([best, *_first_splits(timeline, best, rows)], axis=-1)
    random = np.random.default_rng(0)
    children = min(_CHILDREN, max(_PARENTS, _MOST_CLOCKS // timeline.ranks))
    last_gain = 0
    for generation in itertools.count():
        seconds, work = timeline.play(splits)
        seconds = np.where(_all_work(timeline, splits), seconds, np.inf)
        if seconds.min() < best_seconds:
            best, best_seconds, last_gain = splits[..., seconds.argmin()], seconds.min(), generation
        if not thorough or generation == min(_GENERATIONS, last_gain + _PATIENCE):
            break
        # Splits with the same score nearly always differ only in which of two like cards has which share.
        score = seconds + _EVENNESS * np.sqrt(np.square(work).mean(axis=0))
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


def _all_work(timeline: Timeline, splits: Counts) -> NDArray[np.bool_]:
    every_step = [each.row for each in timeline.passes if each.per_step == 1]
    return splits[every_step].sum(axis=0).min(axis=0) > 0


def _first_splits(timeline: Timeline, start: NDArray[np.int64], rows: list[int]) -> list[NDArray[np.int64]]:
    """Shares one row after the other by speed: by samples or by whole groups, and making up for earlier rows or not."""
    cost = np.zeros(start.shape)  # of a sample, in the mean step
    for each in timeline.passes:
        cost[each.row] += each.per_step * (each.sample + each.extra + each.micro_batch / each.most)[:, 0]
    fixed = [row for row in range(len(start)) if row not in rows]
    found = [(start, (cost * start)[fixed].sum(axis=0))]
    group = max(timeline.groups)
    for row in rows:
        total = int(start[row].sum())
        units = {1, group} if total % group == 0 else {1}
        extended = {}
        ways = _MAKING_UP if row else (0.0,)  # Nothing comes before the reals.
        for (split, load), making_up, unit in itertools.product(found, ways, sorted(units)):
            split = split.copy()
            split[row] = unit * _level(total // unit, unit * cost[row], making_up * load)
            extended[split.tobytes()] = split, load + cost[row] * split[row]
        found = list(extended.values())
    return [split for split, _ in found]


def _level(total: int, cost: Seconds, load: Seconds) -> NDArray[np.int64]:
    """Shares `total` samples so that each rank's load, with the cost of its samples, ends as level as it can."""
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
    for chance in (1.0, 0.6, 0.2):
        # A further move often repays the last one in another pass, or else passes its load on.
        kind = random.random(count)
        other = random.integers(ranks, size=(2, count))
        repays = (kind < 0.4) & (giver != taker)
        giver, taker = np.where(kind < 0.7, taker, other[0]), np.where(repays, giver, other[1])
        row = random.choice(rows, count)
        held = children[row, giver, everyone]
        size = random.random(count)
        amount = np.select([size < 0.65, size < 0.8, size < 0.9], [1, 2, group], np.ceil(held * (size - 0.9) * 11))
        amount = np.minimum(amount.astype(np.int64), held) * (random.random(count) < chance)
        children[row, giver, everyone] -= amount
        children[row, taker, everyone] += amount
    return children
