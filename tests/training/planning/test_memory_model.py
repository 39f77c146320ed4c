import numpy as np
import pytest
import torch

from benchmarks.memory import Case, measured_peak, predicted_peak
from tests.support import thorough
from tests.support.commands import inputs_for
from torch_utils.collectives import ProcessGroup
from torch_utils.counting import META, Counter
from torch_utils.kernels.dispatch import using
from training.engine.losses import Reals
from training.engine.phases import fake_counts
from training.engine.trainer import build_trainer
from training.networks.numerics import Numerics
from training.planning import footprint
from training.planning.memory_model import MemoryModel


@pytest.mark.parametrize(
    "case",
    [
        Case(16, 1024, 64, 4, 4),
        Case(32, 1024, 48, 12, 12),
        Case(32, 1024, 48, 14, 7),
        thorough(Case(64, 1024, 32, 6, 1)),
        Case(64, 1024, 32, 6, 3, kernels="off", augpipe="color"),
        thorough(Case(16, 4096, 128, 6, 3)),
        thorough(Case(128, 2048, 32, 4, 1)),
        Case(32, 1024, 48, 4, 4, augpipe="bgcfnc"),
    ],
    ids=str,
)
def test_the_model_is_never_under_and_at_most_15_percent_over_a_real_step(case):
    assert 1 <= predicted_peak(case) / measured_peak(case) <= 1.15


@pytest.mark.parametrize("pass_name", ["reals", "Gmain", "Greg", "Dmain"])
def test_the_model_covers_a_ranks_largest_pass_whichever_it_is(pass_name):
    """The real step runs on meta tensors, as the second rank of three. Groups straddle both its ends."""
    inputs = inputs_for("--resolution 64 --cbase 1024 --cmax 32 --batch 24")
    recipe, dataset = inputs.recipe, inputs.dataset
    own = {"reals": 1, "Gmain": 0, "Greg": 1, "Dmain": 2} | {pass_name: 10}
    reals = own.pop("reals")
    fakes = {
        name: [min(3, count - own[name]), own[name], max(count - own[name] - 3, 0)]
        for name, count in fake_counts(recipe).items()
    }
    with Counter().counting() as counter, using(counter, META):
        split = {"process_group": ProcessGroup(1, 3), "shares": [3, reals, 21 - reals], "fakes": fakes}
        trainer = build_trainer(recipe, dataset.shape, dataset.labels, device=META, numerics=Numerics(), **split)
        for _ in range(2):
            trainer.step(Reals(torch.empty(reals, *dataset.shape, dtype=torch.uint8, device=META), np.zeros(24, int)))
        peak = counter.take().peak_bytes
    model = MemoryModel(recipe, dataset, inputs.compute, None)
    # The model gives both of Dmain's passes the size of the larger. G's gradient is held only during the reals'.
    allowance = model.gradient_bytes()["G"] if pass_name == "Dmain" else 0
    assert peak <= model.tensor_bytes(reals, 10, master=False, fakes=own) <= 1.15 * (peak + allowance)


def test_without_kernels_it_allows_for_the_widest_warp_which_few_steps_draw():
    case = Case(64, 1024, 32, 6, 3, kernels="off")
    assert predicted_peak(case) >= measured_peak(case)


def test_sizes_that_allocate_differently_give_the_line_through_their_peaks(monkeypatch):
    timelines = {4: [10, 140, 30], 8: [10, 180, 50, 20]}
    monkeypatch.setattr(footprint, "_live_bytes", lambda name, size, *_: timelines[size])
    assert footprint.count_lines("Dreg", False, None, None, None, None) == [(100, 10)]


def test_a_second_plan_takes_its_counts_from_the_cache(monkeypatch):
    inputs = inputs_for("--cmax 6")
    first = MemoryModel(inputs.recipe, inputs.dataset, inputs.compute, (6, 0)).phase_bytes(5, 3, True)
    monkeypatch.setattr(torch, "empty", None)
    assert MemoryModel(inputs.recipe, inputs.dataset, inputs.compute, (6, 0)).phase_bytes(5, 3, True) == first
