"""The training command. Its flags are the fields of RunConfig."""

import json
import os
from pathlib import Path
from typing import Any, NoReturn

import click

from dnnlib.commands import Command, run_command
from dnnlib.signals import exit_on_stop_signals
from training.config.command_line import GIVEN_ONCE, train_flags
from training.config.run_config import RunConfig, config_of


@click.command(cls=Command, once=GIVEN_ONCE)
@train_flags
def _train(config: Path | None, **flags: Any) -> int:
    """Train StyleGAN2-ADA on cards that may differ. The largest is rank 0, and the batch is shared by memory.

    \b
      python train.py --batch 32 --master-gpu auto
      python train.py --data faces.zip --mirror 1 --gpus 4,5 --batch 32
      python train.py --dry-run --rig p40,7xp100 --resolution 1024 --batch 32
      python train.py --resume latest
      python train.py --data faces.zip --name faces --max-time 11:50:00
      python train.py --resume training-runs/faces@2000 --branch --gamma 10
      python train.py --config training-runs/00003-faces/config.toml --gamma 5
      python train.py --self-test
    """
    from training.config.config_file import overlaid

    typed = {name: value for name, value in flags.items() if value is not None}
    return _carry_out(config_of(overlaid(config, typed) if config else typed))


def _carry_out(config: RunConfig) -> int:
    # These bring NumPy with them, which --help does without.
    from gpu_planner.claims.claims import Claim
    from gpu_planner.plans.json_output import plan_json
    from training.launch.nodes import Nodes, torchrun_setting
    from training.runs.modes import benchmark_tables, run_benchmark, run_dry, run_training
    from training.runs.reproduce import reproduce
    from training.selftest.command import run_self_test

    if torchrun_setting("LOCAL_RANK", 0):
        return 0  # Each machine's first process starts all of its ranks.
    if config.in_process:  # Planning may import torch, which reads this only then. See training/launch/rank.py.
        os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")
    exit_on_stop_signals()  # so that the other nodes are told
    with Nodes() as nodes, Claim() as claim:
        if config.self_test or config.reproduce is not None:
            with nodes.together():
                return (run_self_test if config.self_test else reproduce)(config, nodes, claim)
        if config.dry_run:
            dry_run = run_dry(config, nodes)
            click.echo(plan_json(dry_run) if config.json else dry_run.text)
            return 0
        if config.benchmark:
            status, timings = run_benchmark(config, nodes, claim)
            if timings:
                click.echo(json.dumps(timings, indent=2) if config.json else benchmark_tables(timings))
            return status
        return run_training(config, nodes, claim)[0]


def main() -> NoReturn:
    run_command(_train, "python train.py")
