import copy
import gzip
import io
import json
import os
import pickle
import pickletools

import numpy as np
import pytest
import safetensors.torch
import torch

import dnnlib
import legacy
from tests.support import REFERENCE
from tests.support.commands import python
from tests.support.pickles import Call
from tests.support.ranks import Bench, small_recipe
from torch_utils.persistence import _reconstruct_persistent_obj
from training.snapshots.writer import write_snapshot

RGB = (REFERENCE / "rgb.pkl").read_bytes()


def load(data):
    return legacy.load_network_pkl(io.BytesIO(data))


def edited(data, edit):
    """The snapshot after `edit(record)` on each of its stored modules."""

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            found = super().find_class(module, name)
            return (
                (lambda record: edit(record) or Call(found, record)) if module == "torch_utils.persistence" else found
            )

    return pickle.dumps(Reader(io.BytesIO(data)).load())


@pytest.mark.parametrize("reader", [legacy.load_network_pkl, pickle.load])
@pytest.mark.parametrize(
    "changes", [{}, {"d_architecture": "orig", "conv_clamp": None, "num_fp16_res": 0, "channel_base": 50}]
)
def test_our_snapshots_come_back_whole(tmp_path, reader, changes):
    state = Bench(small_recipe(4, frozen_layers=2, **changes), classes=3, dtype=torch.float32).run(1)
    networks = {name: getattr(state, name) for name in ("G", "D", "G_ema", "augment_pipe")}
    write_snapshot(tmp_path / "a.pkl", networks)
    with dnnlib.util.open_url(tmp_path / "a.pkl") as file:
        loaded = copy.deepcopy(reader(file))
    for name, network in networks.items():
        torch.testing.assert_close(loaded[name].state_dict(), network.state_dict(), rtol=0, atol=0)
    z, c = torch.randn(5, 8), torch.eye(3)[[0, 1, 2, 0, 1]]
    images = state.G(z, c, noise_mode="const").detach()
    torch.testing.assert_close(loaded["G"](z, c, noise_mode="const"), images)
    torch.testing.assert_close(loaded["D"](images, c), state.D(images, c))
    assert loaded["augment_pipe"].transforms == state.augment_pipe.transforms
    assert loaded["G"].synthesis.b16.use_fp16 == state.G.synthesis.b16.use_fp16


def test_our_snapshots_use_upstreams_container_and_names(tmp_path):
    write_snapshot(tmp_path / "a.pkl", load(RGB))
    data, records = (tmp_path / "a.pkl").read_bytes(), []
    edited(data, records.append)
    assert next(pickletools.genops(data))[1] == 4
    assert {(record["type"], record["version"]) for record in records} == {("class", 6)}
    assert all(
        {"_parameters", "_buffers", "_modules", "_init_args", "_init_kwargs"} <= r["state"].keys() for r in records
    )
    assert load(data)["G"].state_dict().keys() == load(RGB)["G"].state_dict().keys()


def test_a_snapshot_of_format_1_keeps_opening():
    with (REFERENCE.parent / "fixtures" / "snapshot-format-1.pkl").open("rb") as file:
        ours = legacy.load_network_pkl(file)
    theirs = load((REFERENCE / "conditional.pkl").read_bytes())  # the fixture holds these networks
    z, c = torch.randn(4, 16), torch.eye(5)[:4]
    images = theirs["G_ema"](z, c, noise_mode="const")
    assert torch.equal(ours["G_ema"](z, c, noise_mode="const"), images)
    assert torch.equal(ours["D"](images, c), theirs["D"](images, c))


def test_frozen_layers_that_keep_their_weights_among_the_buffers_are_read():
    def freeze(record):
        if record["class_name"] == "Conv2dLayer":
            record["state"]["_buffers"].update(record["state"]["_parameters"])
            record["state"]["_parameters"].clear()

    torch.testing.assert_close(load(edited(RGB, freeze))["D"].state_dict(), load(RGB)["D"].state_dict())


def test_a_discriminator_that_only_embeds_its_labels_is_read_and_written(tmp_path):
    def drop_layers(record):
        if record["class_name"] == "MappingNetwork" and not record["state"]["z_dim"]:
            record["state"].update(num_layers=0, _modules={"embed": record["state"]["_modules"]["embed"]})

    write_snapshot(tmp_path / "a.pkl", load(edited((REFERENCE / "conditional.pkl").read_bytes(), drop_layers)))
    D = load((tmp_path / "a.pkl").read_bytes())["D"]
    torch.testing.assert_close(D.embed(torch.eye(5)).square().mean(1), torch.ones(5))


@pytest.mark.parametrize("nested", [False, True])
def test_nothing_in_a_file_is_executed(tmp_path, nested):
    payload = Call(os.mkdir, str(tmp_path / "made"))
    if nested:
        payload = Call(torch.storage._load_from_bytes, pickle.dumps(payload))
    with pytest.raises(ValueError, match=r"refers to posix\.mkdir"):
        load(pickle.dumps({"G": payload}))
    assert not (tmp_path / "made").exists()


def torch_saved(**options):
    torch.save({"G": torch.zeros(1)}, file := io.BytesIO(), **options)
    return file.getvalue()


