"""Sharing a machine: `python -m gpu_planner run`, and the same from Python."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest

import gpu_planner
from gpu_planner.cards.catalogue import simulated_uuid
from gpu_planner.claims.notices import claims_folder
from tests.support import ROOT
from tests.support.commands import assert_refused, python
from tests.support.fake_cuda.machine import FakeCard, machine

RIG = "2xp100,p40,p100"
HOLD = "import os, sys; print(os.environ['CUDA_VISIBLE_DEVICES'], flush=True); sys.stdin.read()"


def planner(command, *rest):
    verb, *flags = command.split()
    return python("-m", "gpu_planner", verb, "--rig", RIG, *flags, *rest)


@contextmanager
def started(flags, script=HOLD):
    command = [
        sys.executable,
        "-m",
        "gpu_planner",
        "run",
        "--rig",
        RIG,
        *flags.split(),
        "--",
        sys.executable,
        "-c",
        script,
    ]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, cwd=ROOT, text=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def held():
    return [card.index for card in gpu_planner.list_cards(rig=RIG) if card.holders]


def test_the_command_sees_its_cards_by_uuid_with_the_master_first():
    with started("--gpus 2 --min-free 10GiB") as run:
        assert run.stdout.readline().strip() == f"{simulated_uuid(2)},{simulated_uuid(0)}"
        (holder,) = gpu_planner.list_cards(rig=RIG)[0].holders
        assert (holder.pid, holder.rank, held()) == (run.pid, 1, [0, 2])
        assert f"pid {run.pid}" in planner("watch --count 1").stdout.splitlines()[3]
        assert [rank["index"] for rank in json.loads(planner("plan --json").stdout)["ranks"]] == [1, 3]
        assert held() == [0, 2] and not any(card.holders for card in gpu_planner.list_cards(rig="2xp100"))
        run.communicate()
    assert run.returncode == 0 and not list(claims_folder().iterdir())


def test_a_claimed_card_is_refused_with_its_holder_unless_it_is_to_be_shared():
    with gpu_planner.claim_cards([2], rig=RIG):
        for flags in ("--gpus 1,2", "--master-gpu 2", "--gpus all"):
            assert_refused(
                planner(f"run {flags} true"), "card 2 (Tesla P40) is claimed by", f"pid {os.getpid()}", status=75
            )
        assert_refused(planner("run --gpus 4 true"), "only 3 free", "--wait", status=75)
        assert held() == [2]  # all or none
        with started("--gpus 2, --share-gpus") as run:
            run.stdout.readline()
            assert len(gpu_planner.list_cards(rig=RIG)[2].holders) == 2


def test_a_run_says_what_it_waits_for_and_starts_when_the_holder_is_killed():
    with started("--gpus 3") as holder:
        holder.stdout.readline()
        late = planner("run --gpus 2 --wait 0.2 true")
        assert late.returncode == 75 and "Error: After waiting" in late.stderr
        with started("--gpus 2 --wait") as waiter:
            assert waiter.stderr.readline() == "Waiting for cards. Place 1 in the queue. --gpus 2: only 1 free:\n"
            assert f"pid {holder.pid}" in waiter.stderr.readline()
            holder.kill()
            assert holder.stdout.read() == ""  # its command has died with it
            assert waiter.stdout.readline().startswith(simulated_uuid(2))


@pytest.mark.parametrize(
    ("flags", "words", "status"),
    [
        ("--min-free 30GiB --wait true", "no card has that much", 2),
        ("--gpus 2 --min-free 20GiB --wait -- true", "fewer than 2 cards have", 2),
        ("--gpus 5 --wait -- true", "needs 5 cards", 2),
        ("--min-free 10 true", "with its unit", 2),
        ("--wait=nan true", "number of seconds", 2),
        ("--load-window 1e9 true", "3600 at most", 2),
        ("--gpus 1", "Missing argument", 2),
    ],
)
def test_what_can_never_be_served_is_refused_at_once(flags, words, status):
    assert_refused(planner(f"run {flags.replace('--wait true', '--wait -- true')}"), words, status=status)


@pytest.mark.parametrize(
    ("command", "status"),
    [(["sh", "-c", "exit 7"], 7), (["sh", "-c", "kill -9 $$"], 137), (["no-such"], 127), (["/"], 126)],
)
def test_the_status_is_the_commands(command, status):
    assert planner("run --gpus 1", *command).returncode == status


def test_the_commands_words_reach_it_untouched():
    assert planner("run --gpus 1", "printf", "%s|", "--gpus", "$HOME; x", "-h").stdout == "--gpus|$HOME; x|-h|"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP])
def test_signals_are_passed_on(number):
    with started("--gpus 1", f"import signal, sys; signal.signal({number}, lambda *_: sys.exit(42)); {HOLD}") as run:
        run.stdout.readline()
        run.send_signal(number)
        assert run.wait(60) == 42


def test_a_script_that_a_signal_ends_does_not_leave_its_program_on_the_card():
    script = f"import subprocess, sys; subprocess.call([sys.executable, '-c', {HOLD!r}])"
    with started("--gpus 1", script) as run:
        run.stdout.readline()
        run.terminate()
        assert run.stdout.read() == "" and run.wait(60) == 143  # all that held the pipe has ended


def test_the_drivers_reserve_is_not_waited_for():
    cards = machine([FakeCard(used_mib=114)])
    for env, words in ((cards, "no card has that much"), ({}, "--min-free asks for a card")):
        assert_refused(python("-m", "gpu_planner", *"run --min-free 16GiB --wait -- true".split(), env=env), words)


def test_ctrl_c_reaches_the_command_once():
    script = """
