"""Measures the loader on 1024 px PNGs: its speed, what it costs rank 0, and its memory over a run and a dataset."""

import functools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import click
import numpy as np
import psutil
import torch
import torch.multiprocessing
from PIL import Image
from torch.multiprocessing.spawn import start_processes

from dnnlib.terminal import text_table
from torch_utils.collectives import ProcessGroup
from training.config.derivation import make_recipe
from training.config.run_config import RunConfig
from training.data.dataset import open_dataset
from training.data.loader import Loader, batch_indices
from training.launch.rank import ALLOCATOR_SETTINGS
from training.worker.feed import Feed

_SIDE = 1024
_BATCH = 4
_DISTINCT_IMAGES = 20
_RANKS = 8
_FED_STEPS = 30


def _make_dataset(folder: Path, count: int) -> Path:
    """Writes smooth pictures with some grain, which compress about as photographs do. Most files link to a few."""
    folder.mkdir()
    random = np.random.default_rng(0)
    for place in range(count):
        if place >= _DISTINCT_IMAGES:
            os.link(folder / f"{place % _DISTINCT_IMAGES}.png", folder / f"{place}.png")
            continue
        smooth = Image.fromarray(random.integers(0, 248, (32, 32, 3), np.uint8)).resize((_SIDE, _SIDE))
        grain = random.integers(0, 8, (_SIDE, _SIDE, 3), np.uint8)
        Image.fromarray(np.minimum(np.asarray(smooth), 247) + grain).save(folder / f"{place}.png")
    return folder


def _batches(folder: Path, workers: int, steps: int) -> Iterator[object]:
    dataset = open_dataset(folder)
    indices = functools.partial(batch_indices, 0, batch=_BATCH, dataset_size=len(dataset))
    with closing(Loader(dataset, workers)) as pool:
        loading = pool.load(map(indices, range(steps)), _BATCH)
        for _ in range(steps):
            yield loading.wait_for_next()


def _images_per_second(folder: Path, workers: int) -> float:
    times = [time.perf_counter() for _ in _batches(folder, workers, 70)]
    return 50 * _BATCH / (times[60] - times[10])


def _memory_mib(folder: Path, steps: int) -> list[float]:
    """Returns the largest resident size of this process and its workers together, in each quarter of the steps."""
    this = psutil.Process()
    sizes = []
    for _ in _batches(folder, 3, steps):
        sizes.append(sum(process.memory_info().rss for process in (this, *this.children())) / 2**20)
    return [float(part.max()) for part in np.array_split(np.array(sizes), 4)]


def _feed(rank: int, folder: Path, results: "multiprocessing.SimpleQueue[float]") -> None:
    """Takes batches as one of eight ranks. Rank 0 reports the CPU milliseconds that all its threads spend on one."""
    dataset = open_dataset(folder)
    pool = Loader(dataset, _RANKS) if rank == 0 else None
    torch.set_num_threads(1)
    store = torch.distributed.FileStore(f"{folder}.meeting", _RANKS)  # type: ignore[attr-defined, unused-ignore]
    group = ProcessGroup.join(rank, _RANKS, store, None)
    recipe = make_recipe(RunConfig(batch=_RANKS * _BATCH), dataset.shape)
    feed = Feed(dataset, recipe, [_BATCH] * _RANKS, range(_RANKS), pool, group, torch.device("cpu"))
    times = []
    for _ in range(_FED_STEPS):
        feed.take()
        times.append(time.process_time())
    feed.finish_transfers()
    group.leave()
    if pool:
        pool.close()
        results.put(1000 * float(np.mean(np.diff(times)[_FED_STEPS // 3 :])))


def _rank_0_milliseconds(folder: Path) -> float:
    os.environ.update(ALLOCATOR_SETTINGS)
    context = multiprocessing.get_context("spawn")
    results = context.SimpleQueue()
    start_processes(_feed, (folder, results), _RANKS)
    return results.get()


@click.command(help=__doc__)
@click.option("--steps", type=click.IntRange(4), default=2000)
def loader(steps: int) -> None:
    with tempfile.TemporaryDirectory(prefix="sg2-loader-") as folder:
        small, large = (_make_dataset(Path(folder, str(count)), count) for count in (1000, 10000))
        speeds = [{"Workers": n, "Images/s": f"{_images_per_second(small, n):.0f}"} for n in (1, 2, 4)]
        click.echo(text_table(f"Speed, on {os.cpu_count()} cores", speeds))
        click.echo(
            f"\nRank 0 of {_RANKS} spends {_rank_0_milliseconds(small):.1f} ms of CPU on a batch of {_RANKS * _BATCH}."
        )
        sizes = [
            {"Images": path.name, **{f"Quarter {n}": f"{mib:.0f}" for n, mib in enumerate(_memory_mib(path, steps), 1)}}
            for path in (small, large)
        ]
        click.echo(text_table(f"\nMiB with 3 workers, over {steps:,} steps of {_BATCH} images", sizes))
