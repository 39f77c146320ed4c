"""The work of calc_metrics.py: scores snapshots or pictures on ranks of its own. This process stays off the cards."""

import dataclasses
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

from dnnlib.errors import InputError
from dnnlib.spelling import as_typed
from dnnlib.text import counted, first_few, printable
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
from metrics.catalogue import MIN_IMAGES, Metric
from training.config.run_config import ComputeSettings, RunConfig
from training.data.dataset import Dataset, open_dataset
from training.inference.scoreboard import Scoreboard
from training.launch.health import Failure
from training.launch.launcher import Launcher, publishing
from training.launch.nodes import Nodes
from training.launch.task import CONTEXT_MIB, Placement
from training.planning.placement import threads_for
from training.rundir.logs import Reals
from training.rundir.points import snapshots_of
from training.rundir.record import read_manifest
from training.runs.datasets import holds_images_of, trained_on
from training.scoring.settings import Scoring, prepare_scoring
from training.snapshots.reader import load_file
from training.worker.tasks import ScoringTask

_BATCH_PER_CARD = 32
# This is a generous guess at the generator's activations. If a batch does not fit after all, it is halved.
_ACTIVATION_BYTES_PER_PIXEL = 640
# A saved picture is on the card as bytes, and as a few copies in float32.
_BYTES_PER_SAVED_VALUE = 16

_log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Measurement:
    source: Path
    # A "run" is every snapshot in the folder of `source`, and "pictures" are a folder or zip of another model's.
    kind: Literal["snapshot", "run", "pictures"]
    metrics: Sequence[Metric]
    seeds: range
    # Where `data` or `mirror` is None, the real images are as they were in training.
    data: Path | None
    mirror: bool | None
    # A folder with the weights of the metrics' networks.
    weights: str | None


class _ScoringWorkload(Workload):
    """Tells the planner how much memory a card needs for the fakes and the largest feature extractor."""

    def __init__(self, scoring: Scoring, generator_bytes: int, bytes_per_image: int) -> None:
        self._metrics = scoring.weights
        self._generator_bytes = generator_bytes
        self._bytes_per_image = bytes_per_image

    def need_mib(self, card: Card, share: int, micro_batch: int, master: bool, fakes: Fakes = None) -> int:
        extractor = max(metric.card_bytes(micro_batch) for metric in self._metrics)
        return CONTEXT_MIB + (self._generator_bytes + micro_batch * self._bytes_per_image + extractor) // 2**20


def measure(measurement: Measurement, request: Request, rig: str | None, verbose: bool) -> int:
    """Computes and prints the scores, or only those that a run lacks, and returns the exit status."""
    source, kind = measurement.source, measurement.kind
    pictures = _open_pictures(measurement) if kind == "pictures" else None
    contents = {} if pictures else load_file(source)
    stored = contents.get("training_set_kwargs") or {}
    sources = snapshots_of(source.parent).values() if kind == "run" else [source]
    board = Scoreboard(sources, _reals_by_metric(measurement, stored), measurement.seeds, kind == "pictures")
    if kind == "run":
        board.take_over(source.parent)
    status = 0
    if wanted := board.lacking():
        scoring, workload = _for_pictures(measurement, pictures) if pictures else _for_generator(measurement, contents)
        for remark in _remarks(measurement, scoring.reals):
            _log.info(remark)
        status = _launch(ScoringTask(scoring, wanted, pictures), workload, board, request, rig, verbose)
    else:
        _log.info(printable(f"Every snapshot of {source.parent} has been scored."))
    board.print_spreads()
    return status


def _launch(
    task: ScoringTask, workload: Workload, board: Scoreboard, request: Request, rig: str | None, verbose: bool
) -> int:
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
            subscriber = board.subscriber(len(plan.cards), bars if verbose else None)
            outcome = launcher.launch(task, placement, listener=publishing(subscriber))
        if isinstance(outcome, Failure):
            raise outcome.error()
        for problem in launcher.result or ():
            _log.error(problem)
        return outcome or int(bool(launcher.result))


