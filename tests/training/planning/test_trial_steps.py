"""What a trial's process does."""

import dataclasses
from unittest import mock

import pytest
import torch

from gpu_planner.plans.plan import Rank
from tests.support.commands import MINIMAL, inputs_for, placement_for, rank_of
from torch_utils.kernels.calls import KernelError
from training.planning import trial_steps
from training.planning.workload import Trial


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setattr(trial_steps, "_MIN_TIMING_SECONDS", 0)


def test_a_real_trial_runs_every_phase_and_reports_running_out_of_memory(monkeypatch):
    command = f"{' '.join(MINIMAL)} --batch 8 --rig 2xp100 --batch-gpu 2"
    inputs, placement = inputs_for(command), placement_for(command)
    rank = rank_of(
        dataclasses.replace(placement, plan=dataclasses.replace(placement.plan, ranks=placement.plan.ranks[:1]))
    )
    found = trial_steps.try_card(inputs, rank, Trial(100))
    assert found[:5] == (100, 2, None, "auto", True) and found.sample_seconds > 0 and found.overhead_seconds >= 0
    for error in (
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED"),
        KernelError("cuModuleLoadData failed with CUDA_ERROR_OUT_OF_MEMORY"),
    ):
        monkeypatch.setattr("training.engine.cut.CutDiscriminator.backward_r1", mock.Mock(side_effect=error))
        found = trial_steps.try_card(inputs, rank, Trial(100))
        assert (found.passed, found.refused, found.refusal) == (0, 2, str(error))


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [(lambda n: 3 + 2 * n, (3, 2)), (lambda n: n * n, (0, 8)), (lambda n: 9 - n / 8, (7.92, 0.01))],
)
def test_times_become_a_cost_for_a_micro_batch_and_one_for_a_sample(seconds, expected):
    times, parts = trial_steps._time_sizes(
        8, lambda size: lambda: {"Gmain": seconds(size) / 4, "Dmain": 3 * seconds(size) / 4}
    )
    timed = trial_steps._with_times(Trial(0), times)
    assert parts == pytest.approx({"Gmain": 0.25, "Dmain": 0.75})
    assert (timed.overhead_seconds, timed.sample_seconds) == pytest.approx(expected)


@pytest.mark.parametrize(("share", "fakes", "batch"), [(3, (9, 2, 4), 9), (0, (2, 5, 1), 10), (7, (0, 0, 0), 7)])
def test_a_trial_has_as_many_samples_as_the_rank_in_every_pass(share, fakes, batch):
    rank = Rank(None, share, 1, fakes=dict(zip(("Gmain", "Greg", "Dmain"), fakes, strict=True)))
    assert trial_steps._covering_batch(rank) == batch
