"""The points of a run that it can go on from: its snapshots and its checkpoints.

This names the snapshot files and prunes them, finds the point that RUN, RUN@best or RUN@KIMG means, and takes a run
that has diverged back to an earlier point.
"""

import dataclasses
import math
import os
import re
from collections.abc import Collection
from pathlib import Path

from msgspec.structs import replace

from dnnlib.errors import InputError
from dnnlib.files import user_path
from training.rundir.checkpoint import (
    Checkpoint,
    checkpoint_files,
    is_whole,
    step_of,
    unchecked_checkpoints,
    write_checkpoint,
)
from training.rundir.health import read_health
from training.rundir.logs import (
    best_snapshots,
    exact_snapshot_name,
    has_score,
    last_ticks,
    rename_scores,
    retire_scores,
    snapshot_name,
)
from training.rundir.options import OPTIONS_NAME
from training.rundir.record import SnapshotEntry, history, read_manifest, steps_of_changes

SNAPSHOT_NAME = re.compile(r"network-snapshot-([0-9]+(?:\.[0-9]{3})?)\.pkl")

_KIMG = re.compile(r"[0-9]{1,9}(?:\.([0-9]{1,9}))?")
_MAX_POINTS_IN_A_MESSAGE = 20
# Ruined weights, or a bad setting, may take this many steps to give gradients that are not finite.
_SETTLING_STEPS = 256


def move_aside(folder: Path, entry: SnapshotEntry, ended_a_run: bool) -> SnapshotEntry:
    """Saves a snapshot from being overwritten, if it ended a run or has a score, by naming it after its exact kimg.

    It takes and returns the snapshot's entry in the manifest. If it was interrupted, calling it again completes it.
    """
    assert entry.file is not None
    plain = folder / entry.file
    exact = folder / exact_snapshot_name(entry.kimg)
    if plain.exists():
        if not (ended_a_run or has_score(folder, plain.name)):
            return entry
        plain.replace(exact)
    if not exact.exists():
        return entry
    rename_scores(folder, plain.name, exact.name)
    return replace(entry, file=exact.name)


def prune_snapshots(folder: Path, latest: str, keep: int) -> None:
    """Deletes all snapshots but the best ones, the last without a finding, and the last `keep` up to `latest`.

    Any later ones stay: they are from before a restart, and will be replaced.
    """
    names = sorted(name for name in os.listdir(folder) if SNAPSHOT_NAME.fullmatch(name) and name <= latest)
    sound = [line.kimg or 0 for line in read_health(folder) if not line.findings][-1:]
    spared = {*best_snapshots(folder).values(), *map(snapshot_name, sound), *map(exact_snapshot_name, sound)}
    for name in set(names[:-keep]) - spared:
        (folder / name).unlink(missing_ok=True)


def is_run_folder(path: Path) -> bool:
    return os.path.exists(path / OPTIONS_NAME) or any(path.glob("training-state-*.safetensors"))


def split_point(text: str) -> tuple[Path, str | None]:
    """Splits RUN@POINT. Text that names an existing file or folder is only a path, even with an @ in it."""
    run, _, point = text.rpartition("@")
    if run and not os.path.lexists(user_path(text)) and os.path.isdir(user_path(run)):
        return user_path(run), point
    return user_path(text), None


def reached_kimg(folder: Path) -> float:
    """Returns how far the run has trained, by its latest checkpoint or tick."""
    saved = next(unchecked_checkpoints(folder), None)
    logged = [tick.kimg for tick in last_ticks(folder)]
    return max([saved.kimg if saved else 0.0, *(kimg for kimg in logged[-1:] if kimg >= 0)])


def snapshots_of(folder: Path) -> dict[float, Path]:
    """Returns the snapshots by their kimg, in order: the exact one if the manifest has it, or else their name's."""
    exact = {entry.file: entry.kimg for entry in read_manifest(folder).snapshots}
    try:
        matches = filter(None, map(SNAPSHOT_NAME.fullmatch, os.listdir(folder)))
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}.") from None
    return dict(sorted((exact.get(match[0], float(match[1])), folder / match[0]) for match in matches))


def snapshot_at(folder: Path, point: str) -> Path:
    """Returns the snapshot that `point` names: latest, best, best:METRIC, or a kimg."""
    snapshots = snapshots_of(folder)
    if not snapshots:
        raise InputError(f"{folder} is a folder without a snapshot.")
    if point == "latest":
        # Snapshots beyond where the run stands are from before a restart, and will be replaced.
        reached = reached_kimg(folder)
        return snapshots[max((kimg for kimg in snapshots if int(kimg) <= reached), default=max(snapshots))]
    if point == "best" or point.startswith("best:"):
        return _best_snapshot(folder, point.partition(":")[2])
    if not (named := _matching_kimgs(point, snapshots)):
        raise InputError(
            f'{folder} has no snapshot \'{point}\'. Give "latest", "best", or a kimg: {_listed(snapshots)}.'
        )
    return snapshots[named[0]]


