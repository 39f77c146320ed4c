"""Writes snapshots in StyleGAN2-ADA's container, and has the function that such files name for plain `pickle.load`."""

import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from dnnlib.files import atomic_write
from torch_utils.stored_module import StoredModule

_CONTAINER_VERSION = 6
# Readers that execute this field get a plain message. Ours never do.
_MODULE_SOURCE = "raise RuntimeError('Open this snapshot with legacy.load_network_pkl of stylegan2-hetero.')\n"


def write_snapshot(path: Path, contents: Mapping[str, Any]) -> None:
    with atomic_write(path) as file:
        _SnapshotPickler(file, protocol=4).dump(dict(contents))


class _SnapshotPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, nn.Module):
            return NotImplemented
        state = {
            **vars(value),
            "training": False,
            "_parameters": {
                name: nn.Parameter(_own_copy(p), False) for name, p in value.named_parameters(recurse=False)
            },
            "_buffers": {name: _own_copy(buffer) for name, buffer in value.named_buffers(recurse=False)},
            "_init_args": (),
            "_init_kwargs": getattr(value, "init_kwargs", {}),
        }
        record = {"type": "class", "version": _CONTAINER_VERSION, "module_src": _MODULE_SOURCE}
        return _reconstruct_persistent_obj, ({**record, "class_name": type(value).__name__, "state": state},)


def _own_copy(tensor: Tensor) -> Tensor:
    """Pickling a view of the flat parameters would store all of them."""
    return tensor.detach().to("cpu", copy=True).contiguous()


def _reconstruct_persistent_obj(record: dict[str, Any]) -> nn.Module | StoredModule:
    """Snapshots call this, by this name, for each module, children first."""
    from training.networks.restore import restore

    return restore(StoredModule(record))
