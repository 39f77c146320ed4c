"""legacy.py --only, and what becomes of the files that it writes."""

import io
import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch

import legacy
from tests.support import REFERENCE, ROOT
from tests.support.commands import assert_refused, inputs_for, python, write_images
from tests.support.drawn import CONDITIONAL, RGB, generator
from tests.support.executing_reader import _reconstruct_persistent_obj
from tests.support.run_files import add_score, snapshot_name
from training.snapshots.reader import load_file
from training.snapshots.transfer import starting_networks
from training.snapshots.writer import write_snapshot

SOURCES = ["rgb.pkl", "stylegan3-repo.pkl", "tf-ada-conditional.pkl", "tf-wide.pkl", "rosinality.pt"]


@pytest.fixture
def only(run):
    def convert(source, dest="small.pkl", key="G_ema", flags=()):
        result = run("legacy", "--source", source, "--dest", dest, "--only", key, *flags)
        assert result.returncode == 0, result.stderr
        return Path(dest)

    return convert


def drawn(G):
    z = torch.randn(2, G.z_dim, generator=torch.Generator().manual_seed(0))
    return G(z, torch.eye(G.c_dim)[:2] if G.c_dim else None, truncation_psi=0.7, noise_mode="const")


@pytest.mark.parametrize("dest", ["small.pkl", "small.safetensors"])
@pytest.mark.parametrize("source", SOURCES)
def test_the_generator_of_any_source_draws_the_same_bits(only, source, dest):
    small = load_file(only(REFERENCE / source, dest))
    assert torch.equal(drawn(small["G_ema"]), drawn(generator(REFERENCE / source)))
    assert small.get("D") is small["augment_pipe"] is small["training_set_kwargs"] is None


def test_rosinalitys_format_gets_only_the_generator_and_its_mean(only):
    saved, source = torch.load(only(REFERENCE / "rosinality.pt", "small.pt")), REFERENCE / "rosinality.pt"
    assert saved.keys() == {"g_ema", "latent_avg"}
    assert torch.equal(drawn(generator("small.pt")), drawn(generator(source)))


@pytest.mark.parametrize("dest", ["again.pkl", "again.safetensors"])
@pytest.mark.parametrize(
    "command", ["legacy --source", "legacy --force-fp16 1 --source", "blend --network small.pkl --network"]
)
def test_the_weights_are_stored_once_even_after_another_export(run, only, command, dest):
    weight = generator(RGB).synthesis.b8.conv1.weight.numpy().tobytes()
    assert only(RGB).read_bytes().count(weight) == 1
    result = run(*command.split(), "small.pkl", "--dest", dest)
    assert (result.returncode, result.stderr) == (0, "") and "no discriminator" in result.stdout
    assert Path(dest).read_bytes().count(weight) == 1


