"""The snapshot files of a run folder: their names, and which of them stay."""

import os
import re
from pathlib import Path

from dnnlib.lenient_json import Json
from training.rundir.metric_files import best_snapshots, has_score, rename_scores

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