STYLEGAN3_INPUT = Call(_reconstruct_persistent_obj, {"class_name": "SynthesisInput", "state": {"size": np.ones(2)}})
OTHER_FILES = {
    "is empty": b"",
    "cut short after 50,000 bytes": RGB[:50000],
    "is damaged": RGB[:20] + b"\xff" * 99,
    "a web page": b"\xef\xbb\xbf\n<!DOCTYPE html>",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n",
    "has no g or g_ema": torch_saved(),
    "written by torch.save": torch_saved(_use_new_zipfile_serialization=False),
    "safetensors": safetensors.torch.save({"a": torch.zeros(1)}),
    "gzip": gzip.compress(RGB),
    "no snapshot": b"404: Not Found",
    "holds no G": pickle.dumps([1]),
    "its G is not a StyleGAN2 Generator": pickle.dumps({"G": 1}),
    "TensorFlow": b"cdnnlib.tflib.network\nNetwork\n.",
    "StyleGAN3": pickle.dumps({"G": STYLEGAN3_INPUT}),
    "500,000 parts": b"\x80\4" + b"(" * 500_000 + b"N.",
}


@pytest.mark.parametrize("message", OTHER_FILES)
def test_other_files_are_refused_with_the_reason(message):
    with pytest.raises(ValueError, match=message):
        load(OTHER_FILES[message])


def test_a_file_cannot_set_attributes_on_the_globals_that_it_may_use():
    with pytest.raises(ValueError, match="damaged"):
        load(b"\x80\4cnumpy\ndtype\nN}\x8c\6numberNs\x86b.")
    assert load(RGB)["G"].z_dim == 16


def test_damaged_and_hostile_files_are_refused_clearly_under_a_cap_on_time_and_memory():
    result = python("-m", "tests.support.fuzz_snapshots", 180, 0)
    assert result.returncode == 0, result.stderr
    assert {"opened", "it is cut", "it is damaged", "its Generator is"} <= json.loads(result.stdout).keys()


def test_the_networks_that_we_return_can_be_edited_pickled_and_read_again():
    snapshot, z = load(RGB), torch.randn(2, 16)
    snapshot["G_ema"].synthesis.b4.const.mul_(2)
    for reader in (load, pickle.loads):
        back = reader(pickle.dumps(snapshot))
        assert torch.equal(back["G_ema"](z, noise_mode="const"), snapshot["G_ema"](z, noise_mode="const"))
        assert back["D"].init_kwargs == snapshot["D"].init_kwargs


def test_force_fp16_turns_on_the_large_blocks_and_the_clamp():
    def in_32_bits(record):
        record["state"].update({"use_fp16": False, "conv_clamp": None})

    data = edited(RGB, in_32_bits)
    plain, forced = load(data), legacy.load_network_pkl(io.BytesIO(data), force_fp16=True)
    for snapshot, expected in ((plain, (False, None)), (forced, (True, 256))):
        for block in (snapshot["G_ema"].synthesis.b8, snapshot["D"].b32):
            assert (block.use_fp16, block.conv1.conv_clamp) == expected
    torch.testing.assert_close(forced["G"].state_dict(), plain["G"].state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("class_name", "edit", "message"),
    [
        ("SynthesisNetwork", lambda state: state["_modules"].update(input=None), "StyleGAN3"),
        ("SynthesisLayer", lambda state: state.update(activation="relu"), "differs in synthesis.b4.conv1"),
        ("SynthesisLayer", lambda state: state["_buffers"]["resample_filter"].fill_(1 / 16), "resample_filter"),
        ("SynthesisLayer", lambda state: state["_parameters"].pop("noise_strength"), "noise_strength"),
        ("ToRGBLayer", lambda state: state.update(conv_clamp=1), "conv_clamp"),
        ("FullyConnectedLayer", lambda state: state.update(activation="linear"), "differs in mapping.fc0"),
        ("Generator", lambda state: state.update(img_resolution=1 << 40), "img_resolution .* from 4 to 8,192"),
        ("Generator", lambda state: state.update(img_resolution=48), "img_resolution is 48, and its blocks end at 32"),
        ("MappingNetwork", lambda state: state.update(num_layers=10**9), "num_layers"),
        ("SynthesisLayer", lambda state: state.update(use_noise=False), "differs in synthesis.b4.conv1"),
        ("ToRGBLayer", lambda state: state.update(weight_gain=2.0), "differs in synthesis.b4.torgb"),
        ("MinibatchStdLayer", lambda state: state.update(group_size=-1), "group_size"),
    ],
)
def test_a_network_that_we_would_compute_wrongly_is_refused(class_name, edit, message):
    def apply(record):
        if record["class_name"] == class_name:
            edit(record["state"])

    with pytest.raises(ValueError, match=message):
        load(edited(RGB, apply))


def test_a_module_that_is_its_own_child_is_refused():
    snapshot = load(RGB)
    snapshot["G"].mapping.itself = snapshot["G"].mapping
    with pytest.raises(ValueError, match="far more layers"):
        load(pickle.dumps(snapshot))
