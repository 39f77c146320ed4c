"""Opens the networks that the first release's users saved with plain `pickle.dump` or `torch.save`.

Such a pickle names classes of layers that are gone. Their tensors are collected, and the network is built again.
"""

from collections.abc import Collection
from typing import Any

from torch import nn

from training.networks.skeletons import skeleton


class _EarlierLayer(nn.Module):
    pass


def earlier_class(name: str, names: Collection[str]) -> type[nn.Module]:
    """Serves a module's `__getattr__`. `names` are the classes that the module had in the first release."""
    if name not in names:
        raise AttributeError(name)
    return _EarlierLayer


def present_state(network_class: type[nn.Module], state: dict[str, Any]) -> dict[str, Any]:
    """Returns the pickled state of a generator or a discriminator, as today's classes have it."""
    if "init_kwargs" not in state:
        return state
    earlier = _EarlierLayer()
    earlier.__setstate__(state)
    network = skeleton(network_class, state["init_kwargs"])
    network.load_state_dict(earlier.state_dict(), assign=True)
    for name, parameter in earlier.named_parameters():
        network.get_parameter(name).requires_grad_(parameter.requires_grad)
    return vars(network.train(earlier.training))
