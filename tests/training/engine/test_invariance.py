"""Under --invariant, the split changes no bit."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.support.backends import relative_error, running
from tests.support.ranks import Bench, on_ranks, small_recipe
from torch_utils.statistics import combine
from training.config.augpipe import PIPES
from training.config.sizes import ImageShape
from training.engine import summation
from training.engine.phases import D_MAIN, G_MAIN, G_REG, PHASES, unit_sizes
from training.engine.schedule import choose_micro_batch_sizes, make_unit_schedule
from training.networks.numerics import Numerics
from training.worker.threads import StepThreads

# The stddev groups have 4, 4, 3 and 3 samples, and the path length's units 2, 2, 2 and 1.
RECIPE = small_recipe(14, group=4, ada_target=0.1, ada_kimg=0.5, transforms=PIPES["bgc"])
UNITS = 4
# Each rank has this many units of the reals, and of the fakes of Gmain, Greg and Dmain.
UNEVEN = [(1, 0, 3), (2, 1, 1), (0, 3, 1), (3, 1, 0)]


def bench(counts, process_group=None, recipe=RECIPE, early=False, side=8, **compute):
    def in_samples(row, phase):
        units = iter(unit_sizes(recipe, phase))
        return [sum(itertools.islice(units, count)) for count in row]

    reals, *fakes = map(in_samples, counts, (D_MAIN, G_MAIN, G_REG, D_MAIN))
    sizes = choose_micro_batch_sizes(recipe, ImageShape.square(3, side), 1, early, alone=False, invariant=True)
    compute = {"dtype": torch.float32, "fakes": dict(zip(("Gmain", "Greg", "Dmain"), fakes, strict=True))} | compute
    return Bench(recipe, reals, process_group=process_group, classes=3, side=side, batch_sizes=sizes, **compute)


def trained(counts, graphs=False):
    """Returns the last rank's checksum and digest, and the statistics of all. Every second rank starts early."""

    def work(process_group):
        one = bench(counts, process_group, early=process_group.rank % 2 == 0)
        if graphs:
            one.trainer.capture_graphs(one.reals())
        state = one.run(5)
        assert state.augment_p != RECIPE.augment_p
        return state.checksum(), state.digest(), one.trainer.statistics.take()

    results = on_ranks(len(counts[0]), work)
    return *results[-1][:2], combine(figures for *_, figures in results)


def differing(**compute):
    """Returns the gradients and sums in which three uneven ranks differ from one."""
    found = on_ranks(3, lambda process_group: bench(UNEVEN, process_group, **compute).gradients())[-1]
    expected = bench([[UNITS]] * 4, **compute).gradients()
    return {name for name in expected if not torch.equal(found[name], expected[name])}


@pytest.fixture(scope="module")
def alone():
    return trained([[UNITS]] * 4)


@st.composite
def counts_of_units(draw):
    ranks = draw(st.integers(2, 4))
    borders = st.lists(st.integers(0, UNITS), min_size=ranks - 1, max_size=ranks - 1)
    return [np.diff([0, *sorted(draw(borders)), UNITS]).tolist() for _ in range(4)]


@settings(max_examples=2)
@given(counts=counts_of_units())
@example(counts=UNEVEN)
def test_any_shares_give_the_state_and_the_statistics_of_one_rank_bit_for_bit(alone, counts):
    assert trained(counts) == alone


def test_so_do_replayed_graphs():
    with running("c++"):
        assert trained(UNEVEN, graphs=True) == trained([[UNITS]] * 4)


def test_so_do_16_bits_whose_path_length_has_a_loss_scale_of_its_own():
    assert not differing(numerics=Numerics(torch.float16))


def add_as_floats(total, steps):
    total.copy_(total.float() + steps)


@pytest.mark.parametrize("which", ["the gradient", "w_avg"])
def test_that_check_fails_if_one_sum_is_made_in_floating_point(monkeypatch, which):
    exactly = summation.add_steps_

    def mutated(total, steps):
        is_w_avg = total.numel() == RECIPE.latent_dim
        is_mutated = is_w_avg if which == "w_avg" else total.numel() > RECIPE.latent_dim
        (add_as_floats if is_mutated else exactly)(total, steps)

    monkeypatch.setattr(summation, "add_steps_", mutated)
    names = differing()
    assert names and all(name.endswith("sums") == (which == "w_avg") for name in names)


def test_the_gradients_and_the_sums_are_the_usual_ones_to_within_a_step_for_each_unit():
    expected = Bench(RECIPE, classes=3, side=8).gradients()
    for name, found in bench([[UNITS]] * 4, dtype=torch.float64).gradients().items():
        step = 2.0**-30 if name.endswith("sums") else 2.0**-43
        assert (found - expected[name]).abs().max() < 2 * UNITS * step, name
        assert relative_error(found, expected[name]) < 1e-8, name


def test_a_unit_that_is_not_finite_is_reported_on_every_rank_and_spoils_no_weight_or_mean():
    def work(process_group):
        one = bench(UNEVEN, process_group)
        before = one.state.pl_mean.clone()
        if process_group.rank == 1:
            losses = one.trainer._losses
            path_length = losses._path_length
            losses._path_length = lambda draws, sums: (
                path_length(draws, sums) * (torch.nan if 0 in draws.samples else 1)
            )
        state = one.run(1)
        assert all(tensor.isfinite().all() for tensor in state.tensors().values()) and state.pl_mean == before
        return one.trainer.take_finite_flags(), state.checksum()

    first, *others = on_ranks(3, work)
    assert first[0] == [(phase.name, phase is not G_REG) for phase in PHASES] and others == [first, first]


@pytest.mark.parametrize("way", ["plain", "c++"])
def test_the_number_of_threads_changes_no_bit_of_a_network_that_torch_convolves(way):
    recipe = small_recipe(4, group=4, channel_base=2048, channel_max=128, transforms=PIPES["bgc"])

    def digest(threads, invariant):
        torch.set_num_threads(threads)
        try:
            with running(way), StepThreads(adapts=False, invariant=invariant):
                return bench([[1]] * 4, recipe=recipe, side=16).run(1).digest()
        finally:
            torch.set_num_threads(1)

    assert digest(1, True) == (on_three := digest(3, True))
    # Torch divides a long sum among its threads, so the check can fail.
    assert way == "c++" or on_three != digest(3, False)


@given(batch=st.integers(1, 70), group=st.integers(1, 33))
def test_the_units_cover_each_pass_and_none_is_above_its_micro_batch(batch, group):
    recipe = small_recipe(batch, group=group)
    sizes = choose_micro_batch_sizes(recipe, ImageShape.square(3, 8), 1, invariant=True)
    for phase in PHASES:
        units = unit_sizes(recipe, phase)
        assert sum(units) == phase.samples(batch) and 1 <= min(units) <= units[0] <= sizes.in_phase(phase) <= group


@pytest.mark.parametrize("rank", [0, 1])
def test_shares_that_divide_a_unit_are_refused(rank):
    with pytest.raises(ValueError, match="divide one of the units"):
        make_unit_schedule([5, 3], rank, [4, 4])
