"""A run's report.html: gathers its progress, health, charts, cards, samples and settings for assets/page.js."""

import math
import os
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

import numpy as np

from dnnlib.text import counted, duration, printable, rough_duration
from training.report.charts import Column, Scores, TickCharts, Ticks, changes_of, recent, snapshot_kimg, training_charts
from training.report.health import findings_by_grid, findings_of, health_charts
from training.report.html import AUGMENTED_REALS, REALS, Grids, file_version, grid_kimg, write_page
from training.rundir.codec import Json
from training.rundir.folder import SILENCE_SECONDS, run_state
from training.rundir.health import HEALTH_NAME, HealthLine, read_health
from training.rundir.logs import STATS_NAME, collapsed_snapshots
from training.rundir.options import TrainingOptions, read_plan, read_training_options
from training.rundir.record import CardEntry, CardPlan, Manifest, RankEntry, read_manifest

REPORT_NAME = "report.html"
# If the launcher is killed, a watcher appends this to the page, which then shows that the run has died.
DEATH_MARK = '<template id="died"></template>'

_SCRIPTS = ("samples.js", "plan.js", "state.js", "page.js")


class Report:
    """Keeps `folder`/report.html up to date. It reads each line once, so make a new one if a file is cut back."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._ticks = Ticks(folder / STATS_NAME)
        self._scores = Scores(folder)
        self._grids = Grids(folder)
        self._health = _Health(folder)

    def update(self, best: Mapping[str, str]) -> None:
        """Rewrites the page. `best` maps a metric's name to the file name of its best snapshot."""
        files = set(os.listdir(self._folder))
        options = read_training_options(self._folder)
        health = self._health
        health.catch_up()
        # A collapsed snapshot is the best only where all the scored ones have collapsed, and it gets no badge.
        badged = {metric: name for metric, name in best.items() if name not in health.collapsed}
        best_kimg = {metric: snapshot_kimg(name) for metric, name in badged.items()}
        pictures = self._grids.thumbnails(files, options.training_set.size, set(best_kimg.values()))
        run = self._figures(options) | {
            "metrics": self._scores.charts(files, badged),
            "samples": _samples(pictures, files, best_kimg, health.lines),
            "health": health.shown,
            "anyCollapsed": bool(health.collapsed),
            "withoutBest": [printable(metric) for metric in best if metric not in badged],
        }
        write_page(self._folder / REPORT_NAME, "page.html", _SCRIPTS, run, pictures)

    def _figures(self, options: TrainingOptions) -> Json:
        ticks = self._ticks
        ticks.catch_up()
        manifest = read_manifest(self._folder)
        cards = _Cards(self._folder, manifest, ticks)
        charts = TickCharts(ticks)
        return {
            "name": printable(self._folder.resolve().name),
            "subtitle": _subtitle(options),
            "state": _state(self._folder),
            "changes": changes_of(manifest),
            "simulated": cards.simulated or options.simulated or ticks.latest("Resources/simulated") > 0,
            "progress": _progress(ticks, options.recipe.kimg, run_state(self._folder).name == "finished"),
            "warning": _warning(ticks),
            "ticksPerPoint": charts.ticks_per_point,
            "training": training_charts(ticks, charts, options.recipe.ada_target),
            "plan": cards.plan(),
            "cards": cards.charts(charts),
            "settings": _settings(options.document),
        }


class _Health:
    """The run's health.jsonl, which is read again only when it has changed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._version = file_version(folder / HEALTH_NAME)
        self._read()

    def catch_up(self) -> None:
        version = file_version(self._folder / HEALTH_NAME)
        if version != self._version:
            self._version = version
            self._read()

    def _read(self) -> None:
        self.lines = read_health(self._folder)
        self.collapsed = collapsed_snapshots(self._folder)
        latest = self.lines[-1] if self.lines else HealthLine()
        self.shown = {
            "kimg": latest.kimg,
            "findings": findings_of(latest, latest.cures),
            "charts": health_charts(self.lines),
        }


@dataclass(frozen=True)
class _Period:
    """A stretch of the run under one plan, from `kimg` on."""

    kimg: float
    reason: str
    plan: CardPlan


@dataclass
class _Card:
    """One card's figures in each tick. They are NaN in the ticks that it had no part in."""

    name: str
    colour: int
    gpu_gib: Column
    host_gib: Column
    waiting_percent: Column
    share: Column
    fakes: Column


