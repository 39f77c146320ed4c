"""The figures of a table for a paper: a row for each group of runs, and warnings of what makes rows incomparable."""

import math
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dnnlib.errors import InputError
from dnnlib.text import counted, first_few
from metrics.catalogue import Metric
from training.report.charts import Ticks, snapshot_kimg
from training.report.groups import Group, Sample, cards_of, grouped, history_of, names_of, setting_of
from training.report.overview import Overview, differing
from training.rundir.codec import encode
from training.rundir.health import read_health
from training.rundir.logs import STATS_NAME, MetricLine, metric_files, read_metric_lines
from training.rundir.record import Settings

# A tick ends with a whole step, so the snapshots of runs with different batches drift apart. At the default tick and a
# batch of up to 80, they stay within this fraction of each other.
_KIMG_TOLERANCE = 0.02

# A run's results by one measure, by their kimg.
_Curve = dict[float, dict[str, float]]


class Measure(NamedTuple):
    """A metric, and the reals that it was computed against. `reals` is empty for each run's own dataset."""

    metric: Metric
    reals: str

    @property
    def keys(self) -> list[str]:
        """The metric's figures. The Inception score's own deviation, which is over its splits, is not among them."""
        return [key for key in self.metric.result_keys if not key.endswith("_std")]

    def name(self, figure: str = "") -> str:
        return (figure or self.metric.name) + (f" against {self.reals}" if self.reals else "")


class Column(NamedTuple):
    """A figure of a measure. `kimg` is where every row has it, or None if each row has it at a kimg of its own."""

    name: str
    lower_is_better: bool
    kimg: float | None


class Result(NamedTuple):
    """A group's figure at `kimg`, and at each run's best snapshot."""

    kimg: float | None
    at_kimg: Sample
    best: Sample


@dataclass(frozen=True)
class Row:
    """A group in figures. The speed is over the runs' medians, and the memory is the most that one rank has used."""

    name: str
    group: Group
    # These are the settings in which the rows differ.
    settings: dict[str, Any]
    history: tuple[str, ...]
    # These go by the names of the columns. A row without such scores has no entry.
    results: dict[str, Result]
    sec_per_kimg: Sample
    peak_gpu_gib: float | None
    peak_host_gib: float | None
    cards: list[str]


@dataclass(frozen=True)
class Summary:
    columns: list[Column]
    rows: list[Row]
    warnings: list[str]


class _Scored:
    """A run with all its finite scores. `not_finite` says where it has others."""

    def __init__(self, run: Overview) -> None:
        self.run = run
        self.curves: dict[Measure, _Curve] = {}
        self.not_finite: list[str] = []
        self._collapsed = {line.kimg for line in read_health(run.folder) if "collapse" in line.findings}
        exact = {entry.file: entry.kimg for entry in run.manifest.snapshots}
        lines: dict[tuple[Measure, float], MetricLine] = {}
        for metric, path in metric_files(run.folder).items():
            # A snapshot that was scored several times counts once. The run's own score, which has a kimg, comes before
            # those of calc_metrics.py, and then the latest counts.
            for line in sorted(read_metric_lines(path), key=lambda line: line.kimg is not None):
                kimg = exact.get(line.snapshot, snapshot_kimg(line.snapshot)) if line.kimg is None else line.kimg
                if kimg >= 0 and not line.replaced:
                    lines[Measure(metric, _reals_of(line)), kimg] = line
        for (measure, kimg), line in lines.items():
            results = {key: line.result(key) for key in measure.keys}
            if any(map(math.isnan, results.values())):
                self.not_finite.append(f"{run.name} ({measure.name()} at {kimg:g} kimg)")
            else:
                self.curves.setdefault(measure, {})[kimg] = results

    @property
    def step_kimg(self) -> float:
        return self.run.settings["batch"] / 1000

    def near(self, measure: Measure, kimg: float) -> float | None:
        """Returns the kimg of the score that stands for `kimg`, or None if there is none so near."""
        nearest = min(self.curves.get(measure, ()), key=lambda own: abs(own - kimg), default=math.inf)
        # A run ends at the first step that reaches its --kimg, so it may be up to a step beyond.
        is_near = abs(nearest - kimg) <= _KIMG_TOLERANCE * kimg or 0 < round(nearest - kimg, 6) < self.step_kimg
        return nearest if is_near else None

    def best(self, measure: Measure, limit: float | None) -> dict[str, float]:
        """Returns the results of the best snapshot up to `limit`, which are empty if there is none."""
        last = math.inf if limit is None else self.near(measure, limit) or limit
        curve = {kimg: figures for kimg, figures in self.curves.get(measure, {}).items() if kimg <= last}
        # As with RUN@best, a collapsed snapshot counts only if there is no other.
        results = [figures for kimg, figures in curve.items() if kimg not in self._collapsed] or list(curve.values())
        choose = min if measure.metric.lower_is_better else max
        return choose(results, key=lambda figures: figures[measure.metric.ranking_key], default={})


