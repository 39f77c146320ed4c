"""Chooses each rank's precision and memory layout."""

import dataclasses

import torch

from torch_utils.ops.conv import conv2d
from training.footprint import count_first_step
from training.job import Computing, Job
from training.networks.numerics import Numerics
from training.networks.sizes import block_widths, may_use_fp16
from training.timing import Stopwatch

_TENSOR_CORES, _TF32 = (7, 0), (8, 0)
_WORTHWHILE = 1.25  # how much slower 16-bit convolutions must be, to give up their saving of memory
_FITS = 0.6  # of the budget; the rest is for cuDNN's workspaces and the allocator's gaps
_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"}


def weight_dtype(computing: Computing) -> torch.dtype:
    return torch.float64 if computing.precision == "fp64" else torch.float32


def usual_numerics(computing: Computing, capability: tuple[int, int] | None) -> Numerics:
    """For a card of that capability, or for the CPU. Tensor cores and the CPU's convolutions want channels-last."""
    halves = {"auto": torch.float16 if capability else None, "fp16": torch.float16, "bf16": torch.bfloat16}
    if capability:
        half_nhwc, full_nhwc = capability >= _TENSOR_CORES, capability >= _TF32 and computing.allow_tf32
    else:
        half_nhwc = full_nhwc = True
    if computing.nhwc is not None:
        half_nhwc, full_nhwc = computing.nhwc, computing.nhwc and full_nhwc
    full_nhwc = full_nhwc and computing.precision != "fp64"
    layouts = (torch.channels_last if nhwc else torch.contiguous_format for nhwc in (half_nhwc, full_nhwc))
    return Numerics(halves.get(computing.precision), *layouts)


def tune_numerics(job: Job, rank: int, device: torch.device, capability: tuple[int, int], budget: int) -> Numerics:
    """Without tensor cores 16 bits save memory, but may cost time. So `auto` times both, if both fit `budget` bytes."""
    usual, micro_batch = usual_numerics(job.computing, capability), job.plan.ranks[rank].micro_batch
    if job.computing.precision != "auto" or capability >= _TENSOR_CORES or not job.recipe.num_fp16_res:
        return usual
    full, dataset = dataclasses.replace(usual, half=None), job.dataset
    one_bundle = dataclasses.replace(job.recipe, batch=max(micro_batch, min(job.recipe.group, job.recipe.batch)))
    counts = count_first_step(one_bundle, (dataset.channels, dataset.resolution), dataset.labels, micro_batch, full)
    if counts.peak_bytes > _FITS * budget:
        return usual
    half_time, full_time = (_time_convolutions(job, micro_batch, device, numerics) for numerics in (usual, full))
    return full if half_time > _WORTHWHILE * full_time else usual


def describe_numerics(job: Job, numerics: Numerics) -> str:
    """Of the largest block."""
    dtype, layout = numerics.block_format(job.recipe.num_fp16_res > 0, weight_dtype(job.computing))
    return f"{_NAMES[dtype]} {'NHWC' if layout == torch.channels_last else 'NCHW'}"


def _time_convolutions(job: Job, samples: int, device: torch.device, numerics: Numerics) -> float:
    """One of each block that may use 16 bits, forward and backward. The first round lets cuDNN tune them."""
    recipe, resolution, stopwatch = job.recipe, job.dataset.resolution, Stopwatch(device)
    format, rounds = numerics.block_format(True, torch.float32), []
    for _ in range(4):
        for side, width in block_widths(resolution, recipe.channel_base, recipe.channel_max).items():
            if may_use_fp16(side, resolution, recipe.num_fp16_res):
                shapes = (samples, width, side, side), (width, width, 3, 3)
                x, weight = (format.convert(torch.zeros(shape, device=device)).requires_grad_() for shape in shapes)
                with stopwatch.timing(f"b{side}"):
                    torch.autograd.grad(conv2d(x, weight, padding=1), (x, weight), x.detach())
        rounds.append(sum(stopwatch.take_milliseconds().values()))
    return min(rounds[1:])
