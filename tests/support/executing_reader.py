"""A reader that behaves as NVIDIA's does: it executes each module's source, and has none of this project.

    python -I executing_reader.py SNAPSHOT INPUTS FOLDER

It puts the networks through what programs built on that reader do. FOLDER gets their outputs as outputs.pt, and the
snapshot pickled again as again.pkl and rebuilt.pkl. This runs on Python 3.7 and torch 1.7.1 too.
"""

import copy
import functools
import pickle
import sys
import types
from pathlib import Path

import torch


@functools.lru_cache(None)
def executed(source):
    module = types.ModuleType(f"executed_{executed.cache_info().currsize}")
    sys.modules[module.__name__] = module
    exec(source, vars(module))
    return module


@functools.lru_cache(None)
def subclass(source, name):
    class Stored(getattr(executed(source), name)):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self._init_args, self._init_kwargs = copy.deepcopy((args, kwargs))

        @property
        def init_kwargs(self):
            return copy.deepcopy(self._init_kwargs)

        def __reduce__(self):
            record = {"type": "class", "version": 6, "module_src": source, "class_name": name}
            return _reconstruct_persistent_obj, ({**record, "state": super().__reduce__()[2]},)

    return Stored


def _reconstruct_persistent_obj(record):
    assert (record["type"], record["version"]) == ("class", 6)
    kind = subclass(record["module_src"], record["class_name"])
    module = kind.__new__(kind)
    module.__setstate__(record["state"])
    return module


def rebuilt(network, **changes):
    twin = type(network)(*network._init_args, **{**network.init_kwargs, **changes})
    tensors = dict([*network.named_parameters(), *network.named_buffers()])
    for name, tensor in [*twin.named_parameters(), *twin.named_buffers()]:
        tensor.data.copy_(tensors.pop(name))
    assert not tensors
    return twin


def outputs(snapshot, z, c, real):
    G, D = snapshot["G_ema"], snapshot["D"]
    ws = G.mapping(z.double(), c, truncation_psi=0.7, truncation_cutoff=3, skip_w_avg_update=True)
    return {
        "ws_psi07_cutoff3": ws,
        "img_const": G(z, c if G.c_dim else None, noise_mode="const", force_fp32=True, update_emas=False),
        "img_none": G.synthesis(G.mapping(z, c), noise_mode="none", fused_modconv=False),
        **({} if real is None else {"logits": D(real, c, force_fp32=True)}),
    }


def main(path, inputs, folder):
    _reconstruct_persistent_obj.__module__ = "torch_utils.persistence"
    sys.modules["torch_utils"] = types.ModuleType("torch_utils")
    sys.modules["torch_utils.persistence"] = sys.modules[__name__]
    sys.modules.update(dnnlib=None, training=None, legacy=None)  # importing these now fails

    opened = pickle.loads(path.read_bytes())
    assert all(isinstance(opened[key], torch.nn.Module) for key in ("G", "D", "G_ema"))
    changes = {"G": {"num_fp16_res": 1}, "D": {"num_fp16_res": 1}, "G_ema": {}}
    remade = {**opened, **{key: rebuilt(opened[key], **changes[key]) for key in changes}}
    (folder / "again.pkl").write_bytes(pickle.dumps(copy.deepcopy(opened)))
    (folder / "rebuilt.pkl").write_bytes(pickle.dumps(remade))
    ways = {"opened": opened, "copied": copy.deepcopy(opened), "rebuilt": remade}
    ways["pickled again"] = pickle.loads(pickle.dumps(remade))
    with torch.no_grad():
        torch.save({way: outputs(found, **torch.load(inputs)) for way, found in ways.items()}, folder / "outputs.pt")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
