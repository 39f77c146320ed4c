"""Metrics in train.py and calc_metrics.py, on tiny random extractors."""

import itertools
import json
import math
import shutil
import time
from types import SimpleNamespace

import pytest

import training
from gpu_planner.cards.discovery import discover
from tests.support import REFERENCE
from tests.support.commands import (
    TINY,
    assert_refused,
    inputs_for,
    last_digest,
    placement_for,
    python,
    train,
    with_faults,
)
from tests.support.weights import add_vgg16
from training.config.run_config import RunConfig
from training.data.dataset import SAMPLE
from training.launch.nodes import Nodes
from training.launch.task import StopFlag
from training.rundir.logs import best_snapshots
from training.runs.preparation import find_inputs
from training.worker import deadline

# Snapshots after steps 1, 3 and 5.
FLAGS = (*TINY, *"--batch 4 --kimg 0.02 --tick 0.008 --snap 1 --cond 1 --seed 2".split())
QUICK = ("--metrics", "pr50k3_full,ppl2_wend", "--num-images", "24")


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return add_vgg16(tmp_path_factory.mktemp("weights"))


def scores(folder, name):
    return [json.loads(line) for line in (folder / f"metric-{name}_quick24.jsonl").read_text().splitlines()]


def test_a_run_scores_its_snapshots_through_a_stop_and_a_failure_and_learns_the_same(tmp_path, weights):
    flags = ("--outdir", tmp_path / "runs", *FLAGS, *QUICK, "--weights", weights, "--in-process")
    assert python("train.py", *flags, env=with_faults(tmp_path, "0 2 stop_in_metrics")).returncode == 143
    (folder,) = (tmp_path / "runs").iterdir()
    assert not list(folder.glob("metric-*"))
    train(folder.parent, "--resume", folder, env=with_faults(folder, "0 4 break_metrics"))
    assert [line["kimg"] for line in scores(folder, "pr")] == [0.012]
    assert [line["kimg"] for line in scores(folder, "ppl2_wend")] == [0.012, 0.02]
    assert "Warning: pr_quick24 failed: ZeroDivisionError" in (folder / "log.txt").read_text()
    assert "ppl2_wend_quick24" in (folder / "report.html").read_text()
    assert last_digest(folder) == last_digest(train(tmp_path / "plain", *FLAGS, "--in-process"))

    train(folder.parent, "--resume", folder, "--in-process")  # it has finished, but for the metric that failed
    assert [line["kimg"] for line in scores(folder, "pr")] == [0.012, 0.02]

    network = ("--network", folder / "network-snapshot-000000.pkl", "--weights", weights)
    result = python("calc_metrics.py", *network, *QUICK, "--rig", "p40,p100", "--batch-gpu", "5")
    assert result.returncode == 0 and "Tesla P100" in result.stderr, result.stderr
    precision, length = map(json.loads, result.stdout.splitlines())
    assert precision["results"].keys() == {"pr_quick24_precision", "pr_quick24_recall"} and precision["num_gpus"] == 2
    in_training, afterwards = scores(folder, "ppl2_wend")[1:]
    # A difference of two float32 images, 1e-4 apart, keeps about three digits.
    assert afterwards == length and length["results"] == pytest.approx(in_training["results"], rel=1e-2)


@pytest.mark.thorough
def test_a_scored_snapshot_outlasts_the_next_and_a_run_is_scored_in_one_start(tmp_path, weights):
    quick = ("--metrics", "ppl2_wend", "--num-images", "24", "--weights", weights)
    flags = ("--outdir", tmp_path, "--name", "run", *FLAGS, *quick, "--nkimg", "0.992", "--kimg", "2", "--in-process")
    assert python("train.py", *flags, env=with_faults(tmp_path, "0 3 stop")).returncode == 143
    folder = tmp_path / "run"
    assert best_snapshots(folder) == {"ppl2_wend_quick24": "network-snapshot-000001.004.pkl"}
    assert (folder / "network-snapshot-000001.004.pkl").exists()

    (folder / "network-snapshot-000000.pkl").rename(tmp_path / "first.pkl")
    (folder / "network-snapshot-000000.pkl").write_bytes(b"")
    result = python("calc_metrics.py", "--network", folder, *quick, "--gpus", "cpu")
    assert result.returncode == 1 and "000000.pkl" in result.stderr and "Traceback" not in result.stderr
    assert [json.loads(line)["snapshot_pkl"][-5] for line in result.stdout.splitlines()] == ["1"]
    (tmp_path / "first.pkl").rename(folder / "network-snapshot-000000.pkl")
    assert python("calc_metrics.py", "--network", folder, *quick).stdout.count("snapshot_pkl") == 1
    assert "has been scored" in python("calc_metrics.py", "--network", folder, *quick).stderr
    best = min(scores(folder, "ppl2_wend"), key=lambda line: line["results"]["ppl2_wend_quick24"])
    assert best_snapshots(folder) == {"ppl2_wend_quick24": best["snapshot_pkl"]}


