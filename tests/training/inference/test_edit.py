"""blend.py and directions.py."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support import REFERENCE
from tests.support.commands import assert_refused
from tests.support.drawn import CONDITIONAL, RGB, generator, levels_apart, seed_ws
from training.snapshots.reader import load_file
from training.snapshots.writer import write_snapshot


@pytest.fixture
def blend(run):
    """Blends the reference network with one whose every parameter is larger by 1."""
    other = generator(RGB)
    for parameter in other.parameters():
        parameter += 1
    write_snapshot(Path("other.pkl"), {"G_ema": other})
    return lambda flags, first=RGB: run(
        "blend", "--network", first, "--network", "other.pkl", "--dest", "a.pkl", *flags.split()
    )


@pytest.mark.parametrize(
    ("flags", "shares"),
    [
        ("--resolution 16", [0, 0, 0, 1, 1]),
        ("--resolution 16 --fade 2", [0, 0, 0.25, 0.75, 1]),
        ("--resolution 8 --mix 0.5", [0, 0, 0.5, 0.5, 0.5]),
        ("--mix 0.3", [0.3] * 5),
    ],
)
def test_each_block_has_its_share_of_the_second_network(blend, flags, shares):
    assert blend(flags).returncode == 0
    first = dict(generator(RGB).named_parameters())
    parts = dict(zip(["mapping", "b4", "b8", "b16", "b32"], shares, strict=True))
    for name, value in generator("a.pkl").named_parameters():
        torch.testing.assert_close(value, first[name] + parts[name.removeprefix("synthesis.").split(".")[0]])


@pytest.mark.parametrize(
    ("flags", "first", "words"),
    [("--resolution 12", RGB, "4, 8, 16, 32"), ("--fade 2", RGB, "needs --resolution"), ("", CONDITIONAL, "differ")],
    ids=["no block", "fade", "unlike"],
)
def test_an_impossible_blend_is_refused(blend, flags, first, words):
    assert_refused(blend(flags, first), words)
    assert not Path("a.pkl").exists()


def test_a_blend_that_is_all_the_second_network_draws_as_that_does_despite_another_clamp(run):
    clamped = generator(REFERENCE / "clamped.pkl")
    unclamped = type(clamped)(**clamped.init_kwargs | {"conv_clamp": None})
    write_snapshot(Path("first.pkl"), {"G_ema": unclamped})
    run("blend", "--network", "first.pkl", "--network", REFERENCE / "clamped.pkl", "--mix", 1, "--dest", "a.pkl")
    arrays = np.load(REFERENCE / "clamped.npz")
    images = generator("a.pkl")(torch.from_numpy(arrays["z"]), noise_mode="const")
    np.testing.assert_allclose(images, arrays["img_const"], rtol=0, atol=1e-4 * np.abs(arrays["img_const"]).max())


def found_directions(run, flags):
    result = run("directions", "--network", RGB, "--outdir", "out", *flags.split())
    assert result.returncode == 0, result.stderr
    return np.load("out/directions.npz")["directions"]


def test_ganspace_gives_the_axes_of_w_by_falling_spread_each_one_deviation_long(run):
    directions, G = found_directions(run, "--count 3")[:, 0], generator(RGB)
    w = G.mapping(torch.randn(20_000, G.z_dim, generator=torch.Generator().manual_seed(0)))[:, 0].numpy()
    variances, axes = np.linalg.eigh(np.cov(w.T))
    np.testing.assert_allclose(np.linalg.norm(directions, axis=1), variances[:-4:-1] ** 0.5, rtol=0.05)
    assert abs(directions[0] @ axes[:, -1]) > 0.98 * np.linalg.norm(directions[0])


def test_sefa_gives_what_the_chosen_layers_amplify_most_and_moves_only_those(run):
    (direction,) = found_directions(run, "--method sefa --layers 0 --count 1")
    weight = generator(RGB).synthesis.b4.conv1.affine.weight.numpy()
    top = np.linalg.svd(weight / np.linalg.norm(weight, axis=1, keepdims=True))[2][0]
    assert abs(direction[0] @ top) == pytest.approx(np.linalg.norm(direction[0]), rel=1e-4) and not direction[1:].any()


def test_generate_moves_along_a_direction_as_the_sheet_shows(run):
    directions, G = found_directions(run, "--count 2 --seeds 4"), generator(RGB)
    run("generate", "--network", RGB, *"--outdir out --seeds 4 --direction out/directions.npz:1 --amount -3".split())
    expected = G.synthesis(seed_ws(G, 4) - 3 * torch.from_numpy(directions[1]), "const")
    assert levels_apart("out/seed0004.png", expected) <= 1
    assert levels_apart(Image.open("out/directions.png").crop((0, 32, 32, 64)), expected) <= 1


def test_a_blend_has_the_classes_of_its_mapping_and_needs_one_architecture(run):
    for name in "ab":
        labels = {"vectors": False, "names": [f"{name}{number}" for number in range(5)], "empty": []}
        write_snapshot(Path(f"{name}.pkl"), {"G_ema": generator(CONDITIONAL), "labels": labels})
    run("blend", *"--network a.pkl --network b.pkl --resolution 8 --dest c.pkl".split())
    assert load_file(Path("c.pkl"))["labels"]["names"][0] == "a0"
    unlike = [f"--network={REFERENCE}/tf-{name}.pkl" for name in ("Gorig-Dorig", "config-f")]
    assert_refused(run("blend", *unlike, "--dest", "d.pkl"), "orig and skip")
