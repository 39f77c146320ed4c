"""Trains sound and spoilt runs, and shows what their own checks and diagnose.py find.

It fails if a fault is missed, or if a sound run raises an alarm.
"""

import json
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import click

from dnnlib.terminal import text_table
from dnnlib.version import SOURCE_ROOT
from training.rundir.health import Finding, read_health


class _Trial(NamedTuple):
    name: str
    fault: Finding | None
    # These are added to --cfg demo. PHOTOS stands for --photos, and OUTDIR for --outdir.
    flags: str


_TRIALS = (
    _Trial("sample", None, "--seed 1 --kimg 60"),
    _Trial("labels", None, "--seed 2 --kimg 60 --cond 1"),
    _Trial("photos", None, "--seed 4 --kimg 60 --data PHOTOS --mirror 1 --holdout 100"),
    _Trial("transfer", None, "--seed 5 --kimg 40 --data PHOTOS --resume OUTDIR/sample@latest"),
    _Trial("unsteady", "collapse", "--seed 6 --kimg 24 --gamma 0 --aug noaug --mbstd-group 1 --glr 0.04 --dlr 0.001"),
    _Trial("few", "copies", "--seed 7 --kimg 120 --subset 24 --aug noaug --gamma 0.1"),
    _Trial("few-photos", "copies", "--seed 8 --kimg 120 --data PHOTOS --subset 36 --aug noaug --gamma 0.1"),
    _Trial("p1", "leak", "--seed 9 --kimg 40 --aug fixed --p 1"),
    _Trial("p1-photos", "leak", "--seed 10 --kimg 40 --data PHOTOS --aug fixed --p 1"),
    _Trial("mild", None, "--seed 11 --kimg 60 --aug fixed --p 0.2"),
    _Trial("small", None, "--seed 12 --kimg 40 --subset 300 --mirror 1"),
)


@click.command(help=__doc__)
@click.option("--outdir", type=Path, default="training-runs/diagnosis", show_default=True, help="Runs there continue.")
@click.option("--photos", type=Path, help="About 1,000 colour photos of one subject, at 32 px, for four more runs.")
def diagnosis(outdir: Path, photos: Path | None) -> None:
    rows = []
    wrong = []
    for trial in _TRIALS:
        if "PHOTOS" in trial.flags and not photos:
            continue
        flags = [word.replace("PHOTOS", str(photos)).replace("OUTDIR", str(outdir)) for word in trial.flags.split()]
        run = ["--cfg=demo", "--metrics=none", f"--outdir={outdir}", f"--name={trial.name}"]
        print(_script("train.py", *run, *flags), file=sys.stderr)
        found = json.loads(_script("diagnose.py", f"--network={outdir / trial.name}", "--json"))
        lines = read_health(outdir / trial.name)
        alarms: dict[Finding, float | None] = {cure.finding: line.kimg for line in lines[::-1] for cure in line.cures}
        rows.append(
            {
                "Run": trial.name,
                "Variety": f"{found['variety']:.2f}",
                **{
                    name.title(): f"{found[name]:.0%} ({found[f'{name}_among_reals']:.0%})"
                    for name in ("copies", "leak")
                },
                "diagnose.py": ", ".join(found["findings"]) or "none",
                "First warning, kimg": ", ".join(f"{name} {kimg:.0f}" for name, kimg in alarms.items()) or "none",
                "Checks": len(lines),
            }
        )
        is_missed = trial.fault and not (trial.fault in found["findings"] and trial.fault in alarms)
        if is_missed or (not trial.fault and (found["findings"] or alarms)):
            wrong.append(trial.name)
    click.echo(text_table("The last snapshot of each run, with the reals' own shares in brackets", rows))
    if wrong:
        raise click.ClickException(f"These runs were misjudged: {', '.join(wrong)}.")


def _script(name: str, *flags: str) -> str:
    return subprocess.check_output([sys.executable, str(SOURCE_ROOT / name), *flags], text=True)
