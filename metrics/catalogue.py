"""The metrics by name: what each measures, on how many images, and how it is reported. Needs no torch."""

import json
import re
import time
from dataclasses import dataclass, replace
from typing import Literal

from dnnlib.errors import InputError, ReportedError
from dnnlib.text import duration

Extractor = Literal["inception", "vgg16", "lpips", "dinov2-large", "dinov2-small"]
Score = Literal["frechet", "kernel", "neighbours", "inception", "path"]

DEFAULT = "fid50k_full"
# The Inception score divides the images into ten splits, so no metric takes fewer.
MIN_IMAGES = 10
MAX_IMAGES = 50_000

# Each extractor needs a fixed amount of a card's memory, for its weights and its features' moments, and an amount for
# the activations of each sample of 1024 px.
_CARD_MIB: dict[Extractor, tuple[int, int]] = {
    "inception": (200, 20),
    "vgg16": (530, 40),
    "lpips": (60, 100),
    "dinov2-large": (1200, 25),
    "dinov2-small": (100, 25),
}
# cuBLAS and cuDNN need this much besides.
_WORKSPACE_MIB = 64
# Precision and recall need this much for their tiles of features and distances.
_TILES_MIB = 320


class MetricError(ReportedError):
    """A metric has no result."""


class MetricCancelled(MetricError):
    """A metric has no result because the caller asked to stop."""


@dataclass(frozen=True)
class Walk:
    """A variant of perceptual path length: its latent space, whether it samples only paths' ends, and any crop."""

    space: Literal["z", "w"]
    from_end: bool
    crop: bool


@dataclass(frozen=True)
class Metric:
    name: str
    score: Score
    extractor: Extractor
    # None means that all the real images are used.
    max_reals: int | None = None
    # If this is true, the real images are mirrored whenever training mirrored them.
    mirrors: bool = False
    walk: Walk | None = None
    # For a path length, this counts pairs of images.
    num_fakes: int = MAX_IMAGES
    quick: bool = False

    @property
    def result_keys(self) -> tuple[str, ...]:
        endings = {"neighbours": ("_precision", "_recall"), "inception": ("_mean", "_std")}
        return tuple(self.name + ending for ending in endings.get(self.score, ("",)))

    @property
    def ranking_key(self) -> str:
        """The key of the result that ranks snapshots. It is never precision, which a collapsed generator wins."""
        return self.result_keys[-1 if self.score == "neighbours" else 0]

    @property
    def lower_is_better(self) -> bool:
        return self.score not in ("neighbours", "inception")

    @property
    def min_reals(self) -> int:
        """The least number of real images that the metric needs, which is 0 if it looks at none."""
        return {"frechet": 2, "kernel": 2, "neighbours": 4}.get(self.score, 0)

    def card_bytes(self, batch: int = 1) -> int:
        """Estimates the memory that the metric takes on a card, besides the generator and its activations."""
        fixed, each = _CARD_MIB[self.extractor]
        tiles = _TILES_MIB if self.score == "neighbours" else 0
        return (_WORKSPACE_MIB + tiles + fixed + each * batch) * 2**20

    def record(
        self, results: dict[str, float], seconds: float, num_gpus: int, snapshot_pkl: str | None, **more: object
    ) -> str:
        """Returns a line of metric-NAME.jsonl, without its newline."""
        return json.dumps(
            {
                "results": results,
                "metric": self.name,
                "total_time": seconds,
                "total_time_str": duration(seconds),
                "num_gpus": num_gpus,
                "snapshot_pkl": snapshot_pkl,
                "timestamp": time.time(),
                **more,
            }
        )


METRICS = {
    metric.name: metric
    for metric in (
        Metric("fid50k_full", "frechet", "inception"),
        Metric("kid50k_full", "kernel", "inception", 1_000_000),
        Metric("pr50k3_full", "neighbours", "vgg16", 200_000),
        Metric("is50k", "inception", "inception"),
        Metric("ppl2_wend", "path", "lpips", walk=Walk("w", from_end=True, crop=False)),
        Metric("fid50k", "frechet", "inception", 50_000, mirrors=True),
        Metric("kid50k", "kernel", "inception", 50_000, mirrors=True),
        Metric("pr50k3", "neighbours", "vgg16", 50_000, mirrors=True),
        Metric("ppl_zfull", "path", "lpips", walk=Walk("z", from_end=False, crop=True)),
        Metric("ppl_wfull", "path", "lpips", walk=Walk("w", from_end=False, crop=True)),
        Metric("ppl_zend", "path", "lpips", walk=Walk("z", from_end=True, crop=True)),
        Metric("ppl_wend", "path", "lpips", walk=Walk("w", from_end=True, crop=True)),
        Metric("fd_dinov2", "frechet", "dinov2-large"),
        Metric("fd_dinov2_small", "frechet", "dinov2-small"),
        Metric("pr_dinov2", "neighbours", "dinov2-large", 200_000),
        Metric("pr_dinov2_small", "neighbours", "dinov2-small", 200_000),
    )
}


def parse_metrics(text: str, num_images: int | None = None) -> tuple[Metric, ...]:
    """Parses a comma list of metrics, or 'none'. A reported name, such as fid_quick500, is accepted too."""
    names = [name.strip() for name in text.lower().split(",") if name.strip()]
    if names == ["none"]:
        names = []
    metrics = [_named(name, text) for name in names]
    if num_images is not None:
        _check_count(num_images, f"--num-images {num_images}")
        metrics = [_quick(metric, num_images) for metric in metrics]
    return tuple(dict.fromkeys(metrics))


def _named(name: str, text: str) -> Metric:
    if name in METRICS:
        return METRICS[name]
    by_stem = {_stem(metric): metric for metric in METRICS.values()}
    if (match := re.fullmatch(r"(.+)_quick([0-9]{1,9})", name)) and match[1] in by_stem:
        _check_count(int(match[2]), f"--metrics {text}")
        return _quick(by_stem[match[1]], int(match[2]))
    raise InputError(f"--metrics {text}: '{name}' is no metric. Give none alone, or any of {', '.join(METRICS)}.")


def _stem(metric: Metric) -> str:
    """Returns the metric's name without the part about numbers of images."""
    return re.sub(r"(50k|_quick).*", "", metric.name)


def _quick(metric: Metric, count: int) -> Metric:
    name = f"{_stem(metric)}_quick{count}"
    return replace(metric, name=name, num_fakes=count, max_reals=count, mirrors=False, quick=True)


def _check_count(count: int, flag: str) -> None:
    if not MIN_IMAGES <= count <= MAX_IMAGES:
        raise InputError(f"{flag}: a quick metric takes from {MIN_IMAGES} to {MAX_IMAGES:,} images.")
