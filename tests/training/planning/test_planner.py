"""From flags to a plan that fits: what-ifs, trials, and the host's resources."""

import dataclasses
import json
import math
from uuid import uuid4

import pytest

from dnnlib.errors import InputError, NoCardError
from gpu_planner.cards.cuda import CudaView
from gpu_planner.cards.host import Host
from gpu_planner.claims.claims import Claim, with_holders
from gpu_planner.claims.notices import claims_folder
from gpu_planner.plans.arithmetic import Split
from tests.support.commands import inputs_for, placement_for, planner_for, python
from training.config.sizes import ImageShape
from training.engine.schedule import MicroBatchSizes
from training.launch.health import Cause, Failure
from training.launch.task import Attempt
from training.logs.ticks import SlowdownWatch
from training.networks.numerics import Numerics
from training.planning import planner
from training.planning.footprint import counted_trainer
from training.planning.placement import fit_to_host
from training.planning.workload import _largest_activation
from training.runs.elastic_controller import ElasticController

BIG = "--resolution 1024 --batch 32"


def rig_file(tmp_path, *cards):
    (tmp_path / "rig.json").write_text(
        json.dumps({"cards": [{"name": "Card", "memory_mib": 16384} | c for c in cards]})
    )
    return tmp_path / "rig.json"


def sizes(placement):
    return [(rank.card.index, rank.share, rank.micro_batch) for rank in placement.plan.ranks]


@pytest.mark.parametrize(
    ("rig", "shares", "micro_batches"),
    [
        ("8xp100", [4] * 8, [4] * 8),
        ("p40,7xp100", [5, 4, 4, 4, 4, 4, 4, 3], [5, 4, 4, 4, 4, 4, 4, 3]),
        ("7xp100-12,p100", [5, 4, 4, 4, 4, 4, 4, 3], [5, 4, 4, 4, 4, 4, 4, 3]),
        ("4gb", [32], [2]),
    ],
)
def test_batch_32_at_1024_px_fits(rig, shares, micro_batches):
    ranks = placement_for(f"{BIG} --rig {rig} --balance-fakes 0").plan.ranks
    assert ([rank.share for rank in ranks], [rank.micro_batch for rank in ranks]) == (shares, micro_batches)
    assert all(2500 < rank.predicted_mib <= rank.card.free_mib - 256 for rank in ranks)


def test_a_dry_run_shows_bars_and_labels_its_estimates_and_claims_nothing():
    result = python("train.py", "--dry-run", "--rig", "7xp100-12,p100", *BIG.split())
    assert result.stdout.count("[#") == 8 and "Predicted memory and waiting are estimates." in result.stdout
    assert not claims_folder().exists()


def test_a_model_too_small_to_keep_a_card_busy_is_promised_no_gain():
    plan = placement_for("--cmax 6 --rig p40,2xp100").plan
    assert not any("faster" in note for note in plan.notes) and all(rank.waiting < 0.1 for rank in plan.ranks)


def test_the_micro_batch_follows_free_memory_and_not_total(tmp_path):
    (_, _, empty), (_, _, half_full) = sizes(placement_for(f"{BIG} --rig {rig_file(tmp_path, {}, {'used_mib': 8000})}"))
    assert empty == 16 and 4 <= half_full < 12


def test_a_card_that_cannot_hold_one_sample_is_left_out_and_the_next_is_tried(tmp_path):
    rig = rig_file(tmp_path, {"memory_mib": 24576, "used_mib": 22500}, {}, {"memory_mib": 12288})
    placement = placement_for(f"{BIG} --rig {rig} --gpus 2 --min-free 1GiB")
    assert [index for index, _, _ in sizes(placement)] == [1, 2]
    assert placement.plan.skipped[0][1].startswith("too small: one sample at a time needs 3.")
    # The card would be large enough if it were empty, so waiting could help.
    with pytest.raises(NoCardError, match=r"card 0 .* too small"):
        placement_for(f"{BIG} --rig {rig} --master-gpu 0")


