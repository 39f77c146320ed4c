"""The ways in which an op can run, for tests to go through."""

from contextlib import contextmanager

import pytest
import torch

from tests.support.fake_cuda.twins import emulated_backend
from torch_utils.kernels import dispatch
from torch_utils.kernels.cpu import CpuBackend
from torch_utils.kernels.cuda import CudaBackend

DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
ON_A_CARD = [pytest.param(name, marks=pytest.mark.gpu) for name in ("cuda", "cuda-plain")]
EVERY_WAY = ["plain", "c++", "cuda-on-host", *ON_A_CARD]
KERNELS = ["c++", "cuda-on-host", ON_A_CARD[0]]


@contextmanager
def running(way):
    """Yields the device. No fallback can hide a failure: the backend is used unchecked."""
    device = torch.device("cuda", 0) if way in ("cuda", "cuda-plain") else torch.device("cpu")
    makers = {"c++": CpuBackend, "cuda-on-host": emulated_backend, "cuda": lambda: CudaBackend.on(device)}
    with (
        torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        dispatch.using(makers.get(way, lambda: None)(), device),
    ):
        yield device


def relative_error(found, expected):
    """As a share of the largest expected magnitude."""
    found, expected = (torch.as_tensor(value).detach().cpu().double() for value in (found, expected))
    assert found.shape == expected.shape
    return float((found - expected).abs().max() / expected.abs().max().clamp_min(1e-300))


def rounding(dtype):
    """What one rounding to `dtype` may cost, after a short sum in float32 or better."""
    return {torch.float32: 2e-6, torch.float64: 1e-14}.get(dtype, torch.finfo(dtype).eps)