def state_at(folder: Path, point: str) -> Checkpoint | Path:
    """Returns the checkpoint that `point` names, or if there is none left, the snapshot."""
    snapshots = snapshots_of(folder)
    checkpoints = {checkpoint.kimg: checkpoint for checkpoint in unchecked_checkpoints(folder)}
    if not _KIMG.fullmatch(point):
        snapshot = snapshot_at(folder, point)
        kimgs = [kimg for kimg, path in snapshots.items() if path == snapshot]
    elif "." in point or not (kimgs := _matching_kimgs(point, snapshots)):
        # A whole number means the snapshot of that name. Only if there is none may it mean a checkpoint.
        kimgs = _matching_kimgs(point, {*snapshots, *checkpoints})
    if kimgs and kimgs[0] in checkpoints and is_whole(checkpoints[kimgs[0]].path):
        return checkpoints[kimgs[0]]
    if kimgs and kimgs[0] in snapshots:
        return snapshots[kimgs[0]]
    raise InputError(
        f"{folder} has nothing usable at {point} kimg. It has checkpoints at {_listed(checkpoints)}, and snapshots at "
        f"{_listed(snapshots)}."
    )


def has_checkpoint(folder: Path) -> bool:
    try:
        return os.path.isdir(folder) and bool(checkpoint_files(folder))
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}.") from None


def _matching_kimgs(text: str, kimgs: Collection[float]) -> list[float]:
    """Returns those that a typed kimg may mean, the nearest first.

    A whole number takes in all of that kimg and means the latest, as a snapshot's name does. Any other is taken as
    rounded, as in the log.
    """
    if not (number := _KIMG.fullmatch(text)):
        return []
    if number[1] is None:
        return sorted((kimg for kimg in kimgs if int(kimg) == int(text)), reverse=True)
    distances = {kimg: abs(kimg - float(text)) for kimg in kimgs}
    return sorted((kimg for kimg in kimgs if distances[kimg] < 0.501 / 10 ** len(number[1])), key=distances.__getitem__)


def _listed(kimgs: Collection[float]) -> str:
    """Lists the kimg values for a message, or only the latest if there are many."""
    latest = [f"{kimg:.10g}" for kimg in sorted(kimgs)[-_MAX_POINTS_IN_A_MESSAGE:]]
    return ("..., " if len(kimgs) > len(latest) else "") + (", ".join(latest) or "no kimg")


def _best_snapshot(folder: Path, metric: str) -> Path:
    best = best_snapshots(folder)
    if not best:
        raise InputError(
            f"No snapshot of {folder} has been scored with the default seed, so none is the best. "
            "Leave off @best for the latest."
        )
    if not metric and len(best) == 1:
        (metric,) = best
    if metric not in best:
        raise InputError(f"Name the metric that decides, as in RUN@best:{min(best)}. {folder} has {', '.join(best)}.")
    if not (path := folder / best[metric]).exists():
        raise InputError(f"The best snapshot by {metric} was {path}, which has been removed.")
    return path


def last_good_checkpoint(folder: Path, diverged_at: int) -> Checkpoint | None:
    """Returns the newest checkpoint that is safely from before a run began to diverge.

    Trouble shows late, so the run must have trained on from the checkpoint for a while, unless the settings changed at
    that very step and so are the likely cause. For the same reason, a checkpoint from soon after a change is not
    trusted. A run that diverges again and again keeps returning to the same checkpoint.
    """
    plans = history(folder, diverged_at + 1).plans
    changes = steps_of_changes(plans)
    turning_points = {plan.step for plan in plans[:1]} | steps_of_changes(plans, kimg_counts=True)
    for checkpoint in unchecked_checkpoints(folder):
        step = checkpoint.step
        progress = checkpoint.document.progress
        has_lasted = step <= diverged_at - _SETTLING_STEPS or step in turning_points or step == progress.returned_to
        has_settled = not any(0 < step - change < _SETTLING_STEPS for change in changes)
        if has_lasted and has_settled and progress.gradients_finite and is_whole(checkpoint.path):
            return checkpoint
    return None


def take_back(folder: Path, good: Checkpoint, kimg: float) -> int:
    """Makes `good` the run's last checkpoint, and returns how many later checkpoints and snapshots were renamed.

    The checkpoint's --kimg becomes `kimg`. Otherwise a run that diverged while it was being extended would go back to
    a checkpoint that says it has finished.
    """
    document = replace(
        good.document,
        recipe_document=dataclasses.replace(good.recipe, kimg=kimg).to_document(),
        progress=dataclasses.replace(good.document.progress, returned_to=good.step),
    )
    write_checkpoint(folder, document, good.arrays())
    snapshots = [path for at, path in snapshots_of(folder).items() if at > good.kimg]
    for path in snapshots:
        retire_scores(folder, path.name, math.inf)
    ruined = [*snapshots, *(path for path in checkpoint_files(folder) if step_of(path) > good.step)]
    for path in ruined:
        path.replace(path.with_suffix(".diverged"))
    return len(ruined)