# The kimg of the score that is taken from each run, or None if the run has none where it is wanted.
_Used = Mapping[_Scored, float | None]


def summarise(runs: Sequence[Overview], kimg: float | None = None, by: Sequence[str] = ()) -> Summary:
    """Returns the table of those runs. With `kimg` it is at that point, and later scores do not count as the best."""
    groups = grouped([run for run in runs if run.stored], by)
    if not groups:
        raise InputError(f"No run has begun, or has settings that can be read: {first_few([r.name for r in runs])}.")
    varied = [name for name in differing([group.first for group in groups]) if name not in ("seed", "kimg", "desc")]
    shown = list(dict.fromkeys([*varied, *by]))
    groups.sort(key=lambda group: [_sort_key(setting_of(group.first, name)) for name in shown])
    names = names_of(groups)
    scored = {name: list(map(_Scored, group.runs)) for name, group in zip(names, groups, strict=True)}
    everyone = [each for members in scored.values() for each in members]
    measures = {measure for each in everyone for measure in each.curves}
    if kimg is not None and all(each.near(measure, kimg) is None for each in everyone for measure in measures):
        there = sorted({own for each in everyone for curve in each.curves.values() for own in curve}, reverse=True)
        raise InputError(
            f"--kimg {kimg:g}: no run has a score there. "
            + (f"There are scores at {first_few([f'{own:g}' for own in there], 12)}." if there else "None has any.")
        )

    columns = []
    results: dict[str, dict[str, Result]] = {name: {} for name in names}
    warnings = [*_about_runs(runs, groups, everyone, kimg)]
    for measure in sorted(measures, key=Measure.name):
        common = kimg or _common_kimg(_pacemakers(scored.values(), measure), measure)
        # Without a kimg that all the runs have scored, each row has its own.
        points = {name: common or _usual_kimg(members, measure) for name, members in scored.items()}
        used = {each: each.near(measure, points[name]) for name, members in scored.items() for each in members}
        for key in measure.keys:
            columns.append(Column(measure.name(key), measure.metric.lower_is_better, common and _least(used.values())))
            for name, members in scored.items():
                if any(measure in each.curves for each in members):
                    results[name][measure.name(key)] = _result({e: used[e] for e in members}, measure, key, kimg)
        warnings += _about_scores(used, measure, kimg)
    rows = [_row(name, group, shown, results[name]) for name, group in zip(names, groups, strict=True)]
    return Summary(columns, rows, [*_about_data(rows, measures), *warnings, *_about_machines(rows)])


def _reals_of(line: MetricLine) -> str:
    if line.is_against_own_data:
        return ""
    mirror = encode(line).get("mirror")
    mirrored = "" if mirror is None else "mirrored " if mirror else "unmirrored "
    return mirrored + (line.data or ("reals" if line.data is None else "unknown reals"))


def _sort_key(value: Any) -> tuple[bool, float, str]:
    return value is not None, value if isinstance(value, int | float) else 0, str(value)


