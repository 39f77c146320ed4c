"""What the training loop does after a step. These are pure functions, and training/worker/loop.py carries them out.

Ranks that disagree about what comes next wait for each other for ever. So everything here is computed from values that
are the same on every rank: `Due` follows from the step, and `Request` and `Status` come out of a collective.

`decide` settles what follows a step, which is nearly always just the next step. If it calls for a pause, two more
things are learned during that: `revise` takes in the gradients and a callback's Stop before anything is saved, and
`confirm` checks afterwards that what the decision relied on has been saved.
"""

import enum
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

from training.config.recipe import whole_images
from training.inputs import CYCLE_STEPS, Inputs
from training.rundir.progress import Progress


class Request(enum.IntEnum):
    """What one rank asks for after a step. An all-reduce gives every rank the highest request of any."""

    NONE = 0
    # The ranks are to pause, so that rank 0 can draw a sample grid. It may do so in any other pause too.
    GRID = 1
    CHECKPOINT = 2
    # The ranks are to save and exit, so that the launcher can start others, on other cards or with a new loader.
    MOVE = 3
    # Training is to end now, while --max-time still leaves enough for the metrics.
    SCORE_AND_STOP = 4
    STOP = 5


class Outcome(enum.Enum):
    """Whether the loop goes on, or why it ends."""

    CONTINUE = enum.auto()
    MOVE = enum.auto()
    # The next step has a larger batch, so the ranks save and exit, and the launcher starts others with a new plan.
    GROW = enum.auto()
    STOP = enum.auto()
    OUT_OF_TIME = enum.auto()
    FINISH = enum.auto()

    @property
    def ends_run(self) -> bool:
        return self not in (Outcome.CONTINUE, Outcome.MOVE, Outcome.GROW)


class Due(NamedTuple):
    """What the run's schedule has at a step, whatever the ranks ask for."""

    cycle_end: bool = False
    tick: bool = False
    grid: bool = False
    snapshot: bool = False
    metrics: bool = False
    finish: bool = False
    larger_batch: bool = False


class Status(NamedTuple):
    """How things stand during a pause. A stop counts if any rank has been asked for it, and the rest is rank 0's."""

    stop_requested: bool = False
    gradients_finite: bool = True
    has_checkpoint: bool = False
    has_snapshot: bool = False
    out_of_patience: bool = False


@dataclass(frozen=True)
class Decision:
    """What every rank does before the next step."""

    due: Due
    then: Outcome
    checkpoint: bool
    score: bool
    # A checkpoint was wanted but must wait, so it is to be tried again after the next step.
    checkpoint_postponed: bool = False
    # Rank 0 has asked for a pause in which to draw a sample grid.
    timed_grid: bool = False

    @property
    def rebalance(self) -> bool:
        """Times are compared over whole cycles, which all hold the same phases. Ranks that leave need no shares."""
        return self.due.cycle_end and self.then is Outcome.CONTINUE

    @property
    def pause(self) -> bool:
        """Whether the ranks stop for a tick, a checkpoint or a grid. Otherwise the host runs ahead of the card."""
        return self.due.tick or self.checkpoint or self.timed_grid

    @property
    def snapshot(self) -> bool:
        """Ranks that move save a snapshot too, because the run may be stopped before the next ones have started."""
        return self.due.snapshot or self.then is not Outcome.CONTINUE


def what_is_due(step: int, progress: Progress, inputs: Inputs, snapshot_steps: Collection[int] | None) -> Due:
    """Returns the schedule after `step` steps. If `snapshot_steps` are given, they take the place of --snap."""
    finish = step >= inputs.recipe.steps
    is_first_tick = progress.tick == 0
    is_tick_full = progress.tick_images(step, inputs.recipe) >= whole_images(inputs.tick_kimg)
    tick = finish or is_first_tick or is_tick_full
    if snapshot_steps is None:
        snapshot = finish or (tick and progress.tick % inputs.snapshot_ticks == 0)
    else:
        snapshot = finish or step in snapshot_steps
    grid_ticks = inputs.config.img_snap
    is_grid_tick = tick and progress.tick % grid_ticks == 0 if grid_ticks else False
    return Due(
        cycle_end=step % CYCLE_STEPS == 0,
        tick=tick,
        # A snapshot comes with a grid of its own.
        grid=is_grid_tick and not snapshot,
        snapshot=snapshot,
        # The first snapshot is of networks that have learned nothing yet, and is not worth scoring.
        metrics=finish or (snapshot and not is_first_tick),
        finish=finish,
        larger_batch=0 < step == inputs.recipe.stage_at(step).step,
    )


_OUTCOMES = {
    Request.NONE: Outcome.CONTINUE,
    Request.GRID: Outcome.CONTINUE,
    Request.CHECKPOINT: Outcome.CONTINUE,
    Request.MOVE: Outcome.MOVE,
    Request.SCORE_AND_STOP: Outcome.OUT_OF_TIME,
    Request.STOP: Outcome.STOP,
}


def decide(request: Request, due: Due) -> Decision:
    """Returns what follows a step, from the ranks' highest request and the schedule."""
    then = Outcome.FINISH if due.finish else _OUTCOMES[request]
    return Decision(
        due,
        then=Outcome.GROW if due.larger_batch and not then.ends_run else then,
        checkpoint=due.snapshot or due.larger_batch or request >= Request.CHECKPOINT,
        score=due.metrics or request is Request.SCORE_AND_STOP,
        timed_grid=request is Request.GRID,
    )


def revise(decision: Decision, status: Status) -> Decision:
    """Returns the decision as it stands once the gradients have been checked and any tick has been reported."""
    if decision.then.ends_run:
        return decision
    # A callback that raises Stop at a tick ends the run at that very step.
    if status.stop_requested:
        return replace(decision, then=Outcome.STOP, checkpoint=True)
    # Checkpoints are put off while gradients are not finite, so that the last good one stays. A move needs a
    # checkpoint, so it waits too. Either the gradients recover, or the run soon ends as diverged. A larger batch
    # cannot wait, since its step is part of the recipe.
    if not status.gradients_finite and decision.then is not Outcome.GROW:
        return replace(decision, then=Outcome.CONTINUE, checkpoint=False, checkpoint_postponed=decision.checkpoint)
    return decision


def confirm(intended: Outcome, status: Status) -> Outcome:
    """Returns how a pause ends, once its files have been written, or have failed to be, and its metrics are over."""
    if status.out_of_patience:
        return Outcome.FINISH
    if intended.ends_run:
        return intended
    # A stop that came during the pause needs no further step if this one is saved. Any metrics that it has cut short
    # are computed when the run continues.
    if status.stop_requested and status.has_snapshot and status.gradients_finite:
        return Outcome.STOP
    # The next ranks start from the newest checkpoint, so a move without one of this step would lose work.
    if intended is Outcome.MOVE and status.has_checkpoint:
        return Outcome.MOVE
    return Outcome.GROW if intended is Outcome.GROW else Outcome.CONTINUE
