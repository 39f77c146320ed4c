import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_planner.plans.arithmetic import fastest_shares

CARDS = st.lists(st.tuples(st.integers(0, 12), st.integers(1, 9), st.integers(1, 6)), min_size=1, max_size=5)


def timer(overhead, sample, micro_batch):
    return lambda share: -(-share // micro_batch) * overhead + share * sample


@settings(max_examples=300)
@given(cards=CARDS, batch=st.integers(1, 9), ring=st.integers(0, 30), latency=st.integers(0, 4))
def test_the_plan_is_as_fast_as_the_best_of_all_splits(cards, batch, ring, latency):
    timers = [timer(*card) for card in cards]

    def exchange(count):
        return ring * (count - 1) / count + latency * (count - 1)

    def step(shares):
        times = [time(share) for time, share in zip(timers, shares, strict=True) if share]
        return max(times) + exchange(len(times))

    rests = itertools.product(range(batch), repeat=len(cards) - 1)
    best = min(step([batch - sum(rest), *rest]) for rest in rests if sum(rest) < batch)
    shares = fastest_shares(timers, batch, exchange)
    assert sum(shares) == batch and shares[0] >= 1 and step(shares) == pytest.approx(best, rel=1e-12)


def test_the_work_for_1024_cards_grows_with_the_batch_and_not_with_its_product():
    generator, calls = random.Random(0), itertools.count()

    def counting(time):
        return lambda share: time(share) + 0 * next(calls)

    timers = [counting(timer(generator.random(), 0.5 + generator.random(), 8)) for _ in range(1024)]
    assert sum(fastest_shares(timers, 8192, lambda count: 2 * (count - 1) / count)) == 8192
    assert next(calls) < 60_000
