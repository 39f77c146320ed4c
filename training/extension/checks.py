"""Tries an extension's functions before training, on the CPU, so that they cannot make the split matter.

A rank calls them on one micro-batch at a time, and may call them twice for one sample. So a sample's result must be a
function of that sample and its context alone. Each function is run on a few samples, and its values and gradients must
stay the same when the file is executed again, when the other samples change, and when the batch is divided.
"""

import pickle
import random
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dnnlib.errors import first_line
from training.config.recipe import Recipe
from training.data.dataset import Dataset
from training.draws import Draws
from training.extension.functions import Context, UserFunctions

_OF_LOGITS = ("real_loss", "fake_loss", "generator_loss")
_OF_IMAGES = ("image_loss", "augment")
_BATCH = (0, 1, 2, 3)
_PARTS = ((0,), (1, 2, 3))
# The same first sample, with other companions.
_OTHER_BATCH = (0, 4, 5, 6)
# The logits lie on both sides of 0 and of a hinge at 1 or -1, and the two batches differ in mean and in order.
_LOGITS = (0.3, -1.7, 2.2, -0.6, 0.8, 3.1, 1.4)
# Results are compared relative to their largest value. With equal shapes the arithmetic is the same. With other shapes
# a library may add in another order, and a deep network in float32 then differs in about the fifth digit.
_TOLERANCE_FOR_EQUAL_SHAPES = 1e-6
_TOLERANCE_FOR_OTHER_SHAPES = 1e-3
# lr_factor is tried at this many evenly spread points of the run.
_SCHEDULE_POINTS = 101


class _Case(NamedTuple):
    """A function, with the moment of a run at which it is tried."""

    name: str
    p: float
    kimg: float


class _Outcome(NamedTuple):
    values: Tensor
    gradient: Tensor | None  # by the function's input; None if the values do not depend on that


def check_functions(recipe: Recipe, dataset: Dataset, double: bool) -> None:
    """Raises InputError, with the function's name, if one of the extension's functions is unfit for training."""
    checker = _Checker(recipe, dataset, torch.float64 if double else torch.float32)
    with torch.enable_grad():
        for name in (*_OF_LOGITS, *_OF_IMAGES):
            checker.check(name)
    checker.check_schedule()


class _Checker:
    def __init__(self, recipe: Recipe, dataset: Dataset, dtype: torch.dtype) -> None:
        self._recipe = recipe
        self._dataset = dataset
        self._dtype = dtype
        self._functions = UserFunctions(recipe.extension)
        # This stands for another rank, which executes the file for itself.
        self._twin = UserFunctions(recipe.extension)

    def check(self, name: str) -> None:
        if name not in self._functions:
            return
        # A function may begin or end at some point of the run, or apply only with probability p.
        first, last = self._recipe.kimg_at(0), self._recipe.kimg
        cases = [_Case(name, 0.5, first), _Case(name, 0.8, (first + last) / 2), _Case(name, 1, last)]
        outcomes = [self._check_case(case) for case in cases]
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
                raise self._functions.error("lr_factor gives different results for one kimg, so the ranks would part")

    def _check_case(self, case: _Case) -> _Outcome:
        error = self._functions.error
        # The first call may build a network, which draws its weights. Only later calls must leave the generators alone.
        whole = self._run(case, _BATCH)
        if not all(tensor is None or tensor.isfinite().all() for tensor in whole):
            raise error(f"{case.name} returned a value or a gradient that is not finite, for ordinary input")
        before = _state_of_generators()
        again = self._run(case, _BATCH)
        has_drawn = _state_of_generators() != before
        repeats = (again, self._run(case, _BATCH, self._twin))
        if has_drawn or not all(_agree(whole, each, _BATCH, _TOLERANCE_FOR_EQUAL_SHAPES) for each in repeats):
            raise error(
                f"{case.name} draws random values of its own, or remembers earlier calls, so its result would depend "
                "on the split. Draw with context.uniform and context.normal, and seed what the file makes at random"
            )
        values, gradient = self._run(case, _OTHER_BATCH)
        among_others = _Outcome(values[:1], None if gradient is None else gradient[:1])
        if not _agree(whole, among_others, _BATCH[:1], _TOLERANCE_FOR_EQUAL_SHAPES) or not all(
            _agree(whole, self._run(case, part), part, _TOLERANCE_FOR_OTHER_SHAPES) for part in _PARTS
        ):
            raise error(
                f"{case.name} couples samples: one's result changes with the others, or with their number, so it would "
                "depend on the split. Look for a mean or a sum over the batch, len(), or batch norm in training mode"
            )
        return whole

    def _run(self, case: _Case, samples: tuple[int, ...], functions: UserFunctions | None = None) -> _Outcome:
        functions = functions or self._functions
        draws = Draws(self._recipe.seed, 0, "check", samples, torch.device("cpu"), self._dtype)
        inputs = self._inputs(case.name, draws).requires_grad_()
        context = Context(case.name, draws, lambda: self._labels(draws), case.p, case.kimg)
        values = functions(case.name, inputs, *([context] if case.name in _OF_IMAGES else []))
        if not values.requires_grad:
            return _Outcome(values, None)
        # R1 differentiates the gradient that has come back through `augment` once more.
        twice = case.name == "augment" and self._recipe.gamma > 0
        upstream = draws.normal("gradient", *values.shape[1:]).requires_grad_(twice)
        try:
            (gradient,) = torch.autograd.grad(values, inputs, upstream, create_graph=twice, allow_unused=True)
            if twice and gradient is not None:
                torch.autograd.grad(gradient.square().sum(), upstream)
        except RuntimeError as error:
            times = "twice, as R1 needs unless --gamma is 0" if twice else "at all"
            raise functions.error(f"{case.name} cannot be differentiated {times}: {first_line(error)}") from error
        return _Outcome(values.detach(), None if gradient is None else gradient.detach())

    def _inputs(self, name: str, draws: Draws) -> Tensor:
        if name in _OF_LOGITS:
            return torch.tensor([_LOGITS[sample] for sample in draws.samples], dtype=self._dtype)
        # Each image is noise with a brightness and a contrast of its own, so that means over the batch differ too.
        brightness, contrast = draws.uniform("look", 2, 1, 1, 1).unbind(1)
        return brightness - 0.5 + contrast * (draws.uniform("pixels", *self._dataset.shape) - 0.5)

    def _labels(self, draws: Draws) -> Tensor | None:
        table = self._dataset.labels
        rows = table.rows(draws.host_integers("label", len(table)))
        return torch.from_numpy(rows).to(self._dtype) if table.width else None


def _agree(whole: _Outcome, part: _Outcome, samples: tuple[int, ...], tolerance: float) -> bool:
    """Says whether `part` has the values and the gradient that `whole` has for those samples."""
    for expected, found in zip(whole, part, strict=True):
        if expected is None:
            continue
        # A function may return early, and so without a gradient, if it applies to none of the samples.
        difference = expected[list(samples)] - (0 if found is None else found)
        if not difference.abs().max() <= tolerance * expected.abs().max():
            return False
    return True


def _state_of_generators() -> bytes:
    return pickle.dumps((torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()))
