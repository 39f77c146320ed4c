"""Watches the cards' speeds while a job runs, and proposes other shares when those would be lastingly faster.

It only proposes. For a training run, `ElasticController` in training/runs/elastic_controller.py feeds it the ranks'
times and carries out its proposals. Changing the cards themselves is the subject of gpu_planner/claims/elastic.py.
"""

import collections
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from gpu_planner.plans.arithmetic import Split
from gpu_planner.plans.genetic_search import fastest_in_proportion, fastest_split
from gpu_planner.plans.simulator import Timeline

# New shares must make a step this many times as fast, in every one of the latest windows.
_MIN_GAIN = 1.05
_MIN_WINDOWS = 3
# The ranks wait during a search for shares. So the last search's result is used again as long as every card's time is
# within this fraction of what it was then.
_SEARCH_REUSE_TOLERANCE = 0.02
# The timeline can be wrong about how a card's time depends on its share. While the host sets a card's pace, for
# example, the card takes equally long for any share, but that stops being true once it slows down. So a fraction of
# each card's time, called the doubt, is taken to be in proportion to its share, whatever the timeline says. The doubt
# starts at the lowest of these values, and rises if a higher one better explains the times that follow a change of
# shares.
_DOUBTS = (0.25, 0.5, 0.75, 0.9, 1.0)


class Proposal(NamedTuple):
    """New shares, under which a step should be `gain` times as fast.

    `slowest` is the card that has been holding the others up. It took `lag` times as long as the quickest.
    """

    split: Split
    gain: float
    slowest: int
    lag: float


class Rebalancer:
    """Takes each card's measured time, window after window, and proposes new shares.

    The timeline only gives the shape of a card's time as its shares change. The measurements set the scale.

    A change costs time, so three rules keep the shares from swinging. It must gain in several windows running. The time
    lost by not making it must exceed what the last change cost. And each change that at once undoes the one before
    doubles the number of windows.
    """

    def __init__(self, timeline: Timeline, split: Split, free_reals: bool, free_fakes: bool) -> None:
        self._timeline = timeline
        self._free_reals = free_reals
        self._free_fakes = free_fakes
        self._split = self._previous_split = split
        self._windows = collections.deque[Sequence[float]](maxlen=_MIN_WINDOWS)
        self._windows_since_change = 0
        # The first window after a change includes tuning and warming up. Its excess over the second is the change's
        # cost.
        self._first_window_seconds: float | None = None
        self._change_cost_seconds = 0.0
        self._lost_seconds = 0.0
        self._doubt = _DOUBTS[0]
        # These are each card's median seconds in the latest windows.
        self._medians: list[float] = []
        # The medians from before a change are kept until the doubt has been checked against those after it.
        self._previous_medians: list[float] = []
        # This holds the times for which shares were last searched, and the shares that were found.
        self._last_search: tuple[list[float], Split] | None = None

    def observe(self, seconds: Sequence[float]) -> Proposal | None:
        """Takes each card's work in a window's mean step. Call `applied` if the proposal is carried out.

        All windows must hold the same phases, or their times would not compare.
        """
        self._windows_since_change += 1
        if self._windows_since_change == 1:
            self._first_window_seconds = max(seconds) if self._previous_split != self._split else None
            return None
        if self._first_window_seconds is not None:
            self._change_cost_seconds = max(self._first_window_seconds - max(seconds), 0)
            self._first_window_seconds = None
        self._windows.append([max(value, 1e-9) for value in seconds])
        if len(self._windows) != self._windows.maxlen:
            return None

        medians = self._medians = [statistics.median(card) for card in zip(*self._windows, strict=True)]
        if self._previous_medians:
            self._doubt = max(self._doubt, min(_DOUBTS, key=self._prediction_error))
            self._previous_medians = []
        split = self._fastest(medians)
        if split == self._split or any(self._gain(window, split) < _MIN_GAIN for window in self._windows):
            self._lost_seconds = 0
            return None
        gain = self._gain(medians, split)
        # When the gain first shows, it has been missed in all the windows that show it.
        new_windows = 1 if self._lost_seconds else len(self._windows)
        self._lost_seconds += max(seconds) * (1 - 1 / gain) * new_windows
        if self._lost_seconds < self._change_cost_seconds:
            return None
        return Proposal(split, gain, medians.index(max(medians)), max(medians) / min(medians))

    def applied(self, split: Split) -> None:
        """Notes that the cards now work with these shares."""
        windows = self._windows.maxlen or _MIN_WINDOWS
        before, now, then = map(self._timeline.counts_of, (self._previous_split, self._split, split))
        goes_back = ((now - before) * (then - now)).sum() < 0
        is_recent = self._windows_since_change <= 2 * windows
        if goes_back and is_recent:
            windows *= 2
        elif not is_recent:
            windows = max(windows // 2, _MIN_WINDOWS)
        self._windows = collections.deque(maxlen=windows)
        self._previous_split, self._split = self._split, split
        self._last_search = None
        self._previous_medians = self._medians
        self._windows_since_change = 0
        self._lost_seconds = 0

    def _fastest(self, seconds: list[float]) -> Split:
        if self._last_search:
            earlier, split = self._last_search
            if all(abs(now / then - 1) < _SEARCH_REUSE_TOLERANCE for now, then in zip(seconds, earlier, strict=True)):
                return split
        timeline = self._timeline.as_measured(self._split, seconds, self._doubt)
        if not self._free_fakes:
            return fastest_in_proportion(timeline)
        split = fastest_split(timeline, self._split, self._free_reals, thorough=False)
        # A thorough search is slow, and can only lead to a change if the quick one has found half of the gain.
        if self._gain(seconds, split) > math.sqrt(_MIN_GAIN):
            split = fastest_split(timeline, split, self._free_reals)
        self._last_search = seconds, split
        return split

    def _prediction_error(self, doubt: float) -> float:
        """Returns how far the times since the last change are from those that this doubt would have predicted."""
        timeline = self._timeline.as_measured(self._previous_split, self._previous_medians, doubt)
        _, predicted = timeline.seconds(self._split)
        return sum(math.log(then / now) ** 2 for then, now in zip(predicted, self._medians, strict=True))

    def _gain(self, seconds: Sequence[float], split: Split) -> float:
        timeline = self._timeline.as_measured(self._split, seconds, self._doubt)
        return timeline.seconds(self._split)[0] / timeline.seconds(split)[0]
