"""The environment variables of the rank processes."""

import os
import sys
from collections.abc import Mapping, Sequence

from gpu_planner.cards import Card

# Past these, more threads only wait for each other.
_MAX_THREADS_ON_CPU = 16
_MAX_THREADS_BESIDE_A_CARD = 2


def visible_devices(cards: Sequence[Card]) -> str:
    return ",".join(str(card.uuid) for card in cards)


def rank_environment(cards: Sequence[Card], ranks: int, inherited: Mapping[str, str]) -> dict[str, str]:
    """The same for every rank. Cards that the run does not use are hidden; other settings of the user's stand."""
    cpus = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    threads = max(1, min(cpus // ranks, _MAX_THREADS_BESIDE_A_CARD if cards else _MAX_THREADS_ON_CPU))
    defaults = {
        "OMP_NUM_THREADS": str(threads),
        "OPENBLAS_NUM_THREADS": "1",  # NumPy only multiplies 3x3 matrices here
        # Otherwise Gloo listens wherever the host name points.
        "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
        # This path crashes between cards without peer access, on drivers before CUDA 13. /dev/shm serves instead.
        "NCCL_CUMEM_HOST_ENABLE": "0",
        # From 2.13 torch hands some ops to Triton, which needs capability 7.0, a C compiler and Python's headers.
        "TORCH_DISABLE_NATIVE_JIT": "1",
    }
    return {**defaults, **inherited, "CUDA_VISIBLE_DEVICES": visible_devices(cards)}