class _Cards:
    """The report's table of the plan, and its charts of each card's share, memory and waiting."""

    def __init__(self, folder: Path, manifest: Manifest, ticks: Ticks) -> None:
        self._periods = _read_periods(folder, manifest)
        self._cards: dict[str, _Card] = {}
        self.simulated = any(period.plan.simulated for period in self._periods)

        # This is the number of the period that each tick belongs to. A tick that ends where a plan begins was trained
        # under the plan before.
        self._in_force = np.searchsorted([period.kimg for period in self._periods[1:]], ticks.kimg)
        figures = [
            _rank_figures(ticks, rank) for rank in range(max(len(period.plan.ranks) for period in self._periods))
        ]
        for number, period in enumerate(self._periods):
            during = np.flatnonzero(self._in_force == number)
            for place, rank in enumerate(period.plan.ranks):
                key = _identity(place, rank)
                if key not in self._cards:
                    self._cards[key] = _Card(_name(rank), len(self._cards), *np.full((5, len(ticks)), np.nan))
                card = self._cards[key]
                # The name includes the card's index, which may have changed since the last plan.
                card.name = _name(rank)
                card.gpu_gib[during], card.host_gib[during], card.waiting_percent[during] = figures[place][:, during]
                card.share[during] = rank.batch
                if rank.fakes:
                    card.fakes[during] = sum(rank.fakes.values())

    def plan(self) -> Json:
        *earlier, current = self._periods
        phases = _phases_with_fakes(current.plan.ranks)
        return {
            "ranks": [self._row(place, rank, phases) for place, rank in enumerate(current.plan.ranks)],
            "simulated": current.plan.simulated,
            "notes": [
                *([f"The fakes are listed by phase: {' + '.join(phases)}."] if phases else []),
                *map(printable, current.plan.notes),
                *(f"Left out {_name(card)}: {printable(card.reason)}." for card in current.plan.skipped),
            ],
            "history": [_history_row(period) for period in self._periods] if earlier else [],
        }

    def charts(self, charts: TickCharts) -> list[Json]:
        def chart(title: str, hint: str, figure: str, unit: str) -> Json:
            series = [
                charts.line(card.name, getattr(card, figure), card.colour, peaks=figure.endswith("_gib"))
                for card in self._cards.values()
            ]
            return charts.chart_of(title, hint, series, unit=unit, span=[0], changes=True)

        several = any(len(period.plan.ranks) > 1 for period in self._periods)
        shares_fakes = len(self._cards) > 1 and any(np.isfinite(card.fakes).any() for card in self._cards.values())
        return [
            *([chart("Shares", "Real images of each batch", "share", "")] if len(self._cards) > 1 else []),
            *([chart("Fakes", "Generated in all the phases together", "fakes", "")] if shares_fakes else []),
            chart("Card memory", "Peak in each tick, GiB", "gpu_gib", " GiB"),
            *([chart("Waiting", "For the others, as % of the time", "waiting_percent", "%")] if several else []),
            chart("Host memory", "Of each card's process, GiB", "host_gib", " GiB"),
        ]

    def _row(self, place: int, rank: RankEntry, phases: list[str]) -> Json:
        card = self._cards[_identity(place, rank)]
        now = self._in_force == len(self._periods) - 1
        numbers = {
            "share": rank.batch,
            "microBatch": rank.micro_batch,
            "memory": math.nan if rank.memory_mib is None else rank.memory_mib / 1024,
            "predicted": math.nan if rank.predicted_mib is None else rank.predicted_mib / 1024,
            "peak": np.fmax.reduce(card.gpu_gib[now], initial=np.nan),
            "waiting": recent(card.waiting_percent[now]) if len(self._periods[-1].plan.ranks) > 1 else math.nan,
        }
        known = {name: value for name, value in numbers.items() if not math.isnan(value)}
        counts = [str(rank.fakes.get(name, "")) for name in phases]
        fakes = {"fakes": " + ".join(counts)} if counts else {}
        return {"name": _name(rank), "colour": card.colour, **known, **fakes}


def _read_periods(folder: Path, manifest: Manifest) -> list[_Period]:
    periods = [_Period(entry.kimg, printable(entry.reason), entry.plan) for entry in manifest.plans]
    # A run that went back to an earlier checkpoint has undone the work of the plans that began after it.
    standing = [period for n, period in enumerate(periods) if all(period.kimg <= p.kimg for p in periods[n:])]
    return standing or [_Period(0, "", read_plan(folder))]


def _rank_figures(ticks: Ticks, rank: int) -> Column:
    gpu = ticks[f"Rank{rank}/peak_gpu_mem_gb"]
    host = ticks[f"Rank{rank}/cpu_mem_gb"]
    work, waiting = ticks.timing(f"Rank{rank}/work_sec"), ticks.timing(f"Rank{rank}/waiting_sec")
    whole = np.where(work + waiting > 0, work + waiting, np.nan)
    # A rank on the CPU reports 0 GiB of card memory, which is left out of the chart.
    return np.stack([np.where(gpu > 0, gpu, np.nan), host, 100 * waiting / whole])


