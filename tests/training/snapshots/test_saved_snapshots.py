"""Networks that other tools have saved: bare, under any pickle protocol, and beside objects of their own."""

import collections
import enum
import io
import os
import pickle
import sys
import types

import numpy as np
import pytest
import torch

import legacy
from dnnlib.easydict import EasyDict
from dnnlib.errors import InputError
from tests.support.pickles import Call
from torch_utils.persistence import _reconstruct_persistent_obj
from torch_utils.snapshots import portable_networks
from training.augment.pipe import AugmentPipe
from training.networks.discriminator import Discriminator
from training.networks.generator import Generator
from training.snapshots.writer import portable_twin

SIZES = {"c_dim": 0, "img_resolution": 8, "img_channels": 3, "channel_base": 16, "channel_max": 4, "mapping_layers": 1}
SIZES |= {"num_fp16_res": 0, "conv_clamp": 0.5}
Z = torch.ones(1, 8)
WRITERS = {
    "pickle": lambda value, file, protocol: pickle.dump(value, file, protocol),
    "zip": lambda value, file, protocol: torch.save(value, file, pickle_protocol=protocol),
    "stream": lambda value, file, protocol: torch.save(
        value, file, pickle_protocol=protocol, _use_new_zipfile_serialization=False
    ),
}


@pytest.fixture(scope="module")
def G():
    return Generator(z_dim=8, w_dim=8, **SIZES).requires_grad_(False)


def as_nvidias(module):
    """The module as NVIDIA's classes pickle themselves, with their options in an EasyDict and a NumPy scalar."""
    state = vars(module) | {"_modules": {name: as_nvidias(child) for name, child in module.named_children()}}
    state |= {"_init_kwargs": EasyDict(state["_init_kwargs"]), "gain": np.float64(2)}
    return Call(_reconstruct_persistent_obj, portable_networks.stored_form(module, "é\n" * 200) | {"state": state})


def reopened(value, writer="zip", protocol=2):
    WRITERS[writer](value, file := io.BytesIO(), protocol)
    return legacy.load_network_pkl(io.BytesIO(file.getvalue()))


def assert_draws_as(snapshot, G):
    assert torch.equal(snapshot["G_ema"](Z, noise_mode="const"), G(Z, noise_mode="const"))


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
@pytest.mark.parametrize("writer", WRITERS)
def test_a_bare_generator_and_a_dict_of_networks_open_under_every_protocol(G, writer, protocol, caplog):
    assert_draws_as(reopened(as_nvidias(portable_twin(G)), writer, protocol), G)
    D = Discriminator(architecture="resnet", group_size=2, **SIZES)
    snapshot = reopened({"G": G, "D": D, "augment_pipe": AugmentPipe(["hue"], 0.5)}, writer, protocol)
    assert_draws_as(snapshot, G)
    torch.testing.assert_close(snapshot["D"].state_dict(), D.state_dict(), rtol=0, atol=0)
    assert snapshot["augment_pipe"].transforms == ["hue"] and not caplog.text


def test_the_generator_to_draw_with_is_found_under_other_names_unless_that_is_a_guess(G):
    other = Generator(z_dim=8, w_dim=8, **SIZES)
    for saved in ({"tuned": G, "ema": {"decay": 0.9}}, {"generator": other, "g_ema": G}, (other, None, G)):
        assert_draws_as(reopened(saved), G)
    with pytest.raises(InputError, match="several generators, and none is named G_ema: cats, dogs"):
        reopened({"cats": G, "dogs": other})


@pytest.fixture
def critic(monkeypatch, tmp_path):
    """A fork's module, with parts of many kinds. Running its pickle would make a folder."""
    fork = types.ModuleType("fork")
    monkeypatch.setitem(sys.modules, "fork", fork)
    fork.Critic = type("Critic", (torch.nn.Module,), {"__module__": "fork"})
    fork.Mode = enum.Enum("Mode", "train", module="fork")
    critic = fork.Critic()
    critic.layers = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4))
    critic.tensors = torch.ones(3, dtype=torch.bool), torch.ones(2, dtype=torch.cfloat), torch.ones(1).expand(10**6)
    critic.arrays = np.array(["a"]), np.ones(2, np.uint8), np.str_("a")
    critic.tables = {(1, 2): {0.5}, None: frozenset("a")}, collections.defaultdict(list, a=[1]), collections.deque([1])
    critic.loop = ([], fork.Mode.train, torch.device("cpu"), b"", Call(os.mkdir, str(tmp_path / "made")))
    critic.loop[0].append(critic.loop)
    return critic


@pytest.mark.parametrize(
    ("writer", "protocol"), [("pickle", 0), ("pickle", 4), ("zip", 2), ("stream", 0), ("stream", 5)]
)
@pytest.mark.filterwarnings("ignore:Couldn't retrieve source code")
@pytest.mark.parametrize("key", ["cvD", "D", "G"])
def test_an_unknown_companion_is_left_out_unexecuted_with_a_note(G, critic, key, writer, protocol, caplog, tmp_path):
    snapshot = reopened({key: critic, "G_ema": G, "kimg": 7}, writer, protocol)
    assert_draws_as(snapshot, G)
    assert key not in snapshot and snapshot["kimg"] == 7 and not (tmp_path / "made").exists()
    (note,) = caplog.messages
    assert f"'{key}' of the snapshot is left out" in note and "fork.Critic" in note


def test_a_forks_own_kind_of_discriminator_or_pipe_is_left_out_too(G, caplog):
    D = Discriminator(architecture="resnet", group_size=2, **SIZES)
    D.b4.attention = portable_networks.FullyConnectedLayer(2, 2)
    pipe = Call(_reconstruct_persistent_obj, {"class_name": "DiffAugment", "state": {}})
    options = {"path": Call(os.getcwd), "xflip": True}
    snapshot = reopened({"G_ema": G, "D": D, "D2": D, "augment_pipe": pipe, "training_set_kwargs": options})
    assert snapshot == {"G_ema": snapshot["G_ema"], "augment_pipe": None, "training_set_kwargs": {"xflip": True}}
    assert len(caplog.messages) == 3 and "b4.attention" in caplog.text


@pytest.mark.parametrize("place", ["in its place", "as a layer", "as a hook", "around it"])
def test_nothing_is_drawn_if_the_unknown_object_bears_on_the_generator(G, critic, place):
    changed = Generator(z_dim=8, w_dim=8, **SIZES)
    if place == "as a layer":
        changed.synthesis.b4.attention = critic
    elif place == "as a hook":
        changed.synthesis.b4.register_forward_hook(critic)
    elif place == "around it":
        critic.module = G
    saved = critic if place == "around it" else {"G": G, "G_ema": critic if place == "in its place" else changed}
    with pytest.raises(InputError, match=r"refers to fork\.Critic"):
        reopened(saved)


def test_a_text_cannot_be_turned_into_bytes_again_and_again():
    text = b"X" + (1 << 20).to_bytes(4, "little") + b"a" * (1 << 20)
    data = b"\x80\2c_codecs\nencode\nq\0" + text + b"N\x86q\1" + b"h\0h\1R" * 100 + b"."
    with pytest.raises(InputError, match="damaged"):
        legacy.load_network_pkl(io.BytesIO(data))


def test_a_file_of_countless_companions_gets_a_few_notes(G, critic, caplog):
    shared = [*range(5000), critic]
    assert_draws_as(reopened({"G_ema": G} | dict.fromkeys(map(str, range(5000)), shared), "pickle", 4), G)
    assert len(caplog.messages) == 6 and "5,000 in all" in caplog.text
