import os

import psutil
import pytest

from gpu_planner.host import read_host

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
