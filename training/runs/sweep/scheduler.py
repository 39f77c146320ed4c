"""Trains a sweep's runs side by side, each under a launcher of its own that waits for cards as any job does.

The next run is started only once all before it have their cards. So a sweep of any size has at most one place in the
machine's queue, and other jobs get their turn between its runs. The launchers die with this process.
"""

import dataclasses
import logging
import math
import os
import signal
import time
from collections.abc import Sequence
from multiprocessing.connection import wait
from typing import Any, NamedTuple

from dnnlib.child_process import serve_one, start_child
from dnnlib.errors import InputError, NoCardError, ReportedError
from dnnlib.signals import DUPLICATE_SIGINT_SECONDS, handling, stop_signals
from dnnlib.terminal import AS_IT_IS, RUN_LOG, line_of
from dnnlib.text import counted, duration, first_few, printable
from training.events import Event, MetricComputed, Started, Tick
from training.launch.task import OUT_OF_TIME
from training.rundir.folder import last_holder, run_state
from training.rundir.options import read_plan
from training.runs import api
from training.runs.sweep.runs import SweepRun
from training.worker.deadline import TimeLimit

# Without --jobs no more runs than these go at once, however many cards --rig has made up.
_USUAL_MAX_JOBS = 64
_POLL_SECONDS = 0.2
# A run that another process holds is looked at again after this long.
_RETRY_SECONDS = 2
# A run reports its progress this many times at most, and no more often than once in so many seconds.
_PROGRESS_LINES = 10
_PROGRESS_SECONDS = 30

_log = logging.getLogger(__name__)


class Ending(NamedTuple):
    """How a run has ended, with the status that train.py would give. Only a run that has failed has an `error`."""

    status: int
    error: str = ""


class _Launcher:
    """The process of one run. Its output goes to the run's log.txt, and only its news to the terminal."""

    def __init__(self, run: SweepRun, limit: TimeLimit) -> None:
        self.run = run
        self.has_cards = False
        # This is how long the ranks took to start once the run had its cards, or None until they have.
        self.startup_seconds: float | None = None
        self._limit = limit
        self._outcome: dict[str, Any] = {}
        self._scores: dict[str, float] = {}
        self._began = self._reported_at = time.monotonic()
        self._reported_part = 0
        self.process, self.connection = start_child(api.__name__, [], os.environ)

    def serve(self) -> None:
        serve_one(self.connection, self._receive, self._note)

    def stop(self, kills: bool = False) -> None:
        if kills:
            self._outcome.setdefault("error", ReportedError("A second Ctrl-C has ended the run unsaved."))
        self.process.send_signal(signal.SIGKILL if kills else signal.SIGTERM)

    def ending(self) -> Ending:
        """Waits for the process, once it has closed its connection."""
        code = self.process.wait()
        if "result" in self._outcome:
            return Ending(self._outcome["result"][0])
        if error := self._outcome.get("error"):
            # Only --max-time ends a wait for cards that could still be met.
            is_out_of_time = isinstance(error, NoCardError) and time.monotonic() >= self._limit.latest
            return Ending(OUT_OF_TIME) if is_out_of_time else Ending(error.exit_status, str(error))
        # A stop signal came while nothing was unsaved, or even before the launcher could handle it.
        if code > 128 or -code in stop_signals():
            return Ending(code if code > 0 else 128 - code)
        how = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"status {code}, and its error on stderr"
        return Ending(1, f"Its launcher ended with {how}.")

    def describe(self, ending: Ending) -> str:
        if ending.error:
            return f"failed: {ending.error.splitlines()[0]}"
        if ending.status:
            return "stopped before it trained" if self.startup_seconds is None else "stopped and saved"
        return f"finished after {duration(time.monotonic() - self._began)}{self._latest_scores()}"

    def _note(self, record: logging.LogRecord) -> None:
        # A run's log begins with its plan, as soon as it has its cards.
        if record.name == RUN_LOG.name and not self.has_cards:
            self.has_cards = True
            self._began = time.monotonic()
        if record.levelno >= logging.WARNING:
            _log.warning(f"{self.run.name}: {line_of(record)}", extra=AS_IT_IS)

    def _receive(self, kind: str, value: Any) -> Any:
        if kind == "question":
            left = self._limit.end - time.monotonic()
            max_time = f"{max(left, 0.001):.3f}s" if math.isfinite(left) else None
            return dataclasses.replace(self.run.config, max_time=max_time), ["sweep", str(self.run.folder)]
        if kind == "event":
            self._follow(value)
        else:
            self._outcome[kind] = value
        return None

    def _follow(self, event: Event) -> None:
        now = time.monotonic()
        if isinstance(event, Started):
            plan = read_plan(event.folder)
            cards = [rank.name if rank.index is None else f"card {rank.index}" for rank in plan.ranks]
            since = f" from {event.kimg:g} kimg" if event.kimg else ""
            _say(self.run, f"training{since} on {first_few(cards, 8)}{' (simulated)' if plan.simulated else ''}")
            self.startup_seconds = self.startup_seconds or now - self._began
            self._reported_at = now
        elif isinstance(event, MetricComputed):
            self._scores |= event.results
        elif isinstance(event, Tick):
            part = int(_PROGRESS_LINES * event.kimg / self.run.kimg)
            if self._reported_part < part < _PROGRESS_LINES and now - self._reported_at >= _PROGRESS_SECONDS:
                self._reported_part, self._reported_at = part, now
                _say(self.run, f"{event.kimg:g} of {self.run.kimg:g} kimg{self._latest_scores()}")

    def _latest_scores(self) -> str:
        return "".join(f", {name} {value:.4g}" for name, value in self._scores.items())


