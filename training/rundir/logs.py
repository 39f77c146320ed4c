"""A run folder's logs: stats.jsonl, the metric-NAME.jsonl files that rank its snapshots, and log.txt.

People and other programs write to these files too, and a power cut may leave half a line. So a line that cannot be read
is skipped, and a value that cannot be used counts as missing.
"""

import json
import math
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from dnnlib.files import append, remove_unfinished, rewrite
from metrics.catalogue import Metric, parse_metrics
from training.events import MetricComputed
from training.rundir.checkpoint import checkpoint_files, step_of
from training.rundir.codec import MISMATCH, Finite, Json, Record, encode, parse_object, read_lines, salvage
from training.rundir.folder import LOG_NAME
from training.rundir.health import HEALTH_NAME, HealthLine, read_health

STATS_NAME = "stats.jsonl"

_METRIC_FILES = "metric-*.jsonl"
# A tick's lines in log.txt.
_LOGGED_TICK = re.compile(rb"^tick ([0-9]+)  .*\n(?:  by rank .*\n)?", re.MULTILINE)
# How much of the end of stats.jsonl is read to find the latest ticks.
_TAIL_BYTES = 1 << 17


class _Statistic(msgspec.Struct):
    mean: Finite = math.nan


class _Timestamped(msgspec.Struct):
    timestamp: Finite = math.nan


class TickLine:
    """A line of stats.jsonl. `means` has each statistic's mean by its name, or NaN where that is not finite."""

    def __init__(self, line: Json) -> None:
        self.means = {name: _mean(value) for name, value in line.items() if isinstance(value, dict)}
        self.timestamp = math.nan
        with suppress(*MISMATCH):
            self.timestamp = msgspec.convert(line, _Timestamped).timestamp

    @property
    def tick(self) -> float:
        return self.means.get("Progress/tick", math.nan)

    @property
    def kimg(self) -> float:
        return self.means.get("Progress/kimg", math.nan)

    @property
    def sec_per_kimg(self) -> float:
        return self.means.get("Timing/sec_per_kimg", math.nan)


class Reals(NamedTuple):
    """How the reals of a score differ from those that the snapshot was trained on. None means that they do not."""

    data: str | None = None
    mirror: bool | None = None


class MetricLine(Record, frozen=True, kw_only=True, omit_defaults=True):
    """A line of metric-NAME.jsonl. The run's own lines have `kimg`, and those of calc_metrics.py have `data`."""

    results: dict[str, Any] = msgspec.field(default_factory=dict)
    total_time: Finite | None = None
    num_gpus: Finite | None = None
    snapshot_pkl: str | None = None
    timestamp: Finite | None = None
    kimg: Finite | None = None
    # The reals that were compared with. None means the snapshot's own dataset, and UNSET that the line does not say.
    data: str | msgspec.UnsetType | None = msgspec.UNSET
    # This is set only where --mirror made the reals differ from those that the run itself would compare with.
    mirror: bool | None = None
    # Which fakes were drawn. The run itself always uses 0, and other seeds only measure a score's spread.
    seed: int = 0
    # Whether the snapshot's file has been overwritten with other weights since.
    replaced: bool = False

    @property
    def snapshot(self) -> str:
        return os.path.basename(self.snapshot_pkl or "")

    @property
    def is_against_own_data(self) -> bool:
        """Whether the score is known to be against the run's own dataset, and so comparable with its others."""
        return self.kimg is not None or (self.data is None and self.mirror is None)

    def is_against(self, reals: Reals) -> bool:
        return self.is_against_own_data if reals == Reals() else (self.data, self.mirror) == reals

    def result(self, name: str) -> float:
        """Returns one of the results, or NaN if it is missing or not a finite number."""
        try:
            return msgspec.convert(self.results.get(name), Finite)
        except MISMATCH:
            return math.nan


class Score(NamedTuple):
    """A snapshot's file name, and its value of some metric."""

    snapshot: str
    value: float


