"""The Rebalancer, against cards whose true times differ from its model of them."""

import itertools
import random

import numpy as np
import pytest

from gpu_planner.plans.arithmetic import Split
from gpu_planner.plans.rebalancer import Rebalancer
from gpu_planner.plans.simulator import AllReduce, Finish, Pass, Stretch, Timeline

BATCH = 48


def model(share):
    return 2 + share


def timeline_of(model, cards, rows=(0,)):
    """A step of one pass for each of those rows of shares, each as long as the model says, and then an all-reduce."""
    ones = np.ones((cards, 1))
    costs = (model(1) - model(0)) * ones, model(0) * ones, 0 * ones, BATCH * ones, BATCH * ones, ones
    events = [*map(Finish, range(len(rows))), AllReduce("all", 0)]
    fakes = {"fakes": BATCH} if 1 in rows else {}
    return Timeline([Pass(row, 1, *costs) for row in rows], [Stretch(events, 1)], fakes, [1] * BATCH, 0)


def simulate(true_times, windows, noise=0.0, cost=0.0, seed=0, model=model):
    """`true_times(window)` gives the cards' true timers. Returns the shares in each window."""
    generator = random.Random(seed)
    shares = [BATCH // len(true_times(0))] * len(true_times(0))
    rebalancer = Rebalancer(
        timeline_of(model, len(shares)), Split(tuple(shares), {}), free_reals=True, free_fakes=False
    )
    history, extra = [], 0
    for window in range(windows):
        history.append(shares)
        pairs = zip(true_times(window), shares, strict=True)
        seconds = [extra + timer(share) * generator.lognormvariate(0, noise) for timer, share in pairs]
        extra = 0
        if move := rebalancer.observe(seconds):
            rebalancer.applied(move.split)
            shares, extra = list(move.split.reals), cost
    return history


def slowed(factor, timer=model):
    return lambda share: factor * timer(share)


def moves(history):
    return sum(before != after for before, after in itertools.pairwise(history))


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("truth", [model, lambda share: share, lambda share: 5 + share])
def test_it_follows_a_drop_to_a_third_within_five_windows_and_returns(truth, seed):
    slow = slowed(3, truth)
    history = simulate(lambda window: [truth, slow if 10 <= window < 40 else truth], 70, noise=0.03, seed=seed)
    best = min(max(truth(BATCH - share), slow(share)) for share in range(1, BATCH))
    assert all(best >= 0.9 * max(truth(first), slow(second)) for first, second in history[15:40])
    assert history[9] == [24, 24] and all(0.9 * max(map(truth, shares)) <= truth(24) for shares in history[50:])
    for stretch, way in ((history[:40], -1), (history[40:], 1)):  # Noise may take it a little too far, but no more.
        steps = [way * (after[1] - before[1]) for before, after in itertools.pairwise(stretch)]
        assert moves(stretch) <= 3 and sum(step for step in steps if step < 0) >= -2


@pytest.mark.parametrize("cards", [2, 8])
def test_noise_moves_nothing_and_nor_does_a_brief_stall(cards):
    def times(window):
        return [slowed(4 if window % 20 > 17 else 1), *[model] * (cards - 1)]

    assert moves(simulate(times, 1000, noise=0.02)) == 0


def test_a_wrong_model_cannot_keep_it_swinging():
    def cliff(share):  # Any share that the model expects to be better is much worse.
        return model(share) * (3 if share > 20 else 0.4)

    history = simulate(lambda window: [cliff, model], 4000)
    assert 2 <= moves(history) <= 12


def test_dear_moves_are_made_only_when_they_have_paid():
    def times(window):
        return [model, slowed(1.5 if window // 12 % 2 else 1)]

    assert moves(simulate(times, 240)) >= 19 and moves(simulate(times, 240, cost=1000)) == 1


def test_a_move_that_overshoots_teaches_it_not_to_do_so_again():
    history = simulate(lambda window: [model, slowed(3) if 10 <= window < 40 else model], 70, model=lambda n: 500 + n)
    shares = [second for _, second in history]
    assert min(shares) == 1 and max(shares[15:40]) <= 11 and shares[39] >= 8 and 22 <= max(shares[40:]) <= 24


@pytest.mark.parametrize("free_reals", [False, True])
def test_the_fakes_follow_a_slow_card_and_the_reals_stay_unless_they_are_free_too(free_reals):
    split = Split((24, 24), {"fakes": (24, 24)})
    rebalancer = Rebalancer(timeline_of(lambda share: share, 2, rows=(0, 1)), split, free_reals, free_fakes=True)
    loads = []
    for slowness in [1] * 10 + [2] * 10 + [5] * 10 + [1] * 10:
        first, second = (split.reals[card] + split.fakes["fakes"][card] for card in (0, 1))
        loads.append(second)
        if move := rebalancer.observe([first, slowness * second]):
            rebalancer.applied(split := move.split)
        assert free_reals or split.reals == (24, 24)
    assert loads[9::10] == [48, 32, 16 if free_reals else 24, 48] and moves(loads) <= 4
