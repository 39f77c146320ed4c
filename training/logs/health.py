"""The subscriber that logs each snapshot's health, and warns of each finding once, even if it comes and goes."""

from dnnlib.terminal import RUN_LOG
from training.events import Event, HealthChecked, ProgressUpdate
from training.rundir.codec import decode
from training.rundir.health import Finding, HealthLine, summarise


class HealthLog:
    def __init__(self) -> None:
        self._known: set[Finding] = set()

    def __call__(self, event: Event | ProgressUpdate) -> None:
        if not isinstance(event, HealthChecked):
            return
        line = decode(event.health, HealthLine)
        parts = ["  health", *summarise(line)]
        if line.score_trained is not None and line.score_held_out is not None:
            parts.append(f"D-score {line.score_trained:.2f} (held out {line.score_held_out:.2f})")
        if line.findings:
            parts.append(f"{', '.join(line.findings)}{'' if line.cures else ', which is common this early'}")
        if len(parts) > 1:
            RUN_LOG.info("  ".join(parts))
        for cure in line.cures:
            if cure.finding not in self._known:
                RUN_LOG.warning(f"{cure.advice[0].lower()}{cure.advice[1:]}\n  {cure.command}")
        self._known |= {cure.finding for cure in line.cures}
