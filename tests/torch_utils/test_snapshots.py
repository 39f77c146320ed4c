import copy
import io
import os
import pickle
import pickletools

import pytest
import torch

import dnnlib
import legacy
from tests.support import REFERENCE
from tests.support.ranks import Bench, small_recipe
from torch_utils.persistence import write_snapshot

RGB = (REFERENCE / "rgb.pkl").read_bytes()


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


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


@pytest.mark.parametrize("nested", [False, True])
def test_nothing_in_a_file_is_executed(tmp_path, nested):
    payload = Call(os.mkdir, str(tmp_path / "made"))
    if nested:
        payload = Call(torch.storage._load_from_bytes, pickle.dumps(payload))
    with pytest.raises(ValueError, match=r"refers to posix\.mkdir"):
        load(pickle.dumps({"G": payload}))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "cut short"),
        (RGB[:50000], "cut short"),
        (b"<!DOCTYPE html>", "no snapshot"),
        (pickle.dumps([1]), "holds no G"),
        (b"cdnnlib.tflib.network\nNetwork\n.", "TensorFlow"),
    ],
    ids=range(5),
)
def test_other_files_are_refused_with_the_reason(data, message):
    with pytest.raises(ValueError, match=message):
        load(data)


@pytest.mark.parametrize(
    ("class_name", "edit", "message"),
    [
        ("SynthesisNetwork", lambda state: state["_modules"].update(input=None), "StyleGAN3"),
        ("SynthesisLayer", lambda state: state.update(activation="relu"), "differs in synthesis.b4.conv1"),
        ("SynthesisLayer", lambda state: state["_buffers"]["resample_filter"].fill_(1 / 16), "resample_filter"),
        ("SynthesisLayer", lambda state: state["_parameters"].pop("noise_strength"), "noise_strength"),
        ("ToRGBLayer", lambda state: state.update(conv_clamp=1), "conv_clamp"),
    ],
)
def test_a_network_that_we_would_compute_wrongly_is_refused(class_name, edit, message):
    def apply(record):
        if record["class_name"] == class_name:
            edit(record["state"])

    with pytest.raises(ValueError, match=message):
        load(edited(RGB, apply))
