"""Chooses, for each shape of a 3x3 convolution, between Winograd's method and the library's."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from dnnlib.errors import ran_out_of_memory
from dnnlib.files import Memo
from torch_utils.ops.winograd import Geometry
from torch_utils.timing import Stopwatch

Way = Callable[[], Tensor]

# The fewest channels and tiles for which the fixed rules choose Winograd.
_LEAST_ON_A_CARD = {Geometry.Same: (32, 64), Geometry.Down: (128, 256), Geometry.Up: (128, 512)}
_LEAST_ON_THE_CPU = {  # by geometry, and whether it is the weights' gradient
    (Geometry.Same, False): (32, 32),
    (Geometry.Same, True): (32, 16),
    (Geometry.Down, False): (64, 512),
    (Geometry.Down, True): (32, 64),
}
_TIMED_ROUNDS = 3  # after one in which cuDNN tunes itself and the kernels are compiled
_WORTHWHILE = 0.95  # of the library's time. Winograd takes more launches, and so must win by a little.


class Problem(NamedTuple):
    """All that the speed of one pass of a convolution depends on."""

    geometry: Geometry
    for_weights: bool  # This is the weights' gradient, and not an image.
    transposed: bool
    samples: int
    inputs: int
    outputs: int
    size: tuple[int, ...]  # of the output
    dtype: torch.dtype
    channels_last: bool

    @property
    def tiles(self) -> int:
        down, across = self.geometry.tiles(self.size)
        return self.samples * down * across


# Takes a problem, and the library's and Winograd's ways to compute it. Says whether to use the second.
Chooser = Callable[[Problem, Way, Way], bool]

choosers: dict[torch.device, Chooser] = {}  # A device without one always uses the library.


@contextmanager
def restoring_choosers() -> Iterator[None]:
    before = dict(choosers)
    try:
        yield
    finally:
        choosers.clear()
        choosers.update(before)


@contextmanager
def choosing(chooser: Chooser, device: torch.device) -> Iterator[None]:
    with restoring_choosers():
        choosers[device] = chooser
        yield


def suits_a_card(problem: Problem, *_: Way) -> bool:
    """Chooses without timing, where a P100's roofline favours Winograd.

    The transformed values take ten times the traffic or more, which only enough channels repay. And the weights'
    transform needs enough tiles, most of all for Up, whose last row and column of tiles are almost empty.
    """
    channels, tiles = _LEAST_ON_A_CARD[problem.geometry]
    return min(problem.inputs, problem.outputs) >= channels and problem.tiles >= tiles


def suits_the_cpu(problem: Problem, *_: Way) -> bool:
    """Chooses without timing, as `python -m benchmarks convolutions` has found best."""
    channels, tiles = _LEAST_ON_THE_CPU.get((problem.geometry, problem.for_weights), (math.inf, math.inf))
    vectorised = problem.channels_last and problem.dtype == torch.float32
    return vectorised and min(problem.inputs, problem.outputs) >= channels and problem.tiles >= tiles


class TimedChoice:
    """Times both ways when a shape first occurs on a card, and keeps the winner in `memo` for later processes."""

    def __init__(self, device: torch.device, memo: Memo) -> None:
        self._stopwatch = Stopwatch(device)
        self._memo = memo
        self._known: dict[Problem, bool] = {}

    def __call__(self, problem: Problem, library: Way, winograd: Way) -> bool:
        if problem not in self._known:
            self._known[problem] = self._decide(problem, library, winograd)
        return self._known[problem]

    def _decide(self, problem: Problem, library: Way, winograd: Way) -> bool:
        if self._memo.get(problem) is None:
            to_beat = _WORTHWHILE * self._milliseconds(library)
            try:
                self._memo.put(problem, self._milliseconds(winograd) < to_beat)
            except RuntimeError as error:
                if not ran_out_of_memory(error):
                    raise
                return False
        return bool(self._memo.get(problem))

    def _milliseconds(self, way: Way) -> float:
        way()
        self._stopwatch.take_milliseconds()  # waits for the card, and so for any all-reduce that would share it
        with self._stopwatch.timing("rounds"):
            for _ in range(_TIMED_ROUNDS):
                way()
        return self._stopwatch.take_milliseconds()["rounds"]
