"""Convolution whose second derivative is made of ordinary convolutions.

Torch's own computes the weight term with a kernel as large as the feature map, which is very slow. Each pass is
computed either by the library (cuDNN on a card) or by Winograd's method, as conv_choice.py decides.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_utils.kernels.calls import layout_of, real_dtype
from torch_utils.kernels.dispatch import backend_for
from torch_utils.ops import winograd
from torch_utils.ops.conv_choice import Problem, choosers
from torch_utils.ops.modulate import modulate, modulate_gradient
from torch_utils.ops.spread import spread
from torch_utils.ops.winograd import Geometry

# These are the pairs of stride and padding for which Winograd's method is available.
_GEOMETRIES = {(1, 1): Geometry.Same, (2, 0): Geometry.Down}

# This flag is global and not thread-local, because autograd runs a card's backward pass on a thread of its own.
_inputs_only = False


class _Shape(NamedTuple):
    stride: int
    padding: int
    transposed: bool
    output_padding: tuple[int, ...] = (0, 0)

    def arguments(self) -> tuple[Any, ...]:
        """Returns the arguments from `stride` to `groups`, as aten's convolution and its backward take them."""
        return [self.stride] * 2, [self.padding] * 2, [1, 1], self.transposed, self.output_padding, 1

    def output_size(self, x: Tensor) -> tuple[int, ...]:
        """Returns the height and width of the result, for a 3x3 filter."""
        if not self.transposed:
            return tuple((side + 2 * self.padding - 3) // self.stride + 1 for side in x.shape[2:])
        sides = zip(x.shape[2:], self.output_padding, strict=True)
        return tuple((side - 1) * self.stride - 2 * self.padding + 3 + extra for side, extra in sides)


def conv2d(x: Tensor, weight: Tensor, *, stride: int = 1, padding: int = 0, transposed: bool = False) -> Tensor:
    return _Convolution.apply(x, weight, _Shape(stride, padding, transposed))


def modulated_conv2d(
    x: Tensor, styles: Tensor, weight: Tensor, *, stride: int = 1, padding: int = 0, transposed: bool = False
) -> Tensor:
    """Convolves x times `styles` [N, C]. With kernels that product is not kept, but recomputed for the backward."""
    shape = _Shape(stride, padding, transposed)
    if backend_for(x.device, x.dtype) is None or x.numel() == 0:
        return _Convolution.apply(x * spread(styles[:, :, None, None], x), weight, shape)
    return _ModulatedConvolution.apply(x, styles.to(real_dtype(x.dtype)), weight, shape)


@contextmanager
def input_gradients_only() -> Iterator[None]:
    """Skips the weights' gradients, for an `autograd.grad` that does not ask for them: a Function cannot tell."""
    global _inputs_only
    before = _inputs_only
    _inputs_only = True
    try:
        yield
    finally:
        _inputs_only = before


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, shape: _Shape) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        y = _convolve(x, weight, shape)
        ctx.shape = shape
        ctx.input_size = x.shape[2:]
        ctx.layout = layout_of(y)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        # The gradient gets the result's layout, or a 1x1 convolution would pass a different one on to earlier layers.
        grad_y = grad_y.contiguous(memory_format=ctx.layout)
        wanted = ctx.needs_input_grad[1] and not _inputs_only
        grad_weight = _grad_weight(grad_y, x, weight, ctx.shape) if wanted else None
        return (
            _grad_input(grad_y, weight, ctx.shape, ctx.input_size) if ctx.needs_input_grad[0] else None,
            grad_weight,
            None,
        )


class _ModulatedConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, styles: Tensor, weight: Tensor, shape: _Shape) -> Tensor:
        ctx.save_for_backward(x, styles, weight)
        ctx.shape = shape
        return _convolve(modulate(x, styles), weight, shape)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        x, styles, weight = ctx.saved_tensors
        wanted = ctx.needs_input_grad[2] and not _inputs_only
        grad_weight = _grad_weight(grad_y, modulate(x, styles), weight, ctx.shape) if wanted else None
        return *modulate_gradient(_grad_input(grad_y, weight, ctx.shape, x.shape[2:]), x, styles), grad_weight, None


def _grad_input(grad_y: Tensor, weight: Tensor, shape: _Shape, input_size: torch.Size) -> Tensor:
    # A strided convolution may leave its last rows unread; its transpose must put them back.
    unread = tuple(
        0 if shape.transposed else (side + 2 * shape.padding - kernel) % shape.stride
        for side, kernel in zip(input_size, weight.shape[2:], strict=True)
    )
    return _Convolution.apply(grad_y, weight, _Shape(shape.stride, shape.padding, not shape.transposed, unread))


def _convolve(x: Tensor, weight: Tensor, shape: _Shape) -> Tensor:
    def library() -> Tensor:
        return torch.convolution(x, weight, None, *shape.arguments())

    geometry = _geometry(x, weight, shape)
    if geometry is None:
        return library()
    geometry = Geometry.Up if shape.transposed and geometry is Geometry.Down else geometry
    size = shape.output_size(x)
    by_winograd = functools.partial(winograd.convolve, x, weight, geometry, shape.transposed, size)
    outputs = weight.shape[1 if shape.transposed else 0]
    problem = Problem(geometry, False, shape.transposed, len(x), x.shape[1], outputs, size, *_format(x))
    return by_winograd() if choosers[x.device](problem, library, by_winograd) else library()


def _grad_weight(grad_y: Tensor, x: Tensor, weight: Tensor, shape: _Shape) -> Tensor:
    def library() -> Tensor:
        wanted = [False, True, False]
        return torch.ops.aten.convolution_backward(grad_y, x, weight, None, *shape.arguments(), wanted)[1]

    geometry = _geometry(x, weight, shape)
    # Only the library's gradient can be differentiated again.
    if geometry is None or torch.is_grad_enabled():
        return library()
    # A transposed convolution's gradient is that of a plain one which goes the other way.
    result, source = (x, grad_y) if shape.transposed else (grad_y, x)
    by_winograd = functools.partial(winograd.weight_gradient, result, source, geometry)
    sizes = len(x), source.shape[1], result.shape[1], tuple(result.shape[2:])
    problem = Problem(geometry, True, shape.transposed, *sizes, *_format(source))
    return by_winograd() if choosers[x.device](problem, library, by_winograd) else library()


def _geometry(x: Tensor, weight: Tensor, shape: _Shape) -> Geometry | None:
    """Returns the geometry of the convolution or of its transpose, if Winograd's method is open to it."""
    if x.device in choosers and weight.shape[2:] == (3, 3) and x.numel() and backend_for(x.device, x.dtype):
        return _GEOMETRIES.get((shape.stride, shape.padding))
    return None


def _format(x: Tensor) -> tuple[torch.dtype, bool]:
    return x.dtype, layout_of(x) == torch.channels_last
