"""The training command."""

import dataclasses
import signal
import sys
from typing import Any, NoReturn

import click

from dnnlib.commands import run_command
from dnnlib.errors import InputError
from dnnlib.text import printable_lines
from gpu_planner.claims import Claim
from gpu_planner.documents import plan_json
from gpu_planner.flags import take_request
from gpu_planner.torch_check import check_torch
from training.flags import training_options
from training.launcher import launch
from training.nodes import Nodes, torchrun_setting
from training.planning import Planner
from training.preparation import prepare_job


@click.command()
@training_options
def _train(dry_run: bool, benchmark: bool, as_json: bool, **flags: Any) -> int:
    """Train StyleGAN2-ADA on cards that may differ. The largest is rank 0, and the batch is shared by memory.

    \b
      python train.py --batch 32 --master-gpu auto
      python train.py --data faces.zip --mirror 1 --gpus 4,5 --batch 32
      python train.py --dry-run --rig p40,7xp100 --resolution 1024 --batch 32
    """
    if torchrun_setting("LOCAL_RANK", 0):
        return 0  # each machine's first process starts all of its ranks
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # so that the other nodes are told
    with Nodes() as nodes, Claim() as claim:
        with nodes.together():
            if as_json and not (dry_run or benchmark):
                raise InputError("--json needs --dry-run or --benchmark. A run writes its plan as plan.json.")
            request = take_request(flags)
            # On several machines --gpus counts each one's cards, so it must not shape the recipe.
            cards = request.stated_count if nodes.count == 1 else None
            flags["batch"] = request.settle_batch(flags["batch"])
            draft = prepare_job(flags, cards, ("json" if as_json else "table") if benchmark else None)
            if request.gpus == "auto" and (processes := torchrun_setting("LOCAL_WORLD_SIZE", 1)) > 1:
                request = dataclasses.replace(request, at_most=processes)
            on_card = flags["rig_device"] == "cuda"
            job = Planner(draft, request, flags["rig"], on_card, nodes, None if dry_run else claim).planned_job()
        click.echo(plan_json(job.plan) if as_json and dry_run else job.summary, err=as_json and not dry_run)
        if not dry_run:
            return launch(job, nodes)
    try:
        check_torch(job.cards)
    except InputError as error:
        click.echo(f"Warning: {printable_lines(str(error))}", err=True)
    return 0


def main() -> NoReturn:
    run_command(_train, "python train.py")
