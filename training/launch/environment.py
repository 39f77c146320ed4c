"""The environment variables of the rank processes."""

import sys
from collections.abc import Mapping

from gpu_planner.cards.card import Card, visible_devices
from training.launch.task import Attempt, Placement, Transport

WORKSPACE_VARIABLE = "CUDNN_CONV_WSCAP_DBG"

_LEAST_WORKSPACE_MIB = 256

# For the CPU. glibc would hand each large tensor back to the system, and the next would start with page faults.
ALLOCATOR_SETTINGS = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}


def visible_cards(placement: Placement, attempt: Attempt, rank: int) -> tuple[Card, ...]:
    """Returns the cards that CUDA shows a rank, in order. NCCL needs to see all of the machine's that the run uses.

    Under Gloo a rank sees only its own, since Gloo's threads would each open a context on the first.
    """
    own = placement.card_of(rank)
    return (own,) if own and attempt.transport is Transport.GLOO else placement.cards


def rank_environment(placement: Placement, attempt: Attempt, rank: int, inherited: Mapping[str, str]) -> dict[str, str]:
    """Returns a rank's environment. The user's own variables take precedence, except for CUDA_VISIBLE_DEVICES."""
    defaults = {
        "OMP_NUM_THREADS": str(placement.threads),
        "OPENBLAS_NUM_THREADS": "1",  # NumPy only multiplies 3x3 matrices here
        # This path crashes between cards without peer access, on drivers before CUDA 13. /dev/shm serves instead.
        "NCCL_CUMEM_HOST_ENABLE": "0",
        # From 2.13 torch hands some ops to Triton, which needs capability 7.0, a C compiler and Python's headers.
        "TORCH_DISABLE_NATIVE_JIT": "1",
    }
    if attempt.address is None or attempt.address.loopback:
        # Otherwise Gloo listens wherever the host name points.
        defaults["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    if attempt.transport is Transport.NCCL_WITHOUT_PEERS:
        defaults["NCCL_P2P_DISABLE"] = "1"
    if placement.compute.deterministic:
        defaults |= {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "NCCL_ALGO": "Ring"}
    if placement.cards and (own := placement.plan.ranks[rank].card):
        # In MiB. Left alone, cuDNN's autotuner tries workspaces several times as large as the step's own peak.
        # The cap bears on which algorithm is chosen, so in a deterministic run it ignores other users.
        memory_mib = own.memory_mib if placement.compute.deterministic else own.free_mib
        defaults[WORKSPACE_VARIABLE] = str(max(memory_mib // 8, _LEAST_WORKSPACE_MIB))
    else:
        defaults |= ALLOCATOR_SETTINGS
    return {**defaults, **inherited, "CUDA_VISIBLE_DEVICES": visible_devices(visible_cards(placement, attempt, rank))}
