"""Gathers the figures and the pictures of a run's report.

The plans that a run has had, and each card's figures under them.

The head and the foot of the page: how far the run is, and its settings.
"""

import math
import os
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePath

import numpy as np

from dnnlib.lenient_json import Json, as_dict, as_list, as_number, as_text, read_document
from dnnlib.text import counted, duration, rough_duration
from training.report.charts import Column, Scores, TickCharts, Ticks, changes_of, recent, snapshot_kimg, training_charts
from training.report.html import REALS, Grids, grid_kimg, size_of, write_page
from training.rundir.folder import SILENCE_SECONDS, run_state


@dataclass(frozen=True)
class _Period:
    kimg: float
    reason: str
    plan: Json

    @property
    def ranks(self) -> list[Json]:
        return [as_dict(rank) for rank in as_list(self.plan.get("ranks"))]


@dataclass
class _Card:
    """One card's figures in each tick. They are NaN in the ticks that it had no part in."""

    name: str
    colour: int
    gpu_gib: Column
    host_gib: Column
    waiting: Column  # per cent
    share: Column
    fakes: Column


class Cards:
    """The report's table of the plan, and its charts of each card's share, memory and waiting."""

    def __init__(self, folder: Path, manifest: Json, ticks: Ticks) -> None:
        self._periods = _read_periods(folder, manifest)
        self._cards: dict[str, _Card] = {}
        self.simulated = any(period.plan.get("simulated") for period in self._periods)

        # A tick that ends where a plan begins was worked under the plan before.
        self._in_force = np.searchsorted([period.kimg for period in self._periods[1:]], ticks.kimg)
        figures = [_figures(ticks, rank) for rank in range(max(len(period.ranks) for period in self._periods))]
        for number, period in enumerate(self._periods):
            during = np.flatnonzero(self._in_force == number)
            for place, rank in enumerate(period.ranks):
                key = _identity(place, rank)
                if key not in self._cards:
                    self._cards[key] = _Card(_name(rank), len(self._cards), *np.full((5, len(ticks)), np.nan))
                card = self._cards[key]
                card.name = _name(rank)  # Its number may have changed.
                card.gpu_gib[during], card.host_gib[during], card.waiting[during] = figures[place][:, during]
                card.share[during] = as_number(rank.get("batch"))
                if counts := as_dict(rank.get("fakes")):
                    card.fakes[during] = sum(map(as_number, counts.values()))

    def plan(self) -> Json:
        *earlier, current = self._periods
        skipped = [as_dict(card) for card in as_list(current.plan.get("skipped"))]
        phases = _phases_with_fakes(current.ranks)
        return {
            "ranks": [self._row(place, rank, phases) for place, rank in enumerate(current.ranks)],
            "simulated": bool(current.plan.get("simulated")),
            "notes": [
                *([f"The fakes are listed by phase: {' + '.join(phases)}."] if phases else []),
                *map(as_text, as_list(current.plan.get("notes"))),
                *(f"Left out {_name(card)}: {as_text(card.get('reason'))}." for card in skipped),
            ],
            "history": [_brief(period) for period in self._periods] if earlier else [],
        }

    def charts(self, charts: TickCharts) -> list[Json]:
        def chart(title: str, hint: str, figure: str, unit: str) -> Json:
            series = [
                charts.line(card.name, getattr(card, figure), card.colour, peaks=figure.endswith("_gib"))
                for card in self._cards.values()
            ]
            return charts.chart_of(title, hint, series, unit=unit, span=[0], changes=True)

        several = any(len(period.ranks) > 1 for period in self._periods)
        shares_fakes = len(self._cards) > 1 and any(np.isfinite(card.fakes).any() for card in self._cards.values())
        return [
            *([chart("Shares", "Real images of each batch", "share", "")] if len(self._cards) > 1 else []),
            *([chart("Fakes", "Generated in all the phases together", "fakes", "")] if shares_fakes else []),
            chart("Card memory", "Peak in each tick, GiB", "gpu_gib", " GiB"),
            *([chart("Waiting", "For the others, as % of the time", "waiting", "%")] if several else []),
            chart("Host memory", "Of each card's process, GiB", "host_gib", " GiB"),
        ]

    def _row(self, place: int, rank: Json, phases: list[str]) -> Json:
        card = self._cards[_identity(place, rank)]
        now = self._in_force == len(self._periods) - 1
        numbers = {
            "share": as_number(rank.get("batch")),
            "microBatch": as_number(rank.get("micro_batch")),
            "memory": as_number(rank.get("memory_mib")) / 1024,
            "predicted": as_number(rank.get("predicted_mib")) / 1024,
            "peak": np.fmax.reduce(card.gpu_gib[now], initial=np.nan),
            "waiting": recent(card.waiting[now]) if len(self._periods[-1].ranks) > 1 else math.nan,
        }
        known = {name: value for name, value in numbers.items() if not math.isnan(value)}
        counts = [as_text(as_dict(rank.get("fakes")).get(name)) for name in phases]
        fakes = {"fakes": " + ".join(counts)} if counts else {}
        return {"name": _name(rank), "colour": card.colour, **known, **fakes}


