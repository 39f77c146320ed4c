"""The cards that `--rig` knows by name."""

import uuid
from typing import NamedTuple

from gpu_planner.cards import Capability


class Model(NamedTuple):
    name: str
    memory_mib: int
    capability: Capability | None


CATALOGUE = {
    "p100": Model("Tesla P100-PCIE-16GB", 16384, (6, 0)),
    "p100-12": Model("Tesla P100-PCIE-12GB", 12288, (6, 0)),
    "p40": Model("Tesla P40", 24576, (6, 1)),
    "v100": Model("Tesla V100-PCIE-16GB", 16384, (7, 0)),
    "v100-32": Model("Tesla V100-PCIE-32GB", 32768, (7, 0)),
    "t4": Model("Tesla T4", 15360, (7, 5)),
    "rtx3090": Model("NVIDIA GeForce RTX 3090", 24576, (8, 6)),
    "rtx2000e": Model("NVIDIA RTX 2000E Ada Generation", 16380, (8, 9)),
}


def stand_in_uuid(index: int) -> str:
    """The same in every run, so that a stand-in can be named by UUID too."""
    return f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, f'stand-in card {index}')}"
