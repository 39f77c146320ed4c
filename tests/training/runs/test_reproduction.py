"""--deterministic, manifest.json and --reproduce."""

import hashlib
import json
import re
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gpu_planner.cards.discovery import discover
from tests.support.backends import running
from tests.support.commands import (
    MINIMAL,
    assert_refused,
    inputs_for,
    last_snapshot,
    manifest,
    placement_for,
    python,
    train,
)
from tests.support.ranks import Bench, small_recipe
from torch_utils.ops.reflect import reflect
from training.launch.rank import rank_environment
from training.launch.task import Attempt
from training.planning import trial_steps
from training.rundir.record import SnapshotEntry
from training.runs import reproduce
from training.runs.reproduce import _snapshot_steps


@pytest.mark.thorough
def test_a_run_reproduces_on_its_own_plan_and_says_what_differs_on_another(tmp_path):
    flags = "--batch 6 --kimg 0.054 --tick 0.024 --snap 1 --target 0 --deterministic --rig p100,p40 --batch-gpu 3"
    folder = train(tmp_path / "runs", *MINIMAL, *flags.split())
    record, snapshot = manifest(folder), last_snapshot(folder)
    tensors = {f"{name}.{key}": t for name in ("G", "D", "G_ema") for key, t in snapshot[name].state_dict().items()}
    digest = hashlib.sha256(b"".join(tensors[key].numpy().tobytes() for key in sorted(tensors))).hexdigest()
    assert [entry["step"] for entry in record["snapshots"]] == [1, 5, 9] and record["snapshots"][-1]["digest"] == digest
    (plan,) = record["plans"]
    assert (record["seed"], record["recipe"]["batch"], record["dataset"]["images"]) == (0, 6, 48)
    assert plan["versions"]["torch"] == torch.__version__ and plan["plan"]["ranks"][0]["name"] == "Tesla P40"

    def again(*more):
        return python("train.py", "--reproduce", folder, "--outdir", tmp_path / "again", *more)

    same = again("--kimg", "0.04", "--workers", "2")
    assert same.returncode == 0 and "match at 2 snapshots, up to 0.03 kimg" in same.stdout, same.stdout + same.stderr
    other = again("--rig", "t4")
    assert other.returncode == 1 and "the shares: 4, 2 before, 6 now" in other.stdout, other.stdout + other.stderr
    assert 0 < float(re.search(r"At 0.054 kimg the weights are apart .*: G (\S+)", other.stdout)[1]) < 0.1
    assert "They parted in step 1:" in other.stdout and "This is rounding's doing" in other.stdout
    assert_refused(again("--gamma", "1"), "would change the run: --gamma 1")
    plan["recipe"]["gamma"] *= 2
    (folder / "manifest.json").write_text(json.dumps(record))
    doctored = again("--gpus", "cpu", "--in-process", "--kimg", "0.006")
    assert doctored.returncode == 1 and "This is not rounding's doing" in doctored.stdout, doctored.stdout
    del plan["computing"]
    (folder / "manifest.json").write_text(json.dumps(record))
    assert_refused(again(), "is damaged", "computing")


@pytest.mark.parametrize(
    ("kimg", "steps"), [(200, [1, 6251]), (199, [1]), (200.03, [1, 6251]), (9999, [1, 6251, 6300])]
)
def test_kimg_takes_in_the_snapshot_of_that_name(kimg, steps):
    snapshots = [SnapshotEntry(step=step, kimg=step * 32 / 1000, file=None, digest="") for step in (1, 6251, 6300)]
    assert _snapshot_steps(snapshots, small_recipe(32, kimg=kimg), None) == steps


def test_on_cards_nothing_depends_on_timing_or_on_other_users(monkeypatch):
    monkeypatch.setattr(trial_steps, "_time_convolutions", None)
    command = "--rig p40 --cmax 6 --deterministic"
    placement = placement_for(command)
    assert not trial_steps.prefers_fp32(inputs_for(command), placement, torch.device("cpu"), (6, 1), 2**40)
    assert rank_environment(placement, Attempt(), 0, {})["CUBLAS_WORKSPACE_CONFIG"] == ":4096:8"


@pytest.mark.parametrize("width", [0, 1, 4])
def test_reflection_is_torchs(width):
    images = torch.arange(60.0).view(1, 2, 5, 6)
    assert torch.equal(reflect(images, width, width), torch.nn.functional.pad(images, [width] * 4, mode="reflect"))


def test_a_step_uses_no_op_that_torch_documents_as_unrepeatable_on_cards():
    """But for the plain warp's gradient, which a deterministic run takes to the host."""
    names = set()

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            names.add(function.overloadpacket.__name__)
            return function(*args, **(kwargs or {}))

    with running("plain"), Recording():
        Bench(small_recipe(4, augment_p=1), classes=3).run(1)
    unrepeatable = r"pool|reflection_pad|upsample|grid_sampler.*backward|nll_loss|hist|bincount|median|cumsum|^put|_bag"
    assert len(names) > 30 and [name for name in names if re.search(unrepeatable, name)] == ["grid_sampler_2d_backward"]


@pytest.mark.parametrize(("then", "now"), [(["Tesla V100"] * 8, [1, 3]), (["Tesla V100"], [1]), (["Tesla T4"], [])])
def test_an_invariant_run_is_made_again_on_any_number_of_cards_of_its_model(monkeypatch, tmp_path, then, now):
    cards = [{"name": name, "memory_mib": 16384} for name in ("Tesla P40", "Tesla V100", "Tesla V100", "Tesla V100")]
    cards[2]["used_mib"] = 16000
    (tmp_path / "rig.json").write_text(json.dumps({"cards": cards}))
    inventory = discover(str(tmp_path / "rig.json"), {})
    monkeypatch.setattr(reproduce, "discover", lambda: inventory)
    segment = mock.Mock(ranks=[reproduce._Rank(name, "GPU-gone", 16384, 4) for name in then])
    assert reproduce._cards_of_same_model(segment, None) == tuple(inventory.cards[index].uuid for index in now)
