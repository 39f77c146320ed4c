"""Finds cards that are on the PCI bus but that the driver does not serve, and says why.

Comparing the number of cards would not do, because a container or a scheduler's job sees the whole bus but only its own
cards. run.py uses this module, so it must need only the standard library.
"""

import os
import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

# Tests set this variable to a folder with their own sys and proc.
ROOT_VARIABLE = "GPU_PLANNER_SYSTEM_ROOT"

_NVIDIA = 0x10DE
_DISPLAY_CLASS = 0x03
# These are PCI device ids, which rise from one architecture to the next.
_FIRST_MAXWELL = 0x1340
_FIRST_TURING = 0x1E00
_LAST_BRANCH_BEFORE_TURING = 580
_PASSTHROUGH_DRIVERS = ("vfio-pci", "pci-stub")
_NAMES = {
    **dict.fromkeys((0x15F7, 0x15F8, 0x15F9), "Tesla P100"),
    **dict.fromkeys((0x1DB1, 0x1DB4, 0x1DB5, 0x1DB6), "Tesla V100"),
    0x17FD: "Tesla M40",
    0x1B06: "GeForce GTX 1080 Ti",
    0x1B38: "Tesla P40",
    0x1B80: "GeForce GTX 1080",
    0x1BB3: "Tesla P4",
}
_CURE_BEFORE_TURING = (
    f"Install driver {_LAST_BRANCH_BEFORE_TURING} or older, with the proprietary kernel module and not the open one, "
    "and reboot."
)


class UnservedCards(NamedTuple):
    problem: str
    cure: str

    def __str__(self) -> str:
        return f"{self.problem} {self.cure}"


def unserved_cards() -> list[UnservedCards]:
    """Returns one entry for each cause that keeps cards from CUDA. Cards that are too old for torch are left out."""
    root = Path(os.environ.get(ROOT_VARIABLE, "/"))
    module = _text(root / "proc/driver/nvidia/version").partition("\n")[0]
    names: dict[tuple[str, str], Counter[str]] = {}
    for folder in sorted(root.glob("sys/bus/pci/devices/*")):
        vendor, kind, device = (int(_text(folder / name) or "0", 16) for name in ("vendor", "class", "device"))
        if vendor != _NVIDIA or kind >> 16 != _DISPLAY_CLASS or device < _FIRST_MAXWELL:
            continue
        driver = (folder / "driver").resolve().name if (folder / "driver").is_symlink() else None
        if cause := _cause(device < _FIRST_TURING, driver, module):
            cure = _CURE_BEFORE_TURING if device < _FIRST_TURING else "Install NVIDIA's driver, and reboot."
            names.setdefault((cause, cure), Counter())[_NAMES.get(device, f"NVIDIA card 10de:{device:04x}")] += 1
    return [
        UnservedCards(f"The PCI bus has {_listed(cards)}, which CUDA cannot see: {cause}.", cure)
        for (cause, cure), cards in names.items()
    ]


def _cause(before_turing: bool, driver: str | None, module: str) -> str | None:
    """Returns why CUDA cannot see a card, or None if it can or if the card is reserved for a virtual machine.

    `driver` is the one that has taken the card. `module` is the version line of NVIDIA's kernel module, if loaded.
    """
    if driver in _PASSTHROUGH_DRIVERS:
        return None
    version = re.search(r" ((\d+)\.[\d.]+)", module)
    if before_turing and version and int(version[2]) > _LAST_BRANCH_BEFORE_TURING:
        return f"driver {version[1]} serves only Turing and newer cards"
    if before_turing and "Open Kernel Module" in module:
        return "the open kernel module serves only Turing and newer cards"
    if driver is None:
        return "no driver has taken it (see dmesg)"
    return None if driver.startswith("nvidia") else f"the {driver} driver has taken it"


def _listed(names: Counter[str]) -> str:
    return " and ".join(f"{count} x {name}" for name, count in names.items())


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="ascii", errors="replace")
    except OSError:
        return ""
