"""Runs the phases of `phases.py` on one rank, so that each gradient's all-reduce overlaps with other work.

The plain way to run a phase is to compute its gradient, all-reduce it, and update the weights. The card would then be
idle for the whole all-reduce: at 1024 px that is over 100 MB, twice in a step, and often over PCIe.

But a GAN has two networks, and each phase begins with work that needs only the one that was not just trained. So a
phase only starts its all-reduce, and leaves its update pending. The losses call `flush` just before they use a network,
which waits for that network's gradient and makes the update. An ordinary step on one rank goes like this:

    phase   |           Gmain           |                   Dmain                   |   the next Gmain
    card    | G draws | D, and backward | D on the reals | G draws | D on the fakes | G draws | D, and ...
    link    |<- D's ->|                 |<---- G's ----->|                          |<- D's ->|
    update            D                                  G                                    D

Every network is updated before it is next used, so the result is exactly that of the plain way. At most one update is
pending at a time.

Every fourth step has Greg, which trains G right after Gmain has, so nothing would hide Gmain's all-reduce. A rank with
memory to spare then makes an early start: it runs Dmain's forward pass over the reals before Greg, and keeps the
activations until Dmain's turn comes. The backward pass over those reals then hides Greg's all-reduce.

The work between two collectives needs no other rank, so it can be captured as a CUDA graph: see `replay.py`.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from gpu_planner.plans.arithmetic import Split
from torch_utils.collectives import ProcessGroup, SideSums
from torch_utils.graphs import Recorder
from torch_utils.ops.adam import Average
from torch_utils.statistics import Statistics
from torch_utils.timing import Stopwatch
from torch_utils.upload import StepTable
from training.config.recipe import Recipe
from training.config.sizes import ImageShape
from training.data.labels import LabelTable
from training.engine.losses import Losses, Reals
from training.engine.optimiser import FlatAdam
from training.engine.phases import Mean, Phase, early_start, phases_of, split_of, step_at, unit_sizes
from training.engine.replay import Part, Replay
from training.engine.running_means import AdaController, ema_settings, move_means
from training.engine.schedule import MicroBatchSizes, Samples, choose_micro_batch_sizes
from training.engine.state import Networks, TrainingState, new_networks
from training.engine.summation import Gradient, InvariantSummation, Summation
from training.extension.functions import functions_on
from training.networks.numerics import Numerics


class _PendingUpdate(NamedTuple):
    phase: Phase
    gradient: Gradient
    ema: Average | None  # G_ema moves once in a step, with G's last update.
    lr_factor: float  # It belongs to the phase's own step, though the update may be made in the next.


class Trainer:
    """Runs the training steps of one rank.

    After a step, its last update and any move of ADA's p are still pending. Call `flush` before reading the state.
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
        self._ada = AdaController(state, recipe, process_group)
        self._pending: _PendingUpdate | None = None
        # For each update, its phase and some numbers that show whether its gradient was finite.
        self._witnesses: list[tuple[str, Sequence[Tensor]]] = []
        self._extension = functions_on(recipe.extension, state.pl_mean.device)
        self._labels = labels
        self._numerics = numerics
        self._replay: Replay | None = None
        # A graph always writes to the same addresses, so with graphs each network has one buffer for its gradients.
        self._graph_buffers: dict[FlatAdam, Tensor] = {}
        self.statistics = Statistics(order_free=micro_batch_sizes.in_units)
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
        self._in_units = micro_batch_sizes.in_units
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
            self._extension,
        )
        # A loss is summed over its samples. Scaling it by about 1 / micro-batch keeps 16-bit gradients from vanishing
        # or overflowing. The scale differs between ranks, so it is a power of two, which can be undone exactly.
        self._scale = 2.0 ** -round(math.log2(micro_batch_sizes.micro_batch))
        starts_early = micro_batch_sizes.early_reals and self._process_group.size > 1
        self._early_start = early_start(self.phases) if starts_early else None
        # The phase that has made its early start, and has yet to be finished.
        self._begun: Phase | None = None

    @property
    def replays(self) -> bool:
        return self._replay is not None

    def step(self, reals: Reals) -> None:
        """Runs the phases that are due in this step."""
        self._ada.move_p_if_due()
        due, early, ends_ada_interval = step_at(self.state.step, self.phases, self._early_start)
        last_of_g = [phase for phase in due if phase.network == "G"][-1]
        self.begin_step(reals, due, early.phase if early else None)
        for phase in due:
            if early and phase is early.ahead_of:
                with self.stopwatch.timing(early.phase.name):
                    self._run(_start_of(early.phase), reals)
                self._begun = early.phase
            # When ADA needs the signs, those of the earlier phases will have arrived with their gradients.
            self._ada.wants_signs_early = ends_ada_interval and phase is due[-1] and Mean.REAL_SIGN in phase.feeds
            self.run_phase(phase, reals, ema_settings(self.state, self._recipe) if phase is last_of_g else None)
        self.state.step += 1
        self._ada.interval_has_ended = ends_ada_interval

    @property
    def augments(self) -> bool:
        """Whether the discriminator may see images otherwise than they are."""
        return bool(self.state.augment_pipe or self._recipe.blur_kimg or "augment" in self._extension)

    def as_seen(self, images: Tensor, labels: Tensor | None, samples: Samples, purpose: str) -> Tensor:
        """Returns images as the discriminator would see them now. Call this between steps."""
        self._losses.begin_step()
        return self._losses.as_seen(images, labels, samples, purpose)

    def begin_step(self, reals: Reals, phases: Sequence[Phase], early: Phase | None = None) -> None:
        """Prepares the losses for the present step. With graphs, it uploads the inputs of those phases."""
        self._losses.begin_step()
        if self._replay:
            names = [phase.name for phase in phases if phase is not early]
            self._replay.begin_step(
                self.state.step, reals, [*names, _start_of(early), _rest_of(early)] if early else names
            )

    def run_phase(self, phase: Phase, reals: Reals, ema: Average | None = None) -> None:
        """Computes a phase's gradient, starts its all-reduce, and leaves its update pending."""
        with self.stopwatch.timing(phase.name, continuing=phase is self._begun):
            buffer = self._own_gradient(phase, reals)
            # If ADA wants the signs early and the loss has not sent them, they are sent now.
            if self._ada.wants_signs_early:
                self._ada.send_signs(phase, self._summation(phase).signs_in(buffer))
            gradient = self._start_sum(phase, buffer)
            # The previous update is still pending if this phase had no use for that network.
            self.flush()
            lr_factor = self._extension.lr_factor(self._recipe.kimg_at(self.state.step))
            self._pending = _PendingUpdate(phase, gradient, ema, lr_factor)

    def compute_gradient(self, phase: Phase, reals: Reals) -> Gradient:
        """Runs a phase's backward passes, and starts summing the gradient over the ranks."""
        return self._start_sum(phase, self._own_gradient(phase, reals))

    def capture_graphs(self, reals: Reals) -> None:
        """Captures the phases as CUDA graphs, which later steps replay. This changes no state, and needs no other rank.

        `reals` are any images, for checking the graphs. After a RuntimeError the trainer goes on without graphs.
        """
        self.flush()
        state = self.state
        for network, phase in {phase.network: phase for phase in self.phases}.items():
            self._graph_buffers[state.optimisers[network]] = self._summation(phase).new_buffer()
        self._losses.begin_step()
        self._losses.table = table = StepTable(state.pl_mean.device)
        try:
            self._replay = Replay(self._parts, reals, state, self._recorder, table, exact=self._in_units)
        except RuntimeError:
            self.drop_graphs()
            raise
        finally:
            self._losses.table = None

    def drop_graphs(self) -> None:
        self._replay = None
        self._graph_buffers.clear()
        self._losses.forget()

    def flush(self, only: FlatAdam | None = None) -> None:
        """Moves ADA's p if that is due, and makes the pending update once its gradient has arrived.

        With `only`, another optimiser's update stays pending.
        """
        self._ada.move_p_if_due()
        if self._pending is None:
            return
        phase, gradient, ema, lr_factor = self._pending
        optimiser = self.state.optimisers[phase.network]
        if only in (None, optimiser):
            self._pending = None
            gradient.wait()
            self._witnesses.append((phase.name, gradient.witnesses()))
            optimiser.update(gradient.values, ema, lr_factor)
            move_means(self.state, phase, self.phases, gradient.sums, self._samples(phase))
            self._ada.count_signs(phase, gradient.sums)

    def take_finite_flags(self) -> list[tuple[str, bool]]:
        """Returns each update's phase since the last call, and whether its gradient was finite. Waits for the card."""
        taken = self._witnesses
        self._witnesses = []
        return [(name, all(math.isfinite(value.item()) for value in witnesses)) for name, witnesses in taken]

    @functools.cached_property
    def _parts(self) -> dict[str, Part]:
        """The parts of a step that become graphs, in an order in which they can run.

        Each phase is one part. A phase that can start early is also there in two halves, for the steps where it does.
        """

        def part(run: Callable[[Phase, Reals], Tensor | None], phase: Phase) -> Part:
            return Part(functools.partial(run, phase), self.state.optimisers[phase.network].parameters)

        parts: dict[str, Part] = {}
        for phase in self.phases:
            if self._early_start and phase is self._early_start.ahead_of:
                early = self._early_start.phase
                parts[_start_of(early)] = part(self._run_early_start, early)
                parts[phase.name] = part(self._backward, phase)
                parts[_rest_of(early)] = part(self._backward, early)
            else:
                parts[phase.name] = part(self._backward, phase)
        return parts

    def _run(self, name: str, reals: Reals) -> Tensor | None:
        return self._replay.run(name) if self._replay else self._parts[name].run(reals)

    def _own_gradient(self, phase: Phase, reals: Reals) -> Tensor:
        """Returns this rank's part of the phase's gradient, with its `Sums` appended for the same all-reduce."""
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

    def _run_early_start(self, phase: Phase, reals: Reals) -> None:
        assert phase.begin is not None
        self._train_only(phase)
        phase.begin(self._losses)(reals)

    def _backward(self, phase: Phase, reals: Reals) -> Tensor:
        """Runs the phase's loss, and gathers the gradient and the sums into one vector."""
        self._train_only(phase)
        optimiser = self.state.optimisers[phase.network]

        def send_signs(signs: Tensor) -> None:
            # A collective splits a graph in two, which is only worth it if there is an all-reduce to start.
            if self._process_group.size > 1 and self._ada.adapts:
                self._recorder.between(lambda: self._ada.send_signs(phase, signs))

        summation = self._summation(phase)
        sums = summation.begin(send_signs)
        loss_scale = phase.loss(self._losses)(reals, sums, self._scale * phase.interval)
        # A mean that was given nothing would be pulled towards 0, and nobody would notice.
        if (unfed := set(phase.feeds) - sums.added_to) and self._losses.has_samples(phase):
            raise ValueError(f"{phase.name} is to feed {unfed.pop().value}, but its loss adds nothing to that.")
        if self._graph_buffers:
            # A rank without samples has not used the network, so the buffer may still hold its pending gradient.
            self._recorder.between(lambda: self.flush(optimiser), once=optimiser)
        return summation.end(sums, loss_scale)

    def _summation(self, phase: Phase) -> Summation:
        optimiser = self.state.optimisers[phase.network]
        # Dividing by the count over all ranks makes the all-reduce's sum the mean, whatever the shares are.
        factor = 1 / (self._scale * self._samples(phase))
        buffer = self._graph_buffers.get(optimiser)
        if not self._in_units:
            return Summation(optimiser, self.state.G.w_dim, factor, buffer)
        units = len(phase.passes) * len(unit_sizes(self._recipe, phase))
        return InvariantSummation(optimiser, self.state.G.w_dim, factor, buffer, units)

    def _samples(self, phase: Phase) -> int:
        return phase.samples(self._recipe.batch)

    def _start_sum(self, phase: Phase, buffer: Tensor) -> Gradient:
        wait = self._side_sums.before(self._process_group.start_sum(buffer))
        return self._summation(phase).gradient(buffer, wait)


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
    invariant: bool = False,
) -> Trainer:
    """Returns a Trainer: by default a lone rank that starts from fresh networks and takes the whole batch at once.

    `shares` are those of the reals. A phase's fakes are shared in the same proportions, unless `fakes` has its name.
    If the run is to be `invariant`, all shares must be of whole units.
    """
    if start is None:
        with device if device.type == "meta" else nullcontext():
            start = new_networks(recipe, shape, labels.width)
    state = start if isinstance(start, TrainingState) else TrainingState(start, recipe, device, dtype)
    process_group = process_group or ProcessGroup()
    split = split_of(recipe, shares or [recipe.batch], fakes)
    if not isinstance(micro_batch, MicroBatchSizes):
        size = micro_batch or max(row[process_group.rank] for row in (split.reals, *split.fakes.values()))
        alone = process_group.size == 1
        micro_batch = choose_micro_batch_sizes(recipe, shape, size, has_spare_memory, alone, invariant)
    return Trainer(state, recipe, labels, split, micro_batch, process_group, numerics)


def _start_of(phase: Phase) -> str:
    return f"{phase.name}'s start"


def _rest_of(phase: Phase) -> str:
    return f"{phase.name}'s rest"
