"""Runs under AddressSanitizer, in a process of its own: `python -m tests.support.sanitized WAY`."""

import itertools
import sys

import torch

from tests.support import standins
from torch_utils.ops import dispatch
from torch_utils.ops.bias_act import Activation, BiasActCall, bias_act
from torch_utils.ops.calls import SCALAR_NAMES
from torch_utils.ops.cpu_backend import CpuBackend
from torch_utils.ops.selfcheck import check_backend
from torch_utils.ops.upfirdn2d import GEOMETRIES, upfirdn2d

CPU = torch.device("cpu")


def edges():
    """The smallest images, the widest paddings, crops, and addresses off the 16-byte grid."""
    for (up, down, taps), (side, pad), layout in itertools.product(
        GEOMETRIES,
        [(1, (11, 11)), (2, (0, 12)), (17, (-3, 1)), (16, (13, -2))],
        [torch.contiguous_format, torch.channels_last],
    ):
        x = torch.ones(1, 3, side, side + 1).contiguous(memory_format=layout).requires_grad_()
        upfirdn2d(x, (0.5,) * taps, up=up, down=down, pad=pad).sum().backward()
    bias_act(torch.ones(65)[1:].view(1, 8, 8), torch.ones(8), Activation())


def overrun(backend):
    """A call that claims one element too many, to show that the sanitizer is watching."""
    x, out = torch.ones(1, 1, 101), torch.empty(100)
    backend.run(
        BiasActCall(torch.float32, x=x, out=out, size=101, channels=1, inner=101, slope=1.0, gain=1.0, clamp=9.0)
    )


if __name__ == "__main__":
    backend = CpuBackend() if sys.argv[1] == "c++" else standins.emulated_backend(standins.SANITIZE)
    for dtype in SCALAR_NAMES:
        check_backend(backend, CPU, dtype)
    with dispatch.using(backend, CPU):
        edges()
    print("clean", flush=True)
    overrun(backend)
