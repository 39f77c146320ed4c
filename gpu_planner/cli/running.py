"""Runs someone's command while this process holds its cards."""

import ctypes
import logging
import os
import signal
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import psutil

from dnnlib.errors import ReportedError
from dnnlib.processes import die_with_parent
from dnnlib.text import first_few, printable
from gpu_planner.api import booked
from gpu_planner.plans.request import Request

_FORWARDED_SIGNALS = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
# This is the si_code of a signal that the kernel sent, as it does for Ctrl-C.
_SENT_BY_KERNEL = 0x80
_PR_SET_CHILD_SUBREAPER = 36

_log = logging.getLogger("gpu_planner")


class CommandError(ReportedError):
    """The command could not be started. As in a shell, the status is 127 if it is missing, and otherwise 126."""


def run_on_cards(command: Sequence[str], request: Request, rig: str | None) -> int:
    """Claims cards, runs the command with only those visible, and returns its status."""
    with booked(request, rig, command) as booking:
        lines = list(booking.notes)
        if booking.cards:
            lines.insert(0, f"Using {first_few(list(map(str, booking.cards)), 16)}{' (simulated)' if rig else ''}.")
        _log.info("\n".join(map(printable, lines)))
        return _supervise(command, booking.environment)


def _supervise(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Runs the command, and returns its status as a shell would. It dies with this process, since the claim does."""
    parent = os.getpid()
    # What the command leaves running becomes a child of this process.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    # If SIGCHLD were ignored, the command's exit status would be lost.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {*_FORWARDED_SIGNALS, signal.SIGCHLD})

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
    # These are the latest signal, and the processes that have already had it.
    forwarding: int | None = None
    signalled: set[int] = set()
    while status is None or (forwarding and _children()):
        received = signal.sigwaitinfo({*_FORWARDED_SIGNALS, signal.SIGCHLD})
        if received.si_signo != signal.SIGCHLD:
            forwarding = received.si_signo
            # A signal from the keyboard has reached every process on the terminal already.
            from_keyboard = received.si_code == _SENT_BY_KERNEL and forwarding != signal.SIGHUP
            signalled = _children(recursive=True) if from_keyboard else set()
        for pid, ended_with in _ended_children():
            if pid == command:
                status = ended_with
                # If the command did not die of the signal, it has dealt with it, and its children are left alone.
                if forwarding and status not in (-forwarding, 128 + forwarding):
                    forwarding = None
        if forwarding:
            targets = {command} if status is None else _children()
            for pid in targets - signalled:
                os.kill(pid, forwarding)
            signalled |= targets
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
