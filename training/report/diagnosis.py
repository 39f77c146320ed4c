"""The page of diagnose.py: the findings, each fake beside its nearest training images, and the run's history."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from PIL import Image

from training.rundir.health import Cure, Figures, HealthLine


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
