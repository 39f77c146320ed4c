"""Makes all of a network's convolution weights ready in one pass for each dtype: scaled, rounded and laid out."""

import itertools
from collections.abc import Sequence
from ctypes import c_uint32, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from torch_utils.kernels.calls import Call, Launch, Number, Struct, check_size, divide_up, layout_of, real_dtype
from torch_utils.kernels.dispatch import backend_for, kernels_for

# A kernel's arguments may take 4 KiB, which limits the layers in one call.
_MAX_LAYERS = 32
# These must equal TILE and SPAN in weights.cu.
_BLOCK_FILTERS = 16
_BLOCK_INPUTS = 64
_KERNEL_SIZES = (1, 1), (3, 3)


class Form(NamedTuple):
    """How one layer's weight is to be scaled, rounded and laid out."""

    dtype: torch.dtype
    layout: torch.memory_format
    gain: float = 1.0
    # If this is true, each filter is also divided by its largest magnitude. No gradient flows through that divisor.
    normalise: bool = False
    # A transposed convolution takes its weight as [inputs, outputs, ...].
    transposed: bool = False


class ReadyWeights(NamedTuple):
    weights: Sequence[Tensor]
    # This is what each filter was multiplied by: [layers, width], padded with ones.
    scales: Tensor
    # These are the stored weights' squares, summed over the taps: [layers, width, width], padded with zeros.
    squares: Tensor | None


def ready_weights(weights: Sequence[Tensor], forms: Sequence[Form], *, squares: bool = False) -> ReadyWeights:
    """Puts each weight [outputs, inputs, k, k] in its form. Differentiable once, enough for the regularisers."""
    width = max(max(weight.shape[:2]) for weight in weights)
    like = weights[0]
    has_kernels = all(weight.shape[2:] in _KERNEL_SIZES for weight in weights)
    if has_kernels and all(
        real_dtype(form.dtype) == like.dtype and backend_for(like.device, form.dtype) for form in forms
    ):
        scales, table, *ready = _Ready.apply(forms, width, squares, *(weight.contiguous() for weight in weights))
        return ReadyWeights(ready, scales, table)
    return _plain(weights, forms, width, squares)


def _plain(weights: Sequence[Tensor], forms: Sequence[Form], width: int, squares: bool) -> ReadyWeights:
    ready = []
    scales = weights[0].new_ones(len(weights), width)
    for index, (weight, form) in enumerate(zip(weights, forms, strict=True)):
        largest = weight.detach().abs().amax((1, 2, 3), keepdim=True).clamp_min(1e-8) if form.normalise else 1
        scale = form.gain / largest
        scales[index, : len(weight)] = scale.flatten() if isinstance(scale, Tensor) else scale
        scaled = (weight * scale).transpose(0, 1) if form.transposed else weight * scale
        ready.append(scaled.to(form.dtype).contiguous(memory_format=form.layout))
    if not squares:
        return ReadyWeights(ready, scales, None)
    sums = [F.pad(w.square().sum((2, 3)), (0, width - w.shape[1], 0, width - w.shape[0])) for w in weights]
    return ReadyWeights(ready, scales, torch.stack(sums))


class _Ready(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forms: Sequence[Form], width: int, squares: bool, *weights: Tensor) -> tuple[Any, ...]:
        scales = weights[0].new_ones(len(weights), width)
        table = weights[0].new_zeros(len(weights), width, width) if squares else None
        ready = []
        for weight, form in zip(weights, forms, strict=True):
            shape = (weight.transpose(0, 1) if form.transposed else weight).shape
            ready.append(torch.empty(shape, dtype=form.dtype, device=weight.device, memory_format=form.layout))
        _run(weights, forms, ready, scales, table)
        ctx.save_for_backward(scales, *weights)
        ctx.set_materialize_grads(False)
        ctx.forms = forms
        ctx.mark_non_differentiable(scales, *(r for r, w in zip(ready, weights, strict=True) if not w.requires_grad))
        return scales, table, *ready

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, _: None, grad_table: Tensor | None, *grad_ready: Tensor | None) -> tuple[Tensor | None, ...]:
        scales, *weights = ctx.saved_tensors
        gradients = [
            torch.empty_like(w) if wanted else None for w, wanted in zip(weights, ctx.needs_input_grad[3:], strict=True)
        ]
        dense = [None if part is None else part.contiguous(memory_format=layout_of(part)) for part in grad_ready]
        _run(weights, ctx.forms, dense, scales, None if grad_table is None else grad_table.contiguous(), gradients)
        return None, None, None, *gradients


class WeightLayer(Struct):
    _fields_ = (
        *((name, c_void_p) for name in ("weight", "ready", "squares", "scales", "gradient")),
        ("gain", Number),
        *((name, c_uint32) for name in ("outputs", "inputs", "taps", "output_stride", "input_stride", "tap_stride")),
        *((name, c_uint32) for name in ("first_filter", "first_block", "normalise")),
    )


class WeightsCall(Call):
    source = "weights"
    _fields_ = (
        ("layers", WeightLayer * _MAX_LAYERS),
        *((name, c_uint32) for name in ("count", "filters", "pitch", "backward")),
    )

    def cuda_launch(self) -> Launch:
        last = self.layers[self.count - 1]
        blocks = last.first_block + _blocks(last.outputs, last.inputs)
        return Launch("weights_backward" if self.backward else "weights_forward", blocks)


def _blocks(outputs: int, inputs: int) -> int:
    return divide_up(outputs, _BLOCK_FILTERS) * divide_up(inputs, _BLOCK_INPUTS)


def _run(
    weights: Sequence[Tensor],
    forms: Sequence[Form],
    ready: Sequence[Tensor | None],
    scales: Tensor,
    table: Tensor | None,
    gradients: Sequence[Tensor | None] = (),
) -> None:
    """Launches the kernels: backward if there are `gradients` to fill, and `ready` and `table` are then gradients."""

    def layer(index: int, first_filter: int, first_block: int) -> WeightLayer:
        weight = weights[index]
        form = forms[index]
        result = ready[index]
        check_size(weight.numel())
        first, second, _, tap = (0, 0, 0, 0) if result is None else result.stride()
        return WeightLayer(
            weight=None if gradients and table is None else weight,
            ready=result,
            squares=None if table is None else table[index],
            scales=scales[index],
            gradient=gradients[index] if gradients else None,
            gain=float(form.gain),
            outputs=weight.shape[0],
            inputs=weight.shape[1],
            taps=weight.shape[2] * weight.shape[3],
            output_stride=second if form.transposed else first,
            input_stride=first if form.transposed else second,
            tap_stride=tap,
            first_filter=first_filter,
            first_block=first_block,
            normalise=int(form.normalise),
        )

    wanted = [index for index in range(len(weights)) if not gradients or gradients[index] is not None]
    for dtype in dict.fromkeys(forms[index].dtype for index in wanted):
        alike = [index for index in wanted if forms[index].dtype == dtype]
        for start in range(0, len(alike), _MAX_LAYERS):
            indices = alike[start : start + _MAX_LAYERS]
            *firsts, filters = itertools.accumulate((weights[index].shape[0] for index in indices), initial=0)
            first_blocks = itertools.accumulate((_blocks(*weights[index].shape[:2]) for index in indices), initial=0)
            call = WeightsCall(
                dtype,
                layers=list(map(layer, indices, firsts, first_blocks)),
                count=len(indices),
                filters=filters,
                pitch=scales.shape[1],
                backward=int(bool(gradients)),
            )
            kernels_for(scales.device, dtype).run(call)
