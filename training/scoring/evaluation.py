"""Evaluates a metric. All ranks extract features; rank 0 keeps them and the cache, and computes the score."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from metrics import scores
from metrics.cache import Cached
from metrics.catalogue import Metric, MetricError
from metrics.extractors import load_extractor
from metrics.scores import Array
from metrics.weights import Weights
from torch_utils.collectives import ProcessGroup
from training.data.dataset import Dataset
from training.engine.schedule import Samples
from training.scoring.sampling import STEP, FakeImages, RealImages, SavedImages
from training.scoring.shared_work import Progress, SharedWork

# The kernel distance is a mean over this many random subsets of the images.
_SUBSETS = 100
_SUBSET_SIZE = 1000
# A larger micro-batch is no quicker on the CPU, and would keep the other ranks waiting for a meeting.
_MAX_CPU_MICRO_BATCH = 8


@torch.no_grad()
def evaluate(
    metric: Metric,
    fakes: FakeImages | SavedImages,
    reals: Dataset | None,
    *,
    weights: Weights,
    dataset_key: str,
    mirror: bool,
    process_group: ProcessGroup,
    shares: Sequence[int],
    micro_batch: int,
    progress: Progress = lambda done, total: False,
) -> dict[str, float]:
    """Computes a metric on the fakes' device. All ranks call this together, and get the same results or MetricError.

    `reals` has no subset and no mirror, and `dataset_key` is a digest of its contents. It may be None if the metric
    does not need it. `progress` counts images; if it returns True on any rank, all get MetricCancelled.
    """
    inputs_of_each_rank = process_group.gather((weights.digest, dataset_key))
    if len(set(inputs_of_each_rank)) > 1:
        raise MetricError(f"{metric.name} failed: the machines have different weights or different datasets.")
    device = fakes.device
    batch = micro_batch if device.type == "cuda" else min(micro_batch, _MAX_CPU_MICRO_BATCH)
    work = SharedWork(metric.name, process_group, shares, batch, progress)
    work.stage(lambda: _check_fit(metric, fakes, reals, mirror))
    with ExitStack() as stack:
        extractor = work.stage(lambda: stack.enter_context(_extractor_on(device, weights, metric)))
        evaluation = _Evaluation(metric, work, extractor, fakes, device)
        if reals and metric.min_reals:
            cache_key = dataset_key, reals.shape.size, reals.shape.channels, weights.extractor, weights.digest
            values = evaluation.compare(RealImages(reals, device), _choose_reals(metric, len(reals), mirror), cache_key)
        else:
            values = evaluation.score_fakes()
    if not all(map(math.isfinite, values)):
        raise MetricError(f"{metric.name} failed: its result is {values[0]}.")
    return dict(zip(metric.result_keys, values, strict=True))


@dataclass(frozen=True)
class _Evaluation:
    metric: Metric
    work: SharedWork
    extractor: nn.Module
    fakes: FakeImages | SavedImages
    device: torch.device

    def score_fakes(self) -> Sequence[float]:
        samples = np.arange(self.metric.num_fakes)
        walk, fakes = self.metric.walk, self.fakes
        self.work.total = len(samples)
        if walk:
            assert isinstance(fakes, FakeImages)
            lengths = self._table(samples, lambda part: self.extractor(*fakes.pairs(walk, part)) / STEP**2)
            return self.work.from_master(lambda: [scores.trimmed_mean(lengths)])
        logits = self._extract(samples, fakes)
        return self.work.from_master(lambda: scores.inception_score(logits))

    def compare(self, reals: RealImages, real_samples: Array, cache_key: object) -> Sequence[float]:
        """Scores the fakes against the reals. `cache_key` is all that the reals' cached features depend on."""
        work = self.work
        score = self.metric.score
        fake_samples = np.arange(self.metric.num_fakes)
        if score == "kernel":
            size = min(_SUBSET_SIZE, len(real_samples), len(fake_samples))
            real_samples, real_subsets = _draw_subsets(real_samples, size)
            fake_samples, fake_subsets = _draw_subsets(fake_samples, size)
        cached = Cached((cache_key, score, hashlib.sha256(real_samples.tobytes()).hexdigest()))
        # On rank 0 this gets the reals' features or moments, and for precision and recall also their radii.
        statistics: list[Array] = []

        def load_cached_reals() -> bool:
            statistics.extend(cached.load(2 if score == "neighbours" else 1) or [])
            return bool(statistics)

        def cache_reals() -> None:
            if score == "neighbours":
                statistics.append(scores.neighbour_radii(statistics[0], self.device, work.pause))
            cached.save(statistics)

        def result(real: Array, fake: Array) -> Sequence[float]:
            if score == "frechet":
                return [scores.frechet_distance(real, fake)]
            if score == "kernel":
                subsets = zip(real_subsets, fake_subsets, strict=True)
                return [scores.kernel_distance(real, fake, subsets, self.device, work.pause)]
            return scores.precision_recall(real, statistics[1], fake, self.device, work.pause)

        is_cached = work.from_master(load_cached_reals)
        work.total = len(fake_samples) + (0 if is_cached else len(real_samples))
        if not is_cached:
            statistics.append(self._extract(real_samples, reals))
            work.from_master(cache_reals)
        fakes = self._extract(fake_samples, self.fakes)
        return work.from_master(lambda: result(statistics[0], fakes))

    def _extract(self, samples: Array, images: RealImages | FakeImages | SavedImages) -> Array:
        """Returns, on rank 0, a row of features for each sample or, where those will do, only their moments."""

        def features(part: Samples) -> Tensor:
            return self.extractor(images.pixels(part))

        if self.metric.score == "frechet":
            return self._moments(samples, features)
        # 16 bits halve the largest table of all, and are enough to tell which neighbour is nearer.
        dtype = torch.float16 if self.metric.score == "neighbours" else torch.float32
        return self._table(samples, lambda part: features(part).to(dtype))

    def _moments(self, samples: Array, compute: Callable[[Samples], Tensor]) -> Array:
        """Returns, on rank 0, the sums from which the mean and covariance of all samples' rows follow."""
        total = np.zeros(())

        def send() -> None:
            moments = scores.FeatureMoments()
            for _, rows in self.work.micro_batches(samples.tolist(), compute):
                moments.add(rows)
            self.work.send(moments.sums())

        def receive(sums: Array) -> None:
            nonlocal total
            total = total + sums

        self.work.stage(send, receive)
        return total

    def _table(self, samples: Array, compute: Callable[[Samples], Tensor]) -> Array:
        """Returns, on rank 0, the rows of all samples in their order."""
        table = np.empty(0)

        def send() -> None:
            for start, rows in self.work.micro_batches(samples.tolist(), compute):
                self.work.send((start, rows.cpu().numpy()))

        def receive(message: tuple[int, Array]) -> None:
            nonlocal table
            start, rows = message
            if not len(table):
                table = np.empty((len(samples), *rows.shape[1:]), rows.dtype)
            table[start : start + len(rows)] = rows

        self.work.stage(send, receive)
        return table


