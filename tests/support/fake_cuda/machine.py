"""The cards of a fake machine, and the variables under which a new process finds them."""

import os
from dataclasses import dataclass

from gpu_planner.cards.pci import ROOT_VARIABLE
from tests.support.fake_cuda.libraries import driver_library


@dataclass(frozen=True)
class FakeCard:
    name: str = "Tesla P100"
    memory_mib: int = 16384
    capability: tuple = (6, 0)
    fastest_first: int = 0  # CUDA lists lower numbers first
    used_mib: int = 0
    load: int = 0
    state: str = "ok"
    uuid: str = ""  # By default it follows from the slot.


def fake_uuid(index):
    return f"GPU-{index + 10:02x}3f2a00-1111-2222-3333-44445555{index:04x}"


def machine(cards, library=None, **settings):
    """The cards are in PCI order. By default the process finds only the driver and NVML, whatever its torch."""
    lines = (
        f"{c.name}|{c.uuid or fake_uuid(index)} {c.state} {c.memory_mib} {c.used_mib} {c.load} "
        f"{c.capability[0]} {c.capability[1]} {c.fastest_first}"
        for index, c in enumerate(cards)
    )
    folder = (library or driver_library()).parent
    return {
        "LD_LIBRARY_PATH": ahead_in("LD_LIBRARY_PATH", folder),
        "FAKE_CARDS": "\n".join(lines),
        ROOT_VARIABLE: "/nonexistent",  # so that the real PCI bus is hidden too
        **settings,
    }


def ahead_in(variable, folder):
    """The value of a search path, with `folder` first."""
    return os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))
