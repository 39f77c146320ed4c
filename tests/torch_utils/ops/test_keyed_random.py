import pytest
import torch

from tests.support.backends import DTYPES, EVERY_WAY, KERNELS, relative_error, rounding, running
from torch_utils.kernels.calls import KernelError
from torch_utils.ops.keyed_random import Key, keyed_random

KEY = Key(seed=2**40 + 5, step=3, stream=0xF0000001)


def draw(samples, columns, key=KEY, dtype=torch.float32, normal=False, device="cpu"):
    return keyed_random(key, torch.tensor(samples, device=device), columns, dtype, normal=normal).cpu()


def philox(counter, key):
    for _ in range(10):
        (high0, low0), (high1, low1) = divmod(counter[0] * 0xD2511F53, 2**32), divmod(counter[2] * 0xCD9E8D57, 2**32)
        counter = high1 ^ counter[1] ^ key[0], low1, high0 ^ counter[3] ^ key[1], low0
        key = (key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32
    return counter


def test_the_oracle_gives_random123s_known_answers():
    assert philox((0, 0, 0, 0), (0, 0)) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    digits = (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344), (0xA4093822, 0x299F31D0)
    assert philox(*digits) == (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1)


@pytest.mark.parametrize("way", EVERY_WAY)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_uniform_values_are_exactly_philox(way, dtype):
    samples = [7, 0, 65535]
    words = [[w for quad in range(20) for w in philox((quad, s, KEY.step, KEY.stream), (5, 256))][:77] for s in samples]
    with running(way) as device:
        assert draw(samples, 77, dtype=dtype, device=device).tolist() == [
            [(w // 512 + 0.5) / 2**23 for w in row] for row in words
        ]


@pytest.mark.parametrize("way", EVERY_WAY)
@pytest.mark.parametrize("dtype", DTYPES)
def test_normal_values_are_the_same_everywhere_up_to_rounding(way, dtype):
    with running("plain"):
        expected = draw([1, 2, 9], 1001, dtype=torch.float64, normal=True)
    with running(way) as device:
        assert relative_error(draw([1, 2, 9], 1001, dtype=dtype, normal=True, device=device), expected) <= rounding(
            dtype
        )


def test_a_sample_draws_the_same_in_any_company():
    assert torch.equal(draw([3, 4, 5], 100, normal=True)[[2, 0], :9], draw([5, 3], 9, normal=True))


def test_normal_values_are_standard_and_independent():
    keys = [KEY, KEY._replace(seed=5), KEY._replace(step=4), KEY._replace(stream=1)]
    values = torch.cat([draw([0, 1], 200_000, key, torch.float64, normal=True) for key in keys])
    steps = torch.linspace(-3, 3, 13, dtype=torch.float64)
    assert ((values.flatten()[:, None] < steps).double().mean(0) - torch.special.ndtr(steps)).abs().max() < 0.002
    neighbours = torch.cat([values[:, 0::2], values[:, 1::2]])
    assert (torch.corrcoef(neighbours) - torch.eye(16)).abs().max() < 0.015


@pytest.mark.parametrize("way", KERNELS)
def test_an_output_past_32_bit_indices_is_refused(way):
    with running(way) as device, pytest.raises(KernelError, match="past the kernels' limit"):
        draw([0, 1], 2**30, device=device)
