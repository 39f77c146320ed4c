"""diagnose.py, on networks whose faults have been planted."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.support.commands import assert_refused, config_for
from tests.support.drawn import CONDITIONAL, RGB, generator, seed_ws
from tests.support.weights import weights_folder
from training.snapshots.reader import load_file
from training.snapshots.writer import write_snapshot


def save_fakes(folder, seeds, change=lambda pixels: pixels, name="{}.png"):
    """Saves the reference network's own images as a dataset."""
    folder.mkdir()
    G = generator(RGB)
    for seed in seeds:
        image = G.synthesis(seed_ws(G, seed), noise_mode="const")[0].permute(1, 2, 0).numpy()
        Image.fromarray(change((image * 127.5 + 128).clip(0, 255).astype(np.uint8))).save(folder / name.format(seed))
    return folder


@pytest.fixture
def diagnosed(run):
    def diagnose(network, data, *flags):
        result = run("diagnose", "--network", network, "--data", data, "--num-images", 64, "--json", *flags)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return diagnose


def test_a_network_that_draws_new_images_of_the_same_kind_is_sound(diagnosed, tmp_path):
    found = diagnosed(RGB, save_fakes(tmp_path / "others", range(100, 200)))
    assert (found["findings"], found["cures"], found["page"]) == ([], [], None)
    assert (found["fakes"], found["reals"]) == (64, 100)
    assert found["variety"] == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("features", ["pixels", pytest.param("dinov2", marks=pytest.mark.thorough)])
def test_each_copy_is_listed_first_with_its_file(diagnosed, tmp_path, features):
    data = save_fakes(tmp_path / "reals", range(32, 72), name="<b>{}.png")
    weights = ["--weights", weights_folder(tmp_path / "weights")] if features == "dinov2" else []
    found = diagnosed(RGB, data, "--outdir", "out", "--features", features, *weights)
    assert "copies" in found["findings"]
    assert {(each["seed"], each["real"]) for each in found["closest"][:32]} == {
        (seed, f"<b>{seed}.png") for seed in range(32, 64)
    }
    assert found["copies"] == pytest.approx(0.5 + 0.5 * found["copies_among_reals"], abs=0.1)
    assert b"<b>" not in Path("out/diagnosis.html").read_bytes()


def test_a_collapse_comes_with_a_command_that_train_py_takes(run, tmp_path):
    contents = load_file(RGB)
    for name, tensor in contents["G_ema"].named_parameters():
        if name.endswith("affine.weight"):
            tensor.data.zero_()
    write_snapshot(tmp_path / "flat.pkl", contents)
    data = save_fakes(tmp_path / "my 'photos'", range(20))
    result = run("diagnose", "--network", "flat.pkl", "--data", data, "--outdir", "out", "--num-images", 64)
    assert result.returncode == 0
    assert "has collapsed" in result.stdout
    (command,) = (line for line in result.stdout.splitlines() if "train.py" in line)
    assert config_for(*shlex.split(command)[2:]).data == str(data)


def test_fakes_that_have_other_hues_than_the_reals_are_a_leak(diagnosed, tmp_path):
    data = save_fakes(tmp_path / "reals", range(100, 200), lambda pixels: np.roll(pixels, 1, 2))
    found = diagnosed(RGB, data, "--outdir", "out")
    assert (found["findings"], found["leak_kind"]) == (["leak"], "tinted")


def test_a_file_that_does_not_say_whether_it_was_mirrored_may_draw_flips(diagnosed, tmp_path):
    write_snapshot(tmp_path / "alone.pkl", load_file(RGB) | {"training_set_kwargs": None})
    write_snapshot(tmp_path / "upright.pkl", load_file(RGB) | {"training_set_kwargs": {"xflip": False}})
    data = save_fakes(tmp_path / "reals", range(100, 200), np.fliplr)
    assert diagnosed("alone.pkl", data)["findings"] == []
    assert diagnosed("upright.pkl", data)["leak_kind"] == "mirrored"


def test_reals_of_any_size_and_an_unreadable_one_are_taken_in_stride(diagnosed, tmp_path):
    data = save_fakes(tmp_path / "reals", range(40), lambda pixels: pixels.repeat(3, 0).repeat(3, 1))
    (data / "broken.png").write_bytes(b"not a picture")
    found = diagnosed(RGB, data)
    assert "copies" in found["findings"]
    assert "broken.png" in " ".join(found["notes"])


def test_three_reals_give_a_page_that_says_what_is_missing(diagnosed, tmp_path):
    found = diagnosed(RGB, save_fakes(tmp_path / "reals", range(3)), "--outdir", "out")
    assert (found["findings"], found["variety"]) == ([], None)
    assert "at least 8 reals" in Path(found["page"]).read_text()


def test_what_could_not_be_checked_is_not_cleared(run, tmp_path):
    data = save_fakes(tmp_path / "reals", range(3))
    result = run("diagnose", "--network", RGB, "--data", data, "--outdir", "out", "--num-images", 64)
    assert "not all was checked" in result.stdout and "No collapse" not in result.stdout


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (f"--network {RGB} --data reals", "Missing option '--outdir'"),
        (f"--network {RGB} --data reals --json --weights here", "--weights has no effect"),
        (f"--network {RGB} --json", "Give the images with --data"),
        (f"--network {RGB} --data absent --json", "no such file or folder"),
        (f"--network {CONDITIONAL} --data reals --json", "labels"),
        (f"--network {RGB} --data reals --outdir reals/0.png", "it is not a folder"),
    ],
)
def test_bad_input_is_named(run, tmp_path, flags, words):
    save_fakes(tmp_path / "reals", range(2))
    assert_refused(run("diagnose", *flags.split()), words)
