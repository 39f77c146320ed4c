"""Runs the phases of `phases.py` on one rank, so that the all-reduces overlap with work, and as CUDA graphs."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpu_planner.plans.arithmetic import Split
from torch_utils.collectives import ProcessGroup, SideSums
from torch_utils.graphs import Recorder
from torch_utils.ops.adam import Average, move_towards
from torch_utils.statistics import Statistics
from torch_utils.timing import Stopwatch
from torch_utils.upload import StepTable
from training.config.recipe import Recipe
from training.config.sizes import ImageShape
from training.data.labels import LabelTable
from training.engine.losses import Losses, Reals, Sums
from training.engine.optimiser import FlatAdam
from training.engine.phases import ADA_INTERVAL, Mean, Phase, early_start, phases_of, split_of, step_at
from training.engine.replay import Part, Replay
from training.engine.schedule import MicroBatchSizes, choose_micro_batch_sizes
from training.engine.state import Networks, TrainingState, new_networks
from training.networks.numerics import Numerics

_W_AVG_KEEP = 0.995
_PL_MEAN_KEEP = 0.99


class Gradient(NamedTuple):
    """The gradient of a phase's mean loss over the global batch, times its interval. It is complete after `wait`."""

    values: Tensor
    sums: Sums
    wait: Callable[[], None]


class _Signs(NamedTuple):
    """A phase's sum of the real logits' signs, which travels ahead of its gradient. It is complete after `wait`."""

    phase: Phase
    total: Tensor
    wait: Callable[[], None]


