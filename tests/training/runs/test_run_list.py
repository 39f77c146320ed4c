"""`python -m training.runs`, and --wandb."""

import json
import sys

import pytest

from dnnlib.errors import InputError
from tests.support import run_files as files
from tests.support.commands import SPECK, assert_refused, inputs_for, python, train, write_images
from training.rundir.folder import RunFolder, run_state

ODD = "\x1b[2J<b>\n\udcff"


def runs(*arguments):
    return python("-m", "training.runs", *arguments)


def test_a_list_has_each_runs_state_progress_best_score_and_what_sets_it_apart(tmp_path):
    first = files.write_run(tmp_path / "a", gamma=1)
    files.add_score(first, "fid50k_full", 4, {"fid50k_full": 12.5})
    files.add_score(first, "fid50k_full", 8, {"fid50k_full": 20})
    files.write_run(tmp_path / ODD, {"desc": ODD, "resume_kimg": 0.0}, gamma=10)
    (files.write_run(tmp_path / "damaged") / "manifest.json").write_text("[")
    (tmp_path / "notes").mkdir()
    with RunFolder() as folder:
        folder.take(first, None)
        folder.record("running")
        table, document = runs("list", tmp_path).stdout, json.loads(runs("list", tmp_path, "--json").stdout)
    title, head, _, odd, row, damaged = table.splitlines()
    assert title.startswith("3 runs in") and head.split()[4:] == ["Best", "fid50k_full", "--desc", "--gamma"]
    assert row.split() == ["a", "running", "12.0", "50.00", "12.5", "-", "1"] and "unknown" in damaged
    assert odd.count("\\x1b[2J<b>\\n\\udcff") == 2 and "\x1b" not in table
    assert [run["differences"]["gamma"] for run in document] == [10, 1, None] and document[0]["name"] == ODD
    assert document[1]["best"] == {"fid50k_full": {"score": 12.5, "snapshot": "network-snapshot-000004.pkl"}}
    assert run_state(first).name == "died"


def test_a_command_that_is_refused_leaves_the_state_as_it_was(tmp_path):
    with RunFolder() as folder:
        folder.take(tmp_path, None)
        folder.record("failed", "It diverged.\nA traceback")
    with RunFolder() as folder:
        folder.take(tmp_path, None)
        assert run_state(tmp_path).name == "starting"
    assert run_state(tmp_path) == ("failed", "It diverged.")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("list {}/missing", "no such folder"),
        ("compare tests/support", "is no run folder"),
        ("compare {}", "16 runs at most"),
        ("compare {0}/0 --out {0}/0/manifest.json", ".html"),
    ],
)
def test_a_mistake_gets_one_message(tmp_path, arguments, words):
    for number in range(17):
        files.write_run(tmp_path / str(number))
    assert_refused(runs(*arguments.format(tmp_path).split()), words)


@pytest.mark.thorough
def test_weights_and_biases_gets_every_tick_of_a_continued_run_in_one_run_of_its_own(tmp_path):
    from wandb.proto.wandb_internal_pb2 import Record

    env = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HOME": str(tmp_path)}
    flags = (
        "--data",
        write_images(tmp_path / "images", range(8)),
        *SPECK,
        "--tick",
        "0.004",
        "--name",
        "run",
        "--in-process",
    )
    train(tmp_path / "runs", *flags, "--kimg", "0.008", "--wandb", "faces", env=env, fresh=True)
    folder = train(tmp_path / "runs", *flags, "--kimg", "0.012", env=env, fresh=True)
    logs = sorted(folder.glob("wandb/offline-run-*/*.wandb"))
    assert len(logs) == 2 and logs[0].name == logs[1].name

    records = []
    for log in logs:  # LevelDB's log format. These are smaller than its first block.
        data = log.read_bytes()[7:]
        while data:
            length = int.from_bytes(data[4:6], "little")
            records.append(Record.FromString(data[7 : 7 + length]))
            data = data[7 + length :]
    assert {(each.run.project, each.run.display_name) for each in records if each.HasField("run")} == {("faces", "run")}
    rows = [{"/".join(item.nested_key) or item.key: item.value_json for item in each.history.item} for each in records]
    assert [float(row["Progress/kimg"]) for row in rows if "Loss/G/loss" in row] == [0.004, 0.008, 0.012]
    assert len(list(folder.glob("wandb/offline-run-*/files/media/images/*.png"))) == 3


def test_without_its_library_wandb_is_refused_with_the_cure(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match="pip install wandb"):
        inputs_for("--wandb faces")
    assert inputs_for("--wandb none").options["wandb"] == "none"
