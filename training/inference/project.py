"""Finds the w whose image is nearest to a picture."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from torch_utils.snapshots.portable_networks import SynthesisLayer
from training.networks.generator import Generator
from training.networks.numerics import Numerics
from training.scoring.sampling import on_white

_MEAN_OF = 10_000
_PEAK_LR = 0.1
_JITTER = 0.05
_NOISE_WEIGHT = 1e5
_LARGEST_COMPARED = 256


def project(
    G: Generator,
    target: Tensor,
    embed: Callable[[Tensor], Tensor],
    *,
    label: Tensor | None,
    steps: int,
    seed: int,
    per_layer: bool,
    own_noise: bool,
) -> Iterator[Tensor]:
    """Yields [num_ws, w_dim] after each step. `target` is [1, channels, height, width] in -1..1, on G's device.

    `per_layer` gives each layer a w of its own. Without `own_noise`, fresh noise planes are optimised too, and dropped.
    """
    # In float32: the gradient of a mean over all pixels would vanish in 16 bits.
    source = torch.Generator().manual_seed(seed)
    numerics = Numerics()

    def normal(*shape: int) -> Tensor:  # on the host, so that the seed means the same on every device
        return torch.randn(shape, generator=source).to(target.device)

    samples = G.mapping.to_w(normal(_MEAN_OF, G.z_dim), None if label is None else label.expand(_MEAN_OF, -1))
    spread = samples.var(0, correction=0).sum().sqrt()
    w = samples.mean(0).repeat(G.num_ws if per_layer else 1, 1).requires_grad_()
    planes = [] if own_noise else [normal(*layer.noise_const.shape).requires_grad_() for layer in G.synthesis.convs]
    optimiser = torch.optim.Adam([w, *planes])
    wanted = embed(compared(target))

    def noise(layer: SynthesisLayer, place: int) -> Tensor:
        return layer.noise_const if own_noise else planes[place]

    for step in range(steps):
        progress = step / steps
        optimiser.param_groups[0]["lr"] = learning_rate(progress)
        jittered = w + normal(*w.shape) * (_JITTER * spread * max(0, 1 - progress / 0.75) ** 2)
        image = G.synthesis.draw(jittered.expand(1, G.num_ws, -1), noise, numerics)
        loss = (embed(compared(image)) - wanted).square().sum() + _NOISE_WEIGHT * sum(map(autocorrelation, planes))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        with torch.no_grad():
            for plane in planes:
                plane.sub_(plane.mean()).mul_(plane.square().mean().rsqrt())
        yield w.detach().expand(G.num_ws, -1).clone()


def compared(images: Tensor) -> Tensor:
    """Shrinks images to the size at which their distance is measured."""
    images = on_white(images)
    factor = math.isqrt(math.prod(images.shape[2:])) // _LARGEST_COMPARED
    return functional.avg_pool2d(images, factor) if factor > 1 else images


def learning_rate(progress: float) -> float:
    """Returns the learning rate at `progress` in 0..1: a linear warm-up, a plateau and a cosine decay."""
    return _PEAK_LR * min(1, progress / 0.05) * (1 - math.cos(math.pi * min(1, (1 - progress) / 0.25))) / 2


def autocorrelation(plane: Tensor) -> Tensor:
    """Returns the squared autocorrelation at a shift of one pixel on each axis, summed over scales down to 8 px."""
    own = (plane * plane.roll(1, 0)).mean().square() + (plane * plane.roll(1, 1)).mean().square()
    return own if min(plane.shape) <= 8 else own + autocorrelation(functional.avg_pool2d(plane[None], 2)[0])
