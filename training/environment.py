"""The environment variables of the rank processes."""

import os
import sys
from collections.abc import Mapping, Sequence

from gpu_planner.cards import Card
from gpu_planner.plan import Plan

# Past these, more threads only wait for each other.
_MAX_THREADS_ON_CPU = 16
_MAX_THREADS_BESIDE_A_CARD = 2
_LEAST_WORKSPACE_MIB = 256

# For the CPU. glibc would hand each large tensor back to the system, and the next would start with page faults.
ALLOCATOR_SETTINGS = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}


def visible_devices(cards: Sequence[Card]) -> str:
    return ",".join(str(card.uuid) for card in cards)


def rank_environment(cards: Sequence[Card], plan: Plan, rank: int, inherited: Mapping[str, str]) -> dict[str, str]:
    """Every rank sees `cards`, the real ones of the run, and no others. Other settings of the user's stand."""
    cpus = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    threads = max(1, min(cpus // len(plan.ranks), _MAX_THREADS_BESIDE_A_CARD if cards else _MAX_THREADS_ON_CPU))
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
    if cards and (own := plan.ranks[rank].card):
        # In MiB. Left alone, cuDNN's autotuner tries workspaces several times as large as the step's own peak.
        defaults["CUDNN_CONV_WSCAP_DBG"] = str(max(own.free_mib // 8, _LEAST_WORKSPACE_MIB))
    else:
        defaults |= ALLOCATOR_SETTINGS
    return {**defaults, **inherited, "CUDA_VISIBLE_DEVICES": visible_devices(cards)}
