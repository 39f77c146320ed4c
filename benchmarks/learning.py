"""Trains on the sample with three seeds, and scores G_ema as NVIDIA's trainer was scored. Needs matplotlib."""

import importlib.util
import statistics
import subprocess
import sys
from pathlib import Path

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
# These are the further flags for each seed. The last trains on an uneven rig, which must learn just as well.
_RIGS = {0: "", 1: "", 2: "--rig p40,p100 --gpus all --batch-gpu 11 --balance-fakes 0"}
# These scores were recorded from NVlabs/stylegan2-ada-pytorch with the same recipe, for three seeds.
_UPSTREAM = {20: (33.1, 32.1, 29.5), 40: (13.9, 9.9, 10.1), 60: (9.8, 6.5, 8.5)}
_MAX_FINAL_MEDIAN = 10
_FAKES = 2000
_MICRO_BATCH = 100
_ROWS = 4
_COLUMNS = 16
_ZOOM = 2


@click.command(help=__doc__)
@click.option("--outdir", type=Path, default="training-runs/learning", show_default=True, help="Runs there continue.")
@click.option("--pictures", type=Path, help="Where to write learning.svg and samples.png; --outdir by default.")
def learning(outdir: Path, pictures: Path | None) -> None:
    if not importlib.util.find_spec("matplotlib"):
        raise click.ClickException(f"The curves need matplotlib: {sys.executable} -m pip install matplotlib")
    dataset = open_dataset(SAMPLE)
    reals = _pixel_moments(torch.from_numpy(dataset.read(range(len(dataset)))) / 127.5 - 1)
    snapshots = {seed: _train(seed, outdir / f"seed{seed}") for seed in _RIGS}
    curves = {seed: {kimg: _score(path, reals) for kimg, path in paths.items()} for seed, paths in snapshots.items()}

    rows = [
        {"kimg": kimg, "Here": _with_median([curve[kimg] for curve in curves.values()]), "NVIDIA": _with_median(theirs)}
        for kimg, theirs in ((kimg, list(scores)) for kimg, scores in _UPSTREAM.items())
    ]
    click.echo(text_table("Frechet distance of 16x16 pixels: each seed (median)", rows))

    end = max(_UPSTREAM)
    pictures = pictures or outdir
    middle = sorted(curves, key=lambda seed: curves[seed][end])[len(curves) // 2]
    pictures.mkdir(parents=True, exist_ok=True)
    _plot(curves, pictures / "learning.svg")
    _save_samples(snapshots[middle][end], pictures / "samples.png")
    click.echo(f"The curves, and samples of seed {middle}, are in {pictures}.")
    if curves[middle][end] > _MAX_FINAL_MEDIAN:
        raise click.ClickException(f"The median at {end} kimg is above {_MAX_FINAL_MEDIAN}.")


def _train(seed: int, outdir: Path) -> dict[int, Path]:
    """Trains one seed, or continues its run, and returns the snapshots by their kimg."""
    flags = [*_RECIPE.split(), *_RIGS[seed].split(), "--seed", str(seed), "--outdir", str(outdir)]
    flags += ["--resume", "latest"] if any(outdir.glob("*/training-state-*")) else []
    if subprocess.call([sys.executable, str(SOURCE_ROOT / "train.py"), *flags], stdout=sys.stderr):
        raise click.ClickException(f"The run with seed {seed} did not finish.")
    return {int(path.stem[-6:]): path for path in sorted(outdir.glob("*/network-snapshot-*.pkl"))}


def _score(snapshot: Path, reals: Array) -> float:
    G = load_file(snapshot)["G_ema"]
    torch.manual_seed(0)
    with torch.no_grad():
        fakes = torch.cat([G(z, None, noise_mode="random") for z in torch.randn(_FAKES, G.z_dim).split(_MICRO_BATCH)])
    return frechet_distance(reals, _pixel_moments(fakes.clamp(-1, 1)))


def _pixel_moments(images: torch.Tensor) -> Array:
    moments = FeatureMoments()
    moments.add(torch.nn.functional.adaptive_avg_pool2d(images, 16).flatten(1))
    return moments.sums()


def _with_median(scores: list[float]) -> str:
    return f"{', '.join(f'{score:.1f}' for score in scores)} ({statistics.median(scores):.1f})"


def _plot(curves: dict[int, Curve], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes = figure.add_subplot(xlabel="kimg", ylabel="Frechet distance", yscale="log")
    for seed, curve in curves.items():
        axes.plot(*zip(*curve.items(), strict=True), label=f"Seed {seed}{', uneven rig' if _RIGS[seed] else ''}")
    points = [(kimg, score) for kimg, scores in _UPSTREAM.items() for score in scores]
    axes.scatter(*zip(*points, strict=True), marker="x", color="black", zorder=3, label="NVIDIA's trainer, three seeds")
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
