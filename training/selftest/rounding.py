"""How far two results are apart, and how far rounding can explain."""

import math

import torch
from torch import Tensor

from training.jobs.task import Computing


def difference(found: Tensor, expected: Tensor) -> float:
    """The relative L2 distance, and infinity where there is none."""
    found, expected = found.cpu().double(), expected.cpu().double()
    distance = float((found - expected).norm() / expected.norm())
    return math.inf if math.isnan(distance) else distance


def half_the_digits(dtype: torch.dtype, computing: Computing) -> float:
    """Rounding costs a network a digit or two, and a fault nearly all. TF32 has as many as float16."""
    return math.sqrt(torch.finfo(torch.float16 if computing.allow_tf32 and dtype == torch.float32 else dtype).eps)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
