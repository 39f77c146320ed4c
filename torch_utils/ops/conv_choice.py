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

# A way is a function that computes one pass of a convolution.
Way = Callable[[], Tensor]

# Without timing, Winograd is chosen from these numbers of channels and of tiles on.
_CARD_MINIMUMS = {Geometry.Same: (32, 64), Geometry.Down: (128, 256), Geometry.Up: (128, 512)}
# On the CPU they also depend on whether the pass is the weights' gradient.
_CPU_MINIMUMS = {
    (Geometry.Same, False): (32, 32),
    (Geometry.Same, True): (32, 16),
    (Geometry.Down, False): (64, 512),
    (Geometry.Down, True): (32, 64),
}
# One more round comes before these, in which cuDNN tunes itself and the kernels are compiled.
_TIMED_ROUNDS = 3
# Winograd takes more launches, so it is chosen only if it needs less than this fraction of the library's time.
_MAX_TIME_RATIO = 0.95


class Problem(NamedTuple):
    """All that the speed of one pass of a convolution depends on."""

    geometry: Geometry
    # This is true if the pass computes the weights' gradient, and not an image.
    for_weights: bool
    transposed: bool
    samples: int
    inputs: int
    outputs: int
    # This is the output's height and width.
    size: tuple[int, ...]
    dtype: torch.dtype
    channels_last: bool

    @property
    def tiles(self) -> int:
        down, across = self.geometry.tiles(self.size)
        return self.samples * down * across


# A chooser takes a problem, the library's way to compute it and Winograd's, and says whether to use Winograd's.
Chooser = Callable[[Problem, Way, Way], bool]

# A device that has no chooser always uses the library.
choosers: dict[torch.device, Chooser] = {}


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
    channels, tiles = _CARD_MINIMUMS[problem.geometry]
    return min(problem.inputs, problem.outputs) >= channels and problem.tiles >= tiles


def suits_the_cpu(problem: Problem, *_: Way) -> bool:
    """Chooses without timing, as `python -m benchmarks convolutions` has found best."""
    channels, tiles = _CPU_MINIMUMS.get((problem.geometry, problem.for_weights), (math.inf, math.inf))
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
            to_beat = _MAX_TIME_RATIO * self._milliseconds(library)
            try:
                self._memo.put(problem, self._milliseconds(winograd) < to_beat)
            except RuntimeError as error:
                if not ran_out_of_memory(error):
                    raise
                return False
        return bool(self._memo.get(problem))

    def _milliseconds(self, way: Way) -> float:
        way()
        # This waits for the card, and so for any all-reduce that would run during the timing.
        self._stopwatch.take_milliseconds()
        with self._stopwatch.timing("rounds"):
            for _ in range(_TIMED_ROUNDS):
                way()
        return self._stopwatch.take_milliseconds()["rounds"]
