"""Writes snapshots in StyleGAN2-ADA's container.

That stores each module as a class name, a state and the source of its class. Our networks need this project's kernels,
so each is stored as its twin from `portable_networks.py`, which needs only torch and which other programs can run.
"""

import inspect
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from torch import Tensor, nn

from dnnlib.files import atomic_write
from torch_utils.persistence import _reconstruct_persistent_obj
from torch_utils.snapshots import portable_networks
from training.networks.skeletons import holding, skeleton

# The source is read on import, because the checkout may change while a run is going.
_PORTABLE_SOURCE = inspect.getsource(portable_networks)


def write_snapshot(path: Path, contents: Mapping[str, Any]) -> None:
    with atomic_write(path) as file:
        dump_snapshot(file, contents)


def dump_snapshot(file: BinaryIO, contents: Mapping[str, Any]) -> None:
    portable = {key: portable_twin(value) if isinstance(value, nn.Module) else value for key, value in contents.items()}
    _SnapshotPickler(file, protocol=4).dump(portable)


def own_tensors(network: nn.Module) -> dict[str, Tensor]:
    """Returns CPU copies of the network's tensors. Saving a view of the flat parameters would store all of them."""
    return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in network.state_dict().items()}


def portable_twin(network: Any) -> nn.Module:
    """Returns a copy of the network that is made of the portable classes, with its arguments nested as NVIDIA's are."""
    twin = skeleton(getattr(portable_networks, type(network).__name__), network.portable_kwargs)
    return holding(twin, own_tensors(network))


class _SnapshotPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, nn.Module):
            return NotImplemented
        return _reconstruct_persistent_obj, (portable_networks.stored_form(value, _PORTABLE_SOURCE),)
