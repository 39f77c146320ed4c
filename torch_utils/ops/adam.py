"""Adam without a first moment, and the moving average of the weights, in one pass over flat tensors.

Every rank makes the update by itself, and all must get the same bits, whatever their cards. So each operation, here and
in adam.h, rounds once: no `addcmul`, `lerp` or `alpha=`, which may or may not become a fused multiply-add.
"""

import math
from ctypes import c_uint32, c_void_p
from typing import NamedTuple

import torch
from torch import Tensor

from torch_utils.kernels.calls import THREADS, Call, Launch, Number, check_size, divide_up, real_dtype
from torch_utils.kernels.dispatch import backend_for

_EPSILON = 1e-8
# An infinite gradient counts as this value, and a NaN as 0.
_INFINITY_REPLACEMENT = 1e5


class Average(NamedTuple):
    """The moving average of the weights, and the fraction of it that an update keeps."""

    weights: Tensor
    keep: float


def adam_update(
    gradient: Tensor, weights: Tensor, moment: Tensor, lr: float, beta2: float, count: int, average: Average | None
) -> None:
    """Applies Adam's update number `count`, counted from 1, in place, and moves `average` if there is one.

    The tensors are contiguous vectors, alike in size, dtype and device.
    """
    correction = 1 / math.sqrt(1 - beta2**count)
    backend = backend_for(weights.device, weights.dtype)
    if backend is None or weights.dtype != real_dtype(weights.dtype):
        gradient = gradient.nan_to_num(0, _INFINITY_REPLACEMENT, -_INFINITY_REPLACEMENT)
        scratch = gradient * gradient
        moment.mul_(beta2).add_(scratch.mul_(1 - beta2))
        torch.sqrt(moment, out=scratch).mul_(correction).add_(_EPSILON)
        weights.sub_(gradient.div_(scratch).mul_(lr))
        if average:
            move_towards(average.weights, weights, average.keep)
        return
    check_size(len(weights))
    call = AdamCall(
        weights.dtype,
        gradient=gradient,
        weights=weights,
        moment=moment,
        average=average.weights if average else None,
        beta2=beta2,
        rest=1 - beta2,
        correction=correction,
        epsilon=_EPSILON,
        lr=float(lr),
        infinite=_INFINITY_REPLACEMENT,
        keep=float(average.keep) if average else None,
        size=len(weights),
    )
    backend.run(call)


def move_towards(average: Tensor, target: Tensor, keep: float) -> None:
    """Sets `average` to keep * average + (1 - keep) * target, in place."""
    average.sub_(target).mul_(keep).add_(target)


class AdamCall(Call):
    source = "adam"
    in_place = True
    _fields_ = (
        *((name, c_void_p) for name in ("gradient", "weights", "moment", "average")),
        *((name, Number) for name in ("beta2", "rest", "correction", "epsilon", "lr", "infinite", "keep")),
        ("size", c_uint32),
    )

    def cuda_launch(self) -> Launch:
        return Launch("adam", divide_up(self.size, THREADS))
