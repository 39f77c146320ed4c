"""How a phase's gradient, and its `Sums`, are added up over all the samples of all the ranks.

Either way a rank ends its part of a phase with one vector, the gradient and then the sums, for one all-reduce.

Usually autograd adds the gradients of the rank's micro-batches, and the all-reduce adds those of the ranks. Both round,
so the last bits depend on the shares. Under --invariant, each unit's gradient is rounded to fixed point as soon as it
is complete, and all adding is then done in integers. See `unit_sizes` in phases.py for the units.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_utils.fixed_point import FixedPoint, add_steps_
from training.engine.optimiser import FlatAdam
from training.engine.phases import Mean
from training.engine.running_means import PLACES, Sums

# A step of 1e-13 is far below Adam's epsilon of 1e-8, and leaves a range of 5e5 for a gradient.
_GRADIENT_FRACTION_BITS = 43
# The sums are over the batch, and not means. They get a step of 1e-9, and a range of 4e9.
_SUMS_FRACTION_BITS = 30


class Gradient(NamedTuple):
    """The gradient of a phase's mean loss over the global batch, times its interval. It is complete after `wait`."""

    values: Tensor
    sums: Sums
    wait: Callable[[], None]
    # This returns a few numbers on the card, which are all finite if the gradient was. Every rank gets the same.
    witnesses: Callable[[], Sequence[Tensor]]


class Summation:
    """Adds one phase up in floating point.

    `factor` turns the sum of the samples' scaled gradients into the mean. With graphs, the vector is always `buffer`.
    """

    def __init__(self, optimiser: FlatAdam, w_dim: int, factor: float, buffer: Tensor | None) -> None:
        self._optimiser = optimiser
        self._size = len(optimiser.weights)
        self._sums_size = Sums.size(w_dim)
        self._factor = factor
        self._buffer = buffer

    def new_buffer(self) -> Tensor:
        return self._optimiser.weights.new_empty(self._size + self._sums_size)

    def begin(self, send_signs: Callable[[Tensor], None]) -> Sums:
        """Returns the sums that the phase's loss is to add to."""
        return Sums(self._optimiser.weights.new_zeros(self._sums_size), send_signs)

    def end(self, sums: Sums, loss_scale: Tensor | None) -> Tensor:
        """Returns this rank's vector, once the loss has run."""
        vector = self._optimiser.take_gradient(sums.values, self._buffer)
        vector[: self._size].mul_(self._factor_under(loss_scale))
        return vector

    def signs_in(self, vector: Tensor) -> Tensor:
        return Sums(vector[self._size :])[Mean.REAL_SIGN]

    def gradient(self, vector: Tensor, wait: Callable[[], None]) -> Gradient:
        """Returns the gradient that the vector will hold, once `wait` has waited for its all-reduce."""
        values = vector[: self._size]
        # Unlike a sum, an extreme does not depend on the order of reduction, so all ranks come to the same verdict.
        return Gradient(values, Sums(vector[self._size :]), wait, values.aminmax)

    def _factor_under(self, loss_scale: Tensor | None) -> Tensor | float:
        return self._factor if loss_scale is None else self._factor / loss_scale


class InvariantSummation(Summation):
    """Adds one phase up in fixed point, over so many `units` on all ranks.

    Integers cannot hold a NaN or an infinity, so counts of those travel beside them. The vector has the gradient, the
    sums, a count for each of the sums, and one count for the whole gradient.
    """

    def __init__(self, optimiser: FlatAdam, w_dim: int, factor: float, buffer: Tensor | None, units: int) -> None:
        super().__init__(optimiser, w_dim, factor, buffer)
        self._gradient_format = FixedPoint(_GRADIENT_FRACTION_BITS, units)
        self._sums_format = FixedPoint(_SUMS_FRACTION_BITS, units)
        self._tail_size = 2 * self._sums_size + 1
        # This is the vector, from when the rank's first unit is complete.
        self._vector: Tensor | None = None

    def new_buffer(self) -> Tensor:
        return self._optimiser.weights.new_empty(self._size + self._tail_size, dtype=torch.int64)

    def begin(self, send_signs: Callable[[Tensor], None]) -> Sums:
        self._tail = self._optimiser.weights.new_zeros(self._tail_size, dtype=torch.int64)
        return self._sums_in(self._tail, send_signs)

    def end(self, sums: Sums, loss_scale: Tensor | None) -> Tensor:
        vector = self._new_vector().zero_() if self._vector is None else self._vector
        vector[self._size :].copy_(self._tail)
        return vector

    def signs_in(self, vector: Tensor) -> Tensor:
        return self._sums_in(vector[self._size :])[Mean.REAL_SIGN]

    def gradient(self, vector: Tensor, wait: Callable[[], None]) -> Gradient:
        floats = super().new_buffer()
        values, sums = floats[: self._size], floats[self._size :]

        def wait_and_decode() -> None:
            wait()
            self._gradient_format.decode(vector[: self._size], values)
            sums.copy_(self._sums_in(vector[self._size :]).decoded())

        return Gradient(values, Sums(sums), wait_and_decode, lambda: [torch.where(vector[-1] > 0, math.nan, 0.0)])

    def _sums_in(self, tail: Tensor, send_signs: Callable[[Tensor], None] = lambda signs: None) -> "_FixedPointSums":
        return _FixedPointSums(tail[:-1], self._sums_format, self._optimiser.weights.dtype, send_signs, self._add_unit)

    def _add_unit(self, loss_scale: Tensor | None) -> None:
        """Moves a unit's gradient out of the parameters' `.grad`, and into the vector."""
        factor = self._factor_under(loss_scale)
        steps, representable = self._gradient_format.encode_(self._optimiser.take_gradient(), factor)
        self._tail[-1].add_(~representable)
        if self._vector is None:
            self._vector = self._new_vector()
            self._vector[: self._size].copy_(steps)
        else:
            add_steps_(self._vector[: self._size], steps)

    def _new_vector(self) -> Tensor:
        return self.new_buffer() if self._buffer is None else self._buffer


class _FixedPointSums(Sums):
    """Sums in fixed point. Each `add` must be of one unit's samples, or of whole numbers, which add up exactly."""

    def __init__(
        self,
        values: Tensor,
        format: FixedPoint,
        dtype: torch.dtype,
        send_signs: Callable[[Tensor], None],
        add_unit: Callable[[Tensor | None], None],
    ) -> None:
        totals, self._not_finite = values.chunk(2)
        super().__init__(totals, send_signs)
        self._format = format
        self._dtype = dtype
        self._add_unit = add_unit

    def __getitem__(self, mean: Mean) -> Tensor:
        return self.decoded()[PLACES[mean]]

    def add(self, mean: Mean, total: Tensor) -> None:
        steps, representable = self._format.encode_(total.detach().clone(), each=True)
        add_steps_(self.values[PLACES[mean]], steps)
        self._not_finite[PLACES[mean]].add_(~representable)
        self.added_to.add(mean)

    def unit_complete(self, loss_scale: Tensor | None = None) -> None:
        self._add_unit(loss_scale)

    def decoded(self) -> Tensor:
        """Returns all the sums as floats. One that has had a term that was not finite is NaN."""
        floats = self._format.decode(self.values, torch.empty_like(self.values, dtype=self._dtype))
        return floats.masked_fill_(self._not_finite > 0, math.nan)
