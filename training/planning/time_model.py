"""Estimates a step's time on a card that has not been timed, from the sizes of the layers. It needs no torch.

This is a roofline model: each convolution takes the longer of what its arithmetic and its bytes need, and the other
kernels only move bytes. `python -m benchmarks estimates` compares it with counted launches and with published times.

Describes the training step to the planner: its passes, and the order of work and waits that `Trainer` follows.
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
    Enter,
    Event,
    Exchange,
    Finish,
    Hear,
    Need,
    Stretch,
    Tell,
    Timeline,
    Work,
)
from training.config.recipe import Recipe
from training.config.run_config import ComputeSettings
from training.config.sizes import ImageShape, group_sizes, may_use_fp16
from training.engine.phases import ADA_INTERVAL, Mean, Pass, Phase, Step, early_start, fake_counts, phases_of, step_at
from training.engine.schedule import MicroBatchSizes
from training.inputs import CYCLE_STEPS

_NARROW = 200  # The libraries take as long for a byte of a narrow convolution as for so many operations.
_NARROW_WITHOUT_TENSOR_CORES = 150
_OTHER_TRAFFIC = 2.0  # of activations, filters and modulation, for each byte that the convolutions move
_OTHER_TRAFFIC_WITHOUT_KERNELS = 7.0  # fitted to the published times of NVIDIA's trainer
_AUGMENTING = 6e4  # operations for each pixel, in all of a step's passes
_WEIGHT_BYTES = 120  # that a micro-batch moves for each weight, in converting it and in summing its gradient
_FLOAT64_SLOWER = 16  # from 2 on cards for computing to 64 on those for games

# For each resolution of the networks and each micro-batch: the card's time for launches too small to matter otherwise,
# and the host's to make all the launches. Hosts take from 12 ms, if they are recent, to 27 ms.
_SMALL_LAUNCHES_SECONDS = 0.0006
_HOST_SECONDS = 0.015
_HOST_SECONDS_WITH_GRAPHS = 0.001

RECOMPUTING = 0.3  # what running the discriminator's trunk and the generator again adds to a sample

_CORE = Rates(plain=7e10, half=0, tf32=0, bandwidth=1.2e10)  # of a CPU with AVX2


class StepCost(NamedTuple):
    """The seconds that a mean step takes."""

    sample: float
    micro_batch: float  # besides its samples
    host: float = 0  # to launch a micro-batch, while the card works
    in_g: float = 0.3  # the generator's part of `sample`

    def at_speed(self, speed: float) -> "StepCost":
        return StepCost(self.sample / speed, self.micro_batch / speed, self.host / speed, self.in_g)


class _Convolution(NamedTuple):
    side: int  # of its block
    network: str
    inputs: int
    outputs: int
    taps: int = 9
    stride: int = 1  # With 2, it works on a quarter of its block's pixels.
    values: int = 0  # that it reads and writes for each of those pixels


def card_cost(recipe: Recipe, shape: ImageShape, compute: ComputeSettings, rates: Rates) -> StepCost:
    blocks = len(recipe.widths_for(shape))
    cost = _cost(recipe, shape, compute, rates, on_card=True)
    host = _HOST_SECONDS_WITH_GRAPHS if compute.graphs else _HOST_SECONDS
    return cost._replace(micro_batch=cost.micro_batch + blocks * _SMALL_LAUNCHES_SECONDS, host=blocks * host)


def cpu_cost(recipe: Recipe, shape: ImageShape, compute: ComputeSettings, threads: int) -> StepCost:
    blocks = len(recipe.widths_for(shape))
    cores = threads**0.8  # Each further one helps less.
    cost = _cost(recipe, shape, compute, _CORE, on_card=False).at_speed(cores)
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
    augmenting = shape.pixels * _AUGMENTING * bool(recipe.transforms) / rates.plain * (1 if on_card else 0.2)
    seconds = {"G": 0.0, "D": augmenting}
    weights = 0
    for layer in _convolutions(recipe, shape):
        size = _value_bytes(layer.side, recipe, shape, compute, rates, on_card)
        tensor_rate = {2: rates.half, 4: rates.tf32 * compute.allow_tf32}.get(size, 0)
        rate = tensor_rate or rates.plain / (1 if size < 8 else _FLOAT64_SLOWER if on_card else 4)
        pixels = shape.pixels * (layer.side / recipe.resolution_for(shape) / layer.stride) ** 2
        operations = 2 * layer.taps * layer.inputs * layer.outputs * pixels
        traffic = layer.values * pixels * size
        narrow = _NARROW / rates.half if rates.half else _NARROW_WITHOUT_TENSOR_CORES / rates.plain
        own = max(operations / rate, traffic * narrow * on_card, traffic / rates.bandwidth)
        if kernels and compute.allow_winograd and layer.taps == 9 and size < 8 and not tensor_rate:
            own = min(own, _by_winograd(layer, pixels, traffic, rates))
        other = traffic * (_OTHER_TRAFFIC if kernels else _OTHER_TRAFFIC_WITHOUT_KERNELS) / rates.bandwidth
        seconds[layer.network] += passes[layer.network] * (own + other)
        weights += layer.taps * layer.inputs * layer.outputs
    sample = sum(seconds.values())
    return StepCost(sample, weights * _WEIGHT_BYTES / rates.bandwidth, in_g=seconds["G"] / sample)


def _by_winograd(layer: _Convolution, pixels: float, traffic: float, rates: Rates) -> float:
    """Returns the seconds of the transforms, which write and read float32, and of the products between them."""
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
        if below := widths.get(side // 2):  # the discriminator's skip connection
            yield _Convolution(side, "D", width, below, taps=1, stride=2, values=width + below)


class RankCost(NamedTuple):
    """What one rank's time depends on, besides its shares."""

    cost: StepCost
    sizes: MicroBatchSizes
    phase_parts: Mapping[str, float]  # each phase's part of the mean step, where a trial has measured that


