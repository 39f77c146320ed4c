"""Follows a tiny run of one step a tick, to show whether its ticks or its processes grow as the run gets long."""

import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

import click
import psutil

from dnnlib.terminal import text_table
from dnnlib.version import SOURCE_ROOT

_BATCH = 4
_FLAGS = f"--cfg auto --resolution 8 --cbase 32 --cmax 4 --batch {_BATCH} --tick 0.001 --gpus cpu --workers 1".split()


class _Reading(NamedTuple):
    """The time, the CPU time of all the run's processes, and the memory of the launcher, the rank and the loader."""

    wall: float
    cpu: float
    mib: list[float]


@click.command("long-run", help=__doc__)
@click.option("--ticks", type=click.IntRange(100), default=10_000)
@click.option("--snap", type=click.IntRange(1), default=50)
def long_run(ticks: int, snap: int) -> None:
    window = ticks // 20
    ends = ticks // 10, ticks // 2, ticks
    readings = {}
    with tempfile.TemporaryDirectory() as outdir:
        flags = [*_FLAGS, "--snap", str(snap), "--kimg", str((ticks + window) * _BATCH / 1000), "--outdir", outdir]
        with psutil.Popen([sys.executable, SOURCE_ROOT / "train.py", *flags], stdout=subprocess.PIPE, text=True) as run:
            for line in run.stdout:
                if line.startswith("tick ") and {(tick := int(line.split()[1])), tick + window} & set(ends):
                    family = [run, *run.children(recursive=True)]
                    cpu = sum(sum(process.cpu_times()[:2]) for process in family)
                    readings[tick] = _Reading(
                        time.monotonic(), cpu, [each.memory_info().rss / 2**20 for each in family]
                    )
                    if tick == ticks:
                        run.terminate()
    rows = [
        {
            "Tick": f"{end:,}",
            "ms": f"{1000 * (readings[end].wall - readings[end - window].wall) / window:.1f}",
            "CPU ms": f"{1000 * (readings[end].cpu - readings[end - window].cpu) / window:.1f}",
            **{name: f"{mib:.1f}" for name, mib in zip(("Launcher", "Rank", "Loader"), readings[end].mib, strict=True)},
        }
        for end in ends
    ]
    click.echo(text_table(f"The mean of the {window} ticks before, with their snapshots, and MiB resident", rows))
