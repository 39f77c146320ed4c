"""legacy.py as a command."""

import json
import os
import shutil
from pathlib import Path

import pytest
import safetensors
import torch

from tests.support.commands import assert_refused
from tests.support.drawn import RGB, generator


def test_a_rewritten_snapshot_has_the_same_weights_and_our_code(run):
    assert run("legacy", "--source", RGB.as_uri(), "--dest", "new/ours.pkl", "--force-fp16=1").returncode == 0
    ours, data = generator("new/ours.pkl"), Path("new/ours.pkl").read_bytes()
    torch.testing.assert_close(ours.state_dict(), generator(RGB).state_dict(), rtol=0, atol=0)
    assert ours.synthesis.b8.use_fp16 and not generator(RGB).synthesis.b8.use_fp16
    assert data.count(b"by stylegan2-hetero") == 2 and b"must not execute" not in data  # stored once, with its copy


def test_safetensors_have_every_network_with_its_options(run):
    run("legacy", "--source", RGB, "--dest", "weights.safetensors")
    with safetensors.safe_open("weights.safetensors", "pt") as file:
        names, notes = file.keys(), file.metadata()
        found = {name.removeprefix("G_ema."): file.get_tensor(name) for name in names if name.startswith("G_ema.")}
    torch.testing.assert_close(found, dict(generator(RGB).state_dict()), rtol=0, atol=0)
    assert {name.partition(".")[0] for name in names} == {"G", "D", "G_ema", "augment_pipe"}
    assert json.loads(notes["G_ema"])["img_resolution"] == json.loads(notes["training_set_kwargs"])["resolution"] == 32


@pytest.mark.parametrize(
    ("source", "dest", "words"),
    [("a.pkl", "./a.pkl", "the source itself"), ("a.pkl", ".", "not of a folder"), ("page", "a.pkl", "a web page")],
)
def test_a_refusal_changes_nothing(run, source, dest, words):
    shutil.copy(RGB, "a.pkl")
    Path("page").write_text("<html>")
    assert_refused(run("legacy", "--source", source, "--dest", dest), words)
    assert sorted(os.listdir()) == ["a.pkl", "page"] and Path("a.pkl").read_bytes() == RGB.read_bytes()


def test_an_unknown_extension_and_a_second_source_are_refused(run):
    assert_refused(run("legacy", "--source", RGB, "--dest", "g.ckpt"), ".pkl, .safetensors, .pt, .onnx")
    assert_refused(run("legacy", "--source", RGB, "--source", "b.pkl", "--dest", "g.pkl"), "takes one value")
    assert not os.listdir()
