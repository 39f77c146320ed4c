"""Starts one process for each card, and watches them. The launcher itself stays out of CUDA."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from types import FrameType

from rich.console import Console

from dnnlib.errors import InputError, ReportedError
from dnnlib.text import printable_lines
from training.environment import rank_environment
from training.job import Job
from training.mailbox import Mailbox
from training.run_folder import LOG_NAME

_MAX_RANKS = 64
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 0.5  # for the true cause of a failure to show, beside the ranks that only lost their peer
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

# Not `-m`, which would prefer a `training` package in the current folder to this one.
_START_RANK = "import sys; sys.path[0] = sys.argv[1]; from training.rank import main; main(*sys.argv[2:])"

_Process = subprocess.Popen[bytes]


def launch(job: Job) -> int:
    """Returns the exit status: 0, or 128 plus the signal that stopped the run."""
    if len(job.plan.ranks) > _MAX_RANKS:
        raise InputError(f"One machine can run {_MAX_RANKS} ranks at most, not {len(job.plan.ranks)}. Try --dry-run.")
    ranks: list[_Process] = []
    signals: list[int] = []

    def on_signal(number: int, frame: FrameType | None) -> None:
        signals.append(number)
        for process in ranks:  # the first asks them to finish the step; a second insists
            process.send_signal(signal.SIGTERM if len(signals) == 1 else signal.SIGKILL)

    with ExitStack() as stack:
        mailbox = Mailbox(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sg2-run-"))))
        mailbox.post_job(job)
        for number in _STOP_SIGNALS:
            stack.callback(signal.signal, number, signal.signal(number, on_signal))
        stack.callback(_end, ranks)
        while len(ranks) < len(job.plan.ranks) and not signals:
            ranks.append(_start(mailbox, len(ranks), rank_environment(job.cards, job.plan, len(ranks), os.environ)))

        statuses = _wait(ranks)
        if signals and not mailbox.failures():
            return 128 + signals[0]
        if any(statuses):
            _end(ranks)
            raise _explain(job, mailbox, statuses)
        return 128 + signal.SIGTERM if mailbox.was_stopped() else 0


def _start(mailbox: Mailbox, rank: int, environment: dict[str, str]) -> _Process:
    return subprocess.Popen(
        [sys.executable, "-c", _START_RANK, str(Path(__file__).parents[1]), str(mailbox.folder), str(rank)],
        env=environment,
        stdin=subprocess.PIPE,  # never written to: it closes when the launcher dies, which ends the rank
        # Ctrl-C reaches every process on the terminal. Ranks and their children leave it to the launcher.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN),
    )


def _wait(ranks: list[_Process]) -> list[int | None]:
    """Until all have finished, or one has failed. The others would wait for it in a collective for many minutes."""
    while True:
        statuses = [process.poll() for process in ranks]
        if any(statuses):
            time.sleep(_GRACE_SECONDS)
            return [process.poll() for process in ranks]
        if None not in statuses:
            return statuses
        time.sleep(_POLL_SECONDS)


def _end(ranks: list[_Process]) -> None:
    for process in ranks:
        process.kill()
    for process in ranks:
        process.communicate()
    Console().show_cursor()  # rank 0's progress bar hides it


def _explain(job: Job, mailbox: Mailbox, statuses: list[int | None]) -> ReportedError:
    """Blames a rank that died without a word, or else the first that reported a failure."""
    failures = mailbox.failures()
    error: ReportedError
    if silent := [(rank, status) for rank, status in enumerate(statuses) if status and rank not in failures]:
        error = ReportedError(f"{job.name_rank(silent[0][0])} {_fate(silent[0][1])}")
    else:
        rank, failure = min(failures.items(), key=lambda item: item[1].time)
        error = (
            InputError(failure.text)
            if failure.bad_input
            else ReportedError(f"{job.name_rank(rank)} failed: {failure.text}")
        )
    if folder := mailbox.run_folder():
        with suppress(OSError), (folder / LOG_NAME).open("a", encoding="utf-8") as log:
            print(f"Error: {printable_lines(str(error))}", file=log)
    return error


def _fate(status: int) -> str:
    if status > 0:
        return f"ended with status {status}."
    hint = " The system does that when it runs out of memory." if -status == signal.SIGKILL else ""
    return f"was ended by signal {-status} ({signal.strsignal(-status)}).{hint}"
