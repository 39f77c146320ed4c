"""Imports large libraries quickly."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def lasting_imports() -> Iterator[None]:
    """The garbage collector would walk torch's objects again and again, for a third of the time of its import.

    It is off meanwhile, and afterwards leaves alone all that exists. So use this early in a process.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
