"""Finds the runs in folders, and lists them, sums them up in a table for a paper, or compares them on one page."""

import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dnnlib.errors import InputError
from dnnlib.settings import setting_named
from dnnlib.terminal import text_table
from dnnlib.text import counted, printable
from training.config.run_config import RunConfig
from training.report.comparison import MAX_LINES, write_comparison
from training.report.groups import KEPT_SETTINGS, Group, grouped
from training.report.overview import Overview, differing, overview_of, setting_cells
from training.report.summary import summarise
from training.report.table_formats import formatted
from training.rundir.folder import LOCK_NAME
from training.rundir.outdir import folders_in
from training.rundir.points import is_run_folder

_log = logging.getLogger(__name__)


def as_table(outdir: Path) -> str:
    """Returns a row for each run, with a column for each setting in which the runs differ."""
    runs = list(map(overview_of, _runs_in(outdir)))
    settings = setting_cells(runs)
    metrics = dict.fromkeys(metric for run in runs for metric in run.best)
    rows = [
        {
            "Run": run.name,
            "State": run.state,
            "kimg": f"{run.kimg:,.1f}" if run.kimg >= 10 else f"{run.kimg:g}",
            "s/kimg": run.sec_per_kimg and f"{run.sec_per_kimg:.2f}",
            **{f"Best {name}": f"{run.best[name].value:.4g}" if name in run.best else None for name in metrics},
            **{flag: cells[place] for flag, cells in settings.items()},
        }
        for place, run in enumerate(runs)
    ]
    notes = [
        f"{run.name}: {run.reason}" for run in runs if run.state in ("finished", "failed", "unknown") and run.reason
    ]
    title = printable(f"{counted(len(runs), 'run')} in {outdir}")
    return text_table(title, rows, notes, words={"Run", "State", *settings})


def as_json(outdir: Path) -> str:
    runs = list(map(overview_of, _runs_in(outdir)))
    names = differing(runs)
    return json.dumps([_document(run, names) for run in runs], indent=2)


def table(folders: Sequence[Path], format_name: str, kimg: float | None, by: Sequence[str]) -> str:
    """Returns the table for a paper, and logs its warnings. Each of `folders` is a run, or a folder of runs."""
    names = [setting_named(RunConfig, word) for text in by for word in text.replace(",", " ").split()]
    if unknown := [name for name in names if name not in KEPT_SETTINGS]:
        raise InputError(f"--by {unknown[0]}: a run does not keep that setting. For its cards, give --by gpus.")
    summary = summarise(_overviews(folders), kimg, names)
    for warning in summary.warnings:
        _log.warning(printable(warning))
    return formatted(summary, format_name)


def compare(folders: Sequence[Path], out: Path, each: bool) -> None:
    """Writes the page that compares runs. Unless `each`, those that differ only in the seed are drawn as one."""
    runs = _overviews(folders)
    if each:
        groups = [Group((run,)) for run in runs]
    else:
        # A run that repeats a seed, as a reproduction does, is no part of the band, and gets a line of its own.
        groups = [part for group in grouped(runs) for part in (group, *(Group((run,)) for run in group.repeats))]
    if len(groups) > MAX_LINES:
        raise InputError(
            f"One page compares {MAX_LINES} runs at most, and these are {len(groups)}."
            + ("" if each else " Runs that differ only in the seed count as one.")
        )
    # This keeps a mistyped --out from overwriting a snapshot or a manifest.
    if out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out {out}: expected the name of an .html file.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_comparison(groups, out)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}.") from None


def _overviews(folders: Sequence[Path]) -> list[Overview]:
    # Keying by the real path lists a run once, however many of the folders lead to it.
    runs: dict[str, Path] = {}
    for folder in folders:
        if not (found := _runs_in(folder)):
            raise InputError(f"{folder} is no run folder, and holds none.")
        runs |= {os.path.realpath(run): run for run in found}
    return list(map(overview_of, runs.values()))


def _runs_in(folder: Path) -> list[Path]:
    """Returns the runs in a folder, or the folder itself if it is one."""
    if not os.path.isdir(folder):
        raise InputError(f"{folder}: there is no such folder.")
    if not os.access(folder, os.R_OK | os.X_OK):
        raise InputError(f"Cannot read {folder}: Permission denied.")
    if is_run_folder(folder):
        return [folder]
    # A run that is still waiting for its cards has written nothing but its lock file.
    return [run for run in folders_in(folder) if is_run_folder(run) or (run / LOCK_NAME).exists()]


def _document(run: Overview, differing_names: Sequence[str]) -> dict[str, Any]:
    return {
        "name": run.name,
        "folder": os.path.abspath(run.folder),
        "state": run.state,
        "reason": run.reason,
        "kimg": run.kimg,
        "sec_per_kimg": run.sec_per_kimg,
        "best": {metric: {"score": best.value, "snapshot": best.snapshot} for metric, best in run.best.items()},
        "parent": run.parent,
        "differences": {name: run.settings.get(name) for name in differing_names},
        "settings": run.settings,
    }