def test_when_no_card_will_do_it_says_how_much_is_needed_and_what_lowers_it():
    with pytest.raises(InputError, match=r"needs 3\.\d+ GiB, and 2.00 GiB is free.*--resolution, --cbase or --cmax"):
        placement_for(f"{BIG} --rig 2x2gb --wait")


def test_no_micro_batch_reaches_the_kernels_limit():
    (rank,) = placement_for("--resolution 1024 --batch 64 --rig 140gb").plan.ranks
    assert rank.micro_batch * 32 * 1025**2 < 2**31 <= 64 * 32 * 1025**2


# The largest tensor is a feature map under the first flags, and the augmentation's image under the second.
@pytest.mark.parametrize("flags", ["--cbase 1024 --cmax 64", "--cmax 2"])
def test_the_planners_largest_tensor_is_the_largest_that_a_kernel_meets(monkeypatch, flags):
    inputs, sizes = inputs_for(f"--resolution 32 --batch 4 --aug fixed --p 1 {flags}"), []
    recipe, dataset = inputs.recipe, inputs.dataset
    for module in ("channelwise", "upfirdn2d", "warp"):
        monkeypatch.setattr(f"torch_utils.ops.{module}.check_size", lambda *found: sizes.extend(found))
    counted = counted_trainer(recipe, dataset.shape, dataset.labels, MicroBatchSizes(4, 4), Numerics())
    with counted as (_, trainer, reals):
        trainer.step(reals)
    assert max(sizes) <= 4 * _largest_activation(recipe, dataset.shape) <= 1.1 * max(sizes)


class FakeTrials:
    """Stands in for the trial processes: each card's largest micro-batch, and its seconds for a sample."""

    def __init__(self, monkeypatch, rig, *cards):
        self.cards, self.tried = cards, []
        self.inventory = dataclasses.replace(planner.discover(str(rig), {}), simulated=False)
        self.forget()
        monkeypatch.setattr(planner, "discover", lambda *_: self.inventory)
        monkeypatch.setattr(planner, "check_torch", lambda cards: None)
        monkeypatch.setattr(
            "training.planning.trials.run_side_by_side", lambda work, _: [self.outcome(*pair) for pair in work]
        )

    def forget(self):
        """Gives the cards new UUIDs, so that no trial of them is in the cache."""
        cards = tuple(dataclasses.replace(card, uuid=f"GPU-{uuid4()}") for card in self.inventory.cards)
        self.inventory = dataclasses.replace(self.inventory, cards=cards)

    def outcome(self, task, placement):
        (rank,) = placement.plan.ranks
        largest, seconds = self.cards[rank.card.index]
        self.tried.append((rank.card.index, rank.micro_batch))
        assert len(self.tried) < 30
        ran = rank.micro_batch <= largest
        timed = ran and rank.share < task.inputs.recipe.batch
        return task.earlier.after(rank.micro_batch, "" if ran else "CUDA out of memory")._replace(
            sample_seconds=seconds if timed else 0
        )


def planned(command):
    with Claim() as claim:
        return placement_for(f"--balance-fakes 0 {command}", claim)


@pytest.mark.parametrize("cause", [Cause.FAULT, Cause.HUNG])
def test_a_trial_that_fails_with_graphs_is_repeated_without_them_and_keeps_the_kernels(monkeypatch, caplog, cause):
    trials = FakeTrials(monkeypatch, "p100", (99, 1.0))
    usual = trials.outcome
    failure = Failure(cause, "The trial failed.", gist="an illegal memory access", with_graphs=True)
    trials.outcome = lambda task, placement: usual(task, placement) if placement.compute.graphs is False else failure
    placement = planned("--cmax 6")
    assert len(trials.tried) == 1 and not placement.graphed and not placement.kernel_fault
    assert "trying again without CUDA graphs. The trial failed." in caplog.text


