"""generate.py and style_mixing.py."""

import errno
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence

from tests.support import REFERENCE
from tests.support.commands import assert_refused, python
from tests.support.drawn import CONDITIONAL, RGB, generator, levels_apart, mp4_frames, pixels, seed_ws
from training.snapshots.writer import write_snapshot


@pytest.fixture
def generate(run):
    return lambda flags, network=RGB: run("generate", "--network", network, "--outdir", "out", *flags.split())


@pytest.fixture
def mix(run):
    return lambda flags, network=RGB: run("style_mixing", "--network", network, "--outdir", "out", *flags.split())


def test_seed_85_is_within_one_level_of_nvidias_picture(tmp_path):
    result = python("generate.py", "--network", RGB, "--seeds", 85, "--trunc", 0.7, "--outdir", tmp_path)
    assert result.returncode == 0, result.stderr
    assert os.listdir(tmp_path) == ["seed0085.png"]
    assert levels_apart(tmp_path / "seed0085.png", np.load(REFERENCE / "rgb.npz")["img_seed85_psi07"]) <= 1


def test_a_class_gives_the_recorded_grey_picture_in_any_batch(generate):
    arrays = np.load(REFERENCE / "conditional.npz")
    generate(f"--seeds 1,82-86 --batch-gpu 3 --trunc 0.7 --class {arrays['c'][0].argmax()}", CONDITIONAL)
    assert len(os.listdir("out")) == 6
    assert levels_apart("out/seed0085.png", arrays["img_seed85_psi07"]) <= 1


def test_projected_latents_give_the_recorded_pictures(generate):
    arrays = np.load(REFERENCE / "rgb.npz")
    np.savez_compressed("w.npz", w=arrays["ws"].astype(">f8"))
    assert "ignored" in generate("--projected-w w.npz --noise-mode none --seeds 1").stderr
    assert all(levels_apart(f"out/proj{n:02}.png", arrays["img_none"][n : n + 1]) <= 1 for n in range(8))


@pytest.mark.parametrize(
    "part", [np.s_[:2], np.s_[0], np.s_[:2, :1], np.s_[0, :1], np.s_[0, 0]], ids=["all", "one", "ws", "row", "vector"]
)
def test_a_bare_npy_is_drawn_in_each_shape_that_tools_save(generate, part):
    arrays = np.load(REFERENCE / "rgb.npz")  # Each of its ws has one w in all layers.
    np.save("w.npy", ws := arrays["ws"][part])
    assert generate("--projected-w w.npy --noise-mode none").returncode == 0
    assert len(os.listdir("out")) == (count := 2 if ws.ndim == 3 else 1)
    assert all(levels_apart(f"out/proj{n:02}.png", arrays["img_none"][n : n + 1]) <= 1 for n in range(count))


@pytest.mark.parametrize("flag", ["--grid", "--grid=true"])
def test_the_grid_has_the_images_in_reading_order(generate, flag):
    generate(f"{flag} --seeds 9,1-4")
    cells = [pixels(f"out/seed{seed:04}.png") for seed in (9, 1, 2, 3, 4)] + [np.zeros((32, 32, 3))]
    assert np.array_equal(pixels("out/grid.png"), np.vstack([np.hstack(cells[:3]), np.hstack(cells[3:])]))


def test_a_gif_loops_through_the_seeds(generate):
    generate("--seeds 1-3 --class 0 --frames 4 --video gif", CONDITIONAL)
    with Image.open("out/video.gif") as video:
        frames = [pixels(frame.convert("L")) for frame in ImageSequence.Iterator(video)]
        assert len(frames) == 12 and video.info["loop"] == 0
    assert all(np.abs(frames[4 * n] - pixels(f"out/seed000{n + 1}.png")).max() <= 1 for n in range(3))


def test_an_mp4_does_so_too_under_any_name(generate):
    generate("--seeds 1-3 --class 0 --frames 4 --video a:b$.MP4", CONDITIONAL)
    frames, stills = mp4_frames(Path("out/a:b$.MP4").absolute()), [pixels(f"out/seed000{n}.png") for n in (1, 2, 3)]
    assert len(frames) == 12
    assert [np.argmin([np.abs(frame - still).mean() for frame in frames]) for still in stills] == [0, 4, 8]


