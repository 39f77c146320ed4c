"""Trains on the sample with eight seeds, and scores G_ema as NVIDIA's trainer was scored.

It needs matplotlib and scipy.
"""

import importlib.util
import statistics
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import click
import numpy as np
import torch
from PIL import Image

from dnnlib.terminal import text_table
from dnnlib.version import SOURCE_ROOT
from metrics.scores import Array, FeatureMoments, frechet_distance
from training.data.dataset import SAMPLE, open_dataset
from training.networks.numerics import Numerics
from training.snapshots.reader import load_file
from training.worker.grids import generate

# A curve has the score at each kimg.
Curve = dict[int, float]

_RECIPE = "--cfg auto --batch 32 --cbase 512 --cmax 32 --gamma 0.5 --fp32 1 --kimg 60 --snap 1"
_SEEDS = range(8)
# These scores were recorded from NVlabs/stylegan2-ada-pytorch with the same recipe, for three seeds.
_UPSTREAM = {20: (33.1, 32.1, 29.5), 40: (13.9, 9.9, 10.1), 60: (9.8, 6.5, 8.5)}
_CONFIDENCE = 0.95
_FAKES = 2000
_MICRO_BATCH = 100
_ROWS = 4
_COLUMNS = 16
_ZOOM = 2


class _Estimate(NamedTuple):
    """A value with its confidence interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.1f} ({self.low:.1f} to {self.high:.1f})"


@click.command(help=__doc__)
@click.option("--outdir", type=Path, default="training-runs/learning", show_default=True, help="Runs there continue.")
@click.option("--pictures", type=Path, help="Where to write learning.svg and samples.png; --outdir by default.")
def learning(outdir: Path, pictures: Path | None) -> None:
    if not all(map(importlib.util.find_spec, ("matplotlib", "scipy"))):
        raise click.ClickException(f"This needs two more libraries: {sys.executable} -m pip install matplotlib scipy")
    dataset = open_dataset(SAMPLE)
    reals = pixel_moments(torch.from_numpy(dataset.read(range(len(dataset)))) / 127.5 - 1)
    snapshots = {seed: _train(seed, outdir / f"seed{seed}") for seed in _SEEDS}
    curves = {
        seed: {kimg: pixel_score(path, reals) for kimg, path in paths.items()} for seed, paths in snapshots.items()
    }
    scores = {kimg: [curve[kimg] for curve in curves.values()] for kimg in _UPSTREAM}

    rows = [
        {
            "kimg": kimg,
            "Each seed": ", ".join(f"{score:.1f}" for score in scores[kimg]),
            "Mean here": str(_mean(scores[kimg])),
            "NVIDIA's mean": str(_mean(theirs)),
            "Difference": str(_difference(scores[kimg], theirs)),
        }
        for kimg, theirs in _UPSTREAM.items()
    ]
    click.echo(text_table(f"Frechet distance of 16x16 pixels, with {_CONFIDENCE:.0%} confidence intervals", rows))

    end = max(_UPSTREAM)
    pictures = pictures or outdir
    # Of the two runs in the middle, this is the worse.
    middle = sorted(curves, key=lambda seed: curves[seed][end])[len(curves) // 2]
    pictures.mkdir(parents=True, exist_ok=True)
    _plot(curves, pictures / "learning.svg")
    _save_samples(snapshots[middle][end], pictures / "samples.png")
    click.echo(f"The curves, and samples of seed {middle}, are in {pictures}.")
    if not _difference(scores[end], _UPSTREAM[end]).low <= 0:
        raise click.ClickException(f"At {end} kimg the mean is worse than NVIDIA's, by more than chance explains.")
    # A run that has failed altogether widens the interval so much that it would pass the test above.
    early = min(_UPSTREAM)
    if not all(score < min(_UPSTREAM[early]) for score in scores[end]):
        raise click.ClickException(f"At {end} kimg a run is still no better than NVIDIA's best at {early} kimg.")


def _train(seed: int, outdir: Path) -> dict[int, Path]:
    """Trains one seed, or continues its run, and returns the snapshots by their kimg."""
    flags = [*_RECIPE.split(), "--seed", str(seed), "--outdir", str(outdir)]
    flags += ["--resume", "latest"] if any(outdir.glob("*/training-state-*")) else []
    if subprocess.call([sys.executable, str(SOURCE_ROOT / "train.py"), *flags], stdout=sys.stderr):
        raise click.ClickException(f"The run with seed {seed} did not finish.")
    return {int(path.stem[-6:]): path for path in sorted(outdir.glob(f"*/network-snapshot-{'[0-9]' * 6}.pkl"))}


def pixel_score(snapshot: Path, reals: Array) -> float:
    G = load_file(snapshot)["G_ema"]
    torch.manual_seed(0)
    with torch.no_grad():
        fakes = torch.cat([G(z, None, noise_mode="random") for z in torch.randn(_FAKES, G.z_dim).split(_MICRO_BATCH)])
    return frechet_distance(reals, pixel_moments(fakes.clamp(-1, 1)))


def pixel_moments(images: torch.Tensor) -> Array:
    moments = FeatureMoments()
    moments.add(torch.nn.functional.adaptive_avg_pool2d(images, 16).flatten(1))
    return moments.sums()


def _mean(scores: Sequence[float]) -> _Estimate:
    """Returns the mean with Student's interval."""
    from scipy import stats

    return _Estimate(statistics.mean(scores), *stats.ttest_1samp(scores, 0).confidence_interval(_CONFIDENCE))


def _difference(ours: Sequence[float], theirs: Sequence[float]) -> _Estimate:
    """Returns the difference of the means with Welch's interval, which does not assume that the spreads are equal."""
    from scipy import stats

    interval = stats.ttest_ind(ours, theirs, equal_var=False).confidence_interval(_CONFIDENCE)
    return _Estimate(statistics.mean(ours) - statistics.mean(theirs), *interval)


def _plot(curves: dict[int, Curve], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="kimg", ylabel="Frechet distance", yscale="log")
    for seed, curve in curves.items():
        label = None if seed else f"Here, each of {len(curves)} seeds"
        axes.plot(*zip(*curve.items(), strict=True), color="tab:blue", alpha=0.35, linewidth=0.8, label=label)
    kimgs = list(curves[0])
    means = [statistics.mean(curve[kimg] for curve in curves.values()) for kimg in kimgs]
    axes.plot(kimgs, means, color="tab:blue", linewidth=2, label="Their mean")
    points = [(kimg, score) for kimg, scores in _UPSTREAM.items() for score in scores]
    axes.scatter(*zip(*points, strict=True), marker="x", color="black", zorder=3, label="NVIDIA's trainer, 3 seeds")
    ticks = [5, 10, 20, 50, 100, 200]
    axes.set_yticks(ticks, [str(tick) for tick in ticks])
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    # These settings keep the file small, and the same from one run to the next.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _save_samples(snapshot: Path, path: Path) -> None:
    """Saves a sample grid of generate.py's first seeds, neither selected nor truncated."""
    G = load_file(snapshot)["G_ema"]
    z = np.concatenate([np.random.RandomState(seed).randn(1, G.z_dim) for seed in range(_ROWS * _COLUMNS)])
    cells = generate(G, torch.from_numpy(z).float(), torch.zeros(len(z), 0), Numerics())[:, 0].numpy()
    image_grid = np.block([list(row) for row in np.split(cells, _ROWS)])
    Image.fromarray(image_grid.repeat(_ZOOM, 0).repeat(_ZOOM, 1)).save(path, optimize=True)
