"""The signals that ask a command to stop cleanly."""

import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

# These come from a scheduler, a closed terminal or `kill`. Ctrl-C's SIGINT is not among them, since Python already
# turns it into KeyboardInterrupt.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
# One Ctrl-C may arrive twice: directly, and passed on by the parent process. SIGINTs this close together count as one.
DUPLICATE_SIGINT_SECONDS = 0.25


def stop_signals() -> list[signal.Signals]:
    """Returns `STOP_SIGNALS`, without SIGHUP if this process ignores it, as under nohup."""
    return [n for n in STOP_SIGNALS if n != signal.SIGHUP or signal.getsignal(n) is not signal.SIG_IGN]


def exit_on_stop_signals() -> None:
    """Turns the first stop signal into SystemExit, so that whatever is held is released cleanly."""
    for number in stop_signals():
        signal.signal(number, _exit)


def ignore_stop_signals() -> None:
    """Call this once the process is ending anyway, so that a late signal cannot change its exit status."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def unclaimed_stop_signals() -> list[signal.Signals]:
    """Returns the stop signals that would kill this process, since the program neither handles nor ignores them."""
    return [number for number in STOP_SIGNALS if signal.getsignal(number) is signal.SIG_DFL]


def exiting_stop_signals() -> list[signal.Signals]:
    """Returns the stop signals that `exit_on_stop_signals` is in charge of. Only a command has any."""
    return [number for number in STOP_SIGNALS if signal.getsignal(number) is _exit]


@contextmanager
def handling(numbers: Iterable[int], handler: Callable[[int], None]) -> Iterator[None]:
    """Calls `handler` with each of those signals during the block. Python can do that only in its main thread."""
    received = []

    def handle(number: int, frame: object) -> None:
        received.append(number)
        handler(number)

    in_main_thread = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handle) for number in numbers if in_main_thread}
    try:
        yield
    finally:
        # A command that has received a stop signal is ending anyway, and a second one must not change its status.
        for number, earlier in before.items():
            signal.signal(number, signal.SIG_IGN if received and earlier is _exit else earlier)


@contextmanager
def exiting_on(*numbers: int) -> Iterator[None]:
    """Turns the first of those signals into SystemExit during the block, unless the process already ignores it.

    Later ones are ignored until the block ends, so that they cannot interrupt the cleaning up.
    """
    heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]

    def stop(number: int) -> None:
        for other in heeded:
            signal.signal(other, signal.SIG_IGN)
        sys.exit(128 + number)

    with handling(heeded, stop):
        yield


def _exit(number: int, frame: object) -> None:
    ignore_stop_signals()
    sys.exit(128 + number)
