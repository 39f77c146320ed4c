"""The training step, as a table of phases. The trainer, the memory model and the planner's timeline all follow it.

A step trains the generator G and then the discriminator D, each with a main loss. Each also has a regulariser, which is
costly and so runs lazily: only in every 4th or 16th step, with its weight multiplied to match. Every phase computes a
gradient over the whole batch and makes an update of its own.

This module needs no torch, since the launcher plans from it.
"""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from gpu_planner.plans.arithmetic import Split, apportion, in_proportion_to
from training.config.recipe import Recipe
from training.config.sizes import group_sizes

if TYPE_CHECKING:
    from training.engine.losses import Backward, Begin, Losses

# The steps from one path-length penalty, one R1 penalty, and one move of ADA's p to the next.
G_REG_INTERVAL = 4
D_REG_INTERVAL = 16
ADA_INTERVAL = 4

Images = Literal["reals", "fakes"]


class Mean(enum.Enum):
    """A running mean over the global batch."""

    W_AVG = "w_avg"
    PL_MEAN = "pl_mean"
    REAL_SIGN = "ADA's mean sign of the real logits"


class Pass(NamedTuple):
    """A phase's work on the reals, or on its own fakes. `g` and `d` price a sample, in forward passes of G and of D."""

    images: Images
    g: int = 0
    d: int = 0


@dataclass(frozen=True, eq=False)
class Phase:
    """One update of one network, made in every `interval`-th step."""

    name: str
    network: Literal["G", "D"]
    interval: int
    passes: tuple[Pass, ...]
    loss: Callable[["Losses"], "Backward"]
    # Only these running means move after the phase, and its loss must add to each of them.
    feeds: tuple[Mean, ...] = ()
    # Returns the number of samples in each pass, over all ranks, for a batch size.
    samples: Callable[[int], int] = lambda batch: batch
    # A recipe that gives the phase a weight of 0 leaves it out.
    weight: Callable[[Recipe], float] = lambda recipe: 1
    # A loss that differentiates a gradient takes about twice the memory, and so gets smaller micro-batches.
    second_derivative: bool = False
    # Runs only the first forward pass of `loss`, for an early start. See `early_start`.
    begin: Callable[["Losses"], "Begin"] | None = None

    @property
    def draws_fakes(self) -> bool:
        return any(each.images == "fakes" for each in self.passes)


# fmt: off
# G learns to make D take its fakes for real.
G_MAIN = Phase("Gmain", "G", interval=1, passes=(Pass("fakes", g=3, d=2),),
               loss=lambda losses: losses.g_main, feeds=(Mean.W_AVG,))

# The path-length penalty, on half a batch: a step in w should change the image by as much in every direction.
G_REG = Phase("Greg", "G", interval=G_REG_INTERVAL, passes=(Pass("fakes", g=6),),
              loss=lambda losses: losses.g_reg, feeds=(Mean.W_AVG, Mean.PL_MEAN),
              samples=lambda batch: max(1, batch // 2), weight=lambda recipe: recipe.pl_weight, second_derivative=True)

# D learns to tell the reals from fresh fakes.
D_MAIN = Phase("Dmain", "D", interval=1, passes=(Pass("reals", d=3), Pass("fakes", g=1, d=3)),
               loss=lambda losses: losses.d_main, feeds=(Mean.W_AVG, Mean.REAL_SIGN),
               begin=lambda losses: losses.begin_d_main)

# The R1 penalty: D's logit should change little with the pixels of a real image.
D_REG = Phase("Dreg", "D", interval=D_REG_INTERVAL, passes=(Pass("reals", d=6),),
              loss=lambda losses: losses.d_reg, feeds=(Mean.REAL_SIGN,),
              weight=lambda recipe: recipe.gamma, second_derivative=True)
# fmt: on

PHASES = (G_MAIN, G_REG, D_MAIN, D_REG)


class EarlyStart(NamedTuple):
    """The first forward pass of `phase` runs before the whole of `ahead_of`."""

    phase: Phase
    ahead_of: Phase


class Step(NamedTuple):
    """What one step does. The trainer carries it out, and the planner's timeline prices it."""

    due: tuple[Phase, ...]
    early: EarlyStart | None
    ends_ada_interval: bool


def phases_of(recipe: Recipe) -> list[Phase]:
    return [phase for phase in PHASES if phase.weight(recipe)]


def fake_counts(recipe: Recipe) -> dict[str, int]:
    """Returns how many fakes each phase draws over all ranks. That is 0 for a phase that the recipe leaves out."""
    return {
        phase.name: phase.samples(recipe.batch) if phase.weight(recipe) else 0 for phase in PHASES if phase.draws_fakes
    }


def split_of(recipe: Recipe, reals: Sequence[int], fakes: Mapping[str, Sequence[int]] | None = None) -> Split:
    """Returns the shares of every pass. Those that `fakes` does not give are in proportion to the reals."""
    proportional = in_proportion_to(reals, fake_counts(recipe))
    given = {name: tuple(row) for name, row in (fakes or {}).items()}
    return proportional._replace(fakes={**proportional.fakes, **given})


def unit_sizes(recipe: Recipe, phase: Phase = D_MAIN) -> list[int]:
    """Returns the sizes of the units into which --invariant divides each pass of a phase, largest first.

    A unit is a run of samples that one rank computes at once, and apart from all others. It then rounds alike wherever
    it lands. The units are the minibatch-stddev groups. A phase with fewer samples has as many units, but smaller ones,
    so that it keeps as many cards busy.
    """
    groups = group_sizes(recipe.batch, recipe.group)
    return list(filter(None, apportion(phase.samples(recipe.batch), [1] * len(groups))))


def has_whole_step(recipe: Recipe, reals: int, fakes: Mapping[str, int] | None) -> bool:
    """Says whether a rank with those shares is the only one. Without `fakes` they are in proportion to the reals."""
    return reals == recipe.batch and (not fakes or all(fakes[name] >= n for name, n in fake_counts(recipe).items()))


def early_start(phases: Sequence[Phase]) -> EarlyStart | None:
    """Returns a phase whose first forward pass is worth running early, and the phase that it then goes ahead of.

    When two phases in a row train the same network, the second must wait for the first one's all-reduce. The forward
    pass of the next phase, which needs only the other network, can fill that wait.
    """
    for first, second, third in zip(phases, phases[1:], phases[2:], strict=False):
        if third.begin and first.network == second.network != third.network:
            return EarlyStart(third, second)
    return None


def step_at(number: int, phases: Sequence[Phase], early: EarlyStart | None) -> Step:
    """Returns the step with that number. It has the `early` start only if both of those phases are due."""
    due = tuple(phase for phase in phases if number % phase.interval == 0)
    starts_early = early and early.phase in due and early.ahead_of in due
    return Step(due, early if starts_early else None, (number + 1) % ADA_INTERVAL == 0)
