"""The printed command that continues a run."""

import re
import shlex
from pathlib import Path

import pytest

from tests.support.commands import SPECK, config_for, going_on, manifest, python, with_faults, write_images
from training.config.resume_command import resume_command, users_visible_devices
from training.config.run_config import given


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--gpus 2, --balance speed --balance-fakes 0 --batch-gpu 3",
        "--gpus 2:6 --master-gpu GPU-3f2a --min-free '10 GiB' --wait --share-gpus --load-window 2",
        "--rig 'p40,my rig.json' --rig-device cuda --batch-split 3,2 --wait 60",
        "--gpus 1 --in-process --workers 2 --max-time 2h --restarts 0",
    ],
)
def test_it_repeats_every_flag_that_says_where_the_run_works(flags):
    config = config_for(*shlex.split(flags), "--seed", "3", "--outdir", "elsewhere")
    words = shlex.split(resume_command(Path("my runs/a"), config, None))
    assert words[:2] == ["python", "train.py"]
    assert given(config_for(*words[2:])) == given(config_for(*shlex.split(flags), "--resume", "my runs/a"))


def test_it_repeats_the_users_visible_devices_but_not_a_schedulers(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5")
    assert resume_command(Path("a"), config_for(), users_visible_devices()).startswith(
        "CUDA_VISIBLE_DEVICES=4,5 python "
    )
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert resume_command(Path("a"), config_for(), users_visible_devices()) == "python train.py --resume a"


def test_a_stopped_run_prints_one_that_keeps_its_cards_and_it_remembers_its_balance(tmp_path):
    flags = ("--data", write_images(tmp_path / "images", range(8)), *SPECK, "--kimg", "0.02", "--name", "run")
    cards = "--rig 3xp100 --gpus 1, --balance even --balance-fakes 1 --batch-gpu 2 --in-process".split()
    stop = with_faults(tmp_path, "0 1 stop") | {"CUDA_VISIBLE_DEVICES": "0,2"}
    result = python("train.py", *flags, *cards, "--outdir", tmp_path, env=stop)
    variable, _, *command = shlex.split(re.search("To continue: (.*)", result.stdout)[1])
    assert python(*command, env=dict([variable.split("=")])).returncode == 0
    for entry in manifest(tmp_path / "run")["plans"]:
        assert [(rank["index"], rank["micro_batch"]) for rank in entry["plan"]["ranks"]] == [(2, 2)]
    assert len(manifest(tmp_path / "run")["plans"]) == 2

    config = going_on("--resume", tmp_path / "run", "--kimg", "1")[1].config
    assert (config.balance, config.balance_fakes, config.gpus) == ("even", True, None)
    assert going_on("--resume", tmp_path / "run", "--kimg", "1", "--balance", "vram")[1].config.balance == "vram"
