"""What trials have shown of a card."""

from typing import NamedTuple

from gpu_planner.cards.card import Card


class Trial(NamedTuple):
    """What a card has shown of this recipe, with about `free_mib` of its memory free."""

    free_mib: int
    passed: int = 0  # the largest micro-batch that ran
    refused: int | None = None  # the smallest that ran out of memory
    precision: str = "auto"
    kernels: bool = True
    overhead_seconds: float = 0  # of each micro-batch
    sample_seconds: float = 0  # 0 until it has been timed
    refusal: str = ""  # the error, if the latest trial did not run
    graphs_up_to: int = 0  # the largest micro-batch at which CUDA graphs were faster
    phase_parts: dict[str, float] | None = None  # each phase's part of the mean step, once it has been timed

    def after(self, micro_batch: int, refusal: str = "") -> "Trial":
        """Returns the trial with that micro-batch recorded as passed, or as refused with that error."""
        if not refusal:
            return self._replace(passed=max(self.passed, micro_batch), refusal="")
        passed = self.passed if self.passed < micro_batch else 0
        return self._replace(passed=passed, refused=micro_batch, refusal=refusal)

    def on(self, card: Card) -> "Trial":
        """Returns the trial as it applies to the card now. If its free memory has changed, what fitted is forgotten."""
        if card.free_mib // 1024 == self.free_mib // 1024:
            return self
        return self._replace(free_mib=card.free_mib, passed=0, refused=None)

    def allows(self, micro_batch: int) -> bool:
        """Says whether a micro-batch may fit: it has passed, or is a quarter under any refused one, to save trials."""
        return self.refused is None or micro_batch <= max(self.passed, self.refused * 3 // 4)
