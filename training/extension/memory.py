"""The memory that an extension's function takes: measured on the CPU, and stood in for in the memory model.

The memory model runs the step on meta tensors, which have shapes but no values. A user's function cannot be run like
that. It may look at values, it may do nothing until later in the run, and moving its network there would erase that.
"""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from training.config.extension_file import MemoryUse


class MemoryMeter(TorchDispatchMode):
    """Follows the tensors of a block that works on one sample. Those that it only reads, such as weights, are fixed."""

    def __init__(self) -> None:
        super().__init__()
        self._live: dict[int, int] = {}
        self._fixed: dict[int, int] = {}
        self._peak = 0

    @property
    def use(self) -> MemoryUse:
        return MemoryUse(sum(self._fixed.values()), self._peak)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for storage in _storages((args, kwargs)):
            if id(storage) not in self._live:
                self._fixed[id(storage)] = storage.nbytes()
        result = func(*args, **kwargs or {})
        for storage in _storages(result):
            if id(storage) not in self._live and id(storage) not in self._fixed:
                self._live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self._live.pop, id(storage))
        self._peak = max(self._peak, sum(self._live.values()))
        return result


class StandIn:
    """Takes the place of `augment` or `image_loss` on meta tensors, and holds its peak until the backward pass."""

    def __init__(self, use: MemoryUse, returns_images: bool) -> None:
        self._weights = torch.empty(use.fixed_bytes, dtype=torch.uint8, device="meta")
        self._bytes_per_sample = use.bytes_per_sample
        self._returns_images = returns_images

    def __call__(self, images: Tensor, context: object) -> Tensor:
        ballast = images.new_empty(len(images), 1 + self._bytes_per_sample // images.itemsize, 1, 1)
        # Autograd keeps a product's factor, and a slice keeps the whole of its tensor alive.
        result = images * ballast[:, :1]
        return result if self._returns_images else result.sum((1, 2, 3))


def _storages(values: Any) -> list[torch.UntypedStorage]:
    tensors = (value for value in tree_leaves(values) if isinstance(value, Tensor))
    return [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]
