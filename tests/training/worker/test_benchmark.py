"""What the benchmarks report, and never how fast."""

import json

import pytest
import torch

from tests.support import ROOT
from tests.support.commands import TINY, python
from training.runs.modes import benchmark_tables


def benchmark(folder, *flags):
    result = python(ROOT / "train.py", "--benchmark", "--json", *TINY, "--batch", "5", *flags, cwd=folder)
    assert result.returncode == 0, result.stderr
    assert not list(folder.iterdir())
    return json.loads(result.stdout)


def test_the_report_has_whole_cycles_and_each_ranks_part_in_them(tmp_path):
    report = benchmark(tmp_path, "--rig", "p100,p40", "--kimg", "0.1")
    assert report["simulated"] and report["kernels"] and report["versions"]["torch"] == torch.__version__
    assert [(rank["name"], rank["batch"]) for rank in report["ranks"]] == [
        ("Tesla P40", 3),
        ("Tesla P100-PCIE-16GB", 2),
    ]
    per_kimg = sorted(seconds / 0.08 for seconds in report["cycle_seconds"])
    assert list(report["sec_per_kimg"].values()) == pytest.approx([sum(per_kimg) / 2, *per_kimg])
    for rank in report["ranks"]:
        assert rank["phase_ms"].keys() == {"Gmain", "Greg", "Dmain", "Dreg"} and rank["peak_mib"] > 50
        for ms in (sum(rank["phase_ms"].values()), rank["waiting_ms"]):
            assert 0 < 32 * ms / 1000 < sum(report["cycle_seconds"])
    lines = benchmark_tables(report).splitlines()
    assert f"{sum(per_kimg) / 2:.2f} s/kimg (simulated)" in lines[0] and lines[5].split()[:3] == ["0", "Tesla", "P40"]


@pytest.mark.gpu
def test_on_a_card_it_names_the_libraries(tmp_path):
    report = benchmark(tmp_path, "--gpus", "0,")
    assert all(report["versions"][name] for name in ("cuda", "cudnn", "nccl", "driver"))
    assert report["ranks"][0]["peak_mib"] > 0 and report["devices"]
