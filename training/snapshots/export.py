"""Writes networks for other programs: as a snapshot, as safetensors, in rosinality's format, or as ONNX."""

import importlib.util
import json
import logging
import warnings
from pathlib import Path
from typing import Any, BinaryIO

import safetensors.torch
import torch
from torch import Tensor, nn

from dnnlib.errors import InputError
from dnnlib.spelling import pip_install
from training.data.dataset import SAMPLE
from training.snapshots.reader import generator_of, label_facts
from training.snapshots.rosinality import to_rosinality
from training.snapshots.writer import dump_completed, own_tensors, portable_twin

_ONNX_OPSET = 18
# Only these strings of `training_set_kwargs` are exported. Any other may be a path, which is private.
_PUBLIC_STRINGS = ("class_name", "resolution")

_log = logging.getLogger(__name__)


def export(file: BinaryIO, path: Path, contents: dict[str, Any]) -> None:
    """Writes to `file`, in the format that the extension of its `path` names."""
    writers = {".pkl": _snapshot, ".safetensors": _safetensors, ".pt": _rosinality, ".onnx": _onnx}
    if contents.get("D") is None and contents.get("G") is contents.get("G_ema"):
        # A lone generator is written once, although it goes by two names.
        contents = {key: value for key, value in contents.items() if key != "G"}
    writers[path.suffix.lower()](file, path, _for_sharing(contents))


def generator_alone(contents: dict[str, Any], key: str) -> dict[str, Any]:
    """Returns only what drawing needs: the generator `key` as G_ema, which tools draw with, and its labels' facts."""
    G = contents[key]
    facts = label_facts(G.c_dim, contents)
    return {"training_set_kwargs": None, "G_ema": G, "augment_pipe": None} | ({"labels": facts} if facts else {})


def _for_sharing(contents: dict[str, Any]) -> dict[str, Any]:
    """Removes the dataset's path from the contents, and adds what only the dataset knew about the labels."""
    if not (options := contents.get("training_set_kwargs")):
        return contents
    public = {key: value for key, value in options.items() if key in _PUBLIC_STRINGS or not isinstance(value, str)}
    # The built-in sample is the exception, since every installation can find it by the end of its path.
    if Path(str(options.get("path"))).parts[-3:] == SAMPLE.parts[-3:]:
        public["path"] = "/".join(SAMPLE.parts[-3:])
    facts = label_facts(getattr(contents.get("G_ema"), "c_dim", 0), contents)
    return contents | {"training_set_kwargs": public} | ({"labels": facts} if facts else {})


def _snapshot(file: BinaryIO, path: Path, contents: dict[str, Any]) -> None:
    dump_completed(file, contents)


def _safetensors(file: BinaryIO, path: Path, contents: dict[str, Any]) -> None:
    networks = {key: value for key, value in contents.items() if isinstance(value, nn.Module)}
    tensors = {
        f"{key}.{name}": tensor for key, network in networks.items() for name, tensor in own_tensors(network).items()
    }
    options = {key: network.init_kwargs for key, network in networks.items()}
    notes = {key: json.dumps(options.get(key, value)) for key, value in contents.items() if value is not None}
    file.write(safetensors.torch.save(tensors, {"format": "pt", **notes}))


def _rosinality(file: BinaryIO, path: Path, contents: dict[str, Any]) -> None:
    try:
        saved, remarks = to_rosinality(contents)
    except InputError as error:
        raise InputError(f"--dest {path}: {error}. A .pkl or an .onnx can hold this network.") from None
    for remark in remarks:
        _log.warning(remark)
    torch.save(saved, file)


class _OnnxGenerator(nn.Module):
    def __init__(self, G: nn.Module) -> None:
        super().__init__()
        self.G = G

    def forward(self, z: Tensor, psi: Tensor, c: Tensor | None = None) -> Tensor:
        # `psi` has one value for each sample, or a single value for all of them.
        each = psi[torch.arange(z.shape[0]).clamp(max=psi.shape[0] - 1)]
        return self.G(z, c, each[:, None], noise_mode="const", force_fp32=True)


def _onnx(file: BinaryIO, path: Path, contents: dict[str, Any]) -> None:
    if not importlib.util.find_spec("onnxscript"):
        raise InputError(f"--dest {path}: ONNX needs two more packages: {pip_install('onnx', 'onnxscript')}")
    G = generator_of(contents, "The snapshot")
    inputs = {"z": torch.ones(2, G.z_dim), "psi": torch.ones(3)} | ({"c": torch.ones(2, G.c_dim)} if G.c_dim else {})
    batch, psis = torch.export.Dim("batch"), torch.export.Dim("one_or_batch")
    with warnings.catch_warnings():
        # The exporter's warnings are about torch's internals, and mean nothing to the user.
        warnings.simplefilter("ignore")
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        program = torch.onnx.export(
            _OnnxGenerator(portable_twin(G).float()).eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=["image"],
            dynamic_shapes=[{0: psis if name == "psi" else batch} for name in inputs],
            opset_version=_ONNX_OPSET,
            dynamo=True,
            verbose=False,
        )
        assert program is not None
        model = program.model_proto
        # Each node's metadata holds a Python stack trace, with this machine's paths in it.
        for node in model.graph.node:
            del node.metadata_props[:]
        file.write(model.SerializeToString())
