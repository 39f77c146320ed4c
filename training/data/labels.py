"""A dataset's labels, and `dataset.json`, which lists them."""

import json
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dnnlib.errors import InputError
from dnnlib.text import counted, first_few

MAX_WIDTH = 100_000


@dataclass(frozen=True)
class LabelTable:
    values: NDArray[Any]  # class numbers [N], or vectors [N, width]
    width: int  # 0 for an unconditional dataset

    @classmethod
    def empty(cls, count: int) -> "LabelTable":
        return cls(np.zeros((count, 0), np.float32), 0)

    def __len__(self) -> int:
        return len(self.values)

    def select(self, indices: NDArray[np.int64]) -> "LabelTable":
        return LabelTable(self.values[indices], self.width)

    def rows(self, indices: NDArray[np.int64]) -> NDArray[np.float32]:
        """[len(indices), width], with class numbers as one-hot rows."""
        values = self.values[indices]
        return values if values.ndim == 2 else (values[:, None] == np.arange(self.width)).astype(np.float32)


def parse_labels(data: bytes, names: Sequence[str]) -> LabelTable:
    """The labels of the images `names`, which are relative to the file's folder."""
    try:
        document = json.loads(data)  # knows UTF-8, -16 and -32, with or without a BOM
    except (ValueError, RecursionError) as error:
        raise InputError(f"dataset.json is not valid JSON: {error}") from None
    entries = document.get("labels") if isinstance(document, dict) else None
    if entries is None:
        raise InputError("dataset.json lists no labels")
    if not isinstance(entries, list) or not all(
        isinstance(e, list) and len(e) == 2 and isinstance(e[0], str) for e in entries
    ):
        raise InputError('"labels" in dataset.json must be a list of [file name, label] pairs')
    listed: dict[str, Any] = {}
    for name, label in entries:
        if listed.setdefault(_plain_name(name), label) is not label and listed[_plain_name(name)] != label:
            raise InputError(f"dataset.json gives {name} two different labels")
    if missing := [name for name in names if _plain_name(name) not in listed]:
        raise InputError(f"dataset.json has no label for {counted(len(missing), 'image')}: {first_few(missing)}")
    return _table({name: listed[_plain_name(name)] for name in names})


def _plain_name(name: str) -> str:
    """The same for a name that Windows or macOS wrote."""
    return unicodedata.normalize("NFC", name.replace("\\", "/").removeprefix("./"))


def _table(labels: dict[str, Any]) -> LabelTable:
    first = next(iter(labels.values()))
    length = len(first) if isinstance(first, list) else None
    for name, label in labels.items():
        if length is None:
            sound = _is_number(label) and label == int(label) and 0 <= label < MAX_WIDTH
        else:
            sound = isinstance(label, list) and 0 < len(label) == length <= MAX_WIDTH and all(map(_is_number, label))
        if not sound:
            raise InputError(
                f"the label of {name} is {json.dumps(label)[:60]}. Labels must all be class numbers from 0 to "
                f"{MAX_WIDTH - 1:,}, or all lists of equally many numbers, {MAX_WIDTH:,} at most"
            )
    values = np.array(list(labels.values()), np.int64 if length is None else np.float32)
    return LabelTable(values, length or int(values.max()) + 1)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e38  # false for NaN too
