"""Reads a pickle as plain data, in time and memory that are bounded by the file's length.

The few globals that snapshots use are answered with stand-ins from this module, and every other with an `Unknown`.

`pickle.Unpickler` will not do, even with `find_class` replaced: a few bytes can make it allocate gigabytes, overflow
the C stack, hash for ever, or set attributes on the globals that it is allowed.
"""

import io
import math
import pickle
import pickletools
import re
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO, cast

import numpy as np
import torch
from torch import Tensor

from dnnlib.easydict import EasyDict
from dnnlib.errors import InputError
from dnnlib.text import printable
from training.snapshots.stored import (
    NO_DISCRIMINATOR,
    STYLEGAN3_REFUSAL,
    TENSORFLOW_NETWORK,
    StoredArray,
    StoredModule,
    Unknown,
)

# A 1024 px snapshot takes 67,000 steps.
_MAX_STEPS = 500_000
_MAX_NAME_LENGTH = 256
_CHUNK_BYTES = 1 << 24

_LITERALS = {
    "INT",
    "LONG",
    "FLOAT",
    "UNICODE",
    "SHORT_BINUNICODE",
    "BINUNICODE",
    "BINUNICODE8",
    "BININT",
    "BININT1",
    "BININT2",
    "LONG1",
    "BINFLOAT",
    "SHORT_BINBYTES",
    "BINBYTES",
    "BINBYTES8",
    "BYTEARRAY8",
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_CONTAINERS: dict[str, type] = {"EMPTY_DICT": dict, "EMPTY_LIST": list, "EMPTY_SET": set}
# How many items these instructions take from the stack. The others take all that lie above the last mark.
_OPERANDS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}