def _reals_by_metric(measurement: Measurement, stored: Mapping[str, Any]) -> dict[Metric, Reals]:
    """Returns how each metric's reals differ from those of the snapshot's training."""
    data, own = measurement.data, stored.get("path")
    is_own = data is None or (own is not None and os.path.realpath(data) == os.path.realpath(str(own)))
    # A copy of the run's dataset is its own too, as on a colleague's machine.
    if not is_own and measurement.kind != "pictures" and (run := read_manifest(measurement.source.parent).settings):
        is_own = holds_images_of(str(data), run)
    path = os.path.abspath(data) if data and not is_own else None
    mirror = None if measurement.mirror == bool(stored.get("xflip")) else measurement.mirror
    return {metric: Reals(path, mirror if metric.mirrors else None) for metric in measurement.metrics}


def _for_generator(measurement: Measurement, contents: Mapping[str, Any]) -> tuple[Scoring, Workload]:
    snapshot, metrics = measurement.source, measurement.metrics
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
    return scoring, _ScoringWorkload(scoring, generator_bytes, _ACTIVATION_BYTES_PER_PIXEL * G.image_shape.pixels)


def _open_pictures(measurement: Measurement) -> Dataset:
    """Opens --images, and refuses them unless every seed of every metric gets pictures of its own."""
    path, seeds = measurement.source, measurement.seeds
    pictures = open_dataset(path, flag="--images")
    if pictures.has_unused_alpha:
        # They are laid on white later, exactly as a generator's transparent images are.
        pictures = open_dataset(path, alpha=True, flag="--images")
    if pictures.unreadable:
        raise InputError(f"--images {path}: {first_few(list(pictures.unreadable.values()))}.")
    largest = max(measurement.metrics, key=lambda metric: metric.num_fakes)
    if len(pictures) < (needed := largest.num_fakes * seeds.stop):
        each = f", {largest.num_fakes:,} of its own for each seed from 0 to {seeds[-1]}" if seeds[-1] else ""
        fitting = len(pictures) // seeds.stop
        hint = f" --num-images {fitting} would fit, and gives a score of another name." if fitting >= MIN_IMAGES else ""
        found = counted(len(pictures), "picture")
        raise InputError(f"--images {path} has {found}, and {largest.name} needs {needed:,}{each}.{hint}")
    return pictures


def _for_pictures(measurement: Measurement, pictures: Dataset) -> tuple[Scoring, Workload]:
    shape = pictures.shape

    def open_reals() -> Dataset | None:
        if not (needing := [metric for metric in measurement.metrics if metric.min_reals]):
            return None
        if measurement.data is None:
            raise InputError(f"--images needs --data: the real images that {needing[0].name} compares them with.")
        return open_dataset(measurement.data, resolution=shape.size, alpha=shape.channels == 4)

    scoring = prepare_scoring(measurement.metrics, measurement.weights, open_reals, bool(measurement.mirror), 0)
    _log.info(f"Pictures: {len(pictures):,} of {shape.width}x{shape.height} {shape.kind}.")
    if scoring.reals and (scoring.reals.shape.channels == 1) != (shape.channels == 1):
        _log.warning(
            f"The pictures are {shape.kind}, and the reals {scoring.reals.shape.kind}. "
            "Grey is scored as three equal channels, so any colour counts as a difference."
        )
    return scoring, _ScoringWorkload(scoring, 0, _BYTES_PER_SAVED_VALUE * shape.values)


def _remarks(measurement: Measurement, reals: Dataset | None) -> Iterator[str]:
    """Yields what the flags do, or fail to do, that their user may not expect."""
    if reals and reals.has_other_sizes and any(metric.min_reals for metric in measurement.metrics):
        yield f"The reals are cropped and resized to {reals.shape.width}x{reals.shape.height}, the size of the fakes."
    if measurement.data and not reals:
        yield "--data has no effect: none of these metrics looks at real images."
    if measurement.mirror and not any(metric.mirrors for metric in measurement.metrics):
        yield "--mirror has no effect: none of these metrics mirrors the reals."
    if measurement.kind == "run" and 0 not in measurement.seeds:
        yield "These scores are recorded, but @best and the report go by those of seed 0."
