"""Sizes a machine's threads and loader workers to the CPUs and memory that the run really has."""

from gpu_planner.cards.host import NCCL_SHM_MIB_PER_RANK, Host, read_host
from training.config.sizes import ImageShape

# Past these, more threads only wait for each other.
_MAX_THREADS_ON_CPU = 16
_MAX_THREADS_BESIDE_A_CARD = 2
_USUAL_WORKERS = 3  # or one for each rank
# Rough needs of the host's memory.
_RANK_MIB = 1536
_WORKER_MIB = 64
_IMAGES_IN_A_WORKER = 16


def threads_for(host: Host, ranks: int, on_cards: bool) -> int:
    return max(1, min(host.cpus // ranks, _MAX_THREADS_BESIDE_A_CARD if on_cards else _MAX_THREADS_ON_CPU))


def fit_to_host(
    shape: ImageShape, asked_workers: int | None, ranks: int, cards: int, simulated_gpus: int, host: Host | None = None
) -> tuple[int, int, tuple[str, ...]]:
    """Returns the threads of each of this machine's ranks, its loader workers, and any warnings.

    Each simulated GPU of a rig has its own part of the CPU, whether the others are in use or not.
    """
    host = host or read_host()
    ranks = max(ranks, 1)
    notes = []

    worker_mib = _WORKER_MIB + _IMAGES_IN_A_WORKER * shape.values // 2**20
    # Beside a card a rank mostly waits, so there are some workers even if the ranks have all the CPUs.
    free_cpus = max(host.cpus - ranks, min(_USUAL_WORKERS, host.cpus // 2)) if cards else host.cpus
    affordable = max(1, min(free_cpus, (host.memory_mib - ranks * _RANK_MIB) // worker_mib))
    workers = asked_workers or min(max(_USUAL_WORKERS, ranks), affordable)
    if workers > max(affordable, _USUAL_WORKERS):
        notes.append(f"Warning: --workers {workers}: this job has CPUs and memory for about {affordable}.")

    # NCCL_SHM_DISABLE would be no cure: NCCL's sockets take more of /dev/shm than its shared memory does.
    if cards > 1 and (host.shm_mib or 0) < cards * NCCL_SHM_MIB_PER_RANK:
        notes.append(
            f"Warning: /dev/shm has only {host.shm_mib or 0} MiB free. Unless the cards have peer access, that is too "
            "little for NCCL, and the slower Gloo takes over. In Docker, add --shm-size=1g."
        )
    return threads_for(host, max(ranks, simulated_gpus), bool(cards)), workers, tuple(notes)
