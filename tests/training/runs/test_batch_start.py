"""--batch-start: the schedule, its plans, and runs that follow it."""

import dataclasses
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import training
from dnnlib.errors import InputError
from gpu_planner.cards.discovery import discover
from gpu_planner.claims.claims import Claim, with_holders
from tests.support.commands import (
    MINIMAL,
    SPECK_HERE,
    config_for,
    going_on,
    inputs_for,
    last_digest,
    manifest,
    placement_for,
    planner_for,
    python,
    statistics,
    with_faults,
)
from tests.support.run_files import write_run
from training.config import derivation
from training.config.changes import retuned
from training.config.recipe import PRESETS, Recipe
from training.launch.task import Attempt, ShouldMove
from training.planning.workload import TrainingWorkload
from training.report.groups import grouped
from training.report.overview import differing, overview_of
from training.rundir.folder import RunFolder
from training.runs import elastic_controller
from training.runs.elastic_controller import ElasticController
from training.worker.decision import Due, Outcome, Request, Status, confirm, decide, revise

AUTO = "--resolution 8 --cbase 32 --cmax 4"


def recipe_for(flags):
    return inputs_for(f"{AUTO} {flags}").recipe


@given(st.integers(1, 9), st.lists(st.integers(1, 300), max_size=3), st.integers(0, 200), st.integers(1, 400))
def test_each_step_has_the_batch_that_is_due_at_its_count_of_images(start, doublings, offset, length):
    final = start * 2 ** len(doublings) + 1
    schedule = {"batch": final, "batch_start": start, "doublings": tuple(sorted(doublings))}
    recipe = dataclasses.replace(PRESETS["demo"], **schedule, image_offset=offset, kimg=(offset + length) / 1000)
    images, step, by_batch = offset, 0, {}
    while images < offset + length:
        passed = sum(images >= doubling for doubling in doublings)
        batch = final if passed == len(doublings) else start * 2**passed
        assert recipe.images_at(step) == images and recipe.stage_at(step).batch == batch
        by_batch[batch] = by_batch.get(batch, 0) + batch
        images, step = images + batch, step + 1
    assert recipe.steps == step
    assert {batch: len(span) for batch, span in recipe.stages_from(0)} == by_batch
    assert Recipe.from_document(json.loads(json.dumps(recipe.to_document()))) == recipe


def test_the_schedule_counts_from_the_start_of_the_run(monkeypatch):
    monkeypatch.setattr(derivation, "_STAGE_STEPS", 1000)
    notes = inputs_for(f"{AUTO} --batch-start 8 --batch 64 --resume-kimg 12000").notes
    schedule = "8 at first, 16 from 12008 kimg, 32 from 12024 kimg, 64 from 12056 kimg"
    assert f"Batch:  {schedule}, with gamma and the EMA following" in notes


def test_each_stage_has_what_auto_gives_for_its_batch_and_the_last_may_be_less_than_a_doubling():
    recipe = recipe_for("--batch-start 8 --batch 48")
    assert [stage.batch for stage in recipe.stages] == [8, 16, 32, 48]
    for stage in recipe.stages:
        own, plain = recipe.at_step(stage.step), recipe_for(f"--batch {stage.batch}")
        assert (own.batch, own.gamma, own.ema_kimg) == pytest.approx((plain.batch, plain.gamma, plain.ema_kimg))


@pytest.mark.parametrize(
    ("flags", "gamma", "ema_kimg"),
    [("--gamma 3", 3, 2.5), ("--ema-kimg 7", 0.0016, 7), ("--cfg demo", 0.5, 5)],
)
def test_only_what_auto_has_derived_follows_the_batch(flags, gamma, ema_kimg):
    first = recipe_for(f"--batch-start 8 --batch 32 {flags}").at_step(0)
    assert (first.gamma, first.ema_kimg) == pytest.approx((gamma, ema_kimg))


def test_a_continued_run_keeps_its_schedule_unless_it_gets_another_batch_or_gamma():
    recipe = recipe_for("--batch-start 8 --batch 32")
    assert retuned(recipe, config_for("--batch", 32, "--batch-start", 8), 10, 0) == recipe
    assert retuned(recipe, config_for("--gamma", 3), 10, 0).at_step(10).gamma == 3
    other = retuned(recipe, config_for("--batch", 20), 10, 0)
    assert [other.images_at(step) for step in (10, 11, 100_010)] == [80, 100, 2_000_080]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--batch-start 64 --batch 32", "above the batch of 32"),
        ("--batch-start 2 --batch 32", "give --mbstd-group 2"),
        ("--batch-start 8 --batch-split 16,16 --rig 2xp100", "Give --batch 32 in its place"),
        ("--batch-start 8 --benchmark", "no use for --batch-start"),
        ("--batch-start 4 --batch 9 --invariant --batch-gpu 3", "Give --batch-gpu 4"),
    ],
)
def test_what_cannot_work_is_refused(flags, words):
    with pytest.raises(InputError, match=words):
        recipe_for(flags)


