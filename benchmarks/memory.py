"""Compares the memory model with the peak of real steps on the CPU."""

import gc
import itertools
from typing import Any, NamedTuple

import click
import numpy as np
import torch

from dnnlib.terminal import text_table
from torch_utils.kernels.dispatch import kernels_for, using
from training.config.derivation import make_recipe
from training.config.recipe import Recipe
from training.config.run_config import ComputeSettings, RunConfig
from training.data.dataset import SAMPLE, Dataset, open_dataset
from training.engine.losses import Reals
from training.engine.trainer import build_trainer
from training.networks.numerics import usual_numerics
from training.planning.memory_model import MemoryModel

_CPU = torch.device("cpu")


class Case(NamedTuple):
    resolution: int
    cbase: int
    cmax: int
    batch: int
    micro_batch: int
    kernels: str = "on"
    augpipe: str = "bgc"

    def settings(self) -> tuple[Recipe, Dataset, ComputeSettings]:
        config = RunConfig(batch=self.batch, cbase=self.cbase, cmax=self.cmax, aug="fixed", p=0.6, augpipe=self.augpipe)
        dataset = open_dataset(SAMPLE, subset=4, resolution=self.resolution, rgb=True)
        return make_recipe(config, dataset.shape), dataset, ComputeSettings(kernels=self.kernels)


def predicted_peak(case: Case) -> int:
    return MemoryModel(*case.settings(), capability=None).tensor_bytes(case.batch, case.micro_batch, master=False)


def measured_peak(case: Case) -> int:
    """Returns the peak tensor bytes of two steps, from the allocator's own record.

    What a convolution frees before it returns is its workspace, and is left out.
    """
    recipe, dataset, compute = case.settings()
    backend = None if case.kernels == "off" else kernels_for(_CPU, torch.float32)
    # Otherwise an earlier case's tensors could be freed during this one, which would lower its recorded peak.
    gc.collect()
    with using(backend, _CPU), torch.profiler.profile(profile_memory=True) as profile:
        numerics = usual_numerics(compute, None)
        trainer = build_trainer(
            recipe, dataset.shape, dataset.labels, device=_CPU, numerics=numerics, micro_batch=case.micro_batch
        )
        pixels = torch.zeros(case.batch, 3, case.resolution, case.resolution, dtype=torch.uint8)
        for _ in range(2):
            trainer.step(Reals(pixels, np.zeros(case.batch, np.int64)))
    recorder: Any = profile.profiler
    events = [
        (event.name(), event.start_ns(), event.end_ns(), event.nbytes()) for event in recorder.kineto_results.events()
    ]
    changes = sorted((start, size) for name, start, _, size in events if name == "[memory]")
    times = np.array([time for time, _ in changes])
    live = np.cumsum([size for _, size in changes])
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
        predicted = predicted_peak(case)
        measured = measured_peak(case)
        sizes = {"Measured MiB": f"{measured / 2**20:.1f}", "Model": f"{predicted / measured - 1:+.1%}"}
        rows.append({"Pixels": case.resolution, "Batch": batch, "Micro-batch": micro_batch, **sizes})
    click.echo(text_table("Peak tensor bytes in fp32", rows))
