"""Measures how far rounding moves the losses of tiny runs, and how far real faults do. It needs no card.

The limits by which --reproduce tells the two apart rest on these figures.
"""

import itertools
from collections import defaultdict
from contextlib import nullcontext
from dataclasses import dataclass, replace

import click
import numpy as np
import torch

from dnnlib.terminal import text_table
from torch_utils.kernels.dispatch import using
from training.config.derivation import make_recipe
from training.config.run_config import RunConfig
from training.data.dataset import SAMPLE, Dataset, open_dataset
from training.engine.losses import Reals
from training.engine.trainer import build_trainer
from training.networks.numerics import Numerics
from training.rundir.codec import Json
from training.runs.comparison import loss_gap
from training.runs.verdict import LIMITS

_CPU = torch.device("cpu")
_HALVES = {"fp64": None, "fp32": None, "fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class _Change:
    """How the second run of a pair differs from the first."""

    micro_batch: int | None = None
    threads: int = 1
    kernels: bool = True
    layout: torch.memory_format = torch.contiguous_format
    seed_offset: int = 0
    gamma_factor: float = 1
    rate_factor: float = 1
    swaps_an_image: bool = False


_ROUNDINGS = (
    _Change(micro_batch=3),
    _Change(threads=2),
    _Change(kernels=False),
    _Change(layout=torch.channels_last),
)
_FAULTS = {
    "Another seed": _Change(seed_offset=1000),
    "Twice the gamma": _Change(gamma_factor=2),
    "Rates 10% up": _Change(rate_factor=1.1),
    "One other image": _Change(swaps_an_image=True),
}


def _ticks(dataset: Dataset, config: RunConfig, steps: int, change: _Change) -> list[Json]:
    """Trains with a tick after each step, and returns the losses as stats.jsonl would have them."""
    recipe = make_recipe(config, dataset.shape)
    recipe = replace(
        recipe,
        seed=recipe.seed + change.seed_offset,
        gamma=recipe.gamma * change.gamma_factor,
        g_lr=recipe.g_lr * change.rate_factor,
        d_lr=recipe.d_lr * change.rate_factor,
    )
    torch.set_num_threads(change.threads)
    random = np.random.default_rng(recipe.seed)
    ticks = []
    with nullcontext() if change.kernels else using(None, _CPU):
        trainer = build_trainer(
            recipe,
            dataset.shape,
            dataset.labels,
            device=_CPU,
            numerics=Numerics(_HALVES[str(config.precision)], change.layout, change.layout),
            dtype=torch.float64 if config.precision == "fp64" else torch.float32,
            micro_batch=change.micro_batch,
        )
        for _ in range(steps):
            indices = random.integers(1, len(dataset), recipe.batch)
            indices[0] -= change.swaps_an_image
            trainer.step(Reals(torch.from_numpy(dataset.read(indices.tolist())), indices))
            trainer.flush()
            ticks.append({name: moments.summary() for name, moments in trainer.statistics.take().items()})
    return ticks


@click.command(help=__doc__)
@click.option("--precision", "precisions", type=click.Choice(list(_HALVES)), multiple=True, default=list(_HALVES))
@click.option("--seeds", type=click.IntRange(1), default=10, show_default=True)
@click.option("--steps", type=click.IntRange(1), default=1, show_default=True)
@click.option("--resolution", type=click.Choice([16, 32, 64]), default=16, show_default=True)
@click.option("--channels", type=click.IntRange(1, 512), default=16, show_default=True)
def rounding(precisions: tuple[str, ...], seeds: int, steps: int, resolution: int, channels: int) -> None:
    dataset = open_dataset(SAMPLE, resolution=resolution)
    rows = []
    for precision in precisions:
        # For each kind of change, this has a list for each pair of runs, with the gap after each step.
        pairs = defaultdict(list)
        for seed in range(seeds):
            config = RunConfig(cfg="auto", batch=8, cbase=resolution * channels, cmax=channels, seed=seed)
            config = replace(config, precision=precision)
            first = _ticks(dataset, config, steps, _Change())
            for name, change in [*(("Rounding", change) for change in _ROUNDINGS), *_FAULTS.items()]:
                second = _ticks(dataset, config, steps if name == "Rounding" else 1, change)
                pairs[name].append(list(map(loss_gap, first, second)))
        rounded = pairs.pop("Rounding")
        floor = LIMITS[precision].rounding
        growth = (after / max(before, floor) for gaps in rounded for before, after in itertools.pairwise(gaps))
        row = {"Precision": precision, "Rounding": f"{max(gaps[0] for gaps in rounded):.1e}"}
        row |= {name: f"{min(gaps[0] for gaps in some):.1e}" for name, some in pairs.items()}
        if steps > 1:
            row |= {"Last step": f"{max(gaps[-1] for gaps in rounded):.1e}", "Growth": f"{max(growth):.2g}"}
        rows.append(row)
    title = "The gap in the first step: the largest that rounding made, and the smallest that each fault made"
    notes = ["Growth is the most that a step multiplied a gap by, taking any gap below the limit to be at the limit."]
    click.echo(text_table(title, rows, notes if steps > 1 else (), words={"Precision"}))
