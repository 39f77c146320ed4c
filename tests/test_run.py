"""The set-up: which torch is installed for which cards."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest

import run
from gpu_planner.torch_builds import CPU, has_code_for
from tests.support.commands import python
from tests.support.fake_cuda.machine import FakeCard, machine


def choose(monkeypatch, capabilities, **settings):
    for name, value in machine([FakeCard(capability=capability) for capability in capabilities], **settings).items():
        monkeypatch.setenv(name, value)
    return run._choose_build().name


@pytest.mark.parametrize(
    ("capabilities", "settings", "build"),
    [
        ([], {}, "cpu"),
        ([(6, 0), (6, 1)], {}, "cu126"),
        ([(7, 0), (8, 6)], {"CUDA_VISIBLE_DEVICES": "1"}, "cu126"),
        ([(8, 6)], {}, "cu130"),
        ([(8, 6)], {"FAKE_CUDA_VERSION": "12020"}, "cu126"),
        ([(12, 0)], {"FAKE_CUDA_VERSION": "12080"}, "cu128"),
        ([(6, 1), (12, 0)], {"CUDA_VISIBLE_DEVICES": "1"}, "cu130"),
    ],
)
def test_the_build_suits_the_cards_and_the_driver(monkeypatch, capabilities, settings, build):
    assert choose(monkeypatch, capabilities, **settings) == build


@pytest.mark.parametrize(
    ("capabilities", "settings", "message"),
    [
        ([(6, 1), (12, 0)], {}, "both capability 6.1 and 12.0"),
        ([(3, 7)], {}, "capability 3.7"),
        ([(6, 0)], {"FAKE_CUDA_VERSION": "11040"}, "525.60.13"),
        ([(6, 0)], {"FAKE_CUDA_STATUS": "803"}, "driver does not work"),
        ([(6, 0)], {"FAKE_CUDA_STATUS": "803", "CUDA_VISIBLE_DEVICES": "0"}, "driver does not work"),
    ],
)
def test_when_no_build_fits_it_says_why(monkeypatch, capabilities, settings, message):
    with pytest.raises(ValueError, match=message):
        choose(monkeypatch, capabilities, **settings)


@pytest.mark.parametrize("statuses", [(0, 0), (1, 0), (0, -9)])
def test_the_tests_on_fake_cards_run_under_two_builds_and_fail_if_either_does(monkeypatch, statuses):
    outcomes = dict(zip(("cu126", "cu130"), statuses, strict=True))
    monkeypatch.setattr(run, "_environment", lambda build, extra: build.name)
    monkeypatch.setattr(subprocess, "call", lambda command: outcomes.pop(command[0]))
    assert bool(run._main(["test", "-m", "fake_cuda"])) == any(statuses) and not outcomes


def test_the_crosschecks_get_their_extra_and_keep_the_torch_that_pypis_torchvision_suits(monkeypatch):
    monkeypatch.setattr(run, "_environment", lambda build, *requirements: (build.name, *requirements))
    assert run._pythons(["test", "-m", "crosscheck"], "[test]") == [("cu130", "[test,crosscheck]", "torch==2.14.1")]


def test_ubuntu_18_04_is_pointed_to_docker_and_not_to_a_newer_python(monkeypatch, capsys):
    monkeypatch.setattr(run.platform, "libc_ver", lambda: ("glibc", "2.27"))
    monkeypatch.setattr(run, "sys", SimpleNamespace(version_info=(3, 6, 9), stderr=sys.stderr))
    assert run._main(["train"]) == 2
    message = capsys.readouterr().err
    assert "Dockerfile" in message and "Python" not in message


def test_installing_tries_each_source_and_repeats_only_what_failed(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").touch()
    installs, failing = [], {CPU.sources[0][0], "--editable"}

    def call(command, stdout):
        if "venv" in command:
            os.makedirs(f"{command[-1]}/bin")
            (tmp_path / ".venv/cpu/bin/python").touch()
            return 0
        installs.append(command[5])
        return command[5] in failing

    monkeypatch.setattr(run, "_ROOT", tmp_path)
    monkeypatch.setattr(subprocess, "call", call)
    with pytest.raises(ValueError, match="libraries could not be installed"):
        run._environment(CPU, "")
    failing.clear()
    assert run._environment(CPU, "") == run._environment(CPU, "") == tmp_path / ".venv/cpu/bin/python"
    assert installs == ["pip>=24", "torch==2.13.0+cpu", "torch==2.13.0", "--editable", "--editable"]


@pytest.mark.parametrize(
    ("architectures", "capability", "runs"),
    [
        ("sm_50 sm_60 sm_70", (6, 1), True),
        ("sm_61", (6, 0), False),
        ("sm_50 sm_75 compute_120", (6, 1), False),
        ("sm_80 sm_86", (8, 9), True),
        ("sm_90 sm_90a", (12, 0), False),
        ("sm_90 compute_90", (12, 0), True),
        ("sm_100a", (10, 3), False),
    ],
)
def test_code_runs_within_its_major_version_and_ptx_on_anything_later(architectures, capability, runs):
    assert has_code_for(architectures.split(), capability) == runs


@pytest.mark.parametrize("typed", ["train", "python generate.py", "python -m gpu_planner watch"])
def test_the_help_names_a_command_as_it_was_typed(typed):
    script = "import run, sys; run._environment = lambda *_: sys.executable; run._main(sys.argv[1:])"
    text = python("-c", script, *typed.split(), "--help").stdout
    assert text.startswith(f"Usage: python3 run.py {typed} [OPTIONS]")
    assert f"Examples:\n  python3 run.py {typed}" in text
