"""`train.py --self-test` as a whole."""

import dataclasses
import getpass
import re
import socket

import pytest

from dnnlib.errors import InputError, NoCardError, ReportedError
from gpu_planner.cards.card import Holder, Waiter
from gpu_planner.cards.discovery import discover
from gpu_planner.claims.claims import with_holders
from tests.support import ON_FAKE_CARDS, ROOT
from tests.support.commands import python
from training.commands.train import _train
from training.launch.health import Cause, Failure
from training.launch.launcher import Launcher
from training.planning import planner, trials
from training.planning.workload import TrainingWorkload
from training.selftest.report import Check, Finding, Verdict
from training.selftest.runner import take_stack

CHECKS = ["Kernels", "Contexts", "Collectives", "Gradients", "Updates", "Memory", "Graphs", "Determinism"]


def results(report):
    found = {}
    for check, result in re.findall(r"(?m)^(\w+) +(passed|FAILED|not checked) ", report):
        found.setdefault(check, set()).add(result)
    return found


def report_in(folder):
    (path,) = folder.iterdir()
    return path.read_text()


@pytest.fixture
def self_test(tmp_path, monkeypatch):
    """Runs the command with ranks that only answer. `trouble` has what ends them at a check."""

    def run(flags="--rig 2xp100", trouble=None, verdict=Verdict.PASSED):
        def launch(launcher, task, placement, listener):
            run.launches.append((task, placement, with_holders(discover(flags.split()[1])).cards if flags else ()))
            for check in task.checks:
                if isinstance(outcome := (trouble or {}).get(check), BaseException):
                    raise outcome
                if outcome:
                    return outcome
                first = check is Check.DETERMINISM and not task.earlier_digest
                for rank in placement.local_ranks:
                    listener("finding", (check, rank, Finding(Verdict.UNCHECKED if first else verdict, "it", "1")))
                    listener("checked", (check, rank))
            return 0

        monkeypatch.setattr(Launcher, "launch", launch)
        return _train.main(["--self-test", "--outdir", str(tmp_path), *flags.split()], standalone_mode=False)

    run.launches = []
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(TrainingWorkload, "need_mib", lambda *_: 1000)
    monkeypatch.setattr(TrainingWorkload, "exchange_seconds", lambda *_: 0)
    return run


@pytest.mark.thorough
def test_two_simulated_gpus_pass_all_that_a_cpu_can_show(tmp_path):
    result = python("train.py", "--self-test", "--rig", "p40,p100", "--outdir", tmp_path)
    report = report_in(tmp_path)
    assert result.returncode == 0 and result.stdout == report, result.stdout + result.stderr
    assert results(report) == {
        **{check: {"passed"} for check in ("Planning", "Gradients", "Updates", "Determinism")},
        **{check: {"passed", "not checked"} for check in ("Kernels", "Collectives")},
        **{check: {"not checked"} for check in ("Contexts", "Memory", "Graphs")},
    }
    assert "(simulated)" in report.splitlines()[0] and "No card was tested" in report
    assert str(ROOT) not in report and str(tmp_path) not in report


@pytest.mark.gpu(alone=True)
def test_the_cards_pass(tmp_path):
    size = "--resolution 16 --cmax 8 --batch 8".split() if ON_FAKE_CARDS else ()
    result = python("train.py", "--self-test", "--gpus", "all", "--outdir", tmp_path, *size, timeout=1800)
    assert result.returncode == 0 and "simulated" not in result.stdout, result.stdout + result.stderr
    assert all(results(result.stdout)[check] == {"passed"} for check in ("Kernels", "Memory", "Graphs"))


def test_the_launcher_does_without_torch():
    result = python("-c", "import sys, training.selftest.command; print('torch' in sys.modules)")
    assert result.stdout == "False\n", result.stderr


def test_the_cards_are_claimed_and_the_last_two_launches_are_deterministic(self_test):
    assert self_test() == 0
    assert [placement.compute.deterministic for _, placement, _ in self_test.launches] == [False, True, True]
    assert all(card.holders for _, _, cards in self_test.launches for card in cards)


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("failure", [Failure(Cause.DIED, "It died.", 1), Failure(Cause.HUNG, "It hung.")])
def test_a_crash_or_a_hang_fails_its_check_and_no_other(self_test, tmp_path, check, failure):
    assert self_test(trouble={Check(check): failure}) == 1
    report = report_in(tmp_path)
    assert results(report) == {name: {"FAILED" if name == check else "passed"} for name in ("Planning", *CHECKS)}
    assert failure.text in report and "**FAILED" in report


def test_ranks_that_cannot_meet_still_check_their_kernels(self_test, tmp_path):
    assert self_test(trouble={Check.COLLECTIVES: Failure(Cause.FAULT, "No link.", 0, linking=True)}) == 1
    expected = {"Planning": {"passed"}, "Kernels": {"passed"}, "Collectives": {"FAILED"}}
    assert results(report_in(tmp_path)) == {check: {"not checked"} for check in CHECKS} | expected


