"""Faults, injected into real processes."""

import functools
import json
import re

import numpy as np
import pytest
from PIL import Image

from gpu_planner.claims.claims import Claim
from tests.support.commands import (
    MINIMAL,
    assert_refused,
    assert_same_networks,
    last_digest,
    manifest,
    placement_for,
    python,
    statistics,
    train,
    with_faults,
)
from training.launch import health
from training.launch.health import HangWatch, Reading
from training.rundir.checkpoint import checkpoint_files, newest_checkpoint

# Eight steps. Each is a tick, and is saved.
FLAGS = (
    *MINIMAL,
    *"--batch 8 --kimg 0.064 --tick 0.001 --state-minutes 1e-6 --precision fp64 --keep-checkpoints 2".split(),
)
PAIR = ("--rig", "2xp100")


def struck(tmp_path, faults, *flags):
    """Returns the outcome and the run folder."""
    result = python("train.py", "--outdir", tmp_path / "runs", *FLAGS, *flags, env=with_faults(tmp_path, *faults))
    assert len(list(tmp_path.glob("fault-*"))) == len(faults), result.stdout + result.stderr
    return result, next((tmp_path / "runs").iterdir())


@pytest.fixture(scope="module")
def calm(tmp_path_factory):
    return functools.cache(lambda: train(tmp_path_factory.mktemp("calm"), *FLAGS, *PAIR))


def layout(folder, key):
    return [(entry["step"], [rank[key] for rank in entry["plan"]["ranks"]]) for entry in manifest(folder)["plans"]]


@pytest.mark.thorough
def test_dead_hung_and_frozen_ranks_are_named_and_restarted_and_change_no_bit(tmp_path, calm):
    result, folder = struck(tmp_path, ["1 2 die", "1 4 hang", "0 6 freeze"], *PAIR, "--hang-seconds", "8")
    assert result.returncode == 0 and last_digest(folder) == last_digest(calm())
    log = (folder / "log.txt").read_text()
    expected = [("1", "was ended by signal 9", "1", "0.016"), ("1", "hung", "2", "0.032"), ("0", "hung", "3", "0.048")]
    pattern = r"Rank (\d) on simulated card \d .*\) (hung|was ended by signal 9).*\nRestart (\d) of 10, from (\S+) kimg"
    assert re.findall(pattern, log) == re.findall(pattern, result.stderr) == expected
    assert re.findall(r"^tick (\d)", log, re.MULTILINE) == list("01234567")


@pytest.mark.thorough
def test_running_out_of_memory_halves_that_cards_micro_batch_and_reproduces(tmp_path, calm):
    result, folder = struck(tmp_path, ["1 0 out_of_memory", "0 7 out_of_memory_in_the_grid"], *PAIR)
    assert (
        result.returncode == 0 and "The micro-batch on card 1 (Tesla P100-PCIE-16GB) goes from 4 to 2" in result.stderr
    )
    assert layout(folder, "micro_batch") == [(0, [4, 2]), (8, [2, 2])] and last_digest(folder)[0] == 8
    assert_same_networks(folder, calm())
    again = python("train.py", "--reproduce", folder, "--outdir", tmp_path / "again")
    assert again.returncode == 0 and "match at 2 snapshots" in again.stdout, again.stdout + again.stderr


@pytest.mark.thorough
def test_a_lost_master_is_replaced_and_so_is_a_card_that_cannot_hold_one_sample(tmp_path, calm):
    rig = tmp_path / "rig.json"
    sizes = (8192, 24576, 16384, 16384)
    rig.write_text(json.dumps({"cards": [{"name": "Card", "memory_mib": size} for size in sizes]}))
    flags = ("--rig", rig, "--gpus", "0,1,2", "--master-gpu", "1", "--batch-split", "4,2,2", "--batch-gpu", "1")
    result, folder = struck(tmp_path, [f"0 3 lose_card {rig} 1", "1 5 out_of_memory"], *flags)
    assert result.returncode == 0 and "Going on without card 1 (Card), which is gone." in result.stderr
    assert "without card 0 (Card), which is unable to hold one sample" in result.stderr
    assert layout(folder, "index") == [(0, [1, 0, 2]), (3, [2, 0]), (5, [2])]
    assert_same_networks(folder, calm())


def test_a_dead_worker_is_noticed_at_once_among_workers_that_ignore_sigterm():
    script = """
import multiprocessing, numpy, time
from training.data.dataset import SAMPLE, open_dataset
from training.data.loader import Loader
loader = Loader(open_dataset(SAMPLE, subset=4), 2)
time.sleep(0.3)
multiprocessing.active_children()[0].kill()
time.sleep(0.3)
try:
    loader.read(numpy.arange(4))
except Exception as error:
    print(error, error.transient)
"""
    assert re.match("A loader worker died.* True", python("-c", script, timeout=60).stdout)


def test_a_mistake_that_recurs_at_the_same_step_ends_the_run_at_the_second_time(tmp_path):
    result, _ = struck(tmp_path, ["0 1 mistake", "0 2 mistake", "0 2 mistake"])
    assert result.returncode == 1 and re.findall(r"Restart (\d)", result.stderr) == ["1", "2"]
    error = result.stderr.partition("\nError: ")[2]
    assert all(words in error for words in ("Traceback", "in mistake", "is invalid for input", "twice at step 2"))


