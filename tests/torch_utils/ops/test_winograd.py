"""Winograd's convolutions against the library's in float64, and the choice between them."""

import time

import pytest
import torch
from torch.nn import functional as F

from dnnlib.files import Memo
from tests.support.backends import KERNELS, relative_error, running
from torch_utils.ops import winograd
from torch_utils.ops.conv import conv2d
from torch_utils.ops.conv_choice import Problem, TimedChoice, choosing
from torch_utils.ops.winograd import Geometry

NCHW, NHWC = torch.contiguous_format, torch.channels_last
CPU = torch.device("cpu")
KINDS = {
    "same": {"padding": 1},
    "down": {"stride": 2},
    "up": {"stride": 2, "transposed": True},
}


def reference(x, weight, transposed=False, **settings):
    return (F.conv_transpose2d if transposed else F.conv2d)(x, weight, **settings)


def passes(convolve, kind, shape, outputs, device=CPU, dtype=torch.float64, layout=NCHW, stored=torch.float32):
    """The result, both gradients, and both gradients of a penalty on the first, as R1 has."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        values = torch.randn(shape, generator=generator).to(stored)
        return values.to(device, dtype, memory_format=layout).requires_grad_()

    channels = (shape[1], outputs) if kind == "up" else (outputs, shape[1])
    x, weight = normal(*shape), normal(*channels, 3, 3)
    y = convolve(x, weight, **KINDS[kind])
    grad_y = normal(*y.shape)
    (grad_weight,) = torch.autograd.grad(y, weight, grad_y, retain_graph=True)
    (grad_x,) = torch.autograd.grad(y, x, grad_y, create_graph=True)
    return y, grad_x, grad_weight, *torch.autograd.grad(grad_x, [weight, grad_y], normal(*shape))


def by_winograd(way, kind, shape, outputs, **settings):
    problems = []
    with running(way) as device, choosing(lambda problem, *_: not problems.append(problem), device):
        results = passes(conv2d, kind, shape, outputs, device, **settings)
    assert {problem.for_weights for problem in problems} == {False, True}
    return results


@pytest.mark.parametrize("way", KERNELS)
@pytest.mark.parametrize("layout", [NCHW, NHWC], ids=["NCHW", "NHWC"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_pass_is_the_librarys_for_any_size_and_any_chunks(way, kind, layout, monkeypatch):
    for shape, chunk_bytes in (((1, 1, 3, 4), 1 << 20), ((2, 11, 17, 14), 1 << 20), ((3, 19, 16, 32), 70_000)):
        monkeypatch.setattr(winograd, "_CPU_CHUNK_BYTES", chunk_bytes)
        monkeypatch.setattr(winograd, "_CARD_CHUNK_BYTES", chunk_bytes)
        found = by_winograd(way, kind, shape, 9, layout=layout)
        for result, expected in zip(found, passes(reference, kind, shape, 9), strict=True):
            assert relative_error(result, expected) < 1e-13
        assert found[0].is_contiguous(memory_format=layout) or shape[1] == 1


@pytest.mark.parametrize("way", ["c++", KERNELS[-1]])
@pytest.mark.parametrize("kind", KINDS)
def test_float32_is_within_1e_5_and_float16_rounds_only_once(way, kind):
    shape = (2, 512, 17, 17)
    expected = passes(reference, kind, shape, 64, stored=torch.float16)
    for dtype, layout, limit in ((torch.float32, NHWC, 1e-5), (torch.float16, NCHW, 2**-11 + 1e-5)):
        found = by_winograd(way, kind, shape, 64, dtype=dtype, layout=layout, stored=torch.float16)
        assert max(map(relative_error, found, expected)) < limit


class Ways:
    """Two ways that take the given seconds on a clock of their own."""

    def __init__(self, monkeypatch, library, own):
        self.now = 0
        self.library, self.own = self._taking(library), self._taking(own)
        monkeypatch.setattr(time, "perf_counter", lambda: self.now)

    def _taking(self, seconds):
        def run():
            if seconds is None:
                raise torch.OutOfMemoryError("CUDA out of memory")
            self.now += seconds

        return run


PROBLEM = Problem(Geometry.Same, False, False, 4, 64, 64, (32, 32), torch.float16, False)


@pytest.mark.parametrize(("own", "wins"), [(0.5, True), (0.99, False), (2, False)])
def test_the_faster_way_is_chosen_and_a_later_process_does_not_time_again(monkeypatch, tmp_path, own, wins):
    ways = Ways(monkeypatch, 1, own)
    assert TimedChoice(CPU, Memo("choices", tmp_path))(PROBLEM, ways.library, ways.own) == wins
    assert TimedChoice(CPU, Memo("choices", tmp_path))(PROBLEM, None, None) == wins


def test_a_lack_of_memory_means_the_library_for_this_process_only(monkeypatch, tmp_path):
    for own, wins in ((None, False), (0.5, True)):
        ways = Ways(monkeypatch, 1, own)
        assert TimedChoice(CPU, Memo("choices", tmp_path))(PROBLEM, ways.library, ways.own) == wins
