"""The CPUs and memory that this job really has. In a container or under a scheduler that is less than the machine's."""

import math
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_MIB = 1 << 20
# Between cards without peer access, NCCL keeps two channels of 9.2 MiB for each rank in /dev/shm.
NCCL_SHM_MIB_PER_RANK = 20
_USUAL_MARGIN_MIB = 2048


class Host(NamedTuple):
    """What the job can use: its CPUs, the memory that it could still take, and the free space in /dev/shm."""

    cpus: int
    memory_mib: int
    shm_mib: int | None


def read_host(root: Path = Path("/")) -> Host:
    cpus = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    for folder in _control_groups(root):
        quota = _numbers(folder, "cpu.max") or _numbers(folder, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2 and min(quota) > 0:
            cpus = min(cpus, math.ceil(quota[0] / quota[1]))
    shm = None
    with suppress(OSError):
        shm = shutil.disk_usage(root / "dev/shm").free // _MIB
    _, available_mib = _memory_mib(root)
    return Host(cpus, available_mib, shm)


def integrated_memory(root: Path = Path("/"), *, started: bool = False) -> tuple[int, int]:
    """Returns the size and the free MiB of a card that shares the host's memory.

    The free figure leaves a margin for the run's own processes. Once they have `started` they hold some of it
    already, so only half of it is left.
    """
    total_mib, available_mib = _memory_mib(root)
    size = integrated_size(total_mib)
    kept = _margin_mib(total_mib) // 2 if started else _margin_mib(total_mib)
    return size, max(0, min(size, available_mib - kept))


def integrated_size(host_mib: int) -> int:
    """Returns the card's part of the host's memory. One margin stays with the system, and one with the run."""
    return host_mib - 2 * _margin_mib(host_mib)


def _margin_mib(host_mib: int) -> int:
    return min(max(_USUAL_MARGIN_MIB, host_mib // 16), host_mib // 4)


def _memory_mib(root: Path) -> tuple[int, int]:
    """Returns all of the job's memory, and what it could still take. Page cache that can be dropped is available."""
    memory = psutil.virtual_memory()
    limits = [
        limit
        for folder in _control_groups(root)
        for name in ("memory.max", "memory.limit_in_bytes")
        for limit in _numbers(folder, name)
    ]
    return min([memory.total, *limits]) // _MIB, min([memory.available, *limits]) // _MIB


def _control_groups(root: Path) -> Iterator[Path]:
    """Yields the folders of this process's cgroups (v1 and v2) and of their ancestors, whose limits all apply."""
    try:
        lines = (root / "proc/self/cgroup").read_text(encoding="utf-8", errors="replace").splitlines()
    except OSError:
        return
    for line in lines:
        controllers, _, path = line.partition(":")[2].partition(":")
        relative = Path(path.lstrip("/"))
        yield from (root / "sys/fs/cgroup" / controllers / part for part in (relative, *relative.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """Returns the integers in those files, or an empty list if a file is missing or says "max"."""
    try:
        return [int(word) for name in names for word in (folder / name).read_text(encoding="ascii").split()]
    except (OSError, ValueError):
        return []
