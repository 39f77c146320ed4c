"""The tensors that a rank holds at its peak, for any shares and micro-batch.

Each phase of the real step is counted on meta tensors. At each moment of it the live tensors are a fixed amount plus an
amount for each sample, and the peak is the largest such sum. Counts are cached.
"""

import dataclasses
import functools
import logging
import sys
from typing import NamedTuple

from dnnlib.files import Memo
from dnnlib.imports import lasting_imports
from gpu_planner.cards.card import Capability
from gpu_planner.plans.workload import Fakes
from training.config.recipe import Recipe
from training.config.run_config import ComputeSettings
from training.data.dataset import Dataset
from training.engine.phases import early_start, fake_counts, has_whole_step, phases_of
from training.engine.schedule import choose_micro_batch_sizes, grid_micro_batch, make_schedule
from training.planning.fingerprint import cost_key

_MARGIN = 1.02  # for the statistics, and for what the two micro-batches that are counted leave out

_log = logging.getLogger(__name__)


class _MicroBatches(NamedTuple):
    """How a rank's share is divided, as far as that bears on its memory."""

    size: int  # the largest micro-batch
    several: bool
    own: int  # the most samples of this rank that go through the discriminator's head together
    members: int  # with those of other ranks

    @property
    def counted(self) -> int:
        return self.size * (2 if self.several else 1)


class MemoryModel:
    """Predicts the bytes of a rank's tensors, for one recipe on one kind of card."""

    def __init__(
        self, recipe: Recipe, dataset: Dataset, compute: ComputeSettings, capability: Capability | None
    ) -> None:
        self._recipe = recipe
        self._dataset = dataset
        self._capability = capability
        self._compute = dataclasses.replace(
            compute, nobench=False, deterministic=False, allow_winograd=True, graphs=None
        )
        self._memo = Memo("footprints", (cost_key(recipe, dataset), self._compute, capability))

    def tensor_bytes(
        self, share: int, micro_batch: int, master: bool, has_spare_memory: bool = False, fakes: Fakes = None
    ) -> int:
        return max(self.phase_bytes(share, micro_batch, master, has_spare_memory, fakes).values())

    def phase_bytes(
        self, share: int, micro_batch: int, master: bool, has_spare_memory: bool = False, fakes: Fakes = None
    ) -> dict[str, int]:
        """Returns each phase's peak on a rank with `share` reals, including the weights, their EMA and Adam's state."""
        recipe = self._recipe
        dataset = self._dataset
        alone = has_whole_step(recipe, share, fakes)
        fakes = fakes or {name: -(-count * share // recipe.batch) for name, count in fake_counts(recipe).items()}
        sizes = choose_micro_batch_sizes(recipe, dataset.shape, micro_batch, has_spare_memory, alone)
        pixels = dataset.shape.values
        phases = phases_of(recipe)
        peaks = {}
        for phase in phases:
            size = sizes.in_phase(phase)
            # A phase is counted as a whole, so each of its passes is taken to be as large as its largest.
            largest = max(1, *(fakes[phase.name] if each.images == "fakes" else share for each in phase.passes))
            if not any(each.d for each in phase.passes):
                peaks[phase.name] = self._peak(phase.name, min(largest, size), largest > size)
                continue
            micro_batches = _micro_batches(recipe, largest, size, alone)
            peaks[phase.name] = self._with_head(
                "joint" if sizes.joint and phase.passes[1:] else phase.name, micro_batches
            )
            if phase.network == "D" and phase.draws_fakes:  # They are kept while the trunk runs over them again.
                kept = max(micro_batches.own - micro_batches.counted, 0)
                peaks[phase.name] += kept * pixels * (8 if self._compute.precision == "fp64" else 4)
        if sizes.early_reals and (start := early_start(phases)):
            # A sample whose forward pass is held takes no more than it adds to its own phase's peak.
            early, ahead_of = start
            peaks[ahead_of.name] += min(share, micro_batch) * self._lines(early.name, share > micro_batch)[0][1]
        if master:
            peaks["grid"] = self.drawing_bytes(grid_micro_batch(dataset.shape, micro_batch))
        return {name: round(_MARGIN * peak) + share * pixels for name, peak in peaks.items()}

    def drawing_bytes(self, images: int) -> float:
        """Returns the peak while G_ema generates that many images, including the training state."""
        return self._peak("grid", images, False)

    def gradient_bytes(self) -> dict[str, float]:
        """Returns the size of each network's gradient."""
        return {network: self._peak(network, 1, False) for network in ("G", "D")}

    def _with_head(self, name: str, micro_batches: _MicroBatches) -> float:
        peak = self._peak(name, micro_batches.size, micro_batches.several)
        if micro_batches.members <= micro_batches.counted:
            return peak
        _, for_each_member = self._lines("head", False)[0]
        return peak + (micro_batches.members - micro_batches.counted) * for_each_member

    def _peak(self, name: str, size: int, several: bool) -> float:
        return max(fixed + size * each for fixed, each in self._lines(name, several))

    def _lines(self, name: str, several: bool) -> list[tuple[float, float]]:
        """Returns the cached result of `count_lines`, with the steepest line first."""
        if not self._memo.get((name, several)):
            _load_torch()
            from training.planning.footprint import count_lines

            lines = count_lines(name, several, self._recipe, self._dataset, self._compute, self._capability)
            self._memo.put((name, several), lines)
        return self._memo.get((name, several))


@functools.cache
def _load_torch() -> None:
    """Imports torch, which a cached plan does without. Counting takes some seconds, so a terminal gets a notice."""
    if sys.stderr.isatty() and "torch" not in sys.modules:
        _log.info("Counting the step's memory, once for each recipe.")
    with lasting_imports():
        import torch._dynamo  # noqa: F401 (the first operation on a meta tensor would import it)


@functools.lru_cache(maxsize=4096)
def _micro_batches(recipe: Recipe, share: int, micro_batch: int, alone: bool) -> _MicroBatches:
    if alone:
        bundles = make_schedule([share], 0, micro_batch, recipe.group).bundles
        own = max(len(bundle.members) for bundle in bundles)
        return _MicroBatches(
            max(len(samples) for b in bundles for samples in b.micro_batches), share > micro_batch, own, own
        )
    # Where the share will lie is unknown, so allow for a group that straddles each end.
    borrowed = 2 * (recipe.group - 1)
    own = min(share, max(micro_batch, recipe.group, borrowed))
    return _MicroBatches(min(share, micro_batch), share > micro_batch, own, min(own + borrowed, recipe.batch))
