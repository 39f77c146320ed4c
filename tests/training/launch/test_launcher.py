import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

import gpu_planner
from tests.support import ROOT, exhaustive, thorough
from tests.support.commands import MINIMAL, assert_refused, eventually, fake_torch, last_snapshot, python, train
from tests.support.fake_cuda.machine import FakeCard, fake_uuid, machine
from training.rundir.checkpoint import newest_checkpoint

P100, P40 = FakeCard(fastest_first=1), FakeCard("Tesla P40", 24576, (6, 1), fastest_first=0)


def on_fake_cards(tmp_path, cards, *flags, cuda="12.6", architectures="sm_60 sm_86", **settings):
    env = {**fake_torch(cuda, architectures), "FAKE_RECORDS": str(tmp_path)}
    flags = ("--outdir", tmp_path / "runs", *MINIMAL, *flags)
    return python("train.py", *flags, env=env | machine(cards, **settings))


@pytest.mark.parametrize(
    ("flags", "settings", "indices"),
    [
        thorough(["--gpus", "3"], {}, [5, 0, 1]),
        (["--gpus", "2,3"], {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}, [6, 7]),
        exhaustive([], {"CUDA_VISIBLE_DEVICES": "2, 4,5"}, [5, 2, 4]),
        exhaustive(
            ["--master-gpu", fake_uuid(7)[:8]], {"CUDA_VISIBLE_DEVICES": f"{fake_uuid(5)},{fake_uuid(7)}"}, [7, 5]
        ),
        exhaustive(["--rig", "2xp100", "--rig-device", "cuda"], {}, [5, 5]),
        (["--rig", "2xp100", "--rig-device", "cuda"], {"CUDA_VISIBLE_DEVICES": "3"}, [3, 3]),
    ],
)
def test_each_ranks_first_cuda_call_selects_its_own_card(tmp_path, flags, settings, indices):
    result = on_fake_cards(tmp_path, [P100] * 5 + [P40] + [P100] * 2, *flags, **settings)
    assert result.returncode == 0, result.stderr
    visible = ",".join(dict.fromkeys(map(fake_uuid, indices)))
    records = [json.loads(path.read_text()) for path in sorted(tmp_path.glob("*.json"))]
    assert records == [{"uuid": fake_uuid(index), "visible": visible, "earlier": []} for index in indices]
    for path in tmp_path.glob("*.trial"):  # the others were cached
        assert json.loads(path.read_text()) == {"uuid": path.stem, "visible": path.stem, "earlier": []}


@pytest.mark.parametrize(
    ("cuda", "architectures", "words"),
    [
        ("13.0", "sm_75 sm_86 compute_120", "no code for card 1 (Tesla P40) (sm_61)"),
        ("", "", "without CUDA"),
        ("14.0", "sm_61 sm_86", "cannot start CUDA 14.0"),
    ],
)
def test_a_torch_that_cannot_run_on_a_card_is_reported_with_the_cure(tmp_path, cuda, architectures, words):
    result = on_fake_cards(tmp_path, [FakeCard("RTX 3090", 24576, (8, 6)), P40], cuda=cuda, architectures=architectures)
    assert_refused(result, words, "pip install torch==2.14.1+cu126 --index-url https://download.pytorch.org/whl/cu126")
    assert not list(tmp_path.iterdir())


def test_a_launcher_that_has_nothing_to_count_does_not_import_torch():
    script = "import atexit, sys, train; atexit.register(lambda: print('torch' in sys.modules)); train.main()"
    flags = (*MINIMAL, "--rig", "p100,p40", "--dry-run")
    assert python("train.py", *flags).returncode == 0
    assert python("-c", script, *flags).stdout.endswith("\nFalse\n")


def test_bfloat16_on_pascal_is_refused(tmp_path):
    assert_refused(on_fake_cards(tmp_path, [P40], "--precision", "bf16"), "card 0 (Tesla P40) has no bfloat16")