def test_a_run_in_which_nothing_could_be_checked_does_not_pass(self_test, tmp_path):
    assert self_test("", verdict=Verdict.UNCHECKED) == 1
    assert "**INCOMPLETE on the CPU" in report_in(tmp_path) and "(simulated)" in report_in(tmp_path)


def test_a_stop_leaves_a_report_of_what_was_done(self_test, tmp_path):
    with pytest.raises(SystemExit, match="130"):
        self_test(trouble={Check.KERNELS: SystemExit(130)})
    found = results(report_in(tmp_path))
    assert (found["Memory"], found["Kernels"]) == ({"passed"}, {"not checked"}) and "INCOMPLETE" in report_in(tmp_path)


def test_a_trial_that_crashes_is_reported_and_the_checks_still_run(self_test, tmp_path, monkeypatch):
    def crash(work, hang_seconds):
        raise ReportedError("The trial crashed.")

    monkeypatch.setattr(trials, "run_side_by_side", crash)
    assert self_test("--rig 2xp100 --balance speed") == 1
    report = report_in(tmp_path)
    assert results(report) == {"Planning": {"FAILED", "passed"}} | {check: {"passed"} for check in CHECKS}
    assert "The trial crashed." in report


def test_a_planner_that_cannot_plan_at_all_leaves_a_report(self_test, tmp_path, monkeypatch):
    monkeypatch.setattr(planner, "share_out", lambda *_: 1 / 0)
    assert self_test() == 1 and "ZeroDivisionError" in report_in(tmp_path)


def test_the_report_names_no_user_host_path_or_other_run(self_test, tmp_path, monkeypatch, capsys):
    def with_another_run(inventory, claim):
        first, second, *others = inventory.cards
        taken = dataclasses.replace(first, holders=(Holder("bob", 1, "train.py --desc secret", 0),))
        waiter = Waiter(1, "bob", 2, "train.py --desc secret", "--gpus 2", frozenset(), 0, False, "")
        return dataclasses.replace(inventory, cards=(taken, dataclasses.replace(second, waiters=(waiter,)), *others))

    monkeypatch.setattr("gpu_planner.claims.waiting.with_holders", with_another_run)
    monkeypatch.setattr(getpass, "getuser", lambda: "alice")
    monkeypatch.setattr(socket, "gethostname", lambda: "rig7")
    monkeypatch.setenv("NCCL_COMM_ID", "secret:99")
    trouble = {
        Check.MEMORY: Failure(Cause.BAD_INPUT, "secret.png is damaged.", 0),
        Check.GRADIENTS: OSError("alice@rig7 ``` \x1b[2J"),
    }
    assert self_test("--rig 4xp100", trouble) == 1
    report = report_in(tmp_path)
    assert report == capsys.readouterr().out and not re.search(f"alice|rig7|bob|secret|{ROOT}|\x1b", report)
    assert "claimed by another run" in report and "reserved for another run" in report
    assert 'File "training/selftest/' in report and "\n````text\n" in report


@pytest.mark.parametrize(("flags", "shape"), [("", (32, 8)), ("--resolution 64 --cmax 16", (64, 16))])
def test_the_recipe_is_tiny_on_the_cpu_unless_one_is_given(self_test, flags, shape):
    self_test(f"--rig p40 {flags}")
    inputs = self_test.launches[0][0].inputs
    assert (inputs.dataset.shape.resolution, inputs.recipe.channel_max) == shape


@pytest.mark.parametrize("flags", ["--dry-run", "--json", "--resume latest", "--kimg 1", "--deterministic"])
def test_flags_that_it_has_no_use_for_are_refused(self_test, tmp_path, flags):
    with pytest.raises(InputError, match=f"no use for {flags.split()[0]}"):
        self_test(flags)
    assert not any(tmp_path.iterdir())


def test_with_no_free_card_it_ends_as_training_does(self_test, tmp_path):
    rig = tmp_path / "rig.json"
    rig.write_text('{"cards": [{"name": "Tesla P40", "memory_mib": 24576, "used_mib": 24000}]}')
    with pytest.raises(NoCardError, match="busy"):
        self_test(f"--rig {rig}")
    assert list(tmp_path.iterdir()) == [rig]


@pytest.mark.parametrize(("fault", "seconds"), [("os.abort()", 60), ("wait_for_the_record(); os._exit(1)", 0.3)])
def test_a_crash_and_a_hang_leave_the_place_where_they_happened(tmp_path, fault, seconds):
    script = f"""
import os, pathlib, resource, sys, time
from training.selftest.runner import recording_stack
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
path = pathlib.Path(sys.argv[1])
def wait_for_the_record():
    while "<module>" not in path.read_text(): time.sleep(0.1)
def the_faulty_one(): {fault}
with recording_stack(path, {seconds}): the_faulty_one()
"""
    python("-c", script, tmp_path / "stack", timeout=60)
    assert "in the_faulty_one" in take_stack(tmp_path / "stack")
