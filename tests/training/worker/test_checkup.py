"""A run's checks of its own snapshots, --holdout, and the commands that the findings come with."""

import dataclasses
import json
import shlex
import shutil
from unittest import mock

import numpy as np
import pytest
from PIL import Image

import training
from tests.support import ROOT
from tests.support.commands import MINIMAL, SPECK_HERE, going_on, last_digest, python, train, write_images
from tests.support.run_files import add_health, add_score, snapshot_name
from training.config.derivation import base_recipe, make_recipe
from training.config.run_config import RunConfig
from training.config.sizes import ImageShape
from training.data.dataset import SAMPLE, open_dataset
from training.diagnosis.cures import Training, cures_for
from training.diagnosis.examiner import Examiner
from training.inference.diagnosing import _history
from training.rundir.health import Figures, HealthLine, read_health
from training.rundir.logs import best_snapshots, rewind
from training.rundir.points import prune_snapshots
from training.rundir.record import read_manifest
from training.snapshots.reader import load_file
from training.snapshots.writer import write_snapshot

# Four steps of 16 images, with a snapshot after each.
STEPS = ("--batch", 16, "--kimg", 0.064, "--tick", 0.016, "--snap", 1, "--aug", "fixed", "--p", 1)


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    """A run on 32 images, with 16 more held out."""
    return train(tmp_path_factory.mktemp("checked"), *MINIMAL, *STEPS, "--holdout", 16)


def test_each_snapshot_but_the_first_is_checked_and_logged(checked):
    lines = training.Run(checked).health
    assert [line["kimg"] for line in lines] == [0.032, 0.048, 0.064]
    assert all(line[name] is not None for line in lines for name in ("variety", "copies", "leak", "score_held_out"))
    assert all(line["score_trained"] != line["score_held_out"] for line in lines)
    log = (checked / "log.txt").read_text()
    assert log.count("\n  health  variety") == 3
    assert "32 images, and 16 held out" in log
    # The run is too young for whatever it finds to be an alarm.
    assert "Warning" not in log
    assert "Held-out images" in (checked / "report.html").read_text()


def test_neither_the_checks_nor_the_held_out_images_reach_the_weights(checked, tmp_path):
    unchecked = train(tmp_path, *MINIMAL, *STEPS, "--subset", 32, "--snap", 100)
    assert len(read_health(unchecked)) == 1
    assert last_digest(unchecked) == last_digest(checked)


def test_the_discriminators_view_is_of_the_reals_in_the_grids_corner(checked, tmp_path):
    def corner(folder, name):
        return np.asarray(Image.open(folder / name), int)[:64, :64]

    assert np.abs(corner(checked, "reals_augmented.png") - corner(checked, "reals.png")).mean() > 20
    shutil.copytree(checked, folder := tmp_path / "run")
    train(tmp_path, "--resume", folder, "--kimg", 0.08, "--p", 0)
    assert np.abs(corner(folder, "reals_augmented.png") - corner(folder, "reals.png")).mean() < 3
    train(tmp_path, "--resume", folder, "--kimg", 0.096, "--aug", "noaug")
    assert not (folder / "reals_augmented.png").exists()


def test_held_out_images_are_apart_from_the_others_whatever_the_flips_and_labels():
    whole = open_dataset(SAMPLE, cond=True, subset=50, seed=3)
    split = open_dataset(SAMPLE, cond=True, subset=50, seed=3, holdout=20, mirror=True)
    assert (len(split), len(split.held_out)) == (60, 40)
    assert sorted(split.names + split.held_out.names) == list(whole.names)
    label_of = dict(zip(whole.names, whole.labels.values, strict=True))
    for part in (split, split.held_out):
        assert part.labels.values.tolist() == [label_of[name] for name in part.names * 2]
    with pytest.raises(training.InputError, match="--holdout 50 leaves none of 50 images"):
        open_dataset(SAMPLE, subset=50, holdout=50)


