"""Finds the files that a table's cell may mean."""

import collections
import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from training.data.labels import plain_name


class FileIndex:
    """Finds a file by the end of its path, or by a longer path; failing that, without case or extension."""

    def __init__(self, names: Sequence[tuple[str, str]]) -> None:
        self._by_ending = [collections.defaultdict[str, list[int]](list) for _ in range(3)]
        self._by_path = [collections.defaultdict[str, list[int]](list) for _ in range(3)]
        for place, (source, name) in enumerate(names):
            for table, form in zip(self._by_ending, self._forms(f"{source}/{name}", cut=True), strict=True):
                for ending in _endings(form):
                    table[ending].append(place)
            for table, form in zip(self._by_path, self._forms(name, cut=True), strict=True):
                table[form].append(place)
        self._sources = [source for source, _ in names]
        self._has_several_sources = len(set(self._sources)) > 1

    def matches(self, cell: str) -> list[int]:
        """The cell and the file agree in every folder that both name, so `dogs/1.png` is never `cats/1.png`."""
        for by_ending, by_path, form in zip(self._by_ending, self._by_path, self._forms(cell, cut=False), strict=True):
            if form in by_ending:
                return by_ending[form]
            if path := next((ending for ending in _endings(form) if ending in by_path), None):
                if not self._has_several_sources:  # Its folder may have had another name when the table was made.
                    return by_path[path]
                return [
                    n for n in by_path[path] if f"/{form}".casefold().endswith(f"/{self._sources[n]}/{path}".casefold())
                ]
        return []

    @staticmethod
    def _forms(name: str, cut: bool) -> tuple[str, str, str]:
        name = plain_name(name)
        bare = name.casefold().removesuffix(PurePosixPath(name).suffix.casefold() if cut else "")
        return name, name.casefold(), re.sub(r"(^|/)0+(?=[0-9]+$)", r"\1", bare)  # A spreadsheet makes 7 of 007.


def _endings(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
