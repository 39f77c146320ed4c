"""The step with kernels on and off, in alternating cycles, and where its time goes."""

import os
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import click
import numpy as np
import torch

from benchmarks.workloads import SIZES, workload
from dnnlib.tables import text_table
from torch_utils.collectives import Team
from torch_utils.counting import traffic_of
from torch_utils.ops import conv, keyed_random
from torch_utils.ops.calls import Backend, Call
from torch_utils.ops.dispatch import kernels_for, using
from training.data.labels import LabelTable
from training.jobs.job import CYCLE_STEPS
from training.jobs.task import Computing
from training.launch.environment import ALLOCATOR_SETTINGS
from training.learning.losses import Reals
from training.learning.pacing import choose_pacing
from training.learning.state import State, new_networks
from training.learning.step import Trainer
from training.learning.timing import Stopwatch
from training.rank.precision import usual_numerics

_CONVOLUTIONS = "dense convolutions"


class _Profile:
    """A clock around each dense convolution and each kernel. Unlike a profiler it leaves the small operations alone."""

    def __init__(self, backend: Backend, device: torch.device) -> None:
        self._backend, self.stopwatch = backend, Stopwatch(device, totals=True)
        self.traffic: Counter[str] = Counter()

    def run(self, call: Call) -> None:
        launch = call.cuda_launch()
        name = " ".join([launch.entry, *(str(value) for _, value in launch.defines[:3])])
        self.traffic[name] += traffic_of(call)
        with self.stopwatch.timing(name):
            self._backend.run(call)

    @contextmanager
    def timing_convolutions(self) -> Iterator[None]:
        def timed(function: Callable[..., Any]) -> Callable[..., Any]:
            return self.stopwatch.timing(_CONVOLUTIONS)(function)

        with (
            mock.patch.object(torch, "convolution", timed(torch.convolution)),
            mock.patch.object(conv, "_by_weight", timed(conv._by_weight)),
        ):
            yield


def _stepper(resolution: int, device: torch.device, nhwc: bool | None) -> Callable[[int], float]:
    """Returns a function that makes so many steps, and gives the milliseconds of one."""
    recipe, capability = workload(resolution), torch.cuda.get_device_capability() if device.type == "cuda" else None
    state = State(new_networks(recipe, resolution, 3, 0), recipe, device, torch.float32)
    pacing, numerics = choose_pacing(recipe, resolution, recipe.batch), usual_numerics(Computing(nhwc=nhwc), capability)
    trainer = Trainer(state, recipe, LabelTable.empty(1), [recipe.batch], pacing, Team(), numerics)
    pixels = torch.randint(256, (recipe.batch, 3, resolution, resolution), dtype=torch.uint8, device=device)

    def run(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            trainer.step(Reals(pixels, np.zeros(recipe.batch, np.int64)))
        trainer.settle()
        trainer.stopwatch.take_milliseconds()  # waits for the card
        return (time.perf_counter() - start) * 1000 / steps

    return run


@click.command(help=__doc__)
@click.option("--resolution", type=click.Choice(list(map(str, SIZES))), default="32")
@click.option("--cuda", is_flag=True, help="On the first card, instead of one CPU thread.")
@click.option("--cycles", type=click.IntRange(1), default=3)
def kernels(resolution: str, cuda: bool, cycles: int) -> None:
    if not cuda and not ALLOCATOR_SETTINGS.keys() <= os.environ.keys():  # as a rank has them; glibc reads them once
        os.execve(sys.executable, sys.orig_argv, ALLOCATOR_SETTINGS | dict(os.environ))
    device = torch.device("cuda", 0) if cuda else torch.device("cpu")
    torch.set_num_threads(1)
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    backend = kernels_for(device, torch.float32)

    # The plain path is timed in both layouts, and draws its random numbers from the kernel.
    ways = {"kernels": (backend, None), "plain, NCHW": (None, False), "plain, NHWC": (None, True)}
    steppers = {name: _stepper(int(resolution), device, nhwc) for name, (_, nhwc) in ways.items()}
    times: dict[str, list[float]] = {name: [] for name in ways}
    with mock.patch.object(keyed_random, "backend_for", lambda where, dtype: backend if where == device else None):
        for steps in (2, *[CYCLE_STEPS] * cycles):
            for name, (chosen, _) in ways.items():
                with using(chosen, device):
                    times[name].append(steppers[name](steps))
    medians = {name: statistics.median(values[1:]) for name, values in times.items()}
    rows = [
        {
            "Path": name,
            "ms a step": f"{medians[name]:.0f}",
            "Range": f"{min(values[1:]):.0f} to {max(values[1:]):.0f}",
            "Against kernels": f"{medians[name] / medians['kernels']:.2f}",
        }
        for name, values in times.items()
    ]
    click.echo(
        text_table(
            f"{resolution} px on {torch.cuda.get_device_name() if cuda else 'one CPU thread'}", rows, words={"Path"}
        )
    )

    profile = _Profile(backend, device)
    with using(profile, device), profile.timing_convolutions():
        whole = steppers["kernels"](CYCLE_STEPS) * CYCLE_STEPS
    parts = profile.stopwatch.take_milliseconds()
    parts["Python and torch's other operations"] = whole - sum(parts.values())
    rows = [
        {
            "Part": name,
            "Share": f"{ms / whole:.1%}",
            "GB/s": f"{profile.traffic[name] / ms / 1e6:.1f}" if name in profile.traffic else "-",
        }
        for name, ms in sorted(parts.items(), key=lambda part: -part[1])
    ]
    click.echo(text_table("\nOne more cycle with kernels", rows, words={"Part"}))