def test_other_images_are_refused_under_holdout_since_it_would_choose_anew(checked, tmp_path):
    data = tmp_path / "others"
    data.mkdir()
    for number, image in enumerate(open_dataset(SAMPLE, subset=48, seed=1).read(range(48))):
        Image.fromarray(image[0]).convert("RGB").save(data / f"{number}.png")
    with pytest.raises(training.InputError, match="--holdout would then hold out images that"):
        going_on("--resume", checked, "--kimg", 1, "--data", data, "--accept-data-change")


@pytest.mark.parametrize(
    ("finding", "p", "holds"),
    [
        ("collapse", 1, lambda before, after: after.gamma > 3 * before.gamma),
        ("copies", 1, lambda before, after: after.ada_target == 0.4 and after.gamma > before.gamma),
        ("leak", 1, lambda before, after: (after.max_p, after.augment_p, after.ada_target) == (0.6, 0, 0.6)),
        ("leak", 0.9, lambda before, after: after.max_p == 0.6),
        ("leak", 0.6, lambda before, after: set(before.transforms) - set(after.transforms) == {"rotate", "rotate90"}),
    ],
)
def test_a_cure_branches_from_the_last_sound_snapshot_with_settings_that_help(checked, finding, p, holds):
    recipe = read_manifest(checked).settings.recipe
    # Below 1, p is taken to be ADA's own choice.
    known = recipe if p == 1 else dataclasses.replace(recipe, augment_p=0, ada_target=0.6)
    usual = base_recipe("auto", ImageShape(1, 8, 8), 16)
    shares = {"copies": 0.5, "copies_among_reals": 0, "leak": 0.5, "leak_among_reals": 0}
    figures = Figures(variety=0.1, **shares, leak_kind="turned", findings=[finding])
    history = [HealthLine(kimg=0.032), *(HealthLine(kimg=kimg, findings=[finding]) for kimg in (0.048, 0.064))]
    (cure,) = cures_for(figures, history, Training(recipe=known, usual=usual, p=p, folder=checked, flags=()))
    start, inputs = going_on(*shlex.split(cure.command)[2:], *([] if p == 1 else ["--aug", "ada"]))
    assert (cure.since_kimg, start.point.kimg, start.continues) == (0.048, 0.032, False)
    assert holds(recipe, inputs.recipe)
    assert not [note for note in inputs.notes if "Warning" in note]


def test_the_cure_raises_gamma_above_that_of_a_batch_that_is_still_small():
    recipe = make_recipe(RunConfig(batch=64, batch_start=8), ImageShape(3, 256, 256))
    known = Training(recipe=recipe, usual=recipe, p=0, folder=None, flags=(), visible_devices="2")
    (cure,) = cures_for(Figures(variety=0.1, findings=["collapse"]), [], known)
    # At batch 8, gamma is 0.0002 * 256 * 256 / 8 = 1.64.
    assert cure.command == "CUDA_VISIBLE_DEVICES=2 python train.py --gamma 3.28"


def test_keep_spares_the_last_snapshot_from_before_a_finding(tmp_path):
    for kimg in (4, 8, 12, 16):
        (tmp_path / snapshot_name(kimg)).touch()
        add_health(tmp_path, kimg + 0.1, *(["copies"] if kimg > 8 else []))
    prune_snapshots(tmp_path, snapshot_name(16), keep=1)
    assert sorted(path.name for path in tmp_path.glob("*.pkl")) == [snapshot_name(8), snapshot_name(16)]


@pytest.mark.thorough
def test_a_snapshot_whose_check_was_cut_short_is_checked_when_the_run_continues(checked, tmp_path):
    shutil.copytree(checked, folder := tmp_path / "run")
    (folder / "health.jsonl").unlink()
    train(tmp_path, "--resume", folder, "--kimg", 0.08)
    assert [line.kimg for line in read_health(folder)] == [0.064, 0.08]
    assert read_health(folder)[0].variety == pytest.approx(read_health(checked)[-1].variety, rel=1e-4)