class Trainer:
    """Runs the training steps of one rank.

    A phase's update waits until its network is next needed, so that work on the other one hides the all-reduce.
    ADA's move likewise waits for the next step. Call `flush` before reading the training state.

    The host needs ADA's p before it can launch a step, and so the last step's signs from all ranks. They are summed by
    themselves as soon as the reals have been judged, so that no rank waits for another's fakes.
    """

    def __init__(
        self,
        state: TrainingState,
        recipe: Recipe,
        labels: LabelTable,
        split: Split,
        micro_batch_sizes: MicroBatchSizes,
        process_group: ProcessGroup,
        numerics: Numerics,
    ) -> None:
        self.state = state
        self.phases = phases_of(recipe)
        self._recipe = recipe
        self._process_group = process_group
        self._side_sums = SideSums(process_group)
        self._pending: tuple[Phase, Gradient, Average | None] | None = None  # the update that has yet to be made
        # Each gradient's phase and largest magnitude, which unlike a sum is the same on any card.
        self._largest: list[tuple[str, Tensor]] = []
        self._wants_signs = False  # ADA will need the signs of the phase that is running before its update is made.
        self._signs: _Signs | None = None  # Those signs are on their way.
        self._p_is_due = False  # A step has ended after which ADA has yet to move p.
        self._counted: Phase | None = None  # ADA has used this phase's signs, and its update is still pending.
        self._labels = labels
        self._numerics = numerics
        self._replay: Replay | None = None
        self._buffers: dict[FlatAdam, Tensor] = {}  # where graphs leave the gradients
        self.statistics = Statistics()
        self.stopwatch = Stopwatch(state.pl_mean.device)
        self._divide(split, micro_batch_sizes)

    def reshare(self, split: Split, micro_batch_sizes: MicroBatchSizes) -> None:
        """Divides the passes anew, between two steps. All ranks call this together. Any graphs are dropped."""
        self.flush()
        self.drop_graphs()
        vars(self).pop("_parts", None)
        self._divide(split, micro_batch_sizes)

    def _divide(self, split: Split, micro_batch_sizes: MicroBatchSizes) -> None:
        self._recorder = Recorder()
        self._losses = Losses(
            self.state,
            self._recipe,
            self._labels,
            split,
            micro_batch_sizes,
            self._process_group,
            self._side_sums,
            self._recorder,
            self._numerics,
            self.flush,
            self.statistics,
        )
        # Backward passes start near 1 / micro-batch, so that 16-bit gradients neither vanish nor overflow.
        # A power of two changes no bits otherwise.
        self._scale = 2.0 ** -round(math.log2(micro_batch_sizes.micro_batch))
        starts_early = micro_batch_sizes.early_reals and self._process_group.size > 1
        self._early_start = early_start(self.phases) if starts_early else None
        self._begun: Phase | None = None  # Its first forward pass has been run.

    @property
    def replays(self) -> bool:
        return self._replay is not None

    def step(self, reals: Reals) -> None:
        self._adjust_augmentation()
        due, early, moves_p = step_at(self.state.step, self.phases, self._early_start)
        last_of_g = [phase for phase in due if phase.network == "G"][-1]
        self.begin_step(reals, due, early.phase if early else None)
        for phase in due:
            if early and phase is early.ahead_of:
                with self.stopwatch.timing(early.phase.name):
                    self._run(_start_of(early.phase), reals)
                self._begun = early.phase
            # The last phase's update is still pending when ADA needs its signs. Those of earlier phases have arrived.
            for_ada = moves_p and phase is due[-1] and Mean.REAL_SIGN in phase.feeds
            self.run_phase(phase, reals, self._ema() if phase is last_of_g else None, for_ada)
        self.state.step += 1
        self._p_is_due = moves_p

    def begin_step(self, reals: Reals, phases: Sequence[Phase], early: Phase | None = None) -> None:
        """Uploads what those phases' graphs read, if there are graphs."""
        self._losses.begin_step()
        if self._replay:
            names = [phase.name for phase in phases if phase is not early]
            self._replay.begin_step(
                self.state.step, reals, [*names, _start_of(early), _rest_of(early)] if early else names
            )

    def run_phase(self, phase: Phase, reals: Reals, average: Average | None = None, for_ada: bool = False) -> None:
        with self.stopwatch.timing(phase.name, continuing=phase is self._begun):
            self._wants_signs = for_ada
            buffer = self._own_gradient(phase, reals)
            self._send_signs(phase, Sums(buffer)[Mean.REAL_SIGN])  # unless the loss has sent them
            gradient = self._start_sum(phase, buffer)
            self.flush()
            self._pending = phase, gradient, average

    def find_gradient(self, phase: Phase, reals: Reals) -> Gradient:
        """Runs a phase's backward passes, and starts summing the gradient over the ranks."""
        return self._start_sum(phase, self._own_gradient(phase, reals))

    def record(self, reals: Reals) -> None:
        """Captures the phases as CUDA graphs, which later steps replay. This changes no state, and needs no other rank.

        `reals` are any images, for checking the graphs. After a RuntimeError the trainer goes on without graphs.
        """
        self.flush()
        state = self.state
        for optimiser in state.optimisers.values():
            self._buffers[optimiser] = optimiser.weights.new_empty(len(optimiser.weights) + len(Sums.zeros(state)))
        self._losses.begin_step()
        self._losses.table = table = StepTable(state.pl_mean.device)
        try:
            self._replay = Replay(self._parts, reals, state, self._recorder, table)
        except RuntimeError:
            self.drop_graphs()
            raise
        finally:
            self._losses.table = None

    def drop_graphs(self) -> None:
        self._replay = None
        self._buffers.clear()
        self._losses.forget()

    def flush(self, only: FlatAdam | None = None) -> None:
        """Applies the pending update, if there is one. With `only`, it must be for that optimiser."""
        self._adjust_augmentation()
        if self._pending is None:
            return
        phase, gradient, average = self._pending
        optimiser = self.state.optimisers[phase.network]
        if only in (None, optimiser):
            self._pending = None
            gradient.wait()
            self._largest.append((phase.name, torch.linalg.vector_norm(gradient.values, math.inf)))
            optimiser.update(gradient.values, average)
            self._follow(phase, gradient.sums)

    def take_finiteness(self) -> list[tuple[str, bool]]:
        """Returns each update's phase since the last call, and whether its gradient was finite. Waits for the card."""
        taken = self._largest
        self._largest = []
        return [(name, math.isfinite(largest.item())) for name, largest in taken]

    @functools.cached_property
    def _parts(self) -> dict[str, Part]:
        """All of a step's work that needs no other rank, in parts, and in an order in which they can run."""
        parts: dict[str, Part] = {}
        for phase in self.phases:
            if self._early_start and phase is self._early_start.ahead_of:
                early = self._early_start.phase
                parts[_start_of(early)] = functools.partial(self._begin, early)
                parts[phase.name] = functools.partial(self._backward, phase)
                parts[_rest_of(early)] = functools.partial(self._backward, early)
            else:
                parts[phase.name] = functools.partial(self._backward, phase)
        return parts

    def _run(self, name: str, reals: Reals) -> Tensor | None:
        return self._replay.run(name) if self._replay else self._parts[name](reals)

    def _own_gradient(self, phase: Phase, reals: Reals) -> Tensor:
        """Returns this rank's part of the phase's gradient, with its `Sums` behind it for the same all-reduce."""
        if phase is self._begun:
            self._begun = None
            buffer = self._run(_rest_of(phase), reals)
        else:
            buffer = self._run(phase.name, reals) if self._replay else self._backward(phase, reals)
        assert buffer is not None
        return buffer

    def _train_only(self, phase: Phase) -> None:
        for network, optimiser in self.state.optimisers.items():
            for parameter in optimiser.parameters:
                parameter.requires_grad_(network == phase.network and parameter not in self.state.frozen)

    def _begin(self, phase: Phase, reals: Reals) -> None:
        assert phase.begin is not None
        self._train_only(phase)
        phase.begin(self._losses)(reals)

    def _backward(self, phase: Phase, reals: Reals) -> Tensor:
        self._train_only(phase)
        optimiser = self.state.optimisers[phase.network]

        def send_signs(signs: Tensor) -> None:
            if self._process_group.size > 1 and self._adapts:  # Otherwise there is no reason to cut a graph here.
                self._recorder.between(lambda: self._send_signs(phase, signs))

        sums = Sums(Sums.zeros(self.state), send_signs)
        loss_scale = phase.loss(self._losses)(reals, sums, self._scale * phase.interval)
        # A mean that was given nothing would be pulled towards 0, and nobody would notice.
        if (starved := set(phase.feeds) - sums.added_to) and self._losses.has_samples(phase.name):
            raise ValueError(f"{phase.name} is to feed {starved.pop().value}, but its loss adds nothing to that.")
        if self._buffers:  # The pending update may still need the buffer, if this rank had no samples in the phase.
            self._recorder.between(lambda: self.flush(optimiser), once=optimiser)
        buffer = optimiser.take_gradient(sums.values, self._buffers.get(optimiser))
        factor = 1 / (self._scale * self._samples(phase))
        buffer[: -len(sums.values)].mul_(factor if loss_scale is None else factor / loss_scale)
        return buffer

    def _samples(self, phase: Phase) -> int:
        return phase.samples(self._recipe.batch)

    def _start_sum(self, phase: Phase, buffer: Tensor) -> Gradient:
        size = len(self.state.optimisers[phase.network].weights)
        wait = self._side_sums.before(self._process_group.start_sum(buffer))
        return Gradient(buffer[:size], Sums(buffer[size:]), wait)

    def _send_signs(self, phase: Phase, signs: Tensor) -> None:
        if self._wants_signs:
            self._wants_signs = False
            total = signs.reshape(1).clone()
            self._signs = _Signs(phase, total, self._process_group.start_sum(total) if self._adapts else lambda: None)

    @property
    def _adapts(self) -> bool:
        return bool(self.state.augment_pipe) and self._recipe.ada_target is not None

    def _follow(self, phase: Phase, sums: Sums) -> None:
        """Moves the running means that the phase feeds, using sums over the global batch."""
        state = self.state
        samples = self._samples(phase)
        if Mean.W_AVG in phase.feeds:
            _move_if_finite(state.G.mapping.w_avg, sums[Mean.W_AVG] * (1 / samples), _W_AVG_KEEP)
            # This is the only buffer of G_ema that changes. One copy a step will do, after the last move.
            later = self.phases[self.phases.index(phase) + 1 :]
            if not any(Mean.W_AVG in other.feeds and other.interval == 1 for other in later):
                state.G_ema.mapping.w_avg.copy_(state.G.mapping.w_avg)
        if Mean.PL_MEAN in phase.feeds:
            _move_if_finite(state.pl_mean, sums[Mean.PL_MEAN] * (1 / samples), _PL_MEAN_KEEP)
        if self._counted is phase:  # Its signs were summed early and ADA has used them, so they must not count again.
            self._counted = None
        elif Mean.REAL_SIGN in phase.feeds:
            state.sign_sum += sums[Mean.REAL_SIGN]
            state.sign_count += samples

    def _ema(self) -> Average:
        recipe = self._recipe
        half_life = recipe.ema_kimg * 1000
        if (
            ramp := recipe.ema_ramp
        ) is not None:  # `ramp * images_at(step)` would round otherwise than stored runs did.
            half_life = min(half_life, ramp * self.state.step * recipe.batch + ramp * recipe.image_offset)
        return Average(self.state.ema_weights, 0.5 ** (recipe.batch / max(half_life, 1e-8)))

    def _adjust_augmentation(self) -> None:
        """Moves ADA's p, if that is due. This reads from the card, since the host draws the augmentations."""
        if not self._p_is_due:
            return
        self._p_is_due = False
        state = self.state
        recipe = self._recipe
        signs, self._signs = self._signs, None
        self._counted = signs and signs.phase
        if state.augment_pipe and recipe.ada_target is not None:
            total, count = state.sign_sum, state.sign_count
            if signs:
                signs.wait()
                total, count = total + signs.total, count + self._samples(signs.phase)
            direction = np.sign(float(total) / count - recipe.ada_target)
            state.augment_pipe.p.add_(direction * ADA_INTERVAL * recipe.batch / (recipe.ada_kimg * 1000)).clamp_(0, 1)
        state.sign_sum.zero_()
        state.sign_count = 0


