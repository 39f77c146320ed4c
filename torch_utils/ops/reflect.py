"""Padding by reflection. On a card, torch's own adds up its gradient in no fixed order, so it is not reproducible."""

import torch
from torch import Tensor


def reflect(images: Tensor, columns: int, rows: int) -> Tensor:
    """Pads each side by `columns`, and the top and bottom by `rows`. Both must be fewer than the images have."""
    for axis, count in ((-1, columns), (-2, rows)):
        if count:
            before, after = images.narrow(axis, 1, count), images.narrow(axis, -count - 1, count)
            images = torch.cat([before.flip(axis), images, after.flip(axis)], axis)
    return images