def test_a_trial_that_runs_out_lowers_the_micro_batch_and_is_cached(monkeypatch):
    trials = FakeTrials(monkeypatch, "2xp100", (99, 1.0), (10, 1.0))
    assert sizes(planned("--cmax 6")) == [(0, 16, 16), (1, 16, 9)]
    assert trials.tried == [(0, 16), (1, 16), (1, 12), (1, 9)]
    assert (
        sizes(planned("--cmax 6 --seed 5 --kimg 1"))
        == sizes(placement_for("--cmax 6 --balance-fakes 0"))
        == [(0, 16, 16), (1, 16, 9)]
    )
    assert len(trials.tried) == 4


def test_a_card_that_fails_with_one_sample_gives_way_to_the_next(monkeypatch):
    FakeTrials(monkeypatch, "p40,2xp100", (0, 1.0), (99, 1.0), (99, 1.0))
    placement = planned("--cmax 6 --gpus 2")
    assert (
        sizes(placement) == [(1, 16, 16), (2, 16, 16)]
        and "unable to run one sample in a trial" in placement.plan.skipped[0][1]
    )


def test_a_refusal_overrules_an_earlier_pass(monkeypatch):
    trials = FakeTrials(monkeypatch, "2xp100", (99, 1.0), (99, 1.0))
    assert sizes(planned("--cmax 6 --gpus 0,")) == [(0, 32, 32)]
    trials.cards = (10, 1.0), (99, 1.0)
    assert sizes(planned("--cmax 6")) == [(0, 16, 9), (1, 16, 16)]


def test_a_card_gets_a_new_trial_once_its_neighbour_has_left(monkeypatch, tmp_path):
    trials = FakeTrials(monkeypatch, rig_file(tmp_path, {"used_mib": 7000}), (0, 1.0))

    def neighbour_leaves(seconds):
        empty = dataclasses.replace(trials.inventory.cards[0], free_mib=16270)
        trials.inventory, trials.cards = dataclasses.replace(trials.inventory, cards=(empty,)), [(20, 1.0)]

    monkeypatch.setattr("gpu_planner.claims.waiting.time.sleep", neighbour_leaves)
    assert sizes(planned("--cmax 6 --wait")) == [(0, 32, 18)]
    trials.cards = [(0, 1.0)]
    trials.forget()
    # The card is empty now, so waiting cannot help.
    with pytest.raises(InputError, match="unable to run one sample"):
        planned("--cmax 6 --wait")


def test_a_real_card_is_gone_when_nvml_or_cuda_says_so_and_the_run_keeps_its_other_claims(monkeypatch):
    trials = FakeTrials(monkeypatch, "p40,4xp100", *[(99, 1.0)] * 5)
    cards = trials.inventory.cards
    with Claim() as claim:
        running = planner_for("--cmax 6 --gpus 4 --balance-fakes 0", claim)
        placement = running.place()
        monkeypatch.setattr(planner, "ask_cuda", lambda _, uuid: CudaView())
        assert running.plan_after_failure(placement, None) == (placement, [])
        placement, _ = running.plan_after_failure(placement, 3)

        trials.inventory = dataclasses.replace(trials.inventory, cards=cards[1:])
        monkeypatch.setattr(planner, "ask_cuda", lambda _, uuid: CudaView(error="lost" * (uuid == cards[1].uuid)))
        placement, changes = running.plan_after_failure(placement, None)
        assert sizes(placement) == [(2, 16, 16), (3, 16, 3)] and len(changes) == 2
        assert [card.index for card in with_holders(trials.inventory).cards if card.holders] == [2, 3]
        trials.inventory = dataclasses.replace(trials.inventory, cards=())
        with pytest.raises(NoCardError, match="No card is left"):
            running.plan_after_failure(placement, None)


