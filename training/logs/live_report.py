"""The subscriber that keeps report.html up to date, until and after the run's end."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dnnlib.processes import if_killed
from training.events import CheckpointSaved, Event, ProgressUpdate, Started, Subscriber
from training.report.page import DEATH_MARK, REPORT_NAME, Report
from training.rundir.folder import writing
from training.rundir.logs import best_snapshots

# Updates are at least this far apart, so that a run with very short ticks does not spend its time on them.
_MIN_INTERVAL_SECONDS = 2
# The page is rewritten this often even without news, so that it can tell a long tick from a machine that has gone
# down.
_MAX_INTERVAL_SECONDS = 120


@contextmanager
def live_report(folder: Path) -> Iterator[Subscriber]:
    report = _LiveReport(folder)
    # A killed launcher cannot update the page, so a watching shell appends the mark for it.
    with if_killed(f'[ -f {REPORT_NAME} ] && echo "$0" >>{REPORT_NAME}', DEATH_MARK, folder.resolve()):
        try:
            yield report
        finally:
            # The last update records how the run has ended.
            report.update()


class _LiveReport:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._report: Report | None = None
        self._updated = -math.inf
        self._is_stale = False

    def __call__(self, event: Event | ProgressUpdate) -> None:
        if isinstance(event, Started):
            # A start cuts the logs back to its checkpoint, so they have to be read again from the beginning.
            self._report = Report(self._folder)
            self._updated = -math.inf
        self._is_stale |= not isinstance(event, ProgressUpdate | CheckpointSaved)
        if time.monotonic() - self._updated >= (_MIN_INTERVAL_SECONDS if self._is_stale else _MAX_INTERVAL_SECONDS):
            self.update()

    def update(self) -> None:
        if self._report:
            # The report reads files that people edit, and no failure of it is worth ending the run for.
            with writing("the report", errors=Exception):
                self._report.update(best_snapshots(self._folder))
        self._updated = time.monotonic()
        self._is_stale = False
