"""Which metrics are computed, and all that they need, found before any rank starts. Needs no torch."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dnnlib.errors import InputError
from metrics.catalogue import Metric
from metrics.weights import Weights, find_weights
from training.data.contents import read_contents
from training.data.dataset import Dataset


@dataclass(frozen=True)
class Scoring:
    """The metrics to compute, with their networks' weights and the real images."""

    weights: dict[Metric, Weights] = dataclasses.field(default_factory=dict)
    # This is the whole dataset, whatever --subset says, and it is not mirrored.
    reals: Dataset | None = None
    # This digest of the reals' contents is the key to their cached features.
    dataset_key: str = ""
    mirror: bool = False
    # This is the seed of the run. Together with a score's own seed, it decides which fakes are drawn.
    run_seed: int = 0


class Wanted(NamedTuple):
    """One score that is to be computed."""

    metric: Metric
    seed: int = 0


def prepare_scoring(
    metrics: Sequence[Metric], folder: str | None, open_reals: Callable[[], Dataset | None], mirror: bool, seed: int
) -> Scoring:
    weights = {metric: find_weights(metric, Path(folder) if folder else None) for metric in metrics}
    reals = open_reals()
    for metric in metrics:
        if metric.min_reals > len(reals or ()) * (2 if mirror and metric.mirrors else 1):
            raise InputError(f"{metric.name} needs at least {metric.min_reals} real images.")
    return Scoring(weights, reals, read_contents(reals).digest if reals else "", mirror, seed)
