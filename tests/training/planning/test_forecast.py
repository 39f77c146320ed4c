"""How far a run gets within --max-time."""

import dataclasses
import json
import time
from types import SimpleNamespace

import pytest

import training
from gpu_planner.plans.json_output import plan_json
from tests.support.commands import SPECK_HERE, config_for, inputs_for, placement_for
from tests.support.run_files import append
from training.launch.nodes import Nodes
from training.launch.task import Attempt
from training.logs.ticks import TickLog
from training.planning.forecast import Costs, Course, _course_of, play
from training.planning.scoring_time import ScoringTime
from training.rundir.progress import Progress
from training.runs.modes import run_dry
from training.worker.decision import what_is_due

# A kimg takes 10 s, and there is a snapshot every 100 s of training. Scoring takes 20 s, and the reals 5 s.
COURSE = Course(start=0, end=100_000, batch=10, next_snapshot=10_000, snapshot_period=10_000, is_new=True)
COSTS = Costs(
    start=3, training=lambda images: images / 100, save=1, scoring=ScoringTime(20, 5), has_timed_scoring=False
)


def dry_run(flags):
    return run_dry(config_for("--dry-run", *flags.split()), Nodes())


@pytest.mark.parametrize(
    ("seconds", "kimg", "snapshots", "scored", "metrics_seconds"),
    [
        # The start, four saves, two scorings with the reals and 25 s kept back leave 250 s for training.
        (3 + 4 + 45 + 25 + 250, 25, 4, 3, 65),
        # No metric has been timed, so no time is kept back for one.
        (3 + 2 + 50, 5, 2, 0, 0),
        # The deadline cuts the first scoring short.
        (3 + 2 + 100 + 10, 10, 2, 0, 10),
        # The first scoring fits, but no second would.
        (3 + 2 + 100 + 25 + 10, 10, 2, 1, 25),
        (0, 0.01, 1, 0, 0),
    ],
)
def test_the_time_goes_to_training_saving_and_scoring(seconds, kimg, snapshots, scored, metrics_seconds):
    found = play(COURSE, COSTS, seconds)
    assert (found.kimg, found.snapshots, found.scored, found.finishes) == (kimg, snapshots, scored, False)
    assert found.metrics_seconds == pytest.approx(metrics_seconds)


def test_kimg_may_come_first():
    found = play(COURSE, COSTS, 1e6)
    assert (found.kimg, found.finishes, found.snapshots, found.scored) == (100, True, 11, 10)
    assert found.seconds == pytest.approx(3 + 1000 + 11 + 205)


def test_a_run_that_has_timed_its_metrics_keeps_time_back_from_the_start():
    course = COURSE._replace(start=21_000, next_snapshot=30_000, is_new=False)
    costs = Costs(3, lambda images: (images - 21_000) / 100, 1, ScoringTime(20), has_timed_scoring=True)
    found = play(course, costs, 3 + 1 + 25 + 40)
    assert (found.kimg, found.snapshots, found.scored) == (25, 1, 1)


def test_from_any_step_the_expected_snapshots_are_those_that_the_loop_scores():
    inputs = inputs_for("--batch 6 --kimg 1.3 --resume-kimg 1 --tick 0.02 --snap 3")
    progress, expected, scored = Progress(), {0: _course_of(inputs)}, []
    for step in range(1, inputs.recipe.steps):
        due = what_is_due(step, progress, inputs, None)
        scored += [inputs.recipe.images_at(step)] * due.metrics
        if due.tick:
            progress.start_tick(step)
        checkpoint = SimpleNamespace(step=step, progress_for=lambda _: progress)
        expected[step] = _course_of(dataclasses.replace(inputs, checkpoint=checkpoint))
    assert len(scored) == 4
    for course in expected.values():
        later = [images for images in scored if images > course.start]
        assert list(range(course.next_snapshot, course.end, course.snapshot_period)) == later


@pytest.mark.thorough
def test_a_weekend_is_shared_between_training_and_the_default_metric():
    flags = "--resolution 64 --cmax 16 --rig p100 --max-time 2d --kimg 1000000"
    run = dry_run(flags)
    plan = json.loads(plan_json(run))
    forecast = plan["forecast"]
    training_seconds = forecast["kimg"] * plan["estimate"]["sec_per_kimg"]
    assert training_seconds + forecast["metrics_seconds"] == pytest.approx(2 * 86400, rel=0.01)
    assert forecast["metrics"] == ["fid50k_full"] and not forecast["finishes"]
    # A P100 has 9.5 TFLOPS at most, and Inception takes 5.7 G multiply-adds for each of 50,000 images.
    assert forecast["scoring_seconds"] > 50_000 * 2 * 5.7e9 / 9.5e12
    assert "Within --max-time 2d (estimated for real cards): the run gets to about" in run.text
    assert dry_run(f"{flags} --metrics none").forecast.kimg > forecast["kimg"]


def test_the_cpu_expects_no_default_metric_and_there_is_no_forecast_without_a_limit():
    text = dry_run("--resolution 16 --cmax 8 --gpus cpu --max-time 2d --kimg 1").text
    assert "reaches its 1 kimg first" in text and "It computes no metrics." in text
    assert "forecast" not in json.loads(plan_json(placement_for("").plan))


def test_the_time_left_ends_with_the_limit(monkeypatch):
    monkeypatch.setattr(time, "monotonic", lambda: 1000)
    tick = training.Tick(1, 4, {"Timing/total_sec": {"mean": 40}, "Timing/sec_per_kimg": {"mean": 10}})
    recipe = inputs_for("--kimg 364").recipe
    left = [TickLog(recipe, None, Attempt(end=end))._time_left(tick) for end in (1090, 1e9, 900)]
    assert left == ["1m 30s", "1h 00m", "0s"]


@pytest.mark.thorough
def test_a_continued_run_goes_by_its_own_times_on_the_same_cards(tmp_path):
    folder = training.train(outdir=tmp_path, kimg=0.008, gpus="cpu", **SPECK_HERE).folder
    first, last = (json.loads(line) for line in (folder / "stats.jsonl").read_text().splitlines())
    last["Timing/sec_per_kimg"]["mean"] = 100
    (folder / "stats.jsonl").write_text(f"{json.dumps(first)}\n{json.dumps(last)}\n")
    append(folder / "metric-fid50k_full.jsonl", json.dumps({"total_time": 400, "num_gpus": 0, "kimg": 0.008}) + "\n")
    flags = f"--resume {folder} --kimg 100 --metrics fid50k_full --max-time 1h"
    own = dry_run(f"{flags} --gpus cpu").forecast
    # The margin is 60 s, the start 5 s, and 500 s are kept back for the score.
    assert own.kimg == pytest.approx((3600 - 60 - 5 - 500) / 100, abs=0.02)
    assert (own.from_own_times, own.scoring_seconds, own.scored) == (True, 400, 1)
    assert not dry_run(f"{flags} --rig p100").forecast.from_own_times
