"""The page that sets runs side by side. Runs that differ only in the seed are drawn as one line in a band."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dnnlib.text import printable
from training.report.charts import Column, Scores, TickCharts, Ticks, changes_of, packed, snapshot_kimg
from training.report.groups import Group, Sample, names_of
from training.report.health import findings_by_grid
from training.report.html import Grids, grid_kimg, write_page
from training.report.overview import Overview, setting_cells
from training.rundir.codec import Json
from training.rundir.health import read_health
from training.rundir.logs import STATS_NAME, Score, collapsed_snapshots
from training.rundir.options import read_training_options

# The charts have this many distinct line styles.
MAX_LINES = 16

_MAX_GRIDS = 64
_MAX_LABEL_CHARACTERS = 26


class _Curve(NamedTuple):
    """A chart of one statistic of stats.jsonl. `options` are those of assets/chart.js."""

    title: str
    hint: str
    statistic: str
    options: Json


_CURVES = (
    _Curve("Generator's loss", "Without the regulariser", "Loss/G/loss", {}),
    _Curve("Discriminator's loss", "Without the regulariser", "Loss/D/loss", {}),
    _Curve("R1", "The penalty, before weighting", "Loss/r1_penalty", {"log": True}),
    _Curve("Real signs", "Near 1, the discriminator overfits", "Loss/signs/real", {"span": [-1, 1]}),
    _Curve("Augmentation", "The chance of each transform", "Progress/augment", {"span": [0, 0.1]}),
    _Curve("Speed", "Seconds per kimg", "Timing/sec_per_kimg", {"span": [0]}),
)

# Charts with one line each, by their title and then by the number of their run's group.
_Curves = dict[str, dict[int, list[Json]]]


def write_comparison(groups: Sequence[Group], path: Path) -> None:
    names = list(map(printable, names_of(groups)))
    labels = list(map(_label, names))
    metrics: _Curves = {}
    training: _Curves = {}
    pictures: dict[str, bytes] = {}
    rows = []
    for number, group in enumerate(groups):
        for run in group.runs:
            for title, chart in _metric_charts(run.folder):
                metrics.setdefault(title, {}).setdefault(number, []).append(chart)
            for chart in _training_charts(run.folder):
                training.setdefault(chart["title"], {}).setdefault(number, []).append(chart)
        grids = _thumbnails(group.first, max(_MAX_GRIDS // len(groups), 4))
        pictures |= {f"{number}-{name}": url for name, url in grids.items()}
        rows.append(_row(group, names[number], [(f"{number}-{name}", name) for name in grids]))
    settings = setting_cells([group.first for group in groups])
    if any(len(group.runs) > 1 for group in groups):
        settings["--seed"] = [", ".join(str(run.settings.get("seed", "-")) for run in group.runs) for group in groups]
    data = {
        "runs": rows,
        "settings": list(settings.items()),
        "metrics": [_overlaid(title, curves, labels) for title, curves in metrics.items()],
        "training": [_overlaid(title, curves, labels) for title, curves in training.items()],
    }
    write_page(path, "overlay.html", ("overlay.js",), data, pictures)


def _label(name: str) -> str:
    """Shortens a name for a legend. The number at its start and the words at its end are what tell runs apart."""
    if len(name) <= _MAX_LABEL_CHARACTERS:
        return name
    return f"{name[:5]}\N{HORIZONTAL ELLIPSIS}{name[6 - _MAX_LABEL_CHARACTERS :]}"


def _metric_charts(folder: Path) -> list[tuple[str, Json]]:
    """Returns a chart with one line, and its title, for each figure that the run has been scored by."""
    return [
        (
            chart["title"] if len(chart["series"]) == 1 else f"{chart['title']}: {line['name']}",
            chart | {"series": [line]},
        )
        for chart in Scores(folder).charts(os.listdir(folder), {})
        for line in chart["series"]
    ]


def _training_charts(folder: Path) -> list[Json]:
    ticks = Ticks(folder / STATS_NAME)
    ticks.catch_up()
    charts = TickCharts(ticks)
    found = []
    for title, hint, name, options in _CURVES:
        column = ticks.timing(name) if name.startswith("Timing/") else ticks[name]
        found.append(charts.chart_of(title, hint, [charts.line(title, column, 0)], **options))
    return found


def _sound_best(run: Overview) -> dict[str, Score]:
    """Returns the run's best scores, but none by a metric whose scored snapshots have all collapsed."""
    collapsed = collapsed_snapshots(run.folder)
    return {metric: score for metric, score in run.best.items() if score.snapshot not in collapsed}


