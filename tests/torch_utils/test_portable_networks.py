"""The definition of the networks that our snapshots carry."""

import ast
import inspect
import io
import pickle
import sys
import types

import numpy as np
import pytest
import torch

import legacy
from tests.support import REFERENCE, ROOT
from tests.support.backends import relative_error
from tests.support.commands import python
from torch_utils.snapshots import portable_networks
from training.snapshots.writer import write_snapshot


def load(path, **options):
    with path.open("rb") as file:
        return legacy.load_network_pkl(file, **options)


def recorded(case):
    return {name: torch.from_numpy(array) for name, array in np.load(REFERENCE / f"{case}.npz").items()}


@pytest.fixture
def portable(tmp_path):
    """A reference case, written by us and opened as the classes in the file."""

    def rebuild(record):
        module = object.__new__(getattr(portable_networks, record["class_name"]))
        module.__setstate__(record["state"])
        return module

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            return rebuild if module == "torch_utils.persistence" else super().find_class(module, name)

    def open_case(case, **options):
        write_snapshot(tmp_path / "ours.pkl", load(REFERENCE / f"{case}.pkl", **options))
        return types.SimpleNamespace(**Reader(io.BytesIO((tmp_path / "ours.pkl").read_bytes())).load())

    return open_case


def test_a_process_with_only_torch_opens_copies_rebuilds_and_pickles_our_snapshot(tmp_path):
    original, arrays = load(REFERENCE / "conditional.pkl"), recorded("conditional")
    write_snapshot(tmp_path / "ours.pkl", original)
    torch.save({name: arrays[name] for name in ("z", "c", "real")}, tmp_path / "inputs.pt")
    result = python("-I", ROOT / "tests/support/executing_reader.py", "ours.pkl", "inputs.pt", ".", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    ways = torch.load(tmp_path / "outputs.pt")
    assert len(ways) == 4
    for way, outputs in ways.items():
        for name, value in outputs.items():
            assert relative_error(value, arrays[name]) < 1e-4, (way, name)
    for name in ("again.pkl", "rebuilt.pkl"):
        back = load(tmp_path / name)
        for key in ("G", "D", "G_ema", "augment_pipe"):
            torch.testing.assert_close(back[key].state_dict(), original[key].state_dict(), rtol=0, atol=0)
        assert back["augment_pipe"].transforms == original["augment_pipe"].transforms
    assert back["G"].init_kwargs == original["G"].init_kwargs | {"num_fp16_res": 1}


@pytest.mark.parametrize("case", ["rgb", "clamped", "stylegan3-repo"])
def test_it_gives_the_recorded_outputs(portable, case):
    networks, arrays = portable(case), recorded(case)
    assert relative_error(networks.G_ema(arrays["z"], None, noise_mode="const"), arrays["img_const"]) < 1e-4
    assert relative_error(networks.D(arrays["real"], None), arrays["logits"]) < 1e-4


@pytest.mark.parametrize("count", [1, 3, 7])
def test_it_groups_any_batch_as_the_trained_discriminator_does(portable, count):
    real = recorded("rgb")["real"][:count]
    assert relative_error(portable("rgb").D(real), load(REFERENCE / "rgb.pkl")["D"](real)) < 1e-5


def test_its_16_bit_blocks_survive_styles_that_would_overflow(portable, monkeypatch):
    networks, arrays = portable("rgb", force_fp16=True), recorded("rgb")
    networks.G.synthesis.b32.conv0.affine.bias.mul_(1e6)
    expected = networks.G(arrays["z"], noise_mode="const")
    monkeypatch.setattr(
        portable_networks, "_working_type", lambda weight, half: torch.float16 if half else weight.dtype
    )
    assert 1e-5 < relative_error(networks.G(arrays["z"], noise_mode="const"), expected) < 5e-3
    assert torch.equal(networks.G(arrays["z"], noise_mode="const", force_fp32=True), expected)
    assert 0 < relative_error(networks.D(arrays["real"]), arrays["logits"]) < 1e-2


def test_programs_can_optimise_its_noise_and_move_its_mean(portable):
    G, arrays = portable("rgb").G, recorded("rgb")
    planes = [plane.requires_grad_() for name, plane in G.synthesis.named_buffers() if "noise_const" in name]
    G.synthesis(arrays["ws"], noise_mode="const").square().sum().backward()
    assert len(planes) == 7 and all(plane.grad.abs().max() > 0 for plane in planes)
    assert not torch.equal(G.synthesis(arrays["ws"]), G.synthesis(arrays["ws"]))
    before = G.mapping.w_avg.clone()
    w = G.mapping(arrays["z"], update_emas=True)[:, 0]
    torch.testing.assert_close(G.mapping.w_avg, 0.995 * before + 0.005 * w.mean(0))


def test_it_is_python_3_7_and_imports_no_library_but_torch():
    nodes = list(ast.walk(ast.parse(inspect.getsource(portable_networks), feature_version=(3, 7))))
    names = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    names += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    assert {name.partition(".")[0] for name in names} - sys.stdlib_module_names == {"torch"}
