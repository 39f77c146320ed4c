"""The self-test's report names nobody, and stays readable."""

import getpass
import socket
import sysconfig
from pathlib import Path

import pytest

from gpu_planner.cards.card import Card, Holder
from tests.support import ROOT
from training.selftest.privacy import Scrubber

HOLDER = Holder("bob", 41, "python train.py --data secret.zip", 0)
CARD = Card(0, "Tesla P40", "GPU-3f2a0000-1111-2222-3333-444455556666", 24576, 24000, holders=(HOLDER,))


@pytest.fixture
def scrub(monkeypatch):
    def scrubbed(text, user="alice", host="rig-7.lab.example"):
        monkeypatch.setattr(getpass, "getuser", lambda: user)
        monkeypatch.setattr(socket, "gethostname", lambda: host)
        monkeypatch.setenv("HOME", "/home/Alice Liddell")
        return Scrubber.here("/mnt/my faces/set 1", Path("/srv/my runs"), [CARD]).error_text(text)

    return scrubbed


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f'File "{ROOT}/training/rank/setup.py", line 3', 'File "training/rank/setup.py", line 3'),
        (f'File "{sysconfig.get_path("purelib")}/torch/_ops.py"', 'File "torch/_ops.py"'),
        ('File "/opt/carol smith/env/torch/_ops.py"', 'File "<path>/_ops.py"'),
        (f"No such file: {ROOT}/carol/x.zip", "No such file: <path>"),
        ("in /build/carol/ProcessGroupNCCL.cpp:1333, unhandled", "in <path>/ProcessGroupNCCL.cpp:1333, unhandled"),
        ("+ 0x96 (0x7f in /home/Alice Liddell/lib/libc10.so.1)", "+ 0x96 (0x7f in <path>/libc10.so.1)"),
        ("g++ -I/home/carol/include -o /srv/my runs/out", "g++ <path> -o <path>"),
        ("g++ -I/home/Alice Liddell/include", "g++ <path>"),
        ("PATH=/home/carol/bin:~carol/bin and file:///home/carol/x", "PATH=<path>:<path> and file:<path>"),
        ("Permission denied: /mnt/my faces/set 1/carol.png", "Permission denied: <data>"),
        ("rig-7:12:13 [0] NCCL WARN peer RIG-7.cluster.example<57>", "<host>:12:13 [0] NCCL WARN peer <host><57>"),
        ("Connect to 10.0.0.2<45763> and [192.168.1.20]:80.", "Connect to <address><45763> and [<address>]:80."),
        ("to fe80::966d:ae03:a2:8cf0%ib1<179> or [2001:db8::1]:80", "to <address><179> or [<address>]:80"),
        ("at 2001:db8:0:1:2:3:4:5: no route", "at <address>: no route"),
        (f"CUDA gave it {CARD.uuid}.", "CUDA gave it GPU-3f2a0000."),
        (f"claimed by {HOLDER}.", "claimed by another run."),
        ("alice@rig-7.lab.example: torch_alice", "<user>@<host>: torch_<user>"),
    ],
)
def test_names_paths_and_addresses_go(scrub, text, expected):
    assert scrub(text) == expected


@pytest.mark.parametrize("name", ["a", "root", "p40", "gpu", "al", "x.*"])
def test_a_name_that_is_a_word_spoils_nothing_and_still_goes(scrub, name):
    text = (
        "Rank 0 on card 0 (Tesla P40) failed: a trial sum at 12:30:45 in c10::Error, NCCL version 2.21.5, 1.5 GB/s, "
        "the root cause is /dev/shm/nccl-Ab3 and/or the GPU, shares 5/4/3, GPU-3f2a0000, at::native::add."
    )
    assert scrub(text, name, name) == text
    assert (
        scrub(f"{name}:12:13 [0] user {name} in /home/{name}/x", name, name) == "<host>:12:13 [0] user <host> in <path>"
    )


def test_a_user_without_a_name_is_no_error(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: {}["uid"])
    assert Scrubber.here(None, Path("/"), []).error_text("a / b failed") == "a / b failed"
