"""Checks the one thing that --invariant takes for granted: that a unit gives the same bits wherever it is computed.

That holds for cards of one model under one set of software, and may or may not hold for others. So as the ranks start,
each computes a trial unit of every phase, and takes a digest of the result. The manifest keeps the digests, so that a
continued run can also be compared with how it began.
"""

import dataclasses
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
import torch

from dnnlib.text import first_few
from gpu_planner.plans.plan import Plan
from training.config.recipe import Recipe
from training.engine.losses import Reals
from training.engine.phases import phases_of, unit_sizes
from training.engine.trainer import build_trainer
from training.inputs import Inputs
from training.networks.numerics import Numerics
from training.rundir.record import PlanEntry
from training.worker.algorithms import refusing_lesser_methods

# The trial's samples are augmented with this probability, so that most of them meet every transform.
_AUGMENT_P = 0.8
_DIGEST_CHARACTERS = 16


def unit_digest(
    inputs: Inputs, device: torch.device, numerics: Numerics, dtype: torch.dtype, beat: Callable[[], None]
) -> str:
    """Returns a digest of each phase's gradient for one unit of each size, with fresh networks and random images."""
    dataset = inputs.dataset
    recipe = dataclasses.replace(_with_least_batch(inputs.recipe), augment_p=_AUGMENT_P)
    batch = recipe.batch
    trainer = build_trainer(
        recipe, dataset.shape, dataset.labels, device=device, numerics=numerics, dtype=dtype, invariant=True
    )
    pixels = np.random.default_rng(0).integers(0, 256, (batch, *dataset.shape), np.uint8)
    reals = Reals(torch.from_numpy(pixels).to(device), np.zeros(batch, np.int64))
    digest = hashlib.sha256()
    trainer.begin_step(reals, trainer.phases)
    with refusing_lesser_methods(device, inputs.compute):
        for phase in trainer.phases:
            beat()
            gradient = trainer.compute_gradient(phase, reals)
            gradient.wait()
            for tensor in (gradient.values, gradient.sums.values):
                digest.update(tensor.cpu().numpy().data)
    return digest.hexdigest()[:_DIGEST_CHARACTERS]


def _with_least_batch(recipe: Recipe) -> Recipe:
    """Returns the recipe with the least batch at which each phase still has units of all its sizes."""

    def sizes_in(one: Recipe) -> list[set[int]]:
        return [set(unit_sizes(one, phase)) for phase in phases_of(one)]

    group = unit_sizes(recipe)[0]
    smaller = (dataclasses.replace(recipe, batch=batch, group=group) for batch in itertools.count(1))
    wanted = sizes_in(recipe)
    return next(one for one in smaller if sizes_in(one) == wanted)


def describe_digests(plan: Plan, digests: Sequence[str]) -> tuple[bool, str]:
    """Returns whether all the ranks give the same bits, and a sentence that says so or names those that differ."""
    places = defaultdict(list)
    for rank, digest in zip(plan.ranks, digests, strict=True):
        places[digest].append(rank.place)
    if len(places) == 1:
        models = dict.fromkeys(card.name for card in plan.cards)
        unlike = f", although the cards differ: {first_few(list(models))}" if len(models) > 1 else ""
        everywhere = f" Every rank gives the same bits{unlike}." if len(digests) > 1 else ""
        return True, f"Invariant: a trial unit has the digest {digests[0]}.{everywhere}"
    kinds = "; ".join(f"{digest} on {first_few(names, 16)}" for digest, names in places.items())
    return False, (
        f"these ranks do not give the same bits for a trial unit: {kinds}. So in spite of --invariant, the result "
        "depends on which of them computes which unit. To avoid that, choose cards of one kind with --gpus."
    )


def describe_departure(plans: Sequence[PlanEntry]) -> str:
    """Returns a warning if the ranks of the last plan compute a unit otherwise than those before them did, or ""."""
    *earlier, now = plans
    if not earlier or not now.unit_digests or not (then := earlier[-1]).unit_digests:
        return ""
    # The trial unit follows the recipe, so after a change of that the digests say nothing.
    is_comparable = dataclasses.replace(then.recipe, kimg=now.recipe.kimg) == now.recipe and then.data == now.data
    if not is_comparable or set(now.unit_digests) <= set(then.unit_digests):
        return ""
    return (
        f"a trial unit had the digest {then.unit_digests[0]} before this start, so the cards, the software or the "
        "settings of computing now round otherwise. From here on the run departs from one that had stayed as it was."
    )
