"""The page of diagnose.py: the findings, each fake beside its nearest training images, and the run's history."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import BinaryIO, NamedTuple

from PIL import Image

from dnnlib.text import counted, printable, printable_lines
from training.report.health import findings_of, health_charts
from training.report.html import Album, stream_page
from training.rundir.codec import Json
from training.rundir.health import Cure, Figures, HealthLine

# This is 12 MB in base64, which leaves room within 15 MB for a thousand long names.
_MAX_PICTURE_BYTES = 9_000_000


class Neighbour(NamedTuple):
    """A training image near a fake."""

    # Its name in the dataset. This is the user's text.
    name: str
    # It is shown flipped if it is its flip that is near.
    picture: Image.Image
    flipped: bool
    # Its distance from the fake, as a share of the usual distance of the next nearest ones. 0 is identical.
    distance: float


class Match(NamedTuple):
    """A fake with its nearest training images, the nearest first. generate.py draws the same fake from `seed`."""

    seed: int
    # The class that the fake was drawn for, by its name if it has one. This is the user's text.
    label: str | None
    picture: Image.Image
    is_copy: bool
    neighbours: Sequence[Neighbour]


class LeakExample(NamedTuple):
    """A fake that looks like an augmented training image."""

    seed: int
    picture: Image.Image
    # What seems to have happened to it, such as "turned by 90 degrees, and inverted".
    change: str
    real_name: str
    real_picture: Image.Image


@dataclass(frozen=True, kw_only=True)
class Diagnosis:
    """All that diagnose.py has found out about one snapshot. No picture in it is over 256 px on a side."""

    network: str
    data: str
    kimg: float | None
    features: str
    fakes: int
    reals: int
    figures: Figures
    cures: Sequence[Cure]
    # The closest first. The command keeps at most 256 of them, with up to four neighbours each.
    matches: Sequence[Match]
    # Up to 16, the clearest first. There are none unless a leak was found.
    leaks: Sequence[LeakExample]
    # Up to 64 fakes and 64 reals as they came, to judge the variety by eye.
    some_fakes: Sequence[Image.Image]
    some_reals: Sequence[Image.Image]
    # The same figures for other snapshots of the run, in order. A lone snapshot has none.
    history: Sequence[HealthLine]
    # Sentences on what could not be checked, or was done otherwise than asked.
    notes: Sequence[str]


def write_diagnosis(file: BinaryIO, diagnosis: Diagnosis) -> None:
    """Writes the page as one self-contained file. The scripts in assets/ draw it from these data."""
    album = Album()
    data = {
        "name": printable(PurePath(diagnosis.network).name or diagnosis.network),
        "network": printable(diagnosis.network),
        "data": printable(diagnosis.data),
        "kimg": diagnosis.kimg,
        "fakes": diagnosis.fakes,
        "subtitle": [
            counted(diagnosis.fakes, "generated image"),
            counted(diagnosis.reals, "training image"),
            f"compared by {printable(diagnosis.features)}",
        ],
        "findings": findings_of(diagnosis.figures, diagnosis.cures),
        "figures": _figures(diagnosis.figures),
        "leaks": [_leak(example, album) for example in diagnosis.leaks],
        "matches": [_match(match, album) for match in diagnosis.matches],
        "someFakes": list(map(album.add, diagnosis.some_fakes)),
        "someReals": list(map(album.add, diagnosis.some_reals)),
        "history": health_charts(diagnosis.history),
        "notes": list(map(printable_lines, diagnosis.notes)),
    }
    stream_page(file, "diagnosis.html", ("diagnosis.js",), data, album.urls(_MAX_PICTURE_BYTES))


def _figures(figures: Figures) -> Json:
    return {
        "variety": figures.variety,
        "copies": figures.copies,
        "copiesAmongReals": figures.copies_among_reals,
        "leak": figures.leak,
        "leakAmongReals": figures.leak_among_reals,
        "leakKind": printable(figures.leak_kind or ""),
    }


def _leak(example: LeakExample, album: Album) -> Json:
    return {
        "seed": example.seed,
        "fake": album.add(example.picture),
        "change": printable(example.change),
        "name": printable(example.real_name),
        "real": album.add(example.real_picture),
    }


def _match(match: Match, album: Album) -> Json:
    return {
        "seed": match.seed,
        "label": None if match.label is None else printable(match.label),
        "fake": album.add(match.picture),
        "isCopy": match.is_copy,
        "neighbours": [
            {
                "name": printable(neighbour.name),
                "real": album.add(neighbour.picture),
                "flipped": neighbour.flipped,
                "distance": round(neighbour.distance, 3) if math.isfinite(neighbour.distance) else None,
            }
            for neighbour in match.neighbours
        ],
    }
