"""Branches, points in a run, and finding the run that a command means."""

import itertools
import json
import shutil

import pytest
from msgspec.structs import replace

import training
from dnnlib.errors import InputError
from tests.support import REFERENCE
from tests.support.commands import (
    SPECK,
    config_for,
    going_on,
    last_digest,
    manifest,
    python,
    statistics,
    train,
    with_faults,
    write_images,
)
from training.launch.nodes import Nodes
from training.rundir.checkpoint import checkpoint_files, newest_checkpoint, step_of, thin_checkpoints, write_checkpoint
from training.runs.continuation import has_finished
from training.runs.start import find_start
from training.snapshots.sources import snapshot_file

# Twelve steps from 7.976 kimg, so that there are two snapshot files. Each third step is a tick with a snapshot.
FLAGS = (*SPECK, *"--resume-kimg 7.976 --kimg 8.024 --tick 0.012 --snap 1 --target 0 --gamma 1 --desc g1".split())


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    home = tmp_path_factory.mktemp("parent")
    return train(home / "runs", "--data", write_images(home / "images", range(12)), *FLAGS, "--in-process")


@pytest.fixture
def parent(original, tmp_path):
    return shutil.copytree(original, tmp_path / "runs" / original.name)


def contents(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}


def sibling(parent, name, **settings):
    """A copy that passes for a run with other options, or another recipe."""
    folder = shutil.copytree(parent, parent.with_name(name))
    saved, _ = newest_checkpoint(folder)
    recipe = {name: settings.pop(name) for name in list(settings) if name in saved.document.recipe_document}
    saved.document.recipe_document.update(recipe)
    options = replace(saved.document.options, **settings)
    write_checkpoint(folder, replace(saved.document, options=options), saved.arrays())
    return folder


def test_a_branch_with_nothing_changed_ends_as_its_parent_did_and_leaves_that_untouched(parent, tmp_path):
    before = contents(parent)
    command = ("--resume", f"{parent}@7.992", "--branch", "--name", "twig", "--mirror", "0")
    branch = train(parent.parent, *command, env=with_faults(tmp_path, "0 5 die"))
    assert parent.name.endswith("-batch4-gamma1-g1") and contents(parent) == before
    assert branch.name == "twig" and last_digest(branch) == last_digest(parent) and last_digest(branch)[0] == 12
    origin = manifest(branch)["parent"]
    assert (origin["run"], origin["step"], origin["kimg"]) == (str(parent), 4, 7.992)
    assert [line["Progress/kimg"]["mean"] for line in statistics(branch)] == [8.004, 8.016, 8.024]
    assert (branch / "reals.png").exists() and not list(branch.glob(".parent*"))

    start, _ = going_on("--outdir", parent.parent, *command)
    assert start.continues and start.point.folder == branch
    with pytest.raises(InputError, match="began with --resume"):
        going_on("--outdir", parent.parent, *command, "--resume", parent)
    assert "mirror = false" in (branch / "config.toml").read_text()  # or it would follow the parent's
    assert "Branching from" in python("train.py", "--config", branch / "config.toml", "--dry-run").stdout
    shutil.rmtree(parent)
    again = python("train.py", "--reproduce", branch, "--outdir", tmp_path / "again", "--in-process")
    assert again.returncode == 0 and "up to 8.024 kimg" in again.stdout, again.stdout + again.stderr


def test_from_a_snapshot_alone_the_settings_the_count_and_p_carry_over(parent, tmp_path):
    (parent / "training-state-000000004.safetensors").unlink()
    p = statistics(parent)[1]["Progress/augment"]["mean"]
    flags = "--branch --initstrength 0 --glr 0.001 --kimg 8 --in-process".split()
    branch = train(tmp_path / "other", "--resume", f"{parent}@7", *flags)
    first = statistics(branch)[0]
    assert (first["Progress/kimg"]["mean"], first["Progress/augment"]["mean"]) == (7.996, p) and p > 0
    then, now = manifest(parent)["recipe"], manifest(branch)["recipe"]
    assert {name for name in then if then[name] != now[name]} == {"g_rate", "kimg", "image_offset"}
    assert manifest(branch)["parent"]["file"] == "network-snapshot-000007.pkl"


