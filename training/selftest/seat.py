"""One rank's means for its checks. Each is made when first needed, so that a check fails only by what it uses."""

import dataclasses
import functools
import gc
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from torch_utils.collectives import Team
from training.data.feed import Feed
from training.data.loader import Loader
from training.jobs.job import CYCLE_STEPS
from training.learning.pacing import choose_pacing
from training.learning.state import Networks, State, new_networks
from training.learning.step import Trainer
from training.networks.numerics import Numerics
from training.rank.device import prepare_device, take_peak_memory
from training.rank.precision import weight_dtype
from training.recipe import Recipe
from training.selftest.task import SelfTest

AUGMENT_P = 0.6  # a run starts at 0, where the augmentations do nothing
# The first and the last run every phase, and ADA moves before the last.
_STEPS = 0, CYCLE_STEPS - 1, CYCLE_STEPS


class Trained(NamedTuple):
    digest: str
    checksum: tuple[float, ...]  # which covers the optimisers too
    finite: list[tuple[str, bool]]  # each update's phase, and whether its gradient was
    first_peak_bytes: int  # of the step in which cuDNN tunes itself
    peak_bytes: int


@dataclass
class Seat:
    job: SelfTest  # with this rank's own precision
    rank: int
    device: torch.device
    loader: Loader | None
    join: Callable[[], Team]

    @functools.cached_property
    def team(self) -> Team:
        return self.join()

    def prepare(self, precision: str | None = None) -> Numerics:
        """As for training. All ranks must call it together."""
        computing = dataclasses.replace(self.job.computing, precision=precision or self.job.computing.precision)
        return prepare_device(dataclasses.replace(self.job, computing=computing), self.device, self.team).numerics

    def networks(self) -> Networks:
        dataset = self.job.dataset
        return lively_networks(self.job.recipe, dataset.resolution, dataset.channels, dataset.labels.width)

    @functools.cached_property
    def trained(self) -> Trained:
        """After a few steps of the job's recipe, on its plan and its images."""
        trained = self._train()
        gc.collect()  # a trainer refers to itself, and later checks need its memory
        return trained

    def _train(self) -> Trained:
        job, team, numerics = self.job, self.team, self.prepare()
        recipe = dataclasses.replace(job.recipe, augment_p=AUGMENT_P, kimg=len(_STEPS) * job.recipe.batch / 1000)
        state = State(self.networks(), recipe, self.device, weight_dtype(job.computing))
        state.take_masters(team)
        shares = [rank.share for rank in job.plan.ranks]
        pacing = choose_pacing(recipe, job.dataset.resolution, job.plan.ranks[self.rank].micro_batch)
        trainer = Trainer(state, recipe, job.dataset.labels, shares, pacing, team, numerics)
        feed = Feed(job.dataset, recipe, shares, job.local_ranks, self.loader, team, self.device)
        peaks = []
        for step in _STEPS:
            state.step = step
            trainer.step(feed.take())
            peaks.append(take_peak_memory(self.device))
        trainer.settle()
        return Trained(state.digest(), state.checksum(), trainer.take_finiteness(), peaks[0], max(peaks[1:]))


def lively_networks(recipe: Recipe, resolution: int, channels: int, label_dim: int) -> Networks:
    """Biases and noise strengths start at 0, which would hide any fault in their terms."""
    networks, generator = new_networks(recipe, resolution, channels, label_dim), torch.Generator().manual_seed(0)
    for parameter in (*networks.G.parameters(), *networks.D.parameters()):
        if not parameter.any():
            parameter.data.normal_(std=0.1, generator=generator)
    return networks
