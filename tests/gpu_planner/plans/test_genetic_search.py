"""The search for shares, against trying every split of a small batch."""

import itertools

import numpy as np
import pytest

from gpu_planner.plans.arithmetic import Split
from gpu_planner.plans.genetic_search import fastest_split
from gpu_planner.plans.simulator import AllReduce, Finish, Pass, Stretch, Timeline, WaitForGradient

BATCH = 8
START = Split((4, 2, 2), {"G": (4, 2, 2), "D": (4, 2, 2)})
ROWS = [row for row in itertools.product(range(BATCH + 1), repeat=3) if sum(row) == BATCH]


def timeline_of(slowness):
    """A step of G on its fakes, and of D on the reals and on its fakes, which wait for G's gradient."""
    sample, ones = np.array(slowness)[:, None], np.ones((3, 1))
    micro_batch = np.full((3, 1), 4)
    passes = [
        Pass(row, 1, work * sample, 0.5 * ones, 0 * ones, micro_batch, micro_batch, ones)
        for row, work in enumerate((3, 5, 4))
    ]
    events = [
        *(WaitForGradient(1, "D"), Finish(1), AllReduce("G", 2)),
        *(Finish(0), WaitForGradient(2, "G"), Finish(2), AllReduce("D", 2)),
    ]
    return Timeline(passes, [Stretch(events, 0), Stretch(events, 1)], {"G": BATCH, "D": BATCH}, [4, 4], 0)


@pytest.mark.parametrize("free_reals", [False, True])
@pytest.mark.parametrize("slowness", [(2.0, 1.0, 1.0), (1.0, 1.7, 3.1), (4.0, 1.0, 1.3)])
def test_it_finds_the_best_of_all_splits_in_which_every_rank_works(slowness, free_reals):
    timeline = timeline_of(slowness)
    splits = np.array(list(itertools.product(ROWS if free_reals else [START.reals], ROWS, ROWS)))
    splits = splits[splits.sum(axis=1).min(axis=1) > 0]
    best = timeline.play(splits.transpose(1, 2, 0))[0].min()

    found = fastest_split(timeline, START, free_reals)
    assert timeline.seconds(found)[0] == pytest.approx(best) and best < timeline.seconds(START)[0]
    assert free_reals or found.reals == START.reals
