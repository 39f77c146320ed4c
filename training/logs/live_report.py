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

_LEAST_SECONDS = 2  # between updates, so that very short ticks do not spend their time here
_MOST_SECONDS = 120  # so that the page can tell a long tick from a machine that has gone down


@contextmanager
def live_report(folder: Path) -> Iterator[Subscriber]:
    report = _LiveReport(folder)
    with if_killed(f'[ -f {REPORT_NAME} ] && echo "$0" >>{REPORT_NAME}', DEATH_MARK, folder.resolve()):
        try:
            yield report
        finally:
            report.update()  # to say how the run has ended


class _LiveReport:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._report: Report | None = None
        self._updated = -math.inf
        self._behind = False

    def __call__(self, event: Event | ProgressUpdate) -> None:
        if isinstance(event, Started):  # The logs have been cut back.
            self._report = Report(self._folder)
            self._updated = -math.inf
        self._behind |= not isinstance(event, ProgressUpdate | CheckpointSaved)
        if time.monotonic() - self._updated >= (_LEAST_SECONDS if self._behind else _MOST_SECONDS):
            self.update()

    def update(self) -> None:
        if self._report:
            with writing("the report", errors=Exception):  # It reads files that people edit.
                self._report.update(best_snapshots(self._folder))
        self._updated = time.monotonic()
        self._behind = False