import signal, sys
signal.pthread_sigmask(signal.SIG_BLOCK, [2])
print("ready", flush=True)
first = signal.sigwaitinfo([2])
sys.exit(10 + bool(signal.sigtimedwait([2], 0.5)))
"""
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "gpu_planner", "run", "--rig", RIG, sys.executable, "-c", script]
    own_terminal = {"start_new_session": True, "preexec_fn": lambda: os.close(os.open(os.ttyname(terminal), os.O_RDWR))}
    with subprocess.Popen(command, cwd=ROOT, stdin=terminal, stdout=subprocess.PIPE, **own_terminal) as run:
        run.stdout.readline()
        os.write(screen, b"\x03")
        assert run.wait(60) == 10
    os.close(screen), os.close(terminal)


def test_a_planner_inside_the_command_may_use_the_commands_cards():
    cards = machine([FakeCard()] * 3)
    inner = (sys.executable, "-m", "gpu_planner", "plan", "--json")
    result = python("-m", "gpu_planner", "run", "--gpus", "1,2", *inner, env=cards)
    assert [rank["index"] for rank in json.loads(result.stdout)["ranks"]] == [1, 2], result.stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become two other users")
def test_claims_work_between_users(tmp_path, monkeypatch):
    tmp_path.chmod(0o777)
    monkeypatch.chdir(tmp_path)  # the users may not pass through the folders above
    monkeypatch.setenv("GPU_PLANNER_LOCK_DIR", "claims")
    gpu_planner.list_cards(rig=RIG)  # nor, perhaps, import anything

    def claim_as(user):
        reading, writing = os.pipe()
        if not (pid := os.fork()):
            try:
                os.setuid(user), os.umask(0o077)
                with gpu_planner.claim_cards(1, rig=RIG) as booking:
                    os.write(writing, str(booking.cards[0].index).encode())
                    signal.pause()
            finally:
                os._exit(1)
        os.close(writing)
        with open(reading, "rb", buffering=0) as pipe:
            return pid, pipe.read(1)

    def kill(pid):
        os.kill(pid, signal.SIGKILL), os.waitpid(pid, 0)

    (first, best), (second, other) = claim_as(60001), claim_as(60002)
    kill(first)  # which leaves a file that the next user cannot remove
    third, again = claim_as(60003)
    kill(second), kill(third)
    assert (best, other, again) == (b"2", b"0", b"2")


def test_clutter_in_the_folder_claims_nothing_and_an_unusable_folder_is_named(tmp_path, monkeypatch):
    claims_folder().mkdir()
    os.mkfifo(claims_folder() / "pipe.claim")
    (claims_folder() / "folder.claim").mkdir()
    (claims_folder() / "broken.claim").write_text("{")
    with gpu_planner.claim_cards("all", rig=RIG):
        assert held() == [0, 1, 2, 3]
    (tmp_path / "file").touch()
    monkeypatch.setenv("GPU_PLANNER_LOCK_DIR", str(tmp_path / "file" / "claims"))
    assert_refused(planner("run true"), "Cannot claim cards in", "GPU_PLANNER_LOCK_DIR")


def test_a_booking_splits_a_batch():
    with gpu_planner.claim_cards("all", rig="p100,2xrtx3090") as booking:
        assert [card.index for card in booking.cards] == [1, 0, 2]
        assert [booking.shares(36, way) for way in ("vram", "even", "speed")] == [[14, 9, 13], [12] * 3, [16, 4, 16]]
        with pytest.raises(gpu_planner.NoCardError), gpu_planner.claim_cards(1, rig="p100,2xrtx3090"):
            pass
    with gpu_planner.claim_cards() as none:
        assert (none.cards, none.shares(5), none.environment) == ((), [5], {"CUDA_VISIBLE_DEVICES": ""})


@pytest.mark.thorough
def test_the_example_learns_the_same_on_any_split():
    env = {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    alone, split = (python("examples/uneven_split.py", *rig, env=env).stdout for rig in ([], ["p40,p100"]))
    assert alone.startswith("shares [32], mean weight 0.") and split == alone.replace("[32]", "[19, 13]")


def test_a_refusal_quotes_one_card_with_its_comma_and_marks_a_shortened_command():
    with started("--gpus 2,") as holder:
        holder.stdout.readline()
        assert_refused(planner("run --gpus 2, true"), "--gpus 2,: card 2", "...). Add --wait", status=75)