def test_a_video_is_an_mp4_by_default_and_needs_no_program(generate, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert generate("--seeds 1,2 --frames 2 --video").returncode == 0 and len(mp4_frames("out/video.mp4")) == 4


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "Give --seeds"),
        ("--seeds 5-3", "rising range"),
        ("--seeds 1,,2", "--seeds"),
        ("--seeds 4294967296", "4294967295"),
        ("--seeds 0-4000000000", "1,000,000"),
        ("--seeds 1 --trunc nan", "--trunc"),
        ("--seeds 1 --video gif", "at least 2 seeds"),
        ("--seeds 1,2 --video a.avi", ".mp4 or .gif"),
        ("--seeds 1-400000 --grid", "megapixels"),
        ("--seeds 1 --network absent.pkl", "no such file"),
        ("--seeds 1 --network .", "a folder"),
        ("--seeds 1 --network text", "no snapshot"),
        ("--seeds 1 --outdir text", "not a folder"),
        (f"--seeds 1 --network {CONDITIONAL}", "--class from 0 to 4"),
        (f"--seeds 1 --network {CONDITIONAL} --class 5", "--class from 0 to 4"),
        ("--projected-w absent.npz", "No such file"),
        ("--projected-w text", "array named w"),
        ("--projected-w objects.npz", "array named w"),
        ("--projected-w flat.npz", "[N, num_ws, w_dim]"),
        ("--projected-w nan.npz", "not finite"),
        ("--projected-w other.npz", "takes [N, 8, "),
        ("--projected-w deeper.npy", "[1, 18, 16]"),
        ("--projected-w objects.npy", ".npy file of numbers"),
    ],
    ids=lambda value: value.replace(str(REFERENCE), ""),
)
def test_bad_input_is_named_and_nothing_is_written(generate, flags, words):
    Path("text").write_text("words")
    arrays = {"objects": [[[None]]], "flat": np.zeros(3), "nan": [[[np.nan]]], "other": np.zeros((1, 18, 512))}
    for name, w in arrays.items():
        np.savez(name, w=w)
    np.save("deeper", np.zeros((18, 16)))
    np.save("objects", [None])
    assert_refused(generate(flags), words)
    assert not Path("out").exists()


def test_a_gif_too_large_for_memory_is_refused_before_any_work(generate, monkeypatch):
    monkeypatch.setattr("training.inference.media._MAX_GIF_PIXELS", 99 * 32 * 32)
    assert_refused(generate("--seeds 1,2 --video gif"), "may have 99 frames", "would have 100")
    assert not Path("out").exists()


def test_a_full_disk_is_reported_and_leaves_no_part_of_a_file(generate, monkeypatch):
    def no_space(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", no_space)
    assert_refused(generate("--seeds 1-20"), "No space left", status=1)
    assert not os.listdir("out")


def test_a_network_that_has_diverged_is_reported_and_draws_no_black_pictures(generate):
    G = generator(RGB)
    G.synthesis.b8.conv1.bias[0] = torch.nan
    write_snapshot(Path("diverged.pkl"), {"G_ema": G})
    assert_refused(generate("--seeds 1", "diverged.pkl"), "has diverged", status=1)
    assert not os.listdir("out")


def test_drawing_again_keeps_each_earlier_file_that_differs(generate):
    def files():
        return {path.name: path.read_bytes() for path in Path("out").iterdir()}

    flags = "--seeds 1,2 --frames 1 --video gif --trunc"
    generate(f"{flags} 1")
    first = files()
    assert not generate(f"{flags} 1").stderr and files() == first
    assert "Kept 2 earlier files in out, as seed0001.png.~1~" in generate(f"{flags} 0.5").stderr
    second = {name: files()[name] for name in first}
    generate(f"{flags} 0.2")
    G = generator(RGB)
    assert len(files()) == 9 and levels_apart("out/seed0001.png", G.synthesis(seed_ws(G, 1, None, 0.2), "const")) <= 1
    assert all((files()[f"{name}.~1~"], files()[f"{name}.~2~"]) == (first[name], second[name]) for name in first)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("legacy --dest a.pkl --source", "a.pkl"),
        ("legacy --dest a.safetensors --source", "a.safetensors"),
        ("legacy --dest a.pt --source", "a.pt"),
        ("directions --count 1 --outdir . --network", "directions.npz"),
        ("gen_video --seeds 1,2 --w-frames 1 --output a.mp4 --network", "a.mp4"),
    ],
)
def test_no_command_destroys_a_file_that_has_its_outputs_name(run, command, name):
    Path(name).write_text("a week's work")
    assert f"{name}.~1~" in run(*command.split(), RGB).stderr
    assert Path(f"{name}.~1~").read_text() == "a week's work" and Path(name).stat().st_size > 500


def test_mixing_takes_the_named_styles_from_the_column(mix):
    mix("--rows 1,2 --cols 2,7,8 --styles 0-2,5 --trunc 0.5 --batch-gpu 3")
    assert sorted(os.listdir("out")) == [f"{name}.png" for name in "1-1 1-2 1-7 1-8 2-2 2-7 2-8 7-7 8-8 grid".split()]
    G = generator(RGB)
    ws = seed_ws(G, 1, truncation=0.5)
    ws[:, [0, 1, 2, 5]] = seed_ws(G, 7, truncation=0.5)[:, [0, 1, 2, 5]]
    assert levels_apart("out/1-7.png", G.synthesis(ws, "const")) <= 1
    layout = [["", "2-2", "7-7", "8-8"], ["1-1", "1-2", "1-7", "1-8"], ["2-2", "2-2", "2-7", "2-8"]]
    rows = [np.hstack([pixels(f"out/{name}.png") if name else np.zeros((32, 32, 3)) for name in row]) for row in layout]
    assert np.array_equal(pixels("out/grid.png"), np.vstack(rows))


def test_the_default_styles_suit_a_small_network_and_named_ones_must_exist(mix):
    assert_refused(mix("--rows 1 --cols 2 --class 3 --styles 0-6", CONDITIONAL), "no layer 6", "0-5")
    mix("--rows 1 --cols 2 --class 3", CONDITIONAL)
    G = generator(CONDITIONAL)
    row, column = (seed_ws(G, seed, torch.eye(5)[3:4]) for seed in (1, 2))
    assert levels_apart("out/1-2.png", G.synthesis(torch.cat([column[:, :3], row[:, 3:]], 1), "const")) <= 1
