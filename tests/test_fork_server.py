"""A command that the tests run in a fork behaves as it does in a new interpreter."""

import signal
import subprocess

import pytest

from tests.support.commands import SPECK, python, with_faults, write_images


@pytest.mark.parametrize("command", ["train.py --help", "train.py --batch 0", "-m training.runs list missing"])
def test_it_has_the_same_status_and_output(command):
    forked, fresh = (python(*command.split(), fresh=fresh) for fresh in (False, True))
    assert (forked.returncode, forked.stdout, forked.stderr) == (fresh.returncode, fresh.stdout, fresh.stderr)


def test_one_that_is_killed_or_takes_too_long_does_not_affect_the_next(tmp_path):
    flags = ("--outdir", tmp_path / "runs", "--data", write_images(tmp_path / "images", range(4)), *SPECK)
    assert python("train.py", *flags, env=with_faults(tmp_path, "0 0 kill_launcher")).returncode == -signal.SIGKILL
    with pytest.raises(subprocess.TimeoutExpired):
        python("train.py", *flags, timeout=0.5)
    assert python("train.py", "--version").stdout.startswith("stylegan2-hetero")
