"""Each check of the self-test fails when its fault is there."""

import dataclasses
import functools
import itertools
import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from gpu_planner.cards.card import Card
from gpu_planner.plans.plan import Plan, Rank
from tests.support.commands import inputs_for, placement_for, rank_of
from tests.support.fake_cuda.machine import fake_uuid
from tests.support.ranks import CPU, ThreadGroup, on_ranks
from torch_utils.collectives import ProcessGroup
from torch_utils.kernels import dispatch
from torch_utils.kernels.cpu import CpuBackend
from torch_utils.ops import selfcheck
from training.config.sizes import group_sizes
from training.engine.losses import Losses, Reals
from training.engine.optimiser import FlatAdam
from training.engine.state import TrainingState
from training.selftest.checks import (
    RankUnderTest,
    Trained,
    check_collectives,
    check_contexts,
    check_determinism,
    check_gradients,
    check_kernels,
    check_memory,
    check_updates,
    straddling_shares,
    verdicts_on_contexts,
)
from training.selftest.report import Verdict

MIB = 2**20
CARDS = tuple(Card(index, "Tesla P100", fake_uuid(index), 16384, 16000) for index in (2, 0))


@pytest.fixture(autouse=True)
def own_choice_of_kernels_and_blank_images(monkeypatch):
    def feed(dataset, recipe, shares, local_ranks, loader, process_group, device):
        pixels = torch.zeros(shares[process_group.rank], 3, 8, 8, dtype=torch.uint8)
        return SimpleNamespace(take=lambda: Reals(pixels, np.arange(recipe.batch)))

    monkeypatch.setattr(dispatch, "_chosen", {})
    monkeypatch.setattr("training.selftest.checks.Feed", feed)


@functools.cache
def draft(flags):
    command = f"--resolution 8 --cbase 32 --cmax 4 --map-depth 1 --batch 4 {flags}"
    return inputs_for(command), placement_for(command)


