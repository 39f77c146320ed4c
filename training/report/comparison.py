"""Sets runs side by side: an overview of each for a list, and the page that overlays their curves and samples."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dnnlib.errors import InputError
from dnnlib.settings import flag_of
from dnnlib.text import printable
from training.config.changes import spell
from training.config.derivation import settings_for
from training.config.run_config import names_that_are
from training.report.charts import Scores, TickCharts, Ticks, changes_of, packed, recent, snapshot_kimg
from training.report.html import REALS, Grids, grid_kimg, write_page
from training.rundir.checkpoint import unchecked_checkpoints
from training.rundir.codec import Json
from training.rundir.folder import run_state
from training.rundir.logs import STATS_NAME, Score, best_scores, last_ticks
from training.rundir.options import read_training_options
from training.rundir.points import reached_kimg
from training.rundir.record import Settings, read_manifest

# The charts have this many distinct line styles.
MAX_RUNS = 16

_MAX_GRIDS = 64
_MAX_LABEL_CHARACTERS = 26

# The settings outside the recipe that runs are compared by.
_OPTIONS = ("data", "cond", "mirror", "mirror_y", "alpha", "subset", "resolution", "resume_kimg", "precision", "desc")
# These apply only under some values of --aug, so a run that lacks one does not differ in it.
_AUG_SETTINGS = ("p", "target", "initstrength", "ada_kimg", "max_p", "augpipe")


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

# Charts with one line each, by their title and then by the number of their run.
_Curves = dict[str, dict[int, Json]]


@dataclass(frozen=True)
class Overview:
    """A run in one row.

    `state` is starting, running, stopped, finished, failed, died or unknown. `settings` go by the names of RunConfig's
    fields. `parent` is the RUN@KIMG that a branch began at.
    """

    folder: Path
    state: str
    reason: str
    kimg: float
    sec_per_kimg: float | None
    best: dict[str, Score]
    settings: dict[str, Any]
    parent: str | None

    @property
    def name(self) -> str:
        return os.path.basename(os.path.abspath(self.folder))


def overview_of(folder: Path) -> Overview:
    """Reads a run folder, in a time that hardly grows with the run. What is damaged there counts as unknown."""
    state, reason = run_state(folder)
    manifest = read_manifest(folder)
    settings = manifest.settings
    kimg = 0.0
    try:
        kimg = reached_kimg(folder)
        if saved := next(unchecked_checkpoints(folder), None):
            settings = saved.document
            if state in ("", "finished", "stopped"):
                state = "finished" if saved.step >= saved.recipe.steps else "stopped"
    except InputError as error:
        state, reason = "unknown", str(error)
    parent = manifest.parent
    return Overview(
        folder,
        state or "unknown",
        reason,
        kimg,
        _speed(folder),
        best_scores(folder),
        _settings(settings) if settings else {},
        f"{os.path.basename(parent.run)}@{parent.kimg:g}" if parent else None,
    )


def differing(runs: Sequence[Overview]) -> list[str]:
    """Returns the names of the settings in which the runs differ. One that does not apply to a run is not compared."""
    known = [run.settings for run in runs if run.settings]
    names = dict.fromkeys(name for settings in known for name in settings)

    def differs(name: str) -> bool:
        values = [each.get(name) for each in known if name not in _AUG_SETTINGS or each.get(name) is not None]
        return any(value != values[0] for value in values)

    return list(filter(differs, names))


def setting_cells(runs: Sequence[Overview]) -> dict[str, list[str]]:
    """Returns a column of text for each setting in which the runs differ, under its flag, and one for any parents."""
    columns = {flag_of(name): _cells(name, [run.settings.get(name) for run in runs]) for name in differing(runs)}
    if any(run.parent for run in runs):
        columns["Branch of"] = [printable(run.parent or "-") for run in runs]
    return columns


def _cells(name: str, values: list[Any]) -> list[str]:
    if name in ("data", "resume"):
        # A path is shortened to its last part, unless that would make different paths look the same.
        short = [value and os.path.basename(str(value)) for value in values]
        values = short if len(set(short)) == len(set(map(str, values))) else values
    absent = "sample" if name == "data" else "-"
    return [absent if value is None else printable(spell(value)) for value in values]


def _settings(stored: Settings) -> dict[str, Any]:
    options, recipe, transfer = stored.options.settings, settings_for(stored.recipe), stored.options.transfer
    return {
        **{name: options.get(name) for name in _OPTIONS},
        **{name: recipe[name] for name in names_that_are("fixed", "retunable") if name in recipe},
        "extend": extension.sha256[:8] if (extension := stored.recipe.extension) else None,
        "resume": transfer.path if transfer else None,
    }


def _speed(folder: Path) -> float | None:
    """Returns the recent seconds per kimg. Tick 0 does not count, since it is spent on building and tuning."""
    pace = recent(np.array([line.sec_per_kimg for line in last_ticks(folder) if line.tick != 0]))
    return None if math.isnan(pace) else pace


def write_comparison(runs: Sequence[Overview], path: Path) -> None:
    names = [run.name for run in runs]
    if len(set(names)) < len(names):
        names = [str(run.folder) for run in runs]
    names = list(map(printable, names))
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
        grids = _thumbnails(run, files, max(_MAX_GRIDS // len(runs), 4))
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
    if len(name) <= _MAX_LABEL_CHARACTERS:
        return name
    return f"{name[:5]}\N{HORIZONTAL ELLIPSIS}{name[6 - _MAX_LABEL_CHARACTERS :]}"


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
    size = read_training_options(run.folder).training_set.size
    best = {snapshot_kimg(score.snapshot) for score in run.best.values()}
    grids = Grids(run.folder, most).thumbnails(files, size, best)
    return {name: url for name, url in grids.items() if name != REALS}


def _row(run: Overview, name: str, grids: list[tuple[str, str]]) -> Json:
    return {
        "name": name,
        "label": _label(name),
        "state": printable(run.state),
        "kimg": run.kimg,
        "pace": run.sec_per_kimg,
        "best": {metric: score.value for metric, score in run.best.items()},
        "changes": changes_of(read_manifest(run.folder)),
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
