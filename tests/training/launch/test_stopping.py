"""What someone who presses Ctrl-C is told."""

import os
import shlex
import signal
import subprocess
import sys

import psutil

from tests.support import ROOT
from tests.support.commands import MINIMAL


def test_ctrl_c_is_answered_before_the_save_and_followed_by_the_command_that_continues(tmp_path):
    command = [sys.executable, "train.py", "--outdir", tmp_path / "my runs", *MINIMAL, "--batch", "4"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, start_new_session=True) as launcher:
        try:
            assert any(line.startswith("tick 0") for line in launcher.stdout)
            (rank,) = psutil.Process(launcher.pid).children()
            rank.suspend()  # as in a long step
            os.killpg(launcher.pid, signal.SIGINT)
            assert any("A second Ctrl-C would end it unsaved" in line for line in launcher.stdout)
            rank.resume()
            advice = launcher.stdout.read().rpartition("To continue: ")[2]
        finally:
            launcher.kill()
    (folder,) = (tmp_path / "my runs").iterdir()
    assert shlex.split(advice) == ["python", "train.py", "--workers", "1", "--resume", str(folder)]
