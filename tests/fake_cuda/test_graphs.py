"""Runs with CUDA graphs, which the fake captures and replays."""

import pytest

from tests.support.commands import TINY, manifest, python, statistics

pytestmark = pytest.mark.fake_cuda

# Labels, every augmentation, a p that moves, and a group across the ranks.
FLAGS = (*TINY, *"--resolution 8 --batch 6 --batch-split 3,3 --cond 1 --augpipe bgcfnc --target 0".split())
ONE_CARD = (*TINY, *"--resolution 8 --batch 4 --gpus 1, --kimg 0.008".split())


def train(machine, outdir, *flags):
    result = python("train.py", "--outdir", outdir, *flags, env=machine.environment)
    assert result.returncode == 0, result.stdout + result.stderr
    return max(outdir.iterdir()), result.stdout + result.stderr


def replays(machine):
    return sum(ledger.graph_launches for ledger in machine.ledgers())


@pytest.mark.exhaustive
def test_twenty_steps_with_graphs_equal_twenty_without(rig, tmp_path):
    runs = []
    for graphs in ("0", "1"):
        machine = rig()
        folder, output = train(machine, tmp_path / graphs, *FLAGS, "--kimg", "0.12", "--graphs", graphs)
        assert "Warning" not in output and ("CUDA graphs: on ranks 0, 1" in output) == bool(replays(machine)), output
        assert (replays(machine) > 200) == (graphs == "1")
        last = statistics(folder)[-1]
        losses = {name: value for name, value in last.items() if name.startswith(("Loss/", "Progress/"))}
        runs.append((manifest(folder)["snapshots"][-1]["step"], manifest(folder)["snapshots"][-1]["digest"], losses))
    assert runs[0] == runs[1] and runs[0][0] == 20 and runs[0][2]["Progress/augment"]["mean"] > 0


@pytest.mark.exhaustive
def test_the_trial_chooses_graphs_where_the_host_sets_the_pace(rig, tmp_path):
    for faults, chosen in (("slow-host", True), ("", False)):
        machine = rig(faults=faults, hollow=True).with_new_uuids()
        _, output = train(machine, tmp_path / str(chosen), *ONE_CARD)
        assert ("CUDA graphs: on rank 0" in output) == chosen and "without CUDA graphs" not in output, output


@pytest.mark.every_build
def test_a_capture_that_fails_costs_one_line(rig, tmp_path):
    machine = rig(faults="capture")
    _, output = train(machine, tmp_path, *ONE_CARD, "--graphs", "1")
    (warning,) = (line for line in output.splitlines() if "Warning" in line)
    assert "does without CUDA graphs" in warning and "during capture" in warning and "Restart" not in output


@pytest.mark.every_build
@pytest.mark.parametrize(
    "fault",
    [
        "cudnn-capture=1",
        *(pytest.param(one, marks=pytest.mark.exhaustive) for one in ("capture-begin=2", "instantiate=2")),
    ],
)
def test_a_failed_capture_gives_its_memory_back_once_and_leaves_random_draws_as_they_were(rig, fault):
    program = """
import gc, torch
from torch_utils.graphs import Recorder

def failed_capture():
    recorder, pool = Recorder(), torch.cuda.graph_pool_handle()
    earlier = recorder.record(lambda: torch.ones(8 << 20, device="cuda"), pool)
    try:
        recorder.record(lambda: torch.conv2d(x, x), pool)
    except RuntimeError:
        return earlier

x = torch.ones(1, 1, 3, 3, device="cuda")
torch.manual_seed(0)
expected = [torch.rand(3, device="cuda").tolist() for _ in range(2)]
torch.manual_seed(0)
found = [torch.rand(3, device="cuda").tolist()]
with torch.cuda.stream(torch.cuda.Stream()):
    torch.conv2d(x, x)
    recordings = [failed_capture()]
for _ in range(2):
    gc.collect(), torch.cuda.empty_cache()
    print(torch.cuda.memory_reserved() >= 32 << 20)
    recordings.clear()
print([*found, torch.rand(3, device="cuda").tolist()] == expected)
"""
    result = python("-c", program, env=rig(faults=fault).environment)
    # The pool lasts for as long as the earlier graph does, and no longer.
    assert result.stdout.split() == ["True", "False", "True"] and result.returncode == 0, result.stdout + result.stderr


@pytest.mark.exhaustive
def test_after_cudnn_breaks_a_capture_in_a_backward_pass_the_run_is_as_without_graphs(rig, tmp_path):
    """By the 17th convolution, some of G's parameters have a gradient that was captured, and so never computed."""
    flags = (*ONE_CARD, "--allow-winograd", "0")
    plain, _ = train(rig(), tmp_path / "plain", *flags, "--graphs", "0")
    folder, output = train(rig(faults="cudnn-capture=17"), tmp_path / "failed", *flags, "--graphs", "1")
    assert output.count("does without CUDA graphs") == 1 and "Restart" not in output, output
    assert manifest(folder)["snapshots"][-1]["digest"] == manifest(plain)["snapshots"][-1]["digest"]


@pytest.mark.exhaustive
def test_a_replay_that_crashes_the_trial_costs_the_graphs_and_not_the_kernels(rig, tmp_path):
    _, output = train(rig(faults="slow-host replay=1", hollow=True).with_new_uuids(), tmp_path, *ONE_CARD)
    assert "trying again without CUDA graphs" in output and "Kernels: CUDA" in output, output
    assert "CUDA graphs: on" not in output and "Restart" not in output


@pytest.mark.exhaustive
def test_a_replay_that_keeps_crashing_the_run_is_given_up_in_its_place(rig, tmp_path):
    _, output = train(rig(faults="replay=1", hollow=True), tmp_path, *ONE_CARD, "--graphs", "1")
    assert "the run goes on without CUDA graphs. Restart 2 of" in output and "Kernels: CUDA" in output, output


@pytest.mark.exhaustive
def test_graphs_that_do_not_fit_cost_one_line(rig, tmp_path):
    flags = "--resolution 1024 --batch 4 --kimg 0.004 --subset 8 --gpus 0, --graphs 1 --precision fp16".split()
    _, output = train(rig(faults="context=8000", hollow=True).with_new_uuids(), tmp_path, *flags)
    assert output.count("does without CUDA graphs: they do not fit") == 1 and "Restart" not in output, output


def test_a_graph_that_reads_a_freed_tensor_gives_wrong_values(rig):
    program = """
import torch
x, graph = torch.ones(1 << 20, device="cuda"), torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = x * 2
x.add_(1), graph.replay(), print(y[0].item())
del x
other = torch.full([1 << 20], 7.0, device="cuda")
graph.replay(), print(y[0].item())
"""
    assert python("-c", program, env=rig().environment).stdout.split() == ["4.0", "14.0"]
