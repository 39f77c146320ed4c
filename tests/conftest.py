import fcntl
import os
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

from dnnlib.imports import lasting_imports
from dnnlib.spelling import RUN_PY_VARIABLE
from tests.support import EVERYTHING
from tests.support.fake_cuda.machine import machine

settings.register_profile(
    "project", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("project")
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA card")
    if item.get_closest_marker("exhaustive") and not EVERYTHING:
        pytest.skip("runs only with SG2_TEST_EVERYTHING=1")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Spares the garbage collector all that the tests import, which each full collection would walk again."""
    with lasting_imports():
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """One cache for all the test processes, and not the user's. Returns a folder that they share."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    # CI keeps one for all its stages, and tests that start pytest again pass theirs on.
    os.environ["SG2_CACHE_DIR"] = os.environ.setdefault("SG2_TEST_CACHE_DIR", str(shared / "cache"))
    os.environ["SG2_WEIGHTS_DIR"] = str(base / "no weights")  # so that nothing is downloaded
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ.pop(RUN_PY_VARIABLE, None)  # it changes how messages spell commands
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each of a thousand processes compiles the project again
    return shared


@pytest.fixture(scope="session", autouse=True)
def signals_reach_children():
    """Lets the programs that the tests start receive signals, even if pytest runs under nohup or in the background.

    A child inherits an ignored signal, but not a handler. So a handler that does nothing protects pytest alone.
    """
    for number in (signal.SIGHUP, signal.SIGINT):
        if signal.getsignal(number) is signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(autouse=True)
def no_real_cards(request, monkeypatch):
    """Only the `gpu` tests may see this machine's cards, or its scheduler's choice among them."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
        for name, value in machine([]).items():
            monkeypatch.setenv(name, value)


@pytest.fixture(autouse=True)
def turn_on_the_card(request, private_cache):
    """Tests run side by side on a card, but for those marked `gpu(alone=True)`, which measure its free memory."""
    if not (marker := request.node.get_closest_marker("gpu")):
        yield
        return
    with (private_cache / "card.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if marker.kwargs.get("alone") else fcntl.LOCK_SH)
        yield


@pytest.fixture(autouse=True)
def private_claims(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("GPU_PLANNER_LOCK_DIR", str(tmp_path_factory.mktemp("machine") / "claims"))
    monkeypatch.delenv("GPU_PLANNER_CLAIM", raising=False)
