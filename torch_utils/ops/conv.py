"""Convolution whose second derivative is made of ordinary convolutions.

Torch's own computes the weight term with a kernel as large as the feature map, which is very slow.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

# Not thread-local: autograd runs a card's backward pass on a thread of its own.
_inputs_only = False


class _Shape(NamedTuple):
    stride: int
    padding: int
    transposed: bool
    output_padding: tuple[int, ...] = (0, 0)

    def arguments(self) -> tuple[Any, ...]:
        """From `stride` to `groups`, as aten's convolution and its backward take them."""
        return [self.stride] * 2, [self.padding] * 2, [1, 1], self.transposed, self.output_padding, 1


def conv2d(x: Tensor, weight: Tensor, *, stride: int = 1, padding: int = 0, transposed: bool = False) -> Tensor:
    return _Convolution.apply(x, weight, _Shape(stride, padding, transposed))


@contextmanager
def input_gradients_only() -> Iterator[None]:
    """Skip the weights' gradients, for an `autograd.grad` that does not ask for them. A Function is not told."""
    global _inputs_only
    before, _inputs_only = _inputs_only, True
    try:
        yield
    finally:
        _inputs_only = before


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, shape: _Shape) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.shape, ctx.input_size = shape, x.shape[2:]
        return torch.convolution(x, weight, None, *shape.arguments())

    @staticmethod
    def backward(ctx: Any, by_y: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        (x, weight), shape = ctx.saved_tensors, ctx.shape
        by_x = by_weight = None
        if ctx.needs_input_grad[0]:
            # A strided convolution may leave its last rows unread; its transpose must put them back.
            unread = tuple(
                0 if shape.transposed else (side + 2 * shape.padding - kernel) % shape.stride
                for side, kernel in zip(ctx.input_size, weight.shape[2:], strict=True)
            )
            by_x = _Convolution.apply(by_y, weight, _Shape(shape.stride, shape.padding, not shape.transposed, unread))
        if ctx.needs_input_grad[1] and not _inputs_only:
            wanted = [False, True, False]
            by_weight = torch.ops.aten.convolution_backward(by_y, x, weight, None, *shape.arguments(), wanted)[1]
        return by_x, by_weight, None
