"""Runs the project's commands as a user does."""

import functools
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from PIL import Image

import legacy
from tests.support import ON_FAKE_CARDS, ROOT
from tests.support.fork_server import ForkServer
from training.commands.train import _train
from training.config.run_config import config_of
from training.data.dataset import SAMPLE
from training.launch.nodes import Nodes
from training.launch.task import Attempt, RankContext
from training.planning.planner import Planner
from training.runs.preparation import find_inputs
from training.runs.start import find_start
from training.snapshots.reader import load_file
from training.snapshots.writer import write_snapshot
from training.worker.fault_injection import INJECTOR_VARIABLE

# A few seconds of training, with path length and style mixing.
TINY = ("--cfg", "auto", "--cbase", "128", "--cmax", "8", "--subset", "48", "--workers", "1")
# For tests of processes and their failures, to which the networks make no difference. It takes half as long as TINY.
MINIMAL = (*TINY, "--resolution", "8", "--z-dim", "8", "--w-dim", "8")
# As small, for the images of `write_images`. A step is 0.004 kimg.
SPECK = tuple("--cbase 32 --cmax 4 --batch 4 --workers 1 --metrics none".split())
# As small, on the sample, as keywords of `training.train`.
SPECK_HERE = {"resolution": 8, "cbase": 32, "cmax": 4, "subset": 8, "batch": 4, "workers": 1, "in_process": True}
# A suite that kills whatever a test has started turns this off, since the fork server must outlive the test.
USE_FORKS = True


def python(*arguments, env=None, cwd=ROOT, timeout=600, fresh=False):
    """Runs Python in a new process, and returns the `CompletedProcess`.

    Unless it must be `fresh`, one of the project's commands runs in a fork that has done its imports already, and so do
    its ranks.
    """
    arguments, environment = list(map(str, arguments)), os.environ | (env or {})
    if USE_FORKS and not fresh and _is_a_command(arguments, cwd) and _may_fork(environment):
        return _fork_server(_start_up_variables(environment)).run(arguments, environment, cwd, timeout)
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True, timeout=timeout)


def _is_a_command(arguments, cwd):
    if arguments[0] == "-m":
        return arguments[1] in ("gpu_planner", "training.runs")
    return arguments[0].endswith(".py") and Path(cwd, arguments[0]).parent == ROOT


def _may_fork(environment):
    """Only the tests without cards fork, and only if the command's interpreter would start as all the others do."""
    without_cards = os.environ.get("FAKE_CARDS") == "" and not ON_FAKE_CARDS
    return without_cards and _start_up_variables(environment) == _start_up_variables(os.environ)


def _start_up_variables(environment):
    """Returns the variables that the loader, Python and torch read only once, which a fork would therefore ignore."""
    prefixes = ("LD_", "PYTHON", "LANG", "LC_", "OMP_", "MALLOC_")
    return frozenset((name, value) for name, value in environment.items() if name.startswith(prefixes))


@functools.cache
def _fork_server(start_up_variables):
    return ForkServer()


def train(outdir, *flags, env=None, fresh=False):
    """Returns the run folder."""
    result = python(ROOT / "train.py", "--outdir", outdir, *flags, env=env, fresh=fresh)
    assert result.returncode == 0, result.stdout + result.stderr
    return max(outdir.iterdir())


def config_for(*flags):
    parsed = _train.make_context("train.py", list(map(str, flags))).params
    return config_of({name: value for name, value in parsed.items() if value is not None})


def inputs_for(command):
    """What train.py would find for that command line, on 8 images."""
    return find_inputs(config_for("--subset", 8, *command.split()), Nodes())


def going_on(*flags):
    """The start and the inputs that train.py would find for those flags. It takes no lock, and starts no process."""
    config = config_for(*flags)
    start = find_start(config, Nodes(), None)
    return start, find_inputs(config, Nodes(), start)


def write_images(folder, numbers):
    """Noise of 8 px, the same for each number."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in numbers:
        Image.fromarray(np.random.default_rng(number).integers(0, 256, (8, 8), np.uint8)).save(
            folder / f"{number:03}.png"
        )
    return folder


def planner_for(command, claim=None):
    """Without a claim, it plans as for a dry run."""
    return Planner(inputs_for(command), Nodes(), claim)


def placement_for(command, claim=None):
    return planner_for(command, claim).place()


def rank_of(placement, number=0):
    """What a task would be given in that rank, if it ran on the CPU or on the card of that place."""
    return RankContext(
        number=number,
        placement=placement,
        attempt=Attempt(),
        cuda_ordinal=number if placement.cards else None,
        meeting_file=None,
        heartbeat=mock.Mock(),
        send=lambda kind, value: None,
    )


def last_snapshot(folder):
    with max(folder.glob("network-snapshot-*.pkl")).open("rb") as file:
        return legacy.load_network_pkl(file)


def assert_same_networks(folder, other, names=("G", "D", "G_ema")):
    """In the last snapshots of two float64 runs."""
    found, expected = last_snapshot(folder), last_snapshot(other)
    assert next(found["G"].parameters()).dtype == torch.float64
    for name in names:
        torch.testing.assert_close(found[name].state_dict(), expected[name].state_dict(), rtol=0, atol=1e-6)


def manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def last_digest(folder):
    entry = manifest(folder)["snapshots"][-1]
    return entry["step"], entry["digest"]


def statistics(folder):
    return [json.loads(line) for line in (folder / "stats.jsonl").read_text().splitlines()]


def with_faults(folder, *faults):
    """The environment in which ranks meet those faults: see faults.py."""
    return {
        INJECTOR_VARIABLE: str(ROOT / "tests/support/faults.py"),
        "FAULTS": ";".join(faults),
        "FAULTS_MET": str(folder),
    }


def fake_torch(cuda="12.6", architectures="sm_60 sm_86"):
    """The environment in which any torch claims to be such a build: see fake_card/sitecustomize.py."""
    folder = str(ROOT / "tests/support/fake_card")
    return {"PYTHONPATH": folder, "FAKE_TORCH_CUDA": cuda, "FAKE_TORCH_ARCHITECTURES": architectures}


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def assert_refused(result, *words, status=2):
    assert result.returncode == status, result.stdout + result.stderr
    assert result.stderr.startswith("Error: ") and result.stderr.count("Error: ") == 1, result.stderr
    assert "Traceback" not in result.stderr
    for word in words:
        assert word in result.stderr


def as_if_of_the_sample(snapshot, folder):
    """A copy that names the built-in sample as its dataset, and so can be trained on that without --data."""
    write_snapshot(copy := folder / snapshot.name, load_file(snapshot) | {"training_set_kwargs": {"path": str(SAMPLE)}})
    return copy
