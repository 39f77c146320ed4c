"""Runs whose shares and cards change while they train."""

import json

import pytest

from dnnlib.errors import InputError
from gpu_planner.cards.discovery import discover
from gpu_planner.cards.links import Link
from tests.support.commands import (
    assert_same_networks,
    manifest,
    planner_for,
    python,
    statistics,
    train,
    with_faults,
)
from tests.support.elastic import check_invariance, exact_flags, grow_rebalance_and_release


@pytest.mark.thorough
def test_a_run_that_grows_is_rebalanced_and_gives_up_its_master_ends_as_if_undisturbed(tmp_path):
    flags = exact_flags(tmp_path)
    run = grow_rebalance_and_release(tmp_path, flags, rig=("--rig", "3xp100"))
    undisturbed = train(
        tmp_path / "undisturbed", *flags, "--kimg", manifest(run)["snapshots"][-1]["kimg"], "--in-process"
    )
    assert_same_networks(run, undisturbed)
    ticks = [[line["Progress/kimg"]["mean"] for line in statistics(folder)] for folder in (run, undisturbed)]
    assert ticks[0] == ticks[1][: len(ticks[0])]
    losses = [statistics(folder)[len(ticks[0]) - 1]["Loss/D/loss"] for folder in (run, undisturbed)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-5)

    again = python("train.py", "--reproduce", run, "--outdir", tmp_path / "again")
    assert again.returncode == 0 and "Reproduced" in again.stdout, again.stdout + again.stderr


@pytest.mark.thorough
def test_an_invariant_run_has_one_digest_on_any_ranks_and_when_it_grows_is_released_and_stops(tmp_path):
    check_invariance(tmp_path, "fp32", rig=("--rig", "3xp100"))


@pytest.mark.thorough
@pytest.mark.exhaustive
def test_running_out_of_memory_after_a_rebalancing_halves_the_new_micro_batch(tmp_path):
    flags = (*exact_flags(tmp_path), "--rig", "2xp100", "--gpus", "2:2", "--balance", "speed", "--kimg", "0.72")
    run = train(tmp_path / "runs", *flags, env=with_faults(tmp_path, "1 0 pace 0.2", "0 50 out_of_memory"))
    ranks = manifest(run)["plans"][0]["plan"]["ranks"]  # The restart was from the beginning.
    assert ranks[0]["batch"] > 6 and ranks[0]["micro_batch"] == ranks[0]["batch"] // 2
    assert json.loads((run / "plan.json").read_text())["ranks"][0]["batch"] > 6


@pytest.mark.parametrize(
    ("rig", "span", "taken"),
    [("3xp100", "1:", [1, 2]), ("3xp100", "1:2", [1]), ("a100,m40-24", "1:", []), ("p100,2gb,3090", "1:", [2])],
)
def test_a_run_takes_only_cards_that_fit_and_do_not_slow_it(rig, span, taken):
    plan = planner_for(f"--resolution 1024 --batch 32 --rig {rig} --gpus 0,").place().plan
    planner = planner_for(f"--resolution 1024 --batch 32 --rig {rig} --gpus {span}")
    assert [card.index for card in planner.worth_adding(plan, discover(rig, {}).cards[1:])] == taken


def test_a_run_takes_no_card_that_its_timed_link_would_make_a_burden():
    flags = "--resolution 256 --batch 32 --rig 8xp100"
    planner = planner_for(f"{flags} --gpus 2:")
    placement = planner_for(f"{flags} --gpus 0,1").place()
    free = discover("8xp100", {}).cards[2:]
    assert planner.place() and planner.worth_adding(placement.plan, free) == list(free)
    planner.reprice_with_link(placement, Link(5e7, 2e-5, measured=True))
    assert planner.worth_adding(placement.plan, free) == []


def test_a_span_is_refused_where_the_run_could_not_grow():
    with pytest.raises(InputError, match="--gpus 1:2 cannot grow with --in-process"):
        planner_for("--rig 2xp100 --gpus 1:2 --in-process")
