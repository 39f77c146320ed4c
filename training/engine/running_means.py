"""The state that is updated without gradients: w_avg, pl_mean, ADA's probability p, and the moving average G_ema.

The first three follow means over the global batch. A loss adds its own samples' values to `Sums`, the all-reduce of the
phase's gradient sums those over the ranks too, and every rank then makes the same move.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torch_utils.collectives import ProcessGroup
from torch_utils.ops.adam import Average, move_towards
from training.config.recipe import Recipe
from training.engine.phases import ADA_INTERVAL, Mean, Phase
from training.engine.state import TrainingState

# Each move keeps this much of the old value.
_W_AVG_DECAY = 0.995
_PL_MEAN_DECAY = 0.99

# Where each mean's sum lies in the vector of `Sums`. w_avg is a vector, and the others are single numbers.
PLACES: dict[Mean, slice | int] = {Mean.W_AVG: slice(-2), Mean.PL_MEAN: -2, Mean.REAL_SIGN: -1}


class Sums:
    """What a phase sums over its samples for the running means, as one vector that travels behind its gradient."""

    def __init__(self, values: Tensor, send_signs: Callable[[Tensor], None] = lambda signs: None) -> None:
        self.values = values
        self._send_signs = send_signs
        self.added_to: set[Mean] = set()

    def __getitem__(self, mean: Mean) -> Tensor:
        return self.values[PLACES[mean]]

    def add(self, mean: Mean, total: Tensor) -> None:
        self[mean].add_(total.detach())
        self.added_to.add(mean)

    def signs_complete(self) -> None:
        """Says that no more signs will be added, so that ADA may sum them early. Every rank must call it, or none."""
        self._send_signs(self[Mean.REAL_SIGN])

    def unit_complete(self, loss_scale: Tensor | None = None) -> None:
        """A loss calls this whenever a bundle's gradient is complete, or in a pass without D a micro-batch's.

        Under --invariant that is one unit, whose gradient now moves into the fixed-point sum. Usually it does nothing.
        """

    @staticmethod
    def size(w_dim: int) -> int:
        return w_dim + 2


def move_means(state: TrainingState, phase: Phase, phases: Sequence[Phase], sums: Sums, samples: int) -> None:
    """Moves w_avg and pl_mean, if `phase` feeds them. `sums` are over the phase's `samples` on all ranks."""
    if Mean.W_AVG in phase.feeds:
        _move_if_finite(state.G.mapping.w_avg, sums[Mean.W_AVG] * (1 / samples), _W_AVG_DECAY)
        # G_ema has a copy of w_avg. Copying is skipped if a later phase of this step is sure to move w_avg again.
        later = phases[phases.index(phase) + 1 :]
        if not any(Mean.W_AVG in other.feeds and other.interval == 1 for other in later):
            state.G_ema.mapping.w_avg.copy_(state.G.mapping.w_avg)
    if Mean.PL_MEAN in phase.feeds:
        _move_if_finite(state.pl_mean, sums[Mean.PL_MEAN] * (1 / samples), _PL_MEAN_DECAY)


def ema_settings(state: TrainingState, recipe: Recipe) -> Average:
    """Returns how G_ema follows G in the present step. Adam's kernel makes that move along with G's update."""
    half_life = recipe.ema_kimg * 1000
    if (ramp := recipe.ema_ramp) is not None:
        # This is `ramp * images_at(step)`, multiplied out in the order that stored runs need to reproduce bit for bit.
        half_life = min(half_life, ramp * state.step * recipe.batch + ramp * recipe.image_offset)
    return Average(state.ema_weights, 0.5 ** (recipe.batch / max(half_life, 1e-8)))


class _EarlySigns(NamedTuple):
    """A phase's sum of the real logits' signs, which is all-reduced by itself. It is complete after `wait`."""

    phase: Phase
    total: Tensor
    wait: Callable[[], None]


class AdaController:
    """Moves the augmentation's probability p, so that the mean sign of the real logits approaches its target.

    The host draws the augmentations, so after an interval it must read the signs from the card before it can launch
    the next step. Usually a phase's signs arrive with its gradient. For the interval's last phase that would be too
    late: the host would sit idle until every rank had finished its fakes and the whole gradient had travelled. So that
    phase's signs get a tiny all-reduce of their own, which starts as soon as the reals have been through D.
    """

    def __init__(self, state: TrainingState, recipe: Recipe, process_group: ProcessGroup) -> None:
        self._state = state
        self._recipe = recipe
        self._process_group = process_group
        # The trainer sets this before an interval's last phase.
        self.wants_signs_early = False
        # The trainer sets this after an interval's last step.
        self.interval_has_ended = False
        self._early_signs: _EarlySigns | None = None
        self._already_counted: Phase | None = None

    @property
    def adapts(self) -> bool:
        return bool(self._state.augment_pipe) and self._recipe.ada_target is not None

    def send_signs(self, phase: Phase, signs: Tensor) -> None:
        """Starts the all-reduce of this rank's sum of signs, if they are wanted early and have not been sent yet."""
        if self.wants_signs_early:
            self.wants_signs_early = False
            total = signs.reshape(1).clone()
            wait = self._process_group.start_sum(total) if self.adapts else lambda: None
            self._early_signs = _EarlySigns(phase, total, wait)

    def count_signs(self, phase: Phase, sums: Sums) -> None:
        """Counts the signs that have arrived with a phase's gradient."""
        if self._already_counted is phase:
            # This phase's signs were all-reduced early and ADA has used them, so do not count them again.
            self._already_counted = None
        elif Mean.REAL_SIGN in phase.feeds:
            self._state.sign_sum += sums[Mean.REAL_SIGN]
            self._state.sign_count += phase.samples(self._recipe.batch)

    def move_p_if_due(self) -> None:
        """Moves p if an interval has ended, and begins the next. This reads one number from the card."""
        if not self.interval_has_ended:
            return
        self.interval_has_ended = False
        state = self._state
        recipe = self._recipe
        early, self._early_signs = self._early_signs, None
        self._already_counted = early.phase if early else None
        if state.augment_pipe and recipe.ada_target is not None:
            total, count = state.sign_sum, state.sign_count
            if early:
                early.wait()
                total, count = total + early.total, count + early.phase.samples(recipe.batch)
            direction = np.sign(float(total) / count - recipe.ada_target)
            move = direction * ADA_INTERVAL * recipe.batch / (recipe.ada_kimg * 1000)
            state.augment_pipe.p.add_(move).clamp_(0, recipe.max_p)
        state.sign_sum.zero_()
        state.sign_count = 0


def _move_if_finite(average: Tensor, target: Tensor, decay: float) -> None:
    """Moves a running mean only where the target is finite, so that one 16-bit overflow cannot spoil it for good."""
    move_towards(average, torch.where(target.isfinite(), target, average), decay)
