"""Two torchrun nodes, on this machine."""

import json
import signal
import socket
import time

import pytest

from dnnlib.errors import ReportedError
from dnnlib.signals import handling
from tests.support import exhaustive, thorough
from tests.support.commands import MINIMAL, assert_same_networks, eventually, manifest, train
from tests.support.torchrun import on_two_nodes
from training.launch.nodes import Address, Nodes

FLAGS = (*MINIMAL, *"--batch 14 --kimg 0.07 --precision fp64 --aug fixed --p 0.6 --cond 1".split())


@pytest.mark.thorough
def test_nodes_with_different_rigs_give_the_weights_of_one_process(tmp_path):
    results = on_two_nodes(tmp_path, FLAGS, (1, "--rig p100-12"), (2, "--rig p100,p40,p100-12"))
    assert [status for status, _ in results] == [0, 0], results
    (folder,) = (tmp_path / "1").iterdir()
    ranks = json.loads((folder / "plan.json").read_text())["ranks"]
    assert [(rank["node"], rank["index"], rank["batch"]) for rank in ranks] == [(1, 1, 7), (0, 0, 3), (1, 0, 4)]
    assert not (tmp_path / "0").exists() and "drifted" not in results[1][1]
    assert_same_networks(folder, train(tmp_path / "alone", *FLAGS, "--in-process"))


@pytest.mark.thorough
def test_nodes_restart_together_and_under_max_restarts_outlive_a_launcher(tmp_path):
    nodes = [(1, f"--rig {card} --gpus all --state-minutes 1e-6") for card in ("p100", "p40")]
    results = on_two_nodes(tmp_path, FLAGS, *nodes, faults=["1 1 out_of_memory", "0 3 kill_launcher"])
    assert [status for status, _ in results] == [0, 0], results
    (folder,) = (tmp_path / "1").iterdir()
    plans = [(entry["step"], entry["plan"]["ranks"][1]["micro_batch"]) for entry in manifest(folder)["plans"]]
    assert plans == [(0, 6), (1, 3), (3, 6)] and "torchrun has restarted this run" in results[0][1]
    assert_same_networks(folder, train(tmp_path / "alone", *FLAGS, "--in-process"))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--gamma 7 --subset 47", ["Nodes 0 and 1 differ in the number of images (48 and 47)", "the recipe's gamma"]),
        thorough("--data /no/such/folder", ["there is no such file or folder"]),
    ],
)
def test_a_node_that_differs_or_fails_stops_both_with_the_cause(tmp_path, flags, words):
    for status, output in on_two_nodes(tmp_path, FLAGS, (1, ""), (1, flags)):
        assert status != 0 and all(word in output for word in words), output
    assert not list(tmp_path.iterdir())


def test_stopping_a_node_that_waits_for_cards_stops_the_other(tmp_path):
    rig = tmp_path / "busy.json"
    rig.write_text(json.dumps({"cards": [{"name": "Card", "memory_mib": 8192, "utilization": 99}]}))

    def stop_the_second(processes):
        assert any(line.startswith("Waiting for cards") for line in processes[1].stdout)
        processes[1].terminate()

    (status, output), _ = on_two_nodes(
        tmp_path, MINIMAL, (1, "--rig p100"), (1, f"--rig {rig} --wait"), meanwhile=stop_the_second
    )
    assert status != 0 and "On node 1: it was stopped." in output


@pytest.mark.thorough
@pytest.mark.exhaustive
def test_a_node_whose_cards_are_too_slow_says_so_and_stays_to_the_end(tmp_path):
    idle, working = on_two_nodes(tmp_path, FLAGS, (1, "--rig rtx2000e --kimg 0.001"), (1, "--rig rtx3090 --kimg 0.001"))
    assert (idle[0], working[0]) == (0, 0) and "This node has no rank" in idle[1] and "Finished" in working[1]


@pytest.mark.parametrize("stopped", [thorough(0), exhaustive(1)])
def test_a_stop_on_one_node_ends_the_other_in_spite_of_max_restarts(tmp_path, stopped):
    def stop(processes):
        assert any(line.startswith("tick 0") for line in processes[0].stdout)
        processes[stopped].terminate()

    # A node that waited for the other to come back would take ten minutes for each restart, and time out here.
    nodes = (1, "--rig p40 --kimg 99"), (1, "--rig p100 --kimg 99")
    statuses, outputs = zip(*on_two_nodes(tmp_path, FLAGS, *nodes, meanwhile=stop, restarts=2), strict=True)
    assert all(statuses) and "Stopped at" in outputs[0] and "Continuing" not in outputs[0], outputs


def test_a_store_that_goes_just_after_it_has_answered_is_not_waited_for(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        host, port = closed.getsockname()
        under_torchrun = {"TORCHELASTIC_RUN_ID": "a", "GROUP_WORLD_SIZE": 2, "GROUP_RANK": 1}
        for name, value in (under_torchrun | {"MASTER_ADDR": host, "MASTER_PORT": port}).items():
            monkeypatch.setenv(name, str(value))
        monkeypatch.setattr(Address, "wait_for_store", lambda *_: None)
        monkeypatch.setattr("training.launch.nodes._CONNECTING_SECONDS", 0.1)
        with pytest.raises(ReportedError, match=r"no contact with the other nodes.* 100ms"):
            Nodes()


def test_the_wait_for_the_first_node_is_in_python_where_a_signal_ends_it():
    def interrupt(*_):
        raise KeyboardInterrupt

    with socket.socket() as closed, handling([signal.SIGALRM], interrupt):
        closed.bind(("127.0.0.1", 0))
        address = Address(*closed.getsockname(), "prefix")
        with pytest.raises(ReportedError, match="Nothing answers at 127"):
            address.wait_for_store(0)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            address.wait_for_store(600)


@pytest.mark.thorough
def test_a_stop_on_one_node_is_saved_although_the_others_loader_is_stuck(tmp_path):
    def stop(processes):
        assert eventually((tmp_path / "fault-0").exists, 200)
        time.sleep(3)  # The batches that were ready are used up meanwhile.
        processes[0].terminate()

    nodes = (1, "--rig p40 --kimg 99"), (1, "--rig p100 --kimg 99")
    (_, output), _ = on_two_nodes(tmp_path, FLAGS, *nodes, meanwhile=stop, faults=["1 2 freeze_workers"])
    assert "Stopped at" in output and manifest(next((tmp_path / "0").iterdir()))["snapshots"][-1]["step"] > 2
