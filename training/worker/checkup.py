"""Rank 0 checks each snapshot's health here, and shows what the discriminator sees. None of it changes the training."""

import functools
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import asdict, replace
from torch import Tensor

from dnnlib.errors import InputError, ReportedError, first_line, ran_out_of_memory
from dnnlib.terminal import RUN_LOG
from torch_utils.upload import upload
from training.config.derivation import base_recipe
from training.config.resume_command import flags_to_repeat
from training.config.sizes import group_sizes
from training.data.dataset import Dataset
from training.data.loader import Indices, Loader, shuffled
from training.diagnosis.cures import HARMLESS_P, Training, cures_for, is_young
from training.diagnosis.examiner import Described, Examiner, Pixels, in_parts, random_reals
from training.engine.schedule import in_micro_batches
from training.events import HealthChecked
from training.report.html import AUGMENTED_REALS
from training.rundir.codec import encode
from training.rundir.folder import OpenFolder, writing
from training.rundir.health import Figures, HealthLine, read_health
from training.worker.algorithms import apart_from_training
from training.worker.grids import Grid, as_pixels
from training.worker.setup import Worker

_FAKES = 128
# The discriminator scores this many held-out images and as many others. If there are fewer, they are taken repeatedly.
_SCORED = 256
# Once the run has been told to stop, the reals may take only this long to read.
_SECONDS_WHILE_STOPPING = 1


class _NoTime(Exception):
    """The run is stopping, and the reals take too long to read."""


