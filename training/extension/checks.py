"""Tries an extension's functions before training, on the CPU, so that they cannot make the split matter.

A rank calls them on one micro-batch at a time, and may call them twice for one sample. So a sample's result must be a
function of that sample and its context alone. Each function is run on a pair of samples. The first one's value and
gradient must stay the same beside another companion, and the second one's when it is alone.
"""

import pickle
import random
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dnnlib.errors import first_line
from training.config.extension_file import MemoryUse
from training.config.recipe import Recipe
from training.data.dataset import Dataset
from training.draws import Draws
from training.extension.functions import Context, UserFunctions
from training.extension.memory import MemoryMeter

_OF_LOGITS = ("real_loss", "fake_loss", "generator_loss")
_OF_IMAGES = ("image_loss", "augment")
_PAIR = (0, 1)
_OTHER_PAIR = (0, 2)
_ALONE = (1,)
# A loss of logits is cheap, so it is tried on this many sets of them. They reach both sides of any hinge.
_LOGIT_CASES = 20
_LOGIT_SPREAD = 2
# Results are compared relative to their largest value. With equal shapes the arithmetic is the same. With other shapes
# a library may add in another order, and a deep network in float32 then differs in about the fifth digit.
_TOLERANCE_FOR_EQUAL_SHAPES = 1e-6
_TOLERANCE_FOR_OTHER_SHAPES = 1e-3
# lr_factor is tried at this many evenly spread points of the run.
_SCHEDULE_POINTS = 101


@dataclass(frozen=True)
class _OpposedDraws(Draws):
    """Draws that are very low for one of the samples 0 and 1, and very high for the others.

    A function that applies to a sample only by chance then surely applies to one of the pair, and not to the other.
    """

    low_sample: int = 0

    def uniform(self, name: str, *shape: int) -> Tensor:
        small = super().uniform(name, *shape) * 1e-3 + 1e-6
        return torch.where(self._is_low(shape), small, 1 - small)

    def normal(self, name: str, *shape: int) -> Tensor:
        size = super().normal(name, *shape).abs()
        return torch.where(self._is_low(shape), -size, size)

    def _is_low(self, shape: tuple[int, ...]) -> Tensor:
        return (self.indices() == self.low_sample).view(-1, *[1] * len(shape))


class _Case(NamedTuple):
    """A function, with the draws and the moment of a run at which it is tried."""

    name: str
    draws: Draws
    p: float = 0
    kimg: float = 0


class _Outcome(NamedTuple):
    values: Tensor
    # The gradient by the function's input, which is None if the values do not depend on that.
    gradient: Tensor | None


def checked(recipe: Recipe, dataset: Dataset, double: bool) -> Recipe:
    """Returns the recipe with the memory that its extension's functions take. An unfit one is refused by name."""
    assert recipe.extension is not None
    checker = _Checker(recipe, dataset, torch.float64 if double else torch.float32)
    with torch.enable_grad():
        for name in (*_OF_LOGITS, *_OF_IMAGES):
            checker.check(name)
    checker.check_schedule()
    return replace(recipe, extension=recipe.extension.having(memory=checker.memory))