def test_a_new_batch_takes_gamma_and_the_ema_along_only_while_they_follow():
    def values(recipe):
        return pytest.approx((recipe.batch, recipe.gamma, recipe.ema_kimg))

    recipe = recipe_for("--batch-start 8 --batch 64")
    for batch in (8, 24, 128):
        assert values(retuned(recipe, config_for("--batch", batch), 10, 0)) == (batch, 0.0128 / batch, batch / 3.2)
    assert values(retuned(recipe, config_for("--batch", 8, "--gamma", 3), 10, 0)) == (8, 3, 2.5)
    assert values(retuned(recipe, config_for("--batch", 8), 6000, 0)) == (8, 0.0002, 20)


@pytest.mark.thorough
def test_a_run_that_is_continued_while_it_grows_says_what_holds_now(tmp_path):
    folder = training.train(**SPECK_HERE | {"batch": 16}, batch_start=4, kimg=0.004, outdir=tmp_path).folder
    flags = ("--resume", folder, "--kimg", 100)
    now = "Now the batch is 4, with gamma 0.0032 and an EMA of 1.25 kimg."
    assert f"{now} It goes on growing to 16." in going_on(*flags, "--batch", 16, "--gamma", 0.0008)[1].notes
    assert f"{now} It grows no further." in going_on(*flags, "--batch-split", "2,2")[1].notes
    with pytest.raises(InputError, match="Leave it out until then"):
        going_on(*flags, "--batch-split", "8,8")


@pytest.mark.parametrize("where", ["--gpus cpu", "--rig p100 --graphs 1"])
def test_a_rank_that_ran_out_of_memory_keeps_its_remedies_as_the_batch_grows(where):
    planner = planner_for(f"{AUTO} --batch-start 8 --batch 32 {where}")
    placement, _ = planner.plan_after_failure(planner.for_step(planner.place(), 0), out_of_memory=0)
    for step in (2000, 4000):
        placement = planner.for_step(placement, step)
        assert (placement.plan.ranks[0].micro_batch, placement.graphed) == (4, set())


def test_graphs_that_were_given_up_stay_off_as_the_batch_grows():
    planner = planner_for(f"{AUTO} --batch-start 8 --batch 32 --rig p100 --graphs 1")
    small = planner.for_step(planner.place(), 0)
    assert small.graphed == {0}
    small = planner.give_up_graphs(small)
    assert not any(planner.for_step(small, step).graphed for step in (2000, 4000))


@pytest.mark.parametrize(("room_for", "micro_batch"), [(8, 4), (16, 8)])
def test_a_small_batch_joins_reals_and_fakes_only_if_the_card_holds_both(monkeypatch, room_for, micro_batch):
    monkeypatch.setattr(TrainingWorkload, "fits", lambda _, card, share, size, *more, **named: size <= room_for)
    planner = planner_for(f"{AUTO} --batch-start 8 --batch 32 --rig p100")
    assert planner.for_step(planner.place(), 0).plan.ranks[0].micro_batch == micro_batch


def test_a_larger_batch_waits_for_nothing_but_the_runs_end():
    due = Due(larger_batch=True)
    for request in (Request.NONE, Request.MOVE):
        decision = revise(decide(request, due), Status(gradients_finite=False))
        assert decision.checkpoint and confirm(decision.then, Status()) is Outcome.GROW
    assert decide(Request.STOP, due).then is Outcome.STOP
    assert decide(Request.NONE, due._replace(finish=True)).then is Outcome.FINISH


def test_the_estimate_is_the_sum_of_the_stages_at_their_own_batches():
    recipe = recipe_for(flags := "--batch-start 8 --batch 32 --kimg 5000")
    ends = [*(stage.images / 1000 for stage in recipe.stages[1:]), 5000]
    parts = [
        placement_for(f"{AUTO} --batch {stage.batch} --kimg {end - stage.images / 1000}").plan.estimate.price.seconds
        for stage, end in zip(recipe.stages, ends, strict=True)
    ]
    assert placement_for(f"{AUTO} {flags}").plan.estimate.price.seconds == pytest.approx(sum(parts))


def test_tables_tell_runs_apart_by_the_schedule_and_group_their_seeds(tmp_path):
    growing = {"cfg": "auto", "batch_start": 8, "doublings": (1000, 2000), "gamma_follows": True, "ema_follows": True}
    recipes = [
        growing,
        growing | {"seed": 1},
        growing | {"gamma_follows": False, "seed": 2},
        {"cfg": "auto", "seed": 3},
    ]
    for number, recipe in enumerate(recipes):
        write_run(tmp_path / str(number), **recipe)
    runs = [overview_of(tmp_path / str(number)) for number in range(4)]
    assert [[run.name for run in group.runs] for group in grouped(runs)] == [["0", "1"], ["2"], ["3"]]
    assert "batch_start" in differing(runs)


