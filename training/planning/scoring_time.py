"""Estimates how long a metric takes: generating its fakes, and running its extractor over them and over the reals."""

from collections.abc import Sequence
from typing import NamedTuple

from dnnlib.cost_model import CostModel, Product
from gpu_planner.cards.card import Card
from gpu_planner.cards.catalogue import P100_CAPABILITY, P100_HARDWARE
from gpu_planner.plans.plan import Rank
from metrics.catalogue import Extractor, Metric
from training.config.sizes import ImageShape
from training.planning.cpu_time import cpu_flops
from training.planning.workload import TrainingWorkload

# These are the operations for one image, with a multiply-add as two. LPIPS has the figure for 256 px, since it
# takes smaller images as they are, while the other extractors resize theirs.
EXTRACTOR_FLOPS: dict[Extractor, float] = {
    "inception": 11.4e9,
    "vgg16": 30.9e9,
    "lpips": 40.1e9,
    "dinov2-large": 162e9,
    "dinov2-small": 12.2e9,
}
_LPIPS_PIXELS = 256 * 256

# An extractor works in float32, and is assumed to reach this part of the rate of a large matrix product.
_SHARE_OF_PRODUCT_RATE = 0.6
_LARGE_PRODUCT = Product(1, 4096, 4096, 4096, 4)
# The host is assumed to take this long to launch a micro-batch, which overlaps with a card's work.
_HOST_SECONDS = 0.02
# This allows for loading the extractor, and for computing the score from the features.
_FIXED_SECONDS = 5


class ScoringTime(NamedTuple):
    """The seconds of every scoring, and those that the first takes besides, for the reals' features."""

    each: float = 0
    reals: float = 0


def scoring_time(
    metric: Metric, shape: ImageShape, images: int, ranks: Sequence[Rank], threads: int, workload: TrainingWorkload
) -> ScoringTime:
    """Returns the metric's time on those ranks, for a dataset of so many images."""
    flops = EXTRACTOR_FLOPS[metric.extractor] * (min(shape.pixels / _LPIPS_PIXELS, 1) if metric.walk else 1)
    shares = [rank.share + sum(rank.fakes.values()) for rank in ranks]

    def seconds_per_image(generates: bool) -> float:
        """The ranks share the images as they do a step's samples, and the slowest decides."""
        times = []
        for rank, share in zip(ranks, shares, strict=True):
            work = flops / _flops_per_second(rank.card, threads)
            work += workload.generating_seconds(rank.card, threads) if generates else 0
            times.append(max(work, _HOST_SECONDS / rank.micro_batch) * share / sum(shares))
        return max(times)

    fakes = metric.num_fakes * (2 if metric.walk else 1)
    reals = min(images, metric.max_reals or images) if metric.min_reals else 0
    return ScoringTime(_FIXED_SECONDS + fakes * seconds_per_image(True), reals * seconds_per_image(False))


def _flops_per_second(card: Card | None, threads: int) -> float:
    if card is None:
        return _SHARE_OF_PRODUCT_RATE * cpu_flops(threads)
    if card.hardware and card.capability:
        seconds = CostModel(*card.hardware, card.capability).seconds(_LARGE_PRODUCT)
    else:
        seconds = CostModel(*P100_HARDWARE, P100_CAPABILITY).seconds(_LARGE_PRODUCT) / (card.speed or 1)
    return _SHARE_OF_PRODUCT_RATE * _LARGE_PRODUCT.flops / seconds
