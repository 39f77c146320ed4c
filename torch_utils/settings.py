"""Restores the process-wide settings of torch that a rank changes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
import torch.utils.deterministic

from torch_utils.kernels.dispatch import restoring_choices
from torch_utils.ops.conv_choice import restoring_choosers


@contextmanager
def restoring_settings() -> Iterator[None]:
    switches = (
        (torch.backends.cudnn, "benchmark"),
        (torch.backends.cudnn, "allow_tf32"),
        (torch.backends.cuda.matmul, "allow_tf32"),
        (torch.utils.deterministic, "fill_uninitialized_memory"),
    )
    with ExitStack() as undo, restoring_choices(), restoring_choosers():
        for owner, name in switches:
            undo.callback(setattr, owner, name, getattr(owner, name))
        undo.callback(torch.autograd.set_multithreading_enabled, torch.autograd.is_multithreading_enabled())
        undo.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
        undo.callback(_release_card_memory, torch.cuda.current_device() if torch.cuda.is_initialized() else 0)
        yield


def _release_card_memory(earlier_device: int) -> None:
    """Lifts the cap on the current card's memory, and frees what the allocator keeps there."""
    if torch.cuda.is_initialized():
        torch.cuda.set_per_process_memory_fraction(1.0)
        torch.cuda.empty_cache()
        # Unlike set_device, this opens no context.
        torch.cuda._maybe_exchange_device(earlier_device)
