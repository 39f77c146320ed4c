"""The files that legacy.py and blend.py write, today and in earlier releases."""

import io
import json
import zipfile

import numpy as np
import pytest
import torch

import legacy
from dnnlib.errors import InputError
from tests.support import REFERENCE, ROOT
from tests.support.commands import assert_refused, inputs_for, write_images
from tests.support.drawn import pixels
from training.data.dataset import SAMPLE
from training.inference.convert import save_as
from training.runs.datasets import trained_on
from training.snapshots.reader import load_file
from training.snapshots.writer import write_snapshot


@pytest.fixture
def earlier(tmp_path):
    """Unpacks what legacy.py of commit 1c7dd6b exported, with the pictures that its generate.py drew."""
    zipfile.ZipFile(ROOT / "tests/fixtures/exports-1c7dd6b.zip").extractall(tmp_path)


@pytest.mark.parametrize(
    ("name", "flags", "picture"),
    [
        ("pets.pkl", "--class dog", "pets.png"),
        ("pets.safetensors", "--class dog", "pets.png"),
        ("plain.pt", "", "plain.png"),
    ],
)
def test_an_export_of_an_earlier_release_draws_the_recorded_picture(run, earlier, tmp_path, name, flags, picture):
    result = run("generate", *f"--network {name} --seeds 1 --trunc 0.7 --outdir out {flags}".split())
    assert (result.returncode, result.stderr) == (0, "")
    (drawn,) = (tmp_path / "out").iterdir()
    assert np.abs(pixels(drawn) - pixels(picture)).max() <= 1


@pytest.mark.parametrize(
    "source", ["pets.pkl", REFERENCE / "tf-wide.pkl", REFERENCE / "rosinality-old.pt"], ids=["ours", "wide", "lone"]
)
def test_safetensors_give_back_all_that_was_exported(earlier, tmp_path, source):
    before = load_file(tmp_path / source)
    save_as(tmp_path / "a.safetensors", before)
    after = load_file(tmp_path / "a.safetensors")
    assert after.keys() == before.keys() and after.get("labels") == before.get("labels")
    for key, network in before.items():
        if isinstance(network, torch.nn.Module):
            assert after[key].init_kwargs == network.init_kwargs
            torch.testing.assert_close(after[key].state_dict(), network.state_dict(), rtol=0, atol=0)


def test_safetensors_are_transferred_from_and_a_checkpoint_is_told_apart(run, earlier):
    inputs = inputs_for("--resume pets.safetensors --resolution 16 --batch 4 --dry-run")
    assert (inputs.recipe.channel_max, inputs.recipe.mapping_rate) == (4, 0.1)
    checkpoint = ROOT / "tests/fixtures/state-format-1.safetensors"
    assert_refused(run("legacy", "--source", checkpoint, "--dest", "a.pkl"), "a run's checkpoint")


@pytest.mark.parametrize("dest", ["a.pkl", "a.safetensors"])
@pytest.mark.parametrize("command", ["legacy --source", "blend --network pets.pkl --network"])
def test_an_export_holds_no_path_and_keeps_the_datasets_other_settings(run, earlier, tmp_path, command, dest):
    contents = load_file(tmp_path / "pets.pkl")
    options = contents["training_set_kwargs"]
    assert options["path"] == "/home/alice/pets.zip"
    write_snapshot(tmp_path / "fork.pkl", contents | {"training_set_kwargs": options | {"cache": "C:/Users/alice"}})
    assert run(*command.split(), "fork.pkl", "--dest", dest).returncode == 0
    assert not any(part in (tmp_path / dest).read_bytes() for part in (b"alice", bytes(tmp_path), bytes(ROOT)))
    assert load_file(tmp_path / dest)["training_set_kwargs"] == {key: options[key] for key in options.keys() - {"path"}}


def test_an_export_still_finds_the_bundled_sample(earlier, tmp_path):
    save_as(tmp_path / "a.pkl", load_file(tmp_path / "pets.pkl") | {"training_set_kwargs": {"path": str(SAMPLE)}})
    assert bytes(ROOT) not in (tmp_path / "a.pkl").read_bytes()
    assert trained_on(tmp_path / "a.pkl", load_file(tmp_path / "a.pkl")["training_set_kwargs"]) == SAMPLE


def test_an_export_keeps_what_only_the_dataset_knew_of_the_labels(earlier, tmp_path):
    data = write_images(tmp_path / "data", range(2))
    (data / "dataset.json").write_text(json.dumps({"labels": [[f"{n:03}.png", [0.5, n, 2]] for n in range(2)]}))
    G = load_file(tmp_path / "pets.pkl")["G_ema"]
    save_as(tmp_path / "a.pkl", {"G_ema": G, "training_set_kwargs": {"path": str(data)}})
    assert load_file(tmp_path / "a.pkl")["labels"]["vectors"]


def with_header(data, change, length=0):
    end = 8 + int.from_bytes(data[:8], "little")
    change(header := json.loads(data[8:end]))
    text = json.dumps(header, separators=(",", ":")).encode().ljust(length)
    return io.BytesIO(len(text).to_bytes(8, "little") + text + data[end:])


def test_safetensors_open_even_if_their_length_reads_like_a_web_page(earlier, tmp_path):
    file = with_header((tmp_path / "pets.safetensors").read_bytes(), len, int.from_bytes(b" <", "little"))
    assert file.getvalue().startswith(b" <") and legacy.load_network_pkl(file)["G_ema"].c_dim == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda header: header["__metadata__"].update(D='{"conv_clamp": -1}'), "impossible options"),
        (lambda header: header["G.mapping.w_avg"].update(shape=[1 << 40]), "cut short or damaged"),
        (lambda header: header.update({"G_ema.extra": header.pop("G_ema.mapping.w_avg")}), "differs in extra"),
        (lambda header: header.update(dict.fromkeys(map(str, range(200_000)), 0)), "far more tensors"),
        (lambda header: header.pop("__metadata__"), "another program's"),
    ],
)
def test_damaged_safetensors_are_refused_with_the_reason(earlier, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        legacy.load_network_pkl(with_header((tmp_path / "pets.safetensors").read_bytes(), change))


def test_a_huge_header_is_refused_unread():
    with pytest.raises(InputError, match="over the limit of 32 MiB"):
        legacy.load_network_pkl(io.BytesIO((1 << 31).to_bytes(8, "little") + b'{"'))
