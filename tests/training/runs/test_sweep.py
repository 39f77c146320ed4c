"""`python -m training.runs sweep`. The scheduler is tested with launchers that only act, and once with real ones."""

import os
import re
import shlex
from fractions import Fraction
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dnnlib.errors import InputError
from tests.support.commands import SPECK, assert_refused, last_digest, python, train, with_faults, write_images
from training.config.run_config import RunConfig
from training.rundir.folder import RunFolder
from training.runs.sweep import scheduler
from training.runs.sweep.command import run_sweep
from training.runs.sweep.grid import Grid, read_grid
from training.runs.sweep.runs import checked_runs


def runs_of(vary="", seeds=None, flags="", outdir="study"):
    return checked_runs(read_grid(str(outdir), shlex.split(vary), seeds, shlex.split(flags)), dry_run=False)


def test_every_combination_gets_its_first_seed_before_any_gets_a_second():
    runs = runs_of("gamma=1,0.5 aug=ada,noaug", "3,7", "--kimg 9")
    stems = ["aug_ada-gamma1", "aug_noaug-gamma1", "aug_ada-gamma0.5", "aug_noaug-gamma0.5"]
    assert [run.name for run in runs] == [f"{stem}-seed{seed}" for seed in (3, 7) for stem in stems]
    last = runs[-1].config
    assert (last.gamma, last.aug, last.seed, last.kimg, last.wait) == (0.5, "noaug", 7, 9, True)


@pytest.mark.parametrize(
    ("vary", "flags", "name"),
    [
        ("gamma=1.0 mirror=true", "", "gamma1-mirror1-seed0"),
        ("'--mirror= 1' gamma=1e0", "--seed 4 --name a", "a-gamma1-mirror1-seed4"),
        ("freezeD=2 pl-weight=-0 lrate=0.00001", "", "freezed2-lrate1e-05-pl_weight0-seed0"),
        ("gamma=2,", "", "gamma2-seed0"),
        ("gamma=1.0000001", "", "gamma1.0000001-seed0"),
        ("", "", "seed0"),
    ],
)
def test_a_name_does_not_depend_on_spelling_or_order(vary, flags, name):
    assert [run.name for run in runs_of(vary, flags=flags)] == [name]


VALUES = st.lists(st.sampled_from([*"aA_/. ,$'\n\x1bé\udcff", "x" * 30]), min_size=1, max_size=4).map("".join)


@given(st.lists(VALUES, min_size=2, unique=True))
@settings(max_examples=50)
def test_different_values_get_different_names_that_are_safe(values):
    grid = Grid({"name": "é" * 30}, {}, [])
    names = {grid.name({"desc": value}, 2**32 - 1) for value in values}
    assert len(names) == len(values)
    assert all(re.fullmatch(r"[é\w.-]+", name, re.ASCII) and RunConfig(name=name) for name in names)


def test_a_quoted_value_keeps_its_commas_and_overrules_a_file(tmp_path):
    (tmp_path / "a.toml").write_text("augpipe = 'geom'\nseed = 9\nkimg = 3\noutdir = 'elsewhere'\n")
    runs = runs_of("""'augpipe=blit, "blit,color"'""", "1", f"--config {tmp_path}/a.toml")
    assert [len(run.settings.recipe.transforms) for run in runs] == [3, 8]
    assert {(run.config.seed, run.kimg, run.folder.parent.name) for run in runs} == {(1, 3, "study")}


