"""Several ranks in one process, so that many splits can be tried quickly."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import torch

from torch_utils.collectives import ProcessGroup
from training.config.derivation import make_recipe
from training.config.run_config import RunConfig
from training.config.sizes import ImageShape
from training.data.labels import LabelTable
from training.engine.losses import Reals
from training.engine.schedule import consecutive
from training.engine.state import new_networks
from training.engine.trainer import build_trainer
from training.networks.numerics import Numerics

CPU = torch.device("cpu")


class ThreadGroup(ProcessGroup):
    """Only one rank runs at a time, as the ops have settings for the whole process. They change over in collectives."""

    def __init__(self, rank, slots, barrier, baton):
        super().__init__(rank, len(slots))
        self._slots, self._barrier, self._baton = slots, barrier, baton
        self.sums = []

    def gather(self, value):
        self._slots[self.rank] = value
        self._baton.release()
        try:
            self._barrier.wait()
            values = list(self._slots)
            self._barrier.wait()
        finally:
            self._baton.acquire()
        return values

    def start_sum(self, tensor):
        """Until it is waited for, the tensor holds NaN, or a huge number if it is of integers."""
        self.sums.append(tuple(tensor.shape))
        total = torch.stack(self.gather(tensor.clone())).sum(0)
        tensor.fill_(torch.nan if tensor.is_floating_point() else 1 << 60)
        return lambda: tensor.copy_(total)

    def copy_from_master_(self, tensor):
        tensor.copy_(self.gather(tensor.clone())[0])


def on_ranks(size, work):
    """What `work(team)` returns on each rank."""
    slots, barrier, baton = [None] * size, threading.Barrier(size, timeout=120), threading.Lock()

    def run(rank):
        with baton:
            try:
                return work(ThreadGroup(rank, slots, barrier, baton))
            except BaseException:
                barrier.abort()
                raise

    with ThreadPoolExecutor(size) as pool:
        futures = [pool.submit(run, rank) for rank in range(size)]
    futures_by_blame = sorted(futures, key=lambda future: isinstance(future.exception(), threading.BrokenBarrierError))
    for future in futures_by_blame:
        future.result()
    return [future.result() for future in futures]


def small_recipe(batch, **changes):
    config = RunConfig(batch=batch, cbase=64, cmax=6, gamma=3, aug="fixed", p=0.6, augpipe="bgcfnc")
    return replace(make_recipe(config, ImageShape.square(3, 16)), **{"latent_dim": 8, **changes})


class Bench:
    """A trainer on random 16 px images. Biases and noise strengths start away from 0, so that every term counts."""

    def __init__(self, recipe, shares=None, micro_batch=None, process_group=None, *, classes=0, side=16, **compute):
        self.recipe, self.process_group, self.side = recipe, process_group or ProcessGroup(), side
        self.device, shares = compute.get("device", CPU), shares or [recipe.batch]
        shape = ImageShape.square(3, side)
        networks, generator = new_networks(recipe, shape, classes), torch.Generator().manual_seed(1)
        for name, parameter in [*networks.G.named_parameters(), *networks.D.named_parameters()]:
            if name.endswith(("bias", "noise_strength")):
                parameter.data += 0.1 * torch.randn(parameter.shape, generator=generator)
        self._own = consecutive(shares)[self.process_group.rank]
        self.trainer = build_trainer(
            recipe,
            shape,
            LabelTable(np.arange(100) % classes, classes) if classes else LabelTable.empty(100),
            device=self.device,
            dtype=compute.get("dtype", torch.float64),
            numerics=compute.get("numerics", Numerics()),
            start=networks,
            process_group=self.process_group,
            shares=shares,
            fakes=compute.get("fakes"),
            micro_batch=compute.get("batch_sizes") or micro_batch,
        )
        self.state = self.trainer.state

    def reals(self):
        random = np.random.default_rng(self.state.step)
        pixels = torch.from_numpy(random.integers(0, 256, (self.recipe.batch, 3, self.side, self.side), np.uint8))
        return Reals(
            pixels[self._own.start : self._own.stop].to(self.device), random.integers(0, 100, self.recipe.batch)
        )

    def gradients(self):
        """Each phase's gradient, with the sums that ride behind it. Nothing is updated."""
        found = {}
        for phase in self.trainer.phases:
            values, sums, wait, _ = self.trainer.compute_gradient(phase, self.reals())
            wait()
            found[phase.name] = values
            found[f"{phase.name} sums"] = sums.values
        return found

    def run(self, steps):
        for _ in range(steps):
            self.trainer.step(self.reals())
        self.trainer.flush()
        return self.state
