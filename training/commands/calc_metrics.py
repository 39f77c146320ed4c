"""The command that computes a snapshot's metrics, on every card that it is given."""

import os
from typing import Any, NoReturn

import click

from dnnlib.commands import Command, heading, path_flag, run_command
from dnnlib.errors import InputError
from dnnlib.files import user_path
from dnnlib.settings import option
from dnnlib.signals import exit_on_stop_signals
from gpu_planner.plans.request import BATCH_RANGE, choosing_options, take_request
from metrics.catalogue import DEFAULT, METRICS, parse_metrics
from training.commands.drawing import network_option, snapshot_file
from training.config.run_config import RunConfig

_NAMES = ", ".join(METRICS)


@click.command(cls=Command, once=["--data"])
@heading("What is measured")
@network_option
@click.option("--metrics", default=DEFAULT, metavar="LIST", help=f"A comma list of {_NAMES}; {DEFAULT} by default.")
@click.option("--data", type=path_flag, metavar="PATH", help="The real images. By default, those of its training.")
@click.option("--mirror", type=bool, metavar="BOOL", help="Whether training mirrored them. By default, as it did.")
@option(RunConfig, "num_images")
@option(RunConfig, "weights")
@click.option("--verbose", type=bool, default=True, metavar="BOOL", help="Show the cards and the progress.")
@choosing_options
@click.option("--batch-gpu", type=BATCH_RANGE, metavar="N", help="At most N images at a time on a card.")
def _calc_metrics(network: str, **flags: Any) -> int:
    """Compute metrics of a snapshot's G_ema. Each is a line of JSON, which also goes to the snapshot's run folder.

    Given a run folder, it scores all the snapshots that lack a score.

    \b
      python calc_metrics.py --network training-runs/00000-faces
      python calc_metrics.py --network training-runs/00000-faces/network-snapshot-000200.pkl
      python calc_metrics.py --network ffhq.pkl --data ffhq.zip --metrics kid50k_full,pr50k3_full --gpus 4,5
      python calc_metrics.py --network ffhq.pkl --data ffhq.zip --metrics fd_dinov2_small --num-images 2000
    """
    exit_on_stop_signals()
    request = take_request(flags)
    metrics = parse_metrics(flags["metrics"], flags["num_images"])
    if not metrics:
        raise InputError(f"--metrics {flags['metrics']}: give at least one of {_NAMES}.")
    snapshot = snapshot_file("--network", network).absolute()
    from training.inference.measuring import measure

    return measure(snapshot, os.path.isdir(user_path(network)), metrics, request, flags)


def main() -> NoReturn:
    run_command(_calc_metrics, "python calc_metrics.py")
