"""The models that are timed."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import click

from dnnlib.version import SOURCE_ROOT
from training.config.derivation import make_recipe
from training.config.recipe import Recipe
from training.config.run_config import RunConfig
from training.config.sizes import ImageShape

# Each resolution has its (--cbase, --cmax, --batch). The first two are small enough for the CPU.
SIZES = {32: (1024, 64, 32), 128: (4096, 128, 8), 256: (16384, 512, 8), 512: (32768, 512, 8), 1024: (32768, 512, 4)}
_AUGMENT_P = 0.3


def workload(resolution: int) -> Recipe:
    cbase, cmax, batch = SIZES[resolution]
    return make_recipe(
        RunConfig(batch=batch, cbase=cbase, cmax=cmax, aug="fixed", p=_AUGMENT_P), ImageShape.square(3, resolution)
    )


def workload_flags(resolution: int) -> list[str]:
    """Returns the flags that make train.py use the recipe of `workload`."""
    cbase, cmax, batch = SIZES[resolution]
    return (
        f"--resolution {resolution} --cbase {cbase} --cmax {cmax} --batch {batch} --aug fixed --p {_AUGMENT_P}".split()
    )


def sec_per_kimg(*runs: list[str], root: Path = SOURCE_ROOT) -> float:
    """Returns the s/kimg of the slowest of `benchmark_reports`."""
    return max(report["sec_per_kimg"]["median"] for report in benchmark_reports(*runs, root=root))


def benchmark_reports(*runs: list[str], root: Path = SOURCE_ROOT) -> list[dict[str, Any]]:
    """Benchmarks train.py with each list of flags at once, one thread a rank."""
    command = [sys.executable, str(root / "train.py"), "--benchmark", "--json", "--workers", "1"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "0,1"}
    processes = [
        subprocess.Popen([*command, *flags], env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        for flags in runs
    ]
    outputs = [process.communicate() for process in processes]
    if any(process.returncode for process in processes):
        raise click.ClickException("".join(errors for _, errors in outputs))
    return [json.loads(report) for report, _ in outputs]


def shares_by_pass(ranks: list[dict[str, Any]]) -> dict[str, str]:
    """Returns a table's cells for the ranks of a plan's JSON."""
    rows = [{"Reals": rank["batch"], **rank["fakes"]} for rank in ranks]
    return {name: "/".join(str(row[name]) for row in rows) for name in rows[0]}
