"""Computes a generator's metrics on all the ranks: between the ticks of a run, or for calc_metrics.py."""

import functools
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from dnnlib.errors import InputError
from metrics.catalogue import Metric, MetricCancelled, MetricError
from torch_utils.collectives import ProcessGroup
from training.events import MetricComputed, ProgressUpdate
from training.launch.task import RankContext
from training.networks.generator import Generator
from training.networks.numerics import Numerics, device_numerics
from training.scoring.evaluation import evaluate
from training.scoring.settings import Scoring
from training.snapshots.reader import read_snapshot
from training.worker.device import choose_kernels, join_process_group, limit_memory, open_device


@dataclass(frozen=True)
class Evaluator:
    scoring: Scoring
    rank: RankContext
    process_group: ProcessGroup
    numerics: Numerics

    def score(self, G: Generator, metrics: Iterable[Metric], snapshot: Path, kimg: float | None) -> Iterator[str]:
        """Computes each metric. Rank 0 emits the results, and every rank yields the error of each metric that fails.

        It ends early once any rank has been asked to stop.
        """
        for metric in metrics:
            started = time.monotonic()
            try:
                results = evaluate(
                    metric,
                    G,
                    self.scoring.reals,
                    weights=self.scoring.weights[metric],
                    dataset_key=self.scoring.dataset_key,
                    mirror=self.scoring.mirror,
                    process_group=self.process_group,
                    shares=[rank.share + sum(rank.fakes.values()) for rank in self.rank.placement.plan.ranks],
                    micro_batch=self.rank.micro_batch,
                    numerics=self.numerics,
                    seed=self.scoring.seed,
                    progress=functools.partial(self._report_progress, metric),
                )
            except MetricCancelled:
                return
            except MetricError as error:
                yield str(error)
                continue
            if self.rank.number == 0:
                self.rank.emit(MetricComputed(metric.name, results, snapshot, kimg, time.monotonic() - started))

    def _report_progress(self, metric: Metric, done: int, total: int) -> bool:
        """Shows how far the metric has got, and returns whether to cancel it."""
        self.rank.heartbeat.beat(patient=True)
        if self.rank.number == 0:
            self.rank.emit(ProgressUpdate(metric.name, done, total))
        return self.rank.stop.is_set()


def score_snapshots(scoring: Scoring, wanted: Mapping[Path, Iterable[Metric]], rank: RankContext) -> list[str]:
    """Does the work of one rank of calc_metrics.py. Returns the error of each metric that failed."""
    device = open_device(rank)
    process_group = join_process_group(rank, device)
    limit_memory(rank.placement, rank.number, device)
    choose_kernels(rank, device, process_group)
    evaluator = Evaluator(scoring, rank, process_group, device_numerics(rank.compute, device))
    problems = []
    for snapshot, metrics in wanted.items():
        problem = ""
        try:
            with snapshot.open("rb") as file:
                G = read_snapshot(file, str(snapshot))["G_ema"].to(device, torch.float32)
        except (OSError, InputError) as error:
            # A run that is still training may have removed the snapshot.
            problem = f"Cannot read {snapshot}: {error.strerror}." if isinstance(error, OSError) else str(error)
        # If any rank could not read the snapshot, all skip it.
        problem = max(process_group.gather(problem))
        if problem:
            problems.append(problem)
        else:
            problems += evaluator.score(G, metrics, snapshot, kimg=None)
    process_group.leave()
    return problems