class _Checker:
    def __init__(self, recipe: Recipe, dataset: Dataset, dtype: torch.dtype) -> None:
        self._recipe = recipe
        self._dataset = dataset
        self._dtype = dtype
        self._functions = UserFunctions(recipe.extension)
        # This stands for another rank, which executes the file for itself.
        self._twin = UserFunctions(recipe.extension)
        self.memory: dict[str, MemoryUse] = {}

    def check(self, name: str) -> None:
        if name not in self._functions:
            return
        outcomes = [self._check_case(case) for case in self._cases(name)]
        if all(outcome.gradient is None for outcome in outcomes):
            raise self._functions.error(
                f"{name} gives no gradient, so nothing could be learned through it. Compute it from its argument with "
                "torch's operations, without detach, no_grad or NumPy"
            )

    def check_schedule(self) -> None:
        # The run's last step begins a batch before its end, where a schedule that falls to 0 has not yet passed it.
        last = self._recipe.kimg_at(self._recipe.steps - 1)
        for kimg in np.linspace(self._recipe.kimg_at(0), last, _SCHEDULE_POINTS).tolist():
            if len({each.lr_factor(kimg) for each in (self._functions, self._functions, self._twin)}) > 1:
                raise self._functions.error("lr_factor gives different results for one kimg, so ranks would differ")

    def _cases(self, name: str) -> list[_Case]:
        def draws(step: int, kind: type[Draws] = Draws, **more: int) -> Draws:
            return kind(0, step, "check", (), torch.device("cpu"), self._dtype, None, **more)

        if name in _OF_LOGITS:
            return [_Case(name, draws(step)) for step in range(_LOGIT_CASES)]
        # A function may begin or end at some point of the run.
        first, last = self._recipe.kimg_at(0), self._recipe.kimg
        middle = (first + last) / 2
        return [
            _Case(name, draws(0), 0.5, first),
            _Case(name, draws(1), 0.8, middle),
            _Case(name, draws(2), 1, last),
            _Case(name, draws(3, _OpposedDraws, low_sample=0), 0.5, middle),
            _Case(name, draws(4, _OpposedDraws, low_sample=1), 0.5, middle),
        ]

    def _check_case(self, case: _Case) -> _Outcome:
        error = self._functions.error
        pair = self._run(case, _PAIR)
        if not all(tensor is None or tensor.isfinite().all() for tensor in pair):
            raise error(f"{case.name} returned a value or a gradient that is not finite, for ordinary input")
        other_pair = self._run(case, _OTHER_PAIR, self._twin)

        # The first call may have built a network, and drawn its weights. So only this later one is watched.
        before = _state_of_generators()
        alone = self._run(case, _ALONE, measure=case.name in _OF_IMAGES)
        has_drawn = _state_of_generators() != before

        is_independent = _agree(pair, 0, other_pair, _TOLERANCE_FOR_EQUAL_SHAPES)
        if is_independent and _agree(pair, 1, alone, _TOLERANCE_FOR_OTHER_SHAPES) and not has_drawn:
            return pair
        repeats = (self._run(case, _PAIR, functions) for functions in (self._functions, self._twin))
        if has_drawn or not all(_agree(pair, 0, each, _TOLERANCE_FOR_EQUAL_SHAPES) for each in repeats):
            raise error(
                f"{case.name} draws random values of its own, or remembers earlier calls, so its result would depend "
                "on the split. Draw with context.uniform and context.normal, and build networks at the top level"
            )
        raise error(
            f"{case.name} couples samples: one's result changes with the others, or with their number, so it would "
            "depend on the split. Look for a mean over the batch, len(), one draw for all, or batch norm in training"
        )

    def _run(
        self, case: _Case, samples: tuple[int, ...], functions: UserFunctions | None = None, measure: bool = False
    ) -> _Outcome:
        functions = functions or self._functions
        draws = replace(case.draws, samples=samples)
        ordinary = Draws(draws.seed, draws.step, draws.phase, samples, draws.device, draws.dtype)
        inputs = self._inputs(case.name, ordinary).requires_grad_()
        upstream = ordinary.normal("gradient", *(inputs.shape[1:] if case.name == "augment" else ()))
        context = Context(case.name, draws, lambda: self._labels(ordinary), case.p, case.kimg)
        meter = MemoryMeter()
        with meter if measure else nullcontext():
            values = functions(case.name, inputs, *([context] if case.name in _OF_IMAGES else []))
            gradient = self._gradient(case.name, values, inputs, upstream) if values.requires_grad else None
        if measure:
            self.memory[case.name] = MemoryUse(*map(max, meter.use, self.memory.get(case.name, meter.use)))
        return _Outcome(values.detach(), gradient)

    def _gradient(self, name: str, values: Tensor, inputs: Tensor, upstream: Tensor) -> Tensor | None:
        # R1 differentiates the gradient that has come back through `augment` once more.
        twice = name == "augment" and self._recipe.gamma > 0
        upstream.requires_grad_(twice)
        try:
            (gradient,) = torch.autograd.grad(values, inputs, upstream, create_graph=twice, allow_unused=True)
            if twice and gradient is not None:
                torch.autograd.grad(gradient.square().sum(), upstream)
        except RuntimeError as error:
            times = "twice, as R1 needs unless --gamma is 0" if twice else "at all"
            raise self._functions.error(f"{name} cannot be differentiated {times}: {first_line(error)}") from error
        return None if gradient is None else gradient.detach()

    def _inputs(self, name: str, draws: Draws) -> Tensor:
        if name in _OF_LOGITS:
            return _LOGIT_SPREAD * draws.normal("logits")
        # Each image is noise with a brightness and a contrast of its own, so that means over the batch differ too.
        brightness, contrast = draws.uniform("look", 2, 1, 1, 1).unbind(1)
        return brightness - 0.5 + contrast * (draws.uniform("pixels", *self._dataset.shape) - 0.5)

    def _labels(self, draws: Draws) -> Tensor | None:
        table = self._dataset.labels
        rows = table.rows(draws.host_integers("label", len(table)))
        return torch.from_numpy(rows).to(self._dtype) if table.width else None


def _agree(pair: _Outcome, place: int, other: _Outcome, tolerance: float) -> bool:
    """Says whether the first sample of `other` has the value and the gradient of the pair's sample at that place."""
    for expected, found in zip(pair, other, strict=True):
        if expected is None:
            continue
        # A function may return early, and so without a gradient, if it applies to none of its samples.
        difference = expected[place] - (0 if found is None else found[0])
        if not difference.abs().max() <= tolerance * expected.abs().max():
            return False
    return True


def _state_of_generators() -> bytes:
    return pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()))