class Journal:
    """Follows a file of JSON lines that only grows."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0

    def new_lines(self) -> Iterator[Json]:
        """Yields the objects of the complete lines that were added since the last call."""
        with suppress(OSError), self._path.open("rb") as file:
            file.seek(self._offset)
            while (line := file.readline()).endswith(b"\n"):
                self._offset += len(line)
                if document := parse_object(line):
                    yield document


def snapshot_name(kimg: float) -> str:
    """Returns the plain name, which belongs to the latest snapshot within that whole kimg."""
    return f"network-snapshot-{int(kimg):06}.pkl"


def exact_snapshot_name(kimg: float) -> str:
    """Returns the name that a snapshot gets if it must be kept when a later one takes its plain name."""
    return f"network-snapshot-{kimg:010.3f}.pkl"


def last_ticks(folder: Path) -> list[TickLine]:
    """Returns the latest lines of stats.jsonl, in a time that does not grow with the file."""
    return list(map(TickLine, read_lines(folder / STATS_NAME, _TAIL_BYTES)))


def read_metric_lines(path: Path) -> list[MetricLine]:
    """Returns the lines of seed 0, by which snapshots and runs are compared.

    The best of several seeds would flatter a snapshot, and so would a seed that was picked for its score.
    """
    return [line for line in _lines_of_all_seeds(path) if line.seed == 0]


def all_metric_documents(folder: Path) -> list[Json]:
    """Returns the lines of all the metrics as they are stored, in the order in which they were computed."""
    lines = [line for path in sorted(folder.glob(_METRIC_FILES)) for line in read_lines(path)]
    return sorted(lines, key=lambda line: salvage(line, MetricLine).timestamp or math.nan)


def metric_line(event: MetricComputed, snapshot: str | None, cards: int, **more: object) -> str:
    """Returns a line of metric-NAME.jsonl, without its newline."""
    (metric,) = parse_metrics(event.metric)
    when = {} if event.kimg is None else {"kimg": event.kimg}
    return metric.record(event.results, event.seconds, cards, snapshot, **when, **more)


def record_metric(folder: Path, name: str, line: str) -> None:
    append(_metric_path(folder, name), f"{line}\n".encode())


def scored_kimgs(folder: Path, metric: Metric) -> list[float]:
    """Returns the kimg values at which the run itself has computed the metric."""
    return [line.kimg for line in read_metric_lines(_metric_path(folder, metric.name)) if line.kimg is not None]


def recorded_scores(folder: Path, metric: Metric, reals: Reals) -> dict[tuple[str, int], dict[str, float]]:
    """Returns the latest whole results against those reals, by the snapshot's file name and the seed."""
    lines = (line for line in _lines_of_all_seeds(_metric_path(folder, metric.name)) if not line.replaced)
    found = ((line, {key: line.result(key) for key in metric.result_keys}) for line in lines if line.is_against(reals))
    return {(line.snapshot, line.seed): scores for line, scores in found if not any(map(math.isnan, scores.values()))}


def metric_files(folder: Path) -> dict[Metric, Path]:
    """Returns the run's files of scores, but not those that other programs have written for metrics of their own."""
    files = {}
    for path in sorted(folder.glob(_METRIC_FILES)):
        with suppress(ValueError):
            (metric,) = parse_metrics(path.stem.removeprefix("metric-"))
            files[metric] = path
    return files


def best_scores(folder: Path) -> dict[str, Score]:
    """Returns the best score by each metric's name. A collapsed snapshot is best only if all scored ones are."""
    best = {}
    files = metric_files(folder)
    collapsed = collapsed_snapshots(folder) if files else set()
    for metric, path in files.items():
        if scores := _latest_scores(path, metric):
            candidates = [name for name in scores if name not in collapsed] or list(scores)
            name = (min if metric.lower_is_better else max)(candidates, key=scores.__getitem__)
            best[metric.name] = Score(name, scores[name])
    return best


def collapsed_snapshots(folder: Path) -> set[str]:
    """Returns the file names of the snapshots that the run has found collapsed, both plain and exact."""
    namings = snapshot_name, exact_snapshot_name
    holders = {name(line.kimg or 0): line for line in read_health(folder) for name in namings}
    return {name for name, line in holders.items() if "collapse" in line.findings}


