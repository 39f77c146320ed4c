"""Checks the one thing that --invariant takes for granted: that a unit gives the same bits wherever it is computed.

That holds for cards of one model under one set of software, and may or may not hold for others. So as the ranks start,
each computes a trial unit of every phase, and takes a digest of the result. The manifest keeps the digests, so that a
continued run can also be compared with how it began.

A lack of memory could also change a unit's bits in mid-run, through cuDNN. The last two functions here prevent that.
"""

import dataclasses
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import numpy as np
import torch

from dnnlib.errors import InputError
from dnnlib.text import first_few
from gpu_planner.plans.plan import Plan
from training.config.recipe import Recipe
from training.config.run_config import ComputeSettings
from training.engine.losses import Reals
from training.engine.phases import phases_of, unit_sizes
from training.engine.trainer import build_trainer
from training.inputs import Inputs
from training.networks.numerics import Numerics
from training.rundir.record import PlanEntry

# The trial's samples are augmented with this probability, so that most of them meet every transform.
_AUGMENT_P = 0.8
_DIGEST_CHARACTERS = 16

_T = TypeVar("_T")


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


@contextmanager
def refusing_lesser_methods(device: torch.device, compute: ComputeSettings) -> Iterator[None]:
    """Under --invariant, raises after the block if torch has run out of memory in it and has carried on.

    When cuDNN's workspace cannot be allocated, torch silently takes the next algorithm, which rounds differently.
    """

    is_watched = compute.invariant and device.type == "cuda"
    if is_watched and (allocator := torch.cuda.get_allocator_backend()) != "native":
        raise InputError(f"--invariant needs torch's own allocator. Remove {allocator} from PYTORCH_CUDA_ALLOC_CONF.")

    def refusals() -> int:
        return torch.cuda.memory_stats_as_nested_dict(device).get("num_ooms", 0) if is_watched else 0

    before = refusals()
    yield
    if refusals() > before:
        raise torch.OutOfMemoryError("CUDA out of memory. --invariant cannot go on, as torch may have changed methods.")


def apart_from_training(device: torch.device, compute: ComputeSettings, work: Callable[[], _T]) -> _T:
    """Does other work on a deterministic run's card, such as a metric, without changing how later steps round.

    Torch remembers the lesser algorithm that it has taken for a shape, and G_ema has the shapes of G. But it remembers
    that for each thread, so the work gets a thread of its own.
    """
    if not compute.deterministic or device.type != "cuda":
        return work()
    with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(device,)) as thread:
        return thread.submit(work).result()
