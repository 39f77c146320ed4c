"""Times train.py on one CPU thread against another checkout's, in alternating runs."""

import statistics
from pathlib import Path

import click

from benchmarks.workloads import SIZES, sec_per_kimg, workload_flags
from dnnlib.version import SOURCE_ROOT
from training.inputs import CYCLE_STEPS


@click.command(help=__doc__)
@click.argument("checkout", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--resolution", type=click.Choice(["32", "128"]), default="128")
@click.option("--rounds", type=click.IntRange(1), default=3)
def versus(checkout: Path, resolution: str, rounds: int) -> None:
    side = int(resolution)
    flags = [*workload_flags(side), "--kimg", str(CYCLE_STEPS * SIZES[side][2] / 1000)]
    ratios = []
    for _ in range(rounds):
        theirs, ours = (sec_per_kimg(flags, root=root) for root in (checkout, SOURCE_ROOT))
        ratios.append(theirs / ours)
        click.echo(f"{theirs:.1f} s/kimg there, {ours:.1f} here")
    click.echo(f"{statistics.median(ratios):.2f} times as fast here ({min(ratios):.2f} to {max(ratios):.2f}).")
