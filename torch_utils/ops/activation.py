"""The activation that several kernels apply, and the structs of activation.h."""

import functools
import math
from ctypes import c_uint32, c_void_p
from typing import NamedTuple

from torch import Tensor
from torch.nn import functional as F

from torch_utils.kernels.calls import Number, Struct


class Activation(NamedTuple):
    """clamp(leaky_relu(x, slope) * gain, +-clamp), with a positive slope and gain. A slope of 1 is linear."""

    slope: float = 1.0
    gain: float = 1.0
    clamp: float | None = None

    def plain(self, x: Tensor) -> Tensor:
        if self.slope != 1:
            x = F.leaky_relu(x, self.slope)
        if self.gain != 1:
            x = x * self.gain
        return x if self.clamp is None else x.clamp(-self.clamp, self.clamp)


class ActivationSettings(Struct):
    _fields_ = tuple((name, Number) for name in ("gain", "negative_gain", "inverse", "negative_inverse", "clamp"))

    @staticmethod
    @functools.cache
    def of(activation: Activation) -> "ActivationSettings":
        gain = float(activation.gain)
        negative = float(activation.gain * activation.slope)
        clamp = math.inf if activation.clamp is None else float(activation.clamp)
        return ActivationSettings(
            gain=gain, negative_gain=negative, inverse=1 / gain, negative_inverse=1 / negative, clamp=clamp
        )


class Table(Struct):
    """Mirrors Table in activation.h: a strided view of factors for each sample and channel."""

    _fields_ = (
        ("values", c_void_p),
        *((name, c_uint32) for name in ("rows", "row_stride", "sample_stride", "channel_stride")),
    )

    @classmethod
    def of(cls, values: Tensor) -> "Table":
        """Describes a tensor of shape [rows, N, C], [N, C] or [C], with any strides."""
        row, sample, channel = (0, 0, *values.stride())[-3:]
        rows = values.shape[0] if values.ndim == 3 else 1
        return cls(values=values, rows=rows, row_stride=row, sample_stride=sample, channel_stride=channel)
