"""What the commands print: log messages, progress and tables.

All of it must read well both on a terminal and in a log file. So progress is a bar on a terminal and an occasional line
elsewhere, messages appear above any bar, and tables are plain text.
"""

import functools
import logging
import os
import sys
import time
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TextIO, TypeVar

from rich.cells import cell_len

from dnnlib.text import duration, printable, printable_lines

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress

# A run logs its own lines here, such as its plan and its ticks. Commands print these on stdout, and others on stderr.
RUN_LOG = logging.getLogger("training.log")
# Pass this as `extra` for a warning that is to be shown as it is, without "Warning:" before it.
AS_IT_IS = {"as_it_is": True}

_PACKAGES = ("dnnlib", "gpu_planner", "metrics", "torch_utils", "training")
# Where there is no terminal, progress is logged this often.
_PROGRESS_LINE_SECONDS = 10

_Item = TypeVar("_Item")

_visible_bars: list["Progress"] = []
_log = logging.getLogger(__name__)


def line_of(record: logging.LogRecord) -> str:
    """Returns the message as the terminal and log.txt show it, with its control characters escaped."""
    marked = record.levelno >= logging.WARNING and not getattr(record, "as_it_is", False)
    return f"{record.levelname.capitalize() + ': ' if marked else ''}{printable_lines(record.getMessage())}"


class Terminal(logging.Handler):
    """Prints `RUN_LOG` on stdout and all other messages on stderr, above any progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        for bar in _visible_bars:
            bar.stop()
        write(sys.stdout if record.name == RUN_LOG.name else sys.stderr, f"{line_of(record)}\n")
        for bar in _visible_bars:
            bar.start()


@contextmanager
def subscribed(handler: logging.Handler) -> Iterator[None]:
    """Gives `handler` all the project's messages, from INFO up, until the block ends."""
    levels = {logger: logger.level for logger in map(logging.getLogger, _PACKAGES)}
    for logger in levels:
        logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger, level in levels.items():
            logger.removeHandler(handler)
            logger.setLevel(level)


def terminal_is_subscribed() -> bool:
    """Says whether this process is one of the commands, and not part of another program."""
    return any(isinstance(handler, Terminal) for handler in logging.getLogger(_PACKAGES[0]).handlers)


def write(stream: TextIO, text: str) -> None:
    """Writes unbuffered and ignores a failure, since a full disk or a closed pipe must not end a long run.

    Python's buffer would keep the text, and fail at exit.
    """
    with suppress(OSError):
        os.write(stream.fileno(), text.encode(stream.encoding, "backslashreplace"))


def tracked(items: Iterable[_Item], total: int, label: str) -> Generator[_Item, None, None]:
    """Yields the items while showing the progress. The bar stays until they end or the generator is closed."""
    with tracking(label) as advance:
        advance(0, total)
        for done, item in enumerate(items, 1):
            yield item
            advance(done, total)


@contextmanager
def tracking(label: str) -> Iterator[Callable[[int, int], None]]:
    """Shows the progress during the block. Yields `advance(done, total)`, which updates it."""
    if sys.stderr.isatty():
        from rich.progress import MofNCompleteColumn, Progress

        console = console_on(sys.stderr)
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        bar = Progress(*columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False)
        with showing(bar):
            line = bar.add_task(label, total=None)
            yield lambda done, total: bar.update(line, completed=done, total=total)
        return
    started = last_logged = time.monotonic()

    def advance(done: int, total: int) -> None:
        nonlocal last_logged
        if (now := time.monotonic()) - last_logged >= _PROGRESS_LINE_SECONDS and 0 < done < total:
            last_logged = now
            left = duration((now - started) * (total - done) / done)
            _log.info(f"{label}: {done:,} of {total:,}, {left} to go")

    yield advance


@contextmanager
def showing(bar: "Progress") -> Iterator[None]:
    """Keeps a transient bar on the screen, below any messages, until the block ends."""
    _visible_bars.append(bar)
    try:
        with bar:
            yield
    finally:
        _visible_bars.remove(bar)


def console_on(terminal: TextIO) -> "Console":
    """Returns a console for a progress bar, which does not fail if its terminal is closed."""
    from rich.console import Console

    file: Any = SimpleNamespace(
        write=functools.partial(write, terminal), flush=lambda: None, encoding=terminal.encoding
    )
    return Console(file=file, force_terminal=True)


def text_table(
    title: str, rows: Sequence[Mapping[str, object]], notes: Sequence[str] = (), *, words: Collection[str] = ()
) -> str:
    """Formats `rows` as a table, with the columns named in `words` aligned left and the others right.

    rich's own tables are not used, since they take most of a second for a thousand rows.
    """
    lines = []
    if rows:
        columns = [_column(heading, rows, to_the_left=heading in words) for heading in rows[0]]
        head, *body = ("  ".join(cells) for cells in zip(*columns, strict=True))
        lines = [head, "-" * cell_len(head), *body]
    return "\n".join([title, *map(str.rstrip, lines), *map(printable, notes)])


def _column(heading: str, rows: Sequence[Mapping[str, object]], to_the_left: bool) -> list[str]:
    """Returns the heading and the values, padded to one width."""
    cells = [heading, *("-" if row[heading] is None else printable(str(row[heading])) for row in rows)]
    width = max(map(cell_len, cells))
    gaps = (" " * (width - cell_len(cell)) for cell in cells)
    return [cell + gap if to_the_left else gap + cell for cell, gap in zip(cells, gaps, strict=True)]
