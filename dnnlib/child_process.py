"""A child process and the socket to it, over which it sends its log records, events and result.

The launcher starts each rank in this way, and `training.train` and a sweep start launchers.
"""

import logging
import logging.handlers
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from types import SimpleNamespace
from typing import Any

from dnnlib.processes import die_with_parent
from dnnlib.signals import STOP_SIGNALS
from dnnlib.terminal import subscribed
from dnnlib.version import SOURCE_ROOT

# The child is not started with `python -m`, which would prefer any `training` package in the current folder to ours.
_CHILD_PROGRAM = "import sys; sys.path[0] = sys.argv[1]; from {} import main; main(*sys.argv[2:])"


def start_child(
    module: str, arguments: Sequence[str], environment: Mapping[str, str], descriptors: Sequence[int] = ()
) -> tuple["subprocess.Popen[bytes]", Connection]:
    """Starts a Python child, and returns it with the connection to it.

    The child calls `module.main(link, *arguments)`, which must pass `link` to `linked_to_parent`.
    """
    ours, theirs = Pipe()
    link = f"{os.getpid()}:{theirs.fileno()}"
    # A terminal or a scheduler signals all the processes at once. Only the topmost should react, and it passes the
    # signal on as SIGTERM. So the others are blocked in the child, which inherits the mask that is set here.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, *STOP_SIGNALS} - {signal.SIGTERM})
    try:
        with theirs:
            command = [sys.executable, "-c", _CHILD_PROGRAM.format(module), str(SOURCE_ROOT), link, *arguments]
            process = subprocess.Popen(
                command, env=environment, stdin=subprocess.DEVNULL, pass_fds=(theirs.fileno(), *descriptors)
            )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return process, ours


@contextmanager
def linked_to_parent(link: str) -> Iterator[Callable[[str, Any], Any]]:
    """Ties this process's life and its log to its parent. Yields `send(kind, value)`.

    A message of the kind "event" or "question" waits for the parent's answer, which `send` returns.
    """
    parent, descriptor = map(int, link.split(":"))
    die_with_parent()
    # The parent may have died before that took effect.
    if os.getppid() != parent:
        os._exit(1)
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    lock = threading.Lock()

    def send(kind: str, value: Any) -> Any:
        try:
            with lock:
                connection.send((kind, value))
                return connection.recv() if kind in ("event", "question") else None
        except (ConnectionError, EOFError):
            # The parent has died, so nobody is left to work for.
            os._exit(1)

    queue: Any = SimpleNamespace(put_nowait=lambda record: send("log", record))
    with subscribed(logging.handlers.QueueHandler(queue)):
        yield send


def _log_here(record: logging.LogRecord) -> None:
    if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
        logger.handle(record)


def serve_one(
    connection: Connection, receive: Callable[[str, Any], Any], log: Callable[[logging.LogRecord], None] = _log_here
) -> None:
    """Handles a child's next message, or closes the connection if the child has gone.

    Log records go to `log`, and by default to this process's own loggers. All else goes to `receive(kind, value)`.
    """
    try:
        kind, value = connection.recv()
    except (EOFError, OSError):
        connection.close()
        return
    if kind == "log":
        log(value)
        return
    # If `receive` raises, the child still gets an answer, and does not wait for ever. To an event, True means "stop".
    answer = True
    try:
        answer = receive(kind, value)
    finally:
        if kind in ("event", "question"):
            with suppress(OSError):
                connection.send(answer)