@pytest.mark.parametrize(
    ("point", "step"),
    [
        *{"": 12, "@latest": 12, "@7": 4, "/@8": 12, "@8.0": 7, "@7.98": 1, "@best": 4}.items(),
        ("/training-state-000000010.safetensors", 10),
        ("/network-snapshot-000007.pkl", 4),
    ],
)
def test_a_point_names_its_checkpoint(parent, point, step):
    score = {"results": {"fid50k_full": 3}, "snapshot_pkl": "network-snapshot-000007.pkl", "kimg": 7.992}
    (parent / "metric-fid50k_full.jsonl").write_text(json.dumps(score))
    assert going_on("--resume", f"{parent}{point}", "--branch")[0].point.checkpoint.step == step
    if "." not in point:
        assert snapshot_file("--network", f"{parent}{point}").stem[-1] == ("7" if step == 4 else "8")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--resume {}@9 --branch", "checkpoints at 7.976, 7.98, 7.992"),
        ("--resume {}@soon", "has no snapshot 'soon'"),
        ("--resume {}@best", "has been scored"),
        ("--resume {}/log.txt --branch", "--branch needs a run"),
        ("--resume {} --name new", "add --branch"),
        ("--resume {} --branch --cmax 2", "would change the run: --cmax 2"),
        ("--resume {} --outdir other --desc g5 --gamma 5", "in spite of --outdir other and --desc g5.*Add --branch"),
        ("--resume {} --desc g5 --mirror 1", "Add --branch"),
        ("--resume {} --outdir training-runs --gamma 5", "Add --branch"),
        ("--resume {0} --branch --outdir {0.parent} --name {0.name}", "exists, and began without --resume"),
        ("--resume {}@7 --accept-data-change", "has no effect"),
    ],
)
def test_what_cannot_be_done_from_a_point_is_refused(parent, flags, words):
    with pytest.raises(InputError, match=words):
        going_on(*flags.format(parent).split())


def test_another_place_without_a_change_is_pointed_out(parent):
    start, inputs = going_on("--resume", parent, "--outdir", "other", "--desc", "g1", "--kimg", "9")
    assert start.continues and sum("has no effect without --branch" in note for note in inputs.notes) == 1


def test_latest_is_the_commands_own_run_and_never_a_copy_of_it(original, parent, tmp_path):
    data, others = original.parents[1] / "images", write_images(tmp_path / "others", range(20, 32))
    shutil.copytree(parent, f"{parent}.bak")
    g10 = sibling(parent, "00001-images-g10", desc="g10", gamma=10)
    plain = sibling(parent, "00002-images", desc=None)
    plain_5 = sibling(parent, "00003-images", desc=None, gamma=5)
    elsewhere = sibling(parent, "00004-others-g1", data=str(others))

    def latest(*flags):
        config = config_for("--outdir", parent.parent, "--resume", "latest", *flags)
        return find_start(config, Nodes(), None).point.folder

    assert latest("--data", data, *FLAGS) == parent and latest("--desc", "g10") == g10
    assert latest("--data", data, "--gamma", "1") == plain and latest("--data", data, "--gamma", "7") == plain_5
    assert latest() == latest("--gamma", "5") == latest("--data", others) == elsewhere
    assert latest("--data", shutil.make_archive(tmp_path / "packed", "zip", data), "--desc", "g10") == g10
    with pytest.raises(InputError, match=r"no run in .* has --desc g2"):
        latest("--desc", "g2")
    for folder in (g10, plain, plain_5, elsewhere):
        shutil.rmtree(folder)
    assert latest() == parent
    saved, _ = newest_checkpoint(parent)
    saved.document.recipe_document["gamma"] = 5
    write_checkpoint(parent, saved.document, saved.arrays())
    assert latest("--data", data, *FLAGS) == parent  # though only its copy still has that gamma
    checkpoint_files(parent)[0].unlink()
    assert latest().name.endswith(".bak")  # which has come further


def test_a_snapshot_without_data_is_trained_on_its_own_dataset(original, tmp_path):
    snapshot = shutil.copy(training.Run(original).snapshot(), tmp_path)
    inputs = going_on("--resume", snapshot)[1]
    assert inputs.dataset.archive.path == original.parents[1] / "images" and inputs.recipe.cfg == "auto"
    with pytest.raises(InputError, match="which is not here"):
        going_on("--resume", REFERENCE / "rgb.pkl")


@pytest.mark.parametrize("size", [None, 0, 1000])
def test_a_run_whose_last_snapshot_is_missing_or_cut_short_has_not_finished(parent, size):
    snapshot = parent / "network-snapshot-000008.pkl"
    whole = snapshot.read_bytes()

    def finished():
        start, inputs = going_on("--resume", parent)
        return has_finished(start, inputs.recipe, inputs.config)

    assert finished()
    snapshot.unlink() if size is None else snapshot.write_bytes(whole[:size])
    assert not finished()
    if size == 0:
        train(parent.parent, "--resume", parent, "--in-process")
        assert finished() and snapshot.stat().st_size == len(whole)


@pytest.mark.parametrize("keep", [2, 3, 8])
def test_checkpoints_thin_out_with_age(tmp_path, keep):
    for step in range(2001):
        (tmp_path / f"training-state-{step:09}.safetensors").touch()
        thin_checkpoints(tmp_path, keep)
    ages = [2000 - step_of(path) for path in checkpoint_files(tmp_path)]
    assert len(ages) == keep and ages[:2] == [0, 1] and ages[-1] < 2000
    if keep == 8:  # Wherever a run went wrong, there is a checkpoint from not very long before.
        assert all(older <= 10 * newer for newer, older in itertools.pairwise([*ages[1:], 2000])), ages