def _read_periods(folder: Path, manifest: Json) -> list[_Period]:
    entries = map(as_dict, as_list(manifest.get("plans")))
    periods = [
        _Period(kimg, as_text(entry.get("reason")), as_dict(entry.get("plan")))
        for entry in entries
        if (kimg := as_number(entry.get("kimg"))) >= 0
    ]
    # A run that went back to an earlier checkpoint has undone the work of the plans that began after it.
    standing = [period for n, period in enumerate(periods) if all(period.kimg <= p.kimg for p in periods[n:])]
    return standing or [_Period(0, "", read_document(folder / "plan.json"))]


def _figures(ticks: Ticks, rank: int) -> Column:
    gpu = ticks[f"Rank{rank}/peak_gpu_mem_gb"]
    host = ticks[f"Rank{rank}/cpu_mem_gb"]
    work, waiting = ticks.timing(f"Rank{rank}/work_sec"), ticks.timing(f"Rank{rank}/waiting_sec")
    whole = np.where(work + waiting > 0, work + waiting, np.nan)
    return np.stack([np.where(gpu > 0, gpu, np.nan), host, 100 * waiting / whole])  # the CPU reports 0 GiB


def _phases_with_fakes(ranks: list[Json]) -> list[str]:
    """Returns the names of the phases in which any of the ranks generates fakes."""
    counts = [as_dict(rank.get("fakes")) for rank in ranks]
    return [name for name in counts[0] if any(each.get(name) for each in counts)] if counts else []


def _identity(place: int, rank: Json) -> str:
    """Returns a key that follows a card from plan to plan. CPU processes have only their rank to tell them apart."""
    # The name counts too, since a simulated GPU has its slot's UUID.
    where = rank.get("uuid") or (_name(rank), place if rank.get("index") is None else None)
    return repr((rank.get("node"), rank.get("name"), where))


def _name(card: Json) -> str:
    numbers = {"node": card.get("node"), "card": card.get("index")}
    where = ", ".join(f"{word} {as_text(number)}" for word, number in numbers.items() if number is not None)
    name = as_text(card.get("name", "Unnamed"))
    return f"{name} ({where})" if where else name


def _brief(period: _Period) -> Json:
    shares = "/".join(as_text(rank.get("batch")) for rank in period.ranks)
    names = [as_text(rank.get("name")) for rank in period.ranks]
    kinds = ", ".join(f"{names.count(name)} \N{MULTIPLICATION SIGN} {name}" for name in dict.fromkeys(names))
    simulated = " (simulated)" if period.plan.get("simulated") else ""
    return {"kimg": period.kimg, "reason": period.reason, "cards": f"{kinds}{simulated}, with shares of {shares}"}


def progress(ticks: Ticks, recipe: Json) -> Json:
    kimg = ticks.latest("Progress/kimg")
    goal = as_number(recipe.get("kimg"))
    seconds = ticks.latest("Timing/total_sec")
    pace = recent(ticks.timing("Timing/sec_per_kimg"))
    numbers = {
        "kimg": kimg,
        "goal": goal,
        "pace": pace,
        "p": ticks.latest("Progress/augment"),
        "timestamp": ticks.timestamp,
    }
    left = (goal - kimg) * pace
    return {
        **{name: value for name, value in numbers.items() if value >= 0},
        "ticks": counted(len(ticks), "tick"),
        "elapsed": duration(seconds) if seconds >= 0 else None,
        "left": rough_duration(left) if left > 0 and len(ticks) > 1 else None,
    }


