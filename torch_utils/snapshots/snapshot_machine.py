"""Answers the few globals that snapshots use with functions of this module, and all others with an Unknown."""

import io
import math
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dnnlib.easydict import EasyDict
from dnnlib.errors import InputError
from dnnlib.text import printable
from torch_utils.snapshots.pickle_machine import PickleMachine, Source, Unknown, as_keys
from torch_utils.snapshots.stored_module import STYLEGAN3, TENSORFLOW_NETWORK, StoredArray, StoredModule

_STORAGE_TYPES = {
    "torch.FloatStorage": torch.float32,
    "torch.DoubleStorage": torch.float64,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ByteStorage": torch.uint8,
    # No network has the rest, but the length of their data is needed to read past them.
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.BoolStorage": torch.uint8,
    "torch.ComplexFloatStorage": torch.complex64,
    "torch.ComplexDoubleStorage": torch.complex128,
    "torch.QInt32Storage": torch.int32,
    "torch.QInt8Storage": torch.int8,
    "torch.QUInt8Storage": torch.uint8,
    "torch.storage.UntypedStorage": torch.uint8,
}
_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}  # Protocols 0 to 2 use these names.
# What plain `pickle.dump` records for the networks that this reader returns.
_OWN_CLASS = re.compile(
    r"(?:training\.(?:networks\.\w+|augment\.pipe)|torch_utils\.snapshots\.portable_networks)\.([A-Z]\w*)"
)


class _NumberType:
    """Replaces numpy.dtype, whose own state can describe object pointers."""

    def __init__(self, code: str, *_: Any) -> None:
        self.code = code
        self.big_endian = False

    def number(self, data: bytes) -> Any:
        if not re.fullmatch(r"[biuf][1248]", self.code):
            return Unknown("it holds a NumPy value that is not a plain number")
        return np.frombuffer(data, (">" if self.big_endian else "<") + self.code).item()


