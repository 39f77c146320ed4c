"""Bias, leaky ReLU, gain and clamp in one pass."""

import math
from ctypes import c_uint32, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from torch_utils.ops.calls import THREADS, Backend, Call, Launch, Number, check_size, divide_up, layout_of, real_dtype
from torch_utils.ops.dispatch import backend_for


class Activation(NamedTuple):
    """clamp(leaky_relu(x, slope) * gain, +-clamp), with a positive slope and gain. A slope of 1 is linear."""

    slope: float = 1.0
    gain: float = 1.0
    clamp: float | None = None


def bias_act(x: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    """Activate `x + bias`, where x is [N, C, ...] and the bias [C]. Differentiable to any order."""
    if bias is not None and (bias.shape != x.shape[1:2] or bias.device != x.device):
        raise ValueError(f"A bias {list(bias.shape)} on {bias.device} does not fit {list(x.shape)} on {x.device}.")
    backend = backend_for(x.device, x.dtype)
    if backend is None or x.numel() == 0:
        return _plain(x, bias, activation)
    check_size(x.numel())
    return _BiasAct.apply(x, None if bias is None else bias.to(real_dtype(x.dtype)), activation, backend)


def _plain(x: Tensor, bias: Tensor | None, activation: Activation) -> Tensor:
    slope, gain, clamp = activation
    if bias is not None:
        x = x + bias.to(x.dtype).reshape(-1, *[1] * (x.ndim - 2))
    if slope != 1:
        x = F.leaky_relu(x, slope)
    if gain != 1:
        x = x * gain
    return x if clamp is None else x.clamp(-clamp, clamp)


class _BiasAct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, activation: Activation, backend: Backend) -> Tensor:
        y = _run(x.contiguous(memory_format=layout_of(x)), bias, None, activation, backend)
        ctx.save_for_backward(y)  # y has the sign of x + bias, and the next layer keeps it anyway
        ctx.settings = activation, backend
        return y

    @staticmethod
    def backward(ctx: Any, by_y: Tensor) -> tuple[Tensor, Tensor | None, None, None]:
        # Detached, since the slope is piecewise constant: no second derivative flows into y.
        by_x = _Slope.apply(by_y, ctx.saved_tensors[0].detach(), *ctx.settings)
        by_bias = by_x.sum([0, *range(2, by_x.ndim)], dtype=real_dtype(by_x.dtype)) if ctx.needs_input_grad[1] else None
        return by_x, by_bias, None, None


class _Slope(torch.autograd.Function):
    """Multiplies by the activation's slope where it gave y. That is linear, and its own adjoint."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, activation: Activation, backend: Backend) -> Tensor:
        ctx.save_for_backward(y)
        ctx.settings = activation, backend
        return _run(x.contiguous(memory_format=layout_of(y)), None, y, activation, backend)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _Slope.apply(gradient, *ctx.saved_tensors, *ctx.settings), None, None, None


class BiasActCall(Call):
    source = "bias_act"
    _fields_ = (
        *((name, c_void_p) for name in ("x", "bias", "result", "out")),
        *((name, c_uint32) for name in ("size", "channels", "inner")),
        *((name, Number) for name in ("slope", "gain", "clamp")),
    )

    def cuda_launch(self) -> Launch:
        pack = 16 // self.dtype.itemsize
        aligned = all((address or 0) % 16 == 0 for address in (self.x, self.result, self.out))
        if aligned and (self.channels if self.inner == 1 else self.inner) % pack == 0:
            return Launch("bias_act_packed", divide_up(self.size, pack * THREADS))
        return Launch("bias_act_single", divide_up(self.size, THREADS))


def _run(x: Tensor, bias: Tensor | None, result: Tensor | None, activation: Activation, backend: Backend) -> Tensor:
    out = torch.empty_like(x, memory_format=layout_of(x))
    call = BiasActCall(
        x.dtype,
        x=x,
        bias=None if bias is None else bias.contiguous(),
        result=result,
        out=out,
        size=x.numel(),
        channels=x.shape[1],
        inner=math.prod(x.shape[2:]) if x.is_contiguous() else 1,
        slope=float(activation.slope),
        gain=float(activation.gain),
        clamp=math.inf if activation.clamp is None else float(activation.clamp),
    )
    backend.run(call)
    return out
