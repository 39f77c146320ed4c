import ctypes
import signal

import pytest
import torch

from tests.support.commands import python
from torch_utils.kernels import dispatch
from torch_utils.kernels.calls import KernelError
from torch_utils.kernels.cpu import CpuBackend
from torch_utils.kernels.sources import cached_build
from torch_utils.ops import enabling
from torch_utils.ops.activation import Activation
from torch_utils.ops.bias_act import bias_act
from torch_utils.ops.selfcheck import check_backend

CPU = torch.device("cpu")


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SG2_CACHE_DIR", str(tmp_path))


def test_a_build_is_made_once_for_each_setting(empty_cache):
    assert cached_build("a", 1, lambda: b"first").read_bytes().startswith(b"first")
    assert cached_build("a", 1, lambda: b"second").read_bytes().startswith(b"first")
    assert cached_build("a", 2, lambda: b"third").read_bytes().startswith(b"third")


def test_a_damaged_file_is_built_again(empty_cache):
    path = cached_build("a", 1, lambda: b"first" * 100)
    path.write_bytes(path.read_bytes()[:200])
    assert cached_build("a", 1, lambda: b"second").read_bytes().startswith(b"second")


def test_a_build_that_is_killed_does_not_block_the_next(empty_cache):
    script = "import os; from torch_utils.kernels.sources import cached_build as b; b('a', 1, lambda: {})"
    assert python("-c", script.format("os.kill(os.getpid(), 9)")).returncode == -signal.SIGKILL
    assert python("-c", script.format("b'whole'"), timeout=100).returncode == 0  # sooner than the lock's time-out
    assert cached_build("a", 1, lambda: b"again").read_bytes().startswith(b"whole")


def test_an_unwritable_cache_is_survived(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("SG2_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert cached_build("a", 1, lambda: b"first").read_bytes().startswith(b"first")


def test_a_variable_turns_the_kernels_off(monkeypatch, recwarn):
    monkeypatch.setenv("SG2_NO_KERNELS", "1")
    monkeypatch.setattr(dispatch, "_chosen", {})
    assert dispatch.backend_for(CPU, torch.float32) is None and not recwarn
    with pytest.raises(KernelError, match="SG2_NO_KERNELS is set"):
        enabling.enable_kernels(CPU, [torch.float32])


def test_without_a_compiler_the_ops_warn_once_and_work(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(dispatch, "_chosen", {})
    monkeypatch.setattr(enabling, "_native_backend", lambda device: CpuBackend())
    with pytest.warns(UserWarning, match="no C.. compiler") as caught:
        results = [
            bias_act(torch.ones(1, 1, dtype=dtype), None, Activation(gain=2))
            for dtype in (torch.float32, torch.float64)
        ]
    assert len(caught) == 1 and [result.item() for result in results] == [2, 2]


OUTPUTS = {
    "channelwise": lambda call: call.out[0],
    "upfirdn2d": lambda call: call.out,
    "keyed_random": lambda call: call.out,
    "weights": lambda call: call.layers[0].gradient,
    "warp": lambda call: call.images if call.adjoint else None,
    "adam": lambda call: call.average,
}


@pytest.mark.parametrize("source", OUTPUTS)
@pytest.mark.parametrize("error", [0.01, float("nan")])
def test_the_check_notices_one_wrong_value(source, error):
    class Faulty(CpuBackend):
        def run(self, call):
            super().run(call)
            if call.source == source and (address := OUTPUTS[source](call)):
                ctypes.c_float.from_address(address).value += error

    with pytest.raises(KernelError, match="bias_act" if source == "channelwise" else source):
        check_backend(Faulty(), CPU, torch.float32)
