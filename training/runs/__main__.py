"""The command that lists and compares runs."""

import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import click

from dnnlib.commands import Group, heading, path_flag, run_command
from dnnlib.errors import InputError
from dnnlib.terminal import text_table
from dnnlib.text import counted, printable

if TYPE_CHECKING:  # The commands import the rest when they run, since --help does without NumPy.
    from training.report.comparison import Overview

_DEFAULT_OUTDIR = "training-runs"


@click.group(cls=Group, invoke_without_command=True)
@click.pass_context
def _runs(context: click.Context) -> None:
    """List and compare training runs. This only reads them, so they may be going on.

    \b
      python -m training.runs list training-runs
      python -m training.runs compare training-runs/gamma1 training-runs/gamma10
    """
    if not context.invoked_subcommand:
        click.echo(context.get_help())


@_runs.command("list")
@click.argument("outdir", type=path_flag, default=_DEFAULT_OUTDIR)
@heading("Output")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every setting.")
def _list(outdir: Path, as_json: bool) -> None:
    """Show each run of OUTDIR: its state, kimg, speed and best score, and the settings in which the runs differ.

    \b
      python -m training.runs list
      python -m training.runs list ~/runs --json
    """
    from training.report.comparison import differing, overview_of

    runs = [overview_of(folder) for folder in _runs_in(outdir)]
    if as_json:
        names = differing(runs)
        click.echo(json.dumps([_document(run, names) for run in runs], indent=2))
    else:
        click.echo(_table(runs, outdir))


@_runs.command("compare")
@click.argument("folders", metavar="RUN...", nargs=-1, required=True, type=path_flag)
@heading("Output")
@click.option("--out", type=path_flag, default="comparison.html", metavar="FILE", help="comparison.html by default.")
def _compare(folders: Sequence[Path], out: Path) -> None:
    """Write one page with the runs' curves overlaid and their samples side by side. A folder of runs gives them all.

    \b
      python -m training.runs compare training-runs/gamma1 training-runs/gamma10
      python -m training.runs compare training-runs --out sweep.html
    """
    from training.report.comparison import MAX_RUNS, overview_of, write_comparison

    runs: dict[str, Path] = {}
    for folder in folders:
        if not (found := _runs_in(folder)):
            raise InputError(f"{folder} is no run folder, and holds none.")
        runs |= {os.path.realpath(run): run for run in found}
    if len(runs) > MAX_RUNS:
        raise InputError(f"One page compares {MAX_RUNS} runs at most, and these are {len(runs)}.")
    if out.suffix.lower() not in (".html", ".htm"):  # so that a slip cannot overwrite a run's file
        raise InputError(f"--out {out}: expected the name of an .html file.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        write_comparison([overview_of(run) for run in runs.values()], out)
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}.") from None
    click.echo(f"Wrote {printable(str(out))}")


def _runs_in(folder: Path) -> list[Path]:
    """Returns the runs in a folder, or the folder itself if it is one."""
    from training.rundir.folder import LOCK_NAME
    from training.rundir.outdir import folders_in
    from training.rundir.points import is_run_folder

    if not os.path.isdir(folder):
        raise InputError(f"{folder}: there is no such folder.")
    if not os.access(folder, os.R_OK | os.X_OK):
        raise InputError(f"Cannot read {folder}: Permission denied.")
    if is_run_folder(folder):
        return [folder]
    return [run for run in folders_in(folder) if is_run_folder(run) or (run / LOCK_NAME).exists()]


def _document(run: "Overview", differing: Sequence[str]) -> dict[str, Any]:
    return {
        "name": run.name,
        "folder": os.path.abspath(run.folder),
        "state": run.state,
        "reason": run.reason,
        "kimg": run.kimg,
        "sec_per_kimg": run.sec_per_kimg,
        "best": {metric: {"score": best.value, "snapshot": best.snapshot} for metric, best in run.best.items()},
        "parent": run.parent,
        "differences": {name: run.settings.get(name) for name in differing},
        "settings": run.settings,
    }


def _table(runs: Sequence["Overview"], outdir: Path) -> str:
    from training.report.comparison import setting_cells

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
    notes = [f"{run.name}: {run.reason}" for run in runs if run.state in ("failed", "unknown") and run.reason]
    title = printable(f"{counted(len(runs), 'run')} in {outdir}")
    return text_table(title, rows, notes, words={"Run", "State", *settings})


def main() -> NoReturn:
    run_command(_runs, "python -m training.runs")


if __name__ == "__main__":
    main()
