"""Cards, drivers and libraries that fail. The errors are torch's own, from the fake's status codes."""

import os
import re
import signal
import subprocess
import sys

import pytest

from tests.support import ROOT
from tests.support.commands import TINY, assert_refused, manifest, python
from tests.support.fake_cuda.rig import served_rigs

pytestmark = pytest.mark.fake_cuda

# Six steps of 8 images, each of them saved.
SMALL = (*TINY, *"--resolution 16 --batch 8 --kimg 0.048 --state-minutes 1e-6 --precision fp32".split())
ONE_CARD = (*SMALL, "--gpus", "1,")
LARGE = ("--resolution", "256", "--batch", "32", "--kimg", "0.064", "--subset", "48", "--precision", "fp16")


@pytest.fixture
def train(rig, tmp_path):
    """On hollow cards. `fresh` cards have no trial in the cache."""

    def run(faults, *flags, fresh=False):
        run.rig = rig(faults=faults, hollow=True)
        if fresh:
            run.rig = run.rig.with_new_uuids()
        result = python("train.py", "--outdir", tmp_path, *flags, env=run.rig.environment)
        result.output = result.stdout + result.stderr
        assert all(len(ledger.contexts) <= 1 for ledger in run.rig.ledgers())
        return result

    return run


def plans(outdir, key):
    return [[rank[key] for rank in entry["plan"]["ranks"]] for entry in manifest(max(outdir.iterdir()))["plans"]]


def used_nccl(rig):
    return any(line["collectives"] for line in rig.steps())