def test_max_time_leaves_time_to_score_the_last_snapshot_where_that_is_known_to_fit(tmp_path, weights, monkeypatch):
    clock = itertools.count(0, 10)  # Every look at the deadline's clock takes ten seconds, out of a thousand.
    monkeypatch.setattr(deadline, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + next(clock)))
    settings = {"cbase": 32, "cmax": 4, "batch": 4, "subset": 48, "metrics": "ppl2_wend", "num_images": 24}
    run = training.train(outdir=tmp_path, kimg=0.004, weights=weights, in_process=True, **settings)
    (line,) = run.metrics
    (path,) = run.folder.glob("metric-*.jsonl")
    path.write_text(json.dumps(line | {"total_time": 100}) + "\n")
    run = training.train(resume=run, kimg=0.4, max_time="1000s", in_process=True)
    assert not run.finished and [line["kimg"] for line in run.metrics] == [0.004, run.kimg]
    assert run.metrics[-1]["snapshot_pkl"] == run.snapshot("latest").name


@pytest.mark.parametrize(("seconds", "reserved"), [(100, 125), (400, 0), (math.nan, 0)])
def test_no_time_is_kept_for_a_metric_that_is_unknown_or_would_crowd_out_the_training(monkeypatch, seconds, reserved):
    monkeypatch.setattr(deadline, "time", clock := SimpleNamespace(monotonic=lambda: 0))
    keeper = deadline.Deadline(deadline.TimeLimit(1000, 1000), StopFlag())
    keeper.reserve(seconds)
    due = []
    for now in range(940):
        clock.monotonic = lambda now=now: now
        due.append(keeper.is_time_to_score)
    assert due == [False] * (940 - reserved) + [True] * reserved


@pytest.mark.parametrize(
    ("first_start", "restart", "is_kept"), [(0, 9440, True), (0, 9740, False), (9440, 9440, False)]
)
def test_later_ranks_keep_the_time_that_the_first_kept_if_a_score_can_fit(monkeypatch, first_start, restart, is_kept):
    monkeypatch.setattr(deadline, "time", clock := SimpleNamespace(monotonic=lambda: restart))
    keeper = deadline.Deadline(deadline.TimeLimit(10_000, 10_000, first_start), StopFlag())
    keeper.reserve(224)
    clock.monotonic = lambda: 9900
    assert keeper.is_time_to_score == is_kept


def test_missing_weights_are_an_error_if_asked_for_and_a_notice_if_not(tmp_path, monkeypatch):
    result = python("train.py", "--outdir", tmp_path / "runs", *FLAGS, *QUICK, "--weights", tmp_path)
    assert_refused(result, "pr_quick24: there is no", "model.safetensors")
    assert not list(tmp_path.iterdir())
    inputs = inputs_for(f"--data {SAMPLE} --cmax 4 --rig p100")
    assert "without a card" in inputs.notes[-1]
    monkeypatch.setattr("training.runs.preparation.discover", lambda window: discover("p100", {}))
    inputs = inputs_for(f"--data {SAMPLE} --cmax 4")
    assert inputs.notes[-1].startswith("No metrics: fid50k_full: ") and not inputs.scoring.weights
    assert "This dataset has labels. --cond 1 would train on them." in inputs.notes


def test_the_plan_has_room_for_the_extractor():
    without, with_it = (
        placement_for(f"--cmax 6 --rig p100 --metrics {name} --dry-run").plan.ranks[0] for name in ("none", "fd_dinov2")
    )
    assert with_it.predicted_mib > without.predicted_mib + 1161  # 304 million weights


def test_the_reals_ignore_the_subset_and_the_mirror(weights):
    scoring = inputs_for(f"--mirror 1 --weights {weights} --metrics pr50k3").scoring
    assert (len(scoring.reals), scoring.mirror) == (2000, True)


def test_without_a_subset_the_reals_are_the_open_dataset_less_its_mirror(weights):
    inputs = find_inputs(RunConfig(cond=True, mirror=True, weights=weights, metrics="pr50k3"), Nodes())
    dataset, reals = inputs.dataset, inputs.scoring.reals
    assert reals.archive is dataset.archive and (len(reals), reals.mirror) == (2000, False)
    assert reals.labels.values[:4].tolist() == [9, 0, 0, 3]  # Fashion-MNIST's first


@pytest.mark.parametrize(
    ("case", "flags", "words"),
    [
        ("rgb", "--metrics none", "at least one"),
        ("rgb", "--metrics pr50k3", "--data"),
        ("conditional", f"--metrics ppl2_wend --data {SAMPLE}", "labels have width 10, and the snapshot's 5"),
    ],
)
def test_calc_metrics_names_what_it_lacks(tmp_path, weights, case, flags, words):
    network = shutil.copy(REFERENCE / f"{case}.pkl", tmp_path)
    assert_refused(python("calc_metrics.py", "--network", network, "--weights", weights, *flags.split()), words)
