"""LPIPS, the perceptual distance of Zhang et al. (2018), in its version 0.1 on VGG16."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dnnlib.errors import InputError
from metrics.vgg import Trunk
from metrics.weights import loading, locate

# VGG16 halves an image four times, so a smaller one is enlarged first.
_MIN_SIDE = 16


class Lpips(nn.Module):
    def __init__(self, linear_file: Path, vgg_file: Path) -> None:
        super().__init__()
        self.trunk = Trunk(vgg_file)
        linear = torch.load(linear_file, map_location="cpu", weights_only=True)
        self.gains = nn.ParameterList(
            nn.Parameter(linear[f"lin{stage}.model.1.weight"].sqrt(), requires_grad=False) for stage in range(5)
        )

    def embed(self, images: Tensor) -> Tensor:
        """Maps images [N, 1 or 3, H, W] in -1..1 to rows [N, D], whose squared distances are the images' LPIPS."""
        if min(images.shape[2:]) < _MIN_SIDE:
            images = F.interpolate(images, [max(side, _MIN_SIDE) for side in images.shape[2:]])
        parts = []
        for x, gain in zip(self.trunk((images.to(self.gains[0].dtype) + 1) / 2), self.gains, strict=True):
            # The floor keeps the gradient finite where every channel is off.
            length = x.square().sum(1, keepdim=True).clamp(min=1e-20).sqrt()
            parts.append((x / length * (gain / (x.shape[2] * x.shape[3]) ** 0.5)).flatten(1))
        return torch.cat(parts, dim=1)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        return (self.embed(first) - self.embed(second)).square().sum(1)


def load_lpips(weights: Path | None = None) -> Lpips:
    """Returns the frozen LPIPS network, on the CPU. `weights` is a folder, as for --weights."""
    try:
        found = locate("lpips", weights)
        with loading(found):
            return Lpips(*found.files)
    except InputError as error:
        raise InputError(f"LPIPS: {error}") from None
