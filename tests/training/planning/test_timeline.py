"""The planner's timeline, against the real trainer on clocks that count its passes through the networks."""

import pytest

from gpu_planner.cards.links import Link
from tests.support.ranks import Bench, on_ranks, small_recipe
from training.engine.phases import split_of
from training.engine.schedule import MicroBatchSizes
from training.planning.time_model import RankCost, StepCost, mean_passes, step_timeline

RECIPE = small_recipe(12, gamma=0, ada_target=0.6, transforms=("xflip",))
# On each rank, a sample's forward pass through either network takes this many seconds.
SLOWNESS = (2.0, 1.0, 1.5)
ALL_REDUCE = 9.0


def trained_seconds(shares, fakes, sizes):
    """The mean step of a cycle. As with NCCL, each collective starts when all have joined it and the last has ended."""

    def work(group):
        bench = Bench(RECIPE, shares, process_group=group, side=8, fakes=fakes, batch_sizes=sizes[group.rank])
        state, start_sum, draw, trunk = bench.state, group.start_sum, bench.state.G.synthesis.draw, bench.state.D.trunk
        now = {"card": 0.0, "link": 0.0}

        def spend(passes, samples):
            now["card"] += passes * samples * SLOWNESS[group.rank]

        def timed(network, backward_passes):
            def forward(inputs, *rest):
                outputs = network(inputs, *rest)
                spend(1, len(inputs))
                if outputs.requires_grad:
                    cost = backward_passes()
                    outputs.register_hook(lambda _: spend(cost, len(inputs)))
                return outputs

            return forward

        def timed_sum(tensor):
            is_gradient = tensor.ndim == 1 and len(tensor) > RECIPE.batch
            end = now["link"] = max(now["link"], *group.gather(now["card"])) + ALL_REDUCE * is_gradient
            wait = start_sum(tensor)
            return lambda: (wait(), now.update(card=max(now["card"], end)))

        def path_length(*arguments):
            in_g[0] = 0
            length = measure(*arguments)
            spend(5, len(length))
            in_g[0] = 2
            return length

        in_g, measure = [2], bench.trainer._losses._path_length
        bench.trainer._losses._path_length, group.start_sum = path_length, timed_sum
        state.G.synthesis.draw = timed(draw, lambda: in_g[0])
        state.D.trunk = timed(trunk, lambda: 2 if state.D.b4.out.weight.requires_grad else 1)
        state.step, ends = 15, []
        for _ in range(17):
            bench.trainer.step(bench.reals())
            if state.step % 16 == 0:  # The ranks compare their times.
                now["card"] = max(group.gather(now["card"]))
            ends.append(now["link"])
        return (ends[-1] - ends[0]) / 16

    return on_ranks(len(shares), work)[0]


@pytest.mark.parametrize(
    ("shares", "fakes", "early"),
    [
        ([5, 4, 3], None, True),
        ([6, 3, 3], {"Gmain": [0, 7, 5], "Greg": [1, 5, 0], "Dmain": [2, 6, 4]}, True),
        ([0, 8, 4], {"Gmain": [4, 4, 4], "Greg": [0, 2, 4], "Dmain": [3, 9, 0]}, False),
    ],
)
def test_the_timeline_gives_the_time_of_the_trainers_own_order_of_work_and_waits(shares, fakes, early):
    sizes = [MicroBatchSizes(12, 12, early_reals=early and rank != 1) for rank in range(3)]
    passes = mean_passes(RECIPE)
    whole = sum(passes.values())
    ranks = [
        RankCost(StepCost(slowness * whole, 0, in_g=passes["G"] / whole), size, {})
        for slowness, size in zip(SLOWNESS, sizes, strict=True)
    ]
    # In a ring of three, each rank sends 4/3 of the gradient.
    timeline = step_timeline(RECIPE, ranks, dict.fromkeys("GD", ALL_REDUCE), Link(4 / 3, 0), on_cpu=False)
    step, work = timeline.seconds(split_of(RECIPE, shares, fakes))
    assert step == pytest.approx(trained_seconds(shares, fakes, sizes), rel=0.005) and step > max(work)
