"""The memory model against the peak of real steps on the CPU."""

import gc
import itertools
from typing import Any, NamedTuple

import click
import numpy as np
import torch

from dnnlib.tables import text_table
from torch_utils.collectives import Team
from torch_utils.ops.dispatch import kernels_for, using
from training.data.dataset import SAMPLE, Dataset, open_dataset
from training.jobs.task import Computing
from training.learning.losses import Reals
from training.learning.pacing import choose_pacing
from training.learning.state import State, new_networks
from training.learning.step import Trainer
from training.planning.memory_model import MemoryModel
from training.rank.precision import usual_numerics
from training.recipe import Recipe, RecipeFlags, make_recipe

_CPU = torch.device("cpu")


class Case(NamedTuple):
    resolution: int
    cbase: int
    cmax: int
    batch: int
    micro_batch: int
    kernels: str = "on"
    augpipe: str = "bgc"

    def settings(self) -> tuple[Recipe, Dataset, Computing]:
        flags = RecipeFlags(
            batch=self.batch, cbase=self.cbase, cmax=self.cmax, aug="fixed", p=0.6, augpipe=self.augpipe
        )
        dataset = open_dataset(SAMPLE, subset=4, resolution=self.resolution, rgb=True)
        return make_recipe(flags, self.resolution, None, False), dataset, Computing(kernels=self.kernels)


def predicted_peak(case: Case) -> int:
    return MemoryModel(*case.settings(), capability=None).tensor_bytes(case.batch, case.micro_batch, master=False)


def measured_peak(case: Case) -> int:
    """From the allocator's own record of two steps. What a convolution frees before it returns is its workspace."""
    recipe, dataset, computing = case.settings()
    backend = None if case.kernels == "off" else kernels_for(_CPU, torch.float32)
    gc.collect()  # or an earlier case's tensors could be freed within this record, and be taken off its peak
    with using(backend, _CPU), torch.profiler.profile(profile_memory=True) as profile:
        state = State(new_networks(recipe, case.resolution, 3, 0), recipe, _CPU, torch.float32)
        pacing, numerics = choose_pacing(recipe, case.resolution, case.micro_batch), usual_numerics(computing, None)
        trainer = Trainer(state, recipe, dataset.labels, [case.batch], pacing, Team(), numerics)
        pixels = torch.zeros(case.batch, 3, case.resolution, case.resolution, dtype=torch.uint8)
        for _ in range(2):
            trainer.step(Reals(pixels, np.zeros(case.batch, np.int64)))
    recorder: Any = profile.profiler
    events = [
        (event.name(), event.start_ns(), event.end_ns(), event.nbytes()) for event in recorder.kineto_results.events()
    ]
    changes = sorted((start, size) for name, start, _, size in events if name == "[memory]")
    times, live = np.array([time for time, _ in changes]), np.cumsum([size for _, size in changes])
    for name, start, end, _ in events:
        if name in ("aten::convolution", "aten::convolution_backward"):
            first, last = np.searchsorted(times, [start, end + 1])
            live[first:last] = live[last - 1]
    return int(live.max())


@click.command(help=__doc__)
def memory() -> None:
    shapes = (32, 16384, 256), (64, 4096, 128), (128, 4096, 128), (256, 4096, 64)
    rows = []
    for shape, (batch, micro_batch) in itertools.product(shapes, ((4, 1), (6, 3), (12, 5), (6, 6))):
        case = Case(*shape, batch, micro_batch)
        predicted, measured = predicted_peak(case), measured_peak(case)
        sizes = {"Measured MiB": f"{measured / 2**20:.1f}", "Model": f"{predicted / measured - 1:+.1%}"}
        rows.append({"Pixels": case.resolution, "Batch": batch, "Micro-batch": micro_batch, **sizes})
    click.echo(text_table("Peak tensor bytes in fp32", rows))