def build_trainer(
    recipe: Recipe,
    shape: ImageShape,
    labels: LabelTable,
    *,
    device: torch.device,
    numerics: Numerics,
    dtype: torch.dtype = torch.float32,
    start: Networks | TrainingState | None = None,
    process_group: ProcessGroup | None = None,
    shares: Sequence[int] | None = None,
    fakes: Mapping[str, Sequence[int]] | None = None,
    micro_batch: int | MicroBatchSizes | None = None,
    has_spare_memory: bool = False,
) -> Trainer:
    """Returns a Trainer: by default a lone rank that starts from fresh networks and takes the whole batch at once.

    `shares` are those of the reals. A phase's fakes are shared in the same proportions, unless `fakes` has its name.
    """
    if start is None:
        with device if device.type == "meta" else nullcontext():
            start = new_networks(recipe, shape, labels.width)
    state = start if isinstance(start, TrainingState) else TrainingState(start, recipe, device, dtype)
    process_group = process_group or ProcessGroup()
    split = split_of(recipe, shares or [recipe.batch], fakes)
    if not isinstance(micro_batch, MicroBatchSizes):
        size = micro_batch or max(row[process_group.rank] for row in (split.reals, *split.fakes.values()))
        micro_batch = choose_micro_batch_sizes(recipe, shape, size, has_spare_memory, alone=process_group.size == 1)
    return Trainer(state, recipe, labels, split, micro_batch, process_group, numerics)


def _start_of(phase: Phase) -> str:
    return f"{phase.name}'s start"


def _rest_of(phase: Phase) -> str:
    return f"{phase.name}'s rest"


def _move_if_finite(average: Tensor, target: Tensor, keep: float) -> None:
    """Moves a running mean only where the target is finite, so that one 16-bit overflow cannot spoil it for good."""
    move_towards(average, torch.where(target.isfinite(), target, average), keep)
