"""The folder that holds runs: their names in it, and which of them is the latest."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from dnnlib.errors import InputError
from dnnlib.files import nearest_existing
from training.config.recipe import Recipe
from training.config.run_config import RunConfig
from training.rundir.checkpoint import checkpoint_files, step_of
from training.rundir.record import read_manifest

if TYPE_CHECKING:
    from training.data.dataset import Dataset


def describe_run(dataset: "Dataset", recipe: Recipe, config: RunConfig) -> str:
    """Returns the part of a run folder's name that follows its number."""
    words = (
        re.sub(r"[^\w.-]+", "_", dataset.archive.path.name.removesuffix(".zip"))[:24],
        dataset.labels.width and "cond",
        dataset.mirror and "mirror",
        dataset.mirror_y and "mirrory",
        recipe.cfg,
        f"batch{recipe.batch}",
        config.gamma is not None and f"gamma{config.gamma:g}",
        config.rig is not None and config.gpus != "cpu" and "simulated",
        config.desc,
    )
    return "-".join(str(word) for word in words if word)


def check_outdir(outdir: Path) -> None:
    """Refuses an --outdir that cannot be written. It writes nothing, so that a later refusal leaves nothing behind."""
    nearest = nearest_existing(outdir)
    if not os.path.isdir(nearest):
        raise InputError(f"--outdir {outdir}: {nearest} is not a folder.")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise InputError(f"--outdir {outdir}: {nearest} is not writable.")


def folders_in(outdir: Path) -> list[Path]:
    """Returns the folders in `outdir` that can be read and are not hidden, by name."""
    paths = (outdir / name for name in _names(outdir) if not name.startswith("."))
    return sorted(path for path in paths if os.path.isdir(path) and os.access(path, os.R_OK | os.X_OK))


def number_of(name: str) -> int:
    """Returns the number that a run folder's name begins with, or -1."""
    return int(match[0]) if (match := re.match(r"[0-9]+(?=-|$)", name)) else -1


def next_number(outdir: Path) -> int:
    return max(map(number_of, _names(outdir)), default=-1) + 1


def without_copies(runs: Collection[Path]) -> list[Path]:
    """Keeps one of each run and its copies, such as RUN.bak: the one that has come furthest, and then the original."""

    def are_copies(one: Path, other: Path) -> bool:
        short, long = sorted((one.name, other.name), key=len)
        return bool(re.match(rf"{re.escape(short)}[\W_]", long)) and _start_time(one) == _start_time(other)

    return [
        run
        for run in runs
        if not any(are_copies(run, other) and _preference(other) > _preference(run) for other in runs)
    ]


def latest_of(runs: Collection[Path]) -> Path:
    """Returns the run with the highest number, or a named one that began later. Each must have a checkpoint."""
    numbered = max(runs, key=lambda run: (number_of(run.name), _preference(run)))
    return max(
        [numbered, *(run for run in runs if number_of(run.name) < 0)],
        key=lambda run: (_start_time(run), _preference(run)),
    )


def _preference(run: Path) -> tuple[int, int]:
    """Prefers the run that has come furthest, and then the shorter name, since a copy's name is the longer one."""
    return step_of(checkpoint_files(run)[0]), -len(run.name)


def _start_time(run: Path) -> str:
    plans = read_manifest(run).plans
    return plans[0].started if plans else ""


def _names(outdir: Path) -> list[str]:
    return os.listdir(outdir) if os.path.isdir(outdir) and os.access(outdir, os.R_OK) else []
