"""The queue for cards: who starts when, who may pass, and what the users are told."""

import fcntl
import getpass
import json
import math
import multiprocessing
import os
import random
import signal
import sys
import time
from contextlib import ExitStack, contextmanager
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import pytest

from dnnlib.errors import InputError, NoCardError
from gpu_planner import claim_cards, list_cards
from gpu_planner.cards.catalogue import simulated_uuid
from gpu_planner.cards.discovery import discover
from gpu_planner.claims import waiting
from gpu_planner.claims.claims import INHERITED_VARIABLE, Claim, queue_of, scope_of
from gpu_planner.claims.notices import claims_folder
from gpu_planner.claims.waiting import book, book_or_borrow
from gpu_planner.cli.commands import main
from gpu_planner.plans.request import Request
from gpu_planner.plans.workload import Workload
from tests.support.commands import assert_refused, eventually, python

RIG = "2xp100,2xp40"
UUIDS = [simulated_uuid(index) for index in range(4)]
# The job marks each of its cards, which fails if another has, and then says which they are.
SCRIPT = """cd "$0"; for card in $(echo $CUDA_VISIBLE_DEVICES | tr , ' '); do mkdir $card || touch shared; done
echo $CUDA_VISIBLE_DEVICES > $1.new; mv $1.new $1.cards; exec sleep 600"""


class Job:
    """`python -m gpu_planner run --wait` in a process of its own. It is a fork, which saves the imports."""

    def __init__(self, folder, name, flags, user=None):
        self.folder, self.name = folder, name
        self.log = folder / f"{name}.log"
        self.log.touch()
        self.process = multiprocessing.get_context("fork").Process(target=self._run, args=(flags.split(), user))
        self.process.start()

    def _run(self, flags, user):
        sys.stderr = self.log.open("w")
        if flags[0].startswith("CUDA_VISIBLE_DEVICES="):
            os.environ.update([flags.pop(0).split("=")])
        if user:
            os.setuid(user), os.umask(0o077)
        waiting._POLL_SECONDS = 0.3
        sys.argv = ["", "run", "--rig", RIG, "--wait", *flags, "--", "sh", "-c", SCRIPT, str(self.folder), self.name]
        main()

    def cards(self):
        path = self.folder / f"{self.name}.cards"
        return {UUIDS.index(uuid) for uuid in path.read_text().strip().split(",")} if path.exists() else set()

    def waits(self):
        return self.log.read_text().startswith("Waiting for cards")

    def kill(self):
        for index in self.cards() if self.process.is_alive() else ():
            (self.folder / UUIDS[index]).rmdir()
        self.process.kill()
        self.process.join()


@pytest.fixture
def start(tmp_path):
    """Starts a job, and returns it once it runs or waits."""
    jobs = []

    def start(flags, user=None, folder=tmp_path):
        jobs.append(job := Job(folder, f"job{len(jobs)}", flags, user))
        assert eventually(lambda: job.cards() or job.log.stat().st_size), flags
        return job

    yield start
    for job in jobs:
        job.process.kill()
        job.process.join()


def look():
    return discover(RIG)


@contextmanager
def waiter(*indices, command="big.py"):
    """An entry in the queue for those cards, which never takes them."""
    inventory = discover(RIG, {})
    with Claim([command]) as claim:
        claim.wait_for(inventory, [inventory.cards[index] for index in indices], "--gpus 4")
        yield claim


@contextmanager
def posted(document, heartbeat=time.monotonic):
    """A live claim with any contents."""
    claims_folder().mkdir(exist_ok=True)
    with (claims_folder() / "foreign.claim").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        print(json.dumps({"scope": scope_of(look()), **document}), file=file, flush=True)
        os.utime(file.name, (0, heartbeat()))
        yield


def sound_entry(**changes):
    job = {"user": "eve", "pid": 7, "command": "x", "inside": "", "ranks": {}}
    return {**job, "request": "--gpus 4", "awaits": UUIDS, "arrived": 1.0, **changes}


def gets(**flags):
    with claim_cards(rig=RIG, **flags) as booking:
        return sorted(card.index for card in booking.cards)


def planner(command):
    verb, *flags = command.split()
    return python("-m", "gpu_planner", verb, "--rig", RIG, *flags)


class Kind(NamedTuple):
    flags: str
    could_use: set
    needs: int


