"""Lists the launches of a mean training step for the cost model, from the sizes of the layers and without torch.

A counted step is exact, but takes seconds and needs torch. This list follows the networks closely enough for a plan,
and a test holds it to the counted step. In a mean step, a phase that runs every n-th step counts 1/n.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from dnnlib.cost_model import (
    TENSOR_CORES,
    TF32_CAPABILITY,
    Convolution,
    GeometryName,
    Kernel,
    Launch,
    Method,
    Product,
    cheapest_method,
    launches_of,
)
from gpu_planner.cards.card import Capability
from training.config.recipe import Recipe
from training.config.run_config import ComputeSettings
from training.config.sizes import HALF_FROM_SIDE, ImageShape, may_use_fp16
from training.engine.phases import phases_of

# For each resolution of the networks a step has this many tiny launches, for styles, dense layers and sums. It also
# moves this many bytes for each weight, to convert it, to accumulate its gradient and to update it. Both are counted.
_SMALL_LAUNCHES_PER_BLOCK = 110
_TRAFFIC_PER_WEIGHT = 140
# Under --invariant this many more move for each weight: to gather, check, round and add a unit's gradient, and to turn
# a phase's sum back into floats.
_FIXED_POINT_TRAFFIC_OF_UNIT = 72
_FIXED_POINT_TRAFFIC_OF_PHASE = 20
# Each of the augmentation's two kernels reads or writes the image once at its own size, and once at twice its side.
_AUGMENT_IMAGES = 5
# The kernels for toRGB and fromRGB take this many colours. With more, toRGB takes several launches, and fromRGB cuDNN.
_MAX_COLOURS = 3

# Without the kernels, all that surrounds the convolutions moves this many times the bytes, in this many times the
# launches. The augmentation has a factor of its own. They are counted at 1024 px, with p = 1.
_PLAIN_TRAFFIC = 4.0
_PLAIN_LAUNCHES = 4.5
_PLAIN_AUGMENT_TRAFFIC = 16

AUGMENT_KERNELS = ("warp", "low-pass down", "warp's adjoint", "low-pass up")

Work = list[tuple[float, Launch]]


class StepWork(NamedTuple):
    """The launches of each network, with how often each runs in a mean step. D's include the augmentation."""

    G: Work
    D: Work
    # These belong to neither network's samples, and do not grow with the micro-batch.
    fixed: Work

    @property
    def launches(self) -> Work:
        return [*self.G, *self.D, *self.fixed]


class _Passes(NamedTuple):
    """How often a mean step runs each kind of pass through a network."""

    forward: float = 0
    backward: float = 0
    # These backward passes also compute the weights' gradient.
    weights: float = 0
    # These go on through the discriminator's first layer to the images.
    to_images: float = 0


