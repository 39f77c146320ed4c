"""Points in a run: finds the snapshot or the checkpoint that RUN, RUN@best or RUN@KIMG names."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from dnnlib.errors import InputError
from dnnlib.files import user_path
from dnnlib.lenient_json import as_dict, as_list, as_number, read_document, read_last_lines
from training.rundir.checkpoint import Checkpoint, checkpoint_files, is_whole, unchecked_checkpoints
from training.rundir.metric_files import best_snapshots
from training.rundir.rewind import STATS_NAME
from training.rundir.snapshot_files import SNAPSHOT_NAME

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
