"""Compares every kernel of a backend with the plain version, in double on the CPU."""

import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from torch_utils.ops.bias_act import Activation, bias_act
from torch_utils.ops.calls import Backend, KernelError, real_dtype
from torch_utils.ops.dispatch import using
from torch_utils.ops.keyed_random import Key, keyed_random
from torch_utils.ops.upfirdn2d import GEOMETRIES, upfirdn2d

_CPU = torch.device("cpu")
_NCHW, _NHWC = torch.contiguous_format, torch.channels_last

# A trial computes on a device, in a dtype, from inputs that every dtype holds exactly.
_Trial = Callable[[torch.device, torch.dtype], list[Tensor]]


def check_backend(backend: Backend, device: torch.device, dtype: torch.dtype) -> None:
    tolerance = max(2 * torch.finfo(dtype).eps, 64 * torch.finfo(real_dtype(dtype)).eps)
    with torch.inference_mode(False), torch.enable_grad():
        for name, trial in _trials():
            with using(None, _CPU):
                expected = trial(_CPU, torch.float64)
            with using(backend, device):
                found = trial(device, dtype)
            for right, result in zip(expected, found, strict=True):
                error = float(((result.cpu().double() - right).abs().max() / right.abs().max()).detach())
                if not error <= tolerance:
                    raise KernelError(f"{name} in {dtype} is off by {error:.2g} of its largest value")


def _trials() -> Iterator[tuple[str, _Trial]]:
    """Between them the shapes reach every CUDA entry point."""
    for shape, layout in (((2, 3, 5, 7), _NCHW), ((2, 3, 16, 32), _NCHW), ((2, 16, 3, 5), _NHWC)):
        yield "bias_act", functools.partial(_bias_act, shape, layout)
    for geometry in GEOMETRIES:
        for shape, layout in (((1, 3, 13, 15), _NCHW), ((1, 2, 19, 70), _NCHW), ((1, 18, 12, 13), _NHWC)):
            yield "upfirdn2d", functools.partial(_upfirdn2d, geometry, shape, layout)
    yield "keyed_random", _keyed_random


def _pattern(shape: tuple[int, ...], salt: int) -> Tensor:
    """Odd multiples of 1/32 within +-2."""
    return (torch.randint(-32, 32, shape, generator=torch.Generator().manual_seed(salt), device=_CPU) + 0.5) / 16


def _bias_act(
    shape: tuple[int, ...], layout: torch.memory_format, device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    x, by_y = (_pattern(shape, salt).to(device, dtype, memory_format=layout) for salt in (1, 2))
    bias = (_pattern(shape[1:2], 3) / 2).to(device, dtype)  # no sum lands on zero or on the clamp
    y = bias_act(x.requires_grad_(), bias, Activation(0.2, 1.5, 2.25))
    return [y, *torch.autograd.grad(y, x, by_y)]


def _upfirdn2d(
    geometry: tuple[int, int, int],
    shape: tuple[int, ...],
    layout: torch.memory_format,
    device: torch.device,
    dtype: torch.dtype,
) -> list[Tensor]:
    up, down, count = geometry
    x = _pattern(shape, 4).to(device, dtype, memory_format=layout)
    return [upfirdn2d(x, tuple(_pattern((count,), 5).tolist()), up=up, down=down, pad=(3, 2))]


def _keyed_random(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    key, samples = Key(0x123456789ABCDEF0, 77, 0xFEDCBA98), torch.tensor([5, 0, 70000], device=device)
    return [keyed_random(key, samples, 403, dtype, normal=normal) for normal in (False, True)]
