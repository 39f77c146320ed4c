"""Stopping and continuing."""

import json
import re
import shutil
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support import ROOT
from tests.support.commands import (
    TINY,
    assert_refused,
    last_digest,
    last_snapshot,
    manifest,
    python,
    statistics,
    train,
    with_faults,
)
from training.logs.tensorboard import TensorBoard
from training.rundir.folder import RunFolder
from training.rundir.points import prune_snapshots

# 20 steps, with ADA moving p, and ticks of four. Step 7 is within a tick, and within ADA's interval.
FLAGS = (*TINY, *"--batch 6 --kimg 0.12 --tick 0.024 --cond 1 --mirror 1 --freezed 1 --target 0 --seed 3".split())


def resume(folder, *flags):
    return python("train.py", "--resume", folder, *flags, "--in-process")


@pytest.fixture(scope="module")
def stopped_once(tmp_path_factory):
    outdir = tmp_path_factory.mktemp("stopped")
    env = with_faults(outdir, "0 6 stop") | {"CUDA_VISIBLE_DEVICES": ""}
    assert python("train.py", "--outdir", outdir, *FLAGS, "--in-process", env=env).returncode == 143
    return next(outdir.glob("0*"))


@pytest.fixture
def stopped(stopped_once, tmp_path):
    return shutil.copytree(stopped_once, tmp_path / "runs" / stopped_once.name)


def test_a_continued_run_is_the_uninterrupted_one_bit_for_bit_whatever_it_writes(stopped, tmp_path):
    often = ("--snap", "1", "--state-minutes", "1e-6", "--workers", "2", "--keep", "1", "--keep-checkpoints", "2")
    whole = train(tmp_path / "whole", *FLAGS, *often, "--in-process")
    assert train(stopped.parent, "--resume", "latest") == stopped
    assert last_digest(stopped) == last_digest(whole) and last_digest(whole)[0] == 20

    def learning(folder):
        lines = statistics(folder)
        return {(n, key): line[key]["mean"] for n, line in enumerate(lines) for key in line if key[0] in "LP"}

    assert learning(stopped) == pytest.approx(learning(whole), rel=1e-12) and learning(whole)[5, "Progress/augment"] > 0
    assert re.findall(r"^tick (\d+)", (stopped / "log.txt").read_text(), re.MULTILINE) == list("012345")
    assert sorted(path.name[-14:-12] for path in whole.glob("*.safetensors")) == ["19", "20"]
    assert "has finished" in resume(stopped).stdout


@pytest.mark.thorough
@pytest.mark.exhaustive
def test_three_cards_may_become_two(tmp_path):
    flags = (*TINY, *"--batch 14 --kimg 0.25 --precision fp64 --cond 1 --target 0".split())
    three = ("--outdir", tmp_path / "runs", "--rig", "p40,2xp100", "--gpus", "all")
    assert python("train.py", *flags, *three, env=with_faults(tmp_path, "2 5 stop")).returncode == 143
    folder = train(tmp_path / "runs", "--resume", "latest", "--rig", "p100-12,p100", "--batch-gpu", "3")
    assert [len(entry["plan"]["ranks"]) for entry in manifest(folder)["plans"]] == [3, 2]
    found, alone = last_snapshot(folder), last_snapshot(train(tmp_path / "alone", *flags, "--in-process"))
    for name in ("G", "D", "G_ema", "augment_pipe"):
        torch.testing.assert_close(found[name].state_dict(), alone[name].state_dict(), rtol=0, atol=1e-6)


def test_a_damaged_state_gives_way_to_the_one_before_and_retuning_is_recorded_and_reproduced(stopped, tmp_path):
    assert resume(stopped, "--kimg", "0.06").returncode == 0
    newest = stopped / "training-state-000000010.safetensors"
    newest.write_bytes(newest.read_bytes()[:-1])
    result = resume(stopped, *FLAGS, "--kimg", "0.066", "--gamma", "2", "--glr", "0")
    assert f"{newest.name} is cut short or damaged, so using training-state-000000007" in result.stdout
    assert [line["Progress/kimg"]["mean"] for line in statistics(stopped)] == [0.006, 0.03, 0.054, 0.066]
    assert re.findall(r"^tick (\d+)", (stopped / "log.txt").read_text(), re.MULTILINE) == list("0123")
    plans = manifest(stopped)["plans"]
    assert [(plan["step"], plan["recipe"]["g_rate"]) for plan in plans] == [(0, 0.0025), (7, 0)]
    assert "--gamma changes from 0.0341333 to 2." in plans[1]["reason"]
    again = python("train.py", "--reproduce", stopped, "--outdir", stopped.parent, "--in-process")
    assert again.returncode == 0 and "match at 3 snapshots, up to 0.066 kimg" in again.stdout, again.stderr
    assert str(stopped) in python("train.py", "--resume", "latest", "--outdir", stopped.parent).stdout


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--cbase 64 --cmax 4", ["--cbase 64 (the run has --cbase 128)", "--cmax 4 (the run has --cmax 8)"]),
        ("--seed 0 --cond 0", ["--seed 0", "--cond 0 (the run has --cond 1)"]),
        ("--resolution 16 --nkimg 5", ["--resolution 16 (the run has none)", "--resume-kimg 5"]),
        ("--kimg 0.01", ["at 0.042 kimg already"]),
        ("--benchmark", ["cannot continue"]),
    ],
)
def test_a_changed_recipe_is_refused_by_name(stopped, flags, words):
    assert_refused(resume(stopped, *flags.split()), *words)