@contextmanager
def training(tmp_path, rig="p100,p40,t4"):
    """Yields the launcher and its ranks once they train, and afterwards checks that nothing of the run is left."""
    (tmp_path / "tmp").mkdir()
    command = [sys.executable, "train.py", "--outdir", tmp_path / "runs", *MINIMAL, "--batch", "6", "--rig", rig]
    command += ["--restarts", "0"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    env, family = os.environ | {"TMPDIR": str(tmp_path / "tmp")}, []
    with subprocess.Popen(command, cwd=ROOT, env=env, start_new_session=True, **pipes) as launcher:
        try:
            assert any(line.startswith("tick 0") for line in launcher.stdout), launcher.stderr.read()
            family = psutil.Process(launcher.pid).children(recursive=True)
            yield launcher, sorted(psutil.Process(launcher.pid).children(), key=lambda rank: rank.cmdline()[-1])
            assert launcher.returncode is not None  # its pipes have closed, so no process that held them is alive
            assert eventually(lambda: not list((tmp_path / "tmp").glob("sg2-*")))
        finally:
            launcher.kill()
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()


def finish(launcher):
    output = launcher.communicate(timeout=120)  # a rank that was left waiting would take 30 minutes
    return subprocess.CompletedProcess([], launcher.returncode, *output)


@pytest.mark.parametrize(("rank", "card"), [(0, "card 1 (Tesla P40)"), exhaustive(2, "card 2 (Tesla T4)")])
def test_without_restarts_when_a_rank_dies_the_rest_stop_and_its_card_is_named(tmp_path, rank, card):
    with training(tmp_path) as (launcher, ranks):
        ranks[1].suspend()  # as if stuck in a collective
        ranks[rank].kill()
        assert_refused(finish(launcher), f"Rank {rank} on simulated {card} was ended by signal 9", status=1)
    assert card in next(tmp_path.glob("runs/*/log.txt")).read_text().splitlines()[-2]


def test_only_rank_0_has_workers_and_the_death_of_one_is_named(tmp_path):
    with training(tmp_path) as (launcher, ranks):
        assert [len(rank.children()) for rank in ranks] == [1, 0, 0]
        (worker,) = ranks[0].children()
        assert not any("libtorch" in region.path for region in worker.memory_maps())
        worker.kill()
        assert_refused(
            finish(launcher), "Rank 0 on simulated card 1 (Tesla P40) failed: A loader worker died", status=1
        )


@pytest.mark.parametrize(
    ("number", "send"), [(signal.SIGINT, os.killpg), exhaustive(signal.SIGTERM, os.killpg), (signal.SIGTERM, os.kill)]
)
def test_a_signal_ends_the_run_with_a_state_and_a_snapshot(tmp_path, number, send):
    with training(tmp_path, "p100,p40") as (launcher, _):
        send(launcher.pid, number)
        result = finish(launcher)
    assert (result.returncode, result.stderr) == (128 + number, "")
    assert (
        "Stopped at" in result.stdout
        and last_snapshot(folder := next(tmp_path.glob("runs/*")))["G"].img_resolution == 8
    )
    assert f"Stopped at {newest_checkpoint(folder)[0].kimg:g} kimg" in result.stdout


def test_a_rank_that_is_told_to_stop_does_not_pass_for_a_finished_run(tmp_path):
    with training(tmp_path, "p100,p40") as (launcher, ranks):
        ranks[1].terminate()
        result = finish(launcher)
    assert result.returncode == 143 and "Stopped at" in result.stdout


def test_nothing_outlives_a_killed_launcher(tmp_path):
    segments = set(os.listdir("/dev/shm"))
    with training(tmp_path) as (launcher, ranks):
        cards = gpu_planner.list_cards(rig="p100,p40,t4")
        assert [[(holder.pid, holder.rank) for holder in card.holders] for card in cards] == [
            [(launcher.pid, n)] for n in (1, 0, 2)
        ]
        (lock,) = tmp_path.resolve().glob("runs/*/.lock")  # so that nobody continues the run while a rank may write
        assert all(str(lock) in [file.path for file in rank.open_files()] for rank in ranks)
        ranks[0].children()[0].suspend()  # such processes cannot end themselves
        ranks[1].suspend()
        launcher.kill()
        assert finish(launcher).returncode == -signal.SIGKILL
    assert not any(card.holders for card in gpu_planner.list_cards(rig="p100,p40,t4"))
    assert not [name for name in set(os.listdir("/dev/shm")) - segments if name.startswith(("torch", "sem.", "psm"))]


@pytest.mark.parametrize(
    ("faults", "warnings"),
    [
        thorough("wrong none", ["NCCL failed its check, so trying NCCL without peer-to-peer copies.*came out wrong"]),
        exhaustive("hangs crashes", ["had not started after", r"so trying Gloo.*card 1 \(Tesla P100.*signal 6"]),
    ],
)
def test_bad_links_fall_back_and_say_so(tmp_path, faults, warnings):
    env = {"PYTHONPATH": str(ROOT / "tests/support/bad_links"), "BAD_LINKS": faults}
    log = (
        train(tmp_path, *MINIMAL, "--batch", "4", "--kimg", "0.001", "--rig", "2xp100", env=env) / "log.txt"
    ).read_text()
    assert log.count("failed its check") == len(warnings) and all(re.search(warning, log) for warning in warnings)


@pytest.mark.thorough
def test_balance_speed_times_the_stand_ins_and_the_log_has_each_ranks_figures(tmp_path):
    folder = train(tmp_path, *MINIMAL, "--batch", "32", "--kimg", "0.1", "--rig", "p40,p100", "--balance", "speed")
    log = (folder / "log.txt").read_text()
    assert "measured speed" in log
    figures = json.loads((folder / "stats.jsonl").read_text().splitlines()[-1])
    assert figures["Rank0/work_sec"]["mean"] > 0 and figures["Rank0/cpu_mem_gb"]["mean"] > 0.05
