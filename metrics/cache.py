"""Caches the statistics of real images, which are slow to compute and safe to lose."""

import zipfile
from contextlib import suppress

import numpy as np

from dnnlib.files import atomic_write, cache_folder, cache_key
from metrics.scores import Array

# Raise this after any change to an extractor or to what is stored, so that older entries are not used.
_VERSION = 2


class Cached:
    """A list of arrays in the cache. The `repr` of `subject` must show all that they depend on."""

    def __init__(self, subject: object) -> None:
        self._path = cache_folder("metrics") / f"{cache_key((_VERSION, subject))}.npz"

    def load(self, count: int) -> list[Array] | None:
        """Returns the first `count` arrays, or None if they are absent or damaged."""
        try:
            with zipfile.ZipFile(self._path) as archive:
                if archive.testzip():
                    return None
            with np.load(self._path) as arrays:
                return [arrays[f"arr_{index}"] for index in range(count)]
        except Exception:
            # A damaged zip fails in many ways.
            return None

    def save(self, arrays: list[Array]) -> None:
        with suppress(OSError), atomic_write(self._path) as file:
            np.savez(file, *arrays)
