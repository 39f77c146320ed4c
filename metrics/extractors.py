"""The networks that turn images into features: uint8 [N, 1 or 3, H, W] to float32 [N, D]."""

import pickle
import sys
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dnnlib.errors import InputError
from metrics.dinov2 import Dinov2
from metrics.inception import Inception
from metrics.lpips import Lpips
from metrics.vgg import Trunk, dense_layers, imagenet_normalised
from metrics.weights import Weights, loading

# VGG16 and DINOv2 take images of this side.
_INPUT_SIDE = 224
_INCEPTION_SIDE = 299


def load_extractor(weights: Weights, logits: bool = False) -> nn.Module:
    """Returns the frozen network, on the CPU. LPIPS alone takes pairs of images, and only Inception has `logits`."""
    # torch's layers draw initial weights, which must not advance the caller's random generator.
    with loading(weights), torch.random.fork_rng(devices=[]):
        network: nn.Module
        if weights.extractor == "inception":
            network = _Inception(weights.files[0], logits)
        elif weights.extractor == "vgg16":
            network = _Vgg16(weights.files[0])
        elif weights.extractor == "lpips":
            network = Lpips(*weights.files)
        else:
            network = _Dinov2(*weights.files)
    return network.eval().requires_grad_(False)


def try_loading() -> None:
    """Loads the Weights that are pickled on stdin, and exits with any error. `find_weights` runs it in a child."""
    try:
        load_extractor(pickle.load(sys.stdin.buffer))
    except InputError as error:
        sys.exit(str(error))


class _Inception(nn.Module):
    def __init__(self, file: Path, logits: bool) -> None:
        super().__init__()
        self.network = Inception(file, logits)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.network(_resized_from_corner(pixels / 128 - 1, _INCEPTION_SIDE).expand(-1, 3, -1, -1))


class _Vgg16(nn.Module):
    """Gives the activations of VGG16's second dense layer, as Kynkäänniemi et al. (2019) take them."""

    def __init__(self, file: Path) -> None:
        super().__init__()
        self.trunk = Trunk(file)
        self.dense = dense_layers(file)

    def forward(self, pixels: Tensor) -> Tensor:
        *_, x = self.trunk(_resized_from_corner(pixels / 255, _INPUT_SIDE))
        return self.dense(F.max_pool2d(x, 2).flatten(1))


class _Dinov2(nn.Module):
    def __init__(self, config_file: Path, file: Path) -> None:
        super().__init__()
        self.network = Dinov2(config_file, file, _INPUT_SIDE)

    def forward(self, pixels: Tensor) -> Tensor:
        # With antialiasing, this is the bicubic filter that Pillow has.
        images = F.interpolate(pixels / 255, (_INPUT_SIDE, _INPUT_SIDE), mode="bicubic", antialias=True)
        return self.network(imagenet_normalised(images))


def _resized_from_corner(images: Tensor, side: int) -> Tensor:
    """Resizes to a square, linearly, with the first pixels aligned and no antialiasing.

    That is how TensorFlow 1 resized, and torch-fidelity does the same.
    """
    for axis in (2, 3):
        size = images.shape[axis]
        # The positions are counted in parts of a pixel, `side` to each, so that they are exact.
        positions = torch.arange(side, device=images.device) * size
        before = positions // side
        after = (before + 1).clamp(max=size - 1)
        fraction = (positions % side / side).view(-1, *[1] * (3 - axis))
        images = images.index_select(axis, before).lerp(images.index_select(axis, after), fraction)
    return images
