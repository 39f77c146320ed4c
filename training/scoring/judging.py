"""Computes a generator's metrics on all the ranks: between the ticks of a run, or for calc_metrics.py."""

import functools
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from typing import NamedTuple

import torch

from dnnlib.text import printable_lines
from dnnlib.tracking import tracking
from metrics.catalogue import Metric, MetricCancelled, MetricError
from torch_utils.collectives import Team
from torch_utils.snapshots.reader import read_snapshot
from training.jobs.task import Task
from training.launch.mailbox import Mailbox
from training.launch.pulse import Pulse
from training.networks.generator import Generator
from training.networks.numerics import Numerics
from training.rank.device import open_device, prepare_device
from training.rank.joining import join_team
from training.records.metric_files import best_snapshots, record_metric
from training.report import Report
from training.scoring.evaluation import evaluate
from training.scoring.settings import Scoring, ScoringTask


class Outcome(NamedTuple):
    metric: Metric
    results: dict[str, float]
    seconds: float
    problem: str | None = None


class Judge:
    def __init__(self, task: Task, scoring: Scoring, team: Team, numerics: Numerics, pulse: Pulse) -> None:
        self._ranks, self._scoring, self._team = task.plan.ranks, scoring, team
        self._numerics, self._pulse = numerics, pulse

    def outcomes(
        self, G: Generator, metrics: Iterable[Metric], progress: Callable[[Metric, int, int], bool | None]
    ) -> Iterator[Outcome]:
        """The same on every rank. They end early once `progress` has returned True on any."""
        scoring = self._scoring

        def advance(metric: Metric, done: int, total: int) -> bool | None:
            self._pulse.beat(patient=True)
            return progress(metric, done, total)

        for metric in metrics:
            started, results, problem = time.monotonic(), {}, None
            try:
                results = evaluate(
                    metric,
                    G,
                    scoring.reals,
                    weights=scoring.weights[metric],
                    dataset_key=scoring.dataset_key,
                    mirror=scoring.mirror,
                    team=self._team,
                    shares=[rank.share for rank in self._ranks],
                    micro_batch=self._ranks[self._team.rank].micro_batch,
                    numerics=self._numerics,
                    seed=scoring.seed,
                    progress=functools.partial(advance, metric),
                )
            except MetricCancelled:
                return
            except MetricError as error:
                problem = str(error)
            yield Outcome(metric, results, time.monotonic() - started, problem)


def score_snapshot(task: ScoringTask, rank: int, mailbox: Mailbox) -> None:
    """One rank of calc_metrics.py. Rank 0 prints each result, and posts how many metrics failed."""
    device = open_device(task, rank)
    team = join_team(task, rank, device, mailbox)
    numerics = prepare_device(task, device, team).numerics
    judge = Judge(task, task.scoring, team, numerics, Pulse(mailbox.pulse_file(rank)))
    with task.snapshot.open("rb") as file:
        G = read_snapshot(file, str(task.snapshot))["G_ema"].to(device, torch.float32)
    failed, shown = 0, rank == 0 and task.verbose
    for metric in task.scoring.weights:
        outcome = _with_progress(judge, G, metric, shown)
        failed += bool(outcome.problem)
        if rank == 0:
            _tell(task, outcome)
    if rank == 0:
        mailbox.post_result(failed)
    team.leave()


def _with_progress(judge: Judge, G: Generator, metric: Metric, shown: bool) -> Outcome:
    with tracking(metric.name) if shown else nullcontext(lambda done, total: None) as advance:
        (outcome,) = judge.outcomes(G, [metric], lambda _, done, total: advance(done, total))
    return outcome


def _tell(task: ScoringTask, outcome: Outcome) -> None:
    if outcome.problem:
        print(f"Error: {printable_lines(outcome.problem)}", file=sys.stderr, flush=True)
        return
    name = task.snapshot.name if task.run_folder else str(task.snapshot)
    line = outcome.metric.record(outcome.results, outcome.seconds, len(task.plan.cards), name)
    print(line, flush=True)
    if task.run_folder:
        with suppress(OSError):  # it may be someone else's
            record_metric(task.run_folder, outcome.metric, line)
            if (task.run_folder / "report.html").exists():
                Report(task.run_folder).update(best_snapshots(task.run_folder))