def _thumbnails(run: Overview, most: int) -> dict[str, bytes]:
    size = read_training_options(run.folder).training_set.size
    best = {snapshot_kimg(score.snapshot) for score in _sound_best(run).values()}
    grids = Grids(run.folder, most).thumbnails(os.listdir(run.folder), size, best)
    return {name: url for name, url in grids.items() if grid_kimg(name) >= 0}


def _row(group: Group, name: str, grids: list[tuple[str, str]]) -> Json:
    runs = group.runs
    states = Counter(printable(run.state) for run in runs)
    metrics = dict.fromkeys(metric for run in runs for metric in run.best)
    sound = list(map(_sound_best, runs))
    best = {metric: Sample.of(each[metric].value for each in sound if metric in each) for metric in metrics}
    collapsed = Counter(metric for run, each in zip(runs, sound, strict=True) for metric in run.best.keys() - each)
    findings = findings_by_grid(read_health(group.first.folder))

    def sheet(key: str, file: str) -> Json:
        if file == "fakes_init.png":
            return {"id": key, "kimg": None, "findings": []}
        return {"id": key, "kimg": grid_kimg(file), "findings": findings.get(grid_kimg(file), [])}

    return {
        "name": name,
        "label": _label(name),
        "count": len(runs),
        "state": ", ".join(f"{count} {state}" if len(runs) > 1 else state for state, count in states.items()),
        "kimg": sorted({min(run.kimg for run in runs), max(run.kimg for run in runs)}),
        "pace": Sample.of(run.sec_per_kimg for run in runs).mean,
        "best": {metric: sample._asdict() | {"collapsed": collapsed[metric]} for metric, sample in best.items()},
        "changes": changes_of(group.first.manifest),
        "sheets": [sheet(key, file) for key, file in grids],
        "sampledSeed": group.first.settings["seed"] if len(runs) > 1 else None,
    }


def _overlaid(title: str, curves: Mapping[int, list[Json]], names: Sequence[str]) -> Json:
    """Puts the groups' lines into one chart, over every kimg that any of them has."""
    x = np.unique(np.concatenate([_unpacked(chart["x"]) for charts in curves.values() for chart in charts]))
    series = [{"name": names[number], "colour": number, **_line(x, charts)} for number, charts in curves.items()]
    return next(iter(curves.values()))[0] | {
        "title": title,
        "x": packed(x, 9),
        "series": series,
        "sparse": True,
        "hold": True,
    }


def _line(x: Column, charts: Sequence[Json]) -> Json:
    """Returns the mean of the runs' lines, and for several runs the band from the lowest to the highest.

    The runs may have their points at different kimg, so each is interpolated between its own. Beyond its ends a run
    does not count.
    """
    lines = np.full((len(charts), len(x)), np.nan)
    has_point = np.zeros(len(x), bool)
    for line, chart in zip(lines, charts, strict=True):
        own_x, own_y = _unpacked(chart["x"]), _unpacked(chart["series"][0]["y"])
        if (known := np.isfinite(own_y)).any():
            places, first = np.unique(own_x[known], return_index=True)
            line[:] = np.interp(x, places, own_y[known][first], left=np.nan, right=np.nan)
            has_point |= np.isin(x, places)
    # A sparse chart draws a point wherever a line has a value, and so must have none where only other lines do.
    lines[:, ~has_point] = np.nan
    with np.errstate(invalid="ignore"):
        mean = np.nansum(lines, axis=0) / np.isfinite(lines).sum(axis=0)
    band = {"low": np.fmin.reduce(lines), "high": np.fmax.reduce(lines)} if len(charts) > 1 else {}
    return {name: packed(values, 6) for name, values in {"y": mean, **band}.items()}


def _unpacked(text: str) -> Column:
    return np.array(text.split(), float)
