"""A short run with the recipe of docs/internals/learning.md and smaller networks keeps its stored losses.

After a deliberate change to the mathematics, first check it with `python -m benchmarks learning`. Then store the new
curve with `python -m tests.training.engine.test_loss_curve`.
"""

import json
import tempfile
from pathlib import Path

import pytest

from tests.support import REFERENCE, ROOT
from tests.support.commands import as_if_of_the_sample, statistics, train

STORED = ROOT / "tests" / "fixtures" / "loss-curve.json"
# 33 steps in ticks of 8, so that R1 runs three times. With --target 0 ADA's p rises from the start.
FLAGS = "--resolution 32 --batch 8 --gamma 0.5 --fp32 1 --kimg 0.264 --tick 0.064 --target 0 --precision fp64"
# The last bit of fresh weights depends on the CPU's vector instructions, and 33 steps make 5% of that.
START = REFERENCE / "rgb.pkl"


def loss_curve(outdir):
    start = as_if_of_the_sample(START, outdir)
    ticks = statistics(train(outdir / "runs", *FLAGS.split(), "--resume", start, "--workers", "1", "--in-process"))
    names = [name for name in ticks[0] if name.startswith("Loss/") or name == "Progress/augment"]
    return {name: [tick[name]["mean"] for tick in ticks if tick.get(name, {}).get("num")] for name in sorted(names)}


def test_the_losses_follow_the_stored_curve(tmp_path):
    found, stored = loss_curve(tmp_path), json.loads(STORED.read_text())
    assert found.keys() == stored.keys()
    for name, values in stored.items():
        assert found[name] == pytest.approx(values, rel=1e-9), name


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        lines = [f'"{name}": {json.dumps(values)}' for name, values in loss_curve(Path(folder)).items()]
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
