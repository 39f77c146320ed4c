"""Rank 0 saves a run here: its checkpoints, its snapshots with their sample grids, and its manifest.

A save that fails during training is only a warning, since the next may work. The last save has no next, so `finish`
keeps trying, and meanwhile saves a copy of the run elsewhere.
"""

import dataclasses
import functools
import json
import os
import shlex
import shutil
import time
from datetime import datetime, timezone
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from dnnlib.errors import RunError
from dnnlib.processes import temporary_folder
from dnnlib.terminal import RUN_LOG
from gpu_planner.plans.json_output import plan_json
from training.config.resume_command import resume_command
from training.data.loader import Loader
from training.events import CheckpointSaved, SnapshotSaved
from training.inputs import Inputs
from training.rundir.checkpoint import (
    CHECKSUMS,
    Checkpoint,
    checkpoint_files,
    keep_checksums,
    thin_checkpoints,
    write_checkpoint,
)
from training.rundir.codec import decode
from training.rundir.folder import PARENT_COPY, RESCUED, OpenFolder, writing
from training.rundir.health import read_health
from training.rundir.logs import retire_scores, snapshot_name
from training.rundir.points import move_aside, prune_snapshots
from training.rundir.progress import Progress, diverged
from training.rundir.record import (
    CardPlan,
    CheckpointDocument,
    Computing,
    Counters,
    DatasetRecord,
    PlanEntry,
    Settings,
    SnapshotEntry,
    SourceCode,
    history,
    steps_of_changes,
    write_manifest,
)
from training.snapshots.writer import write_snapshot
from training.worker import provenance
from training.worker.algorithms import apart_from_training
from training.worker.checkup import Checkup
from training.worker.grids import Grid
from training.worker.invariance import describe_departure
from training.worker.setup import Worker

# How long the last save is retried. Slurm and torchrun kill a job 30 s after they have told it to stop, but a run that
# has no checkpoint anywhere has nothing to lose by trying for longer.
_TRYING_SECONDS = 20
_TRYING_SECONDS_WITHOUT_A_COPY = 60
_PAUSE_SECONDS = 1


