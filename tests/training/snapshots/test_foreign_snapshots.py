"""Snapshots from the TensorFlow releases and from rosinality's trainer, against those programs' own outputs."""

import argparse
import io
import json
import pickle

import numpy as np
import pytest
import torch
from PIL import Image

import legacy
from dnnlib.errors import InputError
from tests.support import REFERENCE, ROOT
from tests.support.commands import inputs_for, python, train, write_images
from training.data.dataset import SAMPLE
from training.engine.losses import Reals
from training.engine.trainer import build_trainer
from training.inference.convert import save_as
from training.networks.numerics import Numerics
from training.snapshots.reader import load_file
from training.snapshots.transfer import starting_networks
from training.snapshots.writer import write_snapshot

TENSORFLOW = ["config-f", "ada-conditional", "Gorig-Dorig", "Gresnet-Dskip", "wide", "tall"]
FILES = [*(f"tf-{name}.pkl" for name in TENSORFLOW), "rosinality.pt", "rosinality-old.pt"]


def recorded(name):
    with np.load((REFERENCE / name).with_suffix(".npz")) as arrays:
        return {key: torch.from_numpy(value) for key, value in arrays.items()}


def assert_gives(snapshot, expected):
    G, z, c = snapshot["G_ema"], expected["z"], expected.get("c")
    seeded = torch.from_numpy(np.random.RandomState(85).randn(1, G.z_dim))
    ways = {
        "ws": lambda: G.mapping(z, c),
        "ws_psi07_cutoff3": lambda: G.mapping(z, c, 0.7, 3),
        "img_const": lambda: G(z, c, noise_mode="const"),
        "img_none": lambda: G(z, c, noise_mode="none"),
        "img_const_G": lambda: snapshot["G"](z, c, noise_mode="const"),
        "img_seed85_psi07": lambda: G(seeded, None if c is None else c[:1], 0.7, noise_mode="const"),
        "logits": lambda: torch.cat(
            [snapshot["D"](expected["real"][at : at + 4], None if c is None else c[at : at + 4]) for at in (0, 4)]
        ),
    }
    for key in expected.keys() - {"z", "c", "real"}:
        torch.testing.assert_close(ways[key](), expected[key], rtol=0, atol=1e-4 * expected[key].abs().max())


@pytest.mark.parametrize("name", FILES)
def test_a_file_gives_its_recorded_outputs_by_the_kernels_by_its_modules_and_once_rewritten(name, tmp_path):
    snapshot, expected = load_file(REFERENCE / name), recorded(name)
    assert_gives(snapshot, expected)
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert_gives(snapshot, expected)
    write_snapshot(tmp_path / "again.pkl", snapshot)
    assert_gives(load_file(tmp_path / "again.pkl"), expected)
    assert_gives(legacy.load_network_pkl(io.BytesIO(pickle.dumps(snapshot))), expected)


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_taken_over_whole_and_trains_on(name, tmp_path):
    snapshot = load_file(REFERENCE / name)
    G = snapshot["G_ema"]
    flags = f"--resume {REFERENCE / name} --resolution {G.image_shape.size} --batch 4 --dry-run --aug fixed --p 0.5"
    if G.c_dim:
        data = write_images(tmp_path / "data", range(8))
        (data / "dataset.json").write_text(json.dumps({"labels": [[f"{n:03}.png", n % 5] for n in range(8)]}))
        Image.new("RGB", (8, 8), "red").save(data / "000.png")
        flags += f" --data {data} --cond 1"
    inputs = inputs_for(flags)
    networks, notes = starting_networks(inputs.recipe, inputs.dataset, REFERENCE / name)
    assert notes == ["Warning: the snapshot has no discriminator, so that starts afresh."] * ("D" not in snapshot)
    torch.testing.assert_close(networks.G_ema.state_dict(), G.state_dict(), rtol=0, atol=0)
    before = {key: value.clone() for key, value in [*networks.G.named_parameters(), *networks.D.named_parameters("D")]}

    dataset = inputs.dataset
    trainer = build_trainer(
        inputs.recipe, dataset.shape, dataset.labels, device=torch.device("cpu"), numerics=Numerics(), start=networks
    )
    for _ in range(2):
        trainer.step(Reals(torch.from_numpy(dataset.read(range(4))), np.arange(4)))
    trainer.flush()
    assert all(finite for _, finite in trainer.take_finite_flags())
    after = dict([*networks.G.named_parameters(), *networks.D.named_parameters("D")])
    assert [key for key in before if torch.equal(before[key], after[key])] == []