def test_two_processes_cannot_continue_one_folder(stopped):
    with RunFolder() as folder:
        folder.take(stopped, None)
        assert_refused(resume(stopped), "is in use by process")
        assert resume(stopped, "--dry-run").returncode == 0


def test_a_dataset_is_known_by_its_contents(tmp_path):
    images = tmp_path / "project" / "images"
    images.mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(0, 256, (6, 8, 8), np.uint8)
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(images / f"{number}.bmp")
    (images / "2.bmp").write_text("<html>")
    flags = ("--data", images, *"--cbase 32 --cmax 4 --batch 4 --kimg 0.004 --metrics none --in-process".split())
    folder = train(images.parent / "runs", *flags)
    assert (folder / "log.txt").read_text().count("2.bmp is not an image. The next readable image takes its place") == 1

    moved = images.parent.rename(tmp_path / "moved")
    folder, images = moved / "runs" / folder.name, moved / "images"
    with zipfile.ZipFile(tmp_path / "packed.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for path in images.iterdir():
            archive.write(path, f"top/{path.name}")
    assert "has finished" in resume(folder).stdout
    assert "has finished" in resume(folder, "--data", tmp_path / "packed.zip").stdout
    Image.fromarray(pixels[2]).save(images / "2.bmp")  # mended
    (images / "3.bmp").write_text("")  # newly damaged
    assert "has finished" in resume(folder).stdout
    Image.fromarray(pixels[0]).save(images / "3.bmp")  # of the same size in bytes
    assert_refused(resume(folder), "is not the dataset of", "1 image: 3.bmp")
    (images / "3.bmp").unlink()
    assert_refused(resume(folder), "images (5, and 6 before)")
    shutil.rmtree(images)
    assert_refused(resume(folder), "Give its place with --data")


def test_a_state_of_format_1_still_continues_alike(tmp_path):
    """The expected weights were recorded with the fixture, by the run that was not interrupted."""
    fixtures, folder = ROOT / "tests" / "fixtures", tmp_path / "00000-old"
    folder.mkdir()
    shutil.copy(fixtures / "state-format-1.safetensors", folder / "training-state-000000006.safetensors")
    found = last_snapshot(train(tmp_path, "--resume", folder, "--in-process"))
    for key, expected in json.loads((fixtures / "state-format-1-outcome.json").read_text()).items():
        network, _, name = key.partition(".")
        assert found[network].state_dict()[name].flatten().tolist() == pytest.approx(expected, abs=1e-9)


def test_keep_spares_the_best_by_each_metric_and_later_ones(tmp_path):
    names = [f"network-snapshot-{kimg:06}.pkl" for kimg in range(8)]
    for name in [*names, "network-snapshot-mine.pkl"]:
        (tmp_path / name).touch()
    for metric, scores in {"fid50k_full": [9, 3, None, 4], "is50k_mean": [1, 2, 5, 3]}.items():
        lines = [
            json.dumps({"results": {metric: s}, "snapshot_pkl": n, "kimg": 0})
            for s, n in zip(scores, names, strict=False)
        ]
        lines.append(json.dumps({"results": {metric: 99}, "snapshot_pkl": names[1]}))  # calc_metrics.py, on other data
        (tmp_path / f"metric-{metric.removesuffix('_mean')}.jsonl").write_text("\n".join([*lines, '{"cut']))
    prune_snapshots(tmp_path, names[6], keep=2)
    assert sorted(path.stem[-4:] for path in tmp_path.glob("*.pkl")) == ["0001", "0002", "0005", "0006", "0007", "mine"]


def test_tensorboard_forgets_the_ticks_that_are_trained_again(tmp_path, monkeypatch):
    for now, (start, steps) in enumerate([(0, [0, 4, 8]), (5, [8, 12])]):
        monkeypatch.setattr("time.time", lambda now=now: 1e9 + now)
        board = TensorBoard(tmp_path, start)
        for step in steps:
            board.add(step, {"loss": now})
    events = EventAccumulator(str(tmp_path)).Reload().Scalars("loss")
    assert [(event.step, event.value) for event in events] == [(0, 0), (4, 0), (8, 1), (12, 1)]
