"""Turns a run's ticks and metric scores into charts, in the form that assets/chart.js draws and documents."""

import math
import re
from array import array
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec import UNSET
from numpy.typing import NDArray

from dnnlib.text import printable
from training.rundir.codec import Json
from training.rundir.logs import Journal, MetricLine, TickLine, read_metric_lines
from training.rundir.points import SNAPSHOT_NAME
from training.rundir.record import Manifest

Column = NDArray[np.float64]

_KIMG = "Progress/kimg"
_CHARTED = re.compile(r"(Loss|Progress|Rank[0-9]+)/.*|Timing/(total_sec|sec_per_kimg)|Resources/simulated")
# A chart is about this many pixels wide, so more points would not show.
_MAX_POINTS = 400


class Ticks:
    """stats.jsonl as columns. `ticks[name]` is that statistic's mean in each tick, or NaN where a tick has none.

    Only the statistics that the pages chart are kept.
    """

    def __init__(self, path: Path) -> None:
        self._journal = Journal(path)
        self._columns: dict[str, array[float]] = {}
        self._count = 0
        self.timestamp = math.nan
        # The kimg of each tick in which a loss was not finite.
        self.non_finite: list[float] = []

    def catch_up(self) -> None:
        """Reads the lines that have been added since the last call."""
        for line in map(TickLine, self._journal.new_lines()):
            means = line.means
            if not line.kimg >= 0:
                continue
            for name in filter(_CHARTED.fullmatch, means.keys() - self._columns.keys()):
                self._columns[name] = array("d", [math.nan]) * self._count
            for name, column in self._columns.items():
                column.append(means.get(name, math.nan))
            self._count += 1
            self.timestamp = line.timestamp
            if any(math.isnan(mean) and name.startswith("Loss/") for name, mean in means.items()):
                self.non_finite.append(line.kimg)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, name: str) -> Column:
        return np.array(self._columns[name]) if name in self._columns else np.full(self._count, np.nan)

    @property
    def kimg(self) -> Column:
        return self[_KIMG]

    def latest(self, name: str) -> float:
        return self._columns[name][-1] if name in self._columns else math.nan

    def timing(self, name: str) -> Column:
        """Returns a column of times. Tick 0 is spent on building and tuning, so it counts only if there is no other."""
        return np.where((self["Progress/tick"] == 0) & (self._count > 1), np.nan, self[name])


def recent(column: Column) -> float:
    """Returns the median of the last few values, which one slow tick does not move."""
    values = column[~np.isnan(column)][-9:]
    return float(np.median(values)) if len(values) else math.nan


def packed(values: Iterable[float], digits: int = 4) -> str:
    """Returns the numbers as one string, which is several times quicker to write than a JSON list, and can hold NaN."""
    numbers = tuple(values)
    return (f"%.{digits}g " * len(numbers) % numbers).rstrip()


class TickCharts:
    """Makes charts of figures by tick. In a long run a point stands for several ticks, and lies at the last of them."""

    def __init__(self, ticks: Ticks) -> None:
        self.ticks_per_point = 1
        # Doubling keeps the earlier points in their places as the run grows.
        while len(ticks) > self.ticks_per_point * _MAX_POINTS:
            self.ticks_per_point *= 2
        self._starts = np.arange(0, len(ticks), self.ticks_per_point)
        self._x = packed(self._highest(ticks.kimg), 9)

    def chart(self, title: str, hint: str, columns: Mapping[str, Column], **options: object) -> Json:
        """Charts each column's means, in a band from the lowest to the highest, so that thinning hides no spike."""
        series = [self.line(name, column, colour) for colour, (name, column) in enumerate(columns.items())]
        if self.ticks_per_point > 1:
            for line, column in zip(series, columns.values(), strict=True):
                line |= {"low": packed(-self._highest(-column)), "high": packed(self._highest(column))}
        return self.chart_of(title, hint, series, **options)

    def chart_of(self, title: str, hint: str, series: list[Json], **options: object) -> Json:
        return {"title": title, "hint": hint, "x": self._x, "series": series, **options}

    def line(self, name: str, column: Column, colour: int, peaks: bool = False) -> Json:
        return {"name": name, "colour": colour, "y": packed(self._highest(column) if peaks else self._mean(column))}

    def _highest(self, column: Column) -> Column:
        return np.fmax.reduceat(column, self._starts)

    def _mean(self, column: Column) -> Column:
        known = ~np.isnan(column)
        with np.errstate(invalid="ignore"):
            return np.add.reduceat(np.where(known, column, 0), self._starts) / np.add.reduceat(known, self._starts)


