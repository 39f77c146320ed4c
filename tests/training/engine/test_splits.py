"""The split never changes the mathematics."""

import itertools

import pytest
import torch
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from tests.support import exhaustive
from tests.support.backends import relative_error
from tests.support.commands import TINY, last_snapshot, train
from tests.support.ranks import Bench, on_ranks, small_recipe
from torch_utils.statistics import combine
from training.config.augpipe import PIPES
from training.config.sizes import group_sizes
from training.engine.phases import fake_counts
from training.engine.schedule import MicroBatchSizes, make_schedule

RANKS = st.lists(st.tuples(st.integers(1, 6), st.integers(1, 7)), min_size=1, max_size=5)  # (share, micro-batch)


@settings(max_examples=20)
@given(
    ranks=RANKS,
    group=st.integers(1, 9),
    classes=st.sampled_from([0, 3]),
    architecture=st.sampled_from(["resnet", "orig"]),
    joint=st.booleans(),
    regularisers=st.integers(1, 7),
)
@example(ranks=[(1, 1)] * 7, group=4, classes=3, architecture="resnet", joint=True, regularisers=2)
@example(ranks=[(2, 2), (2, 1), (2, 2)], group=32, classes=0, architecture="orig", joint=False, regularisers=1)
@example(ranks=[(7, 7), (14, 5), (9, 9)], group=4, classes=3, architecture="resnet", joint=True, regularisers=2)
def test_any_split_gives_the_same_gradients_and_statistics(ranks, group, classes, architecture, joint, regularisers):
    shares = [share for share, _ in ranks]
    recipe = small_recipe(sum(shares), group=group, d_architecture=architecture)

    def work(process_group):
        bench = Bench(
            recipe,
            shares,
            process_group=process_group,
            classes=classes,
            batch_sizes=MicroBatchSizes(ranks[process_group.rank][1], regularisers, joint),
        )
        return bench.gradients(), bench.trainer.statistics.take()

    alone = Bench(recipe, classes=classes)
    expected, results = alone.gradients(), on_ranks(len(ranks), work)
    for name, value in expected.items():
        assert relative_error(results[-1][0][name], value) < 1e-9, name
    statistics = combine(figures for _, figures in results)
    for name, moments in alone.trainer.statistics.take().items():
        assert statistics[name] == pytest.approx(moments, rel=1e-8), name


@st.composite
def shares_of(draw, total, ranks):
    """Any shares that sum to the total. Zeros are common."""
    borders = sorted(draw(st.lists(st.integers(0, total), min_size=ranks - 1, max_size=ranks - 1)))
    return [stop - start for start, stop in itertools.pairwise([0, *borders, total])]


@st.composite
def shares_for_each_pass(draw):
    """The reals' shares, the fakes' by phase, and each rank's micro-batches."""
    batch, ranks = draw(st.integers(2, 10)), draw(st.integers(2, 4))
    fakes = {name: draw(shares_of(count, ranks)) for name, count in fake_counts(small_recipe(batch)).items()}
    sizes = st.builds(MicroBatchSizes, st.integers(1, 6), st.integers(1, 6), early_reals=st.booleans())
    return draw(shares_of(batch, ranks)), fakes, draw(st.lists(sizes, min_size=ranks, max_size=ranks))


@settings(max_examples=8)
@given(plan=shares_for_each_pass(), group=st.integers(2, 5))
@example(
    plan=(
        [0, 6, 1, 4],
        {"Gmain": [2, 0, 5, 4], "Greg": [0, 0, 5, 0], "Dmain": [10, 1, 0, 0]},
        [
            MicroBatchSizes(3, 2, early_reals=True),
            MicroBatchSizes(2, 1, early_reals=True),
            *[MicroBatchSizes(4, 2)] * 2,
        ],
    ),
    group=4,
)
def test_any_shares_for_each_pass_train_as_one_rank_does_with_labels_ada_and_accumulation(plan, group):
    shares, fakes, sizes = plan
    recipe = small_recipe(sum(shares), group=group, ada_target=0.1, ada_kimg=0.5, transforms=PIPES["bgc"])

    def trained(process_group=None, shares=None, **split):
        bench = Bench(recipe, shares, process_group=process_group, classes=3, side=8, **split)
        return bench.run(5), bench.trainer.statistics.take()

    alone, expected = trained()
    results = on_ranks(len(shares), lambda group: trained(group, shares, fakes=fakes, batch_sizes=sizes[group.rank]))
    assert alone.augment_p != recipe.augment_p
    for state, _ in results:
        assert state.counters == alone.counters and state.checksum() == results[0][0].checksum()
    for name, tensor in alone.tensors().items():
        torch.testing.assert_close(results[0][0].tensors()[name], tensor, rtol=1e-7, atol=1e-9, msg=name)
    found = combine(figures for _, figures in results)
    assert found.keys() == expected.keys()
    for name, moments in expected.items():
        assert found[name] == pytest.approx(moments, rel=1e-7), name