KINDS = [
    *(Kind(f"--gpus {count}", {0, 1, 2, 3}, count) for count in (1, 1, 2, 3)),
    Kind("--gpus all", {0, 1, 2, 3}, 4),
    Kind("--gpus 0,", {0}, 1),
    Kind("--gpus 1,2", {1, 2}, 2),
    Kind("--gpus 2 --min-free 20GiB", {2, 3}, 2),
    Kind("--gpus 1 --master-gpu 3", {3}, 1),
    Kind("CUDA_VISIBLE_DEVICES=0,1 --gpus 1", {0, 1}, 1),
]


def test_thirty_jobs_of_mixed_sizes_start_in_a_fair_order_and_never_share_a_card(start, tmp_path):
    """After each arrival, death and end, exactly those jobs start that the rule allows, by the table above."""
    chance = random.Random(7)
    to_come = chance.sample(KINDS * 3, 30)
    queue, running, started, killed = {}, [], [], []
    passes = 0
    while to_come or queue or running:
        assert not any(job.cards() for job in queue), "a job has started out of turn"
        event = chance.random()
        if to_come and (event < 0.6 or not running):
            kind = to_come.pop()
            queue[start(kind.flags)] = kind
        elif queue and event > 0.9:
            killed.append(job := chance.choice(list(queue)))
            job.kill()
            del queue[job]
        else:
            running.pop(chance.randrange(len(running))).kill()

        barred = {index for job in running for index in job.cards()}
        for job, kind in list(queue.items()):
            allowed = kind.could_use - barred
            if len(allowed) < kind.needs:
                barred |= kind.could_use
                continue
            assert eventually(lambda: job.cards() or (tmp_path / "shared").exists(), 20), f"{kind} was passed"  # noqa: B023
            assert len(job.cards()) == kind.needs and job.cards() <= allowed
            passes += job is not next(iter(queue))
            barred |= job.cards()
            running.append(job), started.append(job)
            del queue[job]
    assert not (tmp_path / "shared").exists() and not any(job.cards() for job in killed)
    # The seed must give a history in which all of that matters.
    assert len(started) + len(killed) == 30 and len(killed) >= 3 and passes >= 3
    assert sum(job.waits() for job in started) >= 15


def test_jobs_that_come_at_the_same_moment_never_share_a_card_and_all_get_a_turn(tmp_path):
    with ExitStack() as stack:
        jobs = {Job(tmp_path, f"job{n}", f"--gpus {count}"): count for n, count in enumerate([1, 2, 1, 3] * 3)}
        for job in jobs:
            stack.callback(job.process.kill)
        while jobs:
            assert eventually(lambda: any(map(Job.cards, jobs)))
            job = next(filter(Job.cards, jobs))
            assert len(job.cards()) == jobs.pop(job)
            job.kill()
    assert not (tmp_path / "shared").exists()


def test_a_waiter_says_its_place_when_that_changes_and_the_commands_show_the_queue(start):
    assert planner("queue").stdout == "No job is waiting for cards (simulated).\n"
    start("--gpus 3")
    before = time.time()
    first, second = start("--gpus 2 --min-free 20GiB"), start("--gpus all")
    assert second.log.read_text().startswith("Waiting for cards. Place 2 in the queue. --gpus all: card 0")

    jobs = json.loads(planner("queue --json").stdout)["queue"]
    assert [(job["place"], job["pid"], job["request"], job["cards"], job["suspended"]) for job in jobs] == [
        (1, first.process.pid, "--gpus 2 --min-free 20GiB", [2, 3], False),
        (2, second.process.pid, "--gpus all", [0, 1, 2, 3], False),
    ]
    assert before - 1 <= datetime.fromisoformat(jobs[0]["since"]).timestamp() <= time.time()
    assert len(jobs[0]["command"]) == 80 and jobs[0]["command"].endswith("...")
    for command in ("queue", "watch --count 1"):
        one, two = planner(command).stdout.partition("Queue (simulated)")[2].splitlines()[3:5]
        assert all(word in one for word in ("--min-free 20GiB", " 2, 3 ", f"pid {first.process.pid}"))
        assert two.split()[0] == "2" and "any card" in two
    assert json.loads(python("-m", "gpu_planner", "queue", "--rig", "4xp100", "--json").stdout)["queue"] == []

    first.kill()
    assert eventually(lambda: second.log.read_text().splitlines()[1:]) == ["Waiting for cards. Place 1 in the queue."]