_STORAGE_TYPES = {
    "torch.FloatStorage": torch.float32,
    "torch.DoubleStorage": torch.float64,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ByteStorage": torch.uint8,
    # No network uses the types below, but their sizes are needed to read past such data.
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
# Protocols 0 to 2 name these modules as Python 2 did.
_PYTHON_2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
# These are the class names that plain `pickle.dump` records when a user saves a network that we have loaded.
_OWN_CLASS = re.compile(
    r"(?:training\.(?:networks\.\w+|augment\.pipe)|torch_utils\.snapshots\.portable_networks)\.([A-Z]\w*)"
)

_UNUSABLE_KEY = Unknown("it has a key that is neither a name nor a number")


class Source:
    """Reads a file in chunks, so that a false length in a pickle cannot allocate much more than the file has."""

    def __init__(self, file: BinaryIO, head: bytes = b"") -> None:
        """Reads `head`, which was taken from `file` already, and then the rest of `file`."""
        self._file = file
        self._head = io.BytesIO(head)
        self._last = b""
        self.bytes_read = 0

    def read(self, size: int) -> bytes:
        chunks = []
        while size > 0:
            chunks.append(
                self._counted(self._head.read(min(size, _CHUNK_BYTES)) or self._file.read(min(size, _CHUNK_BYTES)))
            )
            size -= len(chunks[-1])
        return b"".join(chunks)

    def readline(self) -> bytes:
        """Reads a name or a number, or else one of protocol 0's texts, which may have any length."""
        limit = -1 if self._last in (pickle.UNICODE, pickle.PERSID) else _MAX_NAME_LENGTH
        line = self._head.readline()
        return self._counted(line if line.endswith(b"\n") else line + self._file.readline(limit))

    def _counted(self, data: bytes) -> bytes:
        if not data:
            raise EOFError
        self._last = data
        self.bytes_read += len(data)
        return data


class _NumberType:
    """Stands in for numpy.dtype, which is unsafe because its pickled state can describe pointers to objects."""

    def __init__(self, code: str, *_: Any) -> None:
        self.code = code
        self.big_endian = False

    def number(self, data: bytes) -> Any:
        if not re.fullmatch(r"[biuf][1248]", self.code):
            return Unknown("it holds a NumPy value that is not a plain number")
        return np.frombuffer(data, (">" if self.big_endian else "<") + self.code).item()


class Unpickler:
    """Interprets pickles, within one budget of steps and memory. A damaged pickle may raise any kind of error.

    `size` returns the number of bytes that the file is known to have, which bounds what its tensors may take.
    """

    def __init__(self, size: Callable[[], int]) -> None:
        self._steps = 0
        self._size = size
        self._allocated = 0
        self._encoded = 0
        self._globals: dict[str, Any] = {
            **_STORAGE_TYPES,
            "_codecs.encode": self._bytes,
            "builtins.bytes": lambda: b"",
            "builtins.dict": _empty_dict,
            "builtins.object": lambda: None,
            "builtins.set": self._set,
            "copyreg.__newobj__": lambda kind: kind(),
            "copyreg._reconstructor": self._instance,
            "collections.OrderedDict": _empty_dict,
            "dnnlib.util.EasyDict": lambda: EasyDict(),
            "numpy.dtype": _NumberType,
            # Some trainers store their flags in one. They are of no use here.
            "argparse.Namespace": _empty_dict,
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
            "torch_utils.persistence._reconstruct_persistent_obj": _stored_module,
        }

    def load(self, source: Source, persistent: Callable[[Any], Any] | None = None) -> Any:
        """Returns the next pickle's object. `persistent` resolves the ids by which torch.save names its storages."""
        stack: list[Any] = []
        marks: list[int] = []
        memo: dict[int, Any] = {}

        def take(count: int | None) -> list[Any]:
            start = marks.pop() if count is None else len(stack) - count
            return [stack.pop() for _ in range(start, len(stack))][::-1]

        for opcode, argument, _ in pickletools.genops(cast(BinaryIO, source)):
            self._count_steps(1)
            match opcode.name:
                case "PROTO" | "FRAME" | "STOP" | "READONLY_BUFFER":
                    pass
                case "MARK":
                    marks.append(len(stack))
                case "POP":
                    (marks if marks and marks[-1] == len(stack) else stack).pop()
                case "POP_MARK":
                    take(None)
                case "MEMOIZE" | "BINPUT" | "LONG_BINPUT":
                    memo[len(memo) if argument is None else argument] = stack[-1]
                case "PUT":
                    memo[checked_keys([argument])[0]] = stack[-1]
                case "GET" | "BINGET" | "LONG_BINGET":
                    stack.append(memo[cast(int, argument)])
                case name if name in _LITERALS:
                    stack.append(argument)
                case name if name in _CONSTANTS:
                    stack.append(_CONSTANTS[name])
                case name if name in _CONTAINERS:
                    stack.append(_CONTAINERS[name]())
                case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                    stack.append(tuple(take(_OPERANDS.get(opcode.name))))
                case "LIST":
                    stack.append(take(None))
                case "DICT":
                    stack.append(dict(_pairs(take(None))))
                case "FROZENSET":
                    stack.append(frozenset(_as_keys(take(None))))
                case "APPEND" | "APPENDS" | "SETITEM" | "SETITEMS" | "ADDITEMS":
                    items = take(_OPERANDS.get(opcode.name))
                    _add(stack[-1], opcode.name, items)
                case "GLOBAL":
                    stack.append(self.find(*str(argument).split(" ", 1)))
                case "STACK_GLOBAL":
                    stack.append(self.find(*checked_keys(take(2))))
                case "REDUCE" | "NEWOBJ":
                    # Nothing on the stack is callable but the stand-ins that `find` has returned.
                    function, arguments = take(2)
                    self._count_steps(len(arguments))
                    unknown = next((one for one in (function, *arguments) if isinstance(one, Unknown)), None)
                    stack.append(unknown or function(*arguments))
                case "NEWOBJ_EX" if isinstance(stack[-3], Unknown):
                    take(2)
                case "BUILD":
                    state = stack.pop()
                    if not isinstance(stack[-1], Unknown):
                        self._set_state(stack[-1], state)
                case "PERSID" | "BINPERSID" if persistent:
                    stack.append(persistent(stack.pop() if argument is None else argument))
                case name:
                    raise ValueError(f"{name} has no use in a snapshot")
        return stack.pop()

    def find(self, module: str, name: str) -> Any:
        """Returns the stand-in for a global that the pickle names. Nothing is ever imported."""
        full_name = f"{_PYTHON_2_MODULES.get(module, module)}.{name}".replace("numpy._core.", "numpy.core.")
        if full_name in self._globals:
            return self._globals[full_name]
        if own := _OWN_CLASS.fullmatch(full_name):
            return lambda: StoredModule(own[1])
        if full_name in ("dnnlib.tflib.network.Network", "tfutil.Network"):
            return lambda: StoredModule(TENSORFLOW_NETWORK)
        return Unknown(f"it refers to {printable(full_name)}, which is no part of a snapshot and could run code")

    def _set_state(self, target: Any, state: Any) -> None:
        if isinstance(target, StoredModule):
            target.state = state
        elif isinstance(target, StoredArray):
            target.values = self._array(*state[1:])
        elif isinstance(target, _NumberType):
            target.big_endian = state[1] == ">"
        # A state_dict is pickled with notes on versions as its state. They are dropped.
        elif not isinstance(target, dict):
            raise TypeError("nothing else has a state")

    def _set(self, items: list[Any]) -> set[Any]:
        self._count_steps(len(items))
        return set(_as_keys(items))

    def _bytes(self, text: str, _encoding: str) -> bytes:
        """Protocols 0 to 2 store bytes as text, always in Latin-1."""
        self._encoded += len(text)
        if self._encoded > self._size():
            raise ValueError("a text is used again and again")
        return text.encode("latin-1")

    def _instance(self, kind: Callable[[], Any], _base: Any, items: dict[Any, Any] | None) -> Any:
        """Stands in for `copyreg._reconstructor`, by which protocols 0 and 1 make an object and fill a dict."""
        made = kind()
        if items is not None:
            self._count_steps(len(items))
            dict.update(made, dict.items(items))
        return made

    def _array(self, shape: tuple[int, ...], kind: _NumberType, by_columns: bool, data: bytes) -> Tensor | Unknown:
        if not re.fullmatch(r"[iuf][248]", kind.code) or not isinstance(data, bytes | bytearray):
            return Unknown("it holds a NumPy array that is not of plain numbers")
        if len(shape) > 8 or any(type(size) is not int or size < 0 for size in shape):
            raise TypeError("no shape")
        self._allocate(len(data))
        values = np.frombuffer(data, (">" if kind.big_endian else "<") + kind.code)
        return torch.from_numpy(values.reshape(shape, order="F" if by_columns else "C").astype(np.float32))

    def _storage(self, payload: bytes) -> Tensor | Unknown:
        """Reads a storage in torch's old format: five pickles, the fourth naming the type; an 8-byte count; values."""
        self._allocate(len(payload))
        stream = io.BytesIO(payload)
        parts = []
        for _ in range(5):
            # A persistent id is ('storage', type, key, device, size, view).
            parts.append(self.load(Source(stream), lambda saved: saved[1]))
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
        # A view made by `expand` can be far larger than its storage, and loading it would copy it in full.
        if math.prod(size) > len(storage):
            return Unknown("it holds a tensor that is larger than its data")
        self._allocate(math.prod(size) * storage.itemsize)
        # `as_strided` refuses a view that reaches outside the storage.
        return storage.as_strided(size, stride, offset)

    def _allocate(self, size: int) -> None:
        """Refuses to allocate over twice the bytes read: a value counts once for its storage, once for its tensor."""
        self._allocated += size
        if self._allocated > 2 * self._size():
            raise InputError("it is damaged: its tensors are larger than their data")

    def _count_steps(self, count: int) -> None:
        self._steps += count
        if self._steps > _MAX_STEPS:
            raise InputError(f"it has over {_MAX_STEPS:,} parts, far more than a snapshot")


def checked_keys(keys: Iterable[Any]) -> list[Any]:
    """Returns the keys as a list, and refuses any but names and numbers."""
    keys = list(keys)
    if not all(map(_is_key, keys)):
        raise ValueError("a key is neither a name nor a number")
    return keys


def _as_keys(keys: Iterable[Any]) -> list[Any]:
    """Returns the keys of a dict or a set, with an Unknown in place of each that is neither a name nor a number."""
    return [key if _is_key(key) or isinstance(key, Unknown) else _UNUSABLE_KEY for key in keys]


def _is_key(key: Any) -> bool:
    """Only short strings and small integers are sure to be quick to hash."""
    return len(key) <= _MAX_NAME_LENGTH if type(key) is str else type(key) is int and abs(key) < 1 << 60


def _pairs(items: list[Any]) -> Iterable[tuple[Any, Any]]:
    return zip(_as_keys(items[::2]), items[1::2], strict=True)


def _add(target: Any, instruction: str, items: list[Any]) -> None:
    if isinstance(target, Unknown):
        return
    if instruction.startswith("APPEND"):
        list.extend(target, items)
    elif instruction.startswith("SETITEM"):
        dict.update(target, _pairs(items))
    else:
        set.update(target, _as_keys(items))


def _empty_dict() -> dict[Any, Any]:
    """Stands in for `dict`, which would accept items whose keys have not been checked."""
    return {}


def _stored_module(record: dict[str, Any]) -> StoredModule | Unknown | None:
    module = StoredModule(record["class_name"], record["state"])
    if module.class_name == NO_DISCRIMINATOR:
        return None
    return Unknown(STYLEGAN3_REFUSAL) if module.class_name == "SynthesisInput" else module