@settings(max_examples=300)
@given(ranks=st.lists(st.tuples(st.integers(0, 6), st.integers(1, 7)), max_size=5), group=st.integers(1, 9))
def test_every_sample_has_one_turn_and_no_turn_is_too_large(ranks, group):
    shares = [share for share, _ in ranks]
    assume(batch := sum(shares))
    samples, without_groups, groups = [], [], set()
    for rank, (_, micro_batch) in enumerate(ranks):
        schedule = make_schedule(shares, rank, micro_batch, group)
        micro_batches = [turn for bundle in schedule.bundles for turn in bundle.micro_batches]
        assert all(1 <= len(turn) <= micro_batch for turn in [*micro_batches, *schedule.micro_batches])
        samples += sorted(sample for turn in micro_batches for sample in turn)
        without_groups += [sample for turn in schedule.micro_batches for sample in turn]
        groups |= {members for bundle in schedule.bundles for members in bundle.groups}
    assert samples == without_groups == list(range(batch))
    assert len(groups) == -(-batch // group) and max(map(len, groups)) - min(map(len, groups)) <= 1


def test_a_rank_that_shares_no_group_joins_the_exchange_before_its_work_and_does_not_wait_for_it():
    def work(process_group):
        bench, events = Bench(small_recipe(12), [2, 6, 4], 8, process_group), []

        def noting(name, function):
            return lambda *arguments: events.append(name) or function(*arguments)

        start_sum, D = process_group.start_sum, bench.state.D
        process_group.start_sum = noting("send", lambda tensor: noting("wait", start_sum(tensor)))
        D.trunk = noting("D", D.trunk)
        bench.trainer.compute_gradient(bench.trainer.phases[0], bench.reals())
        return " ".join(events)

    assert on_ranks(3, work) == ["D send wait send", "D send wait send", "send D send"]


@pytest.mark.parametrize(("batch", "group", "sizes"), [(10, 4, [4, 3, 3]), (6, 4, [3, 3]), (3, 4, [3]), (8, None, [8])])
def test_groups_differ_by_at_most_one(batch, group, sizes):
    assert group_sizes(batch, group) == sizes


@pytest.mark.parametrize(("shares", "exchanges"), [([4, 8], 0), ([5, 7], 5)])
def test_ranks_exchange_features_only_when_groups_straddle_and_whatever_their_turns(shares, exchanges):
    def work(process_group):
        Bench(small_recipe(12), shares, [1, 8][process_group.rank], process_group).gradients()
        return process_group.sums

    first, second = on_ranks(2, work)
    assert first == second and len(first) == 4 + exchanges


SEVENTEEN_STEPS = (*TINY, *"--resolution 16 --z-dim 32 --w-dim 32 --batch 32 --kimg 0.544 --precision fp64".split())
RIG = ("--rig", "p40,2xp100")


def assert_same_networks(found, expected):
    for name in ("G", "D", "G_ema"):
        assert next(found[name].parameters()).dtype == torch.float64
        torch.testing.assert_close(found[name].state_dict(), expected[name].state_dict(), rtol=0, atol=1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize("cond", [exhaustive("0"), "1"])
def test_real_processes_train_the_same_networks_on_any_rig(tmp_path, cond):
    flags = (*SEVENTEEN_STEPS, "--aug", "fixed", "--p", "0.6", "--cond", cond)
    alone = last_snapshot(train(tmp_path, *flags, "--in-process"))
    assert alone["G"].synthesis.b16.conv1.bias.abs().min() > 1e-6  # they start at 0
    for split in (RIG, (*RIG, "--batch-split", "1,26,5"), (*RIG, "--batch-gpu", "1")):
        assert_same_networks(last_snapshot(train(tmp_path, *flags, *split, fresh=True)), alone)


@pytest.mark.thorough
def test_ada_moves_p_alike_on_any_rig(tmp_path):
    flags = (*SEVENTEEN_STEPS, "--aug", "ada", "--target", "0.05")
    alone, split = (
        last_snapshot(train(tmp_path, *flags, *rig)) for rig in (("--in-process",), (*RIG, "--batch-split", "1,26,5"))
    )
    assert split["augment_pipe"].p == alone["augment_pipe"].p > 0
    assert_same_networks(split, alone)


def test_ranks_with_and_without_memory_to_spare_train_as_one_rank_does_while_ada_moves_p():
    recipe, shares = small_recipe(7, ada_target=0.1, ada_kimg=0.5), [3, 4]
    sizes = MicroBatchSizes(2, 2, early_reals=True), MicroBatchSizes(4, 2)

    def work(process_group):
        return Bench(recipe, shares, process_group=process_group, batch_sizes=sizes[process_group.rank]).run(9)

    alone = Bench(recipe).run(9)
    assert alone.augment_p != recipe.augment_p
    for state in on_ranks(2, work):
        assert state.counters == alone.counters
        for name, tensor in alone.tensors().items():
            assert relative_error(state.tensors()[name], tensor) < 1e-7, name
