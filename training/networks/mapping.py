"""The mapping network, from a latent and a label to w."""

import torch
from torch import Tensor

from torch_utils.snapshots.portable_networks import MappingNetwork, checked
from training.networks.hooks import register
from training.networks.layers import dense


class Mapping(MappingNetwork):
    def to_w(self, z: Tensor | None, c: Tensor | None) -> Tensor:
        """Returns one w for each sample, as [N, w_dim], by the kernels."""
        dtype = next(self.parameters()).dtype
        parts = [checked("z", z, self.z_dim).to(dtype)] if self.z_dim else []
        if self.c_dim:
            parts.append(dense(self.embed, checked("c", c, self.c_dim).to(dtype)))
        x = torch.cat([part * (part.square().mean(1, keepdim=True) + 1e-8).rsqrt() for part in parts], dim=1)
        for depth in range(self.num_layers):
            x = dense(getattr(self, f"fc{depth}"), x)
        return x


register(Mapping)