def test_a_suspended_waiter_is_passed_and_has_its_place_again_when_it_continues(start):
    start("--gpus 0,")
    job = start("--gpus all")
    with pytest.raises(NoCardError):
        gets(gpus=1)
    os.kill(job.process.pid, signal.SIGSTOP)
    os.waitid(os.P_PID, job.process.pid, os.WSTOPPED)
    (file,) = claims_folder().glob(f"{job.process.pid}-*")
    os.utime(file, (0, file.stat().st_mtime - 11))  # as if so many seconds had passed
    assert gets() == [1, 2, 3] and f"pid {job.process.pid} (suspended)" in planner("queue").stdout
    with waiter(1):
        os.kill(job.process.pid, signal.SIGCONT)
        assert eventually(lambda: not queue_of(look())[0].suspended)
        assert [one.pid for one in queue_of(look())] == [job.process.pid, os.getpid()]


def test_the_heartbeat_goes_on_during_a_long_reading_and_a_deleted_entry_comes_back(monkeypatch):
    monkeypatch.setattr(waiting, "HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(waiting, "_POLL_SECONDS", 0.01)

    def readings():
        yield look()
        (file,) = claims_folder().glob(claim.name)
        os.utime(file, (0, 0))
        assert eventually(lambda: file.stat().st_mtime, 10)
        file.unlink()
        yield look()
        assert len(queue_of(look())) == 2
        ahead.release()
        yield look()

    with waiter(0) as ahead, Claim() as claim:
        assert book(readings().__next__, Request(gpus=(0,), wait=math.inf), Workload(), claim).cards[0].index == 0


def test_a_waiter_follows_the_one_before_it_without_waiting_for_its_next_poll(monkeypatch):
    naps = []
    with waiter(0, 1, 2, 3) as ahead:
        monkeypatch.setattr(time, "sleep", lambda seconds: (naps.append(seconds), len(naps) == 2 and ahead.release()))
        assert gets(gpus=1, wait=True) == [2] and sum(naps) == pytest.approx(0.2)


def test_a_job_that_does_not_wait_takes_no_card_that_a_waiter_could_use_and_is_told_who_that_is():
    ahead = f"is reserved for {getpass.getuser()} (pid {os.getpid()}, place 1 in the queue: big.py)"
    with claim_cards("3,", rig=RIG), waiter(1, 2, 3):
        assert gets() == [0] and gets(share=True) == [0]
        for flags in ({"gpus": 2}, {"gpus": "1,"}, {"gpus": "all"}, {"master": 2}, {"gpus": "3,", "share": True}):
            with pytest.raises(NoCardError) as refusal:
                gets(**flags)
            assert ahead in str(refusal.value) and "--wait" in str(refusal.value), flags
        assert_refused(planner("run --gpus 2, true"), f"card 2 (Tesla P40) {ahead}. Add --wait to join", status=75)
        assert ahead.removeprefix("is ") in planner("list").stdout


def test_a_borrower_keeps_off_a_card_that_is_waited_for():
    def borrowed():
        with Claim() as claim:
            chosen = book_or_borrow(look, Request(), Workload(), claim)
        return [card.index for card in chosen.cards], chosen.notes[0]

    with claim_cards("all", rig=RIG), waiter(2, 3):
        assert borrowed()[0] == [0]
        with waiter(0, 1):
            cards, note = borrowed()
    assert not cards and note.startswith("Using the CPU") and "place 1 in the queue: big.py" in note


def test_a_job_waits_only_for_cards_that_its_model_fits_and_leaves_the_queue_when_its_time_is_up():
    class Large(Workload):
        def need_mib(self, *_, **__):
            return 20000

    seen = []

    def look_and_note():
        seen.append([one.uuids for one in queue_of(look())])
        return look()

    with claim_cards("2,3", rig=RIG), Claim() as claim:
        with pytest.raises(NoCardError, match="After waiting"):
            book(look_and_note, Request(wait=0.2), Large(), claim)
        assert seen[-1] == [set(UUIDS[2:])] and not queue_of(look())
        seen.clear()
        with pytest.raises(NoCardError, match="After waiting"):
            book(look_and_note, Request(wait=0.2), Large(), claim=None)  # a dry run
        assert len(seen) > 1 and not any(seen)


@pytest.mark.parametrize(
    ("flags", "words"), [({"gpus": "2,9"}, "no card 9"), ({"gpus": "2,0", "min_free": "20GiB"}, "short of memory")]
)
def test_a_request_that_can_never_be_met_does_not_join_the_queue_behind_a_claim(flags, words):
    with claim_cards("2,", rig=RIG), pytest.raises(InputError, match=words):
        gets(wait=5, **flags)


def test_a_running_job_keeps_its_own_cards_when_it_plans_again_but_comes_last_for_others():
    with Claim() as claim:
        book(look, Request(gpus=(0, 1)), Workload(), claim)
        with claim_cards("0,", share=True, rig=RIG), waiter(0, 1, 2):
            for uuids in (UUIDS[:2], UUIDS[:1]):
                assert [card.uuid for card in book(look, Request(gpus=tuple(uuids)), Workload(), claim).cards] == uuids
            with pytest.raises(NoCardError, match="reserved"):
                book(look, Request(gpus=(1,)), Workload(), claim)


def test_jobs_inside_a_run_queue_for_its_cards_only_among_themselves(monkeypatch):
    with claim_cards("0,1", rig=RIG) as outer, waiter(0, 1, 2, 3):
        monkeypatch.setenv(INHERITED_VARIABLE, outer.environment[INHERITED_VARIABLE])
        assert gets() == [0, 1]
        with waiter(0), claim_cards(rig=RIG) as inner:
            assert [card.index for card in inner.cards] == [1]
            monkeypatch.setenv(INHERITED_VARIABLE, inner.environment[INHERITED_VARIABLE])
            assert gets() == [1]


def test_setting_the_clock_changes_neither_the_order_nor_who_is_suspended(monkeypatch):
    now = time.time()
    with waiter(0, command="first"):
        monkeypatch.setattr(time, "time", lambda: now - 86400)
        with waiter(0, command="second"):
            assert [(one.command, one.suspended) for one in queue_of(look())] == [("first", False), ("second", False)]


def test_the_lower_pid_wins_a_tie():
    with Claim() as claim:
        for pid, ahead in ((os.getpid() - 1, 1), (os.getpid() + 1, 0)):
            with posted(sound_entry(arrived=claim.arrival.time, pid=pid)):
                assert len(queue_of(look(), claim)) == ahead


@pytest.mark.parametrize(
    "damage",
    [
        *({"arrived": value} for value in (math.nan, math.inf, -1e300, 1e300, 10**400, "1", None)),
        *({"awaits": value} for value in (7, UUIDS[0], [[], {}])),
        *({"pid": 10**400}, {"user": None}, {"command": []}, {"request": {}}, {"inside": []}),
    ],
    ids=lambda damage: str(damage)[:24],
)
def test_a_damaged_entry_reserves_nothing(damage):
    with posted(sound_entry(**damage)):
        assert gets() == [0, 1, 2, 3]


@pytest.mark.parametrize(("offset", "reserved"), [(0, True), (-11, False), (1e9, False)])
def test_an_entry_reserves_cards_only_while_its_heartbeat_is_recent(offset, reserved):
    with posted(sound_entry(), lambda: time.monotonic() + offset):
        assert [bool(card.waiters) for card in list_cards(rig=RIG)] == [reserved] * 4


def test_an_entrys_text_cannot_control_the_terminal():
    text = "\x1b[2J\n\x9b\ud800" + "x" * 9999
    with posted(sound_entry(user=text, command=text, request=text)):
        results = [planner(command) for command in ("queue", "watch --count 1", "list", "run --gpus 1, true")]
        assert json.loads(planner("queue --json").stdout)["queue"][0]["user"] == text[:80]
    for output in (result.stdout + result.stderr for result in results):
        assert r"\x1b[2J\n\x9b\ud800x" in output and "\x1b" not in output and "x" * 81 not in output


def test_claims_keep_the_form_that_earlier_releases_read_and_write():
    with posted({"user": "old", "pid": 7, "command": "train.py", "ranks": {UUIDS[2]: 0}}):
        with claim_cards("3,", rig=RIG) as booking:
            ours = json.loads((claims_folder() / booking.environment[INHERITED_VARIABLE]).read_text())
        assert gets() == [0, 1, 3]
    assert ours.keys() >= {"user", "pid", "command", "scope"} and ours["ranks"] == {UUIDS[3]: 0}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become other users")
def test_the_queue_works_between_users(start, tmp_path, monkeypatch):
    tmp_path.chmod(0o777)
    monkeypatch.chdir(tmp_path)  # the users may not pass through the folders above
    monkeypatch.setenv("GPU_PLANNER_LOCK_DIR", "claims")
    import gpu_planner.cli.running  # noqa: F401 (nor, perhaps, import anything)

    holder, dead, large, small = (
        start(flags, 60001 + number, Path())
        for number, flags in enumerate(["--gpus 3", "--gpus 2", "--gpus 4", "--gpus 1"])
    )
    dead.kill()  # which leaves a file that the others cannot remove
    holder.kill()
    assert eventually(large.cards) == {0, 1, 2, 3} and not small.cards()
    large.kill()
    assert eventually(small.cards) == {2}
