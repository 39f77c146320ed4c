"""Broadcasts a factor over a 16-bit image in plain PyTorch, so that its gradient is still summed into float32."""

from typing import Any

import torch
from torch import Tensor


def spread(values: Tensor, x: Tensor) -> Tensor:
    """Returns `values`, which has as many dimensions as x, in the dtype of x and fit to broadcast over it.

    Torch's own broadcasting would round the sum over a million pixels to that dtype, and fp16 ends at 65,504.
    """
    return _Spread.apply(values, x.dtype, x.shape) if values.dtype.itemsize > 2 == x.itemsize else values.to(x.dtype)


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, dtype: torch.dtype, shape: torch.Size) -> Tensor:
        ctx.dtype = values.dtype
        ctx.summed = [dimension for dimension, size in enumerate(values.shape) if size == 1]
        return values.to(dtype).expand(shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.sum(ctx.summed, keepdim=True, dtype=ctx.dtype) if ctx.summed else gradient, None, None