class Scheduler:
    """Trains the runs in their order. `jobs` is the most at once, or None for as many as the cards can hold."""

    def __init__(self, runs: Sequence[SweepRun], jobs: int | None, limit: TimeLimit) -> None:
        self._pending = list(runs)
        self._jobs = jobs
        self._limit = limit
        self._launchers: list[_Launcher] = []
        # These runs are held by other processes, and each has the time at which to look at it again.
        self._held: dict[str, float] = {}
        self._signalled_at = math.inf
        self._has_announced_stop = False
        # This is how long the latest runs took to start on their cards.
        self._startup_seconds: float | None = None
        # This is the first signal that told the sweep to stop.
        self.signal: int | None = None
        self.is_out_of_time = False
        # This is true if a run has failed after the signal, and so may have lost steps.
        self.has_failed_to_stop = False
        self.endings: dict[str, Ending] = {}

    def run(self) -> None:
        with handling([signal.SIGINT, *stop_signals()], self._stop):
            try:
                while self._launchers or self._has_more_to_start():
                    self._start_next()
                    self._listen()
                    self._heed_time_limit()
            finally:
                for launcher in self._launchers:
                    launcher.process.kill()
                    launcher.process.wait()

    def _stop(self, number: int) -> None:
        """Asks the runs to finish their step and save. A second Ctrl-C kills them, but no other signal does."""
        now = time.monotonic()
        kills = number == self.signal == signal.SIGINT and now > self._signalled_at + DUPLICATE_SIGINT_SECONDS
        self.signal = self.signal or number
        self._signalled_at = min(self._signalled_at, now)
        for launcher in self._launchers:
            launcher.stop(kills)

    def _has_more_to_start(self) -> bool:
        return bool(self._pending) and not self.signal and not self.is_out_of_time

    def _heed_time_limit(self) -> None:
        """Once a run would have no time left to train, no other is started, and one that waits for cards gives up."""
        startups = [each.startup_seconds for each in self._launchers if each.startup_seconds is not None]
        self._startup_seconds = max(startups, default=self._startup_seconds)
        self.is_out_of_time |= time.monotonic() + (self._startup_seconds or 0) >= self._limit.latest
        # Until some run has trained, a waiter may take cards up to the end, so that the shortest sweep gets on too.
        if self.is_out_of_time and self.has_trained:
            for launcher in self._launchers:
                if not launcher.has_cards:
                    launcher.stop()

    @property
    def has_trained(self) -> bool:
        return self._startup_seconds is not None

    def _has_room_for(self, run: SweepRun) -> bool:
        is_one_waiting = not all(each.has_cards for each in self._launchers)
        if is_one_waiting or len(self._launchers) >= (self._jobs or _USUAL_MAX_JOBS):
            return False
        return bool(self._jobs) or run.share + sum(each.run.share for each in self._launchers) <= 1

    def _start_next(self) -> None:
        """Starts a run if there is room. It is checked again, since another sweep may have trained it meanwhile."""
        for run in list(self._pending):
            if not (self._has_more_to_start() and self._has_room_for(run)):
                return
            if self._is_held(run):
                continue
            self._pending.remove(run)
            try:
                if run.is_finished():
                    self._end(run, Ending(0), "finished by another process")
                    continue
            except ReportedError as error:
                self._end(run, Ending(error.exit_status, str(error)), f"failed: {error}")
                continue
            self._launchers.append(launcher := _Launcher(run, self._limit))
            # A signal that came just now has not found this launcher in the list.
            if self.signal:
                launcher.stop()

    def _is_held(self, run: SweepRun) -> bool:
        """Says whether another process has the run. The sweep then goes on with the others, and comes back to it."""
        now = time.monotonic()
        if now < self._held.get(run.name, 0):
            return True
        if run_state(run.folder).name not in ("starting", "running"):
            return False
        if run.name not in self._held:
            holder = last_holder(run.folder)
            _say(run, f"in use by process {holder.pid} on {holder.host}, so the sweep will come back to it")
        self._held[run.name] = now + _RETRY_SECONDS
        return True

    def _listen(self) -> None:
        ready = wait([launcher.connection for launcher in self._launchers], _POLL_SECONDS)
        if self.signal and self._launchers and not self._has_announced_stop:
            self._has_announced_stop = True
            runs = counted(len(self._launchers), "run")
            RUN_LOG.info(f"\nStopping {runs} after this step. A second Ctrl-C would end the sweep unsaved.")
        for launcher in [each for each in self._launchers if each.connection in ready]:
            launcher.serve()
            if launcher.connection.closed:
                self._collect(launcher)

    def _collect(self, launcher: _Launcher) -> None:
        run, ending = launcher.run, launcher.ending()
        self._launchers.remove(launcher)
        self.is_out_of_time |= ending.status == OUT_OF_TIME
        # Another sweep has started the same run at the same moment, and was the first to lock it.
        if ending.status == InputError.exit_status and not launcher.has_cards and self._is_held(run):
            self._pending.insert(0, run)
        else:
            self.has_failed_to_stop |= bool(self.signal and ending.error)
            self._end(run, ending, launcher.describe(ending))

    def _end(self, run: SweepRun, ending: Ending, words: str) -> None:
        self.endings[run.name] = ending
        is_stop = ending.status and not ending.error
        _say(run, words if is_stop else f"{words}  ({len(self._pending) + len(self._launchers)} to go)")


def _say(run: SweepRun, news: str) -> None:
    RUN_LOG.info(printable(f"{run.name}: {news}"))