@pytest.mark.parametrize(
    ("vary", "seeds", "flags", "words"),
    [
        ("gama=1", None, "", "Did you mean 'gamma'"),
        ("gamma", None, "", "as in --vary gamma=1,5"),
        ("gamma=1,-5", None, "", "Invalid value for '--gamma'"),
        ("gamma=1,1.0", None, "", "the same run"),
        ("gamma=1 gamma=2", None, "", "given twice"),
        ("gpus=2,", None, "", "double quotes"),
        ("""'desc="a'""", None, "", "comma list"),
        ("gamma=1", None, "--gamma 2", "among the train flags too"),
        ("seed=1,2", None, "", "--seeds"),
        ("outdir=a,b", None, "", "cannot be varied"),
        ("", "0-1", "--seed 1", "drop --seed"),
        ("", "0-2,2", "", "2 twice"),
        ("", "0-4000000000", "", "more than 1,000"),
        ("gamma=1,2", "0-500", "", "would have 1,002"),
        ("", None, "--kimg 5 --jobs=2", "goes before the --"),
        ("", "0", "1 2", "Lists have commas"),
        ("", None, "--benchmark", "cannot take --benchmark"),
        ("", None, "--wait 60", "--max-time"),
        ("", None, "--resume latest", "the same command continues"),
        ("", "0-1", "--resume a --branch", "seed of its parent"),
        ("cbase=256,8", None, "", "With --cbase 8: A channel base of 8"),
        ("data=missing.zip", None, "", "With --data missing.zip"),
        ("metrics=none,fd_dinov2", None, "", "With --metrics fd_dinov2"),
        ("gpus=2,3", None, "--rig 2xp100", "--gpus 3 needs 3 cards"),
    ],
)
def test_a_mistake_is_refused_before_any_run_starts(vary, seeds, flags, words):
    with pytest.raises(InputError, match=re.escape(words)):
        runs_of(vary, seeds, flags)


@pytest.mark.parametrize(
    ("flags", "gpus", "share"),
    [
        ("", None, 1),
        ("--rig 4xp100", 1, Fraction(1, 4)),
        ("--rig 4xp100 --gpus 2:", "2:", Fraction(1, 2)),
        ("--rig 4xp100 --batch-split 20,12", 2, Fraction(1, 2)),
        ("--rig 4xp100 --gpus auto", "auto", 1),
        ("--rig 4xp100 --gpus cpu", "cpu", 1),
    ],
)
def test_a_run_takes_one_card_by_default(flags, gpus, share):
    (run,) = runs_of(flags=flags)
    assert (run.config.gpus, run.share) == (gpus, share)


def test_that_one_card_does_not_change_the_recipe():
    # For one card at 1024 px, NVIDIA's rule gives a batch of 4. Without --gpus, train.py assumes eight.
    assert runs_of(flags="--resolution 1024 --rig 2xp100")[0].config.batch == 32


def test_a_dry_run_lists_the_runs_and_writes_nothing(tmp_path):
    result = python("-m", "training.runs", "sweep", "--outdir", tmp_path / "a", "--vary", "gamma=1,5", "--", "-n")
    assert re.search(r"gamma5-seed0 +0 of 200 +start", result.stdout) and "gamma 1," in result.stdout
    assert not os.listdir(tmp_path)
    assert_refused(python("-m", "training.runs", "sweep", "--gama", "1"), "--gama", "--gamma")
    assert_refused(python("-m", "training.runs", "sweep", "--outdir", "a", "--", "--outdir=b"), "takes one value")


def test_a_dry_run_on_a_busy_machine_still_gives_the_time(tmp_path, caplog):
    (tmp_path / "rig.json").write_text('{"cards": [{"name": "Tesla P100", "memory_mib": 16384, "used_mib": 16000}]}')
    caplog.set_level("INFO")
    with mock.patch("training.runs.sweep.command.exit_on_stop_signals"):
        assert run_sweep(str(tmp_path), [], None, ["--cmax", "6", "--rig", f"{tmp_path}/rig.json"], None, True) == 0
    assert "once it has waited" in caplog.text and "s/kimg" in caplog.text and "--wait" not in caplog.text


def test_an_invariant_sweep_on_unlike_cards_is_warned(caplog):
    runs_of(flags="--invariant --rig 2xp100")
    assert not caplog.text
    runs_of(flags="--invariant --rig p40,p100")
    assert "Tesla P40, Tesla P100-PCIE-16GB may give different bits" in caplog.text


@pytest.fixture
def acted(tmp_path, monkeypatch, caplog):
    """Runs a sweep of --desc, whose values say what each run's launcher does: see tests/support/acting_launcher.py."""
    monkeypatch.setattr(scheduler, "api", SimpleNamespace(__name__="tests.support.acting_launcher"))
    monkeypatch.setattr("training.runs.sweep.command.exit_on_stop_signals", lambda: None)
    monkeypatch.setenv("ACTS", str(ledger := tmp_path / "acts"))
    caplog.set_level("INFO")

    def sweep(acts, flags="", jobs=None):
        ledger.write_text("")
        status = run_sweep(str(tmp_path / "runs"), [f"desc={acts}"], None, flags.split(), jobs, False)
        return status, ledger.read_text().splitlines()

    return sweep


