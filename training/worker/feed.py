"""Hands each rank its range of every batch, from the memory into which the loader's workers have decoded it."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from dnnlib.errors import ReportedError
from torch_utils.collectives import ProcessGroup
from training.config.recipe import Recipe
from training.data.dataset import Dataset
from training.data.loader import Loader, batch_indices
from training.engine.losses import Reals
from training.engine.schedule import consecutive


class Feed:
    """One rank's supply of reals. All ranks make theirs together, and must take equally many batches.

    Each machine's first rank has the loader. It tells the others a step ahead that a batch is ready, and they tell it
    when they have copied their part. No pixels pass through it but its own. A rank, or a whole machine, may have none.
    """

    def __init__(
        self,
        dataset: Dataset,
        recipe: Recipe,
        shares: Sequence[int],
        local_ranks: Sequence[int],
        loader: Loader | None,
        process_group: ProcessGroup,
        device: torch.device,
        first_step: int = 0,
    ) -> None:
        self._process_group = process_group
        self._device = device
        self._indices = functools.partial(
            batch_indices, recipe.seed, batch=recipe.batch, dataset_size=len(dataset), offset=recipe.image_offset
        )
        rows = [row for rank, span in enumerate(consecutive(shares)) if rank in local_ranks for row in span]
        # On a machine without any reals, the ranks have nothing to tell each other.
        self._local_ranks = local_ranks if rows else []
        self._steps = range(first_step, recipe.steps)
        self._taken = 0
        # This says why there is no next batch. The one that was taken last is still good, so its step can finish.
        self.failure: ReportedError | None = None
        batches = (self._indices(step)[rows] for step in self._steps)
        self._loading = loader.load(batches, len(rows)) if loader and rows else None
        self.unreadable = loader.unreadable if loader else {}

        ring = process_group.gather(self._loading.ring if self._loading else None)[local_ranks[0]]
        own = consecutive([shares[rank] for rank in local_ranks])[local_ranks.index(process_group.rank)]
        slots = torch.from_numpy(ring.open()) if ring else torch.empty(1, 0, *dataset.shape, dtype=torch.uint8)
        self._slots = slots[:, own.start : own.stop]
        process_group.gather(None)  # Every rank has opened the ring, so the loader may close it at any time.
        self._messages = self._announce_next()

    def take(self) -> Reals:
        if self.failure:
            raise self.failure
        with self._process_group.waiting():
            self.finish_transfers()
            # Pinning uses the current device, which is this rank's own card.
            pixels = torch.empty(self._slots.shape[1:], dtype=torch.uint8, pin_memory=self._device.type == "cuda")
            pixels.copy_(self._slots[self._taken % len(self._slots)])
            reals = Reals(pixels.to(self._device, non_blocking=True), self._indices(self._steps[self._taken]))
            self._taken += 1
            self._messages = self._signal(to_loader=True) + self._announce_next()
        return reals

    def finish_transfers(self) -> None:
        while self._messages:
            self._messages.pop().wait()

    def _announce_next(self) -> list[Any]:
        if self._taken == len(self._steps):
            return []
        try:
            if self._loading:
                self._loading.wait_for_next()
        except ReportedError as error:
            self.failure = error
        return self._signal(to_loader=False)

    def _signal(self, to_loader: bool) -> list[Any]:
        """Starts this rank's side of a message between the loader's rank and each of the machine's others."""
        group = self._process_group
        start = group.start_receiving if to_loader == bool(self._loading) else group.start_sending
        peers = self._local_ranks[1:] if self._loading else self._local_ranks[:1]
        return [start(torch.zeros(1, dtype=torch.uint8), rank) for rank in peers]
