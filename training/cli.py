"""The training command."""

from typing import Any, NoReturn

import click

from dnnlib.commands import run_command
from dnnlib.errors import InputError
from dnnlib.text import printable_lines
from gpu_planner.documents import plan_json
from training.flags import training_options
from training.launcher import launch
from training.preparation import prepare_job
from training.torch_check import check_torch


@click.command()
@training_options
def _train(dry_run: bool, benchmark: bool, as_json: bool, **flags: Any) -> int:
    """Train StyleGAN2-ADA on cards that may differ. The largest is rank 0, and the batch is shared by memory.

    \b
      python train.py --batch 32 --master-gpu auto
      python train.py --data faces.zip --mirror 1 --gpus 4,5 --batch 32
      python train.py --dry-run --rig p40,7xp100 --resolution 1024 --batch 32
    """
    if as_json and not (dry_run or benchmark):
        raise InputError("--json needs --dry-run or --benchmark. A run writes its plan as plan.json.")
    job = prepare_job(flags, ("json" if as_json else "table") if benchmark else None)
    click.echo(plan_json(job.plan) if as_json and dry_run else job.summary, err=as_json and not dry_run)
    try:
        check_torch(job.cards)
    except InputError as error:
        if not dry_run:
            raise
        click.echo(f"Warning: {printable_lines(str(error))}", err=True)
    return 0 if dry_run else launch(job)


def main() -> NoReturn:
    run_command(_train, "python train.py")
