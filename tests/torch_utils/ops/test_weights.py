import pytest
import torch

from tests.support.backends import DTYPES, EVERY_WAY, KERNELS, relative_error, rounding, running
from torch_utils.kernels.calls import real_dtype
from torch_utils.ops.weights import Form, ready_weights

NCHW, NHWC = torch.contiguous_format, torch.channels_last


@pytest.mark.parametrize("way", EVERY_WAY)
@pytest.mark.parametrize("dtype", DTYPES)
def test_more_layers_than_one_launch_takes_match_the_definition(way, dtype):
    torch.manual_seed(0)
    real, places = real_dtype(dtype), range(40)
    forms = [Form(dtype if n > 3 else real, [NCHW, NHWC][n % 2], 0.1 + n, n % 3 == 0, n % 5 == 0) for n in places]
    stored = [torch.randn(1 + n % 4, 1 + n % 7, *[[3, 3, 1][n % 3]] * 2) for n in places]
    with running(way) as device:
        weights = [weight.to(device, real, copy=True).requires_grad_() for weight in stored]
        ready, scales, squares = ready_weights(weights, forms, squares=True)
        grad_ready = [(torch.randint(1, 9, weight.shape) / 8).to(weight) for weight in ready]
        torch.autograd.backward([*ready[1:], squares], [*grad_ready[1:], torch.full_like(squares, 0.5)])

    for n, (weight, form) in enumerate(zip(map(torch.Tensor.double, stored), forms, strict=True)):
        outputs, inputs = weight.shape[:2]
        scale = form.gain / (weight.abs().amax((1, 2, 3)) if form.normalise else torch.ones(outputs).double())
        axes = (0, 1) if form.transposed else (0, 0)
        assert ready[n].dtype == form.dtype and ready[n].is_contiguous(memory_format=form.layout)
        assert relative_error(ready[n].transpose(*axes), weight * scale[:, None, None, None]) <= rounding(form.dtype)
        assert relative_error(scales[n], torch.cat([scale, torch.ones(7 - outputs)])) <= rounding(real)
        padded = torch.nn.functional.pad(weight.square().sum((2, 3)), (0, 7 - inputs, 0, 7 - outputs))
        assert relative_error(squares[n], padded) <= rounding(real)
        through_ready = grad_ready[n].cpu().double().transpose(*axes) * scale[:, None, None, None] if n else 0
        assert relative_error(weights[n].grad, weight + through_ready) <= rounding(real)


@pytest.mark.parametrize("way", KERNELS)
@pytest.mark.parametrize("size", [1, 3, 5])
def test_layers_of_several_tiles_come_out_as_in_plain_pytorch_in_every_layout(way, size):
    forms = [Form(torch.float64, layout, 0.3, True, transposed) for layout in (NCHW, NHWC) for transposed in (0, 1)]

    def results(way):
        torch.manual_seed(0)
        with running(way) as device:
            weights = [torch.randn(35, 83, size, size).to(device, torch.float64).requires_grad_() for _ in forms]
            ready, scales, squares = ready_weights(weights, forms, squares=True)
            seeds = [torch.empty_like(part).copy_(torch.randn(part.shape)) for part in (*ready, squares)]
            return [*ready, scales, squares, *torch.autograd.grad([*ready, squares], weights, seeds)]

    for found, expected in zip(results(way), results("plain"), strict=True):
        assert relative_error(found, expected) <= rounding(torch.float64)


@pytest.mark.parametrize("way", EVERY_WAY)
def test_a_frozen_layer_asks_for_no_gradient_and_a_zero_filter_stays_zero(way):
    with running(way) as device:
        weights = [torch.zeros(2, 2, 3, 3, device=device, requires_grad=trained) for trained in (False, True)]
        frozen, trained = ready_weights(weights, [Form(torch.float16, NCHW, normalise=True)] * 2).weights
    assert (frozen.requires_grad, trained.requires_grad) == (False, True) and not trained.any()
