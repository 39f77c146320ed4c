"""Every array that was recorded from NVIDIA's implementation. See tests/reference/README.md."""

import copy
import functools
import json
from dataclasses import replace

import numpy as np
import pytest
import torch

import legacy
from tests.support import REFERENCE
from tests.support.backends import EVERY_WAY, relative_error, running
from tests.support.ranks import on_ranks, small_recipe
from training.augment.corruptions import filter_bank
from training.augment.geometry import LOWPASS
from training.augment.pipe import augment
from training.config.sizes import ImageShape
from training.data.labels import LabelTable
from training.draws import Draws
from training.engine.losses import Reals
from training.engine.schedule import consecutive
from training.engine.state import Networks
from training.engine.trainer import build_trainer
from training.networks.numerics import Numerics

WITH_GRADIENTS = ["rgb", "conditional", "clamped"]


@functools.cache
def snapshot_of(case):
    with (REFERENCE / f"{case}.pkl").open("rb") as file:
        return legacy.load_network_pkl(file)


def load(case, device):
    snapshot = snapshot_of(case)
    arrays = {name: torch.from_numpy(array).to(device) for name, array in np.load(REFERENCE / f"{case}.npz").items()}
    return Networks(*(copy.deepcopy(snapshot[name]).to(device) for name in ("G", "D", "G_ema"))), arrays


@pytest.mark.parametrize("way", EVERY_WAY)
@pytest.mark.parametrize("case", [*WITH_GRADIENTS, "stylegan3-repo"])
def test_the_networks_give_the_recorded_outputs(case, way):
    with running(way) as device:
        networks, arrays = load(case, device)
        G, z, c = networks.G_ema, arrays.pop("z"), arrays.pop("c")
        seed85 = torch.from_numpy(np.random.RandomState(85).randn(1, G.z_dim)).to(device)
        found = {
            "ws": G.mapping(z, c),
            "ws_psi07_cutoff3": G.mapping(z, c, truncation_psi=0.7, truncation_cutoff=3),
            "img_const": G(z, c, noise_mode="const", force_fp32=True),
            "img_none": G.synthesis(G.mapping(z, c), noise_mode="none", force_fp32=True),
            "img_seed85_psi07": G(
                seed85, c[:1] if G.c_dim else None, truncation_psi=0.7, noise_mode="const", force_fp32=True
            ),
            "logits": networks.D(arrays.pop("real"), c, force_fp32=True),
        }
    assert found.keys() == {name for name in arrays if not name.startswith(("grad/", "pl_noise"))}
    for name, value in found.items():
        assert relative_error(value, arrays[name]) < 1e-4, name


@pytest.mark.parametrize("way", EVERY_WAY)
@pytest.mark.parametrize("case", WITH_GRADIENTS)
def test_each_phase_gives_the_recorded_gradient(case, way, monkeypatch):
    with running(way) as device:
        check_gradients(case, device, [8], 8, monkeypatch)


@pytest.mark.parametrize(("shares", "micro_batch"), [([5, 2, 1], 8), ([3, 5], 1)])
@pytest.mark.parametrize("case", WITH_GRADIENTS)
def test_so_does_an_uneven_split(case, shares, micro_batch, monkeypatch):
    check_gradients(case, torch.device("cpu"), shares, micro_batch, monkeypatch)


def check_gradients(case, device, shares, micro_batch, monkeypatch):
    """Through the real step, with the recorded inputs in place of its random draws."""
    networks, arrays = load(case, device)
    planes = [buffer for name, buffer in networks.G.synthesis.named_buffers() if name.endswith("noise_const")]
    drawn = {"z": arrays["z"], "direction": arrays["pl_noise"]}
    drawn["noise"] = torch.cat([plane.flatten() for plane in planes]).expand(8, -1)
    monkeypatch.setattr(Draws, "normal", lambda self, name, *shape: drawn[name][list(self.samples)])
    monkeypatch.setattr(Draws, "host_integers", lambda self, name, limit: np.array(self.samples))
    recipe = replace(small_recipe(8), gamma=10, mixing=0, transforms=())
    labels = LabelTable(arrays["c"].cpu().numpy(), arrays["c"].shape[1])

    def work(process_group):
        ranks = {"process_group": process_group, "shares": shares, "micro_batch": micro_batch}
        shape, networks = ImageShape.square(3, 32), load(case, device)[0]
        trainer = build_trainer(recipe, shape, labels, device=device, numerics=Numerics(), start=networks, **ranks)
        state = trainer.state
        state.pl_mean.fill_(0.5)
        reals = Reals((arrays["real"][consecutive(shares)[process_group.rank]] + 1) * 127.5, np.arange(8))
        assert [phase.name for phase in trainer.phases] == ["Gmain", "Greg", "Dmain", "Dreg"]
        for phase in trainer.phases:
            gradient = trainer.compute_gradient(phase, reals)
            gradient.wait()
            prefix, parameters = f"grad/{phase.name}/", dict(getattr(state, phase.name[0]).named_parameters())
            assert {name.removeprefix(prefix) for name in arrays if name.startswith(prefix)} <= parameters.keys()
            expected = [
                arrays.get(prefix + name, torch.zeros_like(value)).flatten() for name, value in parameters.items()
            ]
            assert relative_error(gradient.values / phase.interval, torch.cat(expected)) < 1e-3, phase.name

    on_ranks(len(shares), work)


@pytest.mark.parametrize("way", EVERY_WAY)
def test_the_augmentations_give_the_recorded_images(way):
    arrays, cases = np.load(REFERENCE / "augment.npz"), json.loads((REFERENCE / "augment.json").read_text())
    assert {case["output"] for case in cases} == {name for name in arrays if name.startswith("output/")}
    with running(way) as device:
        for case in cases:
            parameters = {name: np.array(value, float).reshape(1, -1) for name, value in case["parameters"].items()}
            images = torch.from_numpy(arrays[case["input"]]).to(device)
            found = augment(images, lambda _, given=parameters: given, Draws(0, 0, "", (0,), device, images.dtype))
            assert relative_error(found, arrays[case["output"]]) < 1e-4, case


def test_the_filters_are_the_recorded_ones():
    arrays = np.load(REFERENCE / "augment.npz")
    assert relative_error(np.array(LOWPASS), arrays["lowpass"]) < 1e-7
    assert relative_error(filter_bank(), arrays["bands"]) < 1e-7


def test_the_networks_take_the_keywords_of_programs_written_for_nvidias():
    with (REFERENCE / "rgb.pkl").open("rb") as file:
        snapshot = legacy.load_network_pkl(file)
    G, z = snapshot["G"], torch.ones(1, snapshot["G"].z_dim)
    ws = G.mapping(z, None, skip_w_avg_update=True, update_emas=False)
    image = G.synthesis(ws, noise_mode="const", fused_modconv=False, update_emas=False)
    assert torch.equal(image, G(z, None, noise_mode="const"))
    assert torch.equal(snapshot["D"](image, None, update_emas=False), snapshot["D"](image, None))