def test_measured_speeds_overrule_the_catalogue(monkeypatch):
    FakeTrials(monkeypatch, "rtx2000e,2xrtx3090", (99, 1.0), (99, 1.0), (99, 7.0))
    placement = planned("--cmax 6")
    assert sizes(placement) == [(1, 19, 19), (0, 13, 13)] and "(measured)" in placement.plan.skipped[0][1]
    assert sizes(planned("--cmax 6 --balance speed")) == [(1, 15, 15), (0, 15, 15), (2, 2, 2)]


@pytest.mark.parametrize(
    ("flags", "rebalances"),
    [
        ("", True),
        ("--deterministic", False),
        ("--balance-fakes 0", False),
        ("--balance even", False),
        ("--batch-split 9,7", False),
        ("--batch-split 9,7 --balance-fakes 1", True),
        ("--balance speed --balance-fakes 0", True),
    ],
)
def test_which_runs_are_rebalanced(flags, rebalances):
    running = planner_for(f"--resolution 1024 --batch 16 --rig p40,p100 {flags}")
    placement = running.place()
    assert (
        ElasticController(running, placement, None, None, math.inf).begin(placement, Attempt()).rebalances == rebalances
    )


def test_the_trials_cover_the_largest_pass_and_a_run_outgrows_them_only_with_memory_to_spare(monkeypatch):
    trials = FakeTrials(monkeypatch, "p40,p100", (99, 2.0), (99, 1.0))
    with Claim() as claim:
        running = planner_for(f"{BIG} --batch 16", claim)
        placement = running.place()
        small = placement.plan.ranks[1]
        assert (
            small.share == 6
            and (1, small.micro_batch) in trials.tried
            and small.micro_batch == max(small.fakes.values()) > 10
        )
        split = Split((10, 6), {"Gmain": (0, 16), "Greg": (0, 8), "Dmain": (0, 16)})
        grown = running.with_new_shares(placement, split)
    assert grown.plan.split == split and small.micro_batch <= grown.plan.ranks[1].micro_batch
    assert 1 in grown.ranks_with_spare_memory or grown.plan.ranks[1].micro_batch == small.micro_batch


def test_simulated_gpus_are_paced_against_the_rigs_fastest(tmp_path):
    rig = rig_file(tmp_path, {"speed": 2}, {"speed": 0.5})
    assert [placement_for(f"--cmax 6 --rig {rig} --gpus {gpus}").paces for gpus in ("all", "1,")] == [
        (1, 0.25),
        (0.25,),
    ]


def test_a_card_that_slows_down_is_named_once_and_a_busy_host_names_none():
    watch = SlowdownWatch()
    ticks = [(10, 20, 10), (11, 21, 10), (10, 30, 10), (10, 31, 10), (20, 40, 20), (10, 20, 10), (14, 20, 10)]
    assert [watch.slowed(work, 16) for work in ticks] == [{}, {}, {1: 1.5}, {}, {}, {}, {0: pytest.approx(1.4)}]


@pytest.mark.parametrize(
    ("host", "asked_workers", "workers", "threads", "warning"),
    [
        (Host(64, 200_000, 1024), None, 8, 2, ""),
        (Host(12, 200_000, 1024), None, 4, 1, ""),
        (Host(8, 200_000, 1024), None, 3, 1, ""),
        (Host(64, 12_700, 1024), None, 3, 2, ""),
        (Host(4, 200_000, 1024), 16, 16, 1, "--workers 16"),
        (Host(64, 200_000, 64), None, 8, 2, "--shm-size=1g"),
    ],
)
def test_workers_and_threads_suit_what_the_job_has(host, asked_workers, workers, threads, warning):
    found = fit_to_host(ImageShape.square(3, 1024), asked_workers, ranks=8, cards=8, simulated_gpus=0, host=host)
    assert found[:2] == (threads, workers)
    assert len(found[2]) == bool(warning) and warning in "".join(found[2])