class _Block(NamedTuple):
    samples: int
    channels: int
    height: int
    width: int
    value_bytes: int
    channels_last: bool
    # This is false if only the library may compute the block's convolutions.
    has_choice: bool
    # This is true if the project's kernels compute toRGB and fromRGB.
    has_colour_kernels: bool

    @property
    def pixels(self) -> int:
        return self.samples * self.height * self.width

    @property
    def nbytes(self) -> int:
        return self.pixels * self.channels * self.value_bytes

    def convolution(self, geometry: GeometryName, inputs: int, outputs: int, halved: bool = False) -> Convolution:
        size = (self.height // 2, self.width // 2) if halved else (self.height, self.width)
        return Convolution(geometry, False, self.samples, inputs, outputs, *size, self.value_bytes, self.channels_last)

    def filter(self, name: str, traffic_bytes: float) -> Kernel:
        return Kernel("channels-last filter" if self.channels_last else name, traffic_bytes)


def step_work(
    recipe: Recipe,
    shape: ImageShape,
    compute: ComputeSettings,
    capability: Capability | None,
    samples: int,
    *,
    colours_by_library: bool = False,
) -> StepWork:
    """Lists a mean step over one micro-batch, on a card of that capability. None stands for the CPU.

    `colours_by_library` leaves toRGB and fromRGB to cuBLAS and cuDNN, as other trainers do.
    """
    has_colour_kernels = capability is not None and compute.kernels != "off" and not colours_by_library
    work: dict[str, Work] = {"G": [], "D": []}
    for (network, size), passes in _passes(recipe, samples).items():
        blocks = _blocks(recipe, shape, compute, capability, size, has_colour_kernels)
        if network == "G":
            work[network] += _generator(blocks, shape.channels, passes)
        else:
            work[network] += _discriminator(blocks, shape.channels, passes)
            if recipe.transforms:
                work[network] += _augmentation(size * shape.values, passes)
    weights = weight_count(recipe, shape)
    small_launches: float = len(recipe.widths_for(shape)) * _SMALL_LAUNCHES_PER_BLOCK
    if compute.kernels == "off":
        small_launches *= _PLAIN_LAUNCHES
        work = {network: [(count, _plain(launch)) for count, launch in each] for network, each in work.items()}
    fixed: Work = [(small_launches, Kernel("other", 0)), (1, Kernel("other", weights * _TRAFFIC_PER_WEIGHT))]
    if compute.invariant:
        for phase in phases_of(recipe):
            each = len(phase.passes) * _FIXED_POINT_TRAFFIC_OF_UNIT + _FIXED_POINT_TRAFFIC_OF_PHASE
            # A phase trains one of the two networks, which are about equally large.
            fixed.append((1 / phase.interval, Kernel("other", weights // 2 * each)))
    return StepWork(work["G"], work["D"], fixed)


def weight_count(recipe: Recipe, shape: ImageShape) -> int:
    """Returns the weights of both networks' 3x3 convolutions, which are most of all their weights."""
    widths = list(recipe.widths_for(shape).values())
    return 2 * 9 * sum(width * (width + below) for below, width in zip([0, *widths], widths, strict=False))


def _plain(launch: Launch) -> Launch:
    if not isinstance(launch, Kernel):
        return launch
    factor = _PLAIN_AUGMENT_TRAFFIC if launch.name in AUGMENT_KERNELS else _PLAIN_TRAFFIC
    return Kernel("other", factor * launch.traffic_bytes)


def _passes(recipe: Recipe, samples: int) -> dict[tuple[str, int], _Passes]:
    """Returns the passes by network and by their number of samples.

    The table of phases prices a pass as 1 for forward, 2 with the inputs' gradient, and 3 with the weights' too. A
    second derivative does each of those twice.
    """
    found: dict[tuple[str, int], _Passes] = defaultdict(_Passes)
    for phase in phases_of(recipe):
        size = phase.samples(samples)
        for each in phase.passes:
            for network, price in (("G", each.g), ("D", each.d)):
                if price:
                    reaches_images = phase.network == "G" or phase.second_derivative
                    backward = (price + 1) // 3
                    counts = (price + 2) // 3, backward, price // 3, backward if reaches_images else 0
                    so_far = zip(found[network, size], counts, strict=True)
                    found[network, size] = _Passes(*(before + count / phase.interval for before, count in so_far))
    return found


def _blocks(
    recipe: Recipe,
    shape: ImageShape,
    compute: ComputeSettings,
    capability: Capability | None,
    samples: int,
    has_colour_kernels: bool,
) -> list[_Block]:
    """Returns the blocks from the smallest up, each as `usual_numerics` would have it computed."""
    has_tensor_cores = capability is not None and capability >= TENSOR_CORES
    has_tf32 = capability is not None and capability >= TF32_CAPABILITY and compute.allow_tf32
    blocks = []
    for side, sizes in recipe.activations_for(shape).items():
        is_widened = compute.precision == "auto" and has_tensor_cores and recipe.num_fp16_res and side >= HALF_FROM_SIDE
        if compute.precision == "fp64":
            value_bytes = 8
        elif compute.precision == "fp32" or (compute.precision == "auto" and capability is None):
            value_bytes = 4
        else:
            value_bytes = (
                2 if is_widened or may_use_fp16(side, recipe.resolution_for(shape), recipe.num_fp16_res) else 4
            )
        on_tensor_cores = {2: has_tensor_cores, 4: has_tf32}.get(value_bytes, False)
        channels_last = on_tensor_cores
        if compute.nhwc is not None:
            channels_last = compute.nhwc and (on_tensor_cores or value_bytes == 2)
        may_choose = capability is not None and compute.kernels != "off" and compute.allow_winograd
        has_choice = may_choose and value_bytes < 8 and not on_tensor_cores
        blocks.append(_Block(samples, *sizes, value_bytes, channels_last, has_choice, has_colour_kernels))
    return blocks


def _generator(blocks: list[_Block], colours: int, passes: _Passes) -> Iterator[tuple[float, Launch]]:
    for below, block in zip([None, *blocks], blocks, strict=False):
        if below:
            yield from _styled(block, block.convolution("Up", below.channels, block.channels, halved=True), passes)
            yield passes.forward, block.filter("blur and activation", 2 * block.nbytes)
            yield passes.backward, block.filter("blur", 2 * block.nbytes)
        yield from _styled(block, block.convolution("Same", block.channels, block.channels), passes)
        yield passes.forward, Kernel("StyledAct", 2 * block.nbytes)

        # toRGB is a product. Its gradient is a kernel, and the float32 image is converted, doubled and added to.
        if block.has_colour_kernels:
            yield passes.forward * math.ceil(colours / _MAX_COLOURS), Kernel("colours mix", block.nbytes)
        else:
            yield (
                passes.forward,
                Product(block.samples, colours, block.channels, block.height * block.width, block.value_bytes),
            )
        yield passes.backward, Kernel("ProjectGradient", (2 if block is blocks[-1] else 3) * block.nbytes)
        yield passes.forward + passes.backward, Kernel("other", 5 * 4 * colours * block.pixels)


def _styled(block: _Block, convolution: Convolution, passes: _Passes) -> Iterator[tuple[float, Launch]]:
    """Yields a modulated convolution, and the gradient of the activation that follows it."""
    yield from _convolved(block, convolution, passes)
    modulating = Kernel("Modulate", 2 * convolution.input_bytes)
    # A fused pass modulates its filters instead of the image.
    if _method(block, convolution) is not Method.FUSED:
        yield passes.forward, modulating
    # The styles' gradient follows from a fused gradient of the weights. Otherwise it takes a pass over the images.
    by_images = passes.backward
    if _method(block, convolution.weight_gradient) is Method.FUSED:
        by_images -= passes.weights
        if _method(block, convolution.input_gradient) is not Method.FUSED:
            yield passes.weights, modulating
    else:
        yield passes.weights, modulating
    yield by_images, Kernel("ModulateGradient", 3 * convolution.input_bytes)
    yield passes.backward, Kernel("StyledActGradient", 3 * block.nbytes)


def _discriminator(blocks: list[_Block], colours: int, passes: _Passes) -> Iterator[tuple[float, Launch]]:
    top = blocks[-1]
    if top.has_colour_kernels and colours <= _MAX_COLOURS:
        # Each pass moves the features, their two bits of marks, and the float32 images.
        traffic_bytes = top.nbytes + top.pixels * (top.channels / 4 + 4 * colours)
        yield passes.forward, Kernel("colours expand", traffic_bytes)
        yield passes.to_images, Kernel("colours mix", traffic_bytes)
        yield passes.weights, Kernel("colours correlate", traffic_bytes)
    else:
        from_rgb = top.convolution("Pointwise", colours, top.channels)
        yield from _activated(top, from_rgb, passes._replace(backward=passes.to_images), passes)
    for below, block in zip([None, *blocks], blocks, strict=False):
        yield from _activated(block, block.convolution("Same", block.channels, block.channels), passes, passes)
        if below:
            down = block.convolution("Down", block.channels, below.channels, halved=True)
            yield passes.forward + passes.backward, block.filter("blur", 2 * block.nbytes)
            yield from _activated(block, down, passes, passes)

            # The skip connection's result is added by the activation, and its gradient by the filter.
            yield passes.forward, block.filter("downsampling", 1.25 * block.nbytes)
            skip = block.convolution("Pointwise", block.channels, below.channels, halved=True)
            yield from _convolved(block, skip, passes)
            yield passes.forward, Kernel("BiasAct", down.output_bytes)
            yield passes.backward, block.filter("upsampling", 2.25 * block.nbytes)


def _activated(
    block: _Block, convolution: Convolution, convolution_passes: _Passes, passes: _Passes
) -> Iterator[tuple[float, Launch]]:
    yield from _convolved(block, convolution, convolution_passes)
    # The activation keeps two bits for each value.
    traffic_bytes = convolution.output_bytes * (2 + 0.25 / block.value_bytes)
    yield passes.forward, Kernel("BiasAct", traffic_bytes)
    yield passes.backward, Kernel("BiasActGradient", traffic_bytes)


def _augmentation(values: int, passes: _Passes) -> Iterator[tuple[float, Launch]]:
    """Yields the geometric augmentation at p = 1, in float32, beside which the other transforms cost little."""
    counts = passes.forward, passes.forward, passes.to_images, passes.to_images
    for count, name in zip(counts, AUGMENT_KERNELS, strict=True):
        yield count, Kernel(name, _AUGMENT_IMAGES * 4 * values)


def _convolved(block: _Block, convolution: Convolution, passes: _Passes) -> Iterator[tuple[float, Launch]]:
    for count, each in zip(passes[:3], convolution.passes, strict=True):
        for launch in launches_of(each, _method(block, each)):
            yield count, launch


def _method(block: _Block, convolution: Convolution) -> Method:
    return cheapest_method(convolution) if block.has_choice else Method.LIBRARY
