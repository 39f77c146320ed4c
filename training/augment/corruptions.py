"""Band filtering, blurring and cutout."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.grad import conv2d_input

from torch_utils.ops.reflect import reflect
from training.draws import Array

# Roughly how the power of a natural image is divided among the four bands.
_BAND_POWER = np.array([10, 1, 1, 1]) / 13


@functools.cache
def filter_bank() -> Array:
    """Returns the taps [4, 43] of four octave bands, the lowest first, that sum to the identity.

    Each round moves the bands down an octave, and gives the top octave to the next band.
    """
    half_band = np.array([-1, 0, 9, 16, 9, 0, -1]) / 32  # the autocorrelation of the four-tap Daubechies filter
    bands = [np.ones(1)]
    for _ in range(3):
        bands = [np.convolve(np.kron(band, [1, 0])[:-1], half_band) for band in bands]
        bands.append(np.pad(np.eye(7)[3] - half_band, (len(bands[0]) - 7) // 2))
    return np.stack(bands)


def band_taps(gains: Array, channels: int) -> Array:
    """Returns taps for each channel that amplify the four bands by `gains` [N, 4], and keep the expected power."""
    norms = np.sqrt(1 + _BAND_POWER * (gains**2 - 1))
    return np.repeat(gains / norms.prod(1, keepdims=True) @ filter_bank(), channels, axis=0)


def filter_bands(images: Tensor, taps: Tensor) -> Tensor:
    x = images.flatten(0, 1)[None]
    missing = [taps.shape[1] // 2] * 2
    # An image that is smaller than the filter takes several reflections. The whole ones come first, so that each
    # mirrors at a true edge.
    while any(missing):
        rows, columns = (min(more, side - 1) for more, side in zip(missing, images.shape[2:], strict=True))
        x = reflect(x, columns, rows)
        missing = [missing[0] - rows, missing[1] - columns]
    return _separably(x, taps).reshape(images.shape)


def blur_taps(sigma: float, reach: int, planes: int) -> Array:
    """Returns taps [planes, 2 * reach + 1] of `2 ** -(i / sigma) ** 2` up to three sigmas, which sum to 1."""
    places = np.arange(-reach, reach + 1)
    taps = np.exp2(-np.square(places / max(sigma, 1e-3))) * (np.abs(places) <= 3 * sigma)
    return np.tile(taps / taps.sum(), (planes, 1))


def blur(images: Tensor, taps: Tensor) -> Tensor:
    """Filters each channel with its row of `taps`, with zeros beyond the edges."""
    return _separably(F.pad(images.flatten(0, 1)[None], [taps.shape[1] // 2] * 4), taps).reshape(images.shape)


def cutout_lines(centres: Array, width: int, height: int) -> Array:
    """Returns 1 for the columns and then the rows, [N, width + height], within a quarter side of `centres`."""
    axes = ((np.arange(side) + 0.5) / side - centres[:, axis, None] for axis, side in enumerate((width, height)))
    return (np.abs(np.concatenate(list(axes), axis=1)) < 0.25).astype(float)


def cut_out(images: Tensor, lines: Tensor) -> Tensor:
    columns, rows = lines.split([images.shape[3], images.shape[2]], dim=1)
    return images * (1 - rows[:, None, :, None] * columns[:, None, None, :])


def _separably(planes: Tensor, taps: Tensor) -> Tensor:
    return _Filter.apply(_Filter.apply(planes, taps[:, None, None, :]), taps[:, None, :, None])


class _Filter(torch.autograd.Function):
    """Convolves each channel with a filter of its own. This and `_Transpose` are each other's derivative.

    Torch's own second derivative would also compute one with respect to the taps, in a convolution for each channel.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor) -> Tensor:
        ctx.save_for_backward(taps)
        ctx.shape = x.shape
        return F.conv2d(x, taps, groups=len(taps))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Transpose.apply(gradient, *ctx.saved_tensors, ctx.shape), None


class _Transpose(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, taps: Tensor, shape: torch.Size) -> Tensor:
        ctx.save_for_backward(taps)
        return conv2d_input(shape, taps, y, groups=len(taps))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Filter.apply(gradient, *ctx.saved_tensors), None, None
