"""Steps that are replayed as CUDA graphs, against steps that are launched."""

import pytest
import torch

from tests.support.backends import running
from tests.support.ranks import Bench, small_recipe
from torch_utils.ops.keyed_random import Key
from training.engine.replay import GraphError

pytestmark = pytest.mark.gpu


def bench(device):
    recipe = small_recipe(2, group=2, channel_base=32, channel_max=4)
    return Bench(recipe, classes=3, side=8, device=device)


def test_replayed_steps_follow_the_step_the_images_the_labels_and_p():
    with running("cuda") as device:
        launched, replayed = bench(device), bench(device)
        replayed.trainer.capture_graphs(replayed.reals())
        for one in (launched, replayed):
            one.run(2)
            one.state.augment_pipe.p.fill_(0.9)
            one.run(3)
    for name, tensor in launched.state.tensors().items():
        torch.testing.assert_close(replayed.state.tensors()[name].cpu(), tensor.cpu(), rtol=1e-7, atol=1e-9, msg=name)
    found, expected = (one.trainer.statistics.take() for one in (replayed, launched))
    assert found.keys() == expected.keys() and all(found[name] == pytest.approx(expected[name]) for name in expected)


def test_a_step_number_within_a_graph_fails_the_check_and_training_goes_on(monkeypatch):
    monkeypatch.setattr("training.draws.Key", lambda *key: Key(*key[:3]))
    with running("cuda") as device:
        one = bench(device)
        with pytest.raises(GraphError, match="Gmain gives another gradient"):
            one.trainer.capture_graphs(one.reals())
        assert not one.trainer.replays and one.run(1).g_optimiser.weights.isfinite().all().item()
