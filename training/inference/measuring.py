"""The work of calc_metrics.py: a snapshot's metrics, on ranks of their own. This process stays off the cards."""

import dataclasses
import logging
import math
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import click

from dnnlib.errors import InputError
from dnnlib.spelling import as_typed
from dnnlib.terminal import tracking
from dnnlib.text import printable
from gpu_planner.cards.card import Card
from gpu_planner.cards.discovery import discover
from gpu_planner.cards.host import read_host
from gpu_planner.claims.claims import Claim
from gpu_planner.claims.waiting import book_or_borrow
from gpu_planner.cli.tables import plan_table
from gpu_planner.plans.request import Request
from gpu_planner.plans.shares import share_out
from gpu_planner.plans.workload import Fakes, Workload
from gpu_planner.torch_check import check_torch
from metrics.catalogue import Metric
from training.config.run_config import ComputeSettings, RunConfig
from training.data.dataset import Dataset, open_dataset
from training.events import Event, MetricComputed, ProgressUpdate, Subscriber
from training.launch.health import Failure
from training.launch.launcher import Launcher, publishing
from training.launch.nodes import Nodes
from training.launch.task import CONTEXT_MIB, Placement
from training.planning.placement import threads_for
from training.report.page import Report
from training.rundir.logs import best_snapshots, metric_line, record_metric, scored_snapshots
from training.rundir.points import snapshots_of
from training.runs.datasets import trained_on
from training.scoring.settings import Scoring, prepare_scoring
from training.snapshots.reader import load_file
from training.worker.tasks import ScoringTask

_BATCH_PER_CARD = 32
# This is a generous guess at the generator's activations. If a batch does not fit after all, it is halved.
_ACTIVATION_BYTES_PER_PIXEL = 640

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Measurement:
    snapshot: Path
    # Whether to score every snapshot in the same run folder that lacks a score, and not only this one.
    whole_run: bool
    metrics: Sequence[Metric]
    # Where `data` or `mirror` is None, the real images are as they were in training.
    data: Path | None
    mirror: bool | None
    # A folder with the weights of the metrics' networks.
    weights: str | None


class _ScoringWorkload(Workload):
    """Tells the planner how much memory a card needs for the generator and the largest feature extractor."""

    def __init__(self, scoring: Scoring, generator_bytes: int, resolution: int) -> None:
        self._metrics = scoring.weights
        self._generator_bytes = generator_bytes
        self._bytes_per_image = _ACTIVATION_BYTES_PER_PIXEL * resolution**2

    def need_mib(self, card: Card, share: int, micro_batch: int, master: bool, fakes: Fakes = None) -> int:
        extractor = max(metric.card_bytes(micro_batch) for metric in self._metrics)
        return CONTEXT_MIB + (self._generator_bytes + micro_batch * self._bytes_per_image + extractor) // 2**20


def measure(measurement: Measurement, request: Request, rig: str | None, verbose: bool) -> int:
    """Computes and prints the snapshot's metrics, or all that its run lacks, and returns the exit status."""
    snapshot, metrics = measurement.snapshot, measurement.metrics
    contents = load_file(snapshot)
    data = _other_data(contents["training_set_kwargs"] or {}, measurement.data)
    wanted = _unscored(snapshot.parent, metrics, data) if measurement.whole_run else {snapshot: tuple(metrics)}
    if not wanted:
        _log.info(printable(f"Every snapshot of {snapshot.parent} has been scored."))
        return 0
    scoring, workload = _prepare(measurement, contents)
    with Nodes() as nodes, Claim() as claim:
        if nodes.count > 1:
            raise InputError(as_typed("calc_metrics.py runs on one machine, without torchrun."))
        chosen = book_or_borrow(lambda: discover(rig, window=request.load_window), request, workload, claim)
        check_torch(cards := () if chosen.simulated else chosen.cards)
        batch = _BATCH_PER_CARD * max(len(chosen.cards), 1)
        plan = share_out(chosen, dataclasses.replace(request, balance="speed"), batch, workload)
        claim.keep_only({card: rank for rank, card in enumerate(plan.cards)})
        compute = ComputeSettings(nobench=True)
        placement = Placement(
            # The plan's own notes give advice about train.py's flags, so only those on the choice of cards are kept.
            plan=dataclasses.replace(plan, notes=chosen.notes),
            node=None,
            cards=tuple(plan.cards) if cards else (),
            compute=compute,
            precisions=(compute.precision,) * len(plan.ranks),
            paces=(1.0,) * len(plan.ranks),
            threads=threads_for(read_host(), len(plan.ranks), bool(cards)),
            workers=0,
        )
        if verbose:
            _log.info(f"\n{plan_table(placement.plan)}\n")
        launcher = Launcher(nodes, RunConfig())
        with ExitStack() as bars:
            subscriber = _showing_results(len(plan.cards), data, bars if verbose else None)
            outcome = launcher.launch(ScoringTask(scoring, wanted), placement, listener=publishing(subscriber))
        if isinstance(outcome, Failure):
            raise outcome.error()
        for problem in launcher.result or ():
            _log.error(problem)
        return outcome or int(bool(launcher.result))


