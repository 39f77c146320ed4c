"""A run folder's metric-NAME.jsonl files, and the snapshots that they rank.

Cuts a run folder's logs back to a checkpoint, so that the ticks that are trained again appear once.
"""

import json
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from dnnlib.files import append, remove_unfinished, rewrite
from dnnlib.lenient_json import Json, as_dict, as_number, parse_object, read_lines
from metrics.catalogue import Metric, parse_metrics
from training.events import MetricComputed
from training.rundir.checkpoint import checkpoint_files, step_of
from training.rundir.folder import LOG_NAME

_FILES = "metric-*.jsonl"


class Score(NamedTuple):
    snapshot: str  # its file's name
    value: float


def metric_line(event: MetricComputed, snapshot: str, cards: int, **more: str | None) -> str:
    """Returns a line of metric-NAME.jsonl, without its newline."""
    (metric,) = parse_metrics(event.metric)
    when = {} if event.kimg is None else {"kimg": event.kimg}
    return metric.record(event.results, event.seconds, cards, snapshot, **when, **more)


def record_metric(folder: Path, name: str, line: str) -> None:
    append(_path(folder, name), f"{line}\n".encode())


def scored_kimgs(folder: Path, metric: Metric) -> list[float]:
    """Returns the kimg values at which the run itself has computed the metric."""
    return [record["kimg"] for record in read_lines(_path(folder, metric.name)) if "kimg" in record]


def scored_snapshots(folder: Path, metric: Metric, data: str | None) -> set[str]:
    """Returns the names of the snapshots that have a score against `data`, where None is the run's own dataset."""
    records = _standing(_path(folder, metric.name))
    return {_snapshot_of(each) for each in records if (each.get("data") == data if data else _is_own(each))}


def best_scores(folder: Path) -> dict[str, Score]:
    """Returns the best score by each metric, keyed by the metric's name."""
    best = {}
    for path in sorted(folder.glob(_FILES)):
        try:
            (metric,) = parse_metrics(path.stem.removeprefix("metric-"))
        except ValueError:  # some other program's metric
            continue
        if scores := _scores(path, metric):
            name = (min if metric.lower_is_better else max)(scores, key=scores.__getitem__)
            best[metric.name] = Score(name, scores[name])
    return best


def best_snapshots(folder: Path) -> dict[str, str]:
    """Returns the file name of the best snapshot by each metric."""
    return {metric: score.snapshot for metric, score in best_scores(folder).items()}


def has_score(folder: Path, snapshot: str) -> bool:
    return any(_snapshot_of(record) == snapshot for path in folder.glob(_FILES) for record in _standing(path))


def scoring_seconds(folder: Path, metric: Metric, cards: int) -> float:
    """Returns how long the metric should take on so many cards, by the last time. It is NaN if that is unknown."""
    last = [{}, *read_lines(_path(folder, metric.name))][-1]
    return as_number(last.get("total_time")) * max(1, as_number(last.get("num_gpus")) / max(cards, 1))


def rename_scores(folder: Path, snapshot: str, new_name: str) -> None:
    _amend_scores(folder, snapshot, lambda record: {"snapshot_pkl": new_name})


def retire_scores(folder: Path, snapshot: str, kimg: float) -> None:
    """Marks the scores of a snapshot whose file is about to get the weights from `kimg`. They no longer rank it."""
    _amend_scores(folder, snapshot, lambda record: {} if record.get("kimg") == kimg else {"replaced": True})


def _amend_scores(folder: Path, snapshot: str, amendment: Callable[[Json], Json]) -> None:
    def amended(line: bytes) -> bytes:
        record = parse_object(line) if snapshot.encode() in line else {}
        if _snapshot_of(record) != snapshot or record.get("replaced"):
            return line
        return f"{json.dumps(record | amendment(record))}\n".encode()

    for path in folder.glob(_FILES):
        rewrite(path, lambda text: b"".join(map(amended, text.splitlines(keepends=True))))


def _scores(path: Path, metric: Metric) -> dict[str, float]:
    """Returns each snapshot's latest score, by its file's name."""
    records = _standing(path)
    own = list(filter(_is_own, records))
    scores = {}
    for record in own or records:
        score = as_number(as_dict(record.get("results")).get(metric.ranking_key))
        if not math.isnan(score):
            scores[_snapshot_of(record)] = score
    return scores


def _standing(path: Path) -> list[Json]:
    return [record for record in read_lines(path) if not record.get("replaced")]


def _is_own(record: Json) -> bool:
    """Says whether the score is known to be against the run's own dataset, and so comparable with its others."""
    return "kimg" in record or record.get("data", "unknown") is None


def _snapshot_of(record: Json) -> str:
    return os.path.basename(str(record.get("snapshot_pkl")))


def _path(folder: Path, name: str) -> Path:
    return folder / f"metric-{name}.jsonl"


STATS_NAME = "stats.jsonl"

_TICK = re.compile(rb"^tick ([0-9]+)  .*\n(?:  by rank .*\n)?", re.MULTILINE)


def rewind(folder: Path, step: int, tick: int, kimg: float) -> None:
    """Removes what the run recorded after `step`. `tick` is the next to be logged.

    Warnings stay in the log, and later snapshots stay until they are replaced.
    """
    remove_unfinished(folder)
    for path in checkpoint_files(folder):
        if step_of(path) > step:
            path.replace(path.with_suffix(".damaged"))  # or it would count as one of the newest
    rewrite(folder / LOG_NAME, lambda text: _TICK.sub(lambda found: found[0] if int(found[1]) < tick else b"", text))
    _drop_lines(folder / STATS_NAME, lambda record: as_number(as_dict(record.get("Progress/tick")).get("mean")) >= tick)
    for path in folder.glob("metric-*.jsonl"):
        _drop_lines(path, lambda record: as_number(record.get("kimg")) > kimg)


def _drop_lines(path: Path, is_later: Callable[[Json], bool]) -> None:
    """Removes the lines of a .jsonl file that `is_later` picks, and those that are broken."""

    def stays(line: bytes) -> bool:
        record = parse_object(line)
        return bool(record) and not is_later(record)

    rewrite(path, lambda text: b"".join(line + b"\n" for line in text.splitlines() if stays(line)))
