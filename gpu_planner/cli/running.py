"""Runs someone's command while this process holds its cards."""

import ctypes
import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import psutil

from dnnlib.errors import ReportedError
from dnnlib.processes import die_with_parent

_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_SENT_BY_KERNEL = 0x80  # si_code
_PR_SET_CHILD_SUBREAPER = 36


class CommandError(ReportedError):
    """The command could not be started. As in a shell, the status is 127 if it is missing, and otherwise 126."""


def supervise(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Runs the command, and returns its status as a shell would. It dies with this process, since the claim does."""
    parent = os.getpid()
    # What the command leaves running becomes a child of this process.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it were ignored, the status would be lost
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED_ON, signal.SIGCHLD})

    def prepare() -> None:
        die_with_parent()
        if os.getppid() != parent:
            os._exit(1)
        signal.pthread_sigmask(signal.SIG_SETMASK, before)

    try:
        # Descriptors that this process was given stay open; its own, such as the claim, close by themselves.
        child = subprocess.Popen(command, env={**os.environ, **environment}, preexec_fn=prepare, close_fds=False)
    except OSError as error:
        failure = CommandError(f"Cannot run {command[0]}: {error.strerror}.")
        failure.exit_status = 127 if isinstance(error, FileNotFoundError) else 126
        raise failure from None
    child.returncode = _wait(child.pid)
    return child.returncode


def _wait(command: int) -> int:
    """Waits for the process `command`, passes signals on to it, and returns its status.

    A script that a signal ends leaves its programs running on the cards. They get the signal too, and are waited for.
    """
    status: int | None = None
    passing_on: int | None = None  # the latest signal
    told: set[int] = set()  # the processes that have had it
    while status is None or (passing_on and _children()):
        received = signal.sigwaitinfo({*_PASSED_ON, signal.SIGCHLD})
        if received.si_signo != signal.SIGCHLD:
            passing_on = received.si_signo
            # A signal from the keyboard has reached every process on the terminal already.
            typed = received.si_code == _SENT_BY_KERNEL and passing_on != signal.SIGHUP
            told = _children(recursive=True) if typed else set()
        for pid, ended_with in _ended_children():
            if pid == command:
                status = ended_with
                if passing_on and status not in (-passing_on, 128 + passing_on):  # it dealt with the signal itself
                    passing_on = None
        if passing_on:
            targets = {command} if status is None else _children()
            for pid in targets - told:
                os.kill(pid, passing_on)
            told |= targets
    return status if status >= 0 else 128 - status


def _children(recursive: bool = False) -> set[int]:
    return {process.pid for process in psutil.Process().children(recursive)}


def _ended_children() -> Iterator[tuple[int, int]]:
    """Reaps the children that have ended. Yields each pid with its exit status, or minus the signal that ended it."""
    with suppress(ChildProcessError):
        while True:
            pid, wait_status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                return
            yield pid, os.waitstatus_to_exitcode(wait_status)
