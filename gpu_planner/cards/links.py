"""The links over which the ranks sum their gradients, and how long that takes."""

from collections.abc import Sequence
from typing import NamedTuple

from gpu_planner.cards.card import Card


class Link(NamedTuple):
    """The slowest link in a ring of ranks."""

    # This is what NCCL's tests call the bus bandwidth, which does not depend on the number of ranks.
    bytes_per_sec: float
    # Each further rank adds this many seconds to an all-reduce.
    latency: float
    measured: bool = False

    @classmethod
    def timed(cls, ranks: int, size: int, seconds: float, empty_seconds: float) -> "Link":
        """Returns the link over which an all-reduce of `size` bytes took `seconds`, and a tiny one `empty_seconds`."""
        sending = max(seconds - empty_seconds, seconds / 10)
        return cls(_ring_bytes(size, ranks) / sending, empty_seconds / (ranks - 1), measured=True)

    def seconds(self, size: float, ranks: int) -> float:
        """Returns the time of an all-reduce of so many bytes."""
        return _ring_bytes(size, ranks) / self.bytes_per_sec + (ranks - 1) * self.latency

    def __str__(self) -> str:
        return f"{float(f'{self.bytes_per_sec / 1e9:.2g}'):g} GB/s"


# Eight P100s on PCIe 3 reach this in Baidu's DeepBench. Cards since Ampere have PCIe 4, which is twice as fast.
_PCIE_3 = Link(5.9e9, 2e-5)
_PCIE_4 = Link(11.8e9, 2e-5)
# This is for Gloo between processes on one machine.
BETWEEN_PROCESSES = Link(1e9, 4e-4)


def usual_link(cards: Sequence[Card]) -> Link:
    """Estimates the link between those cards, if they are in one machine."""
    return _PCIE_4 if cards and all(card.capability and card.capability >= (8, 0) for card in cards) else _PCIE_3


def _ring_bytes(size: float, ranks: int) -> float:
    """In a ring, each rank sends and receives almost twice what is summed."""
    return 2 * (ranks - 1) / ranks * size
