"""What a snapshot of a generator alone holds under "D", by stylegan2-hetero (MIT licence).

NVIDIA's reader refuses a file whose "D" is not a module. Such a snapshot carries this text for readers that execute it,
so it must run on anything from Python 3.7 and torch 1.7.1, as `portable_networks.py` does.
"""

from typing import Any, NoReturn

from torch import nn


class NoDiscriminator(nn.Module):
    """Has no tensors, so a trainer that copies tensors by name keeps all of its own new discriminator."""

    def __init__(self, **options: Any) -> None:
        # Programs rebuild each network with changed options, for example to run it in 16 bits, so any are accepted.
        super().__init__()
        vars(self).update(_init_args=(), _init_kwargs=options)

    def forward(self, *inputs: Any, **options: Any) -> NoReturn:
        raise RuntimeError("This snapshot holds only a generator. It has no discriminator to call.")
