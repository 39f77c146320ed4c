"""Two torchrun nodes, on this machine."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch

from tests.support import ROOT, thorough
from tests.support.commands import TINY, last_snapshot, manifest, train, with_faults

FLAGS = (*TINY, *"--batch 14 --kimg 0.07 --precision fp64 --aug fixed --p 0.6 --cond 1".split())


def on_two_nodes(tmp_path, *nodes, meanwhile=lambda processes: None, faults=()):
    """Each node is (processes, flags). Returns each one's status and output."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with ExitStack() as stack:
        processes = []
        for number, (count, flags) in enumerate(nodes):
            torchrun = (
                f"--nnodes 2 --node-rank {number} --nproc-per-node {count} --master-addr 127.0.0.1 --master-port {port}"
                f" --max-restarts {1 if faults else 0}"
            )
            command = [
                sys.executable,
                "-m",
                "torch.distributed.run",
                *torchrun.split(),
                "--",  # or the torchrun of 2.14 takes --p for a flag of its own
                "train.py",
                *FLAGS,
                *flags.split(),
            ]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            pipes["env"] = os.environ | (with_faults(tmp_path, *faults) if faults else {})
            processes.append(
                stack.enter_context(subprocess.Popen([*command, "--outdir", tmp_path / str(number)], cwd=ROOT, **pipes))
            )
            stack.callback(processes[-1].terminate)
        meanwhile(processes)
        outputs = [process.communicate(timeout=400)[0] for process in processes]
    return [(process.returncode, output) for process, output in zip(processes, outputs, strict=True)]


def test_nodes_with_different_rigs_give_the_weights_of_one_process(tmp_path):
    results = on_two_nodes(tmp_path, (1, "--rig p100-12"), (2, "--rig p100,p40,p100-12"))
    assert [status for status, _ in results] == [0, 0], results
    (folder,) = (tmp_path / "1").iterdir()
    ranks = json.loads((folder / "plan.json").read_text())["ranks"]
    assert [(rank["node"], rank["index"], rank["batch"]) for rank in ranks] == [(1, 1, 7), (0, 0, 3), (1, 0, 4)]
    assert not (tmp_path / "0").exists() and "drifted" not in results[1][1]
    found, alone = last_snapshot(folder), last_snapshot(train(tmp_path / "alone", *FLAGS))
    for name in ("G", "D", "G_ema"):
        torch.testing.assert_close(found[name].state_dict(), alone[name].state_dict(), rtol=0, atol=1e-6)


@pytest.mark.thorough
def test_nodes_restart_together_and_under_max_restarts_outlive_a_launcher(tmp_path):
    nodes = [(1, f"--rig {card} --gpus all --state-minutes 1e-6") for card in ("p100", "p40")]
    results = on_two_nodes(tmp_path, *nodes, faults=["1 1 out_of_memory", "0 3 kill_launcher"])
    assert [status for status, _ in results] == [0, 0], results
    (folder,) = (tmp_path / "1").iterdir()
    plans = [(entry["step"], entry["plan"]["ranks"][1]["micro_batch"]) for entry in manifest(folder)["plans"]]
    assert plans == [(0, 6), (1, 3), (3, 6)] and "torchrun has restarted this run" in results[0][1]
    found, alone = last_snapshot(folder), last_snapshot(train(tmp_path / "alone", *FLAGS))
    torch.testing.assert_close(found["G_ema"].state_dict(), alone["G_ema"].state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--gamma 7 --subset 47", ["Nodes 0 and 1 differ in the number of images (48 and 47)", "the recipe's gamma"]),
        thorough("--data /no/such/folder", ["there is no such file or folder"]),
    ],
)
def test_a_node_that_differs_or_fails_stops_both_with_the_cause(tmp_path, flags, words):
    for status, output in on_two_nodes(tmp_path, (1, ""), (1, flags)):
        assert status != 0 and all(word in output for word in words), output
    assert not list(tmp_path.iterdir())


def test_stopping_a_node_that_waits_for_cards_stops_the_other(tmp_path):
    rig = tmp_path / "busy.json"
    rig.write_text(json.dumps({"cards": [{"name": "Card", "memory_mib": 8192, "utilization": 99}]}))

    def stop_the_second(processes):
        assert any(line.startswith("Waiting for cards") for line in processes[1].stdout)
        processes[1].terminate()

    (status, output), _ = on_two_nodes(
        tmp_path, (1, "--rig p100"), (1, f"--rig {rig} --wait"), meanwhile=stop_the_second
    )
    assert status != 0 and "On node 1: it was stopped." in output


@pytest.mark.thorough
def test_a_node_whose_cards_are_too_slow_says_so_and_stays_to_the_end(tmp_path):
    idle, working = on_two_nodes(tmp_path, (1, "--rig rtx2000e --kimg 0.001"), (1, "--rig rtx3090 --kimg 0.001"))
    assert (idle[0], working[0]) == (0, 0) and "This node has no rank" in idle[1] and "Finished" in working[1]
