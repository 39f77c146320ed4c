"""Sets up a rank's device, its precision and its kernels."""

from collections.abc import Iterable

import torch

from dnnlib.errors import ReportedError
from gpu_planner.cards import Card
from torch_utils.collectives import Team
from torch_utils.ops.calls import KernelError
from torch_utils.ops.dispatch import disable_kernels, enable_kernels
from training.job import Computing, Job
from training.networks.numerics import Numerics

_CPU = torch.device("cpu")


def open_device(job: Job, rank: int) -> torch.device:
    """Call before anything else touches CUDA: the default device would get a context, on another rank's card."""
    ordinal = job.cuda_ordinal(rank)
    if ordinal is None:
        return _CPU
    torch.cuda.set_device(ordinal)
    _check_card(ordinal, job.cards[ordinal], job.plan.ranks[rank].card if job.plan.simulated else None)
    torch.backends.cudnn.benchmark = not job.computing.nobench
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = job.computing.allow_tf32
    disable_kernels(_CPU)  # the host draws only a few values, which is no reason to need a C++ compiler
    return torch.device("cuda", ordinal)


def _check_card(ordinal: int, card: Card, stand_in: Card | None) -> None:
    properties = torch.cuda.get_device_properties(ordinal)
    if f"GPU-{properties.uuid}" != card.uuid:
        raise ReportedError(f"CUDA gave it GPU-{properties.uuid}, not {card.uuid}.")
    if stand_in:
        torch.cuda.set_per_process_memory_fraction(
            min(1.0, stand_in.memory_mib * 2**20 / properties.total_memory), ordinal
        )


def choose_numerics(computing: Computing, device: torch.device) -> tuple[torch.dtype, Numerics]:
    """The weights' dtype, and how activations are kept."""
    automatic = torch.float16 if device.type == "cuda" else None
    half = {"auto": automatic, "fp16": torch.float16, "bf16": torch.bfloat16}.get(computing.precision)
    half_layout = torch.channels_last if computing.nhwc else torch.contiguous_format
    return torch.float64 if computing.precision == "fp64" else torch.float32, Numerics(half, half_layout)


def agree_on_kernels(job: Job, device: torch.device, dtypes: Iterable[torch.dtype], team: Team) -> str:
    """All ranks use the kernels, or none does. Returns a line for the log."""
    mode, problem = job.computing.kernels, None
    disable_kernels(device)
    if mode == "off":
        return "Kernels: off."
    try:
        enable_kernels(device, dtypes)
    except KernelError as error:
        if mode == "on":
            raise ReportedError(f"--kernels on: {error}") from error
        problem = f"{job.name_rank(team.rank)}: {error}"
    if problem := next(filter(None, team.gather(problem)), None):
        disable_kernels(device)
        return f"Warning: using plain PyTorch, which is slower, as the kernels failed. {problem}"
    return f"Kernels: {'CUDA' if device.type == 'cuda' else 'C++'}, checked against the plain versions."


def take_peak_memory(device: torch.device) -> int:
    """The most bytes that tensors held on the card since the last call."""
    if device.type != "cuda":
        return 0
    peak = torch.cuda.max_memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    return peak
