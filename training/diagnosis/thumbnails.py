"""Shrinks images to the few pixels by which they are compared."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from training.scoring.sampling import on_white

# At this side a copy is still a copy if it is blurred, or off by a few pixels.
_SHORT_SIDE = 16
_MAX_LONG_SIDE = 64
# No more values than this are converted to floats at once, unless one image has more.
_VALUES_AT_ONCE = 1 << 18


def thumbnails(pixels: NDArray[np.uint8]) -> Tensor:
    """Returns images [N, channels, height, width] averaged down, in -1..1, with any transparency laid on white."""
    scale = min(_SHORT_SIDE / min(pixels.shape[2:]), 1)
    height, width = (min(round(side * scale), _MAX_LONG_SIDE) for side in pixels.shape[2:])

    def shrink(part: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(on_white(part / 127.5 - 1), (height, width))

    parts = torch.from_numpy(pixels).split(max(_VALUES_AT_ONCE // pixels[0].size, 1))
    return torch.cat(list(map(shrink, parts)))
