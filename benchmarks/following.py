"""Times runs that rebalance while one of two simulated GPUs drops to a third of its speed, and recovers.

The networks are tiny, and each rank sleeps for each sample that its discriminator sees. Real work would not do: two
ranks on one CPU slow each other by more than the differences that are to be measured. The sleeps differ from the
planner's costs for the passes, so this also shows how well it follows a card with a wrong model.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import click

from benchmarks.workloads import shares_by_pass
from dnnlib.terminal import text_table
from dnnlib.version import SOURCE_ROOT
from training.inputs import CYCLE_STEPS
from training.worker.fault_injection import INJECTOR_VARIABLE

_MODEL = "--resolution 8 --cbase 32 --cmax 4 --aug noaug --workers 1 --rig 2xp100"
_BATCH = 64
_SAMPLE_SECONDS = 0.002
_SLOW = 1 / 3
_DROP_STEP = 33
_RECOVERY_STEP = 209
_LAST_STEP = 385
# The shares first change once a new speed has lasted for three cycles. The cycle after a change is not counted, so a
# second change takes four more.
_FIRST_MOVE_STEPS = 3 * CYCLE_STEPS
_SECOND_MOVE_STEPS = 7 * CYCLE_STEPS
# For comparison, fixed splits give the slow card these shares.
_SLOW_SHARES = 14, 16, 18


def _train(folder: Path, steps: int, flags: str, *speeds: tuple[int, float]) -> dict[int, float]:
    """Trains while rank 1 takes each speed from its step on. Returns each tick's s/kimg, by its last step."""
    folder.mkdir()
    faults = {
        INJECTOR_VARIABLE: str(SOURCE_ROOT / "tests/support/faults.py"),
        "FAULTS": ";".join(f"1 {step} throttle {speed}" for step, speed in speeds),
        "SAMPLE_SECONDS": str(_SAMPLE_SECONDS),
        "FAULTS_MET": str(folder),
    }
    length = f"--batch {_BATCH} --kimg {steps * _BATCH / 1000} --tick {CYCLE_STEPS * _BATCH / 1000} --snap 1000"
    command = [sys.executable, str(SOURCE_ROOT / "train.py"), "--outdir", str(folder), "--name", "run"]
    subprocess.run(
        [*command, *f"{_MODEL} {length} {flags}".split()],
        env={**os.environ, **faults, "OMP_NUM_THREADS": "1"},
        stdout=subprocess.DEVNULL,
        check=True,
    )
    ticks = map(json.loads, (folder / "run/stats.jsonl").read_text().splitlines())
    return {round(1000 * t["Progress/kimg"]["mean"] / _BATCH): t["Timing/sec_per_kimg"]["mean"] for t in ticks}


def _mean(ticks: dict[int, float], after: int, until: int) -> float:
    return statistics.fmean(seconds for step, seconds in ticks.items() if after < step <= until)


@click.command(help=__doc__)
def following() -> None:
    ticks = {}
    fixed = {}
    with tempfile.TemporaryDirectory(prefix="sg2-following-") as name:
        for balance in ("vram", "speed"):
            folder = Path(name, balance)
            flags = f"--balance {balance}"
            ticks[flags] = _train(folder, _LAST_STEP, flags, (_DROP_STEP, _SLOW), (_RECOVERY_STEP, 1))
            plans = json.loads((folder / "run/manifest.json").read_text())["plans"]
            rows = [{"From step": plan["step"], **shares_by_pass(plan["plan"]["ranks"])} for plan in plans]
            title = f"With {flags}, while rank 1 is slow from step {_DROP_STEP} to {_RECOVERY_STEP} (simulated)"
            click.echo(f"{text_table(title, rows)}\n")
        for share in _SLOW_SHARES:
            split = f"{_BATCH - share},{share}"
            fixed[split] = _mean(_train(Path(name, split), 33, f"--batch-split {split}", (0, _SLOW)), 1, 33)

    periods = {"Before the drop": (1, _DROP_STEP)}
    for change, step, end in (("drop", _DROP_STEP, _RECOVERY_STEP), ("recovery", _RECOVERY_STEP, _LAST_STEP)):
        first, second = step + _FIRST_MOVE_STEPS, step + _SECOND_MOVE_STEPS
        periods[f"{_FIRST_MOVE_STEPS} to {_SECOND_MOVE_STEPS} steps after the {change}"] = first, second
        periods[f"From {_SECOND_MOVE_STEPS} steps after the {change}"] = second, end
    rows = [
        {"When": when, **{flags: f"{_mean(run, *period):.2f}" for flags, run in ticks.items()}}
        for when, period in periods.items()
    ]
    notes = [f"With the slow card, --batch-split {split} takes {seconds:.2f}." for split, seconds in fixed.items()]
    click.echo(text_table("s/kimg", rows, notes, words={"When"}))