@pytest.mark.thorough
def test_the_commands_take_a_tensorflow_file(tmp_path):
    source = REFERENCE / "tf-tall.pkl"
    flags = "--resolution 12x20 --subset 8 --batch 4 --kimg 0.008 --metrics none".split()
    run = train(tmp_path / "runs", "--resume", source, "--data", SAMPLE, *flags, "--in-process")
    result = python("generate.py", "--network", run, "--seeds", "1", "--outdir", tmp_path)
    assert result.returncode == 0 and (tmp_path / "seed0001.png").exists(), result.stderr


def test_rosinalitys_file_is_written_back_as_it_was(tmp_path):
    save_as(tmp_path / "back.pt", load_file(REFERENCE / "rosinality.pt"))
    with torch.serialization.safe_globals([argparse.Namespace]):
        original, back = (torch.load(path) for path in (REFERENCE / "rosinality.pt", tmp_path / "back.pt"))
    assert back.keys() == {"g", "d", "g_ema", "latent_avg"}
    for key, value in back.items():
        torch.testing.assert_close(value, dict(original[key]) if key != "latent_avg" else original[key], rtol=0, atol=0)


def test_a_round_trip_through_that_format_keeps_the_images(tmp_path, caplog):
    save_as(tmp_path / "g.pt", load_file(REFERENCE / "tf-config-f.pkl"))
    assert_gives(load_file(tmp_path / "g.pt"), recorded("tf-config-f"))
    assert "other widths" in caplog.text and "no clamp" not in caplog.text
    save_as(tmp_path / "g.pt", load_file(REFERENCE / "clamped.pkl"))
    assert "no clamp" in caplog.text
    for name, cause in [("tf-wide", "squares"), ("tf-ada-conditional", "labels"), ("tf-Gorig-Dorig", "'orig'")]:
        with pytest.raises(InputError, match=f"has no place for .*{cause}"):
            save_as(tmp_path / "not.pt", load_file(REFERENCE / f"{name}.pkl"))
    assert not (tmp_path / "not.pt").exists()


@pytest.mark.thorough
@pytest.mark.parametrize("name", ["tf-ada-conditional.pkl", pytest.param("tf-wide.pkl", marks=pytest.mark.exhaustive)])
def test_onnx_draws_the_same_at_any_batch(tmp_path, name):
    onnxruntime = pytest.importorskip("onnxruntime")
    save_as(tmp_path / "g.onnx", snapshot := load_file(REFERENCE / name))
    assert not any(path in (tmp_path / "g.onnx").read_bytes() for path in (b"site-packages", bytes(ROOT)))
    G, session = snapshot["G_ema"], onnxruntime.InferenceSession(tmp_path / "g.onnx")
    for batch, psi in [(1, [1.0]), (5, [0.7]), (3, [0.2, 1, 1.5])]:
        inputs = {"z": torch.randn(batch, G.z_dim), "psi": torch.tensor(psi)}
        inputs |= {"c": torch.eye(G.c_dim)[:batch]} if G.c_dim else {}
        (image,) = session.run(["image"], {key: value.numpy() for key, value in inputs.items()})
        expected = G(inputs["z"], inputs.get("c"), inputs["psi"][:, None], noise_mode="const")
        torch.testing.assert_close(torch.from_numpy(image), expected, rtol=0, atol=1e-4 * expected.abs().max())


class Network:
    __module__ = "dnnlib.tflib.network"


