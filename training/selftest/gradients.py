"""The gradient of every phase must not depend on the split, on the card, or much on the precision."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from torch_utils.collectives import Team
from torch_utils.ops.dispatch import backend_for, using
from training.data.labels import LabelTable
from training.learning.losses import Reals
from training.learning.pacing import Pacing
from training.learning.schedule import consecutive
from training.learning.state import State
from training.learning.step import Trainer
from training.networks.numerics import Numerics
from training.rank.precision import weight_dtype
from training.recipe import RecipeFlags, make_recipe
from training.selftest.findings import Finding, failed, unchecked, within
from training.selftest.rounding import difference, dtype_name, half_the_digits
from training.selftest.seat import AUGMENT_P, Seat, lively_networks

# Small whatever the job's recipe, as most cards are slow in float64.
_SIDE, _CLASSES, _GROUP = 16, 3, 4
_FLAGS = RecipeFlags(cbase=256, cmax=16, gamma=1, mbstd_group=_GROUP, aug="fixed", p=AUGMENT_P)
_CPU = torch.device("cpu")

_EXACT = 1e-9  # rounding in float64 gives about 1e-15, and a wrong split 1e-2
# Rounding moves about one activation in 1 / eps across its kink, and so a gradient by a few times the root of eps.
# In float32 that is less than one activation, so the floor allows for a single one (seen: 0.005).
_KINKS, _ONE_KINK = 8, 0.05

_Gradients = dict[str, Tensor]


def check_gradients(seat: Seat) -> Iterator[Finding]:
    team, device, computing = seat.team, seat.device, seat.job.computing
    shares = straddling_shares(team.size)
    whole = [sum(shares)]

    numerics = seat.prepare("fp64")
    if computing.kernels != "off" and not backend_for(device, torch.float64):  # the rows below would hide that
        yield failed("the kernels in float64", "They were not used. --precision fp64 shows why, under Kernels.")
    split = _gradients(shares, team, device, torch.float64, numerics, in_turns=team.rank == 0)
    alone = _gradients(whole, Team(), device, torch.float64, numerics)
    how = f"shares {'/'.join(map(str, shares))}" if team.size > 1 else "in turns"
    for phase in alone:
        yield within(f"{phase}, {how}, float64", max(team.gather(difference(split[phase], alone[phase]))), _EXACT)
    if team.size == 1:
        yield unchecked("a split needs two ranks")

    if team.rank == 0:  # the others' agree with its own, or have failed above
        with using(None, _CPU):
            plain = _gradients(whole, Team(), _CPU, torch.float64, Numerics())
        yield within("rank 0 against plain CPU, float64", _largest_difference(alone, plain), _EXACT)

    if computing.precision != "fp64":
        numerics, full = seat.prepare(), weight_dtype(computing)
        usual, dtype = _gradients(whole, Team(), device, full, numerics), numerics.half or full
        limit = max(_KINKS * half_the_digits(dtype, computing), _ONE_KINK)
        yield within(f"rank {team.rank}, {dtype_name(dtype)} against float64", _largest_difference(usual, alone), limit)


def straddling_shares(ranks: int) -> list[int]:
    """Uneven, and with a stddev group across every border."""
    return [_GROUP + 1, *[_GROUP] * (ranks - 2), _GROUP - 1] if ranks > 1 else [2 * _GROUP]


def _gradients(
    shares: Sequence[int],
    team: Team,
    device: torch.device,
    dtype: torch.dtype,
    numerics: Numerics,
    in_turns: bool = False,
) -> _Gradients:
    batch, own = sum(shares), consecutive(shares)[team.rank]
    recipe = make_recipe(dataclasses.replace(_FLAGS, batch=batch), _SIDE, None, transfer=False)
    recipe, size = dataclasses.replace(recipe, latent_dim=32), _GROUP - 1 if in_turns else len(own)
    state = State(lively_networks(recipe, _SIDE, 3, _CLASSES), recipe, device, dtype)
    labels = LabelTable(np.arange(batch) % _CLASSES, _CLASSES)
    trainer = Trainer(state, recipe, labels, shares, Pacing(size, size), team, numerics)
    pixels = np.random.default_rng(0).integers(0, 256, (batch, 3, _SIDE, _SIDE), np.uint8)
    reals = Reals(torch.from_numpy(pixels[own.start : own.stop]).to(device), np.arange(batch))
    found = {}
    for phase in trainer.phases:
        gradient = trainer.find_gradient(phase, reals)
        gradient.wait()
        found[phase.name] = gradient.values.cpu()
    return found


def _largest_difference(found: _Gradients, expected: _Gradients) -> float:
    return max(difference(found[phase], expected[phase]) for phase in expected)
