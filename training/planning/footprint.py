"""What a rank's step would take on a card, counted on meta tensors through the real step."""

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
from training.augment.parameters import draw_parameters
from training.augment.pipe import AugmentPipe, augment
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

_SIZES = 4, 8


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
    name: str, several: bool, recipe: Recipe, dataset: Dataset, compute: ComputeSettings, capability: Capability | None
) -> list[tuple[float, float]]:
    """Returns pairs of (fixed bytes, bytes a sample). A phase's peak, without the reals, is the largest such sum.

    With `several` the phase accumulates gradients over micro-batches. `name` may also be "joint" (Dmain with shared
    passes), "grid" (rank 0's sample grid), "head" (the head in R1, by its members), or "G" or "D" (its gradient).
    """
    with warnings.catch_warnings():
        # Autograd asks CUDA how many cards there are, which makes no context. `check_torch` explains a failure.
        warnings.filterwarnings("ignore", "CUDA initialization")
        # Any micro-batch size makes the same allocations in the same order, so two sizes give each moment's line.
        small, large = (_timeline(name, size, several, recipe, dataset, compute, capability) for size in _SIZES)
    if len(small) != len(large):  # Another torch may run an op differently. The line through the peaks is still close.
        small = [max(small)]
        large = [max(large)]
    slopes = [(more - less) / (_SIZES[1] - _SIZES[0]) for less, more in zip(small, large, strict=True)]
    lines: list[tuple[float, float]] = []
    for slope, less in sorted(zip(slopes, small, strict=True), reverse=True):
        fixed = less - slope * _SIZES[0]
        if not lines or fixed + slope > sum(lines[-1]):  # or else a steeper line is above it from one sample on
            lines.append((fixed, slope))
    return lines


def _timeline(
    name: str,
    size: int,
    several: bool,
    recipe: Recipe,
    dataset: Dataset,
    compute: ComputeSettings,
    capability: Capability | None,
) -> list[int]:
    samples = size * (2 if several else 1)
    of_batch = next((phase.samples for phase in PHASES if phase.name == name), lambda batch: batch)
    batch = next(batch for batch in itertools.count(samples) if of_batch(batch) >= samples)
    recipe = dataclasses.replace(recipe, batch=batch, group=batch)
    numerics = usual_numerics(compute, capability)
    sizes = MicroBatchSizes(size, size, joint=name == "joint")
    with (
        counted_trainer(recipe, dataset.shape, dataset.labels, sizes, numerics, weight_dtype(compute)) as counted,
        using(None if compute.kernels == "off" else counted[0], META),
    ):
        counter, trainer, reals = counted
        state = trainer.state
        state.augment_pipe = state.augment_pipe and _FurthestShift(recipe.transforms)
        if name in state.optimisers:
            return [state.optimisers[name].weights.nbytes]
        if name == "head":
            _differentiate_head_twice(state, size)
        elif name == "grid":
            _draw(state, size, numerics)
        else:
            _run_phase(trainer, "Dmain" if name == "joint" else name, reals, several)
        return [live - reals.pixels.nbytes for live in counter.timeline]


def _run_phase(trainer: Trainer, name: str, reals: Reals, several: bool) -> None:
    place = [phase.name for phase in trainer.phases].index(name)
    phase = trainer.phases[place]
    # The update of the last phase before it that runs in every step is still pending.
    before = next(
        other for other in reversed([*trainer.phases[place:], *trainer.phases[:place]]) if other.interval == 1
    )
    trainer.run_phase(_without_work(before), reals)
    if several:  # earlier groups have left gradients
        for parameter in trainer.state.optimisers[phase.network].parameters:
            parameter.grad = torch.empty_like(parameter)
    trainer.run_phase(phase, reals)
    trainer.flush()


def _without_work(phase: Phase) -> Phase:
    return dataclasses.replace(phase, loss=lambda losses: lambda reals, sums, scale: None, feeds=())


def _draw(state: TrainingState, images: int, numerics: Numerics) -> None:
    z, labels = (state.pl_mean.new_empty(images, width) for width in (state.G.z_dim, state.G.c_dim))
    generate(state.G_ema, z, labels, numerics)


class _FurthestShift(AugmentPipe):
    """An AugmentPipe that shifts images by a whole side. The plain warp takes more memory the further it reaches."""

    def forward(self, images: Tensor, draws: Draws | None = None) -> Tensor:
        assert draws is not None
        size = np.array(images.shape[:1:-1])
        drawn = draw_parameters(self.transforms, 0, size, draws)
        shifted = {name: value + size if name in ("xint", "xfrac") else value for name, value in drawn.items()}
        return augment(images, lambda _: shifted, draws)


def _differentiate_head_twice(state: TrainingState, members: int) -> None:
    features = state.pl_mean.new_empty(members, state.D.b4.in_channels, *state.D.init_res).requires_grad_()
    logits = state.D.head(features, state.D.embed(features.new_empty(members, state.D.c_dim)), [members])
    torch.autograd.grad(logits.sum(), features, create_graph=True)[0].square().sum().backward(inputs=[features])
