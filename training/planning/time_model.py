"""Estimates how long a training step takes, from the sizes of the layers and without torch.

`card_cost` and `cpu_cost` estimate the work of a device that has not been timed. They use a roofline model: a
convolution takes as long as its arithmetic or its memory traffic needs, whichever is longer, and all other kernels only
move bytes. The constants are partly fitted to published training times, so agreement with those proves nothing. `python
-m benchmarks estimates` shows the comparison. A trial's measurements replace these estimates.

`step_timeline` takes such costs for several ranks, and lists the step's work and waits as events for gpu_planner's
simulator. The events must follow the order in which `Trainer` works. A test holds the two together.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gpu_planner.cards.catalogue import Rates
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
from training.config.sizes import ImageShape, group_sizes, may_use_fp16
from training.engine.phases import ADA_INTERVAL, Mean, Pass, Phase, Step, early_start, fake_counts, phases_of, step_at
from training.engine.schedule import MicroBatchSizes
from training.inputs import CYCLE_STEPS

# A convolution with few channels cannot keep a card busy. Each byte that it moves costs at least as much time as this
# many operations.
_MIN_OPERATIONS_PER_BYTE = 200
_MIN_OPERATIONS_PER_BYTE_WITHOUT_TENSOR_CORES = 150
# Activations, filters and modulation move this many bytes for each byte that the convolutions move. The figure for
# plain PyTorch is fitted to the published times of NVIDIA's trainer.
_OTHER_TRAFFIC = 2.0
_OTHER_TRAFFIC_WITHOUT_KERNELS = 7.0
# This covers the augmentation in all of a step's passes.
_AUGMENT_OPERATIONS_PER_PIXEL = 6e4
# A micro-batch moves this many bytes for each weight, to convert it and to accumulate its gradient.
_TRAFFIC_PER_WEIGHT = 120
# The true factor ranges from 2 on data-centre cards to 64 on gaming cards.
_FLOAT64_SLOWDOWN = 16

# These are fixed costs for each micro-batch and each resolution of the networks. The first is the card's time for tiny
# kernels. The others are the host's time to launch all kernels, which ranges from 12 ms on a recent CPU to 27 ms.
_SMALL_LAUNCHES_SECONDS = 0.0006
_HOST_SECONDS = 0.015
_HOST_SECONDS_WITH_GRAPHS = 0.001

# A sample takes this fraction longer if the generator and the discriminator's trunk must run over it twice, as they do
# when a stddev group does not fit in one micro-batch.
RECOMPUTE_OVERHEAD = 0.3

# These are the rates of one core with AVX2.
_CPU_CORE = Rates(plain=7e10, half=0, tf32=0, bandwidth=1.2e10)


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


class _Convolution(NamedTuple):
    # This is the resolution of its block.
    side: int
    network: str
    inputs: int
    outputs: int
    taps: int = 9
    # With a stride of 2 it works on a quarter of its block's pixels.
    stride: int = 1
    # It reads and writes this many values for each pixel that it works on.
    values: int = 0


def card_cost(recipe: Recipe, shape: ImageShape, compute: ComputeSettings, rates: Rates) -> StepCost:
    blocks = len(recipe.widths_for(shape))
    cost = _cost(recipe, shape, compute, rates, on_card=True)
    host = _HOST_SECONDS_WITH_GRAPHS if compute.graphs else _HOST_SECONDS
    return cost._replace(micro_batch=cost.micro_batch + blocks * _SMALL_LAUNCHES_SECONDS, host=blocks * host)


def cpu_cost(recipe: Recipe, shape: ImageShape, compute: ComputeSettings, threads: int) -> StepCost:
    blocks = len(recipe.widths_for(shape))
    # Each further thread helps less than the one before.
    cores = threads**0.8
    cost = _cost(recipe, shape, compute, _CPU_CORE, on_card=False).at_speed(cores)
    return cost._replace(micro_batch=cost.micro_batch + blocks * _HOST_SECONDS)


def mean_passes(recipe: Recipe) -> dict[str, float]:
    """Returns how many forward passes of each network a mean step is worth, for each sample of the batch."""
    passes = {"G": 0.0, "D": 0.0}
    for phase in phases_of(recipe):
        per_sample = phase.samples(recipe.batch) / recipe.batch / phase.interval
        passes["G"] += per_sample * sum(each.g for each in phase.passes)
        passes["D"] += per_sample * sum(each.d for each in phase.passes)
    return passes


def _cost(recipe: Recipe, shape: ImageShape, compute: ComputeSettings, rates: Rates, on_card: bool) -> StepCost:
    """Returns the seconds for a sample, and for the weights in a micro-batch."""
    kernels = compute.kernels != "off"
    passes = mean_passes(recipe)
    augmenting = (
        shape.pixels * _AUGMENT_OPERATIONS_PER_PIXEL * bool(recipe.transforms) / rates.plain * (1 if on_card else 0.2)
    )
    seconds = {"G": 0.0, "D": augmenting}
    weights = 0
    for layer in _convolutions(recipe, shape):
        size = _value_bytes(layer.side, recipe, shape, compute, rates, on_card)
        tensor_rate = {2: rates.half, 4: rates.tf32 * compute.allow_tf32}.get(size, 0)
        rate = tensor_rate or rates.plain / (1 if size < 8 else _FLOAT64_SLOWDOWN if on_card else 4)
        pixels = shape.pixels * (layer.side / recipe.resolution_for(shape) / layer.stride) ** 2
        operations = 2 * layer.taps * layer.inputs * layer.outputs * pixels
        traffic = layer.values * pixels * size
        min_seconds_per_byte = (
            _MIN_OPERATIONS_PER_BYTE / rates.half
            if rates.half
            else _MIN_OPERATIONS_PER_BYTE_WITHOUT_TENSOR_CORES / rates.plain
        )
        own = max(operations / rate, traffic * min_seconds_per_byte * on_card, traffic / rates.bandwidth)
        if kernels and compute.allow_winograd and layer.taps == 9 and size < 8 and not tensor_rate:
            own = min(own, _winograd_seconds(layer, pixels, traffic, rates))
        other = traffic * (_OTHER_TRAFFIC if kernels else _OTHER_TRAFFIC_WITHOUT_KERNELS) / rates.bandwidth
        seconds[layer.network] += passes[layer.network] * (own + other)
        weights += layer.taps * layer.inputs * layer.outputs
    sample = sum(seconds.values())
    return StepCost(sample, weights * _TRAFFIC_PER_WEIGHT / rates.bandwidth, in_g=seconds["G"] / sample)


def _winograd_seconds(layer: _Convolution, pixels: float, traffic: float, rates: Rates) -> float:
    """Returns the seconds of the transforms, which write and read float32, and of the products between them."""
    # Each tile of 4 x 4 outputs is transformed into 6 x 6 points, or 9 x 9 with a stride.
    points = pixels / 16 * (36 if layer.stride == 1 else 81)
    transformed = 4 * points * (layer.inputs + layer.outputs) / rates.bandwidth
    products = 2 * points * layer.inputs * layer.outputs / rates.plain
    return traffic / rates.bandwidth + transformed + max(products, transformed)


def _value_bytes(
    side: int, recipe: Recipe, shape: ImageShape, compute: ComputeSettings, rates: Rates, on_card: bool
) -> int:
    if compute.precision == "fp64":
        return 8
    if compute.precision == "fp32" or (compute.precision == "auto" and not on_card):
        return 4
    widened = compute.precision == "auto" and rates.half and recipe.num_fp16_res and side >= 32
    return 2 if widened or may_use_fp16(side, recipe.resolution_for(shape), recipe.num_fp16_res) else 4


def _convolutions(recipe: Recipe, shape: ImageShape) -> Iterator[_Convolution]:
    widths = recipe.widths_for(shape)
    top = widths[max(widths)]
    yield _Convolution(max(widths), "D", shape.channels, top, taps=1, values=shape.channels + top)
    for side, width in widths.items():
        yield _Convolution(side, "G", width, shape.channels, taps=1, values=width + shape.channels)
        for network in ("G", "D"):
            yield _Convolution(side, network, width, width, values=2 * width)
            if below := widths.get(side // 2):
                yield _Convolution(side, network, width, below, stride=2, values=4 * width + below)
        # This is the discriminator's skip connection.
        if below := widths.get(side // 2):
            yield _Convolution(side, "D", width, below, taps=1, stride=2, values=width + below)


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
        group = min(recipe.group, recipe.batch) if each.d else 1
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
