"""Sums whose result does not depend on the order of their terms.

Floating-point addition rounds, so (a + b) + c differs from a + (b + c). Here each term is rounded once, to a whole
number of a fixed step, and the terms are then added as 64-bit integers, which rounds nothing.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# No sum gets beyond this many steps. That is half of what an int64 holds, which leaves room for a rounded limit.
_MAX_STEPS = 2.0**62


class FixedPoint(NamedTuple):
    """A format for sums of up to `terms` terms, in steps of 2 to the power of minus `fraction_bits`."""

    fraction_bits: int
    terms: int

    def encode_(self, values: Tensor, factor: Tensor | float = 1.0, *, each: bool = False) -> tuple[Tensor, Tensor]:
        """Returns `factor` times the values as whole steps, still as floats, and whether they were all representable.

        This overwrites `values`. A NaN becomes 0, and a value beyond a term's part of the range becomes the nearest one
        within it. With `each`, the second result has an answer for each value.
        """
        limit = _MAX_STEPS / self.terms
        values.mul_(factor * 2.0**self.fraction_bits)
        lowest, highest = (values, values) if each else values.aminmax()
        # A NaN fails both comparisons.
        representable = (lowest >= -limit) & (highest <= limit)
        return values.clamp_(-limit, limit).nan_to_num_(0), representable

    def decode(self, total: Tensor, out: Tensor) -> Tensor:
        """Writes a sum into a tensor of floats. That rounds once, and alike on every device."""
        return out.copy_(total).mul_(2.0**-self.fraction_bits)


def add_steps_(total: Tensor, steps: Tensor) -> None:
    """Adds a result of `encode_` to a sum of int64. Any fraction of a step is dropped."""
    total.add_(steps.to(torch.int64))
