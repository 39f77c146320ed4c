"""Carries out a sweep or its dry run, and says how it has ended."""

import dataclasses
import logging
import os
import shlex
import textwrap
from collections.abc import Sequence

from dnnlib.errors import InputError, NoCardError
from dnnlib.signals import exit_on_stop_signals
from dnnlib.spelling import as_typed
from dnnlib.terminal import RUN_LOG, text_table
from dnnlib.text import counted, printable
from training.config.run_config import RunConfig, limit_seconds
from training.launch.nodes import Nodes
from training.launch.task import OUT_OF_TIME
from training.report.groups import KEPT_SETTINGS, experiment_of
from training.report.overview import overview_of
from training.rundir.folder import LOG_NAME, run_state
from training.rundir.points import is_run_folder
from training.runs.modes import run_dry
from training.runs.sweep.grid import Grid, read_grid
from training.runs.sweep.runs import SweepRun, checked_runs
from training.runs.sweep.scheduler import Scheduler
from training.worker.deadline import TimeLimit

_log = logging.getLogger(__name__)


def run_sweep(
    outdir: str | None, vary: Sequence[str], seeds: str | None, flags: Sequence[str], jobs: int | None, dry_run: bool
) -> int:
    """Trains the runs that have not finished, and returns the exit status."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        raise InputError("A sweep starts its own runs, on one machine. Start it without torchrun.")
    exit_on_stop_signals()
    grid = read_grid(outdir, vary, seeds, flags)
    max_time = RunConfig(max_time=grid.shared.get("max_time")).max_time
    limit = TimeLimit.from_now(limit_seconds(max_time)) if max_time else TimeLimit()
    dry_run = dry_run or bool(grid.shared.get("dry_run"))
    runs = checked_runs(grid, dry_run)
    # A run that has failed may well fail again, so it must not take the others' time.
    pending = sorted((run for run in runs if not run.is_finished()), key=_has_failed)
    finished = f": {len(runs) - len(pending):,} finished already" if len(pending) < len(runs) else ""
    title = printable(f"{counted(len(runs), 'run')} in {runs[0].folder.parent}{finished}.")
    if dry_run:
        _show_dry_run(title, runs, pending)
        return 0
    RUN_LOG.info(f"{title} Each writes its output to {LOG_NAME} in its folder." if pending else title)
    scheduler = Scheduler(pending, jobs, limit)
    scheduler.run()
    return _conclude(scheduler, runs, pending, _rows_flag(grid, runs[0]))


def _rows_flag(grid: Grid, run: SweepRun) -> str:
    """Returns the flag that gives a table a row for each value of the varied settings that change nothing learned."""
    learned = experiment_of(run.settings)
    names = [name for name in grid.varied if name not in learned and name in KEPT_SETTINGS]
    return f" --by {','.join(names)}" if names else ""


def _has_failed(run: SweepRun) -> bool:
    return run_state(run.folder).name == "failed"


def _show_dry_run(title: str, runs: Sequence[SweepRun], pending: Sequence[SweepRun]) -> None:
    unfinished = {run.name for run in pending}

    def row(run: SweepRun) -> dict[str, str]:
        if not is_run_folder(run.folder):
            return {"Run": run.name, "kimg": f"0 of {run.kimg:g}", "To do": "start"}
        reached = overview_of(run.folder).kimg
        work = "nothing" if run.name not in unfinished else "try again" if _has_failed(run) else "continue"
        return {"Run": run.name, "kimg": f"{reached:g} of {run.kimg:g}", "To do": work}

    RUN_LOG.info(text_table(title, list(map(row, runs)), words={"Run", "To do"}))
    if pending:
        config = dataclasses.replace(pending[0].config, dry_run=True, wait=None)
        try:
            when, plan = "", run_dry(config, Nodes()).text
        except NoCardError:
            when, plan = ", once it has waited for its cards", run_dry(config, Nodes(), as_if_free=True).text
        RUN_LOG.info(f"\nThe first to train would be {pending[0].name}{when}:\n{plan.rstrip()}")


def _conclude(scheduler: Scheduler, runs: Sequence[SweepRun], pending: Sequence[SweepRun], rows_flag: str) -> int:
    """Says which runs have failed and why, and what to do next. Returns the exit status."""
    endings = scheduler.endings
    failed = [run for run in pending if run.name in endings and endings[run.name].error]
    left = sum(run.name not in endings or bool(endings[run.name].status) for run in pending) - len(failed)
    counts = {"finished": len(runs) - len(failed) - left, "failed": len(failed), "left to do": left}
    if pending:
        RUN_LOG.info(f"\n{', '.join(f'{count:,} {what}' for what, count in counts.items() if count)}.")
    for run in failed:
        log = run.folder / LOG_NAME
        where = f"\nIts log is {log}." if log.exists() else ""
        _log.error(f"{run.name} failed:\n{textwrap.indent(endings[run.name].error + where, '  ')}")
    if failed or left:
        RUN_LOG.info(f"The same command continues the sweep{', and tries the failed runs again' if failed else ''}.")
    if counts["finished"] and not left:
        folder = shlex.quote(str(runs[0].folder.parent))
        RUN_LOG.info(printable(f"For the results: {as_typed('python -m training.runs table')} {folder}{rows_flag}"))

    if scheduler.has_failed_to_stop:
        return 1
    if left and scheduler.signal:
        return 128 + scheduler.signal
    if left and scheduler.is_out_of_time:
        return OUT_OF_TIME if scheduler.has_trained else NoCardError.exit_status
    # Runs that have all ended for the same kind of reason give the sweep their status.
    statuses = {ending.status for ending in endings.values()} - {0}
    return 1 if len(statuses) > 1 else max(statuses, default=0)
