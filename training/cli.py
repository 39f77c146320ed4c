"""The training command."""

from typing import Any, NoReturn

import click

from dnnlib.commands import Command, run_command
from training.flags import training_options


@click.command(cls=Command)
@training_options
def _train(**flags: Any) -> int:
    """Train StyleGAN2-ADA on cards that may differ. The largest is rank 0, and the batch is shared by memory.

    \b
      python train.py --batch 32 --master-gpu auto
      python train.py --data faces.zip --mirror 1 --gpus 4,5 --batch 32
      python train.py --dry-run --rig p40,7xp100 --resolution 1024 --batch 32
      python train.py --resume latest
      python train.py --self-test
    """
    from training.modes import carry_out  # and NumPy with it, which --help does without

    source = click.get_current_context().get_parameter_source
    return carry_out(flags, {name for name in flags if source(name) is not click.core.ParameterSource.DEFAULT})


def main() -> NoReturn:
    run_command(_train, "python train.py")
