import math

import pytest
import torch

from tests.support.backends import DTYPES, EVERY_WAY, KERNELS, relative_error, rounding, running
from torch_utils.kernels.calls import KernelError
from torch_utils.ops.activation import Activation
from torch_utils.ops.bias_act import bias_act

LEAKY = Activation(0.2, math.sqrt(2), 1.5)
LAYOUTS = {
    "matrix": lambda x: x[:, :, 0, 0].contiguous(),
    "nchw": lambda x: x,
    "odd": lambda x: x[:, :3, :5, :7].contiguous(),
    "nhwc": lambda x: x.contiguous(memory_format=torch.channels_last),
    "strided": lambda x: x[:, ::2, :, 1::3],
    "unaligned": lambda x: x.flatten()[1:129].view(2, 8, 8),
}


@pytest.mark.parametrize("way", KERNELS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_values_and_gradients_match_the_definition_in_every_layout(way, dtype):
    torch.manual_seed(0)
    with running(way) as device:
        for name, arrange in LAYOUTS.items():
            x = arrange((torch.randint(-40, 40, (3, 16, 12, 20)) / 16).to(device, dtype)).requires_grad_()
            bias = (torch.randint(-8, 8, x.shape[1:2]) / 16 + 1 / 32).to(device).requires_grad_()
            grad_y = torch.randn(x.shape).to(device, dtype)
            y = bias_act(x, bias, LEAKY)
            grad_x, grad_bias = torch.autograd.grad(y, (x, bias), grad_y)

            exact = x.detach().double().requires_grad_()
            total = (exact.movedim(1, -1) + bias.double()).movedim(-1, 1)
            expected = (torch.maximum(total, 0.2 * total) * math.sqrt(2)).clamp(-1.5, 1.5)
            expected_by_x, expected_by_bias = torch.autograd.grad(expected, (exact, bias), grad_y.double())
            assert y.dtype == dtype
            assert relative_error(y, expected) <= rounding(dtype), name
            assert relative_error(grad_x, expected_by_x) <= rounding(dtype), name
            assert relative_error(grad_bias, expected_by_bias) <= max(2 * rounding(dtype), 1e-6), name


@pytest.mark.parametrize("way", EVERY_WAY)
def test_first_and_second_derivatives_match_finite_differences(way):
    torch.manual_seed(1)
    with running(way) as device:
        inputs = [
            torch.randn(shape, dtype=torch.float64, device=device, requires_grad=True) for shape in ([2, 3, 2, 2], [3])
        ]
        assert torch.autograd.gradcheck(lambda x, bias: bias_act(x, bias, LEAKY), inputs)
        assert torch.autograd.gradgradcheck(lambda x, bias: bias_act(x, bias, LEAKY).square(), inputs)


@pytest.mark.parametrize("way", EVERY_WAY)
@pytest.mark.parametrize("dtype", DTYPES)
def test_a_clamp_that_16_bits_cannot_hold_still_stops_the_gradient(way, dtype):
    with running(way) as device:
        x = torch.tensor([[1000.0, -5000.0, 1.0]], dtype=dtype, device=device, requires_grad=True)
        bias_act(x, None, Activation(0.2, 1.0, 256 * math.sqrt(0.5))).sum().backward()
    assert x.grad.tolist() == [[0, 0, 1]]


@pytest.mark.parametrize("way", KERNELS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("gain", [1.0, 1.5, 0.3])
def test_every_16_bit_value_is_read_and_rounded_as_torch_does(way, dtype, gain):
    with running(way) as device:
        x = torch.arange(-32768, 32768).to(device, torch.int16).view(dtype)[None]
        y = bias_act(x, None, Activation(gain=gain))
    torch.testing.assert_close(y, (x.float() * gain).to(dtype), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("way", EVERY_WAY)
def test_the_clamp_keeps_a_nan(way):
    with running(way) as device:
        assert bias_act(torch.full((1, 1), math.nan, device=device), None, LEAKY).isnan().all()


@pytest.mark.parametrize("way", KERNELS)
def test_a_tensor_past_32_bit_indices_is_refused_before_any_allocation(way):
    with running(way) as device, pytest.raises(KernelError, match=r"2,147,483,648 elements.*--batch-gpu"):
        bias_act(torch.zeros(1, device=device).expand(2**15, 2**16), None, LEAKY)


def test_a_bias_of_the_wrong_length_is_refused():
    with pytest.raises(ValueError, match="does not fit"):
        bias_act(torch.zeros(2, 3), torch.zeros(2), LEAKY)
