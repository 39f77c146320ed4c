"""Adam, on parameters that are views of one flat tensor."""

import torch
from torch import Tensor, nn

from torch_utils.ops.adam import Average, adam_update

# StyleGAN2 sets beta1 to 0, so there is no first moment to keep.
_BETA2 = 0.99


def flatten_parameters(parameters: list[nn.Parameter]) -> Tensor:
    """Makes the parameters views of one new flat tensor, and returns that tensor."""
    flat = nn.utils.parameters_to_vector(parameters).detach()
    for parameter, part in zip(parameters, flat.split([parameter.numel() for parameter in parameters]), strict=True):
        parameter.data = part.view(parameter.shape)
    return flat


class FlatAdam:
    """An Adam optimiser for those of a network's parameters that require a gradient."""

    def __init__(self, network: nn.Module, lr: float, reg_interval: int) -> None:
        self._named = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
        self.parameters = list(self._named.values())
        self.weights = flatten_parameters(self.parameters)
        self.second_moment = torch.zeros_like(self.weights)
        self.updates = 0
        # A lazy regulariser adds one update to every `reg_interval` main ones. The learning rate and beta2 are
        # corrected for that, so that they do as much in a step as they would without it.
        lazy = reg_interval / (reg_interval + 1)
        self._lr = lr * lazy
        self._beta2 = _BETA2**lazy

    def moments(self) -> dict[str, Tensor]:
        """Returns each parameter's part of the second moment, by its name."""
        parts = self.second_moment.split([parameter.numel() for parameter in self.parameters])
        return {name: part.view(p.shape) for (name, p), part in zip(self._named.items(), parts, strict=True)}

    def take_gradient(self, extra_sums: Tensor | None = None, out: Tensor | None = None) -> Tensor:
        """Returns the parameters' gradients and then any `extra_sums` as one vector, and clears each `.grad`.

        That takes one kernel launch, where autograd would take one for each parameter to add to a flat buffer.
        """
        parts = [p.new_zeros(p.numel()) if p.grad is None else p.grad.reshape(-1) for p in self.parameters]
        for parameter in self.parameters:
            parameter.grad = None
        return torch.cat(parts if extra_sums is None else [*parts, extra_sums], out=out)

    def update(self, gradient: Tensor, average: Average | None = None, lr_factor: float = 1) -> None:
        self.updates += 1
        adam_update(
            gradient, self.weights, self.second_moment, self._lr * lr_factor, self._beta2, self.updates, average
        )
