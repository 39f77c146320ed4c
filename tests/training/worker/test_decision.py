"""What the loop does after a step."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest

from training.config.recipe import PRESETS
from training.engine.phases import PHASES
from training.rundir.progress import Progress
from training.worker.decision import Due, Outcome, Request, Status, confirm, decide, revise, what_is_due

TICK = Due(tick=True)
SNAPSHOT = Due(tick=True, snapshot=True, metrics=True)
LAST_STEP = Due(cycle_end=True, tick=True, snapshot=True, metrics=True, finish=True)
NOT_FINITE = Status(gradients_finite=False)


def schedule(steps, snapshot_steps=None, img_snap=None):
    """Returns the steps at which each thing is due, with four steps to a tick and three ticks to a snapshot."""
    recipe, config = replace(PRESETS["demo"], batch=8, kimg=steps * 0.008), SimpleNamespace(img_snap=img_snap)
    inputs = SimpleNamespace(recipe=recipe, config=config, tick_kimg=0.032, snapshot_ticks=3)
    progress, dues = Progress(), {}
    for step in range(1, steps + 1):
        dues[step] = what_is_due(step, progress, inputs, snapshot_steps)
        if dues[step].tick:
            progress.start_tick(step)
    return {name: [step for step, due in dues.items() if getattr(due, name)] for name in Due._fields}


def work_of(decision):
    return {name for name in ("rebalance", "pause", "checkpoint", "snapshot", "score") if getattr(decision, name)}


def test_the_first_and_the_last_step_end_a_tick_with_a_snapshot_and_the_first_is_not_scored():
    assert schedule(19, img_snap=2) == {
        "cycle_end": [16],
        "tick": [1, 5, 9, 13, 17, 19],
        "grid": [9, 17],
        "snapshot": [1, 13, 19],
        "metrics": [13, 19],
        "finish": [19],
        "larger_batch": [],
    }


def test_a_run_of_one_step_is_scored():
    assert schedule(1)["metrics"] == [1]


def test_given_steps_take_the_place_of_the_regular_snapshots_even_within_a_tick():
    assert schedule(19, snapshot_steps={7})["snapshot"] == [7, 19]


def test_the_ranks_compare_their_times_over_windows_that_all_hold_the_same_phases():
    ends = schedule(69)["cycle_end"]
    assert len(ends) == 4 and all(end % phase.interval == 0 for end in ends for phase in PHASES)


@pytest.mark.parametrize(
    ("asked", "due", "work", "then"),
    [
        (Request.NONE, Due(), "", Outcome.CONTINUE),
        (Request.NONE, Due(cycle_end=True), "rebalance", Outcome.CONTINUE),
        (Request.NONE, TICK, "pause", Outcome.CONTINUE),
        (Request.NONE, SNAPSHOT, "pause checkpoint snapshot score", Outcome.CONTINUE),
        (Request.NONE, Due(snapshot=True), "pause checkpoint snapshot", Outcome.CONTINUE),
        (Request.CHECKPOINT, Due(cycle_end=True), "rebalance pause checkpoint", Outcome.CONTINUE),
        (Request.MOVE, Due(cycle_end=True), "pause checkpoint snapshot", Outcome.MOVE),
        (Request.SCORE_AND_STOP, Due(), "pause checkpoint snapshot score", Outcome.OUT_OF_TIME),
        (Request.STOP, Due(cycle_end=True), "pause checkpoint snapshot", Outcome.STOP),
        *((asked, LAST_STEP, "pause checkpoint snapshot score", Outcome.FINISH) for asked in Request),
    ],
)
def test_what_follows_a_step(asked, due, work, then):
    decision = decide(asked, due)
    assert (work_of(decision), decision.then) == (set(work.split()), then)
    assert revise(decision, Status()) == decision


@pytest.mark.parametrize("asked", [Request.NONE, Request.MOVE])
@pytest.mark.parametrize("finite", [True, False])
def test_a_stop_at_a_tick_saves_that_very_step(asked, finite):
    decision = revise(decide(asked, TICK), Status(stop_requested=True, gradients_finite=finite))
    assert (work_of(decision), decision.then) == ({"pause", "checkpoint", "snapshot"}, Outcome.STOP)


@pytest.mark.parametrize(
    ("asked", "due"), [(Request.CHECKPOINT, Due()), (Request.MOVE, Due()), (Request.NONE, SNAPSHOT)]
)
def test_gradients_that_are_not_finite_put_off_a_checkpoint_and_a_move_but_no_regular_snapshot(asked, due):
    decision = revise(decide(asked, due), NOT_FINITE)
    assert (decision.checkpoint, decision.checkpoint_postponed, decision.then) == (False, True, Outcome.CONTINUE)
    assert decision.snapshot == due.snapshot


def test_a_checkpoint_that_was_not_wanted_is_not_made_up_for():
    assert not revise(decide(Request.NONE, TICK), NOT_FINITE).checkpoint_postponed


@pytest.mark.parametrize(
    ("asked", "due"), [(Request.STOP, Due()), (Request.SCORE_AND_STOP, Due()), (Request.NONE, LAST_STEP)]
)
def test_a_run_that_ends_is_saved_and_ends_whatever_happens_in_the_pause(asked, due):
    decision = decide(asked, due)
    for status in itertools.starmap(Status, itertools.product([False, True], repeat=4)):
        assert revise(decision, status) == decision and confirm(decision.then, status) is decision.then


@pytest.mark.parametrize(
    ("intended", "status", "outcome"),
    [
        (Outcome.CONTINUE, Status(has_checkpoint=True, has_snapshot=True), Outcome.CONTINUE),
        (Outcome.MOVE, Status(has_checkpoint=True), Outcome.MOVE),
        (Outcome.MOVE, Status(has_snapshot=True), Outcome.CONTINUE),
        (Outcome.MOVE, Status(stop_requested=True, has_checkpoint=True, has_snapshot=True), Outcome.STOP),
        (Outcome.CONTINUE, Status(stop_requested=True, has_checkpoint=True, has_snapshot=True), Outcome.STOP),
        (Outcome.CONTINUE, Status(stop_requested=True, has_checkpoint=True), Outcome.CONTINUE),
        (Outcome.CONTINUE, Status(stop_requested=True, gradients_finite=False, has_snapshot=True), Outcome.CONTINUE),
    ],
)
def test_a_move_needs_a_checkpoint_and_a_late_stop_a_snapshot(intended, status, outcome):
    assert confirm(intended, status) is outcome
