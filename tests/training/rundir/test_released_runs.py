"""Run folders that earlier releases wrote, and where the first one's own continuations of them ended."""

import json
import zipfile

import numpy as np
import pytest
import safetensors.numpy

from tests.support import ROOT
from tests.support.commands import assert_same_networks, last_snapshot, manifest, python, statistics, train

FIXTURES = ROOT / "tests" / "fixtures"
CONTINUED = json.loads((FIXTURES / "runs-format-1-continued.json").read_text())


@pytest.mark.parametrize("name", CONTINUED)
def test_a_run_folder_continues_as_it_did_then(tmp_path, name):
    zipfile.ZipFile(FIXTURES / "runs-format-1.zip").extractall(tmp_path)
    folder, expected = tmp_path / "runs" / name, CONTINUED[name]
    assert last_snapshot(folder)["G_ema"].img_resolution in (8, 32)
    earlier_ticks = statistics(folder)
    train(folder.parent, "--resume", folder, *expected["flags"].split(), "--in-process")

    assert statistics(folder)[: len(earlier_ticks)] == earlier_ticks
    tensors = safetensors.numpy.load_file(max(folder.glob("*.safetensors")))
    for prefix, norm in expected["norms"].items():
        values = np.concatenate([tensor.ravel() for key, tensor in tensors.items() if key.startswith(prefix)])
        assert np.linalg.norm(values) == pytest.approx(norm, rel=1e-10), prefix
    assert manifest(folder)["snapshots"][-1]["step"] == expected["step"]


@pytest.mark.thorough
def test_a_run_from_before_the_fakes_had_shares_is_reproduced_on_its_own_plan_and_continues(tmp_path):
    zipfile.ZipFile(FIXTURES / "run-1c7dd6b.zip").extractall(tmp_path)
    folder = tmp_path / "runs/three-cards"
    its_last = (folder / "network-snapshot-000000.pkl").read_bytes()
    result = python("train.py", "--reproduce", folder, "--outdir", tmp_path / "again")
    assert "shares:" not in result.stdout and "Error" not in result.stderr, result.stdout + result.stderr
    assert "Reproduced: " in result.stdout or "This is rounding's doing" in result.stdout, result.stdout
    (again,) = (tmp_path / "again").iterdir()
    ranks = manifest(again)["plans"][0]["plan"]["ranks"]
    assert [[rank["batch"], *rank["fakes"].values()] for rank in ranks] == [[4, 4, 2, 4], [3, 3, 2, 3], [3, 3, 1, 3]]
    assert_same_networks(again, folder)  # The last bits depend on the processor.

    train(folder.parent, "--resume", folder, "--kimg", "0.08", "--rig", "p40,2xp100")
    train(again.parent, "--resume", again, "--kimg", "0.08", "--in-process")
    assert_same_networks(again, folder)
    assert (folder / "network-snapshot-000000.050.pkl").read_bytes() == its_last
