"""health.jsonl: what a run found when it compared each snapshot's fakes with the reals."""

from pathlib import Path
from typing import Literal

import msgspec

from training.rundir.codec import Finite, Json, Record, read_lines, salvage

HEALTH_NAME = "health.jsonl"

Finding = Literal["collapse", "copies", "leak"]


class Figures(Record, frozen=True, kw_only=True):
    """How some fakes compare with the reals. A figure is None where there are too few distinct reals to tell."""

    # How far apart the fakes are, as a multiple of how far apart the reals are.
    variety: Finite | None = None
    # The share of the fakes that are copies of a real, and the share of the reals that are copies of another.
    copies: Finite | None = None
    copies_among_reals: Finite | None = None
    # The share of the fakes that look like augmented reals, and the share of the reals that do.
    leak: Finite | None = None
    leak_among_reals: Finite | None = None
    # What has most often happened to those fakes: "turned", "mirrored", "inverted" or "tinted".
    leak_kind: str | None = None
    findings: list[Finding] = msgspec.field(default_factory=list)


class Cure(Record, frozen=True, kw_only=True):
    """What to do about a finding."""

    finding: Finding
    # The first snapshot of the unbroken stretch that has the finding, if that is known.
    since_kimg: Finite | None = None
    # Whole sentences that say what was found, and what the command does about it.
    advice: str
    command: str


class HealthLine(Figures, frozen=True, kw_only=True):
    """A line of health.jsonl, about one snapshot."""

    kimg: Finite | None = None
    cures: list[Cure] = msgspec.field(default_factory=list)
    # With --holdout, the discriminator's mean score on images that it trains on, and on those that it never sees.
    score_trained: Finite | None = None
    score_held_out: Finite | None = None
    seconds: Finite | None = None


def read_health(folder: Path) -> list[HealthLine]:
    """Returns the run's lines in order of kimg. A run of an earlier release has none."""
    lines = {line.kimg: line for line in (salvage(one, HealthLine) for one in read_lines(folder / HEALTH_NAME))}
    return [lines[kimg] for kimg in sorted(kimg for kimg in lines if kimg is not None)]


def summarise(figures: Figures) -> list[str]:
    """Returns each figure that is known, in a few words."""
    shares = {"copies": (figures.copies, figures.copies_among_reals), "leak": (figures.leak, figures.leak_among_reals)}
    return [
        *([] if figures.variety is None else [f"variety {figures.variety:.2f}"]),
        *(f"{name} {own:.0%} (reals {usual:.0%})" for name, (own, usual) in shares.items() if None not in (own, usual)),
    ]


def scalars_of(line: Json) -> dict[str, float]:
    """Returns the figures of a line under the names that they have in TensorBoard and Weights & Biases."""
    numbers = {name: value for name, value in line.items() if isinstance(value, float)}
    return {f"Health/{name}": value for name, value in numbers.items() if name not in ("kimg", "seconds")}
