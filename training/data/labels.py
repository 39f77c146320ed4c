"""A dataset's labels, and `dataset.json`, which lists them."""

import json
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from dnnlib.decoding import best_match
from dnnlib.errors import InputError
from dnnlib.text import counted, first_few
from training.data.archive import Archive, reading

Label = int | list[float]

LISTING = "dataset.json"
# This is the most classes that a dataset may have, and the longest label vector.
MAX_WIDTH = 100_000
# `lists_labels` reads only this much of dataset.json.
_PREFIX_BYTES = 1 << 20
_MAX_CLASS_NAME_LENGTH = 255


@dataclass(frozen=True)
class LabelTable:
    """The labels of all the images: class numbers [N] or vectors [N, width]. A width of 0 means no labels."""

    values: NDArray[Any]
    width: int
    # These are the names of the classes, if they have any.
    names: tuple[str, ...] = ()

    @classmethod
    def empty(cls, count: int) -> "LabelTable":
        return cls(np.zeros((count, 0), np.float32), 0)

    @classmethod
    def of(cls, labels: Sequence[Label], names: Sequence[str] = ()) -> "LabelTable":
        if isinstance(labels[0], list):
            return cls(np.array(labels, np.float32), len(labels[0]))
        values = np.array(labels, np.int64)
        return cls(values, int(values.max()) + 1, tuple(names[: int(values.max()) + 1]))

    def __len__(self) -> int:
        return len(self.values)

    def select(self, indices: NDArray[np.int64]) -> "LabelTable":
        return LabelTable(self.values[indices], self.width, self.names)

    @property
    def empty_classes(self) -> list[int]:
        return np.setdiff1d(np.arange(self.width), self.values).tolist() if self.values.ndim == 1 else []

    @property
    def facts(self) -> dict[str, Any]:
        """What a snapshot records about the labels, for the commands that draw. One-hot vectors count as classes."""
        one_hot = self.values.ndim == 1 or (np.isin(self.values, (0, 1)).all() and (self.values.sum(1) == 1).all())
        return {"vectors": not one_hot, "names": list(self.names), "empty": self.empty_classes}

    def rows(self, indices: NDArray[np.int64]) -> NDArray[np.float32]:
        """Returns those labels as [len(indices), width], with class numbers as one-hot rows."""
        values = self.values[indices]
        return values if values.ndim == 2 else (values[:, None] == np.arange(self.width)).astype(np.float32)


def empty_class_warnings(empty: Sequence[int], classes: int) -> list[str]:
    if not empty:
        return []
    return [
        f"Warning: the labels make {classes:,} classes, of which {len(empty):,} have no image: "
        f"{first_few(list(map(str, empty)), 10)}. Number the classes from 0, without gaps."
    ]


def find_listing(files: Sequence[str], names: Sequence[str]) -> str | None:
    """Finds the dataset.json for the images `names` among `files`. In a zipped folder it lies below the top."""
    top = _common_folder(names)
    found = [path for path in files if path.rpartition("/")[2] == LISTING and top.startswith(path[: -len(LISTING)])]
    return min(found, key=len, default=None)


def lists_labels(archive: Archive, listing: str) -> bool:
    """Says whether dataset.json has labels, by its beginning, since parsing a large one takes seconds. Never fails."""
    with suppress(InputError), reading(listing), archive.stream(listing) as file:
        start = str(best_match(file.read(_PREFIX_BYTES)) or "")
        return bool(re.search(r'"labels"\s*:\s*\[\s*\[', start))
    return False


def read_listing(archive: Archive, listing: str, names: Sequence[str]) -> tuple[list[Label] | None, list[str]]:
    """Returns the label of each image, or None if the file says that there are none; and any names of the classes."""
    with reading(listing), archive.open(listing) as file:
        data = file.read()
    listed, class_names = _parse(data)
    if not listed:
        return None, []
    keys = {name: plain_name(name.removeprefix(listing.removesuffix(LISTING))) for name in names}
    if missing := [name for name, key in keys.items() if key not in listed]:
        raise InputError(f"dataset.json has no label for {counted(len(missing), 'image')}: {first_few(missing, 20)}")
    return _checked({name: listed[key] for name, key in keys.items()}), class_names


