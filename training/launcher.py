"""Starts one process for each of this machine's ranks, and watches them. The launcher itself stays out of CUDA."""

import dataclasses
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

from rich.console import Console

from dnnlib.errors import InputError, ReportedError
from dnnlib.text import printable_lines
from training.environment import rank_environment
from training.job import Job, Transport
from training.mailbox import Mailbox
from training.nodes import Nodes
from training.run_folder import LOG_NAME

_MAX_RANKS = 64
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 0.5  # for the true cause of a failure to show, beside the ranks that only lost their peer
_LINK_SECONDS = 90  # from when all ranks have met, for NCCL to start and to make one sum
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

# Not `-m`, which would prefer a `training` package in the current folder to this one.
_START_RANK = "import sys; sys.path[0] = sys.argv[1]; from training.rank import main; main(*sys.argv[2:])"


def launch(job: Job, nodes: Nodes) -> int:
    """Returns the exit status: 0, or 128 plus the signal that stopped the run."""
    if len(job.local_ranks) > _MAX_RANKS:
        raise InputError(f"One machine can run {_MAX_RANKS} ranks at most, not {len(job.local_ranks)}. Try --dry-run.")
    transports = _transports(job)
    for transport, fallback in zip(transports, [*transports[1:], None], strict=True):
        address = nodes.address and nodes.address._replace(prefix=f"{nodes.address.prefix}/{transport.name}")
        job = dataclasses.replace(job, transport=transport, address=address)
        with _running([job]) as (crew,):
            with nodes.together():
                problem = next(filter(None, nodes.gather(crew.link_problem(nodes), crew.exit_if_stopped)), None)
            if problem is None and job.local_ranks:
                return crew.finish()
        if problem is None:
            print("This node has no rank in that plan. It waits for the others to finish.", flush=True)
            nodes.leave(last=True)
            return 0
        if fallback is None:
            raise ReportedError(f"The ranks cannot reach each other with {transport.value}. {problem}")
        note = f"Warning: {transport.value} failed its check, so trying {fallback.value}. {problem}"
        print(printable_lines(note), file=sys.stderr, flush=True)
        job = dataclasses.replace(job, notes=(*job.notes, note))
    raise AssertionError


def run_trials(jobs: Sequence[Job]) -> list[Any]:
    """Each job has one rank, and all run at once."""
    with _running(jobs) as crews:
        if status := next(filter(None, (crew.finish() for crew in crews)), 0):
            sys.exit(status)
        return [crew.mailbox.result() for crew in crews]


def _transports(job: Job) -> list[Transport]:
    if job.plan.simulated or not job.plan.cards or len(job.plan.ranks) == 1:  # NCCL refuses two ranks on one card
        return [Transport.GLOO]
    return list(Transport)


class _Crew:
    """The processes of one job."""

    def __init__(self, job: Job, mailbox: Mailbox, signals: list[int]) -> None:
        self._job, self.mailbox, self._signals = job, mailbox, signals
        self.processes: dict[int, subprocess.Popen[bytes]] = {}

    def start(self) -> None:
        self.mailbox.post_job(self._job)
        for rank in (rank for rank in self._job.local_ranks if not self._signals):
            self.processes[rank] = subprocess.Popen(
                [
                    sys.executable,
                    "-c",
                    _START_RANK,
                    str(Path(__file__).parents[1]),
                    str(self.mailbox.folder),
                    str(rank),
                ],
                env=rank_environment(self._job, rank, os.environ),
                stdin=subprocess.PIPE,  # never written to: it closes when the launcher dies, which ends the rank
                # Ctrl-C reaches every process on the terminal. Ranks and their children leave it to the launcher.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN),
            )

    def link_problem(self, nodes: Nodes) -> str | None:
        """Waits until the ranks have checked their links. Returns what went wrong with those, and raises any other."""
        deadline = float("inf")
        while True:
            statuses, stages = self._statuses(), [self.mailbox.stage(rank) for rank in self.processes]
            self.exit_if_stopped()
            if all(stage == "linked" for stage in stages) or all(status == 0 for status in statuses.values()):
                return None
            if any(statuses.values()):
                error = self._failure()
                if None in stages or isinstance(error, InputError):
                    raise error
                return None if all(self.mailbox.stage(rank) == "linked" for rank in self.processes) else str(error)
            if None not in stages:
                deadline = min(deadline, time.monotonic() + _LINK_SECONDS)
            if time.monotonic() > deadline:
                return f"It had not started after {_LINK_SECONDS} s."
            nodes.check()
            time.sleep(_POLL_SECONDS)

    def exit_if_stopped(self) -> None:
        """For the time before training, when there is nothing to save."""
        if self._signals:
            sys.exit(128 + self._signals[0])

    def finish(self) -> int:
        """Waits until all have finished, or one has failed: the others would wait for it for many minutes."""
        while None in (statuses := self._statuses().values()) and not any(statuses):
            time.sleep(_POLL_SECONDS)
        if any(statuses):
            error = self._failure()
            if not self._signals or self.mailbox.failures():
                if folder := self.mailbox.run_folder():
                    with suppress(OSError), (folder / LOG_NAME).open("a", encoding="utf-8") as log:
                        print(f"Error: {printable_lines(str(error))}", file=log)
                raise error
        if self._signals:
            return 128 + self._signals[0]
        return 128 + signal.SIGTERM if self.mailbox.was_stopped() else 0

    def end(self) -> None:
        for process in self.processes.values():
            process.kill()
        for process in self.processes.values():
            process.communicate()

    def _statuses(self) -> dict[int, int | None]:
        return {rank: process.poll() for rank, process in self.processes.items()}

    def _failure(self) -> ReportedError:
        """Blames a rank that died without a word, or else the first that reported a failure."""
        time.sleep(_GRACE_SECONDS)
        statuses, failures = self._statuses(), self.mailbox.failures()
        if silent := [(rank, status) for rank, status in statuses.items() if status and rank not in failures]:
            return ReportedError(f"{self._job.name_rank(silent[0][0])} {_fate(silent[0][1])}")
        rank, failure = min(failures.items(), key=lambda item: item[1].time)
        if failure.bad_input:
            return InputError(failure.text)
        return ReportedError(f"{self._job.name_rank(rank)} failed: {failure.text}")


@contextmanager
def _running(jobs: Sequence[Job]) -> Iterator[list[_Crew]]:
    """No process outlives the block."""
    crews: list[_Crew] = []
    signals: list[int] = []

    def on_signal(number: int, frame: FrameType | None) -> None:
        signals.append(number)
        for process in [process for crew in crews for process in crew.processes.values()]:
            process.send_signal(signal.SIGTERM if len(signals) == 1 else signal.SIGKILL)  # the first lets a step finish

    with ExitStack() as stack:
        for number in _STOP_SIGNALS:
            stack.callback(signal.signal, number, signal.signal(number, on_signal))
        stack.callback(Console().show_cursor)  # rank 0's progress bar hides it
        for job in jobs:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="sg2-run-"))
            crews.append(_Crew(job, Mailbox(Path(folder)), signals))
            stack.callback(crews[-1].end)
            crews[-1].start()
        yield crews


def _fate(status: int) -> str:
    if status > 0:
        return f"ended with status {status}."
    hint = " The system does that when it runs out of memory." if -status == signal.SIGKILL else ""
    return f"was ended by signal {-status} ({signal.strsignal(-status)}).{hint}"
