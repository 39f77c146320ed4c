"""Estimates a step's time on a card that has not been timed, from the sizes of the layers. It needs no torch.

This is a roofline model: each convolution takes the longer of what its arithmetic and its bytes need, and the other
kernels only move bytes. `python -m benchmarks estimates` compares it with counted launches and with published times.
"""

from collections.abc import Iterator
from typing import NamedTuple

from gpu_planner.cards.catalogue import Rates
from training.config.recipe import Recipe
from training.config.run_config import ComputeSettings
from training.config.sizes import ImageShape, may_use_fp16
from training.engine.phases import phases_of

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