@pytest.mark.thorough
def test_cards_that_sit_out_stay_the_runs_own_to_release_and_a_halved_micro_batch_stays_halved(monkeypatch):
    rig = "p40,5xp100"
    with Claim() as claim, RunFolder() as folder:
        planner = planner_for(f"{AUTO} --rig {rig} --gpus all --batch-start 4 --batch 48 --balance-fakes 0", claim)
        full = planner.place()
        small = planner.for_step(full, 0)
        assert (small.shares, len(full.shares)) == ([1] * 4, 6)
        elastic = ElasticController(planner, full, claim, folder, end=float("inf"))
        assert elastic.begin(small, Attempt()).may_move
        assert all(card.holders for card in with_holders(discover(rig, window=0)).cards)

        idle = next(card for card in full.plan.cards if card not in small.plan.cards)
        monkeypatch.setattr(elastic_controller, "cards_asked_for", lambda inventory: {idle.uuid})
        assert elastic.answer(ShouldMove())
        full, _ = elastic.change_cards(1)
        small = planner.for_step(full, 1)
        assert (small.shares, len(full.shares), len(claim.uuids)) == ([1] * 4, 5, 5) and idle.uuid not in claim.uuids

        stages = recipe_for("--batch-start 4 --batch 48").stages
        middle = planner.for_step(small, stages[-2].step)
        halved, _ = planner.plan_after_failure(middle, out_of_memory=0)
        last = planner.for_step(halved, stages[-1].step)
        assert last.plan.split == full.plan.split
        assert last.plan.ranks[0].micro_batch == middle.plan.ranks[0].micro_batch // 2


@pytest.mark.thorough
def test_the_run_equals_one_whose_batch_was_raised_by_hand_wherever_it_is_stopped(tmp_path, monkeypatch):
    def run(**settings):
        return training.train(outdir=tmp_path, in_process=True, **settings)

    def stop_at(kimg):
        def stop(event):
            if isinstance(event, training.CheckpointSaved | training.Tick) and event.kimg == kimg:
                raise training.Stop

        return stop

    # The batch is 4 up to 12 images, 8 up to 36, and then 10.
    monkeypatch.setattr(derivation, "_STAGE_STEPS", 3)
    shared = SPECK_HERE | {"tick": 0.016, "outdir": tmp_path}
    by_hand = training.train(**shared, name="by hand", kimg=0.012)
    for batch, kimg in ((8, 0.036), (10, 0.056)):
        run(resume=by_hand, batch=batch, kimg=kimg, gamma=0.0002 * 64 / batch, ema_kimg=batch * 10 / 32)

    shared |= {"batch": 10, "batch_start": 4, "kimg": 0.056}
    whole = training.train(**shared, name="whole")
    assert last_digest(whole.folder) == last_digest(by_hand.folder)
    assert [line["Progress/kimg"]["mean"] for line in statistics(whole.folder)] == [0.004, 0.02, 0.036, 0.056]

    for kimg in (0.012, 0.02):
        assert training.train(**shared, name="stopped", on_event=stop_at(kimg)).kimg == kimg
    stopped = run(resume=tmp_path / "stopped")
    branch = run(resume=f"{whole.folder}@0.036", branch=True, name="branch")
    again = run(config=whole.folder / "config.toml", name="again")
    assert {last_digest(each.folder) for each in (stopped, branch, again)} == {last_digest(whole.folder)}
    assert len(grouped([overview_of(each.folder) for each in (whole, stopped, branch, again)])) == 1


@pytest.mark.thorough
def test_an_invariant_run_grows_onto_a_second_card_survives_a_crash_and_is_reproduced_on_one(
    tmp_path, monkeypatch, run
):
    monkeypatch.setattr(derivation, "_STAGE_STEPS", 2)
    for name, value in with_faults(tmp_path, "1 3 die").items():
        monkeypatch.setenv(name, value)
    flags = "--batch-start 4 --batch 8 --invariant --resume-kimg 1 --kimg 1.024 --rig 2xp100 --name run".split()
    result = run("train", *MINIMAL, *flags)
    assert result.returncode == 0, result.stdout + result.stderr
    folder = tmp_path / "training-runs/run"
    assert [[rank["batch"] for rank in entry["plan"]["ranks"]] for entry in manifest(folder)["plans"]] == [[4], [4, 4]]
    assert "Restart 1 of 10, from 1.008 kimg" in (folder / "log.txt").read_text()
    result = python("train.py", "--reproduce", folder, "--outdir", tmp_path / "again", "--rig", "p100")
    assert result.returncode == 0, result.stdout + result.stderr