def best_snapshots(folder: Path) -> dict[str, str]:
    """Returns the file name of the best snapshot by each metric."""
    return {metric: score.snapshot for metric, score in best_scores(folder).items()}


def has_score(folder: Path, snapshot: str) -> bool:
    lines = (line for path in folder.glob(_METRIC_FILES) for line in _lines_of_all_seeds(path))
    return any(line.snapshot == snapshot and not line.replaced for line in lines)


def scoring_seconds(folder: Path, metric: Metric, cards: int) -> float:
    """Returns how long the metric should take on so many cards, going by its last time, or NaN if that is unknown."""
    lines = read_metric_lines(_metric_path(folder, metric.name))
    if not lines or lines[-1].total_time is None:
        return math.nan
    return lines[-1].total_time * max(1, (lines[-1].num_gpus or 1) / max(cards, 1))


def rename_scores(folder: Path, snapshot: str, new_name: str) -> None:
    _amend_scores(folder, snapshot, lambda line: replace(line, snapshot_pkl=new_name))


def retire_scores(folder: Path, snapshot: str, kimg: float) -> None:
    """Marks the scores of a snapshot whose file is about to get the weights from `kimg`. They no longer rank it."""
    _amend_scores(folder, snapshot, lambda line: replace(line, replaced=line.kimg != kimg))


def rewind(folder: Path, step: int, tick: int, kimg: float) -> None:
    """Removes what the run recorded after `step`, so that the ticks that are trained again appear once.

    `tick` is the next to be logged. Warnings stay in the log, and later snapshots stay until they are replaced.
    """
    remove_unfinished(folder)
    # A later checkpoint can only be one that failed its checksum. Under its own name it would count as the newest.
    for path in checkpoint_files(folder):
        if step_of(path) > step:
            path.replace(path.with_suffix(".damaged"))
    rewrite(folder / LOG_NAME, lambda log: _LOGGED_TICK.sub(lambda hit: hit[0] if int(hit[1]) < tick else b"", log))
    _drop_lines(folder / STATS_NAME, lambda line: TickLine(line).tick >= tick)
    _drop_lines(folder / HEALTH_NAME, lambda line: (salvage(line, HealthLine).kimg or 0) > kimg)
    for path in folder.glob(_METRIC_FILES):
        _drop_lines(path, lambda line: (salvage(line, MetricLine).kimg or 0) > kimg)


def _mean(statistic: Json) -> float:
    try:
        return msgspec.convert(statistic, _Statistic).mean
    except MISMATCH:
        return math.nan


def _metric_path(folder: Path, name: str) -> Path:
    return folder / f"metric-{name}.jsonl"


def _lines_of_all_seeds(path: Path) -> list[MetricLine]:
    return [salvage(line, MetricLine) for line in read_lines(path)]


def _latest_scores(path: Path, metric: Metric) -> dict[str, float]:
    """Returns each snapshot's latest score, by its file's name. Scores against the run's own data exclude others."""
    lines = [line for line in read_metric_lines(path) if not line.replaced]
    own = [line for line in lines if line.is_against_own_data]
    scores = ((line.snapshot, line.result(metric.ranking_key)) for line in own or lines)
    return {snapshot: score for snapshot, score in scores if not math.isnan(score)}


def _amend_scores(folder: Path, snapshot: str, amend: Callable[[MetricLine], MetricLine]) -> None:
    def amended(text: bytes) -> bytes:
        stored = parse_object(text) if snapshot.encode() in text else {}
        line = salvage(stored, MetricLine)
        if line.snapshot != snapshot or line.replaced:
            return text
        return f"{json.dumps(stored | encode(amend(line)))}\n".encode()

    for path in folder.glob(_METRIC_FILES):
        rewrite(path, lambda text: b"".join(map(amended, text.splitlines(keepends=True))))


def _drop_lines(path: Path, is_later: Callable[[Json], bool]) -> None:
    """Removes the lines of a .jsonl file that `is_later` picks, and those that are broken."""

    def stays(text: bytes) -> bool:
        line = parse_object(text)
        return bool(line) and not is_later(line)

    rewrite(path, lambda text: b"".join(line + b"\n" for line in text.splitlines() if stays(line)))
