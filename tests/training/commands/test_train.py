"""train.py, as a user runs it."""

import json
import os
import pty
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import legacy
from tests.support import REFERENCE, ROOT
from tests.support.commands import MINIMAL, TINY, as_if_of_the_sample, assert_refused, last_snapshot, python, train
from training.data.dataset import SAMPLE, open_dataset
from training.worker.grids import Grid

ONE_STEP = (*MINIMAL, "--batch", "4", "--kimg", "0.001")


def test_the_run_folder_is_upstreams(tmp_path):
    (tmp_path / "00006-older").mkdir()
    flags = ("--batch", "100", "--rig", "p100,p40", "--cond=true", "--mirror", "1", "--kimg", "1.15", "--tick", "0.5")
    folder = train(tmp_path, *TINY, *flags, "--snap", "2", "--keep-checkpoints", "2", "--desc", "my run")
    assert folder.name == "00007-fashion-mnist-2k-cond-mirror-auto-batch100-simulated-my run"
    assert {re.sub(r"^events\..*", "events", path.name) for path in folder.iterdir()} == {
        *("log.txt", "plan.json", "training_options.json", "stats.jsonl", "events", "reals.png", "fakes_init.png"),
        *("fakes000000.png", "fakes000001.png", "network-snapshot-000000.pkl", "network-snapshot-000001.pkl"),
        *("report.html", "manifest.json", "config.toml", ".lock", "health.jsonl", "reals_augmented.png"),
        *("training-state-000000011.safetensors", "training-state-000000012.safetensors"),
    }
    dry_run = python("train.py", *TINY, *flags, "--dry-run", "--json")
    assert json.loads(dry_run.stdout) == json.loads((folder / "plan.json").read_text())

    log = (folder / "log.txt").read_text()
    line = (
        r"tick (\d)  kimg (\S+)  time [\dms ]+  sec/tick \S+  sec/kimg \S+  maintenance \S+  "
        r"cpumem \S+  gpumem \S+  augment \S+  \(simulated\)  left (?:-|[\dms ]+)  G-loss \d\.\d+  D-loss \d\.\d+\n"
    )
    assert re.findall(line, log) == [("0", "0.1"), ("1", "0.6"), ("2", "1.1"), ("3", "1.2")]
    assert "\nNumerics: fp32 NHWC.\n" in log  # once, since the ranks agree
    assert len(re.findall(r"\n  by rank  GiB \d\.\d\d \d\.\d\d  waiting \d+% \d+%\n", log)) == 4
    assert "Rank 0 is card 1 (Tesla P40)" in log and "Kernels: C++" in log and "drifted" not in log

    first, second, *_ = map(json.loads, (folder / "stats.jsonl").read_text().splitlines())
    assert first.keys() >= {
        *(f"Loss/{figure}/{kind}" for figure in ("scores", "signs") for kind in ("fake", "real")),
        *(f"Loss/{network}/{term}" for network in "GD" for term in ("loss", "reg")),
        *("Loss/pl_penalty", "Loss/r1_penalty", "Progress/tick", "Progress/kimg", "Progress/augment"),
        *(f"Timing/{name}" for name in ("total_sec", "total_hours", "total_days", "sec_per_tick", "sec_per_kimg")),
        *(f"Timing/{name}" for name in ("maintenance_sec", "Gmain", "Greg", "Dmain", "Dreg")),
        *("Resources/cpu_mem_gb", "Resources/peak_gpu_mem_gb", "timestamp"),
    }
    assert (first["Loss/pl_penalty"]["num"], second["Loss/G/loss"]["num"]) == (50, 500)

    dataset = open_dataset(SAMPLE, cond=True, mirror=True, subset=48)
    second_cell = np.asarray(Image.open(folder / "reals.png"))[:32, 32:64]
    assert np.array_equal(second_cell, dataset.read(Grid(dataset, 0).indices[1:2])[0, 0])
    snapshot = last_snapshot(folder)
    assert snapshot["G_ema"](torch.randn(2, 512), torch.eye(10)[:2]).shape == (2, 1, 32, 32)
    assert snapshot["training_set_kwargs"].items() >= {"use_labels": True, "xflip": True, "max_size": 48}.items()


def test_resume_starts_from_a_snapshots_weights_in_its_architecture(tmp_path):
    source = REFERENCE / "rgb.pkl"
    flags = ("--resolution", "32", "--batch", "4", "--kimg", "0.001", "--subset", "8", "--glr", "0", "--freezed", "2")
    folder = train(tmp_path / "runs", *flags, "--in-process", "--resume", as_if_of_the_sample(source, tmp_path))
    with source.open("rb") as file:
        before, after = legacy.load_network_pkl(file), last_snapshot(folder)
    torch.testing.assert_close(
        dict(after["G"].named_parameters()), dict(before["G"].named_parameters()), rtol=0, atol=0
    )
    assert torch.equal(after["D"].b32.conv0.weight, before["D"].b32.conv0.weight)
    assert not torch.equal(after["D"].b32.conv1.weight, before["D"].b32.conv1.weight)
    assert "tensor" not in (folder / "log.txt").read_text()