def _other_data(stored: dict[str, Any], data: Path | None) -> str | None:
    """Returns the path of --data, or None if the reals are those that the snapshot was trained on."""
    if data is None or os.path.realpath(data) == os.path.realpath(str(stored.get("path"))):
        return None
    return os.path.abspath(data)


def _unscored(folder: Path, metrics: Sequence[Metric], data: str | None) -> dict[Path, tuple[Metric, ...]]:
    scored = {metric: scored_snapshots(folder, metric, data) for metric in metrics}
    lacking = {path: tuple(m for m in metrics if path.name not in scored[m]) for path in snapshots_of(folder).values()}
    return {path: some for path, some in lacking.items() if some}


def _showing_results(cards: int, data: str | None, bars: ExitStack | None) -> Subscriber:
    """Returns a subscriber that prints each result. With `bars` it also shows the progress of each metric."""
    advance: dict[str, Callable[[int, int], None]] = {}

    def show(event: Event | ProgressUpdate) -> None:
        if isinstance(event, ProgressUpdate) and bars:
            if event.work not in advance:
                bars.close()
                advance[event.work] = bars.enter_context(tracking(event.work))
            advance[event.work](event.images, event.total)
        elif isinstance(event, MetricComputed):
            if bars:
                bars.close()
            advance.clear()
            _record(event, cards, data)

    return show


def _record(event: MetricComputed, cards: int, data: str | None) -> None:
    """Prints a result. If the snapshot lies in a run folder, that folder's files get the result too."""
    folder = event.snapshot.parent
    in_run = (folder / "training_options.json").exists()
    line = metric_line(event, event.snapshot.name if in_run else str(event.snapshot), cards, data=data)
    if in_run:
        # The folder may belong to someone else, and the result is printed in any case.
        with suppress(OSError):
            record_metric(folder, event.metric, line)
            if (folder / "report.html").exists():
                Report(folder).update(best_snapshots(folder))
    click.echo(line)


def _prepare(measurement: Measurement, contents: dict[str, Any]) -> tuple[Scoring, Workload]:
    snapshot, metrics = measurement.snapshot, measurement.metrics
    if (G := contents.get("G_ema")) is None:
        raise InputError(f"--network {snapshot}: the snapshot has no G_ema.")
    stored = contents["training_set_kwargs"] or {}

    def open_reals() -> Dataset | None:
        if not (G.c_dim or any(metric.min_reals for metric in metrics)):
            return None
        data = measurement.data or trained_on(snapshot, stored)
        reals = open_dataset(data, cond=G.c_dim > 0, resolution=G.image_shape.size, alpha=G.img_channels == 4)
        if (width := reals.labels.width) != G.c_dim:
            raise InputError(f"--data {data}: its labels have width {width}, and the snapshot's {G.c_dim}.")
        return reals

    mirror = bool(stored.get("xflip")) if measurement.mirror is None else measurement.mirror
    seed = stored.get("random_seed")
    seed = seed if isinstance(seed, int) and 0 <= seed < 2**32 else 0
    scoring = prepare_scoring(metrics, measurement.weights, open_reals, mirror, seed)
    generator_bytes = sum(tensor.nbytes for tensor in G.state_dict().values())
    return scoring, _ScoringWorkload(scoring, generator_bytes, math.isqrt(G.image_shape.pixels))
