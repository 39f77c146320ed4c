"""Trains on the sample with five seeds, at batch 64 throughout and with schedules that double up to it from 8.

It shows the scores, and the time to a given score at this CPU's speed and at the estimated speeds of two rigs.
"""

import json
import math
import statistics
import subprocess
import sys
from pathlib import Path

import click
import torch

from benchmarks.learning import pixel_moments, pixel_score
from dnnlib.terminal import text_table
from dnnlib.version import SOURCE_ROOT
from metrics.scores import Array
from training.config.derivation import base_recipe
from training.data.dataset import SAMPLE, open_dataset
from training.rundir.points import snapshots_of

# A schedule lists each batch with the kimg at which it ends.
Schedule = list[tuple[int, int]]

_DATA = [f"--data={SAMPLE}", "--resolution=16"]
_RECIPE = [*_DATA, *"--cfg auto --cbase 256 --cmax 32 --z-dim 64 --w-dim 64 --fp32 1".split()]  # noqa: SIM905
_BATCHES = (8, 16, 32, 64)
_KIMG = 160
_SEEDS = range(5)
# Each batch but the last is held for so many steps.
_HOLDS = (0, 500, 2000)
_SCORED_KIMG = (4, 8, 12, 16, 24, 32, 40, 48, 60, 80, 100, 120, 140, 160)
_SHOWN_KIMG = (24, 60, 160)
_GOAL = 12
_RIGS = ("p100", "8xp100")


@click.command(help=__doc__)
@click.option("--outdir", type=Path, default="training-runs/batch-start", show_default=True, help="Keeps the runs.")
def batch_start(outdir: Path) -> None:
    dataset = open_dataset(SAMPLE, resolution=16)
    reals = pixel_moments(torch.from_numpy(dataset.read(range(len(dataset)))) / 127.5 - 1)
    speeds = {"CPU": _timed_speeds(), **{rig: _estimated_speeds(rig) for rig in _RIGS}}
    rows = []
    for hold in _HOLDS:
        schedule = _schedule(hold)
        curves = [_curve(_train(outdir / f"hold{hold}-seed{seed}", seed, schedule), reals) for seed in _SEEDS]
        reached = [_kimg_to_goal(curve) for curve in curves]
        seconds = {name: [_seconds(kimg, schedule, speed) for kimg in reached] for name, speed in speeds.items()}
        rows.append(
            {
                "Steps at each batch": hold,
                **{f"At {kimg} kimg": _spread([curve[kimg] for curve in curves], 1) for kimg in _SHOWN_KIMG},
                f"kimg to {_GOAL}": _spread(reached, 0),
                **{f"Seconds, {name}": _spread(each, 0) for name, each in seconds.items()},
            }
        )
    click.echo(text_table("The median of the seeds, with their range. The rigs' times are estimated", rows))
    rows = [
        {"s/kimg at batch": name, **{str(n): f"{s:.2f}" for n, s in speed.items()}} for name, speed in speeds.items()
    ]
    click.echo(text_table("Speeds", rows))


def _schedule(hold: int) -> Schedule:
    # The batches double, so the earlier ones add up to the present one less the first.
    return [
        *((batch, hold * (2 * batch - _BATCHES[0]) // 1000) for batch in _BATCHES[:-1] if hold),
        (_BATCHES[-1], _KIMG),
    ]


def _train(folder: Path, seed: int, schedule: Schedule) -> Path:
    """Trains stage by stage, which is what --batch-start does, but with any schedule."""
    shape = open_dataset(SAMPLE, resolution=16, subset=1).shape
    for batch, kimg in schedule:
        if not folder.exists() or max(snapshots_of(folder)) < kimg:
            auto = base_recipe("auto", shape, batch)
            stage = [f"--batch={batch}", f"--gamma={auto.gamma}", f"--ema-kimg={auto.ema_kimg}", f"--kimg={kimg}"]
            place = [f"--outdir={folder.parent}", f"--name={folder.name}", "--snap=1", "--metrics=none"]
            print(_train_py(*_RECIPE, *stage, *place, f"--seed={seed}"), file=sys.stderr)
    return folder


def _curve(folder: Path, reals: Array) -> dict[int, float]:
    snapshots = snapshots_of(folder)
    return {at: pixel_score(snapshots[min(snapshots, key=lambda kimg: abs(kimg - at))], reals) for at in _SCORED_KIMG}


def _kimg_to_goal(curve: dict[int, float]) -> float:
    """Returns where the curve, drawn with straight lines, first reaches the goal."""
    for (start, before), (end, after) in zip(curve.items(), list(curve.items())[1:], strict=False):
        if after <= _GOAL:
            return start + (end - start) * max(before - _GOAL, 0) / max(before - after, 1e-9)
    return math.inf


def _seconds(kimg: float, schedule: Schedule, speed: dict[int, float]) -> float:
    starts = [0, *(end for _, end in schedule[:-1])]
    ends = [*starts[1:], math.inf]
    spans = (max(min(kimg, end) - start, 0) for start, end in zip(starts, ends, strict=True))
    return sum(span * speed[batch] for span, (batch, _) in zip(spans, schedule, strict=True))


def _timed_speeds() -> dict[int, float]:
    timings = {
        batch: _train_py(*_RECIPE, f"--batch={batch}", "--kimg=4", "--benchmark", "--json") for batch in _BATCHES
    }
    return {batch: json.loads(text)["sec_per_kimg"]["median"] for batch, text in timings.items()}


def _estimated_speeds(rig: str) -> dict[int, float]:
    """Returns the speeds at 256 px. They show what the same gain in kimg would be worth there."""
    import training

    plans = {batch: training.plan(rig=rig, gpus="all", resolution=256, batch=batch) for batch in _BATCHES}
    return {batch: plan.estimate.price.sec_per_kimg for batch, plan in plans.items() if plan.estimate}


def _spread(values: list[float], digits: int) -> str:
    return f"{statistics.median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def _train_py(*flags: str) -> str:
    return subprocess.check_output([sys.executable, str(SOURCE_ROOT / "train.py"), *flags], text=True)
