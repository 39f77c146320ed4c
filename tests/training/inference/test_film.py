"""The videos of generate.py and gen_video.py, and the curves that they follow."""

import os
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageSequence

from tests.support.commands import assert_refused
from tests.support.drawn import CONDITIONAL, RGB, generator, levels_apart, pixels, seed_ws
from training.inference import film

KEYS = np.random.default_rng(0).normal(size=(5, 2, 4)).astype(np.float32)


def along(curve, *positions):
    return curve(lambda places: KEYS[places], len(KEYS), np.array(positions))


@pytest.fixture
def frames(run, monkeypatch):
    """Runs a command, and returns the frames that it would have encoded."""

    def draw(flags, command="generate", network=RGB):
        found = []
        monkeypatch.setattr(
            film, "write_video", lambda path, pictures, fps: found.extend(one.copy() for one in pictures)
        )
        where = ["--outdir", "out"] if command == "generate" else ["--output", "out/a.mp4"]
        result = run(command, "--network", network, *where, *flags.split())
        assert result.returncode == 0, result.stderr
        return found

    return draw


def shows(frame, ws):
    return levels_apart(frame, generator(RGB).synthesis(ws, "const")) <= 1


@pytest.mark.parametrize("curve", [film.spline, film.cubic, film.linear, film.spherical])
def test_a_curve_passes_its_keys_and_closes(curve):
    np.testing.assert_allclose(along(curve, 0, 1, 2, 3, 4, 5), KEYS[[0, 1, 2, 3, 4, 0]], atol=1e-5)


@pytest.mark.parametrize("curve", [film.spline, film.cubic])
def test_a_spline_has_no_jolt_at_a_key(curve):
    for place in range(6):
        before, at, after = along(curve, place - 1e-3, place, place + 1e-3)
        assert np.abs((after - at) - (at - before)).max() < 0.05 * np.abs(after - at).max()


def test_the_cubic_is_the_periodic_spline_that_solving_for_it_gives():
    ring = np.eye(5)
    bends = np.linalg.solve(
        4 * ring + np.roll(ring, 1, 0) + np.roll(ring, -1, 0),
        6 * (np.roll(KEYS, 1, 0) - 2 * KEYS + np.roll(KEYS, -1, 0)).reshape(5, -1),
    )
    middle = (KEYS[1] + KEYS[2]) / 2 - (bends[1] + bends[2]).reshape(2, 4) / 16
    np.testing.assert_allclose(along(film.cubic, 1.5)[0], middle, atol=1e-5)


def test_the_spherical_way_keeps_the_length_that_the_straight_one_loses():
    lengths = np.linalg.norm(KEYS[:2], axis=-1).mean(0)
    np.testing.assert_allclose(np.linalg.norm(along(film.spherical, 0.5)[0], axis=-1), lengths, rtol=1e-5)
    assert (np.linalg.norm(along(film.linear, 0.5)[0], axis=-1) < lengths).all()


@pytest.mark.parametrize("loop", ["circular", "noise"])
def test_a_loop_around_a_seed_starts_there_and_returns_in_even_steps(frames, loop):
    found = [pixels(frame) for frame in frames(f"--seeds 3 --loop {loop} --frames 40 --no-images")]
    assert len(found) == 40 and os.listdir("out") == []
    assert (
        levels_apart(
            Image.fromarray(found[0].astype(np.uint8)), generator(RGB).synthesis(seed_ws(generator(RGB), 3), "const")
        )
        <= 1
    )
    steps = [np.abs(found[n] - found[n - 1]).mean() for n in range(40)]
    assert 0 < steps[0] <= 1.5 * max(steps[1:])


def test_a_sweep_goes_from_one_truncation_to_the_other_and_back(frames):
    found, G = frames("--seeds 3 --trunc 0:1.5 --frames 4"), generator(RGB)
    assert all(shows(frame, seed_ws(G, 3, None, psi)) for frame, psi in zip(found, (0, 0.75, 1.5, 0.75), strict=True))


def test_several_projections_are_all_drawn_and_morph_into_each_other(frames):
    G = generator(RGB)
    first, second = seed_ws(G, 1), seed_ws(G, 2)
    np.savez("a.npz", w=first)
    np.savez("b.npz", w=second)
    found = frames("--projected_w a.npz --projected-w b.npz --loop linear --frames 2")
    assert sorted(os.listdir("out")) == ["proj00.png", "proj01.png"]
    assert len(found) == 4 and shows(found[1], (first + second) / 2) and shows(found[2], second)


@pytest.mark.parametrize(
    ("command", "flags"), [("generate", "--video-grid 2x1 --frames 2"), ("gen_video", "--grid=2x1 --w-frames=2")]
)
def test_each_cell_of_a_grid_has_its_own_run_of_seeds(frames, command, flags):
    found, G = frames(f"--seeds 1-4 {flags}", command), generator(RGB)
    assert len(found) == 4
    for frame, left, seed in (0, 0, 1), (2, 0, 2), (0, 32, 3), (2, 32, 4):
        assert shows(found[frame].crop((left, 0, left + 32, 32)), seed_ws(G, seed))


def test_dvschultzs_interpolation_ends_before_its_last_seed_and_writes_no_images(frames):
    assert len(frames("--process interpolation --seeds 1,2,3 --frames 3")) == 6 and not os.listdir("out")


def test_a_video_goes_from_class_to_class(frames):
    found = frames("--seeds 1 --class 0,3 --video --frames 2", network=CONDITIONAL)
    assert np.abs(pixels(found[2]) - pixels("out/seed0001-class3.png")).max() <= 1


def test_the_rate_is_in_the_file(run):
    for name in "a.mp4", "a.gif":
        run("generate", "--network", RGB, "--outdir", ".", *f"--seeds 1,2 --frames 2 --fps 40 --video {name}".split())
    with av.open("a.mp4") as video, Image.open("a.gif") as gif:
        assert video.streams.video[0].average_rate == 40
        assert sum(frame.info["duration"] for frame in ImageSequence.Iterator(gif)) == 100


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--seeds 1 --no-images", "nothing to write"),
        ("--seeds 1-3 --video-grid 2x1", "multiple"),
        ("--seeds 1,2 --loop circular", "one seed"),
        ("--seeds 1,2 --video --radius 1", "--radius needs"),
        ("--seeds 1,2 --video gif --fps 60", "50 frames a second"),
        ("--seeds 1-9999 --video --frames 9999", "1,000,000 frames"),
        ("--seeds 1 --amount 2", "needs --direction"),
    ],
)
def test_an_impossible_video_is_refused_before_anything_is_drawn(run, flags, words):
    assert_refused(run("generate", "--network", RGB, "--outdir", "out", *flags.split()), words)
    assert not Path("out").exists()


def test_gen_images_takes_stylegan3s_command_line_and_says_what_has_no_effect(run):
    result = run("gen_images", f"--network={RGB}", *"--outdir=out --trunc=1 --seeds=2 --rotate=5".split())
    assert "no effect" in result.stderr and shows("out/seed0002.png", seed_ws(generator(RGB), 2))