def test_a_reader_that_executes_snapshots_opens_copies_and_rebuilds_it(only, tmp_path):
    G = generator(CONDITIONAL)
    z, c = torch.randn(2, G.z_dim), torch.eye(G.c_dim)[:2]
    torch.save({"z": z, "c": c, "real": None}, "inputs.pt")
    result = python("-I", ROOT / "tests/support/executing_reader.py", only(CONDITIONAL), "inputs.pt", ".", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    for outputs in torch.load("outputs.pt").values():
        torch.testing.assert_close(outputs["img_const"], G(z, c, noise_mode="const"), rtol=0, atol=1e-4)
    for name in ("again.pkl", "rebuilt.pkl"):
        back = load_file(Path(name))
        assert back["D"] is None and torch.equal(drawn(back["G_ema"]), drawn(G))


def test_in_that_reader_the_discriminator_has_nothing_to_copy_and_says_so_when_called(only):
    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            is_ours = module == "torch_utils.persistence"
            return _reconstruct_persistent_obj if is_ours else super().find_class(module, name)

    D = Reader(io.BytesIO(only(RGB).read_bytes())).load()["D"]
    assert not D.state_dict()
    with pytest.raises(RuntimeError, match="holds only a generator"):
        D(torch.zeros(1, 3, 32, 32), None)


@pytest.mark.parametrize("load", [pickle.load, legacy.load_network_pkl])
def test_a_program_finds_every_key_of_a_snapshot(only, load, caplog):
    with only(RGB).open("rb") as file:
        small = load(file)
    G = small["G_ema"]
    assert small == {"G": G, "D": None, "G_ema": G, "augment_pipe": None, "training_set_kwargs": None}
    assert torch.equal(drawn(G), drawn(generator(RGB))) and not caplog.records


@pytest.mark.parametrize("dest", ["small.pkl", "small.safetensors"])
def test_of_the_dataset_only_the_class_names_stay(run, only, tmp_path, dest):
    contents = load_file(CONDITIONAL)
    names = [f"breed{n}" for n in range(contents["G_ema"].c_dim)]
    data = write_images(tmp_path / "alice", range(len(names)))
    listing = {"labels": [[f"{n:03}.png", n] for n in range(len(names))], "class_names": names}
    (data / "dataset.json").write_text(json.dumps(listing))
    write_snapshot(tmp_path / "full.pkl", contents | {"training_set_kwargs": {"path": str(data), "max_size": 5}})
    written = only("full.pkl", dest).read_bytes()
    assert not any(part in written for part in (b"alice", b"max_size", bytes(tmp_path), bytes(ROOT)))
    run("generate", "--network", "full.pkl", "--seeds", 1, "--class", "breed2", "--outdir", "full")
    shutil.rmtree(data)
    run("generate", "--network", dest, "--seeds", 1, "--class", "breed2", "--outdir", "small")
    (ours,), (theirs,) = Path("small").iterdir(), Path("full").iterdir()
    assert ours.read_bytes() == theirs.read_bytes()


def test_the_unaveraged_generator_of_a_runs_best_snapshot_is_the_one_that_tools_draw_with(only, tmp_path):
    (folder := tmp_path / "run").mkdir()
    contents, other = load_file(RGB), generator(REFERENCE / "tf-wide.pkl")
    write_snapshot(folder / snapshot_name(4), contents | {"G": other})
    write_snapshot(folder / snapshot_name(8), contents)
    for kimg, score in ((4, 10.0), (8, 20.0)):
        add_score(folder, "fid50k_full", kimg, {"fid50k_full": score})
    assert torch.equal(drawn(generator(only("run@best", key="G"))), drawn(other))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--only D --dest b.pkl", "expected G_ema"),
        ("--only G --only G_ema --dest b.pkl", "takes one value"),
        ("--only G --dest b.pkl", "only generator is G_ema"),
        ("--only G_ema --dest ./a.pkl", "the source itself"),
    ],
)
def test_a_refusal_changes_nothing(run, tmp_path, flags, words):
    write_snapshot(tmp_path / "a.pkl", {"G_ema": generator(RGB)})
    before = Path("a.pkl").read_bytes()
    assert_refused(run("legacy", "--source", "a.pkl", *flags.split()), words)
    assert os.listdir() == ["a.pkl"] and Path("a.pkl").read_bytes() == before


@pytest.mark.parametrize("freezed", [0, 2])
def test_a_transfer_takes_the_generator_and_says_that_the_discriminator_is_new(only, freezed):
    small = only(RGB).absolute()
    inputs = inputs_for(f"--resume {small} --resolution 32 --batch 4 --freezed {freezed} --dry-run")
    networks, notes = starting_networks(inputs.recipe, inputs.dataset, small)
    assert notes[0] == "Warning: the snapshot has no discriminator, so that starts afresh."
    assert ["random weights" in note for note in notes[1:]] == [True] * bool(freezed)
    for G in (networks.G, networks.G_ema):
        torch.testing.assert_close(G.state_dict(), generator(RGB).state_dict(), rtol=0, atol=0)
