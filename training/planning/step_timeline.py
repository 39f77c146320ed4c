"""Describes the training step to the planner: its passes, and the order of work and waits that `Trainer` follows."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gpu_planner.cards.links import Link
from gpu_planner.plans import timeline
from gpu_planner.plans.timeline import (
    AllReduce,
    Enter,
    Event,
    Exchange,
    Finish,
    Hear,
    Need,
    Stretch,
    Tell,
    Timeline,
    Work,
)
from training.config.recipe import Recipe
from training.config.sizes import group_sizes
from training.engine.phases import ADA_INTERVAL, Mean, Pass, Phase, Step, early_start, fake_counts, phases_of, step_at
from training.engine.schedule import MicroBatchSizes
from training.inputs import CYCLE_STEPS
from training.planning.time_model import RECOMPUTING, StepCost, mean_passes


class RankCost(NamedTuple):
    """What one rank's time depends on, besides its shares."""

    cost: StepCost
    sizes: MicroBatchSizes
    phase_parts: Mapping[str, float]  # each phase's part of the mean step, where a trial has measured that


def step_timeline(
    recipe: Recipe, ranks: Sequence[RankCost], gradient_bytes: Mapping[str, float], link: Link, on_cpu: bool
) -> Timeline:
    """Returns the timeline of a recipe's steps on those ranks. `gradient_bytes` is by network.

    The ranks' hosts meet after every step. A host runs ahead of its card, so that only holds up ranks `on_cpu`,
    and all ranks at the end of a cycle, when they compare their times.
    """
    builder = _Builder(recipe, ranks, {name: link.seconds(size, len(ranks)) for name, size in gradient_bytes.items()})

    phases = phases_of(recipe)
    early = early_start(phases)
    # Each step is paired with whether the ranks meet at its end.
    steps = [(step_at(number, phases, early), on_cpu or number + 1 == CYCLE_STEPS) for number in range(CYCLE_STEPS)]
    events = {step: list(builder.step(*step)) for step in set(steps)}
    # The cycle is played in stretches of ADA's interval, and those with the same steps only once.
    stretches = Counter(tuple(steps[first : first + ADA_INTERVAL]) for first in range(0, CYCLE_STEPS, ADA_INTERVAL))
    played = [
        Stretch([event for step in stretch for event in events[step]], per_step=count / CYCLE_STEPS)
        for stretch, count in stretches.items()
    ]
    return Timeline(
        passes=builder.passes,
        stretches=[Stretch(events[steps[-1]], per_step=0), *played],
        fakes=fake_counts(recipe),
        groups=group_sizes(recipe.batch, recipe.group),
        latency=link.seconds(0, len(ranks)),
    )


class _Builder:
    def __init__(self, recipe: Recipe, ranks: Sequence[RankCost], all_reduce_seconds: Mapping[str, float]) -> None:
        self._recipe = recipe
        self._ranks = ranks
        self._all_reduce_seconds = all_reduce_seconds
        self._adapts = bool(recipe.transforms) and recipe.ada_target is not None
        self._early_ranks = _column([rank.sizes.early_reals for rank in ranks])
        self._places = [(phase, each) for phase in phases_of(recipe) for each in phase.passes]
        passes = mean_passes(recipe)
        # These are the parts of a sample's mean step that one forward pass of each network takes.
        self._g = _column([rank.cost.in_g for rank in ranks]) / passes["G"]
        self._d = _column([1 - rank.cost.in_g for rank in ranks]) / passes["D"]
        self.passes = [self._priced(*place) for place in self._places]

    def step(self, step: Step, ends_in_meeting: bool) -> Iterator[Event]:
        due, early, ends_ada_interval = step
        moves_p = self._adapts and ends_ada_interval
        for phase in due:
            if early and phase is early.ahead_of:
                yield from self._forward(early.phase, early.phase.passes[0], self._early_ranks)
            for each in phase.passes:
                has_begun = early and phase is early.phase and each is phase.passes[0]
                yield from self._pass(phase, each, 1 - self._early_ranks if has_begun else 1.0)
                if moves_p and each.images == "reals" and Mean.REAL_SIGN in phase.feeds:
                    yield Tell()
            if ends_in_meeting and phase is due[-1]:
                yield Tell()
            yield AllReduce(phase.network, self._all_reduce_seconds[phase.network])
        if moves_p or ends_in_meeting:
            yield Hear()

    def _pass(self, phase: Phase, each: Pass, yet_to_begin: float | timeline.Seconds) -> Iterator[Event]:
        place = self._places.index((phase, each))
        if each.d:
            yield Enter()
            yield from self._forward(phase, each, yet_to_begin)
            yield Exchange(place)
            if phase.second_derivative:  # About half of the pass lies between its two exchanges.
                yield Work(place, 0.5)
                yield Exchange(place)
        else:
            yield Need(place, "G")
        yield Finish(place)

    def _forward(self, phase: Phase, each: Pass, ranks: float | timeline.Seconds) -> Iterator[Event]:
        """Yields the first forward pass, up to the discriminator's head. Each network is waited for when it is used."""
        place = self._places.index((phase, each))
        if each.g:
            yield Need(place, "G", ranks)
            yield Work(place, ranks * self._g / self._work(each))
        yield Need(place, "D", ranks)
        yield Work(place, ranks * self._d / self._work(each))

    def _work(self, each: Pass) -> timeline.Seconds:
        return each.g * self._g + each.d * self._d

    def _priced(self, phase: Phase, each: Pass) -> timeline.Pass:
        """Gives a pass its part of each rank's costs, which are those of a whole mean step."""
        recipe = self._recipe
        ranks = self._ranks
        modelled = sum(map(self._work, phase.passes)) * phase.samples(recipe.batch) / recipe.batch / phase.interval
        measured = _column([rank.phase_parts.get(phase.name, 0) for rank in ranks])
        of_sample = self._work(each) * np.where(measured > 0, measured / modelled, 1)
        of_micro_batch = of_sample / sum(self._work(other) / its.interval for its, other in self._places)
        sizes = [rank.sizes.in_phase(phase) for rank in ranks]
        most = np.array(sizes, np.int64)[:, None]
        group = min(recipe.group, recipe.batch) if each.d else 1
        return timeline.Pass(
            row=1 + list(fake_counts(recipe)).index(phase.name) if each.images == "fakes" else 0,
            per_step=1 / phase.interval,
            sample=of_sample * _column([rank.cost.sample for rank in ranks]),
            micro_batch=of_micro_batch * _column([rank.cost.micro_batch for rank in ranks]),
            host=of_micro_batch * _column([rank.cost.host for rank in ranks]),
            most=most,
            packed=np.where(most < group, most, most // group * group),
            recomputing=1 + RECOMPUTING * np.maximum(1 - most / group, 0),
        )


def _column(values: Sequence[float]) -> timeline.Seconds:
    return np.array(values, np.float64)[:, None]
