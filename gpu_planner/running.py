"""Runs someone's command while this process holds its cards."""

import ctypes
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress

import psutil

from dnnlib.errors import ReportedError

_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_SENT_BY_KERNEL = 0x80  # si_code
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


class CommandError(ReportedError):
    """With a shell's statuses: 127 if the command is missing, else 126."""


def supervise(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Returns the command's status as a shell would. It dies with this process, since the claim does."""
    parent, prctl = os.getpid(), ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1)  # what the command leaves running becomes a child of this process
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it were ignored, the status would be lost
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {*_PASSED_ON, signal.SIGCHLD})

    def prepare() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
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
    """A script that a signal ends leaves its programs running on the cards. They get it too, and are waited for."""
    status, last, told = None, None, set[int]()
    while status is None or (last and psutil.Process().children()):
        received = signal.sigwaitinfo({*_PASSED_ON, signal.SIGCHLD})
        if received.si_signo != signal.SIGCHLD:
            typed = received.si_code == _SENT_BY_KERNEL and received.si_signo != signal.SIGHUP  # all got that
            last, told = received.si_signo, {process.pid for process in psutil.Process().children(True) if typed}
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == command:
                    status = os.waitstatus_to_exitcode(ended[1])
                    last = last if last and status in (-last, 128 + last) else None
        targets = {command} if status is None else {process.pid for process in psutil.Process().children()}
        for pid in targets - told if last else ():
            os.kill(pid, last or 0)
            told.add(pid)
    return status if status >= 0 else 128 - status