def subject_for(process_group, flags="--kernels off", earlier_digest="", **changes):
    (inputs, placement), size = draft(flags), process_group.size
    plan = Plan(tuple(Rank(card, 4 // size, 2, 5000) for card in CARDS[:size]))
    placement = dataclasses.replace(placement, **{"plan": plan, "precisions": placement.precisions * size} | changes)
    subject = RankUnderTest(inputs, rank_of(placement, process_group.rank), None, earlier_digest=earlier_digest)
    subject.device, subject.process_group = CPU, process_group
    return subject


def on_two_ranks(check, flags="--kernels off"):
    draft(flags)
    return on_ranks(2, lambda process_group: list(check(subject_for(process_group, flags))))[0]


def failures(findings):
    return [finding for finding in findings if finding.verdict is Verdict.FAILED]


def test_a_wrong_kernel_is_named(monkeypatch):
    monkeypatch.setattr(CpuBackend, "run", lambda self, call: None)
    (found,) = failures(check_kernels(subject_for(ProcessGroup(), "")))
    assert "float32" in found.subject and "bias_act" in found.error


def test_a_kernel_that_is_wrong_only_in_a_whole_network_fails_in_its_own_dtype(monkeypatch):
    run = CpuBackend.run
    monkeypatch.setattr(selfcheck, "check_backend", lambda *_: None)
    monkeypatch.setattr(CpuBackend, "run", lambda self, call: call.dtype == torch.float16 or run(self, call))
    right, wrong, _ = check_kernels(subject_for(ProcessGroup(), "--precision fp16"))
    assert (right.verdict, wrong.verdict) == (Verdict.PASSED, Verdict.FAILED) and "float16" in wrong.subject


@pytest.mark.parametrize(
    ("listed", "verdicts"),
    [
        ([(2, 50, 900), (0, 51, 900), (0, 7, 300), (2, 7, 300)], ["PASSED", "PASSED"]),
        ([(2, 50, 900), (0, 51, 900), (2, 51, 300)], ["PASSED", "FAILED"]),
        ([(0, 50, 900), (2, 51, 900)], ["FAILED", "FAILED"]),
        ([(2, 9050, 900), (0, 9051, 900), (0, 7, 300), (1, 9999, 900)], ["PASSED"]),
        ([(2, 9050, 900), (0, 9051, 900), (2, 9051, 300)], ["FAILED"]),
        ([(2, 9050, 900), (0, 9051, 900), (0, 9052, 900)], ["UNCHECKED"]),
        ([(2, 50, 900)], ["UNCHECKED"]),
        ([], ["UNCHECKED"]),
    ],
    ids=["correct", "stray", "swapped", "container", "stray in a container", "a newcomer", "half a list", "WSL"],
)
def test_contexts_pass_only_where_the_list_shows_it(listed, verdicts):
    assert [finding.verdict.name for finding in verdicts_on_contexts(listed, [50, 51], [2, 0], {7})] == verdicts


def test_a_stray_context_is_read_from_nvml(monkeypatch):
    monkeypatch.setattr("gpu_planner.cards.nvml.read_processes", lambda: [(2, os.getpid(), 900), (0, os.getpid(), 300)])
    (found,) = failures(check_contexts(subject_for(ProcessGroup(), cards=CARDS[:1])))
    assert (found.measured, found.limit) == ("card 2 (900 MiB), card 0 (300 MiB)", "card 2 only")


@pytest.mark.parametrize("collective", ["sum_", "copy_from_master_"])
def test_one_wrong_value_at_the_end_of_another_ranks_buffer_is_found(monkeypatch, collective):
    real = getattr(ThreadGroup, collective)

    def faulty(process_group, tensor):
        real(process_group, tensor)
        tensor[-1] += process_group.rank

    monkeypatch.setattr(ThreadGroup, collective, faulty)
    (found,) = failures(on_two_ranks(check_collectives))
    assert found.measured.startswith("9 wrong")


@pytest.mark.parametrize("ranks", [2, 3, 8, 64])
def test_the_shares_are_uneven_and_every_border_cuts_a_group(ranks):
    shares = straddling_shares(ranks)
    borders, groups = (set(itertools.accumulate(sizes)) for sizes in (shares, group_sizes(sum(shares), 4)))
    assert len(shares) == ranks and len(set(shares)) > 1 and borders & groups == {sum(shares)}


def test_a_millionth_too_much_of_one_ranks_r1_fails_that_phase_alone(monkeypatch):
    d_reg = Losses.d_reg

    def faulty(losses, reals, sums, scale):
        d_reg(losses, reals, sums, scale * (1 + 1e-6 * (losses._own_reals.start > 0)))

    monkeypatch.setattr(Losses, "d_reg", faulty)
    found = on_two_ranks(check_gradients, "--kernels off --precision fp64")
    assert [finding.subject for finding in failures(found)] == ["Dreg, shares 5/3, float64"]


def test_a_card_that_is_wrong_in_the_same_way_on_any_split_fails_against_the_cpu_and_float64(monkeypatch):
    take = FlatAdam.take_gradient

    def faulty(optimiser, extra_sums, out):
        error = {torch.float64: 0.01, torch.float32: 0.2}[extra_sums.dtype]
        return take(optimiser, extra_sums) * (1 + error if dispatch.backend_for(CPU, extra_sums.dtype) else 1)

    monkeypatch.setattr(selfcheck, "check_backend", lambda *_: None)
    monkeypatch.setattr(FlatAdam, "take_gradient", faulty)
    found = [finding.subject for finding in failures(check_gradients(subject_for(ProcessGroup(), "")))]
    assert found == ["rank 0 against plain CPU, float64", "rank 0, float32 against float64"]


def test_gradients_do_not_pass_on_plain_pytorch_when_the_float64_kernels_fail(monkeypatch):
    monkeypatch.setattr(CpuBackend, "run", lambda self, call: None)
    found = failures(check_gradients(subject_for(ProcessGroup(), "--precision fp64")))
    assert [finding.subject for finding in found] == ["the kernels in float64"]


def test_one_bit_of_another_ranks_optimiser_is_found(monkeypatch):
    checksum, calls = TrainingState.checksum, itertools.count()

    def faulty(state):
        state.d_optimiser.second_moment[-1:].view(torch.int32).add_(next(calls))
        return checksum(state)

    monkeypatch.setattr(TrainingState, "checksum", faulty)
    # Before Python 3.12, cached_property has one lock for all instances, on which the two ranks would deadlock.
    monkeypatch.setattr(RankUnderTest, "trained", property(RankUnderTest._train))
    assert [finding.measured for finding in failures(on_two_ranks(check_updates))] == ["ranks [1] differ"]


def test_a_phase_whose_gradient_is_never_finite_fails(monkeypatch):
    d_reg = Losses.d_reg
    monkeypatch.setattr(Losses, "d_reg", lambda losses, reals, sums, scale: d_reg(losses, reals, sums, torch.nan))
    assert [finding.measured for finding in failures(check_updates(subject_for(ProcessGroup())))] == ["8 of 10"]


@pytest.mark.parametrize(
    ("tensors", "workspace", "verdict"),
    [(4300, 0, Verdict.PASSED), (4301, 0, Verdict.FAILED), (4800, 500, Verdict.UNCHECKED), (4801, 500, Verdict.FAILED)],
)
def test_memory_counts_the_tensors_and_what_lies_outside_torch_but_no_cache(monkeypatch, tensors, workspace, verdict):
    monkeypatch.setenv("CUDNN_CONV_WSCAP_DBG", str(workspace))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 9000 * MIB)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: ((16000 - 9000 - 700) * MIB, 16384 * MIB))
    subject = subject_for(ProcessGroup(), cards=CARDS[:1])
    subject.trained = Trained("", (), [], 8000 * MIB, tensors * MIB)
    (found,) = check_memory(subject)
    assert found.verdict is verdict and found.measured.startswith(f"{tensors + 700:,} MiB")


@pytest.mark.parametrize(("tensors", "verdict"), [(4400, Verdict.PASSED), (4401, Verdict.FAILED)])
def test_the_page_cache_is_not_counted_on_a_card_that_shares_the_hosts_memory(monkeypatch, tensors, verdict):
    monkeypatch.delenv("CUDNN_CONV_WSCAP_DBG", raising=False)
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 9000 * MIB)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (500 * MIB, 16384 * MIB))
    card = dataclasses.replace(CARDS[0], name="NVIDIA GB10")
    subject = subject_for(ProcessGroup(), cards=[card], plan=Plan((Rank(card, 4, 2, 5000),)))
    subject.trained = Trained("", (), [], 8000 * MIB, tensors * MIB)
    (found,) = check_memory(subject)
    assert found.verdict is verdict and found.measured.endswith("600 assumed")


def test_runs_that_differ_by_rounding_fail(monkeypatch):
    (first,) = check_determinism(subject_for(ProcessGroup()))
    take = FlatAdam.take_gradient
    monkeypatch.setattr(FlatAdam, "take_gradient", lambda *arguments: take(*arguments) * (1 + 2e-7))
    (second,) = check_determinism(subject_for(ProcessGroup(), earlier_digest=first.measured))
    assert (first.verdict, second.verdict) == (Verdict.UNCHECKED, Verdict.FAILED)


def test_what_a_lone_cpu_cannot_show_does_not_pass():
    subject = subject_for(ProcessGroup(), plan=draft("--kernels off")[1].plan)
    for check in (check_kernels, check_contexts, check_collectives, check_memory):
        assert [finding.verdict for finding in check(subject)] == [Verdict.UNCHECKED]
