"""RunConfig, --config, and a run folder's config.toml."""

import dataclasses
import json
import pickle
import re
from pathlib import Path

import numpy as np
import pytest
import tomlkit

from gpu_planner.plans.request import request_of
from tests.support import REFERENCE
from tests.support.commands import TINY, assert_refused, inputs_for, last_digest, python, train
from training import InputError, RunConfig
from training.commands.train import _train
from training.config.config_file import read_settings
from training.data.dataset import SAMPLE
from training.launch.nodes import Nodes
from training.logs.saved_config import write_config
from training.runs.preparation import find_inputs


def test_the_fields_are_the_flags():
    flags = {flag for parameter in _train.params if parameter.expose_value for flag in parameter.opts}
    assert flags - {"--config", "-n", "--nkimg", "--mirrory", "--freezeD", "--freezeM", "--freezeE"} == {
        f"--{field.name.replace('_', '-')}" for field in dataclasses.fields(RunConfig)
    }


def test_a_config_is_frozen_and_equals_itself_after_json_and_pickle():
    config = RunConfig(
        data=Path("my/faces.zip"), gpus=[4, 5], wait=float("inf"), batch_split=(6, 2), gamma=np.float32(5), mirror=1
    )
    assert RunConfig(**json.loads(json.dumps(dataclasses.asdict(config), allow_nan=False))) == config
    assert pickle.loads(pickle.dumps(config)) == config and hash(config) == hash(dataclasses.replace(config))
    assert repr(config) == (
        "RunConfig(gpus='4,5', wait=True, batch_split='6,2', data='my/faces.zip', batch=8, mirror=True, gamma=5.0)"
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.gamma = 1


@pytest.mark.parametrize(
    ("typed", "plain"), [(2, 2), ("2", 2), ([2], "2,"), (["2"], "2,"), ("2,", "2,"), (range(2), "0,1"), ("ALL", "all")]
)
def test_a_lone_number_counts_cards_and_a_list_names_them(typed, plain):
    assert RunConfig(gpus=typed).gpus == plain


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"gama": 5}, "no setting 'gama'. Did you mean 'gamma'?"),
        ({"batch-gpu": 5}, "Did you mean 'batch_gpu'?"),
        ({"batch": 2.5}, "'--batch': '2.5' is not a valid integer"),
        ({"batch": True}, "'--batch'"),
        ({"batch": 0}, "not in the range"),
        ({"gamma": float("nan")}, "not a finite number"),
        ({"mirror": "maybe"}, "'--mirror'"),
        ({"data": ["a", "b"]}, "'--data': it cannot be a list"),
        ({"outdir": "a\0b"}, "null character"),
        ({"cfg": "stylegan3"}, "'--cfg'"),
        ({"gpus": 0}, "a lone number counts cards"),
        ({"min_free": 10}, "a size with its unit"),
        ({"batch": 8, "batch_split": [4, 5]}, "sums to 9"),
        ({"lrate": 0.1, "glr": 0.2}, "--lrate sets both"),
    ],
    ids=str,
)
def test_a_config_is_checked_when_it_is_made(settings, words):
    with pytest.raises(InputError, match=re.escape(words)):
        RunConfig(**settings)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_a_file_is_read_as_editors_save_it(tmp_path, encoding, newline):
    (tmp_path / "a.toml").write_text("desc = 'é'  # a note\nbatch-gpu = 4\ngpus = [0, 1]", encoding, newline=newline)
    assert read_settings(tmp_path / "a.toml") == {"desc": "é", "batch_gpu": 4, "gpus": [0, 1]}


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"gama = 5", "Did you mean 'gamma'?"),
        (b"data = faces.zip", "line 1"),
        (b"[recipe]\ngamma = 5", "[recipe] starts a table"),
        (b"batch_gpu = 1\nbatch-gpu = 2", "given twice"),
        (b"gamma = 1\ngamma = 2", "gamma"),
        ("gamma = 5".encode("utf-16"), "saved as UTF-8"),
        (b"#" * 70_000, "64 KiB at most"),
        (b"gamma = 'high'", "'--gamma'"),
    ],
    ids=range(8),
)
def test_a_wrong_file_is_refused_with_the_cause(tmp_path, data, words):
    (tmp_path / "a.toml").write_bytes(data)
    assert_refused(python("train.py", "--dry-run", "--config", tmp_path / "a.toml"), words)


def test_flags_overrule_the_file(tmp_path):
    (tmp_path / "a.toml").write_text("batch = 16\ngamma = 3\nmirror = true\ndry_run = true")
    shown = python("train.py", "--gamma", "7", "--config", tmp_path / "a.toml", "--mirror", "0").stdout
    assert "batch 16" in shown and "gamma 7," in shown and "mirrored" not in shown


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--resolution 64 --gpus 2 --rig 2xp100",
        "--cfg cifar --aug fixed --p 0 --augpipe bg --fp32 1 --seed 4 --cond 1",
        "--cfg demo --resolution 1024 --cbase 1024 --aug noaug --precision fp64 --keep 2 --nhwc 0",
        "--nkimg 5 --initstrength 0.2 --img-snap 3 --desc mine --keep-checkpoints 3",
        f"--resume {REFERENCE}/rgb.pkl --data {SAMPLE} --resolution 32 --batch-split 3,2 --rig p40,p100 --freezed 2",
    ],
)
def test_the_saved_file_gives_the_same_inputs(tmp_path, flags):
    first = inputs_for(flags)
    write_config(first, tmp_path)
    again = find_inputs(RunConfig(**read_settings(tmp_path / "config.toml")), Nodes())
    assert (again.recipe, again.options, request_of(again.config)) == (
        first.recipe,
        first.options,
        request_of(first.config),
    )


def test_a_runs_file_starts_it_again_and_follows_later_changes(tmp_path):
    folder = train(
        tmp_path, *TINY, "--batch", "4", "--kimg", "0.004", "--desc", "mine", "--mirror", "1", "--in-process"
    )
    train(tmp_path, "--resume", folder, "--kimg", "0.008", "--in-process")
    settings = tomlkit.parse((folder / "config.toml").read_text())
    assert (settings["kimg"], settings["desc"]) == (0.008, "mine") and not settings.keys() & {"gamma", "resume"}
    assert python("train.py", "--config", folder / "config.toml", "--in-process").returncode == 0
    assert last_digest(tmp_path / folder.name.replace("00000", "00001")) == last_digest(folder)
