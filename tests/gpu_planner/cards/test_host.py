import os
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch

from gpu_planner.cards import host
from gpu_planner.cards.card import Card
from gpu_planner.cards.host import integrated_memory, read_host
from tests.support.commands import placement_for
from training.worker.device import limit_memory

V2 = "0::/jobs/ours\n"
V1 = "5:cpu,cpuacct:/docker/ours\n4:memory:/docker/ours\n"


@pytest.mark.parametrize(
    ("groups", "files", "cpus", "mib"),
    [
        (V2, {"jobs/ours/cpu.max": "max 100000", "jobs/ours/memory.max": "max"}, 64, 8192),
        (
            V2,
            {"jobs/ours/cpu.max": "800000 100000", "jobs/cpu.max": "250000 100000", "jobs/memory.max": 2**30},
            3,
            1024,
        ),
        # A container sees its own group at the top.
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": 50000, "cpu,cpuacct/cpu.cfs_period_us": 100000}, 1, 8192),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": -1, "cpu,cpuacct/cpu.cfs_period_us": 100000}, 64, 8192),
        (V1, {"memory/docker/ours/memory.limit_in_bytes": 2**31}, 64, 2048),
    ],
)
def test_the_tightest_limit_of_any_control_group_holds(tmp_path, monkeypatch, groups, files, cpus, mib):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
    monkeypatch.setattr(psutil, "virtual_memory", lambda real=psutil.virtual_memory(): real._replace(available=2**33))  # noqa: B008
    for name, text in {
        "proc/self/cgroup": groups,
        **{f"sys/fs/cgroup/{n}": f"{t}\n" for n, t in files.items()},
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert read_host(tmp_path) == (cpus, mib, None)


@pytest.mark.parametrize(
    ("total", "available", "limit", "size", "free", "busy"),
    [
        (131072, 126000, None, 114688, 114688, False),  # The system's own use does not count against the card.
        (131072, 40000, None, 114688, 31808, True),
        (131072, 5000, None, 114688, 0, True),
        (131072, 126000, 16384, 12288, 12288, False),  # A small container on an idle machine is not busy.
        (7620, 5000, None, 3810, 3095, False),  # A desktop takes a third of a small machine.
    ],
)
def test_a_card_without_memory_gets_a_part_of_the_hosts(
    tmp_path, monkeypatch, total, available, limit, size, free, busy
):
    memory = SimpleNamespace(total=total << 20, available=available << 20, free=0)  # Page cache fills the rest.
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    for name, text in {"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": limit << 20 if limit else "max"}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert integrated_memory(tmp_path) == (size, free)
    assert bool(Card(0, "NVIDIA GB10", "GPU-1", size, free).busyness) == busy


@pytest.mark.parametrize(
    ("cuda_free", "available", "mib"),
    [(1000, 60000, 60000 - 4096 - 384 + 100), (126000, 126000, 114688 - 384)],
    ids=["page cache", "idle"],
)
def test_torch_is_held_to_that_part_whatever_cuda_calls_free(monkeypatch, cuda_free, available, mib):
    placement = placement_for("--cmax 6 --rig gb10")
    placement = replace(placement, cards=tuple(placement.plan.cards), plan=replace(placement.plan, simulated=False))
    monkeypatch.setattr(host, "_memory_mib", lambda root: (131072, available))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda card: (cuda_free << 20, 131072 << 20))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda card: 100 << 20)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", limit := mock.Mock())
    assert limit_memory(placement, 0, torch.device("cuda", 0)) == mib << 20
    limit.assert_called_once_with(mib / 131072, torch.device("cuda", 0))
