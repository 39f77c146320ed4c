"""Inception v3 (Szegedy et al., 2015), as in TensorFlow's graph of 2015-12-05, on which FID is defined.

It takes its layers' sizes from torch-fidelity's file of that graph's weights. It is written out here because that
library needs a torchvision that matches the user's build of torch.
"""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_CLASSES = 1008
_NORM_EPSILON = 0.001

_Tensors = Mapping[str, Tensor]


class Inception(nn.Module):
    """Maps RGB images of 299 px in -1..1 to their pooled features, or with `logits` to the logits less their bias."""

    def __init__(self, file: Path, logits: bool) -> None:
        super().__init__()
        tensors = torch.load(file, map_location="cpu", weights_only=True)
        # torchvision's Inception has the same names and 1,000 classes, and would give other scores without an error.
        if (classes := len(tensors["fc.weight"])) != _CLASSES:
            raise ValueError(f"it has {classes} classes, and the network of 2015 has {_CLASSES}")
        self.classifier = nn.Parameter(tensors["fc.weight"].float()) if logits else None
        self.layers = nn.Sequential(
            _Convolution(tensors, "Conv2d_1a_3x3", stride=2, padded=False),
            _Convolution(tensors, "Conv2d_2a_3x3", padded=False),
            _Convolution(tensors, "Conv2d_2b_3x3"),
            nn.MaxPool2d(3, 2),
            _Convolution(tensors, "Conv2d_3b_1x1"),
            _Convolution(tensors, "Conv2d_4a_3x3", padded=False),
            nn.MaxPool2d(3, 2),
            # The grid has a side of 35 here, and each reduction about halves it.
            *(_block(tensors, f"Mixed_5{letter}", {"5x5": 2, "3x3dbl": 3}) for letter in "bcd"),
            _reduction(tensors, "Mixed_6a", {"3x3": 1, "3x3dbl": 3}),
            *(_block(tensors, f"Mixed_6{letter}", {"7x7": 3, "7x7dbl": 5}) for letter in "bcde"),
            _reduction(tensors, "Mixed_7a", {"3x3": 2, "7x7x3": 4}),
            _forked_block(tensors, "Mixed_7b", _average_pool()),
            # The paper has an average here too, but the graph takes the maximum.
            _forked_block(tensors, "Mixed_7c", nn.MaxPool2d(3, 1, 1)),
        )

    def forward(self, images: Tensor) -> Tensor:
        features = self.layers(images).mean((2, 3))
        return features if self.classifier is None else F.linear(features, self.classifier)


class _Convolution(nn.Module):
    """A convolution with its batch normalisation folded in, and its ReLU."""

    def __init__(self, tensors: _Tensors, name: str, stride: int = 1, padded: bool = True) -> None:
        super().__init__()
        weight, gain, bias, mean, variance = (
            tensors[f"{name}.{part}"].float()
            for part in ("conv.weight", "bn.weight", "bn.bias", "bn.running_mean", "bn.running_var")
        )
        scale = gain / (variance + _NORM_EPSILON).sqrt()
        self.weight = nn.Parameter(weight * scale[:, None, None, None])
        self.bias = nn.Parameter(bias - mean * scale)
        self._stride = stride
        self._padding = [side // 2 if padded else 0 for side in weight.shape[2:]]

    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.weight, self.bias, self._stride, self._padding).relu_()


class _Branches(nn.ModuleList):
    """Gives each branch the same input, and joins their channels."""

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x) for branch in self], 1)


def _block(tensors: _Tensors, name: str, depths: Mapping[str, int]) -> nn.Module:
    """`depths` gives the name and the number of convolutions of each branch between the first and the pool's."""
    chains = (_chain(tensors, f"{name}.branch{branch}", depth) for branch, depth in depths.items())
    return _with_outer_branches(tensors, name, _average_pool(), *chains)


def _forked_block(tensors: _Tensors, name: str, pool: nn.Module) -> nn.Module:
    """Each of its inner branches ends in two convolutions side by side, one along the rows and one down the columns."""

    def forked(branch: str, depth: int) -> nn.Module:
        stem = (_Convolution(tensors, f"{branch}_{place}") for place in range(1, depth))
        return nn.Sequential(*stem, _Branches(_Convolution(tensors, f"{branch}_{depth}{side}") for side in "ab"))

    return _with_outer_branches(tensors, name, pool, forked(f"{name}.branch3x3", 2), forked(f"{name}.branch3x3dbl", 3))


def _reduction(tensors: _Tensors, name: str, depths: Mapping[str, int]) -> nn.Module:
    chains = (_chain(tensors, f"{name}.branch{branch}", depth, reduces=True) for branch, depth in depths.items())
    return _Branches([*chains, nn.MaxPool2d(3, 2)])


def _with_outer_branches(tensors: _Tensors, name: str, pool: nn.Module, *inner: nn.Module) -> nn.Module:
    pooled = nn.Sequential(pool, _Convolution(tensors, f"{name}.branch_pool"))
    return _Branches([_Convolution(tensors, f"{name}.branch1x1"), *inner, pooled])


def _chain(tensors: _Tensors, branch: str, depth: int, reduces: bool = False) -> nn.Module:
    """Returns convolutions in a row. The file numbers them from 1, unless there is only one."""
    *first, last = [f"{branch}_{place + 1}" for place in range(depth)] if depth > 1 else [branch]
    return nn.Sequential(
        *(_Convolution(tensors, name) for name in first),
        _Convolution(tensors, last, stride=2 if reduces else 1, padded=not reduces),
    )


def _average_pool() -> nn.Module:
    # TensorFlow leaves the padding out of an average.
    return nn.AvgPool2d(3, 1, 1, count_include_pad=False)
