"""DiffAugment (Zhao et al., 2020), in place of ADA: python train.py --aug noaug --extend examples/diffaugment.py"""

import torch
from torch import Tensor

from training import Context


def augment(images: Tensor, context: Context) -> Tensor:
    brightness, saturation, contrast = context.uniform("colour", 3, 1, 1, 1).unbind(1)
    images = images + brightness - 0.5
    images = torch.lerp(images.mean(1, keepdim=True), images, 2 * saturation)
    images = torch.lerp(images.mean((1, 2, 3), keepdim=True), images, contrast + 0.5)

    hole = torch.ones_like(brightness, dtype=torch.bool)
    for axis in (2, 3):
        side = images.shape[axis]
        places = torch.arange(side, device=images.device).view(-1, *[1] * (3 - axis))
        shift, centre = context.uniform(f"axis {axis}", 2, 1, 1, 1).unbind(1)
        # Each image moves by up to an eighth of its side, and zeros come in at the edge.
        reach = round(side / 8)
        sources = places + (shift * (2 * reach + 1)).long() - reach
        images = images.gather(axis, sources.clamp(0, side - 1).expand_as(images)) * (sources >= 0) * (sources < side)
        # Then a hole of half its side is cut out, anywhere.
        hole = hole & ((places + 0.5 - centre * side).abs() < side / 4)
    return images * ~hole
