"""Figures for the log, kept on the card until a tick ends."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

# Once a name has this many tensors, they are reduced to their sums, so that memory does not grow within a tick.
_MAX_UNFOLDED = 256
# Sums of multiples of this step are exact in float64, whatever their order, as long as they stay below 2 million.
_ORDER_FREE_STEP = 2.0**-32


class Moments(NamedTuple):
    """The count, the sum and the sum of squares of some values."""

    num: float
    total: float
    squares: float

    @classmethod
    def of(cls, *values: float) -> "Moments":
        return cls(len(values), sum(values), sum(value * value for value in values))

    def summary(self) -> dict[str, float]:
        mean = self.total / self.num
        return {"num": int(self.num), "mean": mean, "std": math.sqrt(max(self.squares / self.num - mean * mean, 0))}


class Statistics:
    """One rank's figures. If they are `order_free`, no bit of the ranks' combined moments depends on their shares."""

    def __init__(self, order_free: bool = False) -> None:
        self._order_free = order_free
        self._recent: dict[str, list[Tensor]] = defaultdict(list)
        self._folded: dict[str, tuple[int, Tensor | float]] = {}

    def add(self, name: str, values: Tensor) -> None:
        """Records `values`, which has one entry for each of this rank's samples."""
        self._recent[name].append(values.detach())
        if len(self._recent[name]) >= _MAX_UNFOLDED:
            self._fold(name)

    def take(self) -> dict[str, Moments]:
        """Returns the moments of all that was added since the last call. This waits for the card."""
        for name in list(self._recent):
            self._fold(name)
        folded = self._folded
        self._folded = {}
        return {name: Moments(count, *torch.as_tensor(sums).tolist()) for name, (count, sums) in folded.items()}

    def _fold(self, name: str) -> None:
        values = torch.cat(self._recent.pop(name)).double()
        count, sums = self._folded.get(name, (0, 0.0))
        terms = [values, values.square()]
        if self._order_free:
            terms = [(term / _ORDER_FREE_STEP).round() * _ORDER_FREE_STEP for term in terms]
        self._folded[name] = count + len(values), sums + torch.stack([term.sum() for term in terms])


def combine(ranks: Iterable[dict[str, Moments]]) -> dict[str, Moments]:
    """Sums the ranks' moments. Dividing only afterwards makes a sample count the same on every rank."""
    parts = defaultdict(list)
    for moments in ranks:
        for name, value in moments.items():
            parts[name].append(value)
    return {name: Moments(*map(sum, zip(*values, strict=True))) for name, values in sorted(parts.items())}
