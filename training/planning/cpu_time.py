"""Estimates a training step's time on the CPU, from the same launches that are priced for a card."""

from dnnlib.cost_model import Convolution, Kernel, Launches, Product
from training.config.recipe import Recipe
from training.config.run_config import ComputeSettings
from training.config.sizes import ImageShape
from training.planning.step_work import step_work
from training.planning.time_model import StepCost

# These figures are fitted to whole steps from 32 to 128 px on an AMD EPYC, with AVX2 and with AVX-512.
# `python -m benchmarks first-run` compares the estimate with a run.

# One core does this many operations in a second, or moves this many bytes.
_CPU_FLOPS = 1e11
_CPU_BYTES = 1e10
_CPU_FLOAT64_SLOWDOWN = 6
# Python and the small operations take this long for a micro-batch, for each resolution of the networks.
_BLOCK_SECONDS = 0.008
_BLOCK_SECONDS_WITH_GRAPHS = 0.002
_BLOCK_SECONDS_WITHOUT_KERNELS = 0.025
# Each further thread helps less than the one before: n threads are as fast as n to this power. In a small step much of
# the gain is lost to moving tensors between the cores' caches.
_SCALING = 0.7
_SCALING_OF_SMALL_STEP = 0.3

# A step is small if one tap of one convolution at every resolution takes no more multiplications than this.
_MAX_SMALL_STEP_PRODUCTS = 1 << 26

# Two is the fewest samples of which every phase gets its usual part.
_SAMPLES = 2


def is_small_step(recipe: Recipe, shape: ImageShape, compute: ComputeSettings) -> bool:
    """Says whether the CPU's kernels do the convolutions, and leave torch no work that is worth a second thread."""
    products = sum(width * width * rows * columns for width, rows, columns in recipe.activations_for(shape).values())
    has_direct_convolutions = compute.kernels != "off" and compute.precision in ("auto", "fp32")
    return has_direct_convolutions and recipe.batch * products <= _MAX_SMALL_STEP_PRODUCTS


def cpu_cost(
    recipe: Recipe, shape: ImageShape, compute: ComputeSettings, threads: int, alone: bool = False
) -> StepCost:
    """Returns a rank's cost. One that is `alone` replays a small step as graphs by default."""
    is_small = is_small_step(recipe, shape, compute)
    # Under --invariant torch keeps to one thread, and only the kernels have more, as in a small step.
    speed = threads ** (_SCALING_OF_SMALL_STEP if is_small or compute.invariant else _SCALING)
    in_g, in_d, fixed = (_seconds(launches) / speed for launches in step_work(recipe, shape, compute, None, _SAMPLES))
    block_seconds = _BLOCK_SECONDS
    if compute.kernels == "off":
        block_seconds = _BLOCK_SECONDS_WITHOUT_KERNELS
    elif compute.graphs or (compute.graphs is None and is_small and alone and recipe.extension is None):
        block_seconds = _BLOCK_SECONDS_WITH_GRAPHS
    overhead = len(recipe.widths_for(shape)) * block_seconds
    return StepCost((in_g + in_d) / _SAMPLES, fixed + overhead, in_g=in_g / (in_g + in_d))


def cpu_flops(threads: int) -> float:
    """Returns the operations a second of large convolutions and products."""
    return _CPU_FLOPS * threads**_SCALING


def _seconds(launches: Launches) -> float:
    total = 0.0
    for count, launch in launches:
        if isinstance(launch, Kernel):
            total += count * launch.traffic_bytes / _CPU_BYTES
        elif isinstance(launch, Convolution | Product):
            total += count * launch.flops / _CPU_FLOPS * (_CPU_FLOAT64_SLOWDOWN if launch.value_bytes == 8 else 1)
    return total
