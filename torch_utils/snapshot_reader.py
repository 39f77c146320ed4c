"""Reads a snapshot without executing anything in it.

The few globals that snapshots use are answered by functions of this module. All others are refused by name.
"""

import collections
import io
import pickle
import re
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor, nn

from dnnlib.easydict import EasyDict
from dnnlib.errors import InputError
from torch_utils.persistence import _reconstruct_persistent_obj

_STORAGE_TYPES = {
    ("torch", "FloatStorage"): torch.float32,
    ("torch", "DoubleStorage"): torch.float64,
    ("torch", "HalfStorage"): torch.float16,
    ("torch", "BFloat16Storage"): torch.bfloat16,
    ("torch", "LongStorage"): torch.int64,
}
_NETWORKS = ("G", "D", "G_ema")


def read_snapshot(file: BinaryIO, name: str) -> dict[str, Any]:
    try:
        contents = _Unpickler(file, _GLOBALS).load()
        if not isinstance(contents, dict) or not any(isinstance(contents.get(key), nn.Module) for key in _NETWORKS):
            raise InputError("it is a pickle, but holds no G, D or G_ema")
    except InputError as error:
        raise InputError(f"Cannot read {name}: {error}.") from error
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(f"Cannot read {name}: it is cut short, damaged, or no snapshot ({error}).") from error
    return {"training_set_kwargs": None, "augment_pipe": None, **contents}


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: BinaryIO, allowed: dict[tuple[str, str], Any]) -> None:
        super().__init__(file)
        self._allowed = allowed

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("dnnlib.tflib"):
            raise InputError("it is from a TensorFlow release; convert it with legacy.py of stylegan2-ada-pytorch")
        if (module, name) not in self._allowed:
            raise InputError(f"it refers to {module}.{name}, which is no part of a snapshot and could run code")
        return self._allowed[module, name]


class _StorageUnpickler(_Unpickler):
    def persistent_load(self, saved: Any) -> Any:
        return saved[1]  # of ('storage', type, key, device, size, view)


def _storage(payload: bytes) -> Tensor:
    """Torch's old file format: five pickles, the fourth naming the type; a count in 8 bytes; the values."""
    stream = io.BytesIO(payload)
    dtype = [_StorageUnpickler(stream, _STORAGE_TYPES).load() for _ in range(5)][3]
    count, values = int.from_bytes(stream.read(8), "little"), bytearray(stream.read())
    if len(values) != count * dtype.itemsize:
        raise ValueError("a tensor's data has the wrong length")
    return torch.frombuffer(values, dtype=dtype) if count else torch.empty(0, dtype=dtype)


def _tensor(storage: Tensor, offset: int, size: tuple[int, ...], stride: tuple[int, ...], *_: Any) -> Tensor:
    tensor = storage.as_strided(size, stride, offset)  # checks the bounds
    if tensor.numel() > storage.numel():
        raise ValueError("a tensor is larger than its data")
    return tensor.detach()


class _NumberType:
    """Stands in for numpy.dtype, whose own state can describe object pointers."""

    def __init__(self, code: str, *_: Any) -> None:
        if not re.fullmatch(r"[biuf][1248]", code):
            raise ValueError(f"unexpected NumPy type {code}")
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = (">" if state[1] == ">" else "<") + self.code


def _number(kind: _NumberType, data: bytes) -> Any:
    return np.frombuffer(data, dtype=kind.code).item()


_GLOBALS = {
    ("builtins", "set"): set,
    ("collections", "OrderedDict"): collections.OrderedDict,
    ("dnnlib.util", "EasyDict"): EasyDict,
    ("numpy", "dtype"): _NumberType,
    ("numpy.core.multiarray", "scalar"): _number,
    ("numpy._core.multiarray", "scalar"): _number,
    ("torch._utils", "_rebuild_parameter"): lambda tensor, *_: tensor,
    ("torch._utils", "_rebuild_tensor_v2"): _tensor,
    ("torch.storage", "_load_from_bytes"): _storage,
    ("torch_utils.persistence", "_reconstruct_persistent_obj"): _reconstruct_persistent_obj,
}
