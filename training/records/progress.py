"""How far a run's log has got, and what it has yet to report. Only rank 0 keeps the times and the images."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from dnnlib.errors import ReportedError

_PERSISTENT = 16  # gradients of one phase in a row


class RunError(ReportedError):
    """The run as a whole cannot go on. No card is to blame, and a restart would not help."""


class DivergedError(RunError):
    def __init__(self, finding: str) -> None:
        super().__init__(f"{finding} Try a lower --glr and --dlr, a higher --gamma, or --precision fp32.")


@dataclass
class Progress:
    tick: int = 0  # the one under way
    tick_start: int = 0  # its first step
    seconds: float = 0  # of the whole run
    tick_seconds: float = 0
    snapshot_due: bool = False  # at the step of the state, which is written first
    metrics_due: bool = False  # likewise
    statistics: dict[str, list[float]] = field(default_factory=dict)  # the tick's counts, sums and sums of squares
    not_finite: dict[str, int] = field(default_factory=dict)  # the tick's gradients, by phase
    streaks: dict[str, int] = field(default_factory=dict)  # of those, up to now
    unreadable: list[str] = field(default_factory=list)  # the images that were replaced

    @property
    def sound(self) -> bool:
        return not any(self.streaks.values())

    def count(self, gradients: Iterable[tuple[str, bool]]) -> None:
        """Takes each one's phase, and whether it was finite."""
        for phase, finite in gradients:
            self.streaks[phase] = 0 if finite else self.streaks.get(phase, 0) + 1
            if not finite:
                self.not_finite[phase] = self.not_finite.get(phase, 0) + 1
            if self.streaks[phase] >= _PERSISTENT:
                raise DivergedError(f"The gradient of {phase} was not finite {_PERSISTENT} times in a row.")

    def start_tick(self, step: int) -> None:
        self.tick, self.tick_start, self.tick_seconds = self.tick + 1, step, 0
        self.statistics, self.not_finite = {}, {}
