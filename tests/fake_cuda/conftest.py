"""These tests run the commands under a CUDA build of torch, on fake cards. See docs/internals/testing.md."""

import pytest
import torch

from tests.support import EVERYTHING
from tests.support.fake_cuda.memory_guard import memory_guard
from tests.support.fake_cuda.rig import RIGS, FakeRig, served_rigs


def pytest_collection_modifyitems(items):
    """Puts the longest test first, so that it does not end alone."""
    items.sort(key=lambda item: item.name != "test_the_gpu_tests_pass")


@pytest.fixture(autouse=True)
def safe_host(request, monkeypatch):
    if not torch.version.cuda:
        pytest.fail("This takes a CUDA build of torch: python3 run.py test -m fake_cuda", pytrace=False)
    if not (EVERYTHING or request.node.get_closest_marker("every_build") or RIGS["p100,p40"] in served_rigs()):
        pytest.skip("the build for Pascal has run it")
    monkeypatch.setattr("tests.support.commands.USE_FORKS", False)
    with memory_guard():
        yield


@pytest.fixture
def rig(tmp_path_factory):
    """Makes a new machine. By default it has the oldest pair of cards that this torch has code for."""

    def make(cards=None, **settings):
        return FakeRig(cards or served_rigs()[0], tmp_path_factory.mktemp("rig"), **settings)

    return make