def _check_fit(metric: Metric, fakes: FakeImages | SavedImages, reals: Dataset | None, mirror: bool) -> None:
    if isinstance(fakes, FakeImages) and (width := fakes.G.c_dim) and not (reals and reals.labels.width == width):
        raise MetricError(f"the generator needs a dataset with labels of width {width:,}")
    if not metric.min_reals:
        return
    if reals is None or len(_choose_reals(metric, len(reals), mirror)) < metric.min_reals:
        raise MetricError(f"it needs at least {metric.min_reals} real images")
    if reals.shape.size != fakes.shape.size:
        raise MetricError(f"the real images have {reals.shape.size} px, and the generator's {fakes.shape.size}")


def _choose_reals(metric: Metric, images: int, mirror: bool) -> Array:
    # A quick metric takes a random few, because the first few of a sorted collection would all be of one kind.
    if metric.quick:
        return np.sort(np.random.RandomState(0).permutation(images)[: metric.max_reals])
    return np.arange(images * (2 if mirror and metric.mirrors else 1))[: metric.max_reals]


def _draw_subsets(samples: Array, size: int) -> tuple[Array, Array]:
    """Returns the samples in any subset, and the subsets as indices into them. They are fixed, to allow caching."""
    random = np.random.RandomState(0)
    used, places = np.unique(
        [random.choice(samples, size, replace=False) for _ in range(_SUBSETS)], return_inverse=True
    )
    return used, places.reshape(_SUBSETS, size)


@contextmanager
def _extractor_on(device: torch.device, weights: Weights, metric: Metric) -> Iterator[nn.Module]:
    """Yields the feature extractor, with TF32 off: that would vary by card, and drown the path length's small step."""
    extractor = load_extractor(weights, logits=metric.score == "inception")
    before = torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    try:
        yield extractor.to(device)
    finally:
        torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32 = before
        # A traceback may keep the module alive, so its memory on the card is freed explicitly.
        extractor.to_empty(device="meta")
        torch.cuda.empty_cache()
