"""Points in a run: finds the snapshot or the checkpoint that RUN, RUN@best or RUN@KIMG names.

The snapshot files of a run folder: their names, and which of them stay.

Takes a run that has diverged back to a checkpoint from before the trouble.
"""

import copy
import math
import os
import re
from collections.abc import Collection
from pathlib import Path

from dnnlib.errors import InputError
from dnnlib.files import user_path
from dnnlib.lenient_json import Json, as_dict, as_list, as_number, read_document, read_last_lines
from training.rundir.checkpoint import (
    Checkpoint,
    Progress,
    checkpoint_files,
    is_whole,
    step_of,
    unchecked_checkpoints,
    write_checkpoint,
)
from training.rundir.logs import STATS_NAME, best_snapshots, has_score, rename_scores, retire_scores
from training.rundir.record import history, steps_of_changes

SNAPSHOT_NAME = re.compile(r"network-snapshot-([0-9]+(?:\.[0-9]{3})?)\.pkl")


def snapshot_name(kimg: float) -> str:
    """Returns the plain name, which belongs to the latest snapshot within that whole kimg."""
    return f"network-snapshot-{int(kimg):06}.pkl"


def move_aside(folder: Path, entry: Json, ended_a_run: bool) -> Json:
    """Saves a snapshot from being overwritten, if it ended a run or has a score, by naming it after its exact kimg.

    It takes and returns the snapshot's entry in the manifest. If it was interrupted, calling it again completes it.
    """
    plain = folder / entry["file"]
    exact = folder / f"network-snapshot-{entry['kimg']:010.3f}.pkl"
    if plain.exists():
        if not (ended_a_run or has_score(folder, plain.name)):
            return entry
        plain.replace(exact)
    if not exact.exists():
        return entry
    rename_scores(folder, plain.name, exact.name)
    return entry | {"file": exact.name}


def prune_snapshots(folder: Path, latest: str, keep: int) -> None:
    """Deletes all snapshots but the best ones and the last `keep` up to `latest`.

    Any later ones stay: they are from before a restart, and will be replaced.
    """
    names = sorted(name for name in os.listdir(folder) if SNAPSHOT_NAME.fullmatch(name) and name <= latest)
    for name in set(names[:-keep]) - set(best_snapshots(folder).values()):
        (folder / name).unlink(missing_ok=True)


_KIMG = re.compile(r"[0-9]{1,9}(?:\.([0-9]{1,9}))?")
_POINTS_IN_A_MESSAGE = 20


def is_run_folder(path: Path) -> bool:
    return os.path.exists(path / "training_options.json") or any(path.glob("training-state-*.safetensors"))


def split_point(text: str) -> tuple[Path, str | None]:
    """Splits RUN@POINT. Text that names an existing file or folder is only a path, even with an @ in it."""
    run, _, point = text.rpartition("@")
    if run and not os.path.lexists(user_path(text)) and os.path.isdir(user_path(run)):
        return user_path(run), point
    return user_path(text), None


def reached_kimg(folder: Path) -> float:
    """Returns how far the run has trained, by its latest checkpoint or tick."""
    saved = next(unchecked_checkpoints(folder), None)
    logged = [
        as_number(as_dict(line.get("Progress/kimg")).get("mean")) for line in read_last_lines(folder / STATS_NAME)
    ]
    return max([saved.kimg if saved else 0.0, *(kimg for kimg in logged[-1:] if kimg >= 0)])


def snapshots_of(folder: Path) -> dict[float, Path]:
    """Returns the snapshots by their kimg, in order: the exact one if the manifest has it, or else their name's."""
    entries = map(as_dict, as_list(read_document(folder / "manifest.json").get("snapshots")))
    exact = {str(entry.get("file")): kimg for entry in entries if (kimg := as_number(entry.get("kimg"))) >= 0}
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
    if point == "latest":  # Any later ones are from before a restart, and will be replaced.
        reached = reached_kimg(folder)
        return snapshots[max((kimg for kimg in snapshots if int(kimg) <= reached), default=max(snapshots))]
    if point == "best" or point.startswith("best:"):
        return _best(folder, point.partition(":")[2])
    if not (named := _named(point, snapshots)):
        raise InputError(f'{folder} has no snapshot \'{point}\'. Give "latest", "best", or a kimg: {_list(snapshots)}.')
    return snapshots[named[0]]


