"""Whole runs with an extension: the examples, what the run folder keeps, and going on."""

import hashlib
import shutil

import pytest

import training
from tests.support.commands import (
    SPECK,
    assert_refused,
    assert_same_networks,
    going_on,
    last_digest,
    manifest,
    python,
    train,
    with_faults,
)
from tests.support.extensions import ARRAY, DIFFAUGMENT, HINGE, every_function
from tests.support.torchrun import on_two_nodes
from training import InputError

SMALL = {"cbase": 32, "cmax": 4, "batch": 4, "workers": 1, "resolution": 8, "subset": 16, "metrics": "none"}
EXACT = (*SPECK, *"--resolution 8 --subset 16 --batch 6 --kimg 0.03 --precision fp64 --cond 1".split())


def train_here(**settings):
    return training.train(**SMALL, in_process=True, **settings).folder


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A run of two steps with every function. Whenever its file is executed, a file named `executed` appears."""
    home = tmp_path_factory.mktemp("extended")
    path = every_function(home)
    path.write_text(path.read_text() + ARRAY.read_text() + f"open({str(home / 'executed')!r}, 'w').close()\n")
    return train_here(outdir=home / "runs", extend=path, kimg=0.008, deterministic=True), path


@pytest.fixture
def run(original, tmp_path):
    """A copy of that run, and its extension."""
    folder, path = original
    path.with_name("executed").unlink(missing_ok=True)
    return shutil.copytree(folder, tmp_path / "runs" / folder.name), path


def test_the_run_has_the_files_digest_and_a_copy_and_its_snapshots_have_neither(run):
    folder, path = run
    digest = hashlib.sha256(path.read_bytes()).hexdigest()
    assert manifest(folder)["recipe"]["extension"] == digest
    assert (folder / "extension.py").read_bytes() == path.read_bytes()
    assert f"Extension: {path}" in (folder / "log.txt").read_text()
    snapshot = max(folder.glob("*.pkl")).read_bytes()
    assert not any(word in snapshot for word in (digest[:12].encode(), b"image_loss", b"ExtensionFile"))


@pytest.mark.parametrize("flags", ["--resume {}", "--resume {} --branch", "--reproduce {}", "--config {}/config.toml"])
def test_the_copy_is_never_executed_unasked(run, flags):
    folder, path = run
    result = python("train.py", *flags.format(folder).split(), "--outdir", folder.parent)
    assert_refused(result, "Code is never run unless you name it, so add --extend")
    assert not path.with_name("executed").exists() and list(folder.parent.iterdir()) == [folder]


def test_an_edited_file_is_refused_without_being_executed(run, tmp_path):
    folder, path = run
    (edited := tmp_path / "edited.py").write_text(path.read_text() + "# Another version.\n")
    with pytest.raises(InputError, match=r"is another file, or has been edited.*extension\.py"):
        going_on("--resume", folder, "--extend", edited)
    assert not path.with_name("executed").exists()


def test_a_continued_run_equals_one_from_its_config_and_reproduces(run, tmp_path):
    folder, path = run
    settings = {"kimg": 0.016, "in_process": True, "workers": 1}
    again = training.train(folder / "config.toml", extend=path, outdir=tmp_path / "again", **settings).folder
    training.train(resume=folder, extend=folder / "extension.py", **settings)
    assert last_digest(folder) == last_digest(again) and last_digest(folder)[0] == 4
    result = python("train.py", "--reproduce", folder, "--extend", path, "--outdir", tmp_path, "--in-process")
    assert result.returncode == 0 and "Reproduced" in result.stdout, result.stdout + result.stderr


def test_a_stopped_run_names_the_file_and_a_run_without_one_cannot_gain_one(tmp_path):
    def stop(event):
        raise training.Stop

    folder = train_here(outdir=tmp_path, extend=HINGE, kimg=1, on_event=stop)
    assert f"To continue: python train.py --extend {HINGE} " in (folder / "log.txt").read_text()
    with pytest.raises(InputError, match="was trained without --extend"):
        going_on("--resume", train_here(outdir=tmp_path, kimg=0.004), "--extend", HINGE)
    start, _ = going_on("--resume", "latest", "--outdir", tmp_path, "--extend", HINGE)
    assert start.point.folder == folder


def test_the_array_example_trains_on_its_classes(tmp_path):
    folder = train_here(outdir=tmp_path, extend=ARRAY, cond=True, kimg=0.004)
    assert "array_dataset.zip: 16 images, 8x8 RGB, labels of width 2" in (folder / "log.txt").read_text()


@pytest.mark.thorough
def test_diffaugment_gives_the_same_weights_on_one_rank_and_on_three(tmp_path):
    flags = (*EXACT, "--aug", "noaug")
    alone = train(tmp_path, *flags, "--extend", DIFFAUGMENT, "--in-process")
    rig = ("--rig", "p40,2xp100", "--batch-split", "1,3,2", "--batch-gpu", "2")
    assert_same_networks(train(tmp_path, *flags, "--extend", DIFFAUGMENT, *rig), alone)
    with pytest.raises(AssertionError, match="not close"):
        assert_same_networks(train(tmp_path, *flags, "--in-process"), alone)


@pytest.mark.thorough
def test_two_machines_train_as_one_does_and_restart_although_the_file_has_gone(tmp_path):
    flags = (*EXACT, "--extend", path := every_function(tmp_path))
    alone = train(tmp_path / "alone", *flags, "--in-process")
    faults = with_faults(tmp_path, f"1 2 move {path} {path}.old", "1 3 die")
    results = on_two_nodes(tmp_path, flags, (1, "--rig p40"), (1, "--rig p100"), env=faults)
    assert [status for status, _ in results] == [0, 0] and "Restart 1" in results[0][1], results
    assert_same_networks(max((tmp_path / "0").iterdir()), alone)
