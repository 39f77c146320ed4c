"""Runs the project's commands in forks of a process that has done their imports already.

A new interpreter spends one to four seconds on imports, which is longer than most commands in the tests work. A fork
is still a process of its own, with its own environment, signals, output and exit status. The server runs nothing but
imports, so no command can affect another. forked_ranks.py does the same for the ranks that a command starts.
"""

import atexit
import importlib
import multiprocessing
import os
import pkgutil
import runpy
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle

import numpy as np
import torch

from dnnlib.imports import lasting_imports
from dnnlib.processes import die_with_parent
from dnnlib.version import SOURCE_ROOT
from tests.support.forked_ranks import fork_ranks_from_here

_PACKAGES = ("dnnlib", "gpu_planner", "metrics", "torch_utils", "training")
# The project imports these only when it comes to need them.
_LIBRARIES = ("torch._dynamo", "torch.fx.experimental.symbolic_shapes", "tensorboard.summary.writer.record_writer")


class ForkServer:
    """Starts the server, and has it run one command at a time."""

    def __init__(self):
        self._connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-m", __name__, str(theirs.fileno())]
            self._process = subprocess.Popen(
                command, cwd=SOURCE_ROOT, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
            )
        atexit.register(self._close)

    def run(self, arguments, env, cwd, timeout):
        """Does what `subprocess.run` does for Python with those arguments, with the output captured as text."""
        self._connection.send((arguments, env, cwd))
        pid = self._connection.recv()
        with self._output() as stdout, self._output() as stderr, ThreadPoolExecutor(2) as readers:
            outputs = [readers.submit(stream.read) for stream in (stdout, stderr)]
            try:
                if not self._connection.poll(timeout):
                    raise subprocess.TimeoutExpired(arguments, timeout)
            except BaseException:
                os.kill(pid, signal.SIGKILL)
                raise
            finally:
                status = self._connection.recv()
            return subprocess.CompletedProcess(arguments, status, *(output.result() for output in outputs))

    def _close(self):
        self._connection.close()
        self._process.wait()

    def _output(self):
        return open(recv_handle(self._connection))


def _import_everything():
    with lasting_imports():
        for package in _PACKAGES:
            for module in pkgutil.walk_packages([str(SOURCE_ROOT / package)], f"{package}."):
                if not module.name.endswith(".__main__"):
                    importlib.import_module(module.name)
        for name in _LIBRARIES:
            importlib.import_module(name)


def _serve(connection):
    """Forks for each command, and sends back its id, the pipes of its output, and in the end its exit status."""
    with suppress(EOFError):
        while True:
            command = connection.recv()
            pipes = [os.pipe(), os.pipe()]
            fork = multiprocessing.get_context("fork").Process(target=_run, args=(connection, pipes, *command))
            fork.start()
            connection.send(fork.pid)
            for reading, writing in pipes:
                send_handle(connection, reading, os.getppid())
                os.close(reading)
                os.close(writing)
            fork.join()
            connection.send(fork.exitcode)
    os._exit(0)  # Taking torch down would take half a second.


def _run(connection, pipes, arguments, env, cwd):
    """Runs a script, or `-m` and a module, as the interpreter would, except that no `atexit` handler is called."""
    die_with_parent()
    connection.close()
    for descriptor, (reading, writing) in enumerate(pipes, start=1):
        os.dup2(writing, descriptor)
        os.close(reading)
        os.close(writing)
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    # A new interpreter would read TMPDIR again, and would have random seeds of its own.
    tempfile.tempdir = None
    np.random.seed()
    torch.default_generator.seed()
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        fork_ranks_from_here()
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    _import_everything()
    _serve(Connection(int(sys.argv[1])))
