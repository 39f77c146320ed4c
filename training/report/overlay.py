"""The page that compares runs: their curves overlaid, and their samples side by side."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from dnnlib.lenient_json import Json, as_text, read_document
from training.report.changes import changes_of
from training.report.charts import TickCharts, packed
from training.report.frame import write_page
from training.report.grids import REALS, Grids, grid_kimg, size_of
from training.report.overview import Overview, setting_cells
from training.report.scores import Scores, snapshot_kimg
from training.report.ticks import Ticks
from training.rundir.logs import STATS_NAME

MAX_RUNS = 16  # as many as there are pens

_GRIDS_IN_ALL = 64
_LABEL_CHARACTERS = 26
_CURVES: tuple[
    tuple[str, str, str, Json], ...
] = (  # the title, the hint, the figure in stats.jsonl, and options of assets/chart.js
    ("Generator's loss", "Without the regulariser", "Loss/G/loss", {}),
    ("Discriminator's loss", "Without the regulariser", "Loss/D/loss", {}),
    ("R1", "The penalty, before weighting", "Loss/r1_penalty", {"log": True}),
    ("Real signs", "Near 1, the discriminator overfits", "Loss/signs/real", {"span": [-1, 1]}),
    ("Augmentation", "The chance of each transform", "Progress/augment", {"span": [0, 0.1]}),
    ("Speed", "Seconds per kimg", "Timing/sec_per_kimg", {"span": [0]}),
)

_Curves = dict[str, dict[int, Json]]  # by title and then by run: a chart of that run alone, with one line


def write_comparison(runs: Sequence[Overview], path: Path) -> None:
    names = [run.name for run in runs]
    if len(set(names)) < len(names):
        names = [str(run.folder) for run in runs]
    names = list(map(as_text, names))
    labels = list(map(_label, names))
    metrics: _Curves = {}
    training: _Curves = {}
    pictures: dict[str, bytes] = {}
    rows = []
    for number, run in enumerate(runs):
        files = set(os.listdir(run.folder))
        for chart in Scores(run.folder).charts(files, {}):
            for line in chart["series"]:
                title = chart["title"] if len(chart["series"]) == 1 else f"{chart['title']}: {line['name']}"
                metrics.setdefault(title, {})[number] = chart | {"series": [line]}
        for chart in _training_charts(run.folder):
            training.setdefault(chart["title"], {})[number] = chart
        grids = _thumbnails(run, files, max(_GRIDS_IN_ALL // len(runs), 4))
        pictures |= {f"{number}-{name}": url for name, url in grids.items()}
        rows.append(_row(run, names[number], [(f"{number}-{name}", name) for name in grids]))
    data = {
        "runs": rows,
        "settings": list(setting_cells(runs).items()),
        "metrics": [_overlaid(title, curves, labels) for title, curves in metrics.items()],
        "training": [_overlaid(title, curves, labels) for title, curves in training.items()],
    }
    write_page(path, "overlay.html", ("overlay.js",), data, pictures)


def _label(name: str) -> str:
    """Shortens a name for a legend. The number at its start and the words at its end are what tell runs apart."""
    return (
        name if len(name) <= _LABEL_CHARACTERS else f"{name[:5]}\N{HORIZONTAL ELLIPSIS}{name[6 - _LABEL_CHARACTERS :]}"
    )


def _training_charts(folder: Path) -> list[Json]:
    ticks = Ticks(folder / STATS_NAME)
    ticks.catch_up()
    charts = TickCharts(ticks)
    found = []
    for title, hint, name, options in _CURVES:
        column = ticks.timing(name) if name.startswith("Timing/") else ticks[name]
        found.append(charts.chart_of(title, hint, [charts.line(title, column, 0)], **options))
    return found


def _thumbnails(run: Overview, files: set[str], most: int) -> dict[str, bytes]:
    size = size_of(read_document(run.folder / "training_options.json"))
    best = {snapshot_kimg(score.snapshot) for score in run.best.values()}
    grids = Grids(run.folder, most).thumbnails(files, size, best)
    return {name: url for name, url in grids.items() if name != REALS}


def _row(run: Overview, name: str, grids: list[tuple[str, str]]) -> Json:
    return {
        "name": name,
        "label": _label(name),
        "state": as_text(run.state),
        "kimg": run.kimg,
        "pace": run.sec_per_kimg,
        "best": {metric: score.value for metric, score in run.best.items()},
        "changes": changes_of(read_document(run.folder / "manifest.json")),
        "sheets": [{"id": key, "kimg": None if "init" in file else grid_kimg(file)} for key, file in grids],
    }


def _overlaid(title: str, curves: Mapping[int, Json], names: Sequence[str]) -> Json:
    """Puts the runs' lines into one chart, over every kimg that any of them has."""
    xs = {number: np.array(chart["x"].split(), float) for number, chart in curves.items()}
    x = np.unique(np.concatenate(list(xs.values())))
    series = []
    for number, chart in curves.items():
        y = np.full(len(x), np.nan)
        y[np.searchsorted(x, xs[number])] = np.array(chart["series"][0]["y"].split(), float)
        series.append({"name": names[number], "colour": number, "y": packed(y, 6)})
    return next(iter(curves.values())) | {
        "title": title,
        "x": packed(x, 9),
        "series": series,
        "sparse": True,
        "hold": True,
    }