class SnapshotMachine(PickleMachine):
    """`size` gives the bytes that the file is known to have, which bound what its tensors may take."""

    def __init__(self, size: Callable[[], int]) -> None:
        super().__init__()
        self._size = size
        self._allocated = 0
        self._encoded = 0
        self._globals: dict[str, Any] = {
            **_STORAGE_TYPES,
            "_codecs.encode": self._bytes,
            "builtins.bytes": lambda: b"",
            "builtins.dict": lambda: {},  # noqa: PIE807 (`dict` would take unchecked keys)
            "builtins.object": lambda: None,
            "builtins.set": self._set,
            "copyreg.__newobj__": lambda kind: kind(),
            "copyreg._reconstructor": self._instance,
            "collections.OrderedDict": lambda: {},  # noqa: PIE807 (likewise)
            "dnnlib.util.EasyDict": lambda: EasyDict(),
            "numpy.dtype": _NumberType,
            "argparse.Namespace": lambda: {},  # noqa: PIE807 (a trainer's flags, which are of no use)
            "numpy.ndarray": None,
            "numpy.core.multiarray._reconstruct": lambda *_: StoredArray(),
            "numpy.core.multiarray.scalar": _NumberType.number,
            "numpy.core.numeric._frombuffer": lambda data, kind, shape, order: StoredArray(
                self._array(shape, kind, order == "F", data)
            ),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
            "torch._utils._rebuild_tensor_v2": self._tensor,
            "torch.storage._load_from_bytes": self._storage,
            "torch_utils.persistence._reconstruct_persistent_obj": _module,
        }

    def find(self, module: str, name: str) -> Any:
        full_name = f"{_PYTHON_2_MODULES.get(module, module)}.{name}".replace("numpy._core.", "numpy.core.")
        if full_name in self._globals:
            return self._globals[full_name]
        if own := _OWN_CLASS.fullmatch(full_name):
            return lambda: StoredModule(own[1])
        if full_name in ("dnnlib.tflib.network.Network", "tfutil.Network"):
            return lambda: StoredModule(TENSORFLOW_NETWORK)
        return Unknown(f"it refers to {printable(full_name)}, which is no part of a snapshot and could run code")

    def set_state(self, target: Any, state: Any) -> None:
        if isinstance(target, StoredModule):
            target.state = state
        elif isinstance(target, StoredArray):
            target.values = self._array(*state[1:])
        elif isinstance(target, _NumberType):
            target.big_endian = state[1] == ">"
        elif not isinstance(target, dict):  # a state_dict has notes on versions as its state
            raise TypeError("nothing else has a state")

    def _set(self, items: list[Any]) -> set[Any]:
        self.count_steps(len(items))
        return set(as_keys(items))

    def _bytes(self, text: str, _encoding: str) -> bytes:
        """Protocols 0 to 2 store bytes as text, always in Latin-1."""
        self._encoded += len(text)
        if self._encoded > self._size():
            raise ValueError("a text is used again and again")
        return text.encode("latin-1")

    def _instance(self, kind: Callable[[], Any], _base: Any, items: dict[Any, Any] | None) -> Any:
        """Protocols 0 and 1 make an object so, with its items if it is a dict."""
        made = kind()
        if items is not None:
            self.count_steps(len(items))
            dict.update(made, dict.items(items))
        return made

    def _array(self, shape: tuple[int, ...], kind: _NumberType, by_columns: bool, data: bytes) -> Tensor | Unknown:
        if not re.fullmatch(r"[iuf][248]", kind.code) or not isinstance(data, bytes | bytearray):
            return Unknown("it holds a NumPy array that is not of plain numbers")
        if len(shape) > 8 or any(type(size) is not int or size < 0 for size in shape):
            raise TypeError("no shape")
        self.allocate(len(data))
        values = np.frombuffer(data, (">" if kind.big_endian else "<") + kind.code)
        return torch.from_numpy(values.reshape(shape, order="F" if by_columns else "C").astype(np.float32))

    def _storage(self, payload: bytes) -> Tensor | Unknown:
        """Reads a storage in torch's old format: five pickles, the fourth naming the type; an 8-byte count; values."""
        self.allocate(len(payload))
        stream = io.BytesIO(payload)
        parts = []
        for _ in range(5):
            # A persistent id is ('storage', type, key, device, size, view).
            parts.append(self.run(Source(stream), lambda saved: saved[1]))
            if isinstance(parts[-1], Unknown):
                return parts[-1]
        dtype = parts[3]
        count = int.from_bytes(stream.read(8), "little")
        values = bytearray(memoryview(payload)[stream.tell() :])
        if not isinstance(dtype, torch.dtype) or len(values) != count * dtype.itemsize:
            raise InputError("it is damaged: a tensor's data has the wrong type or length")
        return torch.frombuffer(values, dtype=dtype) if count else torch.empty(0, dtype=dtype)

    def _tensor(
        self, storage: Tensor, offset: int, size: tuple[int, ...], stride: tuple[int, ...], *_: Any
    ) -> Tensor | Unknown:
        if len(size) > 8 or len(stride) > 8 or any(type(number) is not int for number in (offset, *size, *stride)):
            raise TypeError("no shape")
        if math.prod(size) > len(storage):  # as after `expand`
            return Unknown("it holds a tensor that is larger than its data")
        self.allocate(math.prod(size) * storage.itemsize)
        return storage.as_strided(size, stride, offset)  # checks the bounds

    def allocate(self, size: int) -> None:
        """Refuses to allocate over twice the bytes read: a value counts once for its storage, once for its tensor."""
        self._allocated += size
        if self._allocated > 2 * self._size():
            raise InputError("it is damaged: its tensors are larger than their data")


def _module(record: dict[str, Any]) -> StoredModule | Unknown:
    module = StoredModule(record["class_name"], record["state"])
    return Unknown(STYLEGAN3) if module.class_name == "SynthesisInput" else module