@pytest.mark.thorough
def test_the_checked_fakes_have_each_label_as_often_as_the_reals_do(tmp_path, monkeypatch):
    """A grid gives half of its rows to the rare class, whose pictures may well be more alike than the others."""
    data = write_images(tmp_path / "data", range(64))
    (data / "dataset.json").write_text(json.dumps({"labels": [[f"{n:03}.png", int(n < 4)] for n in range(64)]}))
    seen = []
    examine = Examiner.examine
    monkeypatch.setattr(Examiner, "examine", lambda *arguments: seen.append(arguments[2]) or examine(*arguments))
    training.train(data=data, cond=True, kimg=0.008, outdir=tmp_path / "runs", **SPECK_HERE | {"subset": None})
    assert (seen[0] < 4).mean() == 4 / 64


def test_a_collapsed_snapshot_is_the_best_only_if_there_is_no_other(tmp_path):
    for kimg, score in ((4, 9), (8, 1)):
        add_score(tmp_path, "fid50k_full", kimg, {"fid50k_full": score})
    add_health(tmp_path, 4.1, "copies")
    add_health(tmp_path, 8.1, "collapse")
    assert best_snapshots(tmp_path) == {"fid50k_full": snapshot_name(4)}
    add_health(tmp_path, 4.2, "collapse")
    assert best_snapshots(tmp_path) == {"fid50k_full": snapshot_name(8)}


def test_a_restart_forgets_the_checks_of_the_steps_that_it_repeats(tmp_path):
    for kimg in (4, 8, 12):
        add_health(tmp_path, kimg)
    rewind(tmp_path, 250, 3, 8)
    assert [line.kimg for line in read_health(tmp_path)] == [4, 8]


def test_diagnose_finds_where_a_finding_began_in_few_looks_if_the_run_has_no_record_of_it(tmp_path):
    for kimg in range(0, 400, 4):
        (tmp_path / snapshot_name(kimg)).touch()
    looks = []

    def figures_of(path):
        looks.append(path)
        return Figures(findings=["copies"] if path.name >= snapshot_name(124) else [])

    run = mock.Mock(kimg=396, snapshots=[], training=mock.Mock(folder=tmp_path))
    history = _history(run, Figures(findings=["copies"]), figures_of, by_pixels=True)
    assert max(line.kimg for line in history if not line.findings) == 120
    assert min(line.kimg for line in history if line.findings) == 124
    assert len(looks) <= 7


@pytest.mark.thorough
def test_a_collapse_reaches_the_events_the_report_and_diagnose_and_is_announced_once(checked, tmp_path):
    contents = load_file(training.Run(checked).snapshot())
    for key in ("G", "G_ema"):
        for name, tensor in contents[key].named_parameters():
            if name.endswith("affine.weight"):
                tensor.data.zero_()
    write_snapshot(flat := tmp_path / "flat.pkl", contents)
    events = []
    settings = {"subset": 48, "batch": 16, "kimg": 0.064, "tick": 0.016, "snap": 1, "workers": 1, "glr": 0}
    run = training.train(resume=flat, outdir=tmp_path, on_event=events.append, **settings)
    checks = [event for event in events if isinstance(event, training.HealthChecked)]
    assert [check.findings for check in checks] == [("collapse",)] * 3
    assert (run.folder / "log.txt").read_text().count("Warning: the generator has collapsed") == 1
    assert "--branch" in (run.folder / "report.html").read_text()

    found = json.loads(python(ROOT / "diagnose.py", "--network", run.folder, "--json", "--num-images", 64).stdout)
    assert (found["findings"], found["reals"]) == (["collapse"], 48)
    branch = python(*shlex.split(found["cures"][0]["command"])[1:], "--kimg", 0.032)
    assert branch.returncode == 0, branch.stderr
