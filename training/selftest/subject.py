"""What one rank's checks run on, and the measures of error that they share."""

import dataclasses
import functools
import gc
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from torch_utils.collectives import ProcessGroup
from training.config.recipe import Recipe
from training.config.run_config import ComputeSettings
from training.config.sizes import ImageShape
from training.data.loader import Loader
from training.engine.state import Networks, new_networks
from training.engine.trainer import build_trainer
from training.inputs import CYCLE_STEPS, Inputs
from training.launch.task import RankContext
from training.networks.numerics import Numerics, device_numerics, uses_tensor_cores, weight_dtype
from training.worker.device import choose_kernels, join_process_group, limit_memory, open_device, take_peak_memory
from training.worker.feed import Feed

AUGMENT_P = 0.6  # A run starts at 0, where the augmentations do nothing.
# The first and the last of these steps run every phase, and ADA moves p before the last.
_STEPS = 0, CYCLE_STEPS - 1, CYCLE_STEPS


class Trained(NamedTuple):
    digest: str
    checksum: tuple[float, ...]  # covers the optimisers too
    finite: list[tuple[str, bool]]  # each update's phase, and whether its gradient was finite
    first_peak_bytes: int  # of the step in which cuDNN tunes itself
    peak_bytes: int


@dataclass
class RankUnderTest:
    """A rank's device, process group and trained steps, made on first use, so a check fails only by what it uses."""

    inputs: Inputs
    rank: RankContext
    loader: Loader | None
    earlier_pids: frozenset[int] = frozenset()
    earlier_digest: str = ""

    @functools.cached_property
    def device(self) -> torch.device:
        return open_device(self.rank)

    @functools.cached_property
    def process_group(self) -> ProcessGroup:
        process_group = join_process_group(self.rank, self.device)
        process_group.before_sending = self.rank.heartbeat.arrive
        return process_group

    def prepare(self, precision: str | None = None) -> Numerics:
        """Sets the memory cap and the kernels as training does. All ranks call this together."""
        compute = dataclasses.replace(self.rank.compute, precision=precision or self.rank.compute.precision)
        process_group = self.process_group
        limit_memory(self.rank.placement, self.rank.number, self.device)
        choose_kernels(self.rank, self.device, process_group, compute)
        return device_numerics(compute, self.device)

    def networks(self) -> Networks:
        dataset = self.inputs.dataset
        return networks_without_zeros(self.inputs.recipe, dataset.shape, dataset.labels.width)

    @functools.cached_property
    def trained(self) -> Trained:
        """The outcome of a few steps of the run's recipe, on its plan and its images."""
        trained = self._train()
        gc.collect()  # A trainer refers to itself, and later checks need its memory.
        return trained

    def _train(self) -> Trained:
        dataset = self.inputs.dataset
        placement = self.rank.placement
        process_group = self.process_group
        recipe = self.inputs.recipe
        recipe = dataclasses.replace(recipe, augment_p=AUGMENT_P, kimg=recipe.kimg_at(len(_STEPS)))
        trainer = build_trainer(
            recipe,
            dataset.shape,
            dataset.labels,
            device=self.device,
            dtype=weight_dtype(self.rank.compute),
            numerics=self.prepare(),
            start=self.networks(),
            process_group=process_group,
            shares=placement.shares,
            fakes=placement.plan.split.fakes,
            micro_batch=self.rank.micro_batch,
            has_spare_memory=self.rank.has_spare_memory,
        )
        state = trainer.state
        state.copy_from_master(process_group)
        feed = Feed(dataset, recipe, placement.shares, placement.local_ranks, self.loader, process_group, self.device)
        peaks = []
        for step in _STEPS:
            state.step = step
            trainer.step(feed.take())
            peaks.append(take_peak_memory(self.device))
        trainer.flush()
        return Trained(state.digest(), state.checksum(), trainer.take_finiteness(), peaks[0], max(peaks[1:]))


def networks_without_zeros(recipe: Recipe, shape: ImageShape, label_dim: int) -> Networks:
    """Returns fresh networks with random biases and noise strengths. Their usual 0 would hide faults in their terms."""
    networks = new_networks(recipe, shape, label_dim)
    generator = torch.Generator().manual_seed(0)
    for parameter in (*networks.G.parameters(), *networks.D.parameters()):
        if not parameter.any():
            parameter.data.normal_(std=0.1, generator=generator)
    return networks


def difference(found: Tensor, expected: Tensor) -> float:
    """Returns the relative L2 distance, or infinity if that is NaN."""
    found = found.cpu().double()
    expected = expected.cpu().double()
    distance = float((found - expected).norm() / expected.norm())
    return math.inf if math.isnan(distance) else distance


def half_the_digits(dtype: torch.dtype, compute: ComputeSettings, device: torch.device) -> float:
    """Returns a tolerance of half the dtype's digits. TF32 has as many as float16.

    Rounding costs a network a digit or two, and a fault nearly all.
    """
    tf32 = device.type == "cuda" and dtype == torch.float32
    tf32 = tf32 and uses_tensor_cores(compute, torch.cuda.get_device_capability(device), dtype)
    return math.sqrt(torch.finfo(torch.float16 if tf32 else dtype).eps)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
