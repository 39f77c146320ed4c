"""`doctor` and `watch`, against the fake NVIDIA libraries."""

from dataclasses import replace

import pytest

from gpu_planner.cards.card import Holder, Inventory
from gpu_planner.cards.discovery import discover
from gpu_planner.cards.host import Host
from gpu_planner.cli import doctor
from gpu_planner.cli.tables import watch_table
from tests.support.commands import fake_torch, python
from tests.support.fake_cuda.machine import FakeCard, machine

P100, P40 = FakeCard(fastest_first=1), FakeCard("Tesla P40", 24576, (6, 1), fastest_first=0)


def findings(cards, **settings):
    result = python("-m", "gpu_planner", "doctor", env=fake_torch() | machine(cards, **settings))
    assert result.returncode == ("PROBLEM" in result.stdout), result.stderr
    return result.stdout


def test_a_healthy_machine_passes_even_if_cuda_numbers_its_cards_differently():
    text = findings([P100, P40], FAKE_PROCESSES="0 100 9000")
    assert "PROBLEM" not in text and "Driver: 580.65.06, 2 cards." in text and "has code for every card" in text
    assert "card 0 (Tesla P100) is CUDA's 1" in text


def test_a_lost_card_is_a_problem_even_if_it_is_hidden():
    assert "PROBLEM  Cards: card 1" in findings([P100, replace(P40, state="lost")], CUDA_VISIBLE_DEVICES="0")


@pytest.mark.parametrize("driver", ["530.30.02", "535.54.03", "535.104.05"])
def test_processes_are_read_in_each_drivers_layout(driver):
    cards = machine([P100], FAKE_DRIVER=driver, FAKE_PROCESSES="0 11 500  0 22 600  0 33 700")
    result = python("-c", "from gpu_planner.cards import nvml; print(nvml.read_processes())", env=cards)
    assert result.stdout == "[(0, 11, 500), (0, 22, 600), (0, 33, 700)]\n", result.stderr


def test_each_finding_comes_with_its_cure():
    text = findings(
        [P100, P40, replace(P100, state="mig"), replace(P100, state="reset")],
        FAKE_TORCH_ARCHITECTURES="sm_75",
        FAKE_PROCESSES="0 999999 10500  0 999998 570  1 999998 10500",
    )
    for words in (
        "card 2 (Tesla P100) is split by MIG",
        "nvidia-smi -i 2 -mig 0",
        "card 3 (Tesla P100) is unfit: the driver asks for a reset",
        "nvidia-smi -i 3 -r",
        "pip install torch==2.14.1+cu126",
        "card 0 (Tesla P100) is CUDA's 1",
        "CUDA_DEVICE_ORDER=PCI_BUS_ID",
        "card 0 holds 1 stray context: pid 999998 (570 MiB; it works on card 1)",
        "torch.cuda.set_device",
    ):
        assert words in text
    assert all(line.startswith(("ok ", "PROBLEM ", " " * 9)) for line in text.splitlines())


def test_a_missing_or_mismatched_driver_is_a_finding():
    assert "no NVIDIA driver" in findings([], FAKE_NVML_STATUS="12")
    assert "Reboot" in findings([P100], FAKE_NVML_STATUS="18")


def test_dockers_default_shared_memory_is_too_small_for_eight_cards(monkeypatch):
    monkeypatch.setattr(doctor, "read_host", lambda: Host(8, 8192, 64))
    cures = [next(doctor._shared_memory(discover(rig, {}))).cure for rig in ("p100", "8xp100")]
    assert cures[0] is None and "--shm-size=1g" in cures[1]


def test_watch_shows_both_numberings_memory_load_and_temperature():
    cards = machine([replace(P100, used_mib=4096, load=37), P40])
    lines = python("-m", "gpu_planner", "watch", "--count", "2", "--interval", "0", env=cards).stdout.splitlines()
    rows = [" ".join(line.split()) for line in lines if "P100" in line]
    assert rows == ["0 1 Tesla P100 [####............] 4.0 of 16 GiB 37% 61 C - -"] * 2


def test_on_a_narrow_terminal_every_column_shows():
    card = replace(
        discover("rtx3090", {}).cards[0], free_mib=1234, temperature=80, holders=(Holder("me", 123456, "x", 7),)
    )
    assert (
        watch_table(Inventory((card,)), narrow=True).splitlines()[3][:80].split()[-6:]
        == "C 7 me, pid 123456: x".split()
    )