def _phases_with_fakes(ranks: list[RankEntry]) -> list[str]:
    """Returns the names of the phases in which any of the ranks generates fakes."""
    return [name for name in ranks[0].fakes if any(rank.fakes.get(name) for rank in ranks)] if ranks else []


def _identity(place: int, rank: RankEntry) -> str:
    """Returns a key that follows a card from plan to plan. CPU processes have only their rank to tell them apart."""
    # The name is part of the key, since simulated GPUs of different models have the same UUID in the same slot.
    where = rank.uuid or (_name(rank), place if rank.index is None else None)
    return repr((rank.node, rank.name, where))


def _name(card: CardEntry) -> str:
    numbers = {"node": card.node, "card": card.index}
    where = ", ".join(f"{word} {number}" for word, number in numbers.items() if number is not None)
    return printable(f"{card.name} ({where})" if where else card.name)


def _history_row(period: _Period) -> Json:
    shares = "/".join(str(rank.batch) for rank in period.plan.ranks)
    names = [printable(rank.name) for rank in period.plan.ranks]
    kinds = ", ".join(f"{names.count(name)} \N{MULTIPLICATION SIGN} {name}" for name in dict.fromkeys(names))
    simulated = " (simulated)" if period.plan.simulated else ""
    return {"kimg": period.kimg, "reason": period.reason, "cards": f"{kinds}{simulated}, with shares of {shares}"}


def _progress(ticks: Ticks, goal_kimg: float | None, finished: bool) -> Json:
    kimg = ticks.latest("Progress/kimg")
    goal = math.nan if goal_kimg is None else goal_kimg
    seconds = ticks.latest("Timing/total_sec")
    pace = recent(ticks.timing("Timing/sec_per_kimg"))
    numbers = {
        "kimg": kimg,
        "goal": goal,
        "pace": pace,
        "p": ticks.latest("Progress/augment"),
        "timestamp": ticks.timestamp,
    }
    left = 0 if finished else (goal - kimg) * pace
    return {
        **{name: value for name, value in numbers.items() if value >= 0},
        "ticks": counted(len(ticks), "tick"),
        "elapsed": duration(seconds) if seconds >= 0 else None,
        "left": rough_duration(left) if left > 0 and len(ticks) > 1 else None,
    }


def _state(folder: Path) -> Json:
    """Returns what the run is doing at this time. The page uses `written` to tell when that has gone stale."""
    name, reason = run_state(folder)
    return {"name": name, "reason": reason, "written": time.time(), "silence": SILENCE_SECONDS}


def _warning(ticks: Ticks) -> str | None:
    if not ticks.non_finite:
        return None
    count = counted(len(ticks.non_finite), "tick")
    first = ticks.non_finite[0]
    return f"A loss was NaN or infinite in {count}, first at {first:,.9g} kimg. The charts leave those values out."


def _subtitle(options: TrainingOptions) -> list[str]:
    data, recipe = options.training_set, options.recipe
    facts = (
        options.desc,
        data.path and PurePath(data.path).name,
        data.max_size and counted(data.max_size, "image"),
        data.resolution and f"{data.resolution} px",
        data.use_labels and "conditional",
        data.xflip and "mirrored",
        recipe.cfg and f"{recipe.cfg} recipe",
        recipe.batch and f"batch {recipe.batch}",
    )
    return [printable(str(fact)) for fact in facts if fact]


def _settings(document: Json, prefix: str = "") -> list[tuple[str, str]]:
    """Flattens training_options.json into rows of a name and a value."""
    rows = []
    for name, value in document.items():
        if isinstance(value, dict):
            rows += _settings(value, f"{prefix}{name}.")
        else:
            items = value if value and isinstance(value, list) else [value]
            text = ", ".join("" if item is None else str(item) for item in items)
            rows.append((printable(prefix + name), printable(text)))
    return rows


def _samples(
    pictures: Collection[str], files: Collection[str], best_kimg: Mapping[str, float], health: Sequence[HealthLine]
) -> Json:
    findings = findings_by_grid(health)

    def describe(name: str) -> Json:
        kimg = grid_kimg(name)
        trained = name != "fakes_init.png"
        best_in = [printable(metric) for metric, best in best_kimg.items() if trained and best == kimg]
        found = findings.get(kimg, []) if trained else []
        return {"file": name, "kimg": kimg if trained else None, "bestIn": best_in, "findings": found}

    return {
        "fakes": [describe(name) for name in pictures if grid_kimg(name) >= 0],
        "total": sum(grid_kimg(name) >= 0 for name in files),
        "reals": REALS if REALS in pictures else None,
        "augmented": AUGMENTED_REALS if AUGMENTED_REALS in pictures else None,
    }