def training_charts(ticks: Ticks, charts: TickCharts, ada_target: float | None) -> list[Json]:
    def losses(**names: str) -> dict[str, Column]:
        return {label.replace("_", " "): ticks[f"Loss/{name}"] for label, name in names.items()}

    return [
        charts.chart("Losses", "Without the regularisers", losses(Generator="G/loss", Discriminator="D/loss")),
        charts.chart(
            "Regularisers",
            "The penalties, before weighting",
            losses(Path_length="pl_penalty", R1="r1_penalty"),
            log=True,
            # The regularisers run only every few steps, so a short tick may have no value.
            sparse=True,
        ),
        charts.chart("Scores", "The discriminator's mean logit", losses(Real="scores/real", Generated="scores/fake")),
        charts.chart(
            "Signs",
            "Real signs near 1 mean overfitting" if ada_target is None else f"ADA aims for {ada_target:g} on the reals",
            losses(Real="signs/real", Generated="signs/fake"),
            span=[-1, 1],
            levels=[] if ada_target is None else [ada_target],
        ),
        charts.chart("Augmentation", "The chance of each transform", {"p": ticks["Progress/augment"]}, span=[0, 0.1]),
        charts.chart(
            "Speed", "Seconds per kimg", {"sec/kimg": ticks.timing("Timing/sec_per_kimg")}, span=[0], changes=True
        ),
    ]


class _Evaluation(NamedTuple):
    kimg: float
    snapshot: str
    results: dict[str, float]
    replaced: bool


def snapshot_kimg(name: str) -> float:
    match = SNAPSHOT_NAME.fullmatch(name)
    return float(match[1]) if match else math.nan


class Scores:
    """Charts each metric-NAME.jsonl of a run. A file is read again only when it has changed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # For each file, its inode and size when it was read, and its evaluations.
        self._metrics: dict[str, tuple[tuple[int, ...], list[_Evaluation]]] = {}

    def charts(self, files: Collection[str], best: Mapping[str, str]) -> list[Json]:
        charts = []
        for file in sorted(files):
            if (match := re.fullmatch(r"metric-(.+)\.jsonl", file)) and (evaluations := self._evaluations(file)):
                charts.append(_chart(match[1], evaluations, best.get(match[1]), files))
        return charts

    def _evaluations(self, file: str) -> list[_Evaluation]:
        """Returns the last evaluation at each kimg. Lines get marked in place, so a changed file is read whole."""
        try:
            status = (self._folder / file).stat()
        except OSError:
            return []
        version = status.st_ino, status.st_size
        if file not in self._metrics or self._metrics[file][0] != version:
            lines = read_metric_lines(self._folder / file)
            # Scores against other reals are on another scale, so they are drawn only if the run has none of its own.
            own = [line for line in lines if line.is_against_own_data or line.data is UNSET]
            found = map(_evaluation, own or lines)
            self._metrics[file] = version, sorted({each.kimg: each for each in found if each.kimg >= 0}.values())
        return self._metrics[file][1]


def _evaluation(line: MetricLine) -> _Evaluation:
    snapshot = printable(line.snapshot)
    results = {printable(name): line.result(name) for name in line.results if not name.endswith("_std")}
    return _Evaluation(snapshot_kimg(snapshot) if line.kimg is None else line.kimg, snapshot, results, line.replaced)


def _chart(metric: str, evaluations: list[_Evaluation], best: str | None, files: Collection[str]) -> Json:
    names = dict.fromkeys(name for evaluation in evaluations for name in evaluation.results)
    chart: Json = {
        "title": printable(metric),
        "x": packed((evaluation.kimg for evaluation in evaluations), 9),
        "series": [
            {
                "name": name.removeprefix(f"{metric}_"),
                "colour": colour,
                "y": packed((evaluation.results.get(name, math.nan) for evaluation in evaluations), 6),
            }
            for colour, name in enumerate(names)
        ],
        "log": True,
    }
    places = {each.snapshot: place for place, each in enumerate(evaluations) if not each.replaced}
    if best in places:
        chart["best"] = {"place": places[best], "snapshot": best, "kept": best in files}
    return chart


def changes_of(manifest: Manifest) -> list[Json]:
    """Returns the run's changes, which the charts mark with flags."""
    return [{"kimg": change.kimg, "text": printable(change.text)} for change in manifest.changes()]
