"""Counts the memory of a phase by running the real training step on meta tensors.

Meta tensors have a shape but no data, so a step runs on them in moments and without a card, while a `Counter` records
the live bytes after every allocation. Because this is the code that trains, the counts cannot drift away from it.

A phase makes the same allocations in the same order whatever its micro-batch size, and the live bytes at each moment
are linear in that size. Counting at two sizes therefore gives a line for each moment, and the peak at any size is the
highest of those lines. `MemoryModel` caches the lines and combines them.
"""

import dataclasses
import itertools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from gpu_planner.cards.card import Capability
from torch_utils.counting import META, Counter
from torch_utils.kernels.dispatch import using
from training.augment.pipe import AugmentPipe, augment
from training.augment.transforms import draw_parameters
from training.config.recipe import Recipe
from training.config.run_config import ComputeSettings
from training.config.sizes import ImageShape
from training.data.dataset import Dataset
from training.data.labels import LabelTable
from training.draws import Draws
from training.engine.losses import Reals
from training.engine.phases import PHASES, Phase
from training.engine.schedule import MicroBatchSizes
from training.engine.state import TrainingState
from training.engine.trainer import Trainer, build_trainer
from training.networks.numerics import Numerics, usual_numerics, weight_dtype
from training.worker.grids import generate

# Each phase is counted at these two micro-batch sizes.
_COUNTED_SIZES = 4, 8


@contextmanager
def counted_trainer(
    recipe: Recipe,
    shape: ImageShape,
    labels: LabelTable,
    micro_batch: int | MicroBatchSizes,
    numerics: Numerics,
    dtype: torch.dtype = torch.float32,
) -> Iterator[tuple[Counter, Trainer, Reals]]:
    """Yields a trainer on meta tensors for a lone rank, with its counter. Weights, EMA and Adam count in every peak."""
    with Counter().counting() as counter:
        trainer = build_trainer(
            recipe, shape, labels, device=META, dtype=dtype, numerics=numerics, micro_batch=micro_batch
        )
        pixels = torch.empty(recipe.batch, *shape, dtype=torch.uint8, device=META)
        counter.take()
        yield counter, trainer, Reals(pixels, np.zeros(recipe.batch, np.int64))


def count_lines(
    name: str,
    accumulates: bool,
    recipe: Recipe,
    dataset: Dataset,
    compute: ComputeSettings,
    capability: Capability | None,
) -> list[tuple[float, float]]:
    """Returns pairs of (fixed bytes, bytes a sample). A phase's peak, without the reals, is the largest such sum.

    With `accumulates` the phase accumulates gradients over several micro-batches. `name` is a phase's name, or one of:

    - "joint": the phase that has both reals and fakes, with the two sharing the discriminator's passes
    - "grid": generating rank 0's sample grid
    - "head": the discriminator's head under R1, where the size is the number of samples in its groups
    - "G" or "D": that network's gradient, which does not depend on the size
    """
    with warnings.catch_warnings():
        # Autograd asks CUDA for the number of cards, which creates no context but warns if the driver is broken.
        # `check_torch` reports that problem properly.
        warnings.filterwarnings("ignore", "CUDA initialization")
        small, large = (
            _live_bytes(name, size, accumulates, recipe, dataset, compute, capability) for size in _COUNTED_SIZES
        )
    # Another version of torch may choose an algorithm by size, so that the two records do not match up. The line
    # through the two peaks is still a close estimate.
    if len(small) != len(large):
        small = [max(small)]
        large = [max(large)]
    slopes = [(more - less) / (_COUNTED_SIZES[1] - _COUNTED_SIZES[0]) for less, more in zip(small, large, strict=True)]
    lines: list[tuple[float, float]] = []
    for slope, less in sorted(zip(slopes, small, strict=True), reverse=True):
        fixed = less - slope * _COUNTED_SIZES[0]
        # The lines come steepest first. One that is no higher than the last at a size of 1 never is the peak.
        if not lines or fixed + slope > sum(lines[-1]):
            lines.append((fixed, slope))
    return lines


