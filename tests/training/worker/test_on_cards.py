"""Training on cards. The ops, the reference numbers and the step have `gpu` cases in their own files too."""

import json
import math

import pytest
import torch

from tests.support import ON_FAKE_CARDS
from tests.support.commands import TINY, assert_same_networks, python, train

pytestmark = pytest.mark.gpu
KIMG = 0.02 if ON_FAKE_CARDS else 0.17
EXACT = (*TINY, *f"--batch 10 --kimg {KIMG} --precision fp64 --aug fixed --p 0.6 --kernels on".split())


@pytest.mark.parametrize("flags", [("--gpus", "1"), ("--rig", "3x4gb", "--rig-device", "cuda"), ("--gpus", "all")])
def test_cards_train_the_networks_that_the_cpu_does(tmp_path, flags):
    if "all" in flags and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs two cards")
    busy_or_not = ("--master-gpu", "0") if flags[0] == "--gpus" else ()
    expected = train(tmp_path, *EXACT, env={"CUDA_VISIBLE_DEVICES": ""})
    folder = train(tmp_path, *EXACT, *flags, *busy_or_not)
    assert "Kernels: CUDA" in (folder / "log.txt").read_text() and "drifted" not in (folder / "log.txt").read_text()
    assert_same_networks(folder, expected)


@pytest.mark.parametrize("nhwc", ["0", "1"])
def test_mixed_precision_trains(tmp_path, nhwc):
    size = "--resolution 32 --cmax 16 --kimg 0.016" if ON_FAKE_CARDS else "--resolution 128 --kimg 0.2"
    folder = train(tmp_path, *f"{size} --batch 8 --gpus 0, --nhwc {nhwc} --kernels on".split())
    last = json.loads((folder / "stats.jsonl").read_text().splitlines()[-1])
    assert all(math.isfinite(figure["mean"]) for name, figure in last.items() if name.startswith("Loss/"))
    assert last["Resources/peak_gpu_mem_gb"]["mean"] > 0


@pytest.mark.parametrize("kernels", ["on", "off"])
def test_a_deterministic_run_continues_and_reproduces_bit_for_bit(tmp_path, kernels):
    size, first, last = (
        ("--resolution 16 --cmax 8", 0.016, 0.024) if ON_FAKE_CARDS else ("--resolution 64 --cmax 64", 0.056, 0.2)
    )
    flags = f"{size} --batch 8 --aug fixed --p 0.6 --augpipe bgcfnc --gpus 0, --deterministic"
    folder = train(tmp_path, *flags.split(), "--kernels", kernels, "--kimg", first)
    train(tmp_path, "--resume", folder, "--kimg", last, "--gpus", "0,")
    result = python("train.py", "--reproduce", folder, "--outdir", tmp_path)
    assert result.returncode == 0 and "match at 3 snapshots" in result.stdout, result.stdout + result.stderr


def test_nccl_starts_beside_the_host_group_even_on_one_card(tmp_path):
    script = """
import sys, torch, torch.distributed as dist
from torch_utils.collectives import ProcessGroup
torch.cuda.set_device(0)
group = ProcessGroup.join(0, 1, dist.FileStore(sys.argv[1], 1), torch.device("cuda", 0))
group.check_links(torch.device("cuda", 0))
values = torch.ones(3, device="cuda")
group.sum_(values)
print(dist.get_backend(), values.tolist(), group.gather("a"), group.largest(4))
group.leave()
"""
    result = python("-c", script, tmp_path / "meeting")
    assert "nccl [1.0, 1.0, 1.0] ['a'] 4" in result.stdout, result.stderr


def test_the_planner_lists_the_cards_that_torch_sees():
    listed = {card["uuid"] for card in json.loads(python("-m", "gpu_planner", "list", "--json").stdout)["cards"]}
    assert listed >= {f"GPU-{torch.cuda.get_device_properties(n).uuid}" for n in range(torch.cuda.device_count())}
