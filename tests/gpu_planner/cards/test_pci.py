"""Cards that are on the bus, but that the driver does not serve."""

import pytest

import run
from gpu_planner.cards.pci import ROOT_VARIABLE, unserved_cards
from gpu_planner.torch_builds import CPU
from tests.support.commands import fake_torch, python
from tests.support.fake_cuda.machine import FakeCard, machine

P100, P40, RTX_3090, K80 = 0x15F8, 0x1B38, 0x2204, 0x102D
CLOSED = "NVRM version: NVIDIA UNIX x86_64 Kernel Module  {}  Sun Jul 27 07:14:19 UTC 2025\nGCC version:  gcc 12.2.0\n"
OPEN = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {}  Release Build\nGCC version:  gcc 12.2.0\n"


def system(root, module, *cards):
    """Each card is its device id, and the driver that has taken it. There is also a card's sound chip, and a disk."""
    devices = [(0x10DE, 0x030200, *card) for card in cards] + [
        (0x10DE, 0x040300, 0x1AEF, None),
        (0x144D, 0x010802, P40, None),
    ]
    for slot, (*numbers, driver) in enumerate(devices):
        (folder := root / f"sys/bus/pci/devices/0000:{slot:02x}:00.0").mkdir(parents=True)
        for name, number in zip(("vendor", "class", "device"), numbers, strict=True):
            (folder / name).write_text(f"{number:#06x}\n")
        if driver:
            (folder / "driver").symlink_to(f"../../drivers/{driver}")
    if module:
        (root / "proc/driver/nvidia").mkdir(parents=True)
        (root / "proc/driver/nvidia/version").write_text(module)
    return {ROOT_VARIABLE: str(root)}


@pytest.mark.parametrize(
    ("module", "cards", "words"),
    [
        (OPEN.format("580.65.06"), [(P100, None), (P100, None), (P40, None)], "2 x Tesla P100 and 1 x Tesla P40"),
        (OPEN.format("570.86.15"), [(P40, None), (RTX_3090, "nvidia")], "open kernel module serves only Turing"),
        (
            CLOSED.format("590.44.01"),
            [(P40, None)],
            "driver 590.44.01 serves only Turing and newer cards. Install driver 580",
        ),
        (
            "",
            [(RTX_3090, "nouveau")],
            "10de:2204, which CUDA cannot see: the nouveau driver has taken it. Install NVIDIA's",
        ),
        ("", [(P100, None)], "no driver has taken it"),
        (CLOSED.format("580.65.06"), [(P100, "nvidia"), (P40, "vfio-pci"), (K80, None)], None),
        # This is a container that was given no card.
        ("", [(P100, "nvidia")], None),
    ],
)
def test_each_cause_is_named_once_with_its_cure(tmp_path, monkeypatch, module, cards, words):
    monkeypatch.setenv(ROOT_VARIABLE, system(tmp_path, module, *cards)[ROOT_VARIABLE])
    assert [words in str(found) for found in unserved_cards()] == ([True] if words else [])


@pytest.mark.parametrize("served", [[], [FakeCard("RTX 3090", 24576, (8, 6))]])
def test_the_doctor_and_a_plan_name_a_missing_card_alone_or_beside_a_newer_one(tmp_path, served):
    bus = system(tmp_path, OPEN.format("580.65.06"), (P40, None), *[(RTX_3090, "nvidia")] * len(served))
    environment = fake_torch() | machine(served, **bus)
    doctor = python("-m", "gpu_planner", "doctor", env=environment)
    assert doctor.returncode == 1 and doctor.stdout.count("PROBLEM") == 1 and "install the driver" not in doctor.stdout
    for result in (doctor, python("train.py", "--dry-run", "--cmax", "6", env=environment)):
        assert all(words in " ".join(result.stdout.split()) for words in ("1 x Tesla P40", "proprietary kernel module"))


def test_set_up_warns_before_it_installs_a_build_that_was_chosen_without_the_card(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv(ROOT_VARIABLE, system(tmp_path, CLOSED.format("590.44.01"), (P100, None))[ROOT_VARIABLE])
    (tmp_path / "pyproject.toml").touch()
    monkeypatch.setattr(run, "_ROOT", tmp_path)
    monkeypatch.setattr(run.subprocess, "call", lambda *_, **__: 1)
    with pytest.raises(ValueError, match="cannot make an environment"):
        run._environment(CPU, "")
    assert "Warning: The PCI bus has 1 x Tesla P100" in capsys.readouterr().err
