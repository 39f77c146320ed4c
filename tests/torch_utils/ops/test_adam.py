import math

import numpy as np
import pytest
import torch

from tests.support.backends import EVERY_WAY, KERNELS, running
from torch_utils.ops.adam import Average, adam_update


@pytest.mark.parametrize("way", KERNELS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_operation_rounds_once_as_in_numpy(way, dtype):
    random = np.random.default_rng(0)
    gradient, weights, moment, average = (
        random.normal(size=(4, 5003)) * 10 ** random.uniform(-22, 3, (4, 5003))
    ).astype(dtype)
    moment = abs(moment)
    with running(way) as device:
        found = [torch.tensor(values, device=device) for values in (gradient, weights, moment, average)]
        adam_update(*found[:3], 0.002, 0.99, 7, Average(found[3], 0.9))

    moment = moment * dtype(0.99) + gradient * gradient * dtype(1 - 0.99)
    weights = weights - gradient / (np.sqrt(moment) * dtype(1 / math.sqrt(1 - 0.99**7)) + dtype(1e-8)) * dtype(0.002)
    average = (average - weights) * dtype(0.9) + weights
    for tensor, expected in zip(found, (gradient, weights, moment, average), strict=True):
        np.testing.assert_array_equal(tensor.cpu().numpy(), expected)


@pytest.mark.parametrize("way", EVERY_WAY)
def test_nan_counts_as_0_and_infinity_as_100000(way):
    with running(way) as device:
        gradient = torch.tensor([math.nan, math.inf, -math.inf, 3e5], device=device)
        weights, moment = torch.zeros(2, 4, device=device)
        adam_update(gradient, weights, moment, 0.5, 0.75, 1, None)
    assert weights.tolist() == pytest.approx([0, -0.5, 0.5, -0.5])
    assert moment.tolist() == pytest.approx([0, 0.25e10, 0.25e10, 2.25e10])
