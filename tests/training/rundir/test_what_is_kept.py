"""What a run keeps when it is changed, extended or ruined. These runs are in-process, which saves torch's start-up."""

import json
import shutil

import numpy as np
import pytest
from msgspec.structs import replace

import training
from dnnlib.errors import InputError, ReportedError
from tests.support import thorough
from tests.support.commands import going_on, last_digest, manifest, python, write_images
from training.rundir.checkpoint import checkpoint_files, newest_checkpoint, step_of, write_checkpoint
from training.rundir.folder import RunFolder
from training.rundir.points import (
    last_good_checkpoint,
    move_aside,
    prune_snapshots,
    snapshot_at,
    snapshots_of,
    take_back,
)
from training.rundir.progress import Diverged
from training.rundir.record import history, read_manifest
from training.runs.reproduce import _first_weights
from training.runs.supervisor import announce_stop

SPECK = {"cbase": 32, "cmax": 4, "batch": 4, "metrics": "none"}  # A step is 0.004 kimg.
PLAIN, FINISHED = "network-snapshot-000000.pkl", "network-snapshot-000000.012.pkl"


def train(**settings):
    return training.train(in_process=True, workers=1, **settings)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    home = tmp_path_factory.mktemp("finished")
    data = write_images(home / "images", range(12))
    return train(data=data, outdir=home, name="run", kimg=0.012, gamma=1, **SPECK).folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def steps(folder):
    return [step_of(path) for path in checkpoint_files(folder)]


def test_the_checkpoint_from_before_a_change_outlasts_the_thinning_and_later_starts(run):
    before = checkpoint_files(run)[0].read_bytes()
    train(resume=run, gamma=50, kimg=0.028, state_minutes=1e-6, keep_checkpoints=2)
    train(resume=run, kimg=0.04)
    assert steps(run) == [10, 9, 3] and checkpoint_files(run)[-1].read_bytes() == before


@pytest.mark.parametrize("cured_too_late", [False, thorough(True)])
def test_a_bad_change_takes_the_run_back_to_before_it_and_the_advice_works(run, tmp_path, cured_too_late):
    last = (run / PLAIN).read_bytes()
    calm = train(resume=run, branch=True, outdir=tmp_path / "calm", kimg=0.1).folder
    if cured_too_late:  # The second change is made on ruined weights, so its own checkpoint is of no use.
        train(resume=run, lrate=1e8, kimg=0.016)
    with pytest.raises(Diverged, match=r"good checkpoint is \S+000000003.*: python train.py .*--resume \S+run$"):
        train(resume=run, lrate=0.001 if cured_too_late else 1e8, kimg=0.1)
    assert steps(run)[0] == 3 and list(run.glob("*.diverged"))
    assert snapshot_at(run, "latest").read_bytes() == last
    assert last_digest(train(resume=run).folder) == last_digest(calm)


@pytest.mark.parametrize(("diverged_at", "sound"), [(3300, 3000), (3100, 2000)])
def test_a_run_goes_back_to_the_newest_checkpoint_that_it_outlived_and_never_further(run, diverged_at, sound):
    saved, _ = newest_checkpoint(run)
    for step in (1000, 2000, 3000):
        write_checkpoint(
            run, replace(saved.document, counters=replace(saved.document.counters, step=step)), saved.arrays()
        )
    for step in (diverged_at, sound + 16, sound + 16):  # It diverges at once whenever it is continued.
        take_back(run, last_good_checkpoint(run, step), kimg=99)
        assert steps(run)[0] == sound


def test_a_stop_before_a_change_is_saved_does_not_advise_a_command_without_it(run, caplog):
    with RunFolder() as folder, caplog.at_level("INFO"):
        folder.take(run, None)
        announce_stop(folder.opened, going_on("--resume", run, "--gamma", "10", "--kimg", "1")[1], None)
    assert "repeat your command" in caplog.text and "--resume" not in caplog.text


