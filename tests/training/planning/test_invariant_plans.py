"""How a run with --invariant is planned: in whole units, and at a stated price."""

import dataclasses
import itertools
import json

import numpy as np
import pytest
import torch

from dnnlib.errors import InputError
from gpu_planner.cards.discovery import discover
from gpu_planner.cli.tables import plan_table
from gpu_planner.plans.json_output import plan_json
from tests.support.commands import config_for, inputs_for, placement_for, planner_for
from torch_utils.collectives import ProcessGroup
from torch_utils.counting import META, Counter
from torch_utils.kernels.dispatch import using
from training.engine.losses import Reals
from training.engine.phases import PHASES, unit_sizes
from training.engine.trainer import build_trainer
from training.launch.rank import WORKSPACE_VARIABLE, rank_environment
from training.launch.task import Attempt
from training.networks.numerics import Numerics
from training.planning.memory_model import MemoryModel

BIG = "--invariant --resolution 1024"


def shares(flags):
    return placement_for(f"{BIG} {flags}").shares


def test_on_eight_p100s_at_1024_px_it_is_estimated_to_cost_at_most_a_tenth_and_the_dry_run_says_so():
    plan = placement_for(f"{BIG} --batch 32 --rig 8xp100").plan
    usual = placement_for("--resolution 1024 --batch 32 --rig 8xp100").plan.estimate.price.sec_per_kimg
    price = plan.estimate.price.sec_per_kimg / usual
    assert 1.01 < price <= 1.1 and f"--invariant costs {price - 1:.0%} more time" in plan_table(plan)
    assert json.loads(plan_json(plan))["estimate"]["sec_per_kimg_without_invariant"] == pytest.approx(usual, rel=1e-3)


@pytest.mark.parametrize(
    "flags",
    [
        "--batch 32 --rig p40,2xp100",
        "--batch 30 --rig p40,2xp100 --balance speed",
        "--batch 21 --rig 3xp100 --balance even --batch-gpu 8",
        "--batch 5 --rig 2xp100",
    ],
)
def test_every_share_of_every_pass_is_of_whole_units(flags):
    recipe, plan = inputs_for(f"{BIG} {flags}").recipe, placement_for(f"{BIG} {flags}").plan
    for phase, each in [(one, each) for one in PHASES for each in one.passes]:
        row = plan.split.fakes[phase.name] if each.images == "fakes" else plan.split.reals
        borders = list(itertools.accumulate(unit_sizes(recipe, phase), initial=0))
        assert set(itertools.accumulate(row)) <= set(borders) and sum(row) == borders[-1]
    assert {rank.micro_batch for rank in plan.ranks} == {unit_sizes(recipe)[0]}


def test_shares_by_hand_are_kept_if_they_can_be_and_otherwise_rounded_with_a_warning():
    plan = placement_for(f"{BIG} --rig 3xp100 --batch-split 4,20,8").plan
    assert plan.split.reals == (4, 20, 8) and "Warning" not in plan_table(plan)
    plan = placement_for(f"{BIG} --rig 3xp100 --batch-split 14,9,9").plan
    assert plan.split.reals == (16, 8, 8) and "Warning: --batch-split 14,9,9 becomes 16,8,8" in plan_table(plan)
    plan = placement_for(f"{BIG} --rig 3xp100 --batch-split 1,2,5").plan
    assert [(card.index, share) for card, share in zip(plan.cards, plan.split.reals, strict=True)] == [(0, 4), (2, 4)]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--batch 32 --rig p100,5gb", "too small: one unit of 4 samples at a time needs 6."),
        ("--batch 4 --rig 2xp100", "a batch of 4 in units of 4 samples leaves no unit for it"),
    ],
)
def test_a_card_is_left_out_with_the_reason(flags, reason):
    ((card, why),) = placement_for(f"{BIG} {flags} --gpus all").plan.skipped
    assert card.index == 1 and why.startswith(reason)


def test_a_card_that_runs_out_gives_up_speed_for_good_and_then_leaves_but_never_divides_a_unit():
    planner = planner_for(f"{BIG} --batch 32 --rig 2xp100 --graphs 1")
    placement, changes = planner.plan_after_failure(planner.place(), out_of_memory=1)
    assert "spends no memory on speed" in changes[0]
    for each in (placement, planner.move_to_cards(placement.plan, placement.plan.cards, 0)):
        assert (each.ranks_with_spare_memory, each.graphed) == ({0}, set())
        assert [rank.micro_batch for rank in each.plan.ranks] == [4, 4]
    placement, changes = planner.plan_after_failure(placement, out_of_memory=1)
    assert placement.shares == [32] and "unable to hold one unit of 4 samples" in changes[0]


def test_a_run_grows_only_onto_the_models_of_card_that_it_has():
    flags = f"{BIG} --batch 32 --rig p100,v100,p100"
    plan = placement_for(f"{flags} --gpus 0,").plan
    free = discover("p100,v100,p100", {}).cards[1:]
    assert [card.index for card in planner_for(f"{flags} --gpus 1:").worth_adding(plan, free)] == [2]


def test_neither_the_recipe_nor_cudnns_workspace_follows_the_cards():
    one, two = (inputs_for(f"{BIG} --rig 2xp100 --gpus {count}").recipe for count in (1, 2))
    assert one == two != inputs_for("--resolution 1024 --rig 2xp100 --gpus 2").recipe
    placement = placement_for(f"{BIG} --rig p40,p100")
    placement = dataclasses.replace(placement, cards=tuple(placement.plan.cards))
    assert len({rank_environment(placement, Attempt(), rank, {})[WORKSPACE_VARIABLE] for rank in (0, 1)}) == 1


def test_it_implies_deterministic_and_contradictions_are_refused():
    assert inputs_for("--invariant").compute.deterministic
    with pytest.raises(InputError, match="--no-deterministic needs --no-invariant"):
        config_for("--invariant", "--no-deterministic")
    with pytest.raises(InputError, match="Give --batch-gpu 4 or more, or start a run with --mbstd-group 2"):
        inputs_for(f"{BIG} --batch-gpu 2")
    with pytest.raises(InputError, match=r"one unit of 4 samples.* or without --invariant"):
        shares("--rig 5gb")


def test_the_memory_model_covers_a_step_in_units():
    inputs = inputs_for("--invariant --resolution 32 --cbase 4096 --cmax 256 --batch 24")
    recipe, dataset = inputs.recipe, inputs.dataset
    with Counter().counting() as counter, using(counter, META):
        split = {"process_group": ProcessGroup(1, 2), "shares": [12, 12], "invariant": True}
        trainer = build_trainer(recipe, dataset.shape, dataset.labels, device=META, numerics=Numerics(), **split)
        for _ in range(2):
            trainer.step(Reals(torch.empty(12, *dataset.shape, dtype=torch.uint8, device=META), np.zeros(24, int)))
        peak = counter.take().peak_bytes
    assert peak <= MemoryModel(recipe, dataset, inputs.compute, None).tensor_bytes(12, 4, master=False) <= 1.15 * peak
