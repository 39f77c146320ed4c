"""Checks that no phase's gradient depends on the split, on the card, or much on the precision."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from torch_utils.collectives import ProcessGroup
from torch_utils.kernels.dispatch import backend_for, using
from training.config.derivation import make_recipe
from training.config.run_config import RunConfig
from training.config.sizes import ImageShape
from training.data.labels import LabelTable
from training.engine.losses import Reals
from training.engine.schedule import MicroBatchSizes, consecutive
from training.engine.trainer import build_trainer
from training.networks.numerics import Numerics, weight_dtype
from training.selftest.findings import Finding, failed, unchecked, within
from training.selftest.subject import (
    AUGMENT_P,
    RankUnderTest,
    difference,
    dtype_name,
    half_the_digits,
    networks_without_zeros,
)

# Small whatever the run's recipe, as most cards are slow in float64.
_SHAPE = ImageShape.square(3, 16)
_CLASSES = 3
_GROUP = 4
_CONFIG = RunConfig(cbase=256, cmax=16, gamma=1, mbstd_group=_GROUP, aug="fixed", p=AUGMENT_P)
_CPU = torch.device("cpu")

_EXACT = 1e-9  # rounding in float64 gives about 1e-15, and a wrong split 1e-2
# Rounding moves about one activation in 1 / eps across its kink, and so a gradient by a few times the root of eps.
# In float32 that is less than one activation, so the floor allows for a single one (seen: 0.005).
_KINKS = 8
_ONE_KINK = 0.05

_Gradients = dict[str, Tensor]


def check_gradients(subject: RankUnderTest) -> Iterator[Finding]:
    process_group = subject.process_group
    device = subject.device
    compute = subject.rank.compute
    shares = straddling_shares(process_group.size)
    whole = [sum(shares)]

    numerics = subject.prepare("fp64")
    if compute.kernels != "off" and not backend_for(device, torch.float64):  # the rows below would hide that
        yield failed("the kernels in float64", "They were not used. --precision fp64 shows why, under Kernels.")
    split = _gradients(shares, process_group, device, torch.float64, numerics, accumulating=process_group.rank == 0)
    alone = _gradients(whole, ProcessGroup(), device, torch.float64, numerics)
    how = f"shares {'/'.join(map(str, shares))}" if process_group.size > 1 else "in micro-batches"
    for phase in alone:
        yield within(
            f"{phase}, {how}, float64", max(process_group.gather(difference(split[phase], alone[phase]))), _EXACT
        )
    if process_group.size == 1:
        yield unchecked("a split needs two ranks")

    if process_group.rank == 0:  # the others' agree with its own, or have failed above
        with using(None, _CPU):
            plain = _gradients(whole, ProcessGroup(), _CPU, torch.float64, Numerics())
        yield within("rank 0 against plain CPU, float64", _largest_difference(alone, plain), _EXACT)

    if compute.precision != "fp64":
        numerics = subject.prepare()
        full = weight_dtype(compute)
        usual = _gradients(whole, ProcessGroup(), device, full, numerics)
        dtype = numerics.half or full
        limit = max(_KINKS * half_the_digits(dtype, compute, device), _ONE_KINK)
        yield within(
            f"rank {process_group.rank}, {dtype_name(dtype)} against float64", _largest_difference(usual, alone), limit
        )


def straddling_shares(ranks: int) -> list[int]:
    """Returns uneven shares that put a stddev group across every border between ranks."""
    return [_GROUP + 1, *[_GROUP] * (ranks - 2), _GROUP - 1] if ranks > 1 else [2 * _GROUP]


def _gradients(
    shares: Sequence[int],
    process_group: ProcessGroup,
    device: torch.device,
    dtype: torch.dtype,
    numerics: Numerics,
    accumulating: bool = False,
) -> _Gradients:
    batch = sum(shares)
    own = consecutive(shares)[process_group.rank]
    recipe = dataclasses.replace(make_recipe(dataclasses.replace(_CONFIG, batch=batch), _SHAPE), latent_dim=32)
    size = _GROUP - 1 if accumulating else len(own)
    trainer = build_trainer(
        recipe,
        _SHAPE,
        LabelTable(np.arange(batch) % _CLASSES, _CLASSES),
        device=device,
        dtype=dtype,
        numerics=numerics,
        start=networks_without_zeros(recipe, _SHAPE, _CLASSES),
        process_group=process_group,
        shares=shares,
        micro_batch=MicroBatchSizes(size, size),
    )
    pixels = np.random.default_rng(0).integers(0, 256, (batch, *_SHAPE), np.uint8)
    reals = Reals(torch.from_numpy(pixels[own.start : own.stop]).to(device), np.arange(batch))
    found = {}
    for phase in trainer.phases:
        gradient = trainer.find_gradient(phase, reals)
        gradient.wait()
        found[phase.name] = gradient.values.cpu()
    return found


def _largest_difference(found: _Gradients, expected: _Gradients) -> float:
    return max(difference(found[phase], expected[phase]) for phase in expected)
