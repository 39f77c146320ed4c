"""Flips, rotations, scaling and shifts, as one warp that is sampled at twice the resolution."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_utils.ops.upfirdn2d import upfirdn2d
from torch_utils.ops.warp import warp
from torch_utils.upload import Arrays
from training.draws import Array

# The low-pass filter of Daubechies' least asymmetric wavelet with six vanishing moments (sym6), scaled to sum 1.
LOWPASS = (
    *(0.010892349, 0.002468306, -0.0834316, -0.03416156, 0.34722894, 0.5569464),
    *(0.23895217, -0.05136248, -0.014891874, 0.03162528, 0.001249961, -0.005515934),
)
_UPSAMPLING = tuple(2 * tap for tap in reversed(LOWPASS))


def position_matrices(parameters: Arrays, count: int) -> Array:
    """Returns matrices [count, 3, 3] from an output position to an input position, both in pixels from the centre."""

    def values(name: str, width: int = 1, neutral: float = 0) -> Array:
        return parameters.get(name, np.full((count, width), neutral)).T

    def matrix(xx: Any = 1, xy: Any = 0, yx: Any = 0, yy: Any = 1, shift: Any = (0, 0)) -> Array:
        result = np.zeros((count, 3, 3))
        for place, entry in enumerate((xx, xy, shift[0], yx, yy, shift[1], 0, 0, 1)):
            result[:, place // 3, place % 3] = entry
        return result

    def rotation(angle: Array) -> Array:
        return matrix(np.cos(angle), -np.sin(angle), np.sin(angle), np.cos(angle))

    (scale,) = values("scale", neutral=1)
    (aniso,) = values("aniso", neutral=1)
    (first, second) = values("rotate", 2)
    return (
        matrix(xx=1 - 2 * values("xflip")[0])
        @ rotation(values("rotate90")[0] * math.pi / 2)
        @ matrix(shift=-values("xint", 2))
        @ matrix(xx=1 / scale, yy=1 / scale)
        @ rotation(first)
        @ matrix(xx=1 / aniso, yy=aniso)
        @ rotation(second)
        @ matrix(shift=-values("xfrac", 2))
    )


def warp_maps(matrices: Array) -> Array:
    """Turns matrices from `position_matrices` into the maps that `move` takes."""
    # In doubled pixels from the centres, point q reads linear @ q + offset.
    linear = matrices[:, :2, :2]
    offset = 0.5 * linear.sum(2) + 2 * matrices[:, :2, 2] - 0.5
    return np.concatenate([linear, offset[:, :, None]], axis=2)


def without_still_samples(maps: Array, side: int) -> tuple[Array, Array]:
    """Returns maps that put each unmoved sample out of reach, where the kernels do no work, and 1 for those samples.

    The low-pass undoes the upsampling to seven digits, so such a sample can be added to the result as it is.
    """
    still = (maps == np.eye(2, 3)).all((1, 2))
    maps = maps.copy()
    maps[still, 0, 2] = 8 * (side + len(LOWPASS))
    return maps, still.astype(float)


def move(images: Tensor, maps: Array | Tensor, still: Tensor | None = None) -> Tensor:
    """Warps each image by its map. `still` is the second result of `without_still_samples`."""
    rows, columns = (2 * side + len(LOWPASS) - 2 for side in images.shape[2:])
    moved = upfirdn2d(warp(images, maps, (rows, columns), _UPSAMPLING), LOWPASS, down=2)
    return moved if still is None else torch.addcmul(moved, images, still[:, None, None, None])
