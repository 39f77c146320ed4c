"""Measures the host's time for a mean step, launched kernel by kernel and replayed as CUDA graphs.

It also runs on the fake CUDA of the tests in its hollow mode, which launches everything but computes nothing.
"""

import time

import click
import numpy as np
import torch

from benchmarks.workloads import SIZES, workload
from dnnlib.terminal import text_table
from torch_utils.kernels.dispatch import disable_kernels
from training.config.run_config import ComputeSettings
from training.config.sizes import ImageShape
from training.data.labels import LabelTable
from training.engine.losses import Reals
from training.engine.trainer import Trainer, build_trainer
from training.inputs import CYCLE_STEPS
from training.networks.numerics import device_numerics

_CYCLES = 5


def _cycle(trainer: Trainer, reals: Reals) -> float:
    """Returns the thread's mean CPU time for a step. The card is idle when each begins."""
    seconds = 0.0
    for _ in range(CYCLE_STEPS):
        torch.cuda.synchronize()
        start = time.thread_time()
        trainer.step(reals)
        seconds += time.thread_time() - start
    return 1000 * seconds / CYCLE_STEPS


@click.command(help=__doc__)
@click.option("--resolution", type=click.Choice(list(map(str, SIZES))), default="1024")
def host(resolution: str) -> None:
    if not torch.cuda.is_available():
        raise click.ClickException("This needs a card, real or fake, and a CUDA build of torch.")
    device = torch.device("cuda", 0)
    torch.autograd.set_multithreading_enabled(False)
    disable_kernels(torch.device("cpu"))
    recipe = workload(int(resolution))
    shape = ImageShape.square(3, int(resolution))
    numerics = device_numerics(ComputeSettings(), device)
    reals = Reals(torch.zeros(recipe.batch, *shape, dtype=torch.uint8, device=device), np.zeros(recipe.batch, np.int64))
    trainers = {
        way: build_trainer(recipe, shape, LabelTable.empty(1), device=device, numerics=numerics)
        for way in ("launched", "replayed")
    }
    trainers["replayed"].capture_graphs(reals)
    times = np.array([[_cycle(trainer, reals) for trainer in trainers.values()] for _ in range(1 + _CYCLES)])[1:]
    rows = [
        {"Step": way, "ms": f"{np.median(each):.1f}", "Range": f"{each.min():.1f} to {each.max():.1f}"}
        for way, each in zip(trainers, times.T, strict=True)
    ]
    click.echo(
        text_table(f"The host's time at {resolution} px, beside {torch.cuda.get_device_name()}", rows, words={"Step"})
    )