def step_timeline(
    recipe: Recipe, ranks: Sequence[RankCost], gradient_bytes: Mapping[str, float], link: Link, on_cpu: bool
) -> Timeline:
    """Returns the timeline of a recipe's steps on those ranks. `gradient_bytes` is by network.

    The ranks' hosts meet after every step. A host runs ahead of its card, so that only holds up ranks `on_cpu`,
    and all ranks at the end of a cycle, when they compare their times.
    """
    builder = _Builder(recipe, ranks, {name: link.seconds(size, len(ranks)) for name, size in gradient_bytes.items()})

    phases = phases_of(recipe)
    early = early_start(phases)
    # Each step is paired with whether the ranks meet at its end.
    steps = [(step_at(number, phases, early), on_cpu or number + 1 == CYCLE_STEPS) for number in range(CYCLE_STEPS)]
    events = {step: list(builder.step(*step)) for step in set(steps)}
    # The cycle is played in stretches of ADA's interval, and those with the same steps only once.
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


class _Builder:
    def __init__(self, recipe: Recipe, ranks: Sequence[RankCost], all_reduce_seconds: Mapping[str, float]) -> None:
        self._recipe = recipe
        self._ranks = ranks
        self._all_reduce_seconds = all_reduce_seconds
        self._adapts = bool(recipe.transforms) and recipe.ada_target is not None
        self._early_ranks = _column([rank.sizes.early_reals for rank in ranks])
        self._places = [(phase, each) for phase in phases_of(recipe) for each in phase.passes]
        passes = mean_passes(recipe)
        # These are the parts of a sample's mean step that one forward pass of each network takes.
        self._g = _column([rank.cost.in_g for rank in ranks]) / passes["G"]
        self._d = _column([1 - rank.cost.in_g for rank in ranks]) / passes["D"]
        self.passes = [self._priced(*place) for place in self._places]

    def step(self, step: Step, ends_in_meeting: bool) -> Iterator[Event]:
        due, early, ends_ada_interval = step
        moves_p = self._adapts and ends_ada_interval
        for phase in due:
            if early and phase is early.ahead_of:
                yield from self._forward(early.phase, early.phase.passes[0], self._early_ranks)
            for each in phase.passes:
                has_begun = early and phase is early.phase and each is phase.passes[0]
                yield from self._pass(phase, each, 1 - self._early_ranks if has_begun else 1.0)
                if moves_p and each.images == "reals" and Mean.REAL_SIGN in phase.feeds:
                    yield Tell()
            if ends_in_meeting and phase is due[-1]:
                yield Tell()
            yield AllReduce(phase.network, self._all_reduce_seconds[phase.network])
        if moves_p or ends_in_meeting:
            yield Hear()

    def _pass(self, phase: Phase, each: Pass, yet_to_begin: float | simulator.Seconds) -> Iterator[Event]:
        place = self._places.index((phase, each))
        if each.d:
            yield Enter()
            yield from self._forward(phase, each, yet_to_begin)
            yield Exchange(place)
            if phase.second_derivative:  # About half of the pass lies between its two exchanges.
                yield Work(place, 0.5)
                yield Exchange(place)
        else:
            yield Need(place, "G")
        yield Finish(place)

    def _forward(self, phase: Phase, each: Pass, ranks: float | simulator.Seconds) -> Iterator[Event]:
        """Yields the first forward pass, up to the discriminator's head. Each network is waited for when it is used."""
        place = self._places.index((phase, each))
        if each.g:
            yield Need(place, "G", ranks)
            yield Work(place, ranks * self._g / self._work(each))
        yield Need(place, "D", ranks)
        yield Work(place, ranks * self._d / self._work(each))

    def _work(self, each: Pass) -> simulator.Seconds:
        return each.g * self._g + each.d * self._d

    def _priced(self, phase: Phase, each: Pass) -> simulator.Pass:
        """Gives a pass its part of each rank's costs, which are those of a whole mean step."""
        recipe = self._recipe
        ranks = self._ranks
        modelled = sum(map(self._work, phase.passes)) * phase.samples(recipe.batch) / recipe.batch / phase.interval
        measured = _column([rank.phase_parts.get(phase.name, 0) for rank in ranks])
        of_sample = self._work(each) * np.where(measured > 0, measured / modelled, 1)
        of_micro_batch = of_sample / sum(self._work(other) / its.interval for its, other in self._places)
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
            recomputing=1 + RECOMPUTING * np.maximum(1 - most / group, 0),
        )


def _column(values: Sequence[float]) -> simulator.Seconds:
    return np.array(values, np.float64)[:, None]
