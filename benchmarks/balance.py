"""Times `--balance speed` on two simulated GPUs with speeds 1 and 0.33, and how long planning takes."""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import click

from benchmarks.workloads import sec_per_kimg
from dnnlib.terminal import text_table
from training.config.run_config import RunConfig
from training.launch.nodes import Nodes
from training.planning.planner import Planner
from training.runs.preparation import find_inputs

# A micro-batch's fixed cost, which the slow card pays three times, is a large part of a small batch on the CPU.
_MODEL = "--resolution 32 --cbase 1024 --cmax 64 --batch 128"
_ONE_CYCLE = "--aug fixed --p 0.3 --kimg 0.001"


def _write_rig(path: Path, speeds: list[float]) -> str:
    path.write_text(json.dumps({"cards": [{"name": "Card", "memory_mib": 16384, "speed": speed} for speed in speeds]}))
    return str(path)


def _command_seconds(*arguments: str) -> str:
    def once() -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "gpu_planner", *arguments], check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start

    return f"{sorted(once() for _ in range(5))[2]:.2f}"


def _planning_seconds(cards: int) -> float:
    """Returns the median time of a dry run's planning, once the memory has been counted."""
    config = RunConfig(resolution=1024, batch=4 * cards, rig=f"{cards // 8}xp40,{7 * cards // 8}xp100", dry_run=True)
    inputs = find_inputs(config, Nodes())
    return statistics.median(timeit.repeat(lambda: Planner(inputs, Nodes(), None).place(), number=1, repeat=5))


@click.command(help=__doc__)
@click.option("--rounds", type=click.IntRange(1), default=3, help="Rounds; their median evens out drift.")
@click.option("--model", default=_MODEL, show_default=True, help="Flags for train.py.")
def balance(rounds: int, model: str) -> None:
    with tempfile.TemporaryDirectory(prefix="sg2-balance-") as folder:
        flags = [*model.split(), *_ONE_CYCLE.split(), "--rig", _write_rig(Path(folder, "pair.json"), [1, 0.33])]
        ways = "--gpus all --balance even", "--gpus 0,", "--balance speed"
        runs = [[sec_per_kimg([*flags, *way.split()]) for way in ways] for _ in range(rounds)]
        rows = []
        for way, times in zip(ways, zip(*runs, strict=True), strict=True):
            # Each ratio is taken within one round, so that a drift in the machine's speed cancels out.
            gains = [seconds / run[-1] for seconds, run in zip(times, runs, strict=True)]
            spread = f"{statistics.median(gains):.2f} ({min(gains):.2f} to {max(gains):.2f})"
            rows.append(
                {"Flags": way, "s/kimg": f"{statistics.median(times):.1f}", "Time relative to --balance speed": spread}
            )
        click.echo(text_table(f"On the simulated pair: {model}", rows, words={"Flags"}))

        many = _write_rig(Path(folder, "many.json"), [random.Random(seed).uniform(0.2, 4) for seed in range(1024)])
        commands = {
            "list, 8 cards": ("list", "--rig", "p40,7xp100"),
            "plan, 8 cards": ("plan", "--rig", "p40,7xp100"),
            "plan, 1,024 cards": ("plan", "--rig", many, "--batch", "8192"),
            "plan --balance speed, 1,024 cards": ("plan", "--rig", many, "--batch", "8192", "--balance", "speed"),
        }
        rows = [{"Command": name, "Seconds": _command_seconds(*words)} for name, words in commands.items()]
        click.echo(text_table("\nThe whole process, median of five", rows, words={"Command"}))

    rows = [{"Cards": str(cards), "Seconds": f"{_planning_seconds(cards):.2f}"} for cards in (8, 64, 512)]
    click.echo(text_table("\nPlanning and pricing a run at 1024 px, with a P40 to every seven P100s", rows))
