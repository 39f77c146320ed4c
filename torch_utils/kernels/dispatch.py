"""Keeps, for each device and dtype, the choice between a backend of kernels and plain PyTorch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from torch_utils.kernels.calls import SCALAR_NAMES, Backend, KernelError

# A backend of None means plain PyTorch.
_Choices = dict[tuple[torch.device, torch.dtype], Backend | None]
_chosen: _Choices = {}

# These are called when an op finds that no choice has been made. `torch_utils.ops` adds the function that enables the
# kernels. That function checks every op, and the ops import this module, so it cannot be imported from here.
on_first_use: list[Callable[[torch.device, torch.dtype], None]] = []


def backend_for(device: torch.device, dtype: torch.dtype) -> Backend | None:
    """Returns the backend for that device and dtype, or None for plain PyTorch. The first call makes the choice."""
    if (device, dtype) not in _chosen:
        _chosen[device, dtype] = None
        for make_choice in on_first_use:
            make_choice(device, dtype)
    return _chosen[device, dtype]


def kernels_for(device: torch.device, dtype: torch.dtype) -> Backend:
    """Returns the backend or raises, for the parts of an op that has chosen the kernels, such as its backward."""
    if backend := backend_for(device, dtype):
        return backend
    raise KernelError(f"the kernels for {dtype} on {device} were turned off between a forward and its backward pass")


def choose(device: torch.device, dtype: torch.dtype, backend: Backend) -> None:
    _chosen[device, dtype] = backend


def disable_kernels(device: torch.device) -> None:
    _chosen.update(_for_every_dtype(device, None))


@contextmanager
def using(backend: Backend | None, device: torch.device) -> Iterator[None]:
    """Runs the ops on `device` through `backend` during the block, in every thread and without the self-check."""
    before = {key: chosen for key, chosen in _chosen.items() if key[0] == device}
    _chosen.update(_for_every_dtype(device, backend))
    try:
        yield
    finally:
        for key in _for_every_dtype(device, None):
            del _chosen[key]
        _chosen.update(before)


@contextmanager
def restoring_choices() -> Iterator[None]:
    before = dict(_chosen)
    try:
        yield
    finally:
        _chosen.clear()
        _chosen.update(before)


def _for_every_dtype(device: torch.device, backend: Backend | None) -> _Choices:
    return {(device, dtype): backend for dtype in SCALAR_NAMES}