def test_a_trial_that_runs_out_of_memory_lowers_the_micro_batch(train, tmp_path):
    result = train("context@1=21450", *LARGE, "--gpus", "1,", fresh=True)
    assert result.returncode == 0 and "Restart" not in result.output, result.output
    refused = re.findall(r"A micro-batch of (\d+) did not run on card 1 .*: CUDA out of memory\.", result.stderr)
    assert refused[0] == "32" and plans(tmp_path, "micro_batch") == [[int(refused[-1]) * 3 // 4]]


def test_running_out_of_memory_in_training_halves_that_cards_micro_batch(train, tmp_path):
    result = train("neighbour@0=2000", *LARGE, "--batch-split", "16,16")
    assert result.returncode == 0 and "it ran out of memory (CUDA out of memory)" in result.stderr, result.output
    master, other = plans(tmp_path, "micro_batch")[-1]
    assert master == 16 and other <= 8 and re.search(r"micro-batch on card 0 .* goes from 16 to 8", result.stderr)


def test_a_workspace_that_does_not_fit_counts_as_running_out_of_memory(train):
    result = train("context@1=23000 workspace=2000", *ONE_CARD, "--batch-gpu", "1", fresh=True)
    assert result.returncode == 2 and "unable to run one sample" in result.stderr, result.output
    assert "A micro-batch of 1 did not run" in result.stderr


def test_a_driver_without_memory_for_the_kernels_counts_so_too(train):
    result = train("no-room-for-code", *ONE_CARD, "--batch-gpu", "1", fresh=True)
    assert result.returncode == 2 and "CUDA_ERROR_OUT_OF_MEMORY" in result.stderr, result.output
    assert "unable to run one sample" in result.stderr


@pytest.mark.every_build
def test_a_cudnn_that_fails_with_memory_to_spare_is_not_blamed_on_the_resolution(train):
    result = train("cudnn", *ONE_CARD, "--kernels", "off", fresh=True)
    assert result.returncode == 1 and "cuDNN failed with memory to spare" in result.stderr, result.output
    assert "--resolution" not in result.stderr and "Traceback" in result.stderr


@pytest.mark.every_build
def test_an_unsuitable_cudnn_is_refused_before_anything_starts(train):
    pascal = served_rigs()[0][0].capability < (7, 5)
    result = train(f"cudnn-version={91100 if pascal else 90100}", *SMALL)
    assert_refused(result, "cannot use the cuDNN that it loads", "LD_LIBRARY_PATH")
    assert not any(ledger.own_launches for ledger in train.rig.ledgers())


@pytest.mark.parametrize(
    "launch", [3, pytest.param(400, marks=pytest.mark.exhaustive)]
)  # in the kernels' own check, and in the trial's step
def test_after_a_kernel_faults_in_a_trial_new_processes_do_without_kernels(train, launch):
    result = train(f"kernel={launch}", *ONE_CARD, fresh=True)
    assert result.returncode == 0 and "trying again without the kernels" in result.stderr, result.output
    assert "using plain PyTorch" in result.stdout and "Restart" not in result.output
    assert not any(line["own_launches"] for line in train.rig.steps())


def test_peer_copies_that_lose_data_give_way_to_shared_memory(train):
    result = train("peers-lose", *SMALL)
    assert result.returncode == 0 and "came out wrong" in result.stderr and used_nccl(train.rig), result.output


@pytest.mark.exhaustive
def test_peer_copies_that_hang_give_way_to_shared_memory(train):
    result = train("peers-hang", *SMALL)
    assert result.returncode == 0 and "did not finish in" in result.stderr and used_nccl(train.rig), result.output


@pytest.mark.exhaustive
def test_a_sum_that_hangs_while_the_link_is_timed_gives_way_to_the_next_transport(train):
    result = train("stall@0=1000002", *SMALL)
    assert result.returncode == 0 and "had not started after 90 s" in result.stderr, result.output
    assert "Restart" not in result.stderr


@pytest.mark.every_build
def test_where_nccl_cannot_start_gloo_takes_over(train):
    result = train("nccl", *SMALL)
    assert result.returncode == 0 and "no socket interface found" in result.stderr, result.output
    assert not used_nccl(train.rig)


@pytest.mark.parametrize(("mib", "enough"), [pytest.param(60, True, marks=pytest.mark.exhaustive), (30, False)])
def test_a_small_dev_shm_is_used_if_it_will_do_and_named_if_not(train, mib, enough):
    result = train(f"shm={mib}", *SMALL)
    assert result.returncode == 0 and used_nccl(train.rig) == enough, result.output
    assert result.stderr.count("failed its check") == result.stderr.count("too small for NCCL") == (not enough)


def test_the_limit_on_a_hang_is_the_users_and_not_nccls(train):
    """The fake has shortened NCCL's own limit to 2 s."""
    result = train("stall@0=55", *SMALL, "--hang-seconds", "6")
    assert result.returncode == 0 and re.search(r"hung: .*\nRestart 1 of 10", result.stderr), result.output
    assert "timeout" not in result.output.lower()


@pytest.mark.exhaustive
def test_a_trial_that_hangs_holds_the_self_test_only_for_the_limit_on_a_hang(rig, tmp_path):
    machine = rig(faults="endless=200", hollow=True).with_new_uuids()
    flags = ("--self-test", "--gpus", "1,", "--resolution", "16", "--cmax", "8", "--hang-seconds", "15")
    command = [sys.executable, "train.py", "--outdir", tmp_path, *flags]
    with subprocess.Popen(
        command, env=os.environ | machine.environment, cwd=ROOT, text=True, stderr=subprocess.PIPE
    ) as process:
        assert any(line.startswith("Checking") for line in process.stderr)
        process.send_signal(signal.SIGINT)  # The checks themselves have other tests.
        process.communicate()
    assert re.search(r"Planning +FAILED.*hung: it made no progress for 1\ds", max(tmp_path.iterdir()).read_text(), re.S)


@pytest.mark.exhaustive
def test_a_card_that_falls_off_the_bus_is_left_out_and_named_as_the_reason_for_gloo(rig, tmp_path):
    smaller, larger = served_rigs()[0]
    machine = rig((smaller, larger, smaller), faults="lose@2=55", hollow=True)
    result = python("train.py", "--outdir", tmp_path, *SMALL, env=machine.environment)
    assert result.returncode == 0 and "Going on without card 2" in result.stderr, result.stdout + result.stderr
    assert "card 2 does not answer" in result.stderr and "ACS" not in result.stderr
    assert plans(tmp_path, "index") == [[1, 0, 2], [1, 0]]
