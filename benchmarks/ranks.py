"""Times two single-thread ranks against one, and against two separate runs, which never wait for each other."""

import click

from benchmarks.workloads import SIZES, sec_per_kimg, workload_flags
from dnnlib.terminal import text_table


@click.command(help=__doc__)
@click.option("--resolution", type=click.Choice(list(map(str, SIZES))), default="128")
def ranks(resolution: str) -> None:
    flags = [*workload_flags(int(resolution)), "--rig", "2xp100", "--share-gpus"]
    alone = [*flags, "--gpus", "1"]
    times = {
        "One rank": sec_per_kimg(alone),
        "Two ranks": sec_per_kimg(flags),
        "Two separate runs": sec_per_kimg(alone, alone) / 2,
    }
    rows = [
        {"Processes": name, "s/kimg": f"{seconds:.1f}", "Speed": f"{times['One rank'] / seconds:.2f}"}
        for name, seconds in times.items()
    ]
    click.echo(text_table(f"{resolution} px on the CPU", rows, words={"Processes"}))
