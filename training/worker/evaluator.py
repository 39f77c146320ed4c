"""Computes metrics on all the ranks: between the ticks of a run, or for calc_metrics.py."""

import functools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from dnnlib.errors import InputError
from metrics.catalogue import Metric, MetricCancelled, MetricError
from torch_utils.collectives import ProcessGroup
from training.data.dataset import Dataset
from training.events import MetricComputed, ProgressUpdate
from training.launch.task import RankContext
from training.networks.generator import Generator
from training.networks.numerics import Numerics, device_numerics
from training.scoring.evaluation import evaluate
from training.scoring.sampling import FakeImages, SavedImages
from training.scoring.settings import Scoring, Wanted
from training.snapshots.reader import read_snapshot
from training.worker.device import choose_kernels, join_process_group, limit_memory, open_device

# This returns the fakes of a metric, for a seed.
_FakesFor = Callable[[Metric, int], FakeImages | SavedImages]


@dataclass(frozen=True)
class Evaluator:
    scoring: Scoring
    rank: RankContext
    process_group: ProcessGroup
    numerics: Numerics

    def score(self, G: Generator, metrics: Iterable[Metric], snapshot: Path, kimg: float | None) -> Iterator[str]:
        """Computes each of a generator's metrics with the default seed, as `score_each` does."""
        return self.score_each(self.drawn_by(G), map(Wanted, metrics), snapshot, kimg)

    def drawn_by(self, G: Generator) -> _FakesFor:
        reals = self.scoring.reals
        labels = reals.labels if reals and G.c_dim else None
        return lambda metric, seed: FakeImages(G, labels, self.numerics, self.scoring.run_seed, seed)

    def score_each(
        self, fakes_for: _FakesFor, wanted: Iterable[Wanted], path: Path, kimg: float | None = None
    ) -> Iterator[str]:
        """Computes each score. Rank 0 emits the results, and every rank yields the error of each metric that fails.

        A metric that has failed is not tried with other seeds. It ends early once any rank has been asked to stop.
        """
        failed = set()
        for metric, seed in wanted:
            if metric in failed:
                continue
            started = time.monotonic()
            try:
                results = evaluate(
                    metric,
                    fakes_for(metric, seed),
                    self.scoring.reals,
                    weights=self.scoring.weights[metric],
                    dataset_key=self.scoring.dataset_key,
                    mirror=self.scoring.mirror,
                    process_group=self.process_group,
                    shares=[rank.share + sum(rank.fakes.values()) for rank in self.rank.placement.plan.ranks],
                    micro_batch=self.rank.micro_batch,
                    progress=functools.partial(self._report_progress, metric),
                )
            except MetricCancelled:
                return
            except MetricError as error:
                failed.add(metric)
                yield str(error)
                continue
            if self.rank.number == 0:
                self.rank.emit(MetricComputed(metric.name, results, path, kimg, time.monotonic() - started, seed))

    def _report_progress(self, metric: Metric, done: int, total: int) -> bool:
        """Shows how far the metric has got, and returns whether to cancel it."""
        self.rank.heartbeat.beat(patient=True)
        if self.rank.number == 0:
            self.rank.emit(ProgressUpdate(metric.name, done, total))
        return self.rank.stop.is_set()


def score_all(
    scoring: Scoring, wanted: Mapping[Path, Iterable[Wanted]], pictures: Dataset | None, rank: RankContext
) -> list[str]:
    """Does the work of one rank of calc_metrics.py. Returns the error of each metric that failed."""
    device = open_device(rank)
    process_group = join_process_group(rank, device)
    limit_memory(rank.placement, rank.number, device)
    choose_kernels(rank, device, process_group)
    evaluator = Evaluator(scoring, rank, process_group, device_numerics(rank.compute, device))

    def fakes_in(path: Path) -> _FakesFor:
        if pictures:
            return lambda metric, seed: SavedImages(pictures, device, metric.num_fakes, seed)
        with path.open("rb") as file:
            return evaluator.drawn_by(read_snapshot(file, str(path))["G_ema"].to(device, torch.float32))

    problems = []
    for path, scores in wanted.items():
        problem = ""
        try:
            fakes_for = fakes_in(path)
        except (OSError, InputError) as error:
            # A run that is still training may have removed the snapshot.
            problem = f"Cannot read {path}: {error.strerror}." if isinstance(error, OSError) else str(error)
        # If any rank could not read the snapshot, all skip it.
        problem = max(process_group.gather(problem))
        if problem:
            problems.append(problem)
        else:
            problems += evaluator.score_each(fakes_for, scores, path)
    process_group.leave()
    return problems
