"""What the launcher decides over many launches, with fakes for the ranks' processes."""

import dataclasses
import itertools
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest

from dnnlib.errors import ReportedError
from tests.support.commands import inputs_for, placement_for, planner_for
from training.config.run_config import RunConfig
from training.launch import launcher
from training.launch.health import Cause, Failure
from training.launch.nodes import Nodes
from training.launch.task import Attempt, Task
from training.rundir.folder import RunFolder
from training.runs import supervisor

DEATH = Failure(Cause.DIED, "Rank 0 died.", 0)


def supervise(tmp_path, monkeypatch, hours_between_deaths):
    """Of a run that dies five times, with --restarts 2."""
    clock = itertools.count(0, 3600 * hours_between_deaths)
    monkeypatch.setattr(supervisor, "time", SimpleNamespace(time=lambda: next(clock), monotonic=lambda: 0))
    monkeypatch.setattr(launcher.Launcher, "launch", mock.Mock(side_effect=[*[DEATH] * 5, 0]))
    planner = planner_for("")
    monkeypatch.setattr(planner, "plan_after_failure", lambda placement, rank: (placement, []))
    inputs = inputs_for(f"--outdir {tmp_path} --restarts 2")
    with RunFolder() as folder:
        return supervisor.Supervisor(inputs, Nodes(), folder).run(inputs, planner, placement_for(""), Attempt())


def test_only_the_restarts_of_the_last_day_count(tmp_path, monkeypatch):
    assert supervise(tmp_path, monkeypatch, hours_between_deaths=13) == 0
    with pytest.raises(ReportedError, match="Giving up after 2 restarts"):
        supervise(tmp_path, monkeypatch, hours_between_deaths=11)


@pytest.mark.parametrize("graphs_are_to_blame", [True, False])
def test_a_crash_that_repeats_is_tried_once_without_graphs(tmp_path, monkeypatch, graphs_are_to_blame):
    graphed = []

    def launch(_, task, placement, *more):
        graphed.append(bool(placement.graphed))
        crash = Failure(Cause.FAULT, "Rank 0 failed.", 0, gist="an illegal memory access")
        return 0 if graphs_are_to_blame and not placement.graphed else crash

    monkeypatch.setattr(launcher.Launcher, "launch", launch)
    planner, inputs = planner_for(""), inputs_for(f"--outdir {tmp_path}")
    monkeypatch.setattr(planner, "plan_after_failure", lambda placement, rank: (placement, []))
    placement = dataclasses.replace(placement_for(""), graphed=frozenset({0}))
    ending = nullcontext() if graphs_are_to_blame else pytest.raises(ReportedError, match="would not help")
    with RunFolder() as folder, ending:
        assert supervisor.Supervisor(inputs, Nodes(), folder).run(inputs, planner, placement, Attempt()) == 0
    assert graphed == [True, True, False]


def test_links_that_have_failed_are_not_tried_again_after_a_restart(monkeypatch):
    tried = []

    def rank_processes(task, placement, attempt, *_):
        tried.append(attempt.transport.name)
        failure = Failure(Cause.FAULT, "A sum hung.", linking=True) if tried[-1] == "NCCL" else None
        outcomes = {"until_linked": failure, "until_finished": DEATH, "final_if_stopping": DEATH}
        return mock.Mock(**{f"{name}.return_value": outcome for name, outcome in outcomes.items()})

    monkeypatch.setattr(launcher, "RankProcesses", rank_processes)
    monkeypatch.setattr(launcher, "running", lambda *_: nullcontext())
    placement = placement_for("--cmax 6 --rig p40,p100")
    placement = dataclasses.replace(placement, plan=dataclasses.replace(placement.plan, simulated=False))
    launch = launcher.Launcher(Nodes(), RunConfig()).launch
    assert (launch(Task(), placement), launch(Task(), placement)) == (DEATH, DEATH)
    assert tried == ["NCCL", "NCCL_WITHOUT_PEERS", "NCCL_WITHOUT_PEERS"]
    # A larger batch brings in a third card, but the two with the bad link still take part.
    ranks = placement.plan.ranks
    third = dataclasses.replace(ranks[1], card=dataclasses.replace(ranks[1].card, uuid="another"))
    launch(Task(), dataclasses.replace(placement, plan=dataclasses.replace(placement.plan, ranks=(*ranks, third))))
    assert tried[3:] == ["NCCL_WITHOUT_PEERS"]
