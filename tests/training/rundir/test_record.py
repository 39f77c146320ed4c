"""The typed record: nothing is lost when a file is read and written again, and damage stays within its entry."""

import json
import math
import zipfile

import pytest
import safetensors

from dnnlib.errors import InputError
from tests.support import ROOT
from tests.support import run_files as files
from tests.support.commands import manifest
from training.report.overview import overview_of
from training.rundir.checkpoint import checkpoint_at, write_checkpoint
from training.rundir.codec import decode, encode
from training.rundir.record import CheckpointDocument, history, read_manifest, write_manifest

FIXTURES = ROOT / "tests" / "fixtures"


@pytest.fixture
def released(tmp_path):
    """The three run folders that the two releases wrote."""
    for name in ("runs-format-1.zip", "run-1c7dd6b.zip"):
        zipfile.ZipFile(FIXTURES / name).extractall(tmp_path)
    folders = sorted((tmp_path / "runs").iterdir())
    assert len(folders) == 3
    return folders


def leaves(value, path=()):
    """Every value in a JSON document, with its path. NaN counts as equal to NaN, and 1 as equal to 1.0."""
    if value and isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {leaf for key, item in items for leaf in leaves(item, (*path, key))}
    return {(path, value if type(value) in (int, float) and abs(value) < math.inf else json.dumps(value))}


def stored_document(path):
    with safetensors.safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["stylegan2-hetero"])


def rewritten(folder, document):
    files.write_json(folder / "manifest.json", document)
    write_manifest(folder, read_manifest(folder))
    return manifest(folder)


def test_released_manifests_are_rewritten_with_every_key_and_value(released):
    for folder in released:
        before = manifest(folder)
        assert read_manifest(folder).problem is None
        assert leaves(before) <= leaves(rewritten(folder, before))
    assert manifest(released[-1]) == before  # The second release wrote every key that is written now.


def test_the_first_releases_plans_are_given_the_runs_dataset(released):
    (plan,) = read_manifest(released[0]).plans
    assert (plan.data.path, plan.data.mirror, plan.data.images) == ("/srv/project/shapes.zip", True, 12)


def test_released_checkpoints_are_rewritten_with_every_key_and_value(released, tmp_path):
    paths = [path for folder in released for path in folder.glob("*.safetensors")]
    (tmp_path / "again").mkdir()
    for path in [*paths, FIXTURES / "state-format-1.safetensors"]:
        saved = checkpoint_at(path)
        again = write_checkpoint(tmp_path / "again", saved.document, saved.arrays())
        assert leaves(stored_document(path)) <= leaves(stored_document(again))
        assert checkpoint_at(again).document == saved.document


def test_a_checkpoint_keeps_values_that_strict_json_cannot_hold(released):
    saved = checkpoint_at(next(released[-1].glob("*.safetensors")))
    document = json.loads(json.dumps(encode(saved.document)))
    document["options"] |= {"data": "/data/caf\udce9", "subset": 10**30}
    document["progress"] |= {"statistics": {"Loss": [3, math.nan, -math.inf]}, "unreadable": ["\udcff.png"]}
    path = write_checkpoint(released[-1], decode(document, CheckpointDocument), saved.arrays())
    again = encode(checkpoint_at(path).document)
    assert leaves(again) == leaves(document)
    assert type(again["progress"]["statistics"]["Loss"][0]) is int


def test_a_manifest_keeps_the_keys_of_a_later_release_at_any_depth(released):
    document = manifest(released[-1])
    (plan,) = document["plans"]
    document["parent"] = {"run": "/runs/caf\udce9", "step": 0, "kimg": 0, "file": None, "plans": [plan]}
    for part in (document["options"], document["parent"], document["snapshots"][0], plan, plan["plan"]["ranks"][1]):
        part["new"] = {"values": [math.inf, 2**70, '}, {"\udcff']}
    assert rewritten(released[-1], document) == document


@pytest.mark.parametrize("damage", [{"step": "one"}, {"kimg": math.nan}, {"kimg": math.inf}, {"step": 10**400}])
@pytest.mark.parametrize("key", ["plans", "snapshots"])
def test_a_damaged_entry_costs_no_other_and_is_written_back_in_its_place(released, key, damage):
    folder = released[-1]
    document = manifest(folder)
    whole = len(document[key])
    document[key].insert(0, document[key][0] | damage)
    assert leaves(rewritten(folder, document)) == leaves(document)
    assert len(getattr(read_manifest(folder), key)) == whole
    assert overview_of(folder).settings["batch"] == 10
    with pytest.raises(InputError, match=f'damaged in entry 1 of "{key}".*{next(iter(damage))}'):
        read_manifest(folder).check_intact()


def test_a_damaged_entry_goes_with_the_work_that_is_undone(released):
    folder = released[-1]
    document = manifest(folder)
    document["plans"] += [{"step": 2}, {"step": 4}]
    files.write_json(folder / "manifest.json", document)
    write_manifest(folder, history(folder, 3))
    assert [plan["step"] for plan in manifest(folder)["plans"]] == [0, 2]


def test_a_run_with_a_manifest_cut_anywhere_still_has_its_row(released):
    folder = released[-1]
    text = (folder / "manifest.json").read_text()
    for length in (0, 1, len(text) // 2, len(text) - 3):
        (folder / "manifest.json").write_text(text[:length])
        row = overview_of(folder)
        assert (row.state, row.kimg, row.settings["batch"]) == ("finished", 0.05, 10)
        assert "is not valid JSON" in read_manifest(folder).problem
