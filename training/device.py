"""Sets up a rank's device, its memory budget and its kernels."""

from collections.abc import Iterable

import torch

from dnnlib.errors import ReportedError
from torch_utils.collectives import Team
from torch_utils.ops.calls import KernelError
from torch_utils.ops.dispatch import disable_kernels, enable_kernels
from training.job import Job

_CPU = torch.device("cpu")
_HEADROOM_BYTES = 384 * 2**20  # for the code that CUDA loads on first use, and NCCL's buffers


def open_device(job: Job, rank: int) -> torch.device:
    """Call before anything else touches CUDA: the default device would get a context, on another rank's card."""
    ordinal = job.cuda_ordinal(rank)
    if ordinal is None:
        return _CPU
    torch.cuda.set_device(ordinal)
    given = f"GPU-{torch.cuda.get_device_properties(ordinal).uuid}"
    if given != job.cards[ordinal].uuid:
        raise ReportedError(f"CUDA gave it {given}, not {job.cards[ordinal].uuid}.")
    torch.backends.cudnn.benchmark = not job.computing.nobench
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = job.computing.allow_tf32
    disable_kernels(_CPU)  # the host draws only a few values, which is no reason to need a C++ compiler
    return torch.device("cuda", ordinal)


def limit_memory(job: Job, rank: int, device: torch.device, held_back: int = 0) -> int:
    """Returns the bytes that torch may take on the card. Past them cuDNN settles for a smaller workspace."""
    free, total = torch.cuda.mem_get_info(device)
    budget = max(free - _HEADROOM_BYTES - held_back, free // 2) + torch.cuda.memory_reserved(device)
    if job.plan.simulated and (stand_in := job.plan.ranks[rank].card):
        budget = min(budget, stand_in.memory_mib * 2**20)
    torch.cuda.set_per_process_memory_fraction(min(1.0, budget / total), device)
    return budget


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