def test_runs_go_side_by_side_with_one_waiter_at_a_time_and_a_failure_ends_no_other(acted, caplog):
    status, acts = acted("outlast-b,fail,b", "--rig 2xp100")
    assert acts == [
        *("outlast-b waits", "outlast-b has cards", "fail waits", "fail has cards", "fail ends"),
        *("b waits", "b has cards", "b ends", "outlast-b ends"),
    ]
    assert status == 1 and "2 finished, 1 failed." in caplog.text
    assert "runs --by desc" in caplog.text
    assert "desc_fail-seed0 failed:\n  It diverged.\n  Try less." in caplog.text


@pytest.mark.parametrize(("act", "status"), [("interrupt", 130), ("terminate", 143)])
def test_a_signal_stops_every_run_and_starts_no_other(acted, act, status):
    found, acts = acted(f"outlast-all,{act},never", jobs=2)
    assert found == status and sorted(acts[4:]) == sorted(["outlast-all is stopped", f"{act} is stopped"])


def test_max_time_is_for_the_whole_sweep_and_a_waiter_does_not_take_the_cards_at_its_end(acted, caplog):
    status, acts = acted("time-out,wait,never", "--max-time 1h", jobs=2)
    first, second = map(float, re.findall(r"Warning: I have ([0-9.]+)s", caplog.text))
    assert status == 124 and acts[-2:] == ["time-out ends", "wait is stopped"] and 3000 < second < first < 3600


def test_a_run_that_another_process_holds_is_left_until_it_is_free(acted, tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler, "_RETRY_SECONDS", 0)
    with RunFolder() as folder:
        folder.make_named(tmp_path / "runs/desc_held-seed0", None)
        end = scheduler.Scheduler._end
        monkeypatch.setattr(scheduler.Scheduler, "_end", lambda *all: (folder.__exit__(), end(*all)))
        status, acts = acted("held,a")
    assert status == 0 and [act for act in acts if "ends" in act] == ["a ends", "held ends"]


@pytest.mark.thorough
def test_a_real_sweep_is_stopped_and_continued_and_trains_what_train_py_would(tmp_path):
    study = tmp_path / "study"
    flags = ["--data", write_images(tmp_path / "images", range(8)), *SPECK]

    def sweep(gammas, *more, env=None):
        own = "sweep", "--outdir", study, "--vary", f"gamma={gammas}"
        return python("-m", "training.runs", *own, "--", *flags, "--kimg", "0.016", *more, env=env)

    stopped = sweep("1", env=with_faults(tmp_path, "0 1 stop"))
    assert stopped.returncode == 143 and "gamma1-seed0: stopped and saved" in stopped.stdout, stopped.stderr
    result = sweep("1.0,5")
    assert result.returncode == 0 and re.search(r"gamma1-seed0: training from 0.0\d+ kimg on CPU", result.stdout)
    alone = train(tmp_path / "alone", *flags, "--kimg", "0.016", "--gamma", "1")
    assert last_digest(study / "gamma1-seed0") == last_digest(alone) != last_digest(study / "gamma5-seed0")
    assert "tick 0" in (study / "gamma5-seed0/log.txt").read_text() and "tick 0" not in result.stdout

    assert sweep("1,5").stdout.startswith(f"2 runs in {study}: 2 finished already.\nFor the results")
    assert re.search(r"gamma5-seed0 +0.016 of 1 +continue", sweep("5", "--kimg", "1", "--dry-run").stdout)
    assert_refused(sweep("1,5", "--glr", "0.1"), "gamma1-seed0 has other settings", "--glr is 0.0025, not 0.1")
    assert_refused(sweep("1,5", "--invariant"), "gamma1-seed0 has other settings", "--invariant is")
    # train.py would remember a flag that is left out, and the sweep's new runs would not have it.
    del flags[flags.index("--cmax") : flags.index("--cmax") + 2]
    assert_refused(sweep("1,5"), "--cmax is 4, not 512")
