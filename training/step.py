"""One training step, on one rank."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from torch_utils.collectives import Team
from training.data.labels import LabelTable
from training.losses import Losses, Reals, Sums
from training.networks.numerics import Numerics
from training.optimiser import FlatAdam, move_towards
from training.recipe import Recipe
from training.schedule import make_schedule
from training.state import D_REG_INTERVAL, G_REG_INTERVAL, State
from training.timing import Stopwatch

_ADA_INTERVAL = 4
_W_AVG_KEEP = 0.995
_PL_MEAN_KEEP = 0.99


@dataclass(frozen=True)
class Phase:
    name: str
    interval: int
    samples: int  # over all ranks
    optimiser: FlatAdam
    backward: Callable[[Reals, Sums, float], None]


class Trainer:
    def __init__(
        self,
        state: State,
        recipe: Recipe,
        labels: LabelTable,
        shares: Sequence[int],
        micro_batch: int,
        team: Team,
        numerics: Numerics,
    ) -> None:
        self.state, self._recipe, self._team = state, recipe, team
        schedule = make_schedule(shares, team.rank, micro_batch, recipe.group)
        losses = Losses(state, recipe, labels, schedule, team, numerics)
        self.statistics, self.stopwatch = losses.statistics, Stopwatch(state.pl_mean.device)
        # Backward passes start near 1 / micro-batch, so that 16-bit gradients neither vanish nor overflow.
        # A power of two changes no bits otherwise.
        self._scale = 2.0 ** -round(math.log2(micro_batch))
        phases = (
            (1, Phase("Gmain", 1, recipe.batch, state.g_optimiser, losses.g_main)),
            (
                recipe.pl_weight,
                Phase("Greg", G_REG_INTERVAL, schedule.path_length_batch, state.g_optimiser, losses.g_reg),
            ),
            (1, Phase("Dmain", 1, recipe.batch, state.d_optimiser, losses.d_main)),
            (recipe.gamma, Phase("Dreg", D_REG_INTERVAL, recipe.batch, state.d_optimiser, losses.d_reg)),
        )
        self.phases = [phase for weight, phase in phases if weight]

    def step(self, reals: Reals) -> None:
        for phase in self.phases:
            if self.state.step % phase.interval == 0:
                with self.stopwatch.timing(phase.name):
                    sums = self.find_gradient(phase, reals)
                    phase.optimiser.update()
                    self._follow(phase, sums)
        self._average_generator()
        self.state.step += 1
        if self.state.step % _ADA_INTERVAL == 0:
            self._adjust_augmentation()

    def find_gradient(self, phase: Phase, reals: Reals) -> Sums:
        """Leave the gradient of the phase's mean loss over the global batch, times its interval, in `.grad`."""
        for optimiser in (self.state.g_optimiser, self.state.d_optimiser):
            for parameter in optimiser.parameters:
                parameter.requires_grad_(optimiser is phase.optimiser)
        phase.optimiser.buffer.zero_()
        sums = Sums(phase.optimiser.passengers)
        phase.backward(reals, sums, self._scale * phase.interval)
        phase.optimiser.gradient.mul_(1 / (self._scale * phase.samples))
        self._team.sum_(phase.optimiser.buffer)
        return sums

    def _follow(self, phase: Phase, sums: Sums) -> None:
        """Move the running means, from sums over the global batch."""
        if phase.name != "Dreg":
            _move_if_finite(self.state.G.mapping.w_avg, sums.w * (1 / phase.samples), _W_AVG_KEEP)
        if phase.name == "Greg":
            _move_if_finite(self.state.pl_mean, sums.length * (1 / phase.samples), _PL_MEAN_KEEP)
        if phase.optimiser is self.state.d_optimiser:
            self.state.sign_sum += sums.real_sign
            self.state.sign_count += phase.samples

    def _average_generator(self) -> None:
        state, recipe = self.state, self._recipe
        half_life = recipe.ema_kimg * 1000
        if recipe.ema_ramp is not None:
            half_life = min(half_life, recipe.ema_ramp * state.step * recipe.batch)
        move_towards(state.ema_weights, state.g_optimiser.weights, 0.5 ** (recipe.batch / max(half_life, 1e-8)))
        state.G_ema.mapping.w_avg.copy_(state.G.mapping.w_avg)  # the only buffer that changes

    def _adjust_augmentation(self) -> None:
        state, recipe = self.state, self._recipe
        if state.augment_pipe and recipe.ada_target is not None:
            direction = np.sign(float(state.sign_sum) / state.sign_count - recipe.ada_target)
            state.augment_pipe.p.add_(direction * _ADA_INTERVAL * recipe.batch / (recipe.ada_kimg * 1000)).clamp_(0, 1)
        state.sign_sum.zero_()
        state.sign_count = 0


def _move_if_finite(average: Tensor, target: Tensor, keep: float) -> None:
    """One 16-bit overflow must not spoil a running mean for good."""
    move_towards(average, torch.where(target.isfinite(), target, average), keep)