def _pacemakers(rows: Iterable[Sequence[_Scored]], measure: Measure) -> list[_Scored]:
    """Returns the runs that decide the table's kimg: each row's finished ones, or all of its runs if it has none.

    So a seed that has failed early, or has only just been added, does not take all the rows back to the start.
    """
    found: list[_Scored] = []
    for members in rows:
        scored = [each for each in members if measure in each.curves]
        found += [each for each in scored if each.run.state == "finished"] or scored
    return found


def _common_kimg(runs: Sequence[_Scored], measure: Measure) -> float | None:
    """Returns the largest kimg at which all the runs have a score."""
    reached = min(max(each.curves[measure]) for each in runs)
    candidates = sorted({kimg for each in runs for kimg in each.curves[measure] if kimg <= reached}, reverse=True)
    return next((kimg for kimg in candidates if all(each.near(measure, kimg) is not None for each in runs)), None)


def _usual_kimg(runs: Sequence[_Scored], measure: Measure) -> float:
    """Returns the kimg at which most of the runs have a score, and of several such the largest. With none it is 0."""
    counts = Counter(kimg for each in runs for kimg in each.curves.get(measure, ()))
    return max(counts, key=lambda kimg: (counts[kimg], kimg), default=0)


def _least(kimgs: Iterable[float | None]) -> float | None:
    return min((kimg for kimg in kimgs if kimg is not None), default=None)


def _result(used: _Used, measure: Measure, key: str, limit: float | None) -> Result:
    """Only the runs that have come that far count, for the best too. One that ended early had no fair chance at it."""
    reached = {each: kimg for each, kimg in used.items() if kimg is not None}
    there = Sample.of(each.curves[measure][kimg][key] for each, kimg in reached.items())
    return Result(_least(used.values()), there, Sample.of(each.best(measure, limit).get(key) for each in reached))


def _row(name: str, group: Group, shown: Sequence[str], results: dict[str, Result]) -> Row:
    speeds = []
    peaks: dict[str, list[float]] = {"peak_gpu_mem_gb": [], "cpu_mem_gb": []}
    for run in group.runs:
        ticks = Ticks(run.folder / STATS_NAME)
        ticks.catch_up()
        times = ticks.timing("Timing/sec_per_kimg")
        speeds.append(float(np.nanmedian(times)) if np.isfinite(times).any() else None)
        for rank in range(max((len(entry.plan.ranks) for entry in run.manifest.plans), default=1)):
            for figure, found in peaks.items():
                found.append(float(np.nanmax(ticks[f"Rank{rank}/{figure}"], initial=0)))
    return Row(
        name=name,
        group=group,
        settings={setting: setting_of(group.first, setting) for setting in shown},
        history=history_of(group.first),
        results=results,
        sec_per_kimg=Sample.of(speeds),
        peak_gpu_gib=max(peaks["peak_gpu_mem_gb"]) or None,
        peak_host_gib=max(peaks["cpu_mem_gb"]) or None,
        cards=sorted({cards for run in group.runs for cards in cards_of(run)}),
    )


def _about_runs(
    runs: Sequence[Overview], groups: Sequence[Group], scored: Sequence[_Scored], kimg: float | None
) -> Iterator[str]:
    if unread := [run.name for run in runs if not run.stored]:
        yield f"Left out, since they have not begun or their settings cannot be read: {first_few(unread)}."
    if repeats := [run.name for group in groups for run in group.repeats]:
        yield (
            f"Left out, since another run has the same settings and seed: {first_few(repeats)}. "
            "--by gives rows of their own to runs that differ in another way, as in --by gpus."
        )
    if damaged := [each.run.name for each in scored if each.run.manifest.problem]:
        yield f"The manifest is damaged, so cards and changes of settings may be missing: {first_few(damaged)}."
    unfinished = [each.run for each in scored if each.run.state != "finished" and each.run.kimg < (kimg or math.inf)]
    if unfinished:
        yield f"Not finished: {first_few([f'{run.name} ({run.state} at {run.kimg:g} kimg)' for run in unfinished])}."
    if not_finite := [place for each in scored for place in each.not_finite]:
        yield f"Scores that are not finite are left out, which may flatter their rows: {first_few(not_finite)}."
    if not any(each.curves for each in scored):
        yield "No run has a score. Train with --metrics, or give each run to calc_metrics.py."


