"""Follows the cards' speeds while a job runs, and says when other shares would be lastingly faster."""

import collections
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from gpu_planner.plans.arithmetic import Split
from gpu_planner.plans.genetic_search import fastest_in_proportion, fastest_split
from gpu_planner.plans.simulator import Timeline

_GAIN = 1.05  # that other shares must bring in every one of the latest windows
_WINDOWS = 3
# The ranks wait during a search, so no other is made while their times stay within this part of the last one's.
_SAME_TIME = 0.02
# While the host sets a card's pace, the card seems to take equally long for any share. That stops being true once the
# card slows down. So a part of its time, the doubt, is taken to be in proportion to its share, whatever the timeline
# says. The doubt starts at the lowest of these values, and rises if a higher one better explains what a move has done.
_DOUBTS = (0.25, 0.5, 0.75, 0.9, 1.0)


class Move(NamedTuple):
    split: Split
    gain: float  # how many times as fast a step should become
    slowest: int  # the card that has been holding the others up
    lag: float  # how many times as long it took as the quickest


class Rebalancer:
    """Takes each card's measured time, window after window, and proposes new shares.

    The timeline only gives the shape of a card's time as its shares change. The measurements set the scale.
    Three things keep the shares still: a move must gain in several windows running; the time lost so far must exceed
    what the last move cost; and each move that at once undoes the one before doubles the number of windows.
    """

    def __init__(self, timeline: Timeline, split: Split, free_reals: bool, free_fakes: bool) -> None:
        self._timeline = timeline
        self._free_reals = free_reals
        self._free_fakes = free_fakes
        self._split = self._before = split
        self._windows = collections.deque[Sequence[float]](maxlen=_WINDOWS)
        self._age = 0  # the windows since the last move
        self._unsettled: float | None = None  # The first window's seconds. It has paid for tuning and warming up.
        self._cost = 0.0
        self._lost = 0.0
        self._doubt = _DOUBTS[0]
        self._usual: list[float] = []  # each card's seconds in the latest windows
        self._usual_before: list[float] = []  # likewise before the last move, until that has been learned from
        self._searched: tuple[list[float], Split] | None = None  # the times of the last search, and what it found

    def observe(self, seconds: Sequence[float]) -> Move | None:
        """Takes each card's work in a window's mean step. Call `moved` if the proposal is carried out.

        All windows must hold the same phases, or their times would not compare.
        """
        self._age += 1
        if self._age == 1:
            self._unsettled = max(seconds) if self._before != self._split else None
            return None
        if self._unsettled is not None:
            self._cost = max(self._unsettled - max(seconds), 0)
            self._unsettled = None
        self._windows.append([max(value, 1e-9) for value in seconds])
        if len(self._windows) != self._windows.maxlen:
            return None

        usual = self._usual = [statistics.median(card) for card in zip(*self._windows, strict=True)]
        if self._usual_before:
            self._doubt = max(self._doubt, min(_DOUBTS, key=self._surprise))
            self._usual_before = []
        split = self._fastest(usual)
        if split == self._split or any(self._gain(window, split) < _GAIN for window in self._windows):
            self._lost = 0
            return None
        gain = self._gain(usual, split)
        self._lost += max(seconds) * (1 - 1 / gain) * (1 if self._lost else len(self._windows))
        if self._lost < self._cost:
            return None
        return Move(split, gain, usual.index(max(usual)), max(usual) / min(usual))

    def moved(self, split: Split) -> None:
        windows = self._windows.maxlen or _WINDOWS
        before, now, then = map(self._timeline.counts_of, (self._before, self._split, split))
        goes_back = ((now - before) * (then - now)).sum() < 0
        hasty = self._age <= 2 * windows
        if goes_back and hasty:
            windows *= 2
        elif not hasty:
            windows = max(windows // 2, _WINDOWS)
        self._windows = collections.deque(maxlen=windows)
        self._before, self._split = self._split, split
        self._searched = None
        self._usual_before = self._usual
        self._age = 0
        self._lost = 0

    def _fastest(self, seconds: list[float]) -> Split:
        if self._searched:
            earlier, split = self._searched
            if all(abs(now / then - 1) < _SAME_TIME for now, then in zip(seconds, earlier, strict=True)):
                return split
        timeline = self._timeline.as_measured(self._split, seconds, self._doubt)
        if not self._free_fakes:
            return fastest_in_proportion(timeline)
        split = fastest_split(timeline, self._split, self._free_reals, thorough=False)
        if self._gain(seconds, split) > math.sqrt(_GAIN):  # Only then may a thorough search lead to a move.
            split = fastest_split(timeline, split, self._free_reals)
        self._searched = seconds, split
        return split

    def _surprise(self, doubt: float) -> float:
        """Returns how far the times since the last move are from those that this doubt would have foretold."""
        _, foretold = self._timeline.as_measured(self._before, self._usual_before, doubt).seconds(self._split)
        return sum(math.log(then / now) ** 2 for then, now in zip(foretold, self._usual, strict=True))

    def _gain(self, seconds: Sequence[float], split: Split) -> float:
        timeline = self._timeline.as_measured(self._split, seconds, self._doubt)
        return timeline.seconds(self._split)[0] / timeline.seconds(split)[0]
