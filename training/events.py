"""What a run tells its subscribers: the log, TensorBoard, the report and a program's callback.

Rank 0 emits an event, and the launcher hands it to each subscriber in order. Training waits until they have returned.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple


class Stop(Exception):
    """A callback raises this to end the run, with a checkpoint and a snapshot of the present step."""


@dataclass(frozen=True)
class Started:
    """The ranks are about to train: at the beginning, on continuing, or after a restart."""

    folder: Path
    kimg: float
    reason: str


@dataclass(frozen=True)
class Tick:
    """A tick has ended. `stats` is its record in stats.jsonl."""

    tick: int
    kimg: float
    stats: dict[str, Any] = field(repr=False, hash=False)


@dataclass(frozen=True)
class CheckpointSaved:
    path: Path
    kimg: float


@dataclass(frozen=True)
class SnapshotSaved:
    path: Path
    kimg: float


@dataclass(frozen=True)
class HealthChecked:
    """A snapshot's fakes have been compared with the reals. `health` is its record in health.jsonl."""

    snapshot: Path
    kimg: float
    # Any of "collapse", "copies" and "leak".
    findings: tuple[str, ...]
    health: dict[str, Any] = field(repr=False, hash=False)


@dataclass(frozen=True)
class MetricComputed:
    """A snapshot has been scored. `results` has the figures by name; most metrics have one, under their own name."""

    metric: str
    results: dict[str, float] = field(hash=False)
    snapshot: Path
    # This is None outside a run, as in calc_metrics.py.
    kimg: float | None
    seconds: float
    # Only calc_metrics.py draws the fakes with another seed.
    seed: int = 0


class ProgressUpdate(NamedTuple):
    """A progress report of long work. Only progress bars get it, and training does not wait for them."""

    # This is TRAINING, or the name of a metric.
    work: str
    images: int
    total: int


TRAINING = "Training"

Event = Started | Tick | CheckpointSaved | SnapshotSaved | HealthChecked | MetricComputed
Subscriber = Callable[[Event | ProgressUpdate], None]
