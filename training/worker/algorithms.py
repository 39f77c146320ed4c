"""Keeps a lack of memory from changing cuDNN's algorithms, and with them the bits of a run that must repeat."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

from dnnlib.errors import InputError
from training.config.run_config import ComputeSettings

_T = TypeVar("_T")


@contextmanager
def refusing_lesser_methods(device: torch.device, compute: ComputeSettings) -> Iterator[None]:
    """Under --invariant, raises after the block if torch has run out of memory in it and has carried on.

    When cuDNN's workspace cannot be allocated, torch silently takes the next algorithm, which rounds differently.
    """
    is_watched = compute.invariant and device.type == "cuda"
    if is_watched and (allocator := torch.cuda.get_allocator_backend()) != "native":
        raise InputError(f"--invariant needs torch's own allocator. Remove {allocator} from PYTORCH_CUDA_ALLOC_CONF.")

    def refusals() -> int:
        return torch.cuda.memory_stats_as_nested_dict(device).get("num_ooms", 0) if is_watched else 0

    before = refusals()
    yield
    if refusals() > before:
        raise torch.OutOfMemoryError("CUDA out of memory. --invariant cannot go on, as torch may have changed methods.")


def apart_from_training(device: torch.device, compute: ComputeSettings, work: Callable[[], _T]) -> _T:
    """Does other work on a deterministic run's card, such as a metric, without changing how later steps round.

    Torch remembers the lesser algorithm that it has taken for a shape, and G_ema has the shapes of G. But it remembers
    that for each thread, so the work gets a thread of its own.
    """
    if not compute.deterministic or device.type != "cuda":
        return work()
    with ThreadPoolExecutor(1, initializer=torch.cuda.set_device, initargs=(device,)) as thread:
        return thread.submit(work).result()