def _about_scores(used: _Used, measure: Measure, limit: float | None) -> Iterator[str]:
    lacking = [each for each, kimg in used.items() if kimg is None]
    if unscored := [each.run.name for each in lacking if measure not in each.curves]:
        yield (
            f"{measure.name()} is missing for {counted(len(unscored), 'run')}: {first_few(unscored)}. "
            "Scores compare only with the same metric, number of images and reals."
        )
    if elsewhere := [each.run.name for each in lacking if measure in each.curves]:
        yield (
            f"{measure.name()} is missing at {_least(used.values()) or limit or 0:g} kimg for {first_few(elsewhere)}. "
            "Leaving out a run that has failed may flatter its row."
        )
    step = max(each.step_kimg for each in used)
    kimgs = [kimg for kimg in used.values() if kimg is not None]
    if kimgs and round(max(kimgs) - min(kimgs), 6) >= step:
        yield f"{measure.name()} is not at equal kimg, but at {min(kimgs):g} to {max(kimgs):g}."
    ends = [max(each.curves[measure]) for each, kimg in used.items() if kimg is not None]
    if limit is None and ends and round(max(ends) - min(ends), 6) >= step:
        yield (
            f"The runs' last scores of {measure.name()} are at {min(ends):g} to {max(ends):g} kimg, so the longer ones "
            "have had more chances at a best. --kimg sets one end for all."
        )


def _about_data(rows: Sequence[Row], measures: Collection[Measure]) -> Iterator[str]:
    datasets: list[tuple[Settings, list[str]]] = []
    for row in rows:
        stored = row.group.first.stored
        assert stored is not None
        if names := next((names for other, names in datasets if _have_same_images(stored, other)), None):
            names.append(row.name)
        else:
            datasets.append((stored, [row.name]))
    if len(datasets) > 1:
        parts = [f"{_describe_data(stored)} for {first_few(names, 3)}" for stored, names in datasets]
        yield f"The rows have other data or another resolution, so their scores do not compare: {'; '.join(parts)}."
    runs = [run for row in rows for run in row.group.runs]
    if changed := [run.name for run in runs if len({plan.data.digest for plan in run.manifest.plans}) > 1]:
        yield f"The dataset changed during training, and with it the scores' reals: {first_few(changed)}."
    if len({run.settings["mirror"] for run in runs}) > 1:
        for name in sorted({measure.metric.name for measure in measures if measure.metric.mirrors}):
            yield f"{name} mirrors its reals as training did, so it does not compare across --mirror."


def _have_same_images(one: Settings, other: Settings) -> bool:
    """Says whether two runs are scored against the same reals. Labels and --subset change a digest, but not those."""
    if one.dataset.digest == other.dataset.digest:
        return True
    places = [(each.options.data, each.dataset.resolution, each.dataset.channels) for each in (one, other)]
    is_a_part = one.options.seed_chooses_images or other.options.seed_chooses_images
    return places[0] == places[1] and (is_a_part or one.options.cond != other.options.cond)


def _describe_data(stored: Settings) -> str:
    dataset = stored.dataset
    name = os.path.basename(stored.options.data or "the sample")
    return f"{name} ({counted(dataset.images, 'image')} of {dataset.resolution} px, digest {dataset.digest[:8]})"


def _about_machines(rows: Sequence[Row]) -> Iterator[str]:
    plans = [entry for row in rows for run in row.group.runs for entry in run.manifest.plans]
    if any(entry.plan.simulated for entry in plans):
        yield "Cards that are marked as simulated say nothing of a real card's speed or memory."
    if len(cards := sorted({cards for row in rows for cards in row.cards})) > 1:
        yield f"The runs had different cards, which bears on s/kimg and memory: {first_few(cards)}."
    if len(sources := {entry.source.digest for entry in plans}) > 1:
        yield f"The runs were trained by {len(sources)} versions of the code. Their manifests say which."
