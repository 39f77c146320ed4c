"""A run in one row, and the settings that set it apart from other runs."""

import functools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dnnlib.errors import InputError
from dnnlib.settings import flag_of
from dnnlib.text import printable
from training.config.changes import spell
from training.config.derivation import settings_for
from training.config.run_config import names_that_are
from training.report.charts import recent
from training.rundir.checkpoint import unchecked_checkpoints
from training.rundir.folder import run_state
from training.rundir.logs import Score, best_scores, last_ticks
from training.rundir.points import reached_kimg
from training.rundir.record import Manifest, Parent, Settings, read_manifest

# The settings outside the recipe that runs are compared by.
_OPTIONS = (
    *("data", "cond", "mirror", "mirror_y", "alpha", "subset", "holdout", "resolution"),
    *("resume_kimg", "blur_percent", "precision", "desc"),
)
# These apply only under some values of --aug, so a run that lacks one does not differ in it.
_AUG_SETTINGS = ("p", "target", "initstrength", "ada_kimg", "max_p", "augpipe")


@dataclass(frozen=True)
class Overview:
    """A run in one row.

    `state` is starting, running, stopped, finished, failed, died or unknown. `stored` is from the latest checkpoint,
    or else from the manifest, and is None if neither can be read.
    """

    folder: Path
    state: str
    reason: str
    kimg: float
    sec_per_kimg: float | None
    best: dict[str, Score]
    stored: Settings | None
    manifest: Manifest

    @property
    def name(self) -> str:
        return os.path.basename(os.path.abspath(self.folder))

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        return compared_settings(self.stored) if self.stored else {}

    @property
    def parent(self) -> str | None:
        return branch_point(self.manifest.parent)


def overview_of(folder: Path) -> Overview:
    """Reads a run folder, in a time that hardly grows with the run. What is damaged there counts as unknown."""
    state, reason = run_state(folder)
    manifest = read_manifest(folder)
    settings = manifest.settings
    kimg = 0.0
    try:
        kimg = reached_kimg(folder)
        if saved := next(unchecked_checkpoints(folder), None):
            settings = saved.document
            if state in ("", "finished", "stopped"):
                state = "finished" if saved.document.is_finished else "stopped"
                reason = saved.document.early_ending or reason
    except InputError as error:
        state, reason = "unknown", str(error)
    return Overview(folder, state or "unknown", reason, kimg, _speed(folder), best_scores(folder), settings, manifest)


def branch_point(parent: Parent | None) -> str | None:
    """Returns the RUN@KIMG that a branch began at."""
    return f"{os.path.basename(parent.run)}@{parent.kimg:g}" if parent else None


def differing(runs: Sequence[Overview]) -> list[str]:
    """Returns the names of the settings in which the runs differ. One that does not apply to a run is not compared."""
    known = [run.settings for run in runs if run.settings]
    names = dict.fromkeys(name for settings in known for name in settings)

    def differs(name: str) -> bool:
        values = [each.get(name) for each in known if name not in _AUG_SETTINGS or each.get(name) is not None]
        return any(value != values[0] for value in values)

    return list(filter(differs, names))


def setting_cells(runs: Sequence[Overview]) -> dict[str, list[str]]:
    """Returns a column of text for each setting in which the runs differ, under its flag, and one for any parents."""
    columns = {flag_of(name): cells_of(name, [run.settings.get(name) for run in runs]) for name in differing(runs)}
    if any(run.parent for run in runs):
        columns["Branch of"] = [printable(run.parent or "-") for run in runs]
    return columns


def cells_of(name: str, values: list[Any]) -> list[str]:
    """Returns a setting's values as a column of text."""
    if name in ("data", "resume"):
        # A path is shortened to its last part, unless that would make different paths look the same.
        short = [value and os.path.basename(str(value)) for value in values]
        values = short if len(set(short)) == len(set(map(str, values))) else values
    absent = "sample" if name == "data" else "-"
    return [absent if value is None else printable(spell(value)) for value in values]


def compared_settings(stored: Settings) -> dict[str, Any]:
    """Returns the settings that runs are compared by, under the names of RunConfig's fields."""
    options, recipe, transfer = stored.options.settings, settings_for(stored.recipe), stored.options.transfer
    return {
        **{name: options.get(name) for name in _OPTIONS},
        **{name: recipe[name] for name in names_that_are("fixed", "retunable") if name in recipe},
        "extend": extension.sha256[:8] if (extension := stored.recipe.extension) else None,
        "resume": transfer.path if transfer else None,
    }


def _speed(folder: Path) -> float | None:
    """Returns the recent seconds per kimg. Tick 0 does not count, since it is spent on building and tuning."""
    pace = recent(np.array([line.sec_per_kimg for line in last_ticks(folder) if line.tick != 0]))
    return None if math.isnan(pace) else pace