def folder_classes(names: Sequence[str]) -> list[str] | None:
    """Returns each file's folder at the first level where the paths differ, or None unless every file has one."""
    top = _common_folder(names)
    rests = [name.removeprefix(top).partition("/") for name in names]
    return [plain_name(folder) for folder, _, _ in rests] if all(slash for _, slash, _ in rests) else None


def loose_files(names: Sequence[str]) -> list[str]:
    top = _common_folder(names)
    return [name for name in names if "/" not in name.removeprefix(top)]


def numbered(classes: Sequence[str]) -> tuple[list[Label], list[str]]:
    """Numbers the classes in sorted order, by value if all are numbers. Returns the labels, and the classes' names."""
    names = sorted(set(classes))
    if len(names) > MAX_WIDTH:
        raise InputError(f"there are {len(names):,} classes, and the limit is {MAX_WIDTH:,}")
    if all(map(str.isdecimal, names)):
        names.sort(key=int)
    numbers = {name: number for number, name in enumerate(names)}
    return [numbers[name] for name in classes], names


def _common_folder(names: Sequence[str]) -> str:
    """Returns the folder that all the names lie in, with its final slash, or "" if there is none."""
    # A prefix that the first and the last name have in sorted order is one that all the names have.
    first = min(names)
    last = max(names)
    ends = [at + 1 for at, letter in enumerate(first) if letter == "/" and last.startswith(first[: at + 1])]
    return first[: max(ends, default=0)]


def _parse(data: bytes) -> tuple[dict[str, Any], list[str]]:
    try:
        # Given bytes, `json` reads UTF-8, UTF-16 and UTF-32, with or without a byte-order mark.
        document = json.loads(data)
    except UnicodeDecodeError as error:
        raise InputError(f"dataset.json is not valid JSON: save it as UTF-8 ({error})") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"dataset.json is not valid JSON: {error}") from None
    try:
        entries = msgspec.convert(msgspec.convert(document, dict)["labels"], list[tuple[str, Any]] | None) or []
    except KeyError:
        raise InputError('dataset.json must be an object with the key "labels"') from None
    except msgspec.ValidationError as error:
        raise InputError(
            f'dataset.json must be an object whose "labels" is a list of [file name, label] pairs: {error}'
        ) from None
    listed: dict[str, Any] = {}
    for name, label in entries:
        if isinstance(label, str) and re.fullmatch(r"\s*[0-9]{1,9}\s*", label):
            label = int(label)
        key = plain_name(name)
        if key not in listed:
            listed[key] = label
        # NaN differs from itself, but is not a second label. `_checked` refuses it with a better message.
        elif listed[key] is not label and listed[key] != label:
            raise InputError(f"dataset.json gives {name} two different labels")
    names = document.get("class_names")
    return listed, [str(name)[:_MAX_CLASS_NAME_LENGTH] for name in names] if isinstance(names, list) else []


def plain_name(name: str) -> str:
    """Normalises a file name, so that it is the same whether Linux, Windows or macOS wrote it."""
    # In an ASCII locale, Python leaves the other bytes of a file's name undecoded.
    with suppress(UnicodeError):
        name = name.encode(errors="surrogateescape").decode()
    return unicodedata.normalize("NFC", name.replace("\\", "/").removeprefix("./"))


def _checked(labels: dict[str, Any]) -> list[Label]:
    first = next(iter(labels.values()))
    length = len(first) if isinstance(first, list) else None
    for name, label in labels.items():
        if length is None:
            is_valid = _is_number(label) and label == int(label) and 0 <= label < MAX_WIDTH
        else:
            is_valid = isinstance(label, list) and 0 < len(label) == length <= MAX_WIDTH and all(map(_is_number, label))
        if not is_valid:
            raise InputError(
                f"the label of {name} is {json.dumps(label)[:60]}. Labels must all be class numbers from 0 to "
                f"{MAX_WIDTH - 1:,}, or all lists of equally many numbers, {MAX_WIDTH:,} at most"
            )
    return [label if length else int(label) for label in labels.values()]


def _is_number(value: Any) -> bool:
    # The comparison is false for NaN too, and for what float32 cannot hold.
    return type(value) in (int, float) and abs(value) < 1e38
