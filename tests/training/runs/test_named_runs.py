"""--name and --max-time: one command that a scheduler may run again and again."""

import itertools
import json
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from dnnlib.errors import InputError
from gpu_planner import claim_cards
from tests.support import ROOT, thorough
from tests.support.commands import (
    SPECK,
    assert_refused,
    last_digest,
    manifest,
    python,
    statistics,
    train,
    with_faults,
    write_images,
)
from training.config.run_config import RunConfig, limit_seconds
from training.launch.task import OUT_OF_TIME, StopFlag
from training.rundir.folder import RunFolder
from training.worker import deadline


@pytest.fixture
def flags(tmp_path):
    return ("--data", write_images(tmp_path / "images", range(12)), "--outdir", tmp_path / "runs", *SPECK)


@pytest.mark.parametrize(("stops", "more"), [(1, []), thorough(5, ["--in-process"])])
def test_the_same_command_starts_continues_and_ends_a_run_whose_stops_change_no_bit(tmp_path, flags, stops, more):
    flags = (*flags, "--kimg", 0.004 * (stops + 1), "--tick", "0.012", "--target", "0", "--initstrength", "0.3")
    # The time is up before the ranks have started, so each start makes one step.
    results = [python("train.py", *flags, "--name", "job", "--max-time", "1s", *more) for _ in range(stops + 2)]
    assert [result.returncode for result in results] == [124] * stops + [0, 0], results[-1].stderr
    assert "to end within --max-time" in results[0].stdout and "has finished" in results[-1].stdout
    (folder,) = (tmp_path / "runs").iterdir()
    calm = train(tmp_path / "calm", *flags, "--outdir", tmp_path / "calm", "--in-process")
    assert folder.name == "job" and last_digest(folder) == last_digest(calm)
    assert statistics(folder)[0]["Progress/augment"]["mean"] == 0.3
    assert "name" not in (folder / "config.toml").read_text().split()


def test_a_stop_is_begun_early_by_a_margin_and_twice_the_slowest_step_and_save(monkeypatch):
    clock = iter([0, 0, 5, 5, 6, 6, 26])
    monkeypatch.setattr(deadline.time, "monotonic", lambda: next(clock, 900))
    stop = StopFlag()
    keeper = deadline.Deadline(deadline.TimeLimit(1000, 1000), stop)
    assert stop.deadline == 940 and not stop.status
    for work in ("step", "step", "checkpoint"):
        with keeper.timing(work):
            pass
    with keeper.nothing_to_save():
        assert stop.deadline == 940 and not stop.is_set()
    assert (stop.deadline, stop.is_set(), stop.status) == (890, True, OUT_OF_TIME)


@pytest.mark.parametrize(
    ("text", "seconds"),
    {"90m": 5400, "11:50:00": 42600, "2d": 172800, " 1H 30min": 5400, "1-12:00:00": 129600, "0.5s": 0.5}.items(),
)
def test_a_time_is_read_as_schedulers_write_it(text, seconds):
    assert limit_seconds(text) == seconds


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        *(({"max_time": text}, "with its unit") for text in ("90", "11:50", "0m", "", "-1h", "1:75:00", "soon")),
        *(({"name": text}, "--name") for text in ("", "..", "a/b", "\x1b[2J", "x" * 101)),
        ({"name": "a", "resume": "latest"}, "continues its own run"),
        ({"name": "a", "benchmark": True}, "no use for --name"),
        ({"max_time": "1h", "reproduce": "a"}, "no use for --max-time"),
        ({"branch": True}, "needs --resume"),
        ({"accept_data_change": True}, "needs a run"),
        ({"wandb": "a:b"}, "--wandb"),
    ],
    ids=repr,
)
def test_a_setting_that_cannot_work_is_refused(settings, words):
    with pytest.raises(InputError, match=words):
        RunConfig(**settings)


def test_a_name_does_not_take_over_a_folder_that_is_in_use_or_holds_other_things(tmp_path, flags):
    assert_refused(python("train.py", *flags, "--outdir", tmp_path, "--name", "images"), "is no run folder")
    assert not (tmp_path / "images" / ".lock").exists()
    with RunFolder() as folder:
        folder.make_named(tmp_path / "runs" / "job", None)
        assert_refused(python("train.py", *flags, "--name", "job"), "is in use by process")
    assert_refused(python("train.py", *flags, "--name", "job", "--subset", "99"), "--subset")
    assert not (tmp_path / "runs").exists()


def test_a_rank_that_dies_while_the_time_runs_out_is_not_passed_off_as_saved(tmp_path, flags):
    result = python("train.py", *flags, "--max-time", "1h", env=with_faults(tmp_path, "0 3 run_out_of_time_and_die"))
    assert result.returncode == 1 and "During the stop" in result.stderr and "Restart" not in result.stderr


def test_a_restart_by_torchrun_does_not_give_a_run_its_time_again(tmp_path, flags):
    env = {"TORCHELASTIC_RUN_ID": "job", "TORCHELASTIC_ERROR_FILE": "logs/attempt_0/error.json"}
    results = [python("train.py", *flags, "--max-time", "1s", "--in-process", env=env) for _ in range(2)]
    assert [result.returncode for result in results] == [124, 124] and "ends at once" in results[1].stderr
    assert last_digest(next((tmp_path / "runs").iterdir()))[0] == 1


def test_waiting_for_cards_ends_with_the_time(flags):
    with claim_cards(rig="p40"):
        result = python("train.py", *flags, "--rig", "p40", "--wait", "--max-time", "2s", timeout=60)
    assert result.returncode == 75 and "After waiting" in result.stderr


@pytest.mark.thorough
def test_six_jobs_on_three_cards_all_finish_and_never_share_one(tmp_path, flags):
    command = [sys.executable, "train.py", *flags, *"--kimg 0.008 --rig p40,2xp100 --gpus 1 --wait".split()]
    jobs = [subprocess.Popen([*command, "--name", f"job{n}"], cwd=ROOT, stdout=subprocess.DEVNULL) for n in range(6)]
    seen = {}  # when each job was first and last seen to have a rank
    try:
        while any(job.poll() is None for job in jobs):
            for number, job in enumerate(jobs):
                before = time.monotonic()
                if job.returncode is None and _has_a_rank(job.pid):
                    seen[number] = seen.get(number, [time.monotonic()])[0], before
            time.sleep(0.1)
    finally:
        for job in jobs:
            job.kill()
    assert [job.returncode for job in jobs] == [0] * 6 and len(seen) == 6
    cards = [manifest(tmp_path / "runs" / f"job{n}")["plans"][0]["plan"]["ranks"][0]["index"] for n in range(6)]
    assert set(cards) == {0, 1, 2}
    for card in range(3):
        turns = sorted(seen[number] for number in range(6) if cards[number] == card)
        assert all(earlier[1] < later[0] for earlier, later in itertools.pairwise(turns))
    runs = json.loads(python("-m", "training.runs", "list", tmp_path / "runs", "--json").stdout)
    assert [run["state"] for run in runs] == ["finished"] * 6


def _has_a_rank(launcher):
    with suppress(psutil.Error):
        return any("training.launch.rank" in " ".join(child.cmdline()) for child in psutil.Process(launcher).children())
    return False