def state_at(folder: Path, point: str) -> Checkpoint | Path:
    """Returns the checkpoint that `point` names, or if there is none left, the snapshot."""
    snapshots = snapshots_of(folder)
    checkpoints = {checkpoint.kimg: checkpoint for checkpoint in unchecked_checkpoints(folder)}
    if not _KIMG.fullmatch(point):
        snapshot = snapshot_at(folder, point)
        kimgs = [kimg for kimg, path in snapshots.items() if path == snapshot]
    elif "." in point or not (kimgs := _named(point, snapshots)):  # A whole number means its snapshot, if it has one.
        kimgs = _named(point, {*snapshots, *checkpoints})
    if kimgs and kimgs[0] in checkpoints and is_whole(checkpoints[kimgs[0]].path):
        return checkpoints[kimgs[0]]
    if kimgs and kimgs[0] in snapshots:
        return snapshots[kimgs[0]]
    raise InputError(
        f"{folder} has nothing usable at {point} kimg. It has checkpoints at {_list(checkpoints)}, and snapshots at "
        f"{_list(snapshots)}."
    )


def has_checkpoint(folder: Path) -> bool:
    try:
        return os.path.isdir(folder) and bool(checkpoint_files(folder))
    except OSError as error:
        raise InputError(f"Cannot read {folder}: {error.strerror}.") from None


def _named(text: str, kimgs: Collection[float]) -> list[float]:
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


def _list(kimgs: Collection[float]) -> str:
    """Lists the latest kimgs, if there are many."""
    latest = [f"{kimg:.10g}" for kimg in sorted(kimgs)[-_POINTS_IN_A_MESSAGE:]]
    return ("..., " if len(kimgs) > len(latest) else "") + (", ".join(latest) or "no kimg")


def _best(folder: Path, metric: str) -> Path:
    best = best_snapshots(folder)
    if not best:
        raise InputError(f"No snapshot of {folder} has been scored, so none is the best.")
    if not metric and len(best) == 1:
        (metric,) = best
    if metric not in best:
        raise InputError(f"Name the metric that decides, as in RUN@best:{min(best)}. {folder} has {', '.join(best)}.")
    if not (path := folder / best[metric]).exists():
        raise InputError(f"The best snapshot by {metric} was {path}, which has been removed.")
    return path


_SETTLING_STEPS = 256  # Ruined weights, or a bad setting, may take so long to give gradients that are not finite.


def last_good_checkpoint(folder: Path, diverged_at: int) -> Checkpoint | None:
    """Returns the newest checkpoint of a run that has diverged in which the trouble cannot have begun.

    The run must have trained on from it for a while, unless the settings changed just there. Nor may it closely follow
    another change. A run that diverges again and again keeps returning to the same one.
    """
    plans = history(folder, diverged_at + 1)["plans"]
    changes = steps_of_changes(plans)
    turning_points = {plan["step"] for plan in plans[:1]} | steps_of_changes(plans, kimg_counts=True)
    for checkpoint in unchecked_checkpoints(folder):
        step = checkpoint.step
        progress = Progress(**checkpoint.document["progress"])
        has_lasted = step <= diverged_at - _SETTLING_STEPS or step in turning_points or step == progress.returned_to
        has_settled = not any(0 < step - change < _SETTLING_STEPS for change in changes)
        if has_lasted and has_settled and progress.gradients_finite and is_whole(checkpoint.path):
            return checkpoint
    return None


def take_back(folder: Path, sound: Checkpoint, kimg: float) -> int:
    """Makes `sound` the run's last checkpoint, and returns how many later checkpoints and snapshots were renamed.

    It gets `kimg` as its end, or else a run that was being extended would pass for finished.
    """
    document = copy.deepcopy(sound.document)
    document["recipe"]["kimg"] = kimg
    document["progress"]["returned_to"] = sound.step
    write_checkpoint(folder, document, sound.arrays())
    snapshots = [path for at, path in snapshots_of(folder).items() if at > sound.kimg]
    for path in snapshots:
        retire_scores(folder, path.name, math.inf)
    ruined = [*snapshots, *(path for path in checkpoint_files(folder) if step_of(path) > sound.step)]
    for path in ruined:
        path.replace(path.with_suffix(".diverged"))
    return len(ruined)
