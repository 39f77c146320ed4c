import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from torch_utils.ops.conv import conv2d, input_gradients_only


@pytest.mark.parametrize(
    ("stride", "padding", "transposed", "side"), [(1, 1, False, 4), (2, 0, False, 5), (2, 0, False, 6), (2, 0, True, 3)]
)
def test_convolution_matches_torchs_and_is_twice_differentiable(stride, padding, transposed, side):
    torch.manual_seed(0)
    x = torch.randn(2, 2, side, side, dtype=torch.float64, requires_grad=True)
    weight = torch.randn((2, 3, 3, 3) if transposed else (3, 2, 3, 3), dtype=torch.float64, requires_grad=True)

    def ours(x, weight):
        return conv2d(x, weight, stride=stride, padding=padding, transposed=transposed)

    torchs = F.conv_transpose2d if transposed else F.conv2d
    torch.testing.assert_close(ours(x, weight), torchs(x, weight, stride=stride, padding=padding))
    assert torch.autograd.gradcheck(ours, (x, weight), fast_mode=True)
    assert torch.autograd.gradgradcheck(ours, (x, weight), fast_mode=True)


def test_a_gradient_penalty_takes_one_weight_gradient_and_no_large_kernel():
    kernels, weight_gradients = [], []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.convolution.default:
                kernels.append(args[1].shape[2:])
            if func is torch.ops.aten.convolution_backward.default and args[-1][1]:
                weight_gradients.append(args[2].shape)
            return func(*args, **(kwargs or {}))

    x, weight = torch.randn(1, 2, 9, 9, requires_grad=True), torch.randn(2, 2, 3, 3, requires_grad=True)
    with Watch():
        with input_gradients_only():
            (grad_x,) = torch.autograd.grad(conv2d(x, weight).sum(), x, create_graph=True)
        grad_x.square().sum().backward()
    assert set(kernels) == {(3, 3)} and weight_gradients == [weight.shape]
