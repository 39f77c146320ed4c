"""Training on two cards, through the CUDA kernels and NCCL, against training on the CPU."""

import functools
import json
from dataclasses import replace

import pytest

from tests.support import EVERYTHING
from tests.support.commands import (
    TINY,
    assert_refused,
    assert_same_networks,
    last_digest,
    manifest,
    python,
    statistics,
    train,
    with_faults,
)
from tests.support.elastic import check_invariance, exact_flags, grow_rebalance_and_release, invariant_flags
from tests.support.fake_cuda.rig import RIGS, served_rigs
from tests.support.sprites import sprite_flags
from tests.support.torchrun import on_two_nodes
from tests.support.weights import add_vgg16
from training.rundir.health import read_health

pytestmark = pytest.mark.fake_cuda

README = ("--batch", "32", "--master-gpu", "auto")
# Every phase, every augmentation and labels. A step is 0.01 kimg.
EXACT = (*TINY, *"--resolution 16 --batch 10 --precision fp64 --aug fixed --p 0.6 --augpipe bgcfnc --cond 1".split())
NO_CARDS = {"CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    return functools.cache(lambda *flags: train(tmp_path_factory.mktemp("cpu"), *flags, env=NO_CARDS))


def train_smoothly(rig, outdir, *flags, env=None):
    """No fallback and no restart may hide a fault. Returns the run folder."""
    result = python("train.py", "--outdir", outdir, *flags, env=(env or {}) | rig.environment)
    output = result.stdout + result.stderr
    assert result.returncode == 0 and "Warning" not in output and "drifted" not in output, output
    assert "Kernels: CUDA" in output
    assert all(len(ledger.contexts) <= 1 for ledger in rig.ledgers())
    return max(outdir.iterdir())


def ranks_by_card(rig):
    """The ledgers of the processes that have used NCCL."""
    return {ledger.contexts[0]: ledger for ledger in rig.ledgers() if ledger.collectives}


@pytest.mark.parametrize("cards", RIGS)
@pytest.mark.every_build
def test_the_readmes_command(rig, on_cpu, tmp_path, cards):
    if RIGS[cards] in served_rigs()[1:] and not EVERYTHING:
        pytest.skip("the newest build runs it")
    # The larger card is the slower, as a P40 is beside a P100.
    machine = rig(RIGS[cards], faults="pace@0=76 pace@1=100").with_new_uuids()
    # ADA must move p up or down. Adam's first update follows each gradient's sign, and so magnifies rounding:
    # the low learning rate keeps that out of Dreg's figures.
    flags = (*README, "--kimg", "0.128", "--initstrength", "0.001", "--dlr", "0.0006")
    if RIGS[cards] not in served_rigs():
        result = python("train.py", *flags, "--outdir", tmp_path, env=machine.environment)
        assert_refused(result, "has no code for card 1 (Tesla P40) (sm_61)", "cu126")
        return
    metric = ("--metrics", "pr50k3", "--num-images", "10", "--weights", add_vgg16(tmp_path / "weights"))
    folder = train_smoothly(machine, tmp_path / "runs", *flags, *metric, "--graphs", "1")

    ranks = json.loads((folder / "plan.json").read_text())["ranks"]
    assert [(rank["index"], rank["name"]) for rank in ranks] == [(1, RIGS[cards][1].name), (0, RIGS[cards][0].name)]
    assert ranks[0]["batch"] > ranks[1]["batch"]
    # The phases overlap, so plans that divide the same work between them differently are about equally fast.
    assert sum(ranks[0]["fakes"].values()) < sum(ranks[1]["fakes"].values())
    ledgers = ranks_by_card(machine)
    assert ledgers.keys() == {0, 1}
    assert all(ledger.own_launches > 100 and ledger.graph_launches > 20 for ledger in ledgers.values())
    assert json.loads((folder / "plan.json").read_text())["estimate"]["link"]["measured"]
    assert any(ledger.own_launches and not ledger.collectives for ledger in machine.ledgers())  # a trial
    layout = "NCHW" if cards == "p100,p40" else "NHWC"
    assert f"Numerics: fp16 {layout}." in (folder / "log.txt").read_text()

    found, expected = statistics(folder), statistics(on_cpu(*flags))
    for name in ("Loss/G/loss", "Loss/D/loss", "Loss/scores/real", "Loss/scores/fake"):
        assert found[0][name]["mean"] == pytest.approx(expected[0][name]["mean"], rel=0.01), name
    # R1 is a gradient, for which tests/training/engine/test_trainer.py allows 16 bits as much.
    assert found[0]["Loss/r1_penalty"]["mean"] == pytest.approx(expected[0]["Loss/r1_penalty"]["mean"], rel=0.05)
    assert found[-1]["Progress/augment"]["mean"] == expected[-1]["Progress/augment"]["mean"]
    assert abs(found[-1]["Progress/augment"]["mean"] - 0.001) == pytest.approx(0.128 / 500, rel=1e-3)
    assert [entry["step"] for entry in manifest(folder)["snapshots"]][-1] == 4
    (score,) = (folder / "metric-pr_quick10.jsonl").read_text().splitlines()
    assert json.loads(score)["num_gpus"] == 2


def check_against_the_cpu(rig, on_cpu, outdir, *flags, env=None):
    folder = train_smoothly(rig, outdir, *EXACT, "--kimg", "0.03", *flags, env=env)
    assert_same_networks(folder, on_cpu(*EXACT, "--kimg", "0.03"))
    return folder


@pytest.mark.every_build
def test_cards_give_the_cpus_weights_and_the_largest_is_rank_0_even_if_cuda_lists_it_last(rig, on_cpu, tmp_path):
    smaller, larger = served_rigs()[0]
    machine = rig((replace(larger, fastest_first=2), smaller))
    folder = check_against_the_cpu(machine, on_cpu, tmp_path, "--batch-gpu", "3")
    assert [rank["name"] for rank in json.loads((folder / "plan.json").read_text())["ranks"]] == [
        larger.name,
        smaller.name,
    ]
    ledgers = ranks_by_card(machine)
    assert ledgers[0].own_launches > ledgers[1].own_launches  # so it really ran there: only rank 0 draws the samples


def test_ranks_without_samples_in_a_pass_replay_graphs_and_give_the_cpus_weights(rig, on_cpu, tmp_path):
    """The shares are those of a manifest, which --reproduce follows. Each pass has a rank that stands by."""
    small, large = served_rigs()[0]
    machine = rig((large, small, replace(small, fastest_first=2)))
    flags = (*exact_flags(tmp_path), "--kimg", "0.06", "--holdout", "4")
    expected = on_cpu(*flags)
    record = manifest(expected)
    shares = {"batch": (6, 0, 6), "Gmain": (0, 5, 7), "Greg": (4, 2, 0), "Dmain": (4, 3, 5)}
    (entry,) = record["plans"]
    entry["plan"]["ranks"] = [
        {"name": card.name, "uuid": "GPU-gone", "memory_mib": 0, "micro_batch": 4, "batch": shares["batch"][rank]}
        | {"index": rank, "fakes": {phase: shares[phase][rank] for phase in ("Gmain", "Greg", "Dmain")}}
        for rank, card in enumerate(machine.cards)
    ]
    (tmp_path / "asked").mkdir()
    (tmp_path / "asked/manifest.json").write_text(json.dumps(record))
    again = ("--reproduce", tmp_path / "asked", "--graphs", "1", "--outdir", tmp_path / "runs")
    result = python("train.py", *again, env=machine.environment)
    assert "CUDA graphs: on ranks 0, 1, 2" in result.stdout and "Warning" not in result.stderr, result.stderr
    (folder,) = (tmp_path / "runs").iterdir()
    assert [rank["fakes"]["Gmain"] for rank in manifest(folder)["plans"][0]["plan"]["ranks"]] == [0, 5, 7]
    assert_same_networks(folder, expected)
    for name in ("Loss/D/loss", "Progress/augment"):
        assert statistics(folder)[-1][name] == pytest.approx(statistics(expected)[-1][name], rel=1e-6)
    found, wanted = (read_health(run)[-1] for run in (folder, expected))
    assert (found.variety, found.score_held_out) == pytest.approx((wanted.variety, wanted.score_held_out), rel=1e-4)
    assert wanted.score_held_out is not None


@pytest.mark.parametrize(
    ("mistake", "symptom"),
    [
        pytest.param("1 1 leave_on_host", "illegal memory access", marks=pytest.mark.exhaustive),
        ("1 1 skip_a_sum", "collectives differ"),
    ],
)
def test_that_check_fails_on_a_mistake(rig, on_cpu, tmp_path, mistake, symptom):
    with pytest.raises(AssertionError, match=symptom):
        check_against_the_cpu(rig(), on_cpu, tmp_path / "runs", "--restarts=0", env=with_faults(tmp_path, mistake))


def test_a_run_moves_from_the_cpu_to_cards_and_back(rig, on_cpu, tmp_path):
    folder = train(tmp_path, *EXACT, "--kimg", "0.01", env=NO_CARDS)
    train_smoothly(rig(), tmp_path, "--resume", folder, "--kimg", "0.02")
    train(tmp_path, "--resume", folder, "--kimg", "0.03", env=NO_CARDS)
    assert [len(entry["plan"]["ranks"]) for entry in manifest(folder)["plans"]] == [1, 2, 1]
    assert_same_networks(folder, on_cpu(*EXACT, "--kimg", "0.03"))


def test_a_lone_rank_can_train_in_the_launcher_on_any_card(rig, on_cpu, tmp_path):
    machine = rig()
    check_against_the_cpu(machine, on_cpu, tmp_path, "--in-process", "--gpus", "0,")  # which CUDA lists second
    assert {index for ledger in machine.ledgers() for index in ledger.contexts} == {0}


def test_torchrun_joins_two_machines_by_nccl(rig, on_cpu, tmp_path):
    machine, flags = rig(), (*EXACT, "--kimg", "0.03")
    results = on_two_nodes(tmp_path, flags, (1, "--gpus 0,"), (1, "--gpus 1,"), env=machine.environment)
    assert [status for status, _ in results] == [0, 0], results
    assert ranks_by_card(machine).keys() == {0, 1}
    assert_same_networks(max((tmp_path / "1").iterdir()), on_cpu(*flags))


@pytest.mark.exhaustive
def test_pascal_times_its_convolutions_once_and_its_fixed_rule_gives_the_librarys_losses(rig, tmp_path):
    """At 64 px the rule takes the fused kernels, and at 32 px Winograd's."""
    flags = "--resolution 64 --cbase 2048 --cmax 64 --batch 16 --kimg 0.016 --gpus 0, --precision fp32"
    flags = (*TINY, *flags.split())
    losses, launches = [], []
    for extra in ("--allow-winograd=0", "--nobench=1"):
        machine = rig()
        folder = train_smoothly(machine, tmp_path / extra, *flags, extra)
        losses.append([line["mean"] for name, line in statistics(folder)[0].items() if name.startswith("Loss/")])
        launches.append(machine.ledgers() and max(ledger.own_launches for ledger in machine.ledgers()))
    assert losses[1] == pytest.approx(losses[0], rel=1e-3) and losses[1] != losses[0] and launches[1] > launches[0]

    machine = rig(hollow=True).with_new_uuids()
    train_smoothly(machine, tmp_path / "timed", *flags)
    waits = sorted(ledger.waits for ledger in machine.ledgers())
    assert waits[-1] > waits[-2] + 10  # The trial has waited for each timing, and the rank has not.


def test_a_run_that_grows_is_rebalanced_and_gives_up_its_master_ends_on_the_cpus_weights(rig, on_cpu, tmp_path):
    small, large = served_rigs()[0]
    machine = rig((small, large, replace(small, fastest_first=2)))
    flags = exact_flags(tmp_path)
    run = grow_rebalance_and_release(tmp_path, flags, env=machine.environment, slowness="seem_slow 5")
    assert all(len(ledger.contexts) <= 1 for ledger in machine.ledgers())
    assert manifest(run)["plans"][-1]["transport"] == "NCCL"
    assert_same_networks(run, on_cpu(*flags, "--kimg", manifest(run)["snapshots"][-1]["kimg"]))


def test_an_invariant_run_in_16_bits_has_one_digest_on_one_card_and_on_two_that_replay_graphs(rig, tmp_path):
    card = served_rigs()[0][0]
    machine = rig((card, replace(card, fastest_first=2)))
    flags = (*invariant_flags(tmp_path, "fp16"), "--kimg", "0.022")
    alone = train_smoothly(machine, tmp_path / "runs", *flags, "--gpus", "1", "--graphs", "0", "--in-process")
    metric = ("--metrics", "pr50k3", "--num-images", "10", "--weights", add_vgg16(tmp_path / "weights"))
    metric = metric if EVERYTHING else ()
    shared = train_smoothly(machine, tmp_path / "runs", *flags, *metric, "--batch-split", "3,8", "--graphs", "1")
    log = (shared / "log.txt").read_text()
    assert "Every rank gives the same bits." in log and "CUDA graphs: on ranks 0, 1" in log
    assert ranks_by_card(machine).keys() == {0, 1} and last_digest(shared) == last_digest(alone)


@pytest.mark.exhaustive
@pytest.mark.parametrize("precision", ["fp16", "fp32"])
def test_an_invariant_run_has_one_digest_on_any_cards_and_when_it_grows_is_released_and_stops(rig, tmp_path, precision):
    card = served_rigs()[0][0]
    machine = rig(tuple(replace(card, fastest_first=place) for place in range(3)))
    run = check_invariance(tmp_path, precision, env=machine.environment)
    assert "NCCL" in [plan["transport"] for plan in manifest(run)["plans"]]
    assert all(plan["kernels"] and plan["numerics"][0].startswith(precision) for plan in manifest(run)["plans"])


@pytest.mark.exhaustive
def test_three_uneven_cards_give_the_cpus_weights_for_tall_images_with_transparency(rig, on_cpu, tmp_path):
    small, large = served_rigs()[0]
    machine = rig((small, large, replace(small, fastest_first=2)))
    flags = (*sprite_flags(tmp_path / "data"), "--kimg", "0.012")
    folder = train_smoothly(machine, tmp_path / "runs", *flags, "--batch-split", "3,2,1")
    assert len(ranks_by_card(machine)) == 3
    assert_same_networks(folder, on_cpu(*flags))
