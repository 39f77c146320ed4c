"""Runs a pickle as plain data, in time and memory that follow the file's length.

`pickle.Unpickler` will not do, even with `find_class` replaced: a few bytes can make it allocate gigabytes, overflow
the C stack, hash for ever, or set attributes on the globals that it is allowed.
"""

import io
import pickle
import pickletools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, BinaryIO, cast

from dnnlib.errors import InputError

_MAX_STEPS = 500_000  # a 1024 px snapshot takes 67,000
_MAX_NAME = 256
_CHUNK = 1 << 24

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
_OPERANDS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}  # the others take all since the mark


class Unknown:
    """Stands for something that has no place in a snapshot. Whatever the pickle then gives it is dropped."""

    def __init__(self, reason: str) -> None:
        self.reason = reason  # why a network that holds it cannot be read


_ODD_KEY = Unknown("it has a key that is neither a name nor a number")


class Source:
    """Reads a file in chunks, so that a false length in a pickle cannot allocate much more than the file has."""

    def __init__(self, file: BinaryIO, head: bytes = b"") -> None:
        """Reads `head`, which was taken from `file` already, and then the rest of `file`."""
        self._file = file
        self._head = io.BytesIO(head)
        self._last = b""
        self.length = 0  # the bytes read so far

    def read(self, size: int) -> bytes:
        chunks = []
        while size > 0:
            chunks.append(self._noted(self._head.read(min(size, _CHUNK)) or self._file.read(min(size, _CHUNK))))
            size -= len(chunks[-1])
        return b"".join(chunks)

    def readline(self) -> bytes:
        """Reads a name or a number, or else one of protocol 0's texts, which may have any length."""
        limit = -1 if self._last in (pickle.UNICODE, pickle.PERSID) else _MAX_NAME
        line = self._head.readline()
        return self._noted(line if line.endswith(b"\n") else line + self._file.readline(limit))

    def _noted(self, data: bytes) -> bytes:
        if not data:
            raise EOFError
        self._last = data
        self.length += len(data)
        return data


class PickleMachine(ABC):
    """Interprets a pickle. Subclasses say what globals and states mean. A damaged one raises any kind of error."""

    def __init__(self) -> None:
        self._steps = 0

    @abstractmethod
    def find(self, module: str, name: str) -> Any: ...

    @abstractmethod
    def set_state(self, target: Any, state: Any) -> None: ...

    def count_steps(self, count: int) -> None:
        self._steps += count
        if self._steps > _MAX_STEPS:
            raise InputError(f"it has over {_MAX_STEPS:,} parts, far more than a snapshot")

    def run(self, source: Source, persistent: Callable[[Any], Any] | None = None) -> Any:
        stack: list[Any] = []
        marks: list[int] = []
        memo: dict[int, Any] = {}

        def take(count: int | None) -> list[Any]:
            start = marks.pop() if count is None else len(stack) - count
            return [stack.pop() for _ in range(start, len(stack))][::-1]

        for opcode, argument, _ in pickletools.genops(cast(BinaryIO, source)):
            self.count_steps(1)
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
                    stack.append(frozenset(as_keys(take(None))))
                case "APPEND" | "APPENDS" | "SETITEM" | "SETITEMS" | "ADDITEMS":
                    items = take(_OPERANDS.get(opcode.name))
                    _add(stack[-1], opcode.name, items)
                case "GLOBAL":
                    stack.append(self.find(*str(argument).split(" ", 1)))
                case "STACK_GLOBAL":
                    stack.append(self.find(*checked_keys(take(2))))
                case "REDUCE" | "NEWOBJ":
                    function, arguments = take(2)  # only what `find` returned can be called
                    self.count_steps(len(arguments))
                    unknown = next((one for one in (function, *arguments) if isinstance(one, Unknown)), None)
                    stack.append(unknown or function(*arguments))
                case "NEWOBJ_EX" if isinstance(stack[-3], Unknown):
                    take(2)
                case "BUILD":
                    state = stack.pop()
                    if not isinstance(stack[-1], Unknown):
                        self.set_state(stack[-1], state)
                case "PERSID" | "BINPERSID" if persistent:
                    stack.append(persistent(stack.pop() if argument is None else argument))
                case name:
                    raise ValueError(f"{name} has no use in a snapshot")
        return stack.pop()


def checked_keys(keys: Iterable[Any]) -> list[Any]:
    """Returns the keys as a list, and refuses any but names and numbers."""
    keys = list(keys)
    if not all(map(_is_key, keys)):
        raise ValueError("a key is neither a name nor a number")
    return keys


def as_keys(keys: Iterable[Any]) -> list[Any]:
    """Returns the keys of a dict or a set, with an Unknown in place of each that is neither a name nor a number."""
    return [key if _is_key(key) or isinstance(key, Unknown) else _ODD_KEY for key in keys]


def _is_key(key: Any) -> bool:
    """Only short strings and small integers are sure to be quick to hash."""
    return len(key) <= _MAX_NAME if type(key) is str else type(key) is int and abs(key) < 1 << 60


def _pairs(items: list[Any]) -> Iterable[tuple[Any, Any]]:
    return zip(as_keys(items[::2]), items[1::2], strict=True)


def _add(target: Any, instruction: str, items: list[Any]) -> None:
    if isinstance(target, Unknown):
        return
    if instruction.startswith("APPEND"):
        list.extend(target, items)
    elif instruction.startswith("SETITEM"):
        dict.update(target, _pairs(items))
    else:
        set.update(target, as_keys(items))
