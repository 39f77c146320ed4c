"""Checks the kernels on this rank's card against the plain versions. It needs no other rank."""

import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor

from torch_utils.kernels.calls import KernelError
from torch_utils.kernels.dispatch import using
from torch_utils.ops.enabling import enable_kernels
from training.networks.generator import Generator
from training.networks.numerics import Numerics, device_numerics, weight_dtype
from training.selftest.findings import Finding, failed, unchecked, within
from training.selftest.subject import RankUnderTest, difference, dtype_name, half_the_digits


def check_kernels(subject: RankUnderTest) -> Iterator[Finding]:
    """Checks each op by itself, as before training, and then, as those tensors are small, a full-size image."""
    compute = subject.rank.compute
    device = subject.device
    if compute.kernels == "off":
        yield unchecked("--kernels off")
        return
    full = weight_dtype(compute)
    numerics = device_numerics(compute, device)
    G = subject.networks().G.to(device, full)
    for half in (None, numerics.half) if numerics.half else (None,):
        dtype = half or full
        how = dataclasses.replace(numerics, half=half)
        what = f"rank {subject.rank.number}, {'CUDA' if device.type == 'cuda' else 'C++'}, {dtype_name(dtype)}"
        try:
            enable_kernels(device, [dtype])
        except KernelError as error:
            yield failed(what, str(error))
            continue
        with using(None, device):
            expected = _draw(G, how)
        yield within(what, difference(_draw(G, how), expected), half_the_digits(dtype, compute, device))
    if device.type != "cuda":
        yield unchecked("the CUDA kernels need a card")


@torch.no_grad()
def _draw(G: Generator, numerics: Numerics) -> Tensor:
    inputs = torch.randn(1, G.z_dim + G.c_dim, generator=torch.Generator().manual_seed(0)).to(G.mapping.w_avg)
    ws = G.mapping(*inputs.split([G.z_dim, G.c_dim], dim=1))
    return G.synthesis.draw(ws, lambda layer, _: layer.noise_const, numerics)