class Checkpointer:
    """Saves a run. A file that cannot be written gets only a warning, since there may be room again later."""

    def __init__(self, inputs: Inputs, worker: Worker, folder: OpenFolder, loader: Loader) -> None:
        assert inputs.contents is not None
        self.folder = folder
        self._files = folder.handle
        self._inputs = inputs
        self._worker = worker
        self._state = worker.trainer.state
        self._checksums = inputs.contents.checksums
        self._labels = {"labels": inputs.dataset.labels.facts} if inputs.dataset.labels.width else {}
        self._grid = Grid(inputs.dataset, inputs.recipe.seed, inputs.config.snap_res)
        self._checkup = Checkup(worker, folder, loader, self._grid)
        place = os.path.relpath(inputs.dataset.archive.path, folder.path.resolve()) if inputs.config.data else None
        self._settings = Settings(
            recipe_document=inputs.recipe.to_document(),
            options=inputs.stored_options,
            dataset=DatasetRecord.of(inputs.contents, from_run_folder=place),
        )
        checkpoint = worker.rank.attempt.checkpoint
        # A branch starts from a copy of its parent's checkpoint, and so has none of its own yet.
        self._own_checkpoint = checkpoint if checkpoint and checkpoint.path.name != PARENT_COPY else None
        self._saved_kimg = self.kimg if self._own_checkpoint else None
        # The reals are read before anything is written, so that a dataset that cannot be read leaves no folder.
        same_reals = self._state.step and self._own_checkpoint and not self._has_other_reals(self._own_checkpoint)
        self._reals = None if same_reals else loader.read(self._grid.indices)
        self._manifest = history(self._files, self._state.step)
        self._manifest.settings = self._settings
        self._manifest.parent = inputs.parent or self._manifest.parent
        self._manifest.plans.append(self._plan_entry(worker.rank.attempt.reason))
        if departure := describe_departure(self._manifest.plans_from_the_beginning):
            RUN_LOG.warning(departure)
        # The checkpoints from just before each change of settings are never thinned out, so a change can be undone.
        self._steps_of_changes = steps_of_changes(self._manifest.plans)

    @property
    def kimg(self) -> float:
        return self._inputs.recipe.kimg_at(self._state.step)

    @property
    def has_checkpoint(self) -> bool:
        return self._saved_kimg == self.kimg

    @property
    def has_snapshot(self) -> bool:
        return any(entry.step == self._state.step for entry in self._manifest.snapshots[-1:])

    @property
    def is_saved(self) -> bool:
        return self.has_checkpoint and self.has_snapshot

    @property
    def has_unsaved_changes(self) -> bool:
        """Whether the recipe or the images change at this step. Its checkpoint is then kept as it is, to go back to."""
        own = self._own_checkpoint
        recipe = self._inputs.recipe
        if not own or not own.step == self._state.step < recipe.steps:
            return False
        return dataclasses.replace(own.recipe, kimg=recipe.kimg) != recipe or self._has_other_reals(own)

    @property
    def bytes_of_a_save(self) -> int:
        """A little more than a checkpoint and a snapshot take."""
        return 2 * sum(tensor.nbytes for tensor in self._state.tensors().values()) + (1 << 20)

    @property
    def snapshot_path(self) -> Path:
        return self.folder.path / self._snapshot_name

    def resume_command(self, folder: Path) -> str:
        return resume_command(folder, self._inputs.config, self._inputs.visible_devices)

    def begin(self, progress: Progress) -> None:
        """Writes the files that an attempt starts with, including a checkpoint if the run or its settings are new."""
        checkpoint = self._worker.rank.attempt.checkpoint
        if checkpoint and checkpoint.contents.digest != self._settings.dataset.digest:
            with writing("the earlier dataset's checksums"):
                keep_checksums(self._files, checkpoint.contents)
        self._save_manifest()
        own = self._own_checkpoint
        is_new = not own or not own.document.is_same_as(self._settings)
        if is_new and not self.has_unsaved_changes:
            self.save_checkpoint(progress)
        if self._reals is not None:
            with writing("reals.png"):
                self._grid.save(self._reals, self._files / "reals.png")
            self._reals = None
        if not self._state.step:
            self.save_grid("fakes_init.png")
        # A stop may have cut this snapshot's check short. It must not be scored, and perhaps be the best, without one.
        if (
            progress.metrics_due
            and self.has_snapshot
            and self.kimg not in (one.kimg for one in read_health(self._files))
        ):
            self._checkup.run(self.snapshot_path)

    def record_plan(self, reason: str) -> None:
        self._manifest.plans.append(self._plan_entry(reason))
        self._save_manifest()

    def save_checkpoint(self, progress: Progress) -> None:
        kept = "" if self._saved_kimg is None else f" The one from {self._saved_kimg:g} kimg is kept."
        with writing("the checkpoint", kept):
            name = self._write_checkpoint(self._files, progress).name
            self._saved_kimg = self.kimg
            (self._files / PARENT_COPY).unlink(missing_ok=True)
            thin_checkpoints(self._files, self._inputs.kept_checkpoints, self._steps_of_changes)
            self._worker.rank.emit(CheckpointSaved(self.folder.path / name, self.kimg))

    def save_snapshot(self) -> None:
        fakes = self.save_grid()
        with writing(self._snapshot_name):
            self._free_the_name()
            self._manifest.snapshots.append(self._write_snapshot(self._files))
            self._save_manifest()
            # The check comes first, so that whoever hears of the snapshot can already look up its health.
            self._checkup.run(self.snapshot_path, fakes)
            self._worker.rank.emit(SnapshotSaved(self.snapshot_path, self.kimg))

    def save_grid(self, name: str | None = None) -> NDArray[np.uint8]:
        """Saves a sample grid of the present step, and returns its fakes."""
        worker = self._worker
        draw = functools.partial(self._grid.fakes, self._state.G_ema, worker.numerics, worker.rank.micro_batch)
        fakes = apart_from_training(worker.device, worker.rank.compute, draw)
        with writing("the sample grid"):
            self._grid.save(fakes, self._files / (name or f"fakes{int(self.kimg):06}.png"))
        return fakes

    def save_what_is_missing(self, progress: Progress) -> None:
        """Tries the present step's files again, the most valuable first."""
        if not self.has_checkpoint:
            self.save_checkpoint(progress)
        if self.has_checkpoint and not self.has_snapshot:
            self.save_snapshot()
        self._save_manifest()

    def save_copy(self, folder: Path, progress: Progress) -> None:
        """Makes another folder from which the run can continue. It raises OSError if it cannot."""
        folder.mkdir()
        self._write_checkpoint(folder, progress)
        earlier = [entry for entry in self._manifest.snapshots if entry.step < self._state.step]
        write_manifest(folder, dataclasses.replace(self._manifest, snapshots=[*earlier, self._write_snapshot(folder)]))

    def prune(self) -> None:
        if self._inputs.config.keep and self.has_snapshot:
            with writing("the folder"):
                prune_snapshots(self._files, self._snapshot_name, self._inputs.config.keep)

    @property
    def _snapshot_name(self) -> str:
        return snapshot_name(self.kimg)

    def _plan_entry(self, reason: str) -> PlanEntry:
        """Describes how the ranks work from this step on."""
        placement = self._worker.rank.placement
        return PlanEntry(
            step=self._state.step,
            kimg=self.kimg,
            started=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            reason=reason,
            recipe_document=self._settings.recipe_document,
            data=self._settings.data,
            computing=decode(placement.compute_document, Computing),
            plan=decode(json.loads(plan_json(placement.plan)), CardPlan),
            rig_device="cuda" if placement.plan.simulated and placement.cards else None,
            transport=self._worker.rank.attempt.transport.value,
            numerics=list(self._worker.all_numerics),
            kernels=self._worker.has_kernels,
            threads=torch.get_num_threads(),
            cpu=provenance.cpu_name(),
            # In a virtual machine, the processor's name says little about how it rounds.
            cpu_instructions=torch.backends.cpu.get_cpu_capability(),
            versions=provenance.versions(bool(placement.cards)),
            source=decode(provenance.source(), SourceCode),
            unit_digests=self._worker.unit_digests or None,
        )

    def _free_the_name(self) -> None:
        """Deals with an earlier snapshot of the same whole kimg, before the present one takes its name."""
        entries = self._manifest.snapshots
        if entries and (last := entries[-1]).file == self._snapshot_name:
            # Where a run has ended and gone on, the manifest has a new plan.
            ended = any(plan.step == last.step for plan in self._manifest.plans)
            entries[-1] = move_aside(self._files, last, ended)
            if entries[-1] != last:
                # This may raise, unlike `_save_manifest`: the name must not be reused until the move is recorded.
                write_manifest(self._files, self._manifest)
        if (self._files / self._snapshot_name).exists():
            retire_scores(self._files, self._snapshot_name, self.kimg)

    def _has_other_reals(self, checkpoint: Checkpoint) -> bool:
        then, now = checkpoint.document.data, self._settings.data
        return (then.digest, then.mirror) != (now.digest, now.mirror)

    def _write_checkpoint(self, folder: Path, progress: Progress) -> Path:
        arrays = {name: tensor.cpu().numpy() for name, tensor in self._state.tensors().items()}
        if not all(np.isfinite(array).all() for name, array in arrays.items() if not name.startswith("adam.")):
            raise diverged("The weights are no longer finite.")
        document = CheckpointDocument(
            recipe_document=self._settings.recipe_document,
            options=self._settings.options,
            dataset=self._settings.dataset,
            counters=decode(self._state.counters, Counters),
            progress=progress,
        )
        return write_checkpoint(folder, document, {**arrays, CHECKSUMS: self._checksums})

    def _write_snapshot(self, folder: Path) -> SnapshotEntry:
        """Writes the snapshot, and returns its entry for the manifest."""
        path = folder / self._snapshot_name
        networks = {name: getattr(self._state, name) for name in ("G", "D", "G_ema", "augment_pipe")}
        write_snapshot(path, {"training_set_kwargs": self._inputs.training_set_kwargs, **networks, **self._labels})
        size = path.stat().st_size
        return SnapshotEntry(
            step=self._state.step, kimg=self.kimg, file=path.name, size=size, digest=self._state.digest()
        )

    def _save_manifest(self) -> None:
        with writing("the manifest"):
            write_manifest(self._files, self._manifest)