class Checkup:
    def __init__(self, worker: Worker, folder: OpenFolder, loader: Loader, grid: Grid) -> None:
        self._worker = worker
        self._inputs = worker.inputs
        self._dataset = worker.inputs.dataset
        self._state = worker.trainer.state
        self._folder = folder
        self._loader = loader
        self._grid = grid
        self._began = 0.0

    def run(self, snapshot: Path, grid_fakes: Pixels | None = None) -> None:
        """Checks the present step, whose sample grid has those fakes. A check that fails does not end the run."""
        worker = self._worker
        self._began = time.monotonic()
        try:
            line = apart_from_training(worker.device, worker.rank.compute, lambda: self._check(grid_fakes))
        except _NoTime:
            return
        except (ReportedError, OSError, RuntimeError, MemoryError) as error:
            if not (isinstance(error, ReportedError | OSError) or ran_out_of_memory(error)):
                raise
            RUN_LOG.warning(f"the snapshot's health could not be checked: {first_line(error)}.")
            return
        if line:
            line = replace(line, seconds=time.monotonic() - self._began)
            worker.rank.emit(HealthChecked(snapshot, self._kimg, tuple(line.findings), encode(line)))

    @property
    def _kimg(self) -> float:
        return self._inputs.recipe.kimg_at(self._state.step)

    @torch.no_grad()
    def _check(self, grid_fakes: Pixels | None) -> HealthLine | None:
        self._save_augmented_reals()
        recipe = self._inputs.recipe
        # After one step the networks are still those that the run began with.
        if self._state.step <= 1 < recipe.steps:
            return None
        kimg = self._kimg
        history = [line for line in read_health(self._folder.handle) if (line.kimg or 0) < kimg]
        figures = self._examine(grid_fakes, was_leaking=any("leak" in line.findings for line in history[-1:]))
        line = HealthLine(**asdict(figures), kimg=kimg)
        if held_out := self._dataset.held_out:
            # The findings count even if there is no time for the scores, or no held-out image can be read.
            with suppress(_NoTime), writing("the held-out images' score", errors=InputError):
                scores = {
                    "score_trained": self._mean_score(self._dataset),
                    "score_held_out": self._mean_score(held_out),
                }
                line = replace(line, **scores)
        if is_young(recipe, kimg, self._inputs.transfer is not None):
            return line
        training = Training(
            recipe=recipe,
            usual=base_recipe(recipe.cfg, self._dataset.shape, recipe.batch),
            p=self._state.augment_p,
            folder=self._folder.path,
            flags=flags_to_repeat(self._inputs.config),
            visible_devices=self._inputs.visible_devices,
        )
        return replace(line, cures=cures_for(figures, [*history, line], training))

    def _examine(self, grid_fakes: Pixels | None, was_leaking: bool) -> Figures:
        worker = self._worker
        examiner = self._examiner
        # The labels must be as common as among the reals, whereas a grid gives each class a row. Without labels, the
        # grid's fakes serve if there are enough.
        labelled_as = random_reals(self._dataset, range(_FAKES))
        parts: Iterable[Pixels]
        if grid_fakes is not None and len(grid_fakes) >= _FAKES and not self._dataset.labels.width:
            parts = [grid_fakes[:_FAKES]]
        else:
            parts = self._grid.draw(labelled_as, self._state.G_ema, worker.numerics, worker.rank.micro_batch)
        fakes = Described.joined(map(examiner.describe, parts))
        p = self._state.augment_p
        figures = examiner.examine(fakes, labelled_as, p).figures
        if p >= HARMLESS_P or was_leaking:
            return figures
        # No leak begins at so low a p. Soon after a transfer, the fakes are merely of something else.
        return replace(figures, leak_kind=None, findings=[each for each in figures.findings if each != "leak"])

    @functools.cached_property
    def _examiner(self) -> Examiner:
        return Examiner(self._dataset, self._read)

    def _read(self, indices: Indices, dataset: Dataset | None = None) -> Iterator[Pixels]:
        """Yields the pixels in parts. The loader's workers have only the images that are trained on."""
        rank = self._worker.rank
        for part in in_parts(indices, self._dataset):
            if rank.stop.is_set() and time.monotonic() - self._began > _SECONDS_WHILE_STOPPING:
                raise _NoTime
            rank.heartbeat.beat(patient=True)
            is_held_out = dataset is not None and dataset is not self._dataset
            yield dataset.read_or_replace(part.tolist())[0] if dataset and is_held_out else self._loader.read(part)

    def _save_augmented_reals(self) -> None:
        path = self._folder.handle / AUGMENTED_REALS
        with writing(AUGMENTED_REALS):
            if not self._worker.trainer.augments:
                path.unlink(missing_ok=True)
                return
            seen = self._as_seen(self._corner_pixels, self._dataset, self._grid.corner.ravel(), "shown")
            pixels = np.concatenate([as_pixels(images).cpu().numpy() for images in seen])
            self._grid.save(pixels, path, columns=self._grid.corner.shape[1])

    @functools.cached_property
    def _corner_pixels(self) -> Pixels:
        return np.concatenate(list(self._read(self._grid.corner.ravel())))

    def _mean_score(self, dataset: Dataset) -> float | None:
        """Returns the discriminator's mean logit. Both sets of images get the same augmentations, for a fair gap."""
        D, recipe = self._state.D, self._worker.recipe
        indices = np.resize(shuffled(recipe.seed, 0, len(dataset)), _SCORED)
        logits = []
        # The images are scored a batch at a time, so that the stddev groups are like those of training.
        for number, batch in enumerate(np.array_split(indices, max(_SCORED // recipe.batch, 1))):
            pixels = np.concatenate(list(self._read(batch, dataset)))
            seen = self._as_seen(pixels, dataset, batch, f"scored/{number}")
            features = torch.cat([D.trunk(images, self._worker.numerics) for images in seen])
            embedding = D.embed(upload(dataset.labels.rows(batch), features.device, features.dtype))
            logits.append(D.head(features, embedding, group_sizes(len(batch), recipe.group)))
        mean = torch.cat(logits).mean()
        return float(mean) if mean.isfinite() else None

    def _as_seen(self, pixels: Pixels, dataset: Dataset, indices: Indices, purpose: str) -> Iterator[Tensor]:
        """Yields the images as the discriminator would get them now, a micro-batch at a time."""
        like = self._state.pl_mean
        size = self._worker.recipe.batch
        # An extension may count on its samples being places in a batch, so more images count as several batches.
        for start in range(0, len(pixels), size):
            labels = dataset.labels.rows(indices[start : start + size])
            for samples in in_micro_batches(range(len(labels)), max(self._worker.rank.micro_batch, 1)):
                images = torch.from_numpy(pixels[start + np.array(samples)]).to(like.device).to(like.dtype) / 127.5 - 1
                rows = upload(labels[list(samples)], like.device, like.dtype) if dataset.labels.width else None
                yield self._worker.trainer.as_seen(images, rows, samples, f"{purpose}/{start}")