def state(folder: Path) -> Json:
    """Returns what the run is doing at this time. The page judges by its clock whether that can still be so."""
    name, reason = run_state(folder)
    return {"name": name, "reason": reason, "written": time.time(), "silence": SILENCE_SECONDS}


def warning(ticks: Ticks) -> str | None:
    if not ticks.non_finite:
        return None
    count = counted(len(ticks.non_finite), "tick")
    first = ticks.non_finite[0]
    return f"A loss was NaN or infinite in {count}, first at {first:,.9g} kimg. The charts leave those values out."


def subtitle(options: Json) -> list[str]:
    data = as_dict(options.get("training_set_kwargs"))
    recipe = as_dict(options.get("recipe"))
    images = as_number(data.get("max_size"))
    facts = (
        options.get("desc"),
        PurePath(as_text(data.get("path"))).name,
        images > 0 and counted(int(images), "image"),
        data.get("resolution") and f"{data['resolution']} px",
        data.get("use_labels") and "conditional",
        data.get("xflip") and "mirrored",
        recipe.get("cfg") and f"{recipe['cfg']} recipe",
        recipe.get("batch") and f"batch {recipe['batch']}",
    )
    return [as_text(fact) for fact in facts if fact]


def settings(options: Json, prefix: str = "") -> list[tuple[str, str]]:
    """Flattens training_options.json into rows of a name and a value."""
    rows = []
    for name, value in options.items():
        if isinstance(value, dict):
            rows += settings(value, f"{prefix}{name}.")
        else:
            rows.append((as_text(prefix + name), ", ".join(map(as_text, as_list(value) or [value]))))
    return rows


REPORT_NAME = "report.html"
DEATH_MARK = '<template id="died"></template>'  # is appended to the page when the launcher is killed

_SCRIPTS = ("samples.js", "plan.js", "state.js", "page.js")


class Report:
    """Keeps `folder`/report.html up to date. It reads each line once, so make a new one if a file is cut back."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._ticks = Ticks(folder / "stats.jsonl")
        self._scores = Scores(folder)
        self._grids = Grids(folder)

    def update(self, best: Mapping[str, str]) -> None:
        """Rewrites the page. `best` maps a metric's name to the file name of its best snapshot."""
        files = set(os.listdir(self._folder))
        options = read_document(self._folder / "training_options.json")
        best_kimg = {metric: snapshot_kimg(name) for metric, name in best.items()}
        pictures = self._grids.thumbnails(files, size_of(options), set(best_kimg.values()))
        run = self._figures(options) | {
            "metrics": self._scores.charts(files, best),
            "samples": _samples(pictures, files, best_kimg),
        }
        write_page(self._folder / REPORT_NAME, "page.html", _SCRIPTS, run, pictures)

    def _figures(self, options: Json) -> Json:
        ticks = self._ticks
        recipe = as_dict(options.get("recipe"))
        ticks.catch_up()
        manifest = read_document(self._folder / "manifest.json")
        cards = Cards(self._folder, manifest, ticks)
        charts = TickCharts(ticks)
        return {
            "name": as_text(self._folder.resolve().name),
            "subtitle": subtitle(options),
            "state": state(self._folder),
            "changes": changes_of(manifest),
            "simulated": cards.simulated or bool(options.get("simulated")) or ticks.latest("Resources/simulated") > 0,
            "progress": progress(ticks, recipe),
            "warning": warning(ticks),
            "ticksPerPoint": charts.ticks_per_point,
            "training": training_charts(ticks, charts, as_number(recipe.get("ada_target"))),
            "plan": cards.plan(),
            "cards": cards.charts(charts),
            "settings": settings(options),
        }


def _samples(pictures: Collection[str], files: Collection[str], best_kimg: Mapping[str, float]) -> Json:
    def describe(name: str) -> Json:
        kimg = grid_kimg(name)
        trained = name != "fakes_init.png"
        best_in = [as_text(metric) for metric, best in best_kimg.items() if trained and best == kimg]
        return {"file": name, "kimg": kimg if trained else None, "bestIn": best_in}

    return {
        "fakes": [describe(name) for name in pictures if name != REALS],
        "total": sum(grid_kimg(name) >= 0 for name in files),
        "reals": REALS if REALS in pictures else None,
    }