def finish(checkpointer: Checkpointer, progress: Progress, end: float) -> None:
    """Raises unless the last step has its checkpoint and its snapshot, which the exit status promises.

    It keeps trying for a while, but not past the monotonic time `end`. Before that it saves a copy elsewhere, since a
    scheduler may kill the job meanwhile.
    """
    if checkpointer.is_saved:
        return
    folder = checkpointer.folder
    copy = None if checkpointer.has_checkpoint else _save_elsewhere(checkpointer, progress)
    seconds = _TRYING_SECONDS if copy or checkpointer.has_checkpoint else _TRYING_SECONDS_WITHOUT_A_COPY
    end = min(time.monotonic() + seconds, end - 2 * _PAUSE_SECONDS)
    if not folder.is_gone and time.monotonic() < end:
        RUN_LOG.warning(f"trying for {end - time.monotonic():.0f} s more to save in {folder.path}. Make room there.")
    while not folder.is_gone and not checkpointer.is_saved and time.monotonic() < end:
        time.sleep(_PAUSE_SECONDS)
        checkpointer.save_what_is_missing(progress)
    if copy and checkpointer.has_checkpoint:
        shutil.rmtree(copy.parent, ignore_errors=True)
        RUN_LOG.info(f"The checkpoint is now in {folder.path}, so the copy has been removed.")
    if checkpointer.is_saved:
        return

    ended = f"The run ended at {checkpointer.kimg:g} kimg, but"
    if checkpointer.has_checkpoint:
        raise RunError(f"{ended} only its checkpoint could be saved. Make room in {folder.path}.")
    where = f"{folder.path}, which has been removed" if folder.is_gone else folder.path
    problem = f"{ended} could not be saved in {where}."
    raise RunError(f"{problem}\n{_advice_on_copy(copy, checkpointer)}" if copy else f"{problem} Make room there.")


