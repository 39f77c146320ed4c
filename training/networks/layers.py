"""The layers. Weights are stored at unit variance and scaled when used, which equalises Adam's steps."""

import math
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torch_utils.ops.bias_act import Activation, bias_act
from torch_utils.ops.conv import conv2d
from torch_utils.ops.upfirdn2d import upfirdn2d

_BLUR = (1 / 8, 3 / 8, 3 / 8, 1 / 8)
_BLUR_UP = tuple(2 * tap for tap in _BLUR)  # makes up for the inserted zeros
_SLOPE = 0.2


def blur_filter() -> Tensor:
    """The `resample_filter` buffers. Snapshots have them; the kernels take the taps as arguments instead."""
    return torch.outer(torch.tensor(_BLUR), torch.tensor(_BLUR))


def upsample_image(image: Tensor) -> Tensor:
    return upfirdn2d(image, _BLUR_UP, up=2, pad=(2, 1))


def _leaky(clamp: float | None = None, gain: float = 1.0) -> Activation:
    return Activation(_SLOPE, math.sqrt(2) * gain, None if clamp is None else clamp * gain)


class Dense(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, *, activate: bool = False, rate: float = 1.0, bias: float = 0.0
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs) / rate)
        self.bias = nn.Parameter(torch.full([outputs], bias))
        self.activate, self.weight_gain, self.bias_gain = activate, rate / math.sqrt(inputs), rate

    def forward(self, x: Tensor) -> Tensor:
        y = torch.addmm(self.bias, x, self.weight.t(), beta=self.bias_gain, alpha=self.weight_gain)
        return bias_act(y, None, _leaky()) if self.activate else y


class Conv(nn.Module):
    """A convolution of the discriminator, with bias and activation. With `down` it halves the resolution."""

    def __init__(self, inputs: int, outputs: int, size: int, conv_clamp: float | None, *, down: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, size, size))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.register_buffer("resample_filter", blur_filter())
        self.down, self.conv_clamp = down, conv_clamp

    def forward(self, x: Tensor, gain: float = 1.0) -> Tensor:
        weight = _equalised(self.weight).to(x.dtype)
        if self.down:
            x = conv2d(upfirdn2d(x, _BLUR, pad=(2, 2)), weight, stride=2)
        else:
            x = conv2d(x, weight, padding=weight.shape[-1] // 2)
        return bias_act(x, self.bias, _leaky(self.conv_clamp, gain))


class Skip(nn.Module):
    """The linear path around a residual block."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, 1, 1))
        self.register_buffer("resample_filter", blur_filter())

    def forward(self, x: Tensor, gain: float) -> Tensor:
        return conv2d(upfirdn2d(x, _BLUR, down=2, pad=(1, 1)), _equalised(self.weight, gain).to(x.dtype))


class StyledConv(nn.Module):
    """A modulated 3x3 convolution, with noise. With `up` it doubles the resolution."""

    noise_const: Tensor

    def __init__(self, inputs: int, outputs: int, w_dim: int, side: int, conv_clamp: float | None, *, up: bool) -> None:
        super().__init__()
        self.affine = Dense(w_dim, inputs, bias=1.0)
        self.weight = nn.Parameter(torch.randn(outputs, inputs, 3, 3))
        self.noise_strength = nn.Parameter(torch.zeros(()))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.register_buffer("resample_filter", blur_filter())
        self.register_buffer("noise_const", torch.randn(side, side))
        self.resolution, self.up, self.conv_clamp = side, up, conv_clamp

    def forward(self, x: Tensor, w: Tensor, noise: Tensor | None) -> Tensor:
        """x: [N, I, H, W]; w: [N, w_dim]; noise: [N, 1, side, side] or one plane for all."""
        styles, weight = self.affine(w), cast(Tensor, self.weight)
        demodulation = (F.linear(styles.square(), weight.square().sum((2, 3))) + 1e-8).rsqrt()  # [N, O]
        if x.dtype == torch.float16:
            # Shrink both factors so that no sum overflows. The scales cancel exactly, so they take no gradient.
            style_scale = styles.detach().abs().amax(1, keepdim=True).clamp_min(1e-8)
            weight_scale = weight.detach().abs().amax((1, 2, 3)).clamp_min(1e-8) * math.sqrt(weight[0].numel())
            styles, weight = styles / style_scale, weight / weight_scale[:, None, None, None]
            demodulation = demodulation * style_scale * weight_scale

        x = x * _per_channel(styles, x)
        if self.up:
            x = conv2d(x, weight.transpose(0, 1).to(x.dtype), stride=2, transposed=True)
            x = upfirdn2d(x, _BLUR_UP, pad=(1, 1))
        else:
            x = conv2d(x, weight.to(x.dtype), padding=1)
        x = x * _per_channel(demodulation, x)
        if noise is not None:
            x = x + (noise * self.noise_strength).to(x.dtype)
        return bias_act(x, self.bias, _leaky(self.conv_clamp))


class ToRGB(nn.Module):
    def __init__(self, inputs: int, outputs: int, w_dim: int, conv_clamp: float | None) -> None:
        super().__init__()
        self.affine = Dense(w_dim, inputs, bias=1.0)
        self.weight = nn.Parameter(torch.randn(outputs, inputs, 1, 1))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.conv_clamp = conv_clamp

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        styles = self.affine(w) / math.sqrt(x.shape[1])  # scaled here, where it keeps 16-bit products small
        y = conv2d(x * _per_channel(styles, x), self.weight.to(x.dtype))
        return bias_act(y, self.bias, Activation(clamp=self.conv_clamp))


def _equalised(weight: Tensor, gain: float = 1.0) -> Tensor:
    return weight * (gain / math.sqrt(math.prod(weight.shape[1:])))


def _per_channel(factors: Tensor, like: Tensor) -> Tensor:
    return factors.to(like.dtype)[:, :, None, None]
