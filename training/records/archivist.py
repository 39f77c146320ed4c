"""What rank 0 keeps of a run: its states, its snapshots and its manifest."""

import dataclasses
import json
import os
import shlex
from datetime import datetime, timezone
from typing import Any

import numpy as np

from dnnlib.spelling import as_typed
from gpu_planner.documents import plan_json
from torch_utils.persistence import write_snapshot
from training.jobs.job import Job
from training.learning.state import State
from training.records.log import Log
from training.records.manifest import history, write_manifest
from training.records.metric_files import prune_snapshots
from training.records.progress import DivergedError, Progress, RunError
from training.records.rewind import rewind
from training.records.state_file import CHECKSUMS, state_files, write_state

_STATES_KEPT = 2


class Archivist:
    """A file that cannot be written gets a warning, and the run goes on: there may be room again later."""

    def __init__(self, job: Job, state: State, log: Log, setting: dict[str, Any]) -> None:
        """`setting` has the software and the numerics of the ranks."""
        assert job.folder is not None and job.contents is not None
        self._job, self._state, self._log = job, state, log
        self._folder, self._checksums = job.folder, job.contents.checksums
        place = os.path.relpath(job.dataset.archive.path, job.folder.resolve()) if job.options["data"] else None
        self._run = {
            "recipe": dataclasses.asdict(job.recipe),
            "options": job.options,
            "dataset": {**job.contents.document, "from_run_folder": place},
        }
        self._saved_step = job.saved.step if job.saved else None
        self._history = history(job.folder, state.step)
        self._history["plans"].append(
            {
                **self._now,
                "started": datetime.now(timezone.utc).isoformat(timespec="seconds"),
                "reason": job.reason,
                "recipe": self._run["recipe"],
                "computing": dataclasses.asdict(job.computing),
                "plan": json.loads(plan_json(job.plan)),
                "rig_device": "cuda" if job.plan.simulated and job.cards else None,
                "transport": job.transport.value,
                **setting,
            }
        )

    @property
    def has_snapshot(self) -> bool:
        return any(entry["step"] == self._state.step for entry in self._history["snapshots"])

    def begin(self, progress: Progress) -> None:
        """A new run gets a state at once, and so does one whose settings have changed."""
        with self._log.writing("the logs"):
            rewind(self._folder, self._state.step, progress.tick, self._kimg(self._state.step))
        saved, run = self._job.saved, json.loads(json.dumps(self._run))  # as it would be read back
        if not saved or any(saved.document[name] != value for name, value in run.items()):
            self.save_state(progress)
        self._save_manifest()

    def save_state(self, progress: Progress) -> None:
        arrays = {name: tensor.cpu().numpy() for name, tensor in self._state.tensors().items()}
        if not all(np.isfinite(array).all() for name, array in arrays.items() if not name.startswith("adam.")):
            raise DivergedError("The weights are no longer finite.")
        document = {**self._run, "counters": self._state.counters, "progress": dataclasses.asdict(progress)}
        kept = "" if self._saved_step is None else f" The one from {self._kimg(self._saved_step):g} kimg is kept."
        with self._log.writing("the state", kept):
            write_state(self._folder, document, {**arrays, CHECKSUMS: self._checksums})
            self._saved_step = self._state.step
            for path in state_files(self._folder)[_STATES_KEPT:]:
                path.unlink()

    def save_snapshot(self) -> None:
        networks = {name: getattr(self._state, name) for name in ("G", "D", "G_ema", "augment_pipe")}
        with self._log.writing(self.snapshot_name):
            contents = {"training_set_kwargs": self._job.training_set_kwargs, **networks}
            write_snapshot(self._folder / self.snapshot_name, contents)
            self._history["snapshots"].append({**self._now, "file": self.snapshot_name, "digest": self._state.digest()})
            self._save_manifest()

    def prune(self) -> None:
        if self._job.keep and self.has_snapshot:
            with self._log.writing("the folder"):
                prune_snapshots(self._folder, self.snapshot_name, self._job.keep)

    def finish(self) -> None:
        """The exit status promises a state and a snapshot."""
        kimg = self._kimg(self._state.step)
        if self._saved_step != self._state.step or not self.has_snapshot:
            raise RunError(f"The run ended at {kimg:g} kimg, but could not be saved. Make room in {self._folder}.")
        finished = self._state.step == self._job.recipe.steps
        self._log.say(
            f"\n{'Finished' if finished else 'Stopped'} at {kimg:g} kimg: {self._folder / self.snapshot_name}"
        )
        if not finished:
            command = f"{as_typed('python train.py')} --resume {shlex.quote(str(self._folder))}"
            self._log.say(f"To continue, on cards chosen afresh: {command}")

    @property
    def snapshot_name(self) -> str:
        return f"network-snapshot-{self._state.step * self._job.recipe.batch // 1000:06}.pkl"

    @property
    def _now(self) -> dict[str, float]:
        return {"step": self._state.step, "kimg": self._kimg(self._state.step)}

    def _kimg(self, step: int) -> float:
        return step * self._job.recipe.batch / 1000

    def _save_manifest(self) -> None:
        with self._log.writing("the manifest"):
            write_manifest(self._folder, {"seed": self._job.recipe.seed, **self._run, **self._history})
