"""Chooses each rank's precision and memory layout."""

import torch

from training.jobs.job import Job
from training.jobs.task import Computing
from training.networks.numerics import Numerics

TENSOR_CORES, _TF32 = (7, 0), (8, 0)
_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32", torch.float64: "fp64"}


def weight_dtype(computing: Computing) -> torch.dtype:
    return torch.float64 if computing.precision == "fp64" else torch.float32


def usual_numerics(computing: Computing, capability: tuple[int, int] | None) -> Numerics:
    """For a card of that capability, or for the CPU. Tensor cores and the CPU's convolutions want channels-last."""
    halves = {"auto": torch.float16 if capability else None, "fp16": torch.float16, "bf16": torch.bfloat16}
    if capability:
        half_nhwc, full_nhwc = capability >= TENSOR_CORES, capability >= _TF32 and computing.allow_tf32
    else:
        half_nhwc = full_nhwc = True
    if computing.nhwc is not None:
        half_nhwc, full_nhwc = computing.nhwc, computing.nhwc and full_nhwc
    full_nhwc = full_nhwc and computing.precision != "fp64"
    layouts = (torch.channels_last if nhwc else torch.contiguous_format for nhwc in (half_nhwc, full_nhwc))
    return Numerics(halves.get(computing.precision), *layouts)


def describe_numerics(job: Job, numerics: Numerics) -> str:
    """Of the largest block."""
    dtype, layout = numerics.block_format(job.recipe.num_fp16_res > 0, weight_dtype(job.computing))
    return f"{_NAMES[dtype]} {'NHWC' if layout == torch.channels_last else 'NCHW'}"
