"""Adam and the moving average, on parameters that are views of one flat tensor.

Every rank makes the update by itself, and all must get the same bits, whatever their cards. So each operation here is
one correctly rounded step: no `addcmul`, `lerp` or `alpha=`, which may or may not become a fused multiply-add.
"""

import math

import torch
from torch import Tensor, nn

_BETA2 = 0.99  # beta1 is 0, so there is no first moment
_EPSILON = 1e-8
_INFINITE_GRADIENT = 1e5


def flatten_parameters(parameters: list[nn.Parameter]) -> Tensor:
    flat = nn.utils.parameters_to_vector(parameters).detach()
    for parameter, view in zip(parameters, _views(flat, parameters), strict=True):
        parameter.data = view
    return flat


class FlatAdam:
    """Trains the network's parameters that require a gradient. Their gradients accumulate in `gradient`."""

    def __init__(self, network: nn.Module, rate: float, reg_interval: int, passengers: int) -> None:
        self.parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self.weights = flatten_parameters(self.parameters)
        self.second_moment = torch.zeros_like(self.weights)
        self.updates = 0
        # Sums that the ranks need as well ride behind the gradient, in the same all-reduce.
        self.buffer = self.weights.new_zeros(len(self.weights) + passengers)
        self.gradient, self.passengers = self.buffer.split([len(self.weights), passengers])
        for parameter, view in zip(self.parameters, _views(self.gradient, self.parameters), strict=True):
            parameter.grad = view
        lazy = reg_interval / (reg_interval + 1)  # the regulariser adds one update to every `reg_interval`
        self._rate, self._beta2 = rate * lazy, _BETA2**lazy

    def update(self) -> None:
        self.updates += 1
        gradient = self.gradient.nan_to_num_(0, _INFINITE_GRADIENT, -_INFINITE_GRADIENT)
        scratch = gradient * gradient
        self.second_moment.mul_(self._beta2).add_(scratch.mul_(1 - self._beta2))
        torch.sqrt(self.second_moment, out=scratch).mul_(1 / math.sqrt(1 - self._beta2**self.updates)).add_(_EPSILON)
        self.weights.sub_(torch.div(gradient, scratch, out=scratch).mul_(self._rate))


def move_towards(average: Tensor, target: Tensor, keep: float) -> None:
    """average = keep * average + (1 - keep) * target"""
    average.sub_(target).mul_(keep).add_(target)


def _views(flat: Tensor, parameters: list[nn.Parameter]) -> list[Tensor]:
    parts = flat.split([parameter.numel() for parameter in parameters])
    return [part.view(parameter.shape) for part, parameter in zip(parts, parameters, strict=True)]
