"""The training loop's own bookkeeping, which a checkpoint keeps, and the error for a run that has diverged."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from dnnlib.errors import RunError
from dnnlib.text import counted
from training.config.recipe import Recipe

# A run has diverged once this many gradients of one phase in a row are not finite.
_MAX_NOT_FINITE_STREAK = 16


class Diverged(RunError):
    """The gradients or the weights are no longer finite. `step` is where that was noticed."""

    step = -1


def diverged(finding: str) -> Diverged:
    """Returns the error for a run that has diverged, with advice."""
    return Diverged(f"{finding} Try a lower --glr and --dlr, a higher --gamma, or --precision fp32.")


@dataclass(frozen=True)
class Standing:
    """How a run stands by the metric that --patience goes by, as of the scored snapshot at `kimg`."""

    metric: str
    kimg: float | None = None
    # So many snapshots in a row have had no better score than `best`, which is that of the file `snapshot`.
    waited: int = 0
    best: float | None = None
    snapshot: str = ""

    def exhausts(self, patience: int | None) -> bool:
        return 0 < (patience or 0) <= self.waited

    @property
    def summary(self) -> str:
        return f"Its --patience ran out, after {counted(self.waited, 'snapshot')} without a better {self.metric}."


@dataclass
class Progress:
    """How far a run's log has got, and what it has yet to report. A checkpoint keeps it."""

    # The tick under way, and its first step. If --batch changed during the tick, `tick_start` is the first step at
    # the present batch, and `tick_carry` counts the tick's images before that.
    tick: int = 0
    tick_start: int = 0
    tick_carry: int = 0
    # The time spent on the whole run, and on this tick.
    seconds: float = 0
    tick_seconds: float = 0
    # A step's checkpoint is written before its snapshot and its metrics, so it has to say whether those are to follow.
    snapshot_due: bool = False
    metrics_due: bool = False
    # This is false for the scores that a stop adds. They use up no patience, or a requeued run would end sooner.
    metrics_scheduled: bool = False
    # This is kept without --patience too, so that the flag can be added later.
    standing: Standing | None = None
    # Each statistic's count, sum and sum of squares in this tick.
    statistics: dict[str, list[int | float]] = field(default_factory=dict)
    # For each phase, how many gradients were not finite in this tick, and how many of the latest in a row.
    not_finite: dict[str, int] = field(default_factory=dict)
    streaks: dict[str, int] = field(default_factory=dict)
    # The names of the images that could not be read, and were replaced by others.
    unreadable: list[str] = field(default_factory=list)
    # The step that the run was last taken back to after it had diverged.
    returned_to: int | None = None

    @property
    def gradients_finite(self) -> bool:
        """Whether the latest gradient of every phase was finite."""
        return not any(self.streaks.values())

    def count(self, gradients: Iterable[tuple[str, bool]]) -> None:
        """Counts the gradients that were not finite, from (phase, finite) pairs. Raises if a phase has diverged."""
        for phase, finite in gradients:
            self.streaks[phase] = 0 if finite else self.streaks.get(phase, 0) + 1
            if not finite:
                self.not_finite[phase] = self.not_finite.get(phase, 0) + 1
            if self.streaks[phase] >= _MAX_NOT_FINITE_STREAK:
                raise diverged(f"The gradient of {phase} was not finite {_MAX_NOT_FINITE_STREAK} times in a row.")

    def tick_images(self, step: int, recipe: Recipe) -> int:
        return self.tick_carry + recipe.images_at(step) - recipe.images_at(self.tick_start)

    def start_tick(self, step: int) -> None:
        self.tick = self.tick + 1
        self.tick_start = step
        self.tick_carry = 0
        self.tick_seconds = 0
        self.statistics = {}
        self.not_finite = {}
