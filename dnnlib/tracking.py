"""Shows how far long work has come: as a bar on a terminal, and as a line now and then in a log."""

import sys
import time
from collections.abc import Iterable, Iterator
from typing import TypeVar

from dnnlib.text import duration

_Item = TypeVar("_Item")
_LINE_SECONDS = 10


def tracked(items: Iterable[_Item], total: int, label: str) -> Iterator[_Item]:
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import track

        yield from track(items, label, total, console=Console(stderr=True), transient=True)
        return
    started = said = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if (now := time.monotonic()) - said >= _LINE_SECONDS and done < total:
            said, left = now, duration((now - started) * (total - done) / done)
            print(f"{label}: {done:,} of {total:,}, {left} to go", file=sys.stderr, flush=True)
