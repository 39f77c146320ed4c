import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from tests.support.commands import assert_refused
from tests.support.drawn import CONDITIONAL, RGB, generator, levels_apart, mp4_frames, pixels
from training.inference.project import autocorrelation, compared, learning_rate
from training.snapshots.writer import write_snapshot


class MeanSquare(torch.nn.Module):
    """Stands in for LPIPS."""

    def embed(self, images):
        return images.flatten(1) / images[0].numel() ** 0.5


@pytest.fixture
def project(run, monkeypatch):
    monkeypatch.setattr("training.inference.project.load_lpips", lambda weights: MeanSquare())
    Image.new("RGB", (40, 30), "grey").save("grey.jpg")
    return lambda flags, network=RGB: run("projector", "--network", network, "--outdir", "out", *flags.split())


@pytest.mark.parametrize(("space", "noise"), [("w", "search"), ("w+", "const")])
def test_projecting_a_generated_image_recovers_it(run, project, space, noise):
    G = generator(CONDITIONAL)
    for name, parameter in G.named_parameters():
        if name.endswith("noise_strength") and noise == "search":  # here it is as strong as w, and a search drops it
            parameter.zero_()
    write_snapshot(Path("net.pkl"), {"G_ema": G})
    for psi in (0, 0.7):
        run("generate", "--network", "net.pkl", "--seeds", 3, "--class", 1, "--trunc", psi, "--outdir", psi)
    flags = f"--class 1 --num-steps 120 --space {space} --noise-mode {noise} --save-video 0"
    project(f"--target 0.7/seed0003.png {flags}", "net.pkl")
    target, found, mean = map(pixels, ("0.7/seed0003.png", "out/proj.png", "0/seed0003.png"))
    assert np.abs(found - target).mean() < 0.1 * np.abs(mean - target).mean()
    assert np.array_equal(pixels("out/target.png"), target)

    w = np.load("out/projected_w.npz")["w"]
    assert w.shape == (1, G.num_ws, G.w_dim) and (w == w[:, :1]).all() == (space == "w")
    assert levels_apart("out/proj.png", G.synthesis(torch.from_numpy(w), "const")) <= 1


def test_the_seed_fixes_the_result(project):
    found = []
    for seed in (1, 1, 2):
        project(f"--target grey.jpg --num-steps 3 --save-video 0 --seed {seed}")
        found.append(np.load("out/projected_w.npz")["w"])
    assert np.array_equal(found[0], found[1]) and not np.array_equal(found[0], found[2])


def test_the_video_shows_the_target_beside_the_steps(project, monkeypatch):
    monkeypatch.setattr("training.inference.project._MAX_VIDEO_FRAMES", 4)
    project("--target grey.jpg --num-steps 7")
    frames = mp4_frames("out/proj.mp4")
    assert len(frames) == 4 and frames[0].shape == (32, 64, 3)
    assert np.abs(frames[-1][:, :24] - 128).max() < 8 < np.abs(frames[-1][:, 32:] - 128).max()


def test_the_video_can_be_left_out(project):
    project("--target grey.jpg --num-steps 1 --save-video 0")
    assert sorted(os.listdir("out")) == ["proj.png", "projected_w.npz", "target.png"]


def test_a_bad_target_or_missing_weights_are_named_before_any_work(run):
    Image.effect_noise((64, 64), 50).save("whole.png")
    Path("cut.png").write_bytes(Path("whole.png").read_bytes()[:500])
    flags = ("projector", "--network", RGB, "--outdir", "out", "--save-video", 0, "--weights", ".", "--target")
    for target, words in (
        ("absent.png", "No such file"),
        ("cut.png", "cut.png"),
        (RGB, "not a"),
        ("whole.png", "LPIPS"),
    ):
        assert_refused(run(*flags, target), words)
    assert not Path("out").exists()


def test_the_rate_rises_over_a_twentieth_and_falls_over_a_quarter():
    rates = [learning_rate(progress) for progress in (0, 0.025, 0.05, 0.75, 0.875, 1)]
    assert rates == pytest.approx([0, 0.05, 0.1, 0.1, 0.05, 0])


def test_the_noise_penalty_counts_both_axes_at_each_scale_down_to_8_px():
    stripes = torch.tensor([1.0, -1.0]).repeat(32, 16)  # -1 across, 1 along, and nothing once averaged
    assert [float(autocorrelation(plane)) for plane in (torch.ones(32, 32), torch.ones(4, 4), stripes)] == [6, 2, 2]


def test_large_images_are_compared_at_256_px():
    assert [compared(torch.zeros(1, 1, side, side)).shape[-1] for side in (64, 256, 1024)] == [64, 256, 256]


def test_each_picture_of_a_folder_gets_its_own_results_and_one_file_has_all(project):
    os.mkdir("photos")
    for name in "red", "blue":
        Image.new("RGB", (40, 30), name).save(f"photos/{name}.png")
    assert project("--target photos --num_steps 2 --save_video 0").returncode == 0
    assert pixels("out/red/target.png")[0, 0].tolist() == [255, 0, 0]
    each = [np.load(f"out/{name}/projected_w.npz")["w"][0] for name in ("blue", "red")]
    assert np.array_equal(np.load("out/projected_w.npz")["w"], each) and not np.array_equal(*each)