def test_without_a_compiler_auto_says_so_once_and_on_fails(tmp_path):
    flags, env = (*ONE_STEP, "--rig", "2xp100"), {"CXX": "no-such-compiler"}
    refused = python("train.py", "--outdir", tmp_path, *flags, "--kernels", "on", env=env)
    assert_refused(refused, "--kernels on: there is no C++ compiler", status=1)
    assert not list(tmp_path.iterdir())
    result = python("train.py", "--outdir", tmp_path, *flags, env=env)
    assert (result.returncode, result.stderr, result.stdout.count("no C++ compiler")) == (0, "", 1)
    assert "\x1b" not in result.stdout and "\r" not in result.stdout


def test_a_terminal_gets_a_progress_bar_with_an_estimate(tmp_path):
    screen, terminal = pty.openpty()
    command = [
        sys.executable,
        "train.py",
        "--outdir",
        tmp_path,
        *TINY,
        "--batch",
        "8",
        "--kimg",
        "0.4",
        "--desc",
        "[red]",
    ]
    with subprocess.Popen(
        command, cwd=ROOT, stdout=terminal, env=os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    ) as process:
        os.close(terminal)
        shown = b""
        with open(screen, "rb", buffering=0) as stream, pytest.raises(OSError):  # how a terminal says "closed"
            while True:
                shown += stream.read(4096)
    assert process.returncode == 0 and re.search(rb"of 0\.4 kimg, about \w+ left", shown) and b"batch8-[red]" in shown
    assert "\x1b" not in next(tmp_path.glob("*/log.txt")).read_text()


def test_a_dry_run_needs_no_data_and_writes_nothing(tmp_path):
    flags = ("--dry-run", "--rig", "p40,7xp100", "--resolution", "1024", "--batch", "32", "--metrics", "fid50k_full")
    result = python(ROOT / "train.py", *flags, cwd=tmp_path)
    assert result.returncode == 0 and not list(tmp_path.iterdir())
    for words in ("1024x1024 RGB", "Recipe: auto", "(simulated)", "--gamma 52.4288"):
        assert words in result.stdout


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--no-such-flag", "--no-such-flag"),
        ("--mirror maybe", "--mirror"),
        ("--batch 0", "--batch"),
        ("--gamma nan", "finite"),
        ("--kimg -1", "--kimg"),
        ("--cfg stylegan3-t", "--cfg"),
        ("--data missing.zip", "no such file"),
        ("--data=", "--data is empty"),
        ("--data README.md", "neither a folder nor"),
        ("--subset 2001", "2,000 images"),
        ("--resolution 100", "nearest size that one can have is 96x96"),
        ("--cbase 16", "--cbase 32"),
        ("--aug noaug --augpipe bg", "--augpipe has no effect"),
        ("--aug noaug --augpipe bg", "--augpipe"),
        ("--fp32 1 --precision fp16", "rules out"),
        ("--metrics fid", "fid50k_full"),
        ("--desc ../up", "--desc"),
        ("--json", "needs --dry-run"),
        ("--outdir README.md/runs", "not a folder"),
        ("--resume missing.pkl", "no such file"),
        ("--resume README.md", "no snapshot"),
        ("--resume tests", "run folder"),
        (
            f"--resume {REFERENCE.relative_to(ROOT)}/rgb.pkl --data {SAMPLE.relative_to(ROOT)} --cmax 3",
            "would fit with --cmax",
        ),
        ("--resume latest", "no run in"),
        ("--resume runs/00001-gone", "no such file or folder"),
        ("--reproduce tests", "manifest.json"),
        ("--reproduce tests --dry-run", "without --dry-run"),
        ("--gpus 2", "no NVIDIA card"),
        ("--rig p40 --master-gpu 3", "no card 3"),
        ("--rig p40,p100 --batch-split 16,16 --batch 30", "sums to 32"),
        ("--rig p40,p100 --batch-split 8,8,8", "3 shares"),
        ("--rig 100xp40 --batch 100", "64 ranks"),
        ("--rig-device cuda", "needs --rig"),
    ],
)
def test_a_mistake_gets_one_message_and_leaves_no_folder(tmp_path, flags, words):
    assert_refused(python("train.py", "--outdir", tmp_path / "runs", "--kimg", "0.001", *flags.split()), words)
    assert not list(tmp_path.iterdir())


def test_a_damaged_image_is_named_and_leaves_no_folder(tmp_path):
    Image.effect_noise((32, 32), 50).save(tmp_path / "cut.png")
    os.truncate(tmp_path / "cut.png", 200)
    assert_refused(python("train.py", "--data", tmp_path, "--outdir", tmp_path / "runs", "--cfg", "demo"), "cut.png")
    assert not (tmp_path / "runs").exists()
