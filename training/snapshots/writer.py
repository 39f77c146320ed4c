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
from torch_utils.snapshots import no_discriminator, portable_networks
from torch_utils.snapshots.no_discriminator import NoDiscriminator
from training.networks.skeletons import holding, skeleton

# The sources are read on import, because the checkout may change while a run is going.
_PORTABLE_SOURCE = inspect.getsource(portable_networks)
_NO_DISCRIMINATOR_SOURCE = inspect.getsource(no_discriminator)


def write_snapshot(path: Path, contents: Mapping[str, Any]) -> None:
    with atomic_write(path) as file:
        dump_snapshot(file, contents)


def dump_snapshot(file: BinaryIO, contents: Mapping[str, Any]) -> None:
    _SnapshotPickler(file, protocol=4).dump(_with_twins(contents))


def dump_completed(file: BinaryIO, contents: Mapping[str, Any]) -> None:
    """Writes a snapshot that has all three networks, as NVIDIA's reader demands, without making it any larger."""
    portable = _with_twins(contents)
    # A pickle stores an object once, however many keys name it.
    stand_ins = {"G": portable.get("G_ema"), "D": NoDiscriminator()}
    portable |= {key: stand_in for key, stand_in in stand_ins.items() if portable.get(key) is None}
    _SnapshotPickler(file, protocol=4).dump(portable)


def own_tensors(network: nn.Module) -> dict[str, Tensor]:
    """Returns CPU copies of the network's tensors. Saving a view of the flat parameters would store all of them."""
    return {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in network.state_dict().items()}


def portable_twin(network: Any) -> nn.Module:
    """Returns a copy of the network that is made of the portable classes, with its arguments nested as NVIDIA's are."""
    twin = skeleton(getattr(portable_networks, type(network).__name__), network.portable_kwargs)
    return holding(twin, own_tensors(network))


def _with_twins(contents: Mapping[str, Any]) -> dict[str, Any]:
    return {key: portable_twin(value) if isinstance(value, nn.Module) else value for key, value in contents.items()}


class _SnapshotPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, nn.Module):
            return NotImplemented
        source = _NO_DISCRIMINATOR_SOURCE if isinstance(value, NoDiscriminator) else _PORTABLE_SOURCE
        return _reconstruct_persistent_obj, (portable_networks.stored_form(value, source),)
