"""Estimates how long a training step takes, from the sizes of the layers and without torch.

`card_cost` prices the step's launches with the cost model, for a card that has not been timed. A trial's measurements
replace that estimate.

`step_timeline` takes such costs for several ranks, and lists the step's work and waits as events for gpu_planner's
simulator. The events must follow the order in which `Trainer` works. A test holds the two together.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from dnnlib.cost_model import CostModel
from gpu_planner.cards.card import Capability, Hardware
from gpu_planner.cards.links import Link
from gpu_planner.plans import simulator
from gpu_planner.plans.simulator import (
    AllReduce,
    EnterPass,
    Event,
    Exchange,
    Finish,
    StartSmallSum,
    Stretch,
    Timeline,
    WaitForGradient,
    WaitForSmallSum,
    Work,
)
from training.config.recipe import Recipe
from training.config.run_config import ComputeSettings
from training.config.sizes import ImageShape, group_sizes
from training.engine.phases import ADA_INTERVAL, Mean, Pass, Phase, Step, early_start, fake_counts, phases_of, step_at
from training.engine.schedule import MicroBatchSizes
from training.inputs import CYCLE_STEPS
from training.planning.step_work import step_work

# The step is priced at these two micro-batch sizes, and the line through them gives its cost at any other.
_PRICED_SIZES = 4, 16

# The host takes this long to launch a micro-batch's kernels, for each resolution of the networks. It ranges from 12 ms
# on a recent CPU to 27 ms.
_HOST_SECONDS = 0.015
_HOST_SECONDS_WITH_GRAPHS = 0.001

# A sample takes this fraction longer if the generator and the discriminator's trunk must run over it twice, as they do
# when a stddev group does not fit in one micro-batch.
RECOMPUTE_OVERHEAD = 0.3


class StepCost(NamedTuple):
    """What a device needs for the mean step, in which a phase that runs every n-th step counts 1/n."""

    # The device takes `sample` seconds for each sample, and `micro_batch` seconds more for each micro-batch.
    sample: float
    micro_batch: float
    # The host takes this long to launch a micro-batch, which overlaps with the card's work.
    host: float = 0
    # This fraction of `sample` is spent in the generator.
    in_g: float = 0.3

    def at_speed(self, speed: float) -> "StepCost":
        return StepCost(self.sample / speed, self.micro_batch / speed, self.host / speed, self.in_g)


def card_cost(
    recipe: Recipe, shape: ImageShape, compute: ComputeSettings, hardware: Hardware, capability: Capability
) -> StepCost:
    model = CostModel(*hardware, capability, allow_tf32=compute.allow_tf32)
    small, large = (step_work(recipe, shape, compute, capability, size) for size in _PRICED_SIZES)
    shorter, longer = (model.total_seconds(work.launches) for work in (small, large))
    # A tiny network's launches take their least time at both sizes. Its samples still cost their bytes, and the search
    # for shares divides by that cost.
    traffic_bytes = sum(count * launch.traffic_bytes for count, launch in (*large.G, *large.D))
    least = traffic_bytes / _PRICED_SIZES[1] / (1e9 * hardware.gb_per_sec)
    sample = max((longer - shorter) / (_PRICED_SIZES[1] - _PRICED_SIZES[0]), least)
    in_g, in_d = map(model.total_seconds, (large.G, large.D))
    return StepCost(
        sample=sample,
        micro_batch=max(shorter - _PRICED_SIZES[0] * sample, model.total_seconds(small.fixed)),
        host=len(recipe.widths_for(shape)) * (_HOST_SECONDS_WITH_GRAPHS if compute.graphs else _HOST_SECONDS),
        in_g=in_g / (in_g + in_d),
    )


def mean_passes(recipe: Recipe) -> dict[str, float]:
    """Returns how many forward passes of each network a mean step is worth, for each sample of the batch."""
    passes = {"G": 0.0, "D": 0.0}
    for phase in phases_of(recipe):
        per_sample = phase.samples(recipe.batch) / recipe.batch / phase.interval
        passes["G"] += per_sample * sum(each.g for each in phase.passes)
        passes["D"] += per_sample * sum(each.d for each in phase.passes)
    return passes


class RankCost(NamedTuple):
    """What one rank's time depends on, besides its shares."""

    cost: StepCost
    sizes: MicroBatchSizes
    # This has each phase's fraction of the mean step if a trial has measured it, and is otherwise empty.
    phase_parts: Mapping[str, float]


def step_timeline(
    recipe: Recipe, ranks: Sequence[RankCost], gradient_bytes: Mapping[str, float], link: Link, on_cpu: bool
) -> Timeline:
    """Returns the timeline of a recipe's steps on those ranks. `gradient_bytes` is by network.

    The ranks' hosts meet after every step. A host runs ahead of its card, so that only holds up ranks `on_cpu`,
    and all ranks at the end of a cycle, when they compare their times.
    """
    builder = _EventBuilder(
        recipe, ranks, {name: link.seconds(size, len(ranks)) for name, size in gradient_bytes.items()}
    )

    phases = phases_of(recipe)
    early = early_start(phases)
    # Each step is paired with whether the ranks meet at its end.
    steps = [(step_at(number, phases, early), on_cpu or number + 1 == CYCLE_STEPS) for number in range(CYCLE_STEPS)]
    events = {step: list(builder.step(*step)) for step in set(steps)}
    # The cycle is cut into stretches as long as ADA's interval. Stretches with the same steps are simulated only once.
    stretches = Counter(tuple(steps[first : first + ADA_INTERVAL]) for first in range(0, CYCLE_STEPS, ADA_INTERVAL))
    played = [
        Stretch([event for step in stretch for event in events[step]], per_step=count / CYCLE_STEPS)
        for stretch, count in stretches.items()
    ]
    return Timeline(
        passes=builder.passes,
        stretches=[Stretch(events[steps[-1]], per_step=0), *played],
        fakes=fake_counts(recipe),
        groups=group_sizes(recipe.batch, recipe.group),
        latency=link.seconds(0, len(ranks)),
    )