def _live_bytes(
    name: str,
    size: int,
    accumulates: bool,
    recipe: Recipe,
    dataset: Dataset,
    compute: ComputeSettings,
    capability: Capability | None,
) -> list[int]:
    """Returns the live bytes after each allocation, for one micro-batch size. The real images are not included."""
    samples = size * (2 if accumulates else 1)
    # A phase may use only a part of the batch, so find the smallest batch that gives it enough samples.
    samples_in = next((phase.samples for phase in PHASES if phase.name == name), lambda batch: batch)
    batch = next(batch for batch in itertools.count(samples) if samples_in(batch) >= samples)
    # Under --invariant the stddev groups are the micro-batches.
    recipe = dataclasses.replace(recipe, batch=batch, group=batch * size // samples if compute.invariant else batch)
    numerics = usual_numerics(compute, capability)
    sizes = MicroBatchSizes(size, size, joint=name == "joint", in_units=compute.invariant)
    with (
        counted_trainer(recipe, dataset.shape, dataset.labels, sizes, numerics, weight_dtype(compute)) as counted,
        using(None if compute.kernels == "off" else counted[0], META),
    ):
        counter, trainer, reals = counted
        state = trainer.state
        state.augment_pipe = state.augment_pipe and _WorstCaseAugment(recipe.transforms)
        if name in state.optimisers:
            weights = state.optimisers[name].weights
            return [len(weights) * torch.int64.itemsize if compute.invariant else weights.nbytes]
        if name == "head":
            _differentiate_head_twice(state, size)
        elif name == "grid":
            _generate_grid(state, size, numerics)
        else:
            _run_phase(trainer, _phase_named(trainer, name), reals, accumulates and not compute.invariant)
        return [live - reals.pixels.nbytes for live in counter.timeline]


def _phase_named(trainer: Trainer, name: str) -> Phase:
    if name == "joint":
        return next(phase for phase in trainer.phases if len(phase.passes) > 1)
    return next(phase for phase in trainer.phases if phase.name == name)


def _run_phase(trainer: Trainer, phase: Phase, reals: Reals, has_gradients: bool) -> None:
    """Runs one phase with everything in memory that would be there in the middle of training."""
    place = trainer.phases.index(phase)
    # The trainer applies an update only during the following phase, so the previous phase's gradient is still in
    # memory. Running that phase without its loss recreates this.
    before = next(
        other for other in reversed([*trainer.phases[place:], *trainer.phases[:place]]) if other.interval == 1
    )
    trainer.run_phase(_without_work(before), reals)
    # When autograd accumulates, the earlier micro-batches have already allocated the gradients.
    if has_gradients:
        for parameter in trainer.state.optimisers[phase.network].parameters:
            parameter.grad = torch.empty_like(parameter)
    trainer.run_phase(phase, reals)
    trainer.flush()


def _without_work(phase: Phase) -> Phase:
    return dataclasses.replace(phase, loss=lambda losses: lambda reals, sums, scale: None, feeds=())


def _generate_grid(state: TrainingState, images: int, numerics: Numerics) -> None:
    z, labels = (state.pl_mean.new_empty(images, width) for width in (state.G.z_dim, state.G.c_dim))
    generate(state.G_ema, z, labels, numerics)


class _WorstCaseAugment(AugmentPipe):
    """An AugmentPipe that shifts images by their whole width and height.

    Without the kernels, the warp pads an image by as much as the transform moves it. So this is its largest footprint.
    """

    def forward(self, images: Tensor, draws: Draws | None = None) -> Tensor:
        assert draws is not None
        size = np.array(images.shape[:1:-1])
        drawn = draw_parameters(self.transforms, 0, size, draws)
        shifted = {name: value + size if name in ("xint", "xfrac") else value for name, value in drawn.items()}
        return augment(images, lambda _: shifted, draws)


def _differentiate_head_twice(state: TrainingState, members: int) -> None:
    """Runs the discriminator's head as R1 does, on one group with that many members."""
    features = state.pl_mean.new_empty(members, state.D.b4.in_channels, *state.D.init_res).requires_grad_()
    logits = state.D.head(features, state.D.embed(features.new_empty(members, state.D.c_dim)), [members])
    torch.autograd.grad(logits.sum(), features, create_graph=True)[0].square().sum().backward(inputs=[features])
