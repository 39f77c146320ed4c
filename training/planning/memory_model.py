"""Predicts the peak size of a rank's tensors, for any shares and any micro-batch.

footprint.py counts each phase of the real step once, as lines of the form `fixed bytes + bytes a sample * size`. That
needs torch and takes some seconds, so the lines are cached on disk, and a later plan needs neither.

Those counts are of a single rank with one or two micro-batches. This module evaluates them at the size in question, and
adds what a rank holds beyond that:

- the real images of its whole share, which stay on the card for the whole step;
- in the discriminator's head, the samples of minibatch-stddev groups that are larger than the micro-batch or that reach
  into other ranks;
- fakes that are kept until the discriminator's trunk runs over them a second time;
- the reals' forward pass, if the rank runs it early and so holds it during another phase;
- on rank 0, the generation of the sample grid.

The result covers tensors only. `TrainingWorkload` adds the CUDA context, workspaces and the allocator's overhead.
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

# This margin covers the training statistics, and small tensors that pile up over more micro-batches than were counted.
_MARGIN = 1.02

_log = logging.getLogger(__name__)


class _MicroBatches(NamedTuple):
    """How a rank's share is divided, as far as that bears on its memory."""

    # This is the size of the largest micro-batch.
    size: int
    accumulates: bool
    # At most this many of the rank's own samples go through the discriminator's head together.
    own_in_head: int
    # This is the same count with the samples that those groups have on other ranks.
    all_in_head: int

    @property
    def counted(self) -> int:
        """The number of samples that the counted phase had, and that its lines therefore already cover."""
        return self.size * (2 if self.accumulates else 1)


class MemoryModel:
    """Predicts the bytes of a rank's tensors, for one recipe on one kind of card."""

    def __init__(
        self, recipe: Recipe, dataset: Dataset, compute: ComputeSettings, capability: Capability | None
    ) -> None:
        self._recipe = recipe
        self._dataset = dataset
        self._capability = capability
        # These settings do not change the tensors. Fixing them lets runs that differ only in them share one cache
        # entry.
        self._compute = dataclasses.replace(
            compute, nobench=False, deterministic=False, allow_winograd=True, graphs=None
        )
        self._memo = Memo("footprints", (cost_key(recipe, dataset), self._compute, capability))

    def tensor_bytes(
        self, share: int, micro_batch: int, master: bool, has_spare_memory: bool = False, fakes: Fakes = None
    ) -> int:
        """Returns the peak over all phases."""
        return max(self.phase_bytes(share, micro_batch, master, has_spare_memory, fakes).values())

    def phase_bytes(
        self, share: int, micro_batch: int, master: bool, has_spare_memory: bool = False, fakes: Fakes = None
    ) -> dict[str, int]:
        """Returns each phase's peak on a rank with `share` reals, including the weights, their EMA and Adam's state."""
        recipe = self._recipe
        dataset = self._dataset
        invariant = self._compute.invariant
        alone = has_whole_step(recipe, share, fakes)
        fakes = fakes or {name: -(-count * share // recipe.batch) for name, count in fake_counts(recipe).items()}
        sizes = choose_micro_batch_sizes(recipe, dataset.shape, micro_batch, has_spare_memory, alone, invariant)
        pixels = dataset.shape.values
        phases = phases_of(recipe)
        peaks = {}
        for phase in phases:
            size = sizes.in_phase(phase)
            if invariant:
                # Units are computed one by one, so two of them take as much as any number does.
                peaks[phase.name] = self._peak(phase.name, size, True)
                continue
            # A phase is counted as a whole, so each of its passes is taken to be as large as its largest.
            largest = max(1, *(fakes[phase.name] if each.images == "fakes" else share for each in phase.passes))
            if not any(each.d for each in phase.passes):
                peaks[phase.name] = self._peak(phase.name, min(largest, size), largest > size)
                continue
            micro_batches = _micro_batches(recipe, largest, size, alone)
            peaks[phase.name] = self._peak_with_head(
                "joint" if sizes.joint and len(phase.passes) > 1 else phase.name, micro_batches
            )
            # A group's fakes are kept while the discriminator's trunk runs over them a second time.
            if phase.network == "D" and phase.draws_fakes:
                kept = max(micro_batches.own_in_head - micro_batches.counted, 0)
                peaks[phase.name] += kept * pixels * (8 if self._compute.precision == "fp64" else 4)
        if sizes.early_reals and (start := early_start(phases)):
            # The early forward pass stays in memory during `ahead_of`. A sample of it cannot take more than it adds to
            # the peak of its own phase, which is the slope of that phase's steepest line.
            early, ahead_of = start
            accumulates = invariant or share > micro_batch
            peaks[ahead_of.name] += min(share, micro_batch) * self._lines(early.name, accumulates)[0][1]
        if master:
            peaks["grid"] = self.generating_bytes(grid_micro_batch(dataset.shape, micro_batch))
        return {name: round(_MARGIN * peak) + share * pixels for name, peak in peaks.items()}

    def generating_bytes(self, images: int) -> float:
        """Returns the peak while G_ema generates that many images, including the training state."""
        return self._peak("grid", images, False)

    def gradient_bytes(self) -> dict[str, float]:
        """Returns the size of each network's gradient, as it travels between the ranks."""
        return {network: self._peak(network, 1, False) for network in ("G", "D")}

    def _peak_with_head(self, name: str, micro_batches: _MicroBatches) -> float:
        """Returns a phase's peak, plus what the head takes for samples beyond those that were counted."""
        peak = self._peak(name, micro_batches.size, micro_batches.accumulates)
        if micro_batches.all_in_head <= micro_batches.counted:
            return peak
        _, bytes_per_sample = self._lines("head", False)[0]
        return peak + (micro_batches.all_in_head - micro_batches.counted) * bytes_per_sample

    def _peak(self, name: str, size: int, accumulates: bool) -> float:
        return max(fixed + size * each for fixed, each in self._lines(name, accumulates))

    def _lines(self, name: str, accumulates: bool) -> list[tuple[float, float]]:
        """Returns the cached result of `count_lines`, with the steepest line first."""
        if not self._memo.get((name, accumulates)):
            _load_torch()
            from training.planning.footprint import count_lines

            lines = count_lines(name, accumulates, self._recipe, self._dataset, self._compute, self._capability)
            self._memo.put((name, accumulates), lines)
        return self._memo.get((name, accumulates))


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
        own_in_head = max(len(bundle.members) for bundle in bundles)
        return _MicroBatches(
            max(len(samples) for b in bundles for samples in b.micro_batches),
            share > micro_batch,
            own_in_head,
            own_in_head,
        )
    # It is not yet known where in the batch this share will lie, so assume that a group straddles each of its ends.
    borrowed = 2 * (recipe.group - 1)
    own_in_head = min(share, max(micro_batch, recipe.group, borrowed))
    return _MicroBatches(
        min(share, micro_batch), share > micro_batch, own_in_head, min(own_in_head + borrowed, recipe.batch)
    )
