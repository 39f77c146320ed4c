"""The ops that are made of channelwise rules, against their definitions in double."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from tests.support.backends import DTYPES, EVERY_WAY, KERNELS, relative_error, rounding, running
from torch_utils.kernels.calls import KernelError, real_dtype
from torch_utils.ops.activation import Activation
from torch_utils.ops.bias_act import bias_act
from torch_utils.ops.conv import modulated_conv2d
from torch_utils.ops.modulate import modulate
from torch_utils.ops.project import project
from torch_utils.ops.styled_act import styled_act
from torch_utils.ops.upfirdn2d import branch_off

NCHW, NHWC = torch.contiguous_format, torch.channels_last
LEAKY, TAPS = Activation(0.2, 2.0, 3.0), (0.25, 0.75, 0.75, 0.25)
SHAPES = st.tuples(st.integers(1, 3), st.sampled_from([1, 3, 8, 20, 132]), st.integers(2, 9), st.integers(2, 9))


def leaky(x):
    return (torch.maximum(x, 0.2 * x) * 2).clamp(-3, 3)


def blurred(x):
    taps = torch.tensor(TAPS).to(x)
    return F.conv2d(x, torch.outer(taps, taps).expand(x.shape[1], 1, 4, 4), padding=1, groups=x.shape[1])


def styled(z, factors, noise):
    scale, strength, bias = factors[:, :, :, None, None]
    return leaky(scale * z + strength * noise + bias)


def eighths(*shape):
    return torch.randint(-12, 13, shape) / 8


def cases(n, c, h, w):
    """Each op with its definition, its stored inputs, and its others. Even in 16 bits, no result rounds to a kink."""
    x, other = eighths(n, c, h, w), eighths(n, c, h, w)
    factors = torch.stack([torch.randint(1, 3, (n, c)), torch.randint(-1, 2, (n, c)), eighths(n, c) + 2**-6])
    noise, plane = eighths(n, 1, h, w), eighths(h - 1, w - 1)
    return {
        "styled": (
            lambda z, f: [styled_act(z, f, noise.to(f), LEAKY)],
            lambda z, f: [styled(z, f, noise)],
            [x],
            [factors],
        ),
        "styled, blurred": (
            lambda z, f: [styled_act(z, f, plane.to(f), LEAKY, blur=TAPS)],
            lambda z, f: [styled(blurred(z), f, plane)],
            [x.sign() / 2],
            [factors],
        ),
        "styled, no noise": (
            lambda z, f: [styled_act(z * 1, f, None, LEAKY, overwrite=True)],
            lambda z, f: [styled(z, f, 0)],
            [x],
            [factors],
        ),
        "residual": (
            lambda x, r, b: [bias_act(x * 1, b, LEAKY, r, overwrite=True)],
            lambda x, r, b: [leaky(x + b[:, None, None]) + r],
            [x, other],
            [eighths(c) + 2**-6],
        ),
        "modulate": (lambda x, s: [modulate(x, s)], lambda x, s: [x * s[:, :, None, None]], [x], [eighths(c, n).T]),
        "project": (project, lambda x, m: [x, torch.einsum("nchw,knc->nkhw", x, m)], [x], [eighths(1 + c % 4, n, c)]),
        "branch": (
            lambda x: branch_off(x, TAPS, down=2, pad=(1, 1)),
            lambda x: [x, blurred(x)[:, :, ::2, ::2]],
            [x],
            [],
        ),
    }


@pytest.mark.parametrize("way", KERNELS)
@pytest.mark.parametrize("dtype", DTYPES)
@settings(max_examples=8)
@given(shape=SHAPES, layout=st.sampled_from([NCHW, NHWC]))
@example(shape=(2, 2, 96, 100), layout=NCHW)  # these take several chunks
@example(shape=(1, 3, 47, 49), layout=NCHW)
@example(shape=(2, 12, 30, 31), layout=NHWC)
def test_values_and_gradients_match_the_definition(way, dtype, shape, layout):
    torch.manual_seed(0)
    for name, (op, definition, stored, others) in cases(*shape).items():
        exact = [x.double().requires_grad_() for x in (*stored, *others)]
        expected = definition(*exact)
        weights = [torch.randint(1, 9, y.shape) / 8 for y in expected]
        expected += torch.autograd.grad(expected, exact, [w.double() for w in weights])
        with running(way) as device:
            inputs = [x.to(device, dtype, copy=True, memory_format=layout).requires_grad_() for x in stored]
            inputs += [x.to(device, real_dtype(dtype), copy=True).requires_grad_() for x in others]
            found = list(op(*inputs))
            found += torch.autograd.grad(found, inputs, [w.to(y) for w, y in zip(weights, found, strict=True)])
        assert found[0].dtype == dtype and found[0].is_contiguous(memory_format=layout), name
        for place, (value, right) in enumerate(zip(found, expected, strict=True)):
            assert relative_error(value, right) <= 2 * rounding(dtype), (name, place)


@pytest.mark.parametrize("way", KERNELS)
@pytest.mark.parametrize(("shape", "layout"), [((2, 3, 3, 5), NCHW), ((2, 2, 4, 4), NCHW), ((2, 4, 3, 3), NHWC)])
def test_second_derivatives_match_the_definition(way, shape, layout):
    torch.manual_seed(1)

    def curvature(function, inputs):
        first = torch.autograd.grad(sum(y.sin().sum() for y in function(*inputs)), inputs, create_graph=True)
        return torch.autograd.grad(sum(gradient.cos().sum() for gradient in first), inputs)

    for name, (op, definition, stored, others) in cases(*shape).items():
        expected = curvature(definition, [x.double().requires_grad_() for x in (*stored, *others)])
        with running(way) as device:
            inputs = [x.to(device, torch.float64, memory_format=layout) for x in stored]
            inputs += [x.to(device, torch.float64) for x in others]
            found = curvature(op, [x.requires_grad_() for x in inputs])
        for value, right in zip(found, expected, strict=True):
            assert relative_error(value, right) < 1e-12, name


@pytest.mark.parametrize("way", EVERY_WAY)
@pytest.mark.parametrize("options", [{"padding": 1}, {"stride": 2, "transposed": True}])
def test_the_modulated_convolution_matches_finite_differences(way, options):
    torch.manual_seed(2)
    with running(way) as device:
        shapes = [2, 2, 3, 4], [2, 2], [2, 2, 3, 3]
        inputs = [torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in shapes]
        for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
            assert check(lambda *a: modulated_conv2d(*a, **options).square(), inputs, fast_mode=True, nondet_tol=1e-12)


@pytest.mark.parametrize("way", EVERY_WAY)
def test_noise_that_is_being_optimised_gets_its_gradient(way):
    with running(way) as device:
        noise = torch.zeros(2, 2, device=device, requires_grad=True)
        factors = torch.tensor([1.0, 3.0, 0.5], device=device).view(3, 1, 1).expand(3, 2, 5)
        styled_act(torch.zeros(2, 5, 2, 2, device=device), factors, noise, Activation()).sum().backward()
    assert noise.grad.tolist() == [[30, 30], [30, 30]]


@pytest.mark.parametrize("layout", [NCHW, NHWC])
def test_threads_do_not_change_the_sums(layout):
    z, results = torch.randn(3, 8, 130, 130).contiguous(memory_format=layout), []
    factors = (torch.rand(3, 3, 8) + 1).requires_grad_()
    with running("c++"):
        for threads in (3, 1):
            torch.set_num_threads(threads)
            results += torch.autograd.grad(styled_act(z, factors, None, LEAKY), factors, z)
    assert torch.equal(*results)


def test_factors_or_noise_of_the_wrong_shape_are_refused():
    for factors, noise in ((torch.ones(3, 2, 4), None), (torch.ones(3, 2, 5), torch.ones(3, 3))):
        with pytest.raises(ValueError, match="do not fit"):
            styled_act(torch.zeros(2, 5, 2, 2), factors, noise, LEAKY)


@pytest.mark.parametrize("way", KERNELS)
def test_a_tensor_past_32_bit_indices_is_refused(way):
    with running(way) as device, pytest.raises(KernelError, match="past the kernels' limit"):
        one = torch.ones(1, device=device)
        styled_act(one.expand(8, 64, 2048, 2048), one.expand(3, 8, 64), None, LEAKY)


@pytest.mark.parametrize("way", EVERY_WAY)
@pytest.mark.parametrize("colours", [3, 4])
def test_the_gradient_of_the_mixtures_may_pass_the_range_of_16_bits(way, colours):
    with running(way) as device:
        x = torch.full((1, 8, 64, 64), 32, dtype=torch.float16, device=device)
        mixtures = torch.zeros(colours, 1, 8, device=device, requires_grad=True)
        project(x, mixtures)[1].sum().backward()
        assert (mixtures.grad == 32 * 64 * 64).all()


@pytest.mark.parametrize("way", EVERY_WAY)
def test_so_may_every_other_gradient_that_is_summed_over_the_pixels(way):
    with running(way) as device:
        x = torch.ones(1, 8, 64, 64, dtype=torch.float16, device=device)
        styles, bias, factors = (torch.ones(s, device=device, requires_grad=True) for s in [(1, 8), (8,), (3, 1, 8)])
        identity = torch.eye(8, dtype=x.dtype, device=device)[:, :, None, None]
        outputs = (
            modulated_conv2d(x, styles, identity),
            bias_act(x, bias, Activation()),
            styled_act(x, factors, torch.ones(64, 64, device=device), Activation()),
        )
        torch.autograd.backward(outputs, [torch.full_like(x, 32)] * 3)
        assert [each.grad.unique().tolist() for each in (styles, bias, factors)] == [[32 * 64 * 64]] * 3
