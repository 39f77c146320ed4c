"""What the launcher decides over many launches, with the ranks' processes stood in for."""

import dataclasses
import itertools
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest

from dnnlib.errors import ReportedError
from tests.support.commands import job_for
from training.launch import launcher, recovery
from training.launch.failure import Cause, Failure
from training.launch.nodes import Nodes
from training.records.run_folder import RunFolder

DEATH = Failure(Cause.DIED, "Rank 0 died.", 0)


def supervise(tmp_path, monkeypatch, hours_between_deaths):
    """Of a run that dies five times, with --restarts 2."""
    clock = itertools.count(0, 3600 * hours_between_deaths)
    monkeypatch.setattr(recovery, "time", SimpleNamespace(time=lambda: next(clock)))
    monkeypatch.setattr(launcher.Launcher, "launch", mock.Mock(side_effect=[*[DEATH] * 5, 0]))
    planner = SimpleNamespace(replanned_job=lambda job, rank: (job, []))
    with RunFolder() as folder:
        return recovery.Supervisor(Nodes(), folder, 2).run(job_for(f"--outdir {tmp_path}"), planner)


def test_only_the_restarts_of_the_last_day_count(tmp_path, monkeypatch):
    assert supervise(tmp_path, monkeypatch, hours_between_deaths=13) == 0
    with pytest.raises(ReportedError, match="Giving up after 2 restarts"):
        supervise(tmp_path, monkeypatch, hours_between_deaths=11)


def test_links_that_have_failed_are_not_tried_again_after_a_restart(monkeypatch):
    tried = []

    @contextmanager
    def running(tasks, descriptors):
        tried.append(tasks[0].transport.name)
        failure = Failure(Cause.FAULT, "A sum hung.", linking=True) if tried[-1] == "NCCL" else None
        yield [mock.Mock(**{"until_linked.return_value": failure, "until_finished.return_value": DEATH})]

    monkeypatch.setattr(launcher, "running", running)
    job, launch = job_for("--cmax 6 --rig p40,p100"), launcher.Launcher(Nodes(), lambda warning: None).launch
    job = dataclasses.replace(job, plan=dataclasses.replace(job.plan, simulated=False))
    assert (launch(job), launch(job)) == (DEATH, DEATH)
    assert tried == ["NCCL", "NCCL_WITHOUT_PEERS", "NCCL_WITHOUT_PEERS"]
