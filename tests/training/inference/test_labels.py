"""--class and --label."""

import os
from pathlib import Path

import pytest
import torch

from tests.support.commands import assert_refused
from tests.support.drawn import CONDITIONAL, generator, levels_apart, seed_ws
from training.snapshots.writer import write_snapshot

NAMES = ["cat", "Dog", "t-shirt/top", "a+b", "7"]


@pytest.fixture
def draw(run):
    def command(flags, name="generate", **facts):
        labels = {"vectors": False, "names": NAMES, "empty": []} | facts
        write_snapshot(Path("net.pkl"), {"G_ema": generator(CONDITIONAL), "labels": labels})
        return run(name, "--network", "net.pkl", "--outdir", "out", *flags.split())

    return command


@pytest.mark.parametrize(
    ("flags", "files"),
    [
        ("--class 1", {"": [0, 1, 0, 0, 0]}),
        ("--class dog", {"-class1-Dog": [0, 1, 0, 0, 0]}),
        ("--class t-shirt/top", {"-class2-t-shirt_top": [0, 0, 1, 0, 0]}),
        ("--class a+b", {"-class3-a_b": [0, 0, 0, 1, 0]}),
        ("--class 0-1,cat", {"-class0-cat": [1, 0, 0, 0, 0], "-class1-Dog": [0, 1, 0, 0, 0]}),
        (
            "--class cat+4,3*cat+4",
            {"-class0x0.5+4x0.5": [0.5, 0, 0, 0, 0.5], "-class0x0.75+4x0.25": [0.75, 0, 0, 0, 0.25]},
        ),
        ("--label 30,0.5,0,0,-1", {"-label30_0.5_0_0_-1": [30, 0.5, 0, 0, -1]}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_label_is_drawn_into_a_file_of_its_own(draw, flags, files):
    draw(f"--seeds 5 {flags}")
    assert sorted(os.listdir("out")) == [f"seed0005{suffix}.png" for suffix in files]
    G = generator(CONDITIONAL)
    for suffix, label in files.items():
        ws = seed_ws(G, 5, torch.tensor([label], dtype=torch.float32))
        assert levels_apart(f"out/seed0005{suffix}.png", G.synthesis(ws, "const")) <= 1


@pytest.mark.parametrize(
    ("name", "flags"), [("generate", "--seeds 1"), ("style_mixing", "--rows 1 --cols 2"), ("directions", "--count 1")]
)
def test_a_network_of_label_vectors_refuses_a_class_and_takes_a_label(draw, name, flags):
    assert_refused(draw(f"{flags} --class 1", name, vectors=True), "label vectors", "--label with 5 numbers")
    assert draw(f"{flags} --label 30,0.5,0,0,1", name, vectors=True).returncode == 0


def test_an_empty_class_is_drawn_with_a_warning(draw):
    assert "no image of class 3" in draw("--seeds 1 --class 2-3", empty=[0, 3]).stderr and len(os.listdir("out")) == 2


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--class bird", "by name: cat, Dog"),
        ("--class 30,0.5", "goes in --label"),
        ("--label 1,2", "5 numbers"),
        ("--class 1 --label 1", "not both"),
    ],
)
def test_a_label_that_the_network_lacks_is_refused(draw, flags, words):
    assert_refused(draw(f"--seeds 1 {flags}"), words)
