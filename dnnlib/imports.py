"""Imports large libraries quickly."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Turns the garbage collector off during the block, and then exempts all existing objects from collection.

    The collector would walk torch's objects again and again while they are made, which takes a third of the import's
    time. Nothing that exists at the end is ever collected, so use this only early in a process.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
