"""Flips, rotations, scaling and shifts, as one warp that is sampled at twice the resolution."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from torch_utils.ops.upfirdn2d import upfirdn2d
from training.augment.parameters import Parameters
from training.draws import Array, upload

# The low-pass filter of Daubechies' least asymmetric wavelet with six vanishing moments (sym6), scaled to sum 1.
LOWPASS = (
    *(0.010892349, 0.002468306, -0.0834316, -0.03416156, 0.34722894, 0.5569464),
    *(0.23895217, -0.05136248, -0.014891874, 0.03162528, 0.001249961, -0.005515934),
)
_UPSAMPLING = tuple(2 * tap for tap in reversed(LOWPASS))


def position_matrices(parameters: Parameters, count: int) -> Array:
    """[count, 3, 3], from an output position to an input position, both in pixels from the centre."""

    def values(name: str, width: int = 1, neutral: float = 0) -> Array:
        return parameters.get(name, np.full((count, width), neutral)).T

    def matrix(xx: Any = 1, xy: Any = 0, yx: Any = 0, yy: Any = 1, shift: Any = (0, 0)) -> Array:
        result = np.zeros((count, 3, 3))
        for place, entry in enumerate((xx, xy, shift[0], yx, yy, shift[1], 0, 0, 1)):
            result[:, place // 3, place % 3] = entry
        return result

    def rotation(angle: Array) -> Array:
        return matrix(np.cos(angle), -np.sin(angle), np.sin(angle), np.cos(angle))

    (scale,), (aniso,), (first, second) = values("scale", neutral=1), values("aniso", neutral=1), values("rotate", 2)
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


def warp(images: Tensor, matrices: Array) -> Tensor:
    side = images.shape[-1]
    points = 2 * (side + 6)
    # In doubled pixels from the centres, point q reads linear @ q + offset.
    linear = matrices[:, :2, :2]
    offset = 0.5 * linear.sum(2) + 2 * matrices[:, :2, 2] - 0.5

    # Reflect only as far as the points and the filter reach, rounded up so that few shapes occur.
    reach = (np.abs(linear).sum(2) * points / 2 + np.abs(offset)).max() / 2 + 5 - side / 2
    unit = max(side // 8, 4)
    margin = min(math.ceil(max(reach, 0) / unit) * unit, side - 1)
    doubled = upfirdn2d(F.pad(images, [margin] * 4, mode="reflect"), _UPSAMPLING, up=2, pad=(6, 5))

    rows = upload(np.stack([linear[:, :, 0], linear[:, :, 1], offset]) / (side + 2 * margin), images)
    along_x, along_y, start = rows[:, :, None, None, :]
    steps = torch.arange(points, dtype=images.dtype, device=images.device) - (points - 1) / 2
    grid = along_x * steps[:, None] + (along_y * steps[:, None, None] + start)  # [N, points, points, 2]
    return upfirdn2d(_Sample.apply(doubled, grid), LOWPASS, down=2, pad=(-1, -1))


class _Sample(torch.autograd.Function):
    """Bilinear sampling and `_Scatter` are each other's derivative. In torch 2.7 grid_sample has no second one."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, grid: Tensor) -> Tensor:
        ctx.save_for_backward(grid)
        ctx.shape = images.shape
        return F.grid_sample(images, grid, align_corners=False)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Scatter.apply(gradient, *ctx.saved_tensors, ctx.shape), None


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, grid: Tensor, shape: torch.Size) -> Tensor:
        ctx.save_for_backward(grid)
        images = values.new_zeros(()).expand(shape)  # only their shape matters to this gradient
        return torch.ops.aten.grid_sampler_2d_backward(values, images, grid, 0, 0, False, [True, False])[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Sample.apply(gradient, *ctx.saved_tensors), None, None
