"""What a run with --invariant checks as it starts, and while it trains."""

import threading

import pytest
import torch

from tests.support.commands import MINIMAL, inputs_for, manifest, placement_for, python, train
from tests.support.ranks import small_recipe
from training.config.run_config import ComputeSettings
from training.engine.phases import G_REG, unit_sizes
from training.networks.numerics import Numerics
from training.worker.algorithms import apart_from_training, refusing_lesser_methods
from training.worker.invariance import _with_least_batch, describe_digests, unit_digest

CPU = torch.device("cpu")


def test_the_digest_of_a_unit_tells_ways_of_rounding_apart_and_nothing_else():
    def digest(flags="", **numerics):
        inputs = inputs_for(f"--invariant --resolution 8 --cmax 8 --z-dim 8 --w-dim 8 --batch 7 {flags}")
        return unit_digest(inputs, CPU, Numerics(**numerics), torch.float32, lambda: None)

    assert digest() == digest("--kimg 3 --gpus cpu") != digest(half=torch.bfloat16)


@pytest.mark.parametrize(
    ("batch", "group", "units", "of_path_length"),
    [(32, 4, [4], [2]), (6, 4, [3, 3], [2, 1]), (30, 4, [4, 3], [2, 1]), (64, 32, [32], [16]), (5, 1, [1], [1])],
)
def test_the_trial_has_few_units_but_every_size(batch, group, units, of_path_length):
    recipe = _with_least_batch(small_recipe(batch, group=group))
    assert (unit_sizes(recipe), unit_sizes(recipe, G_REG)) == (units, of_path_length)


def test_unlike_cards_are_told_whether_they_give_the_same_bits():
    plan = placement_for("--resolution 1024 --batch 32 --rig p40,2xp100").plan
    agree, words = describe_digests(plan, ["a1"] * 3)
    assert agree and "the same bits, although the cards differ: Tesla P40, Tesla P100" in words
    agree, words = describe_digests(plan, ["a1", "b2", "b2"])
    assert not agree and "a1 on card 0 (Tesla P40); b2 on card 1 (Tesla P100-PCIE-16GB), card 2" in words


@pytest.mark.thorough
def test_a_run_that_goes_on_with_other_rounding_is_warned_and_can_leave_invariance(tmp_path):
    run = train(tmp_path, *MINIMAL, "--batch", "8", "--invariant", "--kimg", "0.008", "--in-process")
    for kimg, flags in ((0.016, ()), (0.024, ("--precision", "bf16")), (0.032, ("--no-invariant",))):
        train(tmp_path, "--resume", run, "--kimg", kimg, "--in-process", *flags)
        assert (run / "log.txt").read_text().count("now round otherwise") == (kimg > 0.016)
    assert ["unit_digests" in plan for plan in manifest(run)["plans"]] == [True, True, True, False]
    again = python("train.py", "--reproduce", run, "--outdir", tmp_path / "again", "--in-process")
    assert again.returncode == 0 and "Reproduced" in again.stdout, again.stdout + again.stderr


@pytest.mark.gpu
def test_an_allocation_that_failed_unseen_is_an_error_only_under_invariant():
    device = torch.device("cuda", 0)

    def run(compute):
        with refusing_lesser_methods(device, compute), pytest.raises(torch.OutOfMemoryError):
            torch.empty(1 << 40, dtype=torch.uint8, device=device)

    run(ComputeSettings())
    with pytest.raises(torch.OutOfMemoryError, match="--invariant cannot go on"):
        run(ComputeSettings(invariant=True))


@pytest.mark.gpu
def test_other_work_on_a_deterministic_runs_card_has_a_thread_and_so_a_cache_of_algorithms_of_its_own():
    def work():
        return threading.current_thread(), torch.ones(2, device="cuda").sum().item()

    device = torch.device("cuda", 0)
    assert apart_from_training(device, ComputeSettings(), work) == (threading.current_thread(), 2)
    thread, total = apart_from_training(device, ComputeSettings(deterministic=True), work)
    assert thread is not threading.current_thread() and total == 2
