"""The command that computes a snapshot's metrics, on every card that it is given."""

import dataclasses
import functools
import os
import signal
import sys
from pathlib import Path
from typing import Any, NoReturn

import click

from dnnlib.commands import run_command
from dnnlib.downloads import local_file
from dnnlib.errors import InputError
from dnnlib.text import tell
from gpu_planner.booking import book
from gpu_planner.cards import Card
from gpu_planner.claims import Claim
from gpu_planner.discovery import discover
from gpu_planner.flags import BATCH_RANGE, choosing_options, take_request
from gpu_planner.host import read_host
from gpu_planner.plan import share_out
from gpu_planner.torch_check import check_torch
from gpu_planner.workload import Workload
from metrics.catalogue import DEFAULT, METRICS, parse_metrics
from training.data.dataset import SAMPLE, Dataset, open_dataset
from training.jobs.task import Computing
from training.launch.failure import Failure
from training.launch.launcher import Launcher
from training.launch.nodes import Nodes
from training.planning.resources import threads_for
from training.planning.workload import CONTEXT_MIB
from training.scoring.settings import Scoring, ScoringTask, prepare_scoring, scoring_options

_BATCH_FOR_A_CARD = 32
_BYTES_FOR_A_PIXEL = 640  # a generous guess at the generator's activations; a batch that does not fit is halved


class _Inference(Workload):
    def __init__(self, scoring: Scoring, generator_bytes: int, resolution: int) -> None:
        self._metrics, self._fixed, self._each = scoring.weights, generator_bytes, _BYTES_FOR_A_PIXEL * resolution**2

    def need_mib(self, card: Card, share: int, micro_batch: int, master: bool) -> int:
        extractor = max(metric.card_bytes(micro_batch) for metric in self._metrics)
        return CONTEXT_MIB + (self._fixed + micro_batch * self._each + extractor) // 2**20


@click.command(epilog=f"The metrics: {', '.join(METRICS)}.")
@click.option("--network", required=True, metavar="PATH", help="A snapshot, or its URL.")
@click.option("--metrics", default=DEFAULT, metavar="LIST", help=f"A comma list; {DEFAULT} by default.")
@click.option("--data", metavar="PATH", help="The real images. By default, those that the snapshot was trained on.")
@click.option("--mirror", type=bool, metavar="BOOL", help="Whether training mirrored them. By default, as it did.")
@scoring_options
@choosing_options
@click.option("--batch-gpu", type=BATCH_RANGE, metavar="N", help="At most N images at a time on a card.")
@click.option("--verbose", type=bool, default=True, metavar="BOOL", help="Show the cards and the progress.")
def _calc_metrics(network: str, data: str | None, mirror: bool | None, verbose: bool, **flags: Any) -> int:
    """Compute metrics of a snapshot's G_ema. Each is a line of JSON, which also goes to the snapshot's run folder.

    \b
      python calc_metrics.py --network training-runs/00000-faces/network-snapshot-000200.pkl
      python calc_metrics.py --network ffhq.pkl --data ffhq.zip --metrics kid50k_full,pr50k3_full --gpus 4,5
      python calc_metrics.py --network ffhq.pkl --data ffhq.zip --metrics fd_dinov2_small --num-images 2000
    """
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    request, metrics = take_request(flags), parse_metrics(flags["metrics"], flags["num_images"])
    if not metrics:
        raise InputError(f"--metrics {flags['metrics']}: give at least one of {', '.join(METRICS)}.")
    from training.tools.snapshots import load_file  # and torch, on the CPU only

    path = local_file(network).absolute()
    contents = load_file(path)
    if (G := contents.get("G_ema")) is None:
        raise InputError(f"--network {network}: the snapshot has no G_ema.")
    trained_on = contents["training_set_kwargs"] or {}

    def open_reals() -> Dataset | None:
        if not (G.c_dim or any(metric.min_reals for metric in metrics)):
            return None
        return _open_reals(data, trained_on.get("path"), G.img_resolution, G.c_dim)

    mirror, seed = bool(trained_on.get("xflip")) if mirror is None else mirror, trained_on.get("random_seed")
    seed = seed if isinstance(seed, int) and 0 <= seed < 2**32 else 0
    scoring = prepare_scoring(metrics, flags["weights"], open_reals, mirror, seed)
    workload = _Inference(scoring, sum(tensor.nbytes for tensor in G.state_dict().values()), G.img_resolution)

    with Nodes() as nodes, Claim() as claim:
        if nodes.count > 1:
            raise InputError("calc_metrics.py runs on one machine, without torchrun.")
        chosen = book(lambda: discover(flags["rig"], window=request.load_window), request, workload, claim)
        check_torch(cards := () if chosen.simulated else chosen.cards)
        plan = share_out(
            chosen,
            dataclasses.replace(request, balance="speed"),
            _BATCH_FOR_A_CARD * max(len(chosen.cards), 1),
            workload,
        )
        claim.keep({card: rank for rank, card in enumerate(plan.cards)})
        task = ScoringTask(
            computing=Computing(nobench=True),
            plan=dataclasses.replace(plan, notes=chosen.notes),  # the others speak of train.py's flags
            cards=tuple(plan.cards) if cards else (),
            threads=threads_for(read_host(), len(plan.ranks), bool(cards)),
            scoring=scoring,
            snapshot=path,
            run_folder=path.parent if (path.parent / "training_options.json").exists() else None,
            verbose=verbose,
        )
        if verbose:
            tell(sys.stderr, task.summary)
        launcher = Launcher(nodes, functools.partial(tell, sys.stderr))
        if isinstance(outcome := launcher.launch(task), Failure):
            raise outcome.error()
        return outcome or int(bool(launcher.result))


def _open_reals(data: str | None, trained_on: object, resolution: int, label_width: int) -> Dataset:
    if data is None:
        if not isinstance(trained_on, str):
            raise InputError("The snapshot does not say what it was trained on. Give the real images with --data.")
        data = str(SAMPLE) if Path(trained_on).parts[-3:] == SAMPLE.parts[-3:] else trained_on
        if not os.path.exists(data):
            raise InputError(f"The snapshot was trained on {data}, which is not here. Give its place with --data.")
    elif not data:
        raise InputError("--data is empty. Give a folder or a zip, or drop the flag.")
    reals = open_dataset(Path(os.path.expanduser(data)), cond=label_width > 0, resolution=resolution)
    if reals.labels.width != label_width:
        raise InputError(
            f"--data {data}: its labels have width {reals.labels.width}, and the snapshot's {label_width}."
        )
    return reals


def main() -> NoReturn:
    run_command(_calc_metrics, "python calc_metrics.py")
