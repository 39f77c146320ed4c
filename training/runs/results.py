"""What `training.train` and `training.plan` return."""

import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dnnlib.errors import InputError
from dnnlib.files import user_path
from gpu_planner.plans.plan import Plan
from training.config.recipe import Recipe
from training.rundir.checkpoint import unchecked_checkpoints
from training.rundir.codec import read_lines
from training.rundir.health import HEALTH_NAME
from training.rundir.logs import STATS_NAME, all_metric_documents
from training.rundir.points import is_run_folder, reached_kimg, snapshot_at, snapshots_of


@dataclass(frozen=True, kw_only=True)
class DryRun(Plan):
    """A plan with the recipe that it is for. Printed, it is what --dry-run shows."""

    recipe: Recipe
    text: str = field(repr=False)

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, init=False)
class Run:
    """A run folder. Each property reads the folder again, so that a run can be followed while it trains."""

    folder: Path

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        path = user_path(os.fspath(folder)).absolute()
        if not os.path.isdir(path):
            raise InputError(f"{os.fspath(folder)}: there is no such folder.")
        if not is_run_folder(path):
            raise InputError(
                f"{os.fspath(folder)} is no run folder: it has no checkpoint and no training_options.json."
            )
        object.__setattr__(self, "folder", path)

    def __fspath__(self) -> str:
        return str(self.folder)

    @property
    def kimg(self) -> float:
        """The thousands of images that the run has trained on, by its latest checkpoint or tick."""
        return reached_kimg(self.folder)

    @property
    def finished(self) -> bool:
        """Whether the run's latest checkpoint has reached its --kimg, or the end of its --patience."""
        saved = next(unchecked_checkpoints(self.folder), None)
        return bool(saved and saved.document.is_finished)

    @property
    def stats(self) -> list[dict[str, Any]]:
        """The records of stats.jsonl: one for each tick."""
        return read_lines(self.folder / STATS_NAME)

    @property
    def health(self) -> list[dict[str, Any]]:
        """The records of health.jsonl: one for each snapshot but the first."""
        return read_lines(self.folder / HEALTH_NAME)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The records of every metric-NAME.jsonl, in the order in which they were computed."""
        return all_metric_documents(self.folder)

    def snapshot(self, which: str | float = "latest", metric: str | None = None) -> Path:
        """Returns the path of the "latest" snapshot, of the "best" one by a metric, or of the one at so many kimg."""
        if metric is not None and which != "best":
            raise InputError('A metric chooses the "best" snapshot, and no other.')
        if isinstance(which, str):
            return snapshot_at(self.folder, f"best:{metric}" if metric else which)
        exact = snapshots_of(self.folder).get(which) if which % 1 else None
        return exact or snapshot_at(self.folder, str(int(which) if math.isfinite(which) else which))
