"""Builds a network without allocating or initialising its weights, for when they are about to be replaced."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


class _ShapesOnly(TorchFunctionMode):
    """Creates weights as meta tensors.

    `torch.device("meta")` would do the same, but its first random draw or division spends 2 s on imports.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.randn, torch.zeros, torch.full):
            return torch.empty(*(args[:1] if func is torch.full else args), device="meta")
        if func in (Tensor.div, Tensor.__truediv__) and args[0].is_meta:
            return args[0]
        return func(*args, **kwargs or {})


def skeleton(network_class: Callable[..., nn.Module], options: dict[str, Any]) -> nn.Module:
    """Builds a network whose weights have shapes but no values."""
    with _ShapesOnly():
        return network_class(**options)


def holding(network: nn.Module, tensors: dict[str, Tensor]) -> nn.Module:
    """Gives the network those very tensors, without copying them, and returns it frozen."""
    network.load_state_dict(tensors, assign=True)
    return network.eval().requires_grad_(False)
