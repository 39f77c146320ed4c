"""Times the default against `--balance-fakes 0`, and compares that with what the planner's simulator has predicted.

Two CPU ranks do real work: one stands for a 24 GiB card at half speed, and the other for a 16 GiB card.
"""

import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import click

from benchmarks.workloads import benchmark_reports, shares_by_pass
from dnnlib.terminal import text_table

_MODEL = "--resolution 64 --cbase 2048 --cmax 64 --batch 32"
_ONE_CYCLE = "--aug fixed --p 0.3 --kimg 0.001"
_CARDS = [{"name": "Large", "memory_mib": 24576, "speed": 0.5}, {"name": "Fast", "memory_mib": 16384, "speed": 1}]


@click.command(help=__doc__)
@click.option("--rounds", type=click.IntRange(1), default=3, help="Rounds; their median evens out drift.")
@click.option("--model", default=_MODEL, show_default=True, help="Flags for train.py.")
def fakes(rounds: int, model: str) -> None:
    ways = {"The default": [], "--balance-fakes 0": ["--balance-fakes", "0"]}
    with tempfile.TemporaryDirectory(prefix="sg2-fakes-") as folder:
        rig = Path(folder, "pair.json")
        rig.write_text(json.dumps({"cards": _CARDS}))
        flags = [*model.split(), *_ONE_CYCLE.split(), "--rig", str(rig)]
        runs = [[benchmark_reports([*flags, *more])[0] for more in ways.values()] for _ in range(rounds)]

    rows = [
        {
            "Flags": way,
            **shares_by_pass(reports[0]["ranks"]),
            "s/kimg": f"{statistics.median(map(_seconds, reports)):.1f}",
        }
        for way, reports in zip(ways, zip(*runs, strict=True), strict=True)
    ]
    # Each ratio is taken within one round, so that a drift in the machine's speed cancels out.
    gains = [_seconds(tied) / _seconds(free) for free, tied in runs]
    gain = statistics.median(gains)
    free, tied = (report["estimate"]["sec_per_kimg"] for report in runs[0])
    notes = [
        f"The default is {gain:.2f} times as fast ({min(gains):.2f} to {max(gains):.2f}).",
        f"The simulator predicts {tied / free:.2f}, which is {tied / free / gain - 1:+.0%} off.",
    ]
    click.echo(text_table(f"On the simulated pair: {model}", rows, notes, words={"Flags"}))


def _seconds(report: dict[str, Any]) -> float:
    return report["sec_per_kimg"]["median"]
