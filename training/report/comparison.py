"""The page that compares runs: their curves overlaid, and their samples side by side.

A run in one row: its state, progress, speed, best scores and settings. For lists and comparisons of runs.
"""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dnnlib.errors import InputError
from dnnlib.lenient_json import Json, as_dict, as_number, as_text, read_document, read_last_lines
from dnnlib.settings import flag_of
from training.config.changes import spell
from training.config.derivation import settings_for
from training.config.recipe import Recipe
from training.config.run_config import names_that_are
from training.report.charts import Scores, TickCharts, Ticks, changes_of, packed, recent, snapshot_kimg
from training.report.html import REALS, Grids, grid_kimg, size_of, write_page
from training.rundir.checkpoint import unchecked_checkpoints
from training.rundir.folder import run_state
from training.rundir.logs import STATS_NAME, Score, best_scores
from training.rundir.points import reached_kimg

_OPTIONS = ("data", "cond", "mirror", "mirror_y", "alpha", "subset", "resolution", "resume_kimg", "precision", "desc")
_OF_A_MODE = ("p", "target", "initstrength", "augpipe")  # They apply under some values of --aug only.


@dataclass(frozen=True)
class Overview:
    folder: Path
    state: str  # starting, running, stopped, finished, failed, died or unknown
    reason: str
    kimg: float
    sec_per_kimg: float | None
    best: dict[str, Score]
    settings: Json  # by the names of RunConfig's fields
    parent: str | None  # RUN@KIMG, for a branch

    @property
    def name(self) -> str:
        return os.path.basename(os.path.abspath(self.folder))


def overview_of(folder: Path) -> Overview:
    """Reads a run folder, in a time that hardly grows with the run. What is damaged there counts as unknown."""
    state, reason = run_state(folder)
    document = manifest = read_document(folder / "manifest.json")
    kimg = 0.0
    try:
        kimg = reached_kimg(folder)
        if saved := next(unchecked_checkpoints(folder), None):
            document = saved.document
            if state in ("", "finished", "stopped"):
                state = "finished" if saved.step >= saved.recipe.steps else "stopped"
    except (InputError, LookupError, TypeError) as error:
        state, reason = "unknown", str(error)
    parent = as_dict(manifest.get("parent"))
    return Overview(
        folder,
        state or "unknown",
        reason,
        kimg,
        _speed(folder),
        best_scores(folder),
        _settings(document),
        f"{os.path.basename(str(parent.get('run')))}@{as_number(parent.get('kimg')):g}" if parent else None,
    )


def differing(runs: Sequence[Overview]) -> list[str]:
    """Returns the names of the settings in which the runs differ. One that does not apply to a run is not compared."""
    known = [run.settings for run in runs if run.settings]
    names = dict.fromkeys(name for settings in known for name in settings)

    def differs(name: str) -> bool:
        values = [each.get(name) for each in known if name not in _OF_A_MODE or each.get(name) is not None]
        return any(value != values[0] for value in values)

    return list(filter(differs, names))


def setting_cells(runs: Sequence[Overview]) -> dict[str, list[str]]:
    """Returns a column of text for each setting in which the runs differ, under its flag, and one for any parents."""
    columns = {flag_of(name): _cells(name, [run.settings.get(name) for run in runs]) for name in differing(runs)}
    if any(run.parent for run in runs):
        columns["Branch of"] = [as_text(run.parent) or "-" for run in runs]
    return columns


def _cells(name: str, values: list[Any]) -> list[str]:
    if name in ("data", "resume"):  # Their last parts will do, unless those are alike.
        short = [value and os.path.basename(str(value)) for value in values]
        values = short if len(set(short)) == len(set(map(str, values))) else values
    return [as_text(spell(value)) if value is not None else "sample" if name == "data" else "-" for value in values]


def _settings(document: Json) -> Json:
    settings = {}
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        options = document["options"]
        recipe = settings_for(Recipe.from_document(document["recipe"]))
        settings = {name: options.get(name) for name in _OPTIONS} | {"resume_kimg": options.get("resume_kimg", 0)}
        settings |= {name: recipe[name] for name in names_that_are("fixed", "retunable") if name in recipe}
        settings["resume"] = as_dict(options.get("transfer")).get("path")
    return settings


def _speed(folder: Path) -> float | None:
    def mean(line: Json, name: str) -> float:
        return as_number(as_dict(line.get(name)).get("mean"))

    lines = [line for line in read_last_lines(folder / STATS_NAME) if mean(line, "Progress/tick") != 0]
    pace = recent(np.array([mean(line, "Timing/sec_per_kimg") for line in lines]))
    return None if math.isnan(pace) else pace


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
