"""--patience, with scores that follow a script."""

import functools
import json

import pytest

import training
from dnnlib.errors import InputError
from metrics.catalogue import MetricError, parse_metrics
from tests.support.commands import SPECK_HERE, inputs_for, manifest
from tests.support.run_files import add_score, snapshot_name
from tests.support.weights import add_vgg16
from training.data.dataset import SAMPLE
from training.report.overview import overview_of
from training.rundir import logs
from training.rundir.folder import RunFolder, run_state
from training.rundir.patience import judged
from training.rundir.progress import Standing
from training.worker import evaluator
from training.worker.decision import Outcome, Status, confirm


def waits(folder, name, scores, standing=None, unscheduled=()):
    """Returns the count after each snapshot. A score of None is that of a metric that failed."""
    (metric,) = parse_metrics(name)
    standing = standing or Standing(name)
    found = []
    with RunFolder() as run:
        run.take(folder, None)
        for kimg, score in enumerate(scores, 1):
            if score is not None:
                add_score(folder, name, kimg, {metric.ranking_key: score})
            # A run that is continued at this step looks at the snapshot a second time.
            for _ in range(2):
                standing = judged(standing, metric, run.opened, kimg, kimg not in unscheduled)
            found.append(standing.waited)
    return found


def test_only_a_better_score_resets_the_count_and_a_failed_metric_leaves_it(tmp_path):
    assert waits(tmp_path, "fid50k_full", [9, 9, None, 10, 8, 8.5]) == [0, 1, 1, 2, 0, 1]


def test_a_higher_recall_is_better(tmp_path):
    assert waits(tmp_path, "pr50k3_full", [0.2, 0.1, 0.3]) == [0, 1, 0]


def test_the_score_that_a_stop_adds_uses_no_patience_but_may_be_the_best(tmp_path):
    assert waits(tmp_path, "fid50k_full", [9, 10, 10, 8, 8.5], unscheduled={3, 4}) == [0, 1, 1, 0, 1]


def test_a_collapsed_snapshots_score_is_not_the_one_to_beat(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "collapsed_snapshots", lambda folder: {snapshot_name(1), snapshot_name(4)})
    assert waits(tmp_path, "fid50k_full", [5, 9, 8, 4]) == [0, 0, 0, 1]


def test_a_branch_has_its_parents_best_to_beat(tmp_path):
    inherited = Standing("fid50k_full", 0.5, waited=1, best=5)
    assert waits(tmp_path, "fid50k_full", [7, 6, 4], inherited) == [2, 3, 0]


@pytest.mark.parametrize("intended", list(Outcome))
def test_a_run_that_is_out_of_patience_finishes_whatever_else_it_was_to_do(intended):
    assert confirm(intended, Status(stop_requested=True, out_of_patience=True)) is Outcome.FINISH


@pytest.mark.parametrize("flags", ["", "--metrics none", "--dry-run", "--dry-run --resolution 64 --gpus cpu"])
def test_patience_without_a_metric_is_refused(flags):
    with pytest.raises(InputError, match="--patience 3 goes by a metric"):
        inputs_for(f"--patience 3 {flags}")


def test_the_refusal_says_why_the_default_metric_is_skipped():
    with pytest.raises(InputError, match="takes hours without a card"):
        inputs_for(f"--patience 3 --gpus cpu --data {SAMPLE}")


def test_the_first_metric_decides():
    notes = inputs_for("--patience 3 --dry-run --metrics kid50k_full,fid50k_full").notes
    assert "Patience: 3 snapshots without a better kid50k_full will end the run." in notes


@pytest.mark.thorough
def test_the_count_outlasts_a_stop_and_a_branch_and_the_run_stays_finished(tmp_path, monkeypatch):
    # There is a snapshot after each step of 4 images. Step 3 is the best, and the metric fails at step 5.
    script = {2: 9, 3: 5, 4: 6, 6: 7, 7: 8, 8: 9}
    steps = []

    def evaluate(metric, *_, **__):
        if steps[-1] not in script:
            raise MetricError("It failed.")
        return {metric.name: script[steps[-1]]}

    def follow(event, stop_at=None):
        if isinstance(event, training.SnapshotSaved):
            steps.append(round(event.kimg * 250))
        if isinstance(event, training.MetricComputed) and steps[-1] == stop_at:
            raise training.Stop

    monkeypatch.setattr(evaluator, "evaluate", evaluate)
    train = functools.partial(training.train, outdir=tmp_path, in_process=True, workers=1, on_event=follow)
    small = SPECK_HERE | {"kimg": 0.1, "tick": 0.004, "snap": 1, "name": "run"}
    scored = {"metrics": "ppl2_wend", "num_images": 10, "weights": add_vgg16(tmp_path / "weights"), "patience": 2}

    run = train(**small, **scored, on_event=functools.partial(follow, stop_at=4))
    assert (run.kimg, run.finished) == (0.016, False)
    branch = train(resume=run, branch=True, name="branch")
    assert train(resume=run).kimg == branch.kimg == 0.024
    for folder in (run.folder, branch.folder):
        last_line = (folder / "log.txt").read_text().splitlines()[-1]
        assert "--patience ran out, after 2 snapshots" in last_line and f"is {run.folder}/network-snap" in last_line
        assert run_state(folder).name == overview_of(folder).state == "finished"
    assert (run.folder / "log.txt").read_text().endswith("network-snapshot-000000.012.pkl\n")
    assert run.finished and "--patience ran out" in overview_of(run.folder).reason

    before = json.dumps(manifest(run.folder))
    train(**small, **scored)
    train(resume=run, kimg=5)
    assert json.dumps(manifest(run.folder)) == before
    for more in ({"gamma": 3}, {"branch": True}):
        with pytest.raises(InputError, match="Give --patience 3 or more"):
            train(resume=run, **more)
    assert train(resume=run, patience=3).kimg == 0.028
    assert train(resume=run, patience=0, kimg=0.036).kimg == 0.036