def _save_elsewhere(checkpointer: Checkpointer, progress: Progress) -> Path | None:
    """Returns a temporary run folder with the present step's checkpoint, or None if there is no room for that."""
    try:
        copy = temporary_folder("rescued-run-", checkpointer.bytes_of_a_save) / checkpointer.folder.path.absolute().name
    except OSError as error:
        RUN_LOG.warning(f"cannot make a temporary folder either: {error.strerror}.")
        return None
    try:
        checkpointer.save_copy(copy, progress)
    except OSError as error:
        if not (copy.exists() and checkpoint_files(copy)):
            RUN_LOG.warning(f"cannot save in {copy.parent} either: {error.strerror}.")
            shutil.rmtree(copy.parent, ignore_errors=True)
            return None
    RUN_LOG.warning(_advice_on_copy(copy, checkpointer))
    return copy


def _advice_on_copy(copy: Path, checkpointer: Checkpointer) -> str:
    lead = f"{RESCUED} {copy}, which may not outlast this job or a reboot."
    folder = checkpointer.folder
    if folder.is_gone:
        return f"{lead} To continue from there: {checkpointer.resume_command(copy)}"
    move = f"mv {shlex.quote(str(copy))}/* {shlex.quote(str(folder.path))}"
    return (
        f"{lead} To continue from there: {checkpointer.resume_command(copy)}\nOr make room, and bring it back: {move}"
    )
