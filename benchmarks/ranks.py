"""Two single-thread ranks against one, beside what this CPU gives two processes that never wait for each other."""

import json
import os
import subprocess
import sys
from pathlib import Path

import click

from benchmarks.workloads import SIZES, workload_flags
from dnnlib.tables import text_table


def _sec_per_kimg(*runs: list[str]) -> float:
    """Of the slowest of those runs, made at the same time."""
    command = [sys.executable, str(Path(__file__).parents[1] / "train.py"), "--benchmark", "--json", "--workers", "1"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "0,1"}
    processes = [
        subprocess.Popen([*command, *flags], env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        for flags in runs
    ]
    outputs = [process.communicate() for process in processes]
    if any(process.returncode for process in processes):
        raise click.ClickException("".join(errors for _, errors in outputs))
    return max(json.loads(report)["sec_per_kimg"]["median"] for report, _ in outputs)


@click.command(help=__doc__)
@click.option("--resolution", type=click.Choice(list(map(str, SIZES))), default="128")
def ranks(resolution: str) -> None:
    flags = [*workload_flags(int(resolution)), "--rig", "2xp100"]
    alone = [*flags, "--gpus", "1"]
    times = {
        "One rank": _sec_per_kimg(alone),
        "Two ranks": _sec_per_kimg(flags),
        "Two separate runs": _sec_per_kimg(alone, alone) / 2,
    }
    rows = [
        {"Processes": name, "s/kimg": f"{seconds:.1f}", "Speed": f"{times['One rank'] / seconds:.2f}"}
        for name, seconds in times.items()
    ]
    click.echo(text_table(f"{resolution} px on the CPU", rows, words={"Processes"}))