def test_a_run_that_is_ruined_from_its_first_step_goes_back_to_its_beginning(finished, tmp_path):
    with pytest.raises(ReportedError, match=r"good checkpoint is \S+000000000"):
        train(data=finished.with_name("images"), outdir=tmp_path, name="run", kimg=1, lrate=1e8, **SPECK)
    assert np.abs(newest_checkpoint(tmp_path / "run")[0].arrays()["D.b4.out.weight"]).max() < 10


@pytest.mark.parametrize("flags", ["--outdir {0.parent} --name run", "--resume {0}", "--resume {0} --branch"])
def test_a_finished_run_does_not_pass_for_one_with_other_settings(run, flags):
    assert going_on(*flags.format(run).split(), "--gamma", "1")
    with pytest.raises(InputError, match=r"has finished at 0.012 kimg.*--gamma changes from 1 to 10.*--branch"):
        going_on(*flags.format(run).split(), "--gamma", "10")


def test_the_snapshot_that_ended_a_run_is_kept_and_the_plain_name_is_the_latest(run):
    last = (run / PLAIN).read_bytes()
    extended = train(resume=run, kimg=0.024, tick=0.004, snap=1)
    assert snapshots_of(run) == {0.012: run / FINISHED, 0.024: run / PLAIN} and (run / FINISHED).read_bytes() == last
    assert snapshot_at(run, "0") == snapshot_at(run, "latest") == extended.snapshot(0) == run / PLAIN
    assert snapshot_at(run, "0.012") == extended.snapshot(0.012) == run / FINISHED
    assert going_on("--resume", run / FINISHED, "--branch", "--kimg", "1")[0].point.step == 3

    (run / "network-snapshot-000000-mine.pkl").touch()
    prune_snapshots(run, PLAIN, keep=1)
    assert sorted(path.name for path in run.glob("*.pkl")) == ["network-snapshot-000000-mine.pkl", PLAIN]


@pytest.mark.parametrize("interrupted", [False, True])
def test_a_scored_snapshot_moves_aside_with_its_score(run, interrupted):
    entry = read_manifest(run).snapshots[-1]
    assert move_aside(run, entry, ended_a_run=False) == entry
    score = {"results": {"fid50k_full": 3}, "snapshot_pkl": PLAIN}
    earlier = score | {"results": {"fid50k_full": 1}, "replaced": True}
    (run / "metric-fid50k_full.jsonl").write_text(f"{json.dumps(earlier)}\n{json.dumps(score)}\n")
    if interrupted:
        (run / PLAIN).rename(run / FINISHED)
    assert move_aside(run, entry, ended_a_run=False) == replace(entry, file=FINISHED)
    assert snapshot_at(run, "best") == run / FINISHED
    assert training.Run(run).metrics == [earlier, score | {"snapshot_pkl": FINISHED}]


def test_a_file_that_holds_later_weights_does_not_pass_for_an_earlier_snapshot(run):
    assert [(entry["step"], entry["file"]) for entry in manifest(run)["snapshots"]] == [(1, PLAIN), (3, PLAIN)]
    assert history(run, 1).snapshots == [] and history(run, 2).snapshots[0].file is None


def test_a_transfer_is_reproduced_wherever_its_first_snapshot_has_gone(run, tmp_path):
    transfer = train(resume=run / PLAIN, outdir=tmp_path, name="transfer", kimg=0.008, batch=4, metrics="none").folder
    recorded = read_manifest(transfer).settings.options.transfer
    train(resume=run, kimg=0.016)
    assert _first_weights(recorded, None, transfer).path == str(run / FINISHED)
    moved = (run / FINISHED).rename(tmp_path / "elsewhere.pkl")
    for source, words in {None: "present place with --resume", str(run / PLAIN): "is another file"}.items():
        with pytest.raises(InputError, match=words):
            _first_weights(recorded, source, transfer)
    with pytest.raises(InputError, match="did not start from a snapshot"):
        _first_weights(None, str(moved), run)
    again = python(
        "train.py", "--reproduce", transfer, "--resume", moved, "--outdir", tmp_path / "again", "--in-process"
    )
    assert again.returncode == 0 and "match at 2 snapshots" in again.stdout, again.stdout + again.stderr
