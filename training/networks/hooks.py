"""Says whether a network must be run module by module, as its definition reads, rather than by the fused kernels.

The kernels compute several layers at once, and never call their modules. A hook on a layer would not fire,
and an edit to one would be ignored, so a network with either takes the slow path.
"""

import weakref
from typing import Any

import torch
from torch import nn
from torch.jit import is_tracing  # type: ignore[attr-defined]
from torch.nn.modules import module as modules

from torch_utils.snapshots import portable_networks
from training.networks.layers import blur_filter

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# The classes that the kernels stand in for, each with its own `forward`.
_FORWARDS: dict[type, Any] = {
    kind: kind.forward
    for kind in vars(portable_networks).values()
    if isinstance(kind, type) and issubclass(kind, nn.Module)
}
# The kernels assume that these attributes of a layer are still as they were built.
_ASSUMED_ATTRIBUTES = (
    "use_noise",
    "activation",
    "act_gain",
    "up",
    "down",
    "padding",
    "weight_gain",
    "bias_gain",
    "architecture",
)

_checked_filters: "weakref.WeakKeyDictionary[nn.Module, object]" = weakref.WeakKeyDictionary()


def register(kind: type[nn.Module]) -> None:
    """Lets the kernels stand in for a further class."""
    _FORWARDS[kind] = kind.forward


def outline(network: nn.Module) -> tuple[Any, ...]:
    """Returns the attributes that the kernels assume of a network's layers. A network records them when built."""
    return _outline(list(network.modules())[1:])


def is_hooked(network: nn.Module, as_built: tuple[Any, ...]) -> bool:
    """Says whether the network is being traced or transformed, or any of its layers has been hooked or changed."""
    if torch.compiler.is_compiling() or is_tracing() or torch._C._are_functorch_transforms_active():
        return True
    if torch.autograd.forward_ad._current_level >= 0 or any(getattr(modules, f"_global{name}") for name in _HOOKS):
        return True
    parts = list(network.modules())[1:]
    for part in parts:
        state = vars(part)
        if _FORWARDS.get(type(part)) is not type(part).forward or "forward" in state or any(map(state.get, _HOOKS)):
            return True
    return _outline(parts) != as_built or not _has_standard_filters(network, parts)


def _outline(parts: list[nn.Module]) -> tuple[Any, ...]:
    return tuple(tuple(map(vars(part).get, _ASSUMED_ATTRIBUTES)) for part in parts)


def _has_standard_filters(network: nn.Module, parts: list[nn.Module]) -> bool:
    """On a card a comparison would wait for the queued work, so it is repeated only after a filter has changed."""
    filters = [found for part in parts if (found := part._buffers.get("resample_filter")) is not None]
    if all(one.is_cpu for one in filters):
        usual = blur_filter()
        return all(torch.equal(one.float(), usual) for one in filters)
    stamp = [(id(one), one.data_ptr(), 0 if one.is_inference() else one._version) for one in filters]
    if _checked_filters.get(network) != stamp:
        if not all(one.is_meta or torch.equal(one.cpu().float(), blur_filter()) for one in filters):
            return False
        _checked_filters[network] = stamp
    return True
