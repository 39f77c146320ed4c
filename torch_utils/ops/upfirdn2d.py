"""Upsampling, a separable FIR filter and downsampling in one pass."""

import functools
import math
from ctypes import c_int32, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from torch_utils.ops.calls import Backend, Call, Defines, Launch, Number, check_size, divide_up, layout_of
from torch_utils.ops.dispatch import backend_for

# The (up, down, taps) that have kernels: the networks' blur and the augmentation's low-pass. Closed under adjoints.
GEOMETRIES = ((1, 1, 4), (2, 1, 4), (1, 2, 4), (2, 1, 12), (1, 2, 12))


class _Filter(NamedTuple):
    taps: tuple[float, ...]
    up: int
    down: int
    before: int

    def adjoint(self) -> "_Filter":
        return _Filter(self.taps[::-1], self.down, self.up, len(self.taps) - 1 - self.before)


def upfirdn2d(
    x: Tensor, taps: tuple[float, ...], *, up: int = 1, down: int = 1, pad: tuple[int, int] = (0, 0)
) -> Tensor:
    """Resample an [N, C, H, W] tensor. Differentiable to any order.

    Along each axis: put `up - 1` zeros after each pixel, pad (negative numbers crop), correlate with `taps`,
    and keep every `down`-th value from the first.
    """
    if (up, down, len(taps)) not in GEOMETRIES:
        raise ValueError(f"There is no kernel for up={up}, down={down} and {len(taps)} taps.")
    height, width = ((side * up + sum(pad) - len(taps)) // down + 1 for side in x.shape[2:])
    if min(height, width) < 1:
        raise ValueError(f"An image of {list(x.shape[2:])} with padding {pad} is smaller than the filter.")
    return _Resample.apply(x, _Filter(taps, up, down, pad[0]), (height, width))


class _Resample(torch.autograd.Function):
    """The plain version goes through here too: torch's own second derivative of a grouped convolution is very slow."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, fir: _Filter, size: tuple[int, int]) -> Tensor:
        ctx.adjoint = fir.adjoint(), tuple(x.shape[2:])
        backend = backend_for(x.device, x.dtype)
        return _plain(x, fir, size) if backend is None or x.numel() == 0 else _run(x, fir, size, backend)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _Resample.apply(gradient, *ctx.adjoint), None, None


def _plain(x: Tensor, fir: _Filter, size: tuple[int, int]) -> Tensor:
    batch, channels, height, width = x.shape
    if fir.up > 1:
        spread = x.new_zeros(batch, channels, height * fir.up, width * fir.up)
        spread[:, :, :: fir.up, :: fir.up] = x
        x = spread
    below, right = ((out - 1) * fir.down + len(fir.taps) - fir.before - x.shape[2 + i] for i, out in enumerate(size))
    x = F.pad(x, (fir.before, right, fir.before, below))
    taps = _taps_tensor(fir.taps, x.dtype, x.device)
    if len(taps) <= 4:
        return F.conv2d(x, torch.outer(taps, taps).expand(channels, 1, -1, -1), stride=fir.down, groups=channels)
    x = F.conv2d(x, taps.expand(channels, 1, 1, -1), stride=(1, fir.down), groups=channels)
    return F.conv2d(x, taps[:, None].expand(channels, 1, -1, 1), stride=(fir.down, 1), groups=channels)


@functools.lru_cache(maxsize=64)
def _taps_tensor(taps: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor(taps, dtype=dtype, device=device)


@functools.cache
def _tiles(down: int, taps: int) -> dict[str, tuple[int, int, int, int]]:
    """Output tiles as (outer, height, width, inner). In double each fits the 48 KiB of shared memory of every card."""
    return {
        "wide": (1, 16 // down, 64 // down, 1),
        "small": (2, 18 // down, 18 // down, 1),  # 18, since the blur makes sides of 2^n + 1
        "deep": (1, 8 // down, 8 // down, 16 if taps == 4 else 8),
    }


@functools.cache
def _defines(up: int, down: int, taps: int) -> Defines:
    shapes = ((f"{name.upper()}_TILE", ", ".join(map(str, tile))) for name, tile in _tiles(down, taps).items())
    return ("UP", up), ("DOWN", down), ("TAPS", taps), *shapes


class UpFirDnCall(Call):
    source = "upfirdn2d"
    variants = tuple(_defines(*geometry) for geometry in GEOMETRIES)
    _fields_ = (
        *((name, c_void_p) for name in ("x", "out")),
        *((name, c_int32) for name in ("outer", "inner", "in_height", "in_width", "out_height", "out_width")),
        *((name, c_int32) for name in ("up", "down", "before", "tap_count")),
        ("taps", Number * 12),
    )

    def cuda_launch(self) -> Launch:
        name = "deep" if self.inner > 1 else "small" if self.out_width * self.down <= 36 else "wide"
        shape = self.outer, self.out_height, self.out_width, self.inner
        blocks = math.prod(map(divide_up, shape, _tiles(self.down, self.tap_count)[name]))
        return Launch(f"upfirdn2d_{name}", blocks, _defines(self.up, self.down, self.tap_count))


def _run(x: Tensor, fir: _Filter, size: tuple[int, int], backend: Backend) -> Tensor:
    batch, channels, height, width = x.shape
    check_size(x.numel(), batch * channels * math.prod(size))
    layout = layout_of(x)
    inner = channels if layout == torch.channels_last else 1
    out = torch.empty((batch, channels, *size), dtype=x.dtype, device=x.device, memory_format=layout)
    call = UpFirDnCall(
        x.dtype,
        x=x.contiguous(memory_format=layout),
        out=out,
        outer=batch * channels // inner,
        inner=inner,
        in_height=height,
        in_width=width,
        out_height=size[0],
        out_width=size[1],
        up=fir.up,
        down=fir.down,
        before=fir.before,
        tap_count=len(fir.taps),
        taps=tuple((tap, tap) for tap in fir.taps),
    )
    backend.run(call)
    return out
