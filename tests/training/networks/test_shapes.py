"""Images that are not square, or that have transparency, from the dataset to the exported network."""

import json
import re

import numpy as np
import onnxruntime
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dnnlib.errors import InputError
from tests.support import ROOT
from tests.support.commands import assert_same_networks, inputs_for, last_snapshot, manifest, python, train
from tests.support.drawn import levels_apart, seed_ws
from tests.support.sprites import sprite_flags
from tests.support.weights import add_vgg16
from training.config.sizes import ImageShape, is_trainable, nearest_trainable
from training.engine.state import new_networks
from training.snapshots.writer import write_snapshot


def sprite_inputs(folder, flags):
    sprite_flags(folder)
    return inputs_for(f"--data {folder} --dry-run --cbase 128 --cmax 6 {flags}")


@given(st.integers(1, 6000), st.integers(1, 6000))
def test_the_nearest_size_can_be_trained_on_and_a_good_one_is_its_own_nearest(width, height):
    nearest = nearest_trainable(width, height)
    assert is_trainable(*nearest) and nearest_trainable(*nearest) == nearest


@pytest.mark.parametrize(("width", "height", "first"), [(768, 1280, [5, 3]), (512, 1024, [4, 2]), (24, 40, [5, 3])])
def test_a_dry_run_prices_a_shape_by_its_pixels_and_its_first_block_is_the_forks(width, height, first):
    inputs = inputs_for(f"--resolution {width}x{height} --dry-run")
    assert inputs.dataset.shape[1:] == (height, width)
    assert list(inputs.recipe.activations_for(inputs.dataset.shape)[4][1:]) == first


def test_an_impossible_size_is_refused_with_the_nearest_which_works(tmp_path):
    Image.new("RGB", (100, 150)).save(tmp_path / "a.png")
    with pytest.raises(InputError, match="--resolution") as refusal:
        inputs_for(f"--data {tmp_path} --dry-run --subset 1")
    size = re.search(r"can have is (\d+x\d+)", str(refusal.value))[1]
    assert inputs_for(f"--data {tmp_path} --dry-run --subset 1 --resolution {size}").dataset.shape.size == size


def test_transparency_is_kept_only_if_asked_for_and_the_flips_multiply(tmp_path):
    assert sprite_inputs(tmp_path, "").dataset.shape == ImageShape(3, 40, 24)
    inputs = sprite_inputs(tmp_path, "--alpha --mirror 1 --mirrory 1 --subset 12")
    dataset = inputs.dataset
    assert inputs.training_set_kwargs.items() >= {"yflip": True, "alpha": True, "resolution": "24x40"}.items()
    first = np.asarray(Image.open(tmp_path / "00.png")).transpose(2, 0, 1)
    images = {image.tobytes() for image in dataset.read(range(len(dataset)))}
    assert len(images) == 48 and {np.flip(first, axes).tobytes() for axes in ((), 1, 2, (1, 2))} <= images


def test_a_reader_that_executes_snapshots_opens_ours_of_any_shape(tmp_path):
    inputs = sprite_inputs(tmp_path / "data", "--alpha --cond 1 --z-dim 5 --w-dim 7 --subset 12")
    networks = new_networks(inputs.recipe, inputs.dataset.shape, 3)
    assert (networks.G.z_dim, networks.G.w_dim) == (5, 7)
    write_snapshot(tmp_path / "ours.pkl", vars(networks))
    z, c, real = torch.randn(4, 5), torch.eye(3)[[0, 1, 2, 0]], torch.randn(4, 4, 40, 24)
    torch.save({"z": z, "c": c, "real": real}, tmp_path / "inputs.pt")
    result = python("-I", ROOT / "tests/support/executing_reader.py", "ours.pkl", "inputs.pt", ".", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    for outputs in torch.load(tmp_path / "outputs.pt").values():
        torch.testing.assert_close(outputs["img_const"], networks.G_ema(z, c, noise_mode="const"), rtol=0, atol=1e-4)
        torch.testing.assert_close(outputs["logits"], networks.D(real, c), rtol=0, atol=1e-4)


@pytest.mark.thorough
def test_three_uneven_ranks_give_one_ranks_weights_and_the_run_continues_is_scored_draws_and_exports(tmp_path):
    flags = sprite_flags(tmp_path / "data")
    alone = train(tmp_path / "one", *flags, "--kimg", 0.018, "--in-process")
    run = train(tmp_path / "three", *flags, "--kimg", 0.012, "--rig", "3xp100", "--batch-split", "3,2,1")
    metric = "--metrics", "pr50k3", "--num-images", 10, "--weights", add_vgg16(tmp_path / "weights")
    train(tmp_path / "three", "--resume", run, "--kimg", 0.018, *metric, "--in-process")
    assert [len(entry["plan"]["ranks"]) for entry in manifest(run)["plans"]] == [3, 1]
    assert_same_networks(run, alone)
    score = json.loads((run / "metric-pr_quick10.jsonl").read_text().splitlines()[-1])
    assert score["kimg"] == 0.018 and 0 <= score["results"]["pr_quick10_recall"] <= 1

    G, label = last_snapshot(run)["G_ema"], torch.eye(3)[1:2]
    expected = G.synthesis(seed_ws(G, 4, label), "const")
    assert python("generate.py", "--network", run, "--seeds", 4, "--class", 1, "--outdir", tmp_path).returncode == 0
    assert expected.shape == (1, 4, 40, 24) and levels_apart(tmp_path / "seed0004.png", expected) <= 1
    assert python("legacy.py", "--source", run, "--dest", tmp_path / "g.onnx").returncode == 0
    feed = {"z": np.random.RandomState(4).randn(1, 5).astype("f4"), "c": label.numpy(), "psi": np.ones(1, "f4")}
    (image,) = onnxruntime.InferenceSession(tmp_path / "g.onnx").run(["image"], feed)
    np.testing.assert_allclose(image, expected, atol=1e-4)