def test_restarts_are_bounded(tmp_path):
    result, _ = struck(tmp_path, ["0 1 die", "0 2 die"], "--restarts", "1")
    assert result.returncode == 1 and "Giving up after 1 restart" in result.stderr
    assert "The last good checkpoint is" in result.stderr and "training-state-000000002" in result.stderr


def test_a_full_disk_keeps_the_earlier_state_and_the_run_goes_on(tmp_path):
    faults = ["0 2 limit_files 30000", "0 4 limit_files -1", "0 6 limit_files 1000"]
    result, folder = struck(tmp_path, faults)
    assert re.findall(r"cannot write the checkpoint: .*from (\S+) kimg is kept", result.stdout) == ["0.016", "0.048"]
    assert "tick 7" in result.stdout
    assert_refused(result, "ended at 0.064 kimg, but could not be saved", "training-state-000000006", status=1)
    assert (newest_checkpoint(folder)[0].step, len(checkpoint_files(folder)), len(statistics(folder))) == (6, 2, 6)
    assert not list(folder.glob(".*.tmp")) and last_digest(folder)[0] == 1


def test_gradients_that_are_not_finite_are_counted_and_stop_the_run_if_they_persist(tmp_path):
    result, folder = struck(tmp_path, ["1 1 overflow 2", "1 5 overflow 99"], *PAIR, "--kimg", "1")
    assert_refused(result, "The gradient of Gmain was not finite 16 times in a row", "000000005", status=1)
    assert [line["Progress/nonfinite_gradients"]["mean"] for line in statistics(folder)[:6]] == [0, 1, 1, 0, 0, 1]
    assert "not finite in this tick: 1 of Gmain" in result.stdout
    assert [path.name[-14:-12] for path in checkpoint_files(folder)] == ["05", "04"]


def test_weights_that_are_not_finite_never_replace_the_last_good_state(tmp_path):
    result, folder = struck(tmp_path, ["0 2 spoil_weights"])
    assert_refused(result, "The weights are no longer finite", "training-state-000000002", status=1)
    assert all(np.isfinite(array).all() for array in newest_checkpoint(folder)[0].arrays().values())


def test_drift_is_repaired_and_a_p_held_at_1_gets_one_warning(tmp_path):
    result, _ = struck(tmp_path, ["1 2 drift", "0 4 saturate", "1 4 saturate"], *PAIR)
    assert result.returncode == 0 and result.stdout.count("had drifted") == result.stdout.count("held at 1") == 1
    assert "Rank 1 on simulated card 1 (Tesla P100-PCIE-16GB) had drifted" in result.stdout


def test_too_many_unreadable_images_stop_the_run_and_are_not_retried(tmp_path):
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (2000, 8, 8), np.uint8)):
        Image.fromarray(pixels).save(path := tmp_path / f"{number:04}.png")
        path.write_bytes(path.read_bytes()[: 70 if number % 50 == 0 else None])
    flags = "--cfg demo --cmax 2 --batch 100 --kimg 2 --metrics none".split()
    result = python("train.py", "--data", tmp_path, "--outdir", tmp_path / ".runs", *flags)
    assert_refused(result, "too many images cannot be used, where 20 could be replaced", "The last good checkpoint is")
    assert re.search(r"Warning: \d+\.png cannot be read .*takes its place", result.stdout)


@pytest.mark.thorough
def test_a_short_soak():
    result = python("tools/soak.py", "--kills", "5", "--ranks", "2", "--seed", "22", timeout=1800)
    assert result.returncode == 0, result.stdout + result.stderr
    assert all(
        word in result.stdout
        for word in ("killed rank", "killed launcher", "twice", "change", "frozen", "nothing is lost")
    )


@pytest.mark.parametrize(
    ("earlier_wait", "readings", "frozen", "seconds", "blamed"),
    [
        (1, [Reading(9, 4, False), Reading(8, 4, False)], [], 301, [1]),
        (100, [Reading(9, 4, False), Reading(9, 4, False)], [], 501, [0, 1]),  # a slow rig
        (1, [Reading(9, 4, True), Reading(9, 4, False)], [], 1501, [0, 1]),  # writing files
        (1, [Reading(9, 4, True), Reading(8, 4, False)], [0], 31, [0]),
    ],
)
def test_the_limit_for_a_hang_suits_the_run(monkeypatch, earlier_wait, readings, frozen, seconds, blamed):
    clock = iter([0, 9999, *range(10000, 20000)])  # the leap is a launcher that was itself stopped
    monkeypatch.setattr(health.time, "monotonic", lambda: next(clock))
    watch = HangWatch(None)
    assert not any(watch.hung({0: Reading(1, 1, False)}, []) for _ in range(earlier_wait))
    verdicts = [watch.hung(dict(enumerate(readings)), frozen) for _ in range(seconds + 1)]
    assert verdicts == [[]] * seconds + [blamed]


def test_deterministic_plans_do_not_depend_on_timing(monkeypatch):
    monkeypatch.setattr("training.planning.trials.run_side_by_side", None)
    with Claim() as claim:
        placement = placement_for("--rig p40,p100 --resolution 1024 --balance speed --deterministic", claim)
    assert "estimated speed" in "".join(placement.plan.notes)