def edited(change, name="tf-config-f"):
    """That file, after `change` has had the states of G and D. If it returns True, G_ema alone."""

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            return Network if name == "Network" else super().find_class(module, name)

    class Writer(pickle._Pickler):
        def save_global(self, value, name=None):
            if value is not Network:
                return super().save_global(value, name)
            self.write(b"cdnnlib.tflib.network\nNetwork\n")

    G, D, G_ema = Reader(io.BytesIO((REFERENCE / f"{name}.pkl").read_bytes())).load()
    networks = G_ema if change(vars(G), vars(D)) is True else (G, D, G_ema)
    Writer(file := io.BytesIO(), 4).dump(networks)
    return io.BytesIO(file.getvalue())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda G, D: G.update(version=3), "version 3, from StyleGAN 1"),
        (lambda G, D: G["static_kwargs"].update(use_attention=True), "not supported: use_attention"),
        (lambda G, D: G["static_kwargs"].update(nonlinearity="relu"), "nonlinearity is not lrelu"),
        (lambda G, D: G["static_kwargs"].update(resample_kernel=[1, 2, 1]), "resample_kernel"),
        (lambda G, D: G["variables"].append(("ToRGB_lod1/weight", np.ones(1))), "configs a to d: ToRGB_lod1"),
        (lambda G, D: G["variables"].pop(), "differs in mapping.w_avg"),
        (lambda G, D: G["variables"].append(("dlatent_avg", np.array([print]))), "not of plain numbers"),
    ],
)
def test_what_is_not_stylegan2_is_refused_by_name(change, message):
    with pytest.raises(InputError, match=message):
        legacy.load_network_pkl(edited(change))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda G, D: D["static_kwargs"].update(resample_kernel=[1, 2, 1]), "resample_kernel"),
        (lambda G, D: D["static_kwargs"].update(mbstd_num_features=2), "mbstd_num_features"),
        (lambda G, D: D["variables"].append(("4x4/Conv/u", np.ones(1))), "not supported: 4x4/Conv/u"),
        (lambda G, D: D["variables"].pop(), "differs in b4.out.bias"),
        (lambda G, D: D["variables"].append(("Output/bias", np.array([print]))), "not of plain numbers"),
    ],
)
def test_a_discriminator_of_another_kind_is_left_out_by_name(change, message, caplog):
    snapshot, expected = legacy.load_network_pkl(edited(change)), recorded("tf-config-f")
    assert "D" not in snapshot and "'D' of the snapshot is left out" in caplog.text and message in caplog.text
    assert_gives(snapshot, {key: value for key, value in expected.items() if key != "logits"})


@pytest.mark.parametrize(("name", "height", "width"), [("tf-config-f", 16, 16), ("tf-tall", 20, 12)])
def test_settings_that_repeat_the_size_change_nothing(name, height, width):
    def restate(*networks):
        for settings in (network["static_kwargs"] for network in networks):
            for side in ("min_h", "min_w"):
                settings.pop(side, None)
            settings.update(resolution_h=height, resolution_w=width, fmap_min=1, dtype="float32")

    assert_gives(legacy.load_network_pkl(edited(restate, name)), recorded(name))


def test_a_lone_generator_opens():
    snapshot = legacy.load_network_pkl(edited(lambda G, D: True))
    assert "D" not in snapshot and snapshot["G_ema"].img_resolution == 16


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.update({"iwt.ll": torch.ones(1)}), "SWAGAN"),
        (lambda state: state["convs.0.conv.blur.kernel"].fill_(1), "differ in convs.0.conv.blur.kernel"),
        (lambda state: state.pop("conv1.activate.bias"), "differ in conv1.activate.bias"),
        (lambda state: state.update(code=argparse.ArgumentParser), "argparse.ArgumentParser, which"),
    ],
)
def test_a_changed_checkpoint_is_refused_by_name(change, message):
    saved = torch.load(REFERENCE / "rosinality-old.pt")
    change(saved["g_ema"])
    torch.save(saved, file := io.BytesIO())
    with pytest.raises(InputError, match=message):
        legacy.load_network_pkl(io.BytesIO(file.getvalue()))
