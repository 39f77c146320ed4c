"""Decides whether rounding is why a run and its reproduction differ. These are pure functions.

How far apart the runs end up says nothing, because training amplifies rounding until they are as unlike as two seeds.
What counts is how large the difference was when it first showed, and whether anything could have rounded differently.
`python -m benchmarks rounding` measures what the limits here rest on.
"""

import enum
import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple


class Limits(NamedTuple):
    """In one step, a gap up to `rounding` is of rounding's size, and one above `fault` is not. Between is doubt."""

    rounding: float
    fault: float


# TF32 has as many digits as fp16.
_COARSE = ("TF32", "fp16", "bf16")
# The precisions are in order from the finest. Their limits are far above a single rounding error, because a step has up
# to four updates, and each amplifies the errors of those before it.
LIMITS = {
    "fp64": Limits(1e-10, 1e-7),
    "fp32": Limits(1e-2, 1e-1),
    **dict.fromkeys(_COARSE, Limits(1e-1, 8e-1)),
}
# One step multiplies a gap by less than this, once the gap has passed the limit of rounding.
MAX_GROWTH = 100


class Cause(enum.Enum):
    """A kind of difference between two runs' set-ups."""

    # The cards' number and shares, the micro-batches, the threads and the transport.
    PLAN = enum.auto()
    # The models of the cards and the processor, the libraries, the precision and the kernels.
    ARITHMETIC = enum.auto()
    # Cards without --deterministic, which need not round alike twice.
    CHANCE = enum.auto()
    # This project's own source, which may round differently or compute something else.
    CODE = enum.auto()
    DATA = enum.auto()


class Gap(NamedTuple):
    """How far the two runs' losses are apart, as a share of their size, in a tick that ends after `step` steps."""

    step: int
    kimg: float
    size: float


@dataclass(frozen=True)
class Evidence:
    # The steps of the first snapshot that differs, and of the one before it, or 0 if there is none.
    different_at: int
    same_until: int
    # These are all the ticks after `same_until` that both runs recorded, in order.
    gaps: Sequence[Gap]
    # For each way in which the set-ups differ, the number of steps that were made before it applied.
    causes: dict[Cause, int]
    # The coarsest precision of either run, as a key of LIMITS.
    precision: str

    @property
    def parting(self) -> Gap | None:
        """The first tick by whose end the runs differ. Its gap is 0 if the weights differ by too little to show."""
        if not any(gap.size for gap in self.gaps):
            return None
        return next(gap for gap in self.gaps if gap.size or gap.step >= self.different_at)

    @property
    def together_until(self) -> int:
        """The last step at which the runs are known to agree, before they parted."""
        agreeing = itertools.takewhile(lambda gap: not gap.size and gap.step < self.different_at, self.gaps)
        return max((gap.step for gap in agreeing), default=self.same_until)


class Answer(enum.Enum):
    ROUNDING = "This is rounding's doing"
    NOT_ROUNDING = "This is not rounding's doing"
    CANNOT_TELL = "Cannot tell whether this is rounding's doing"


class Verdict(NamedTuple):
    answer: Answer
    reason: str

    def __str__(self) -> str:
        return f"{self.answer.value}: {self.reason}"


def judge(evidence: Evidence, invariant: bool) -> Verdict:
    """Judges two runs whose weights differ. An `invariant` run promises the same bits under any plan."""
    if Cause.DATA in evidence.causes:
        return Verdict(Answer.NOT_ROUNDING, "the dataset's files or labels have changed since the run was made.")
    if (first := evidence.parting) is None:
        return Verdict(Answer.CANNOT_TELL, "no tick that both runs recorded shows how the difference began.")

    precision, limits = evidence.precision, LIMITS[evidence.precision]
    steps = first.step - evidence.together_until
    causes = {cause for cause, since in evidence.causes.items() if since < first.step}
    if invariant:
        causes.discard(Cause.PLAN)
    no_cause = "nothing that is recorded could have rounded differently" + (
        ", as --invariant gives the same bits under any plan" if invariant else ""
    )
    if _is_beyond(first.size, limits.fault, steps - 1):
        code = " The source code differs." if Cause.CODE in causes else ""
        return Verdict(Answer.NOT_ROUNDING, f"the first gap is more than rounding in {precision} makes so soon.{code}")
    # A difference in the arithmetic that is not recorded would have shown in the run's first step, as a small gap.
    if not causes and first.size > limits.rounding and (evidence.together_until or steps == 1):
        return Verdict(Answer.NOT_ROUNDING, f"the runs parted widely, and {no_cause}.")
    if first.size > limits.rounding:
        if steps > 1:
            return Verdict(Answer.CANNOT_TELL, f"in {steps:,} steps, either rounding or a fault can make that gap.")
        return Verdict(Answer.CANNOT_TELL, f"the first gap is large for rounding in {precision}, but not beyond it.")
    if not causes:
        return Verdict(Answer.CANNOT_TELL, f"the first gap is as small as rounding in {precision}, but {no_cause}.")
    return _after_a_small_start(evidence, causes, invariant)


def _after_a_small_start(evidence: Evidence, causes: Collection[Cause], invariant: bool) -> Verdict:
    """Judges runs that rounding did part, and looks for signs that something else followed."""
    limit = LIMITS[evidence.precision].rounding
    began = f"the first gap is as small as rounding in {evidence.precision}"
    for before, after in itertools.pairwise(evidence.gaps):
        if _is_beyond(after.size, max(before.size, limit), after.step - before.step):
            jump = f"at {after.kimg:g} kimg it jumps to {after.size:.1e}, faster than rounding grows"
            return Verdict(Answer.CANNOT_TELL, f"{began}, but {jump}.")
    if Cause.CODE in evidence.causes and any(gap.size > limit for gap in evidence.gaps):
        code = "the source code differs, and a change that acts later would look the same. Try the run's own code"
        return Verdict(Answer.CANNOT_TELL, f"{began}, but {code}.")
    advice = " So few digits can hide a small fault, though." if evidence.precision in _COARSE else ""
    if not invariant and Cause.PLAN in causes:
        advice += " A run that is made with --invariant has the same bits on any number of cards of one model."
    elif not invariant and Cause.CHANCE in causes:
        advice += " A run that is made with --deterministic repeats on the same plan, and with --invariant on any."
    return Verdict(Answer.ROUNDING, f"{began}, and training amplifies such gaps.{advice}")


def _is_beyond(size: float, start: float, steps: int) -> bool:
    """Says whether a gap is larger than one of `start` can become in so many steps. It is in logs, not to overflow."""
    return size > start and math.log(size / start, MAX_GROWTH) > steps
