"""Lets a command that the fork server runs fork its ranks too. Imports are three quarters of a short rank's time.

The launcher cannot fork them itself, since they would inherit its locks, log handlers and threads. So before the
command begins, a template process splits off, and the ranks are forked from that. The launcher adopts each one, and
can then watch, signal and outlive it like any child.
"""

import ctypes
import fcntl
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Pipe
from multiprocessing.reduction import recv_handle, send_handle
from types import SimpleNamespace

from dnnlib import child_process
from dnnlib.processes import die_with_parent

_PR_SET_CHILD_SUBREAPER = 36


def fork_ranks_from_here():
    """From now on `start_child` forks this process as it is now, instead of starting an interpreter."""
    ours, theirs = Pipe()
    if not os.fork():
        try:
            ours.close()
            _serve_as_template(theirs)
        finally:
            os._exit(0)
    theirs.close()

    class Forked(subprocess.Popen):
        """Popen does the waiting and signalling as usual. Only the way in which the process begins is replaced."""

        def __init__(self, command, env, stdin, pass_fds):
            self._request = command, dict(env), pass_fds
            super().__init__(command)

        def _execute_child(self, *_):
            self.pid = _adopt_a_fork(ours, *self._request)
            self._child_created = True

    child_process.subprocess = SimpleNamespace(Popen=Forked, DEVNULL=subprocess.DEVNULL)


def _adopt_a_fork(template, command, env, descriptors):
    """Returns the id of a new child. While this process is a subreaper, Linux gives it its descendants' orphans."""
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    template.send((command, env, descriptors, signal.pthread_sigmask(signal.SIG_BLOCK, [])))
    for descriptor in descriptors:
        send_handle(template, descriptor, None)
    pid = template.recv()
    template.recv()  # The template answers again once the fork is an orphan.
    prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0))
    return pid


def _serve_as_template(launcher):
    die_with_parent()
    # Some tests signal all the launcher's children.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    with suppress(EOFError):
        while True:
            command, env, numbers, mask = launcher.recv()
            descriptors = {number: recv_handle(launcher) for number in numbers}
            if not (go_between := os.fork()):
                arguments = launcher, os.getpid(), command, env, descriptors, mask
                rank = multiprocessing.get_context("fork").Process(target=_run, args=arguments)
                rank.start()
                launcher.send(rank.pid)
                os._exit(0)
            for descriptor in descriptors.values():
                os.close(descriptor)
            os.waitpid(go_between, 0)
            launcher.send(None)


def _run(launcher, go_between, command, env, descriptors, mask):
    """Runs `python -c PROGRAM ARGUMENTS`, with each of the `descriptors` under the number that the launcher knows."""
    launcher.close()
    # They are first moved out of the way, as one may have arrived under the number that another needs.
    moved = {number: fcntl.fcntl(ours, fcntl.F_DUPFD, max(descriptors) + 1) for number, ours in descriptors.items()}
    for descriptor in descriptors.values():
        os.close(descriptor)
    for number, descriptor in moved.items():
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.environ.clear()
    os.environ.update(env)
    while os.getppid() == go_between:
        time.sleep(0.001)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    _, flag, program, *arguments = sys.orig_argv = command
    sys.argv = [flag, *arguments]
    exec(program, {"__name__": "__main__"})
