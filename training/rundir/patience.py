"""What --patience goes by: a run's best score, and how many snapshots have failed to beat it since."""

import dataclasses
from pathlib import Path

from metrics.catalogue import Metric
from training.rundir.folder import OpenFolder
from training.rundir.logs import best_scores, scored_kimgs
from training.rundir.progress import Standing


def judged(standing: Standing, metric: Metric, folder: OpenFolder, kimg: float, counts: bool) -> Standing:
    """Returns the standing once the snapshot at `kimg` has been taken into account, which happens only once.

    A snapshot without a score changes nothing. One that `counts` uses up patience, and any may be the new best.
    """
    if kimg == standing.kimg or kimg not in scored_kimgs(folder.handle, metric):
        return standing
    best = best_scores(folder.handle).get(metric.name)
    if best and _takes_the_lead(best.value, standing, metric, folder.path):
        return Standing(metric.name, kimg, 0, best.value, str(folder.path.resolve() / best.snapshot))
    return dataclasses.replace(standing, kimg=kimg, waited=standing.waited + counts)


def _takes_the_lead(score: float, standing: Standing, metric: Metric, folder: Path) -> bool:
    """Says whether the folder's best score is a new one. It may be worse than the last, if that snapshot collapsed."""
    if standing.best is None or Path(standing.snapshot).parent == folder.resolve():
        return score != standing.best
    # The best so far is that of the run that this one has branched from.
    return score < standing.best if metric.lower_is_better else score > standing.best


def describe_best(standing: Standing, folder: Path) -> str:
    """Names the best snapshot. One of the run's own may have been renamed or moved since it was scored."""
    if standing.best is None:
        return "No score is finite, so none is the best."
    own = best_scores(folder).get(standing.metric)
    path = folder / own.snapshot if own and own.value == standing.best else standing.snapshot
    return f"The best, with {standing.best:.6g}, is {path}"