class _EventBuilder:
    """Turns the table of phases into the simulator's passes and events."""

    def __init__(self, recipe: Recipe, ranks: Sequence[RankCost], all_reduce_seconds: Mapping[str, float]) -> None:
        self._recipe = recipe
        self._ranks = ranks
        self._all_reduce_seconds = all_reduce_seconds
        self._adapts = bool(recipe.transforms) and recipe.ada_target is not None
        self._early_ranks = _column([rank.sizes.early_reals for rank in ranks])
        self._phase_passes = [(phase, each) for phase in phases_of(recipe) for each in phase.passes]
        passes = mean_passes(recipe)
        # These are the parts of a sample's mean step that one forward pass of each network takes.
        self._g = _column([rank.cost.in_g for rank in ranks]) / passes["G"]
        self._d = _column([1 - rank.cost.in_g for rank in ranks]) / passes["D"]
        self.passes = [self._pass_cost(*place) for place in self._phase_passes]

    def step(self, step: Step, ends_in_meeting: bool) -> Iterator[Event]:
        """Yields one step's events. A small sum carries ADA's signs, or the ranks' agreement at the step's end."""
        due, early, ends_ada_interval = step
        moves_p = self._adapts and ends_ada_interval
        for phase in due:
            if early and phase is early.ahead_of:
                yield from self._forward(early.phase, early.phase.passes[0], self._early_ranks)
            for each in phase.passes:
                has_begun = early and phase is early.phase and each is phase.passes[0]
                yield from self._pass(phase, each, 1 - self._early_ranks if has_begun else 1.0)
                if moves_p and each.images == "reals" and Mean.REAL_SIGN in phase.feeds:
                    yield StartSmallSum()
            if ends_in_meeting and phase is due[-1]:
                yield StartSmallSum()
            yield AllReduce(phase.network, self._all_reduce_seconds[phase.network])
        if moves_p or ends_in_meeting:
            yield WaitForSmallSum()

    def _pass(self, phase: Phase, each: Pass, yet_to_begin: float | simulator.Seconds) -> Iterator[Event]:
        """Yields one pass's events. `yet_to_begin` is 0 for the ranks that ran its forward pass early."""
        place = self._phase_passes.index((phase, each))
        if each.d:
            yield EnterPass()
            yield from self._forward(phase, each, yet_to_begin)
            yield Exchange(place)
            # R1 exchanges features twice, and about half of its work lies between the two exchanges.
            if phase.second_derivative:
                yield Work(place, 0.5)
                yield Exchange(place)
        else:
            yield WaitForGradient(place, "G")
        yield Finish(place)

    def _forward(self, phase: Phase, each: Pass, ranks: float | simulator.Seconds) -> Iterator[Event]:
        """Yields the first forward pass, up to the discriminator's head. Each network is waited for when it is used."""
        place = self._phase_passes.index((phase, each))
        if each.g:
            yield WaitForGradient(place, "G", ranks)
            yield Work(place, ranks * self._g / self._work(each))
        yield WaitForGradient(place, "D", ranks)
        yield Work(place, ranks * self._d / self._work(each))

    def _work(self, each: Pass) -> simulator.Seconds:
        """Returns one sample's time in that pass, as a fraction of its time in the mean step."""
        return each.g * self._g + each.d * self._d

    def _pass_cost(self, phase: Phase, each: Pass) -> simulator.Pass:
        """Gives a pass its part of each rank's costs, which are those of a whole mean step."""
        recipe = self._recipe
        ranks = self._ranks
        modelled = sum(map(self._work, phase.passes)) * phase.samples(recipe.batch) / recipe.batch / phase.interval
        measured = _column([rank.phase_parts.get(phase.name, 0) for rank in ranks])
        # Where a trial has measured the phase, its passes are scaled to match.
        of_sample = self._work(each) * np.where(measured > 0, measured / modelled, 1)
        of_micro_batch = of_sample / sum(self._work(other) / its.interval for its, other in self._phase_passes)
        sizes = [rank.sizes.in_phase(phase) for rank in ranks]
        most = np.array(sizes, np.int64)[:, None]
        # A micro-batch holds whole stddev groups where it can. A unit of --invariant always does.
        group = min(recipe.group, recipe.batch) if each.d and not ranks[0].sizes.in_units else 1
        return simulator.Pass(
            row=1 + list(fake_counts(recipe)).index(phase.name) if each.images == "fakes" else 0,
            per_step=1 / phase.interval,
            sample=of_sample * _column([rank.cost.sample for rank in ranks]),
            micro_batch=of_micro_batch * _column([rank.cost.micro_batch for rank in ranks]),
            host=of_micro_batch * _column([rank.cost.host for rank in ranks]),
            most=most,
            packed=np.where(most < group, most, most // group * group),
            recomputing=1 + RECOMPUTE_OVERHEAD * np.maximum(1 - most / group, 0),
        )


def _column(values: Sequence[float]) -> simulator.Seconds:
    return np.array(values, np.float64)[:, None]
