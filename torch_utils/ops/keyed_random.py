"""Random values that depend only on a key, the sample and their place: Philox4x32-10. See keyed_random.h."""

import math
from ctypes import c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_utils.kernels.calls import THREADS, Call, Launch, check_size, divide_up, real_dtype
from torch_utils.kernels.dispatch import backend_for

_LOW_32_BITS = 0xFFFFFFFF


class Key(NamedTuple):
    """Selects a stream of random values. The seed has 64 bits, and the step and the stream 32 each."""

    seed: int
    step: int
    stream: int
    # A CUDA graph's arguments are fixed, so there the kernel reads the step from this int64 instead.
    step_on_card: Tensor | None = None


def keyed_random(key: Key, samples: Tensor, columns: int, dtype: torch.dtype, *, normal: bool) -> Tensor:
    """Returns [len(samples), columns] draws from N(0, 1) or U(0, 1), on the device of `samples`, an int64 vector.

    Uniform values are the same in float32 and float64 on every device, and normal ones are equal to rounding.
    """
    if samples.dtype != torch.int64 or samples.ndim != 1:
        raise ValueError("`samples` must be a vector of int64.")
    backend = backend_for(samples.device, dtype)
    if backend is None or len(samples) * columns == 0:
        return _plain(key, samples, columns, dtype, normal)
    check_size(len(samples) * columns)
    out = torch.empty(len(samples), columns, dtype=dtype, device=samples.device)
    fields = {"samples": samples.contiguous(), "out": out, "rows": len(samples), "columns": columns, "normal": normal}
    backend.run(KeyedRandomCall(dtype, **fields, **key._asdict()))
    return out


def _plain(key: Key, samples: Tensor, columns: int, dtype: torch.dtype, normal: bool) -> Tensor:
    c0, c1 = torch.broadcast_tensors(
        torch.arange(divide_up(columns, 4), device=samples.device), samples[:, None] & _LOW_32_BITS
    )
    words: tuple[Tensor, ...] = (
        c0,
        c1,
        torch.full_like(c0, key.step & _LOW_32_BITS),
        torch.full_like(c0, key.stream & _LOW_32_BITS),
    )
    # The host draws only a few values at a time, and for so few NumPy is much quicker than torch.
    if samples.device.type == "cpu":
        words = tuple(map(torch.from_numpy, _philox(key, *(word.numpy() for word in words))))
    else:
        words = _philox(key, *words)
    # A value is made of the top 23 bits and half a step more, so it is never 0 or 1, and is exact in float32.
    values = (torch.stack(words, dim=2) >> 8 | 1).to(real_dtype(dtype)) * 2.0**-24
    if normal:
        radius = (-2 * values[..., 0::2].log()).sqrt()
        angle = 2 * math.pi * values[..., 1::2]
        values = torch.stack([radius * angle.cos(), radius * angle.sin()], dim=3)
    return values.flatten(1)[:, :columns].to(dtype).contiguous()


def _philox(key: Key, c0: Any, c1: Any, c2: Any, c3: Any) -> tuple[Any, ...]:
    """Runs Philox's ten rounds on the four counter words, which are int64 tensors or arrays."""
    key0 = key.seed & _LOW_32_BITS
    key1 = key.seed >> 32 & _LOW_32_BITS
    for _ in range(10):
        # These products overflow int64, but wrapping around leaves all 64 bits as an unsigned product would have them.
        even = c0 * 0xD2511F53
        odd = c2 * 0xCD9E8D57
        c0 = (odd >> 32 & _LOW_32_BITS) ^ c1 ^ key0
        c1 = odd & _LOW_32_BITS
        c2 = (even >> 32 & _LOW_32_BITS) ^ c3 ^ key1
        c3 = even & _LOW_32_BITS
        key0 = (key0 + 0x9E3779B9) & _LOW_32_BITS
        key1 = (key1 + 0xBB67AE85) & _LOW_32_BITS
    return c0, c1, c2, c3


class KeyedRandomCall(Call):
    source = "keyed_random"
    _fields_ = (
        *((name, c_void_p) for name in ("samples", "out", "step_on_card")),
        ("seed", c_uint64),
        *((name, c_uint32) for name in ("step", "stream", "rows", "columns", "normal")),
    )

    def cuda_launch(self) -> Launch:
        return Launch("keyed_random", divide_up(self.rows * divide_up(self.columns, 4), THREADS))
