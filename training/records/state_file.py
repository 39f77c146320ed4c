"""The file from which a run continues: safetensors, with a JSON document and a checksum in its metadata.

docs/formats.md describes the format. Nothing here needs torch.
"""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.numpy
from numpy.typing import NDArray

from dnnlib.errors import InputError
from dnnlib.files import atomic_write
from training.data.contents import Contents
from training.recipe import Recipe, recipe_from

FORMAT = 1
STATE_NAME = re.compile(r"training-state-([0-9]+)\.safetensors")
CHECKSUMS = "dataset.checksums"

_BLANK = b"0" * 64  # stands in for the checksum while that is worked out
_CHECKSUM = re.compile(rb'"sha256":"([0-9a-f]{64})"')  # inside the document, quotes are escaped
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class SavedState:
    """A state file that has passed its check. Of its tensors only the dataset's are loaded."""

    path: Path
    document: dict[str, Any]
    contents: Contents

    @property
    def step(self) -> int:
        return self.document["counters"]["step"]

    @property
    def recipe(self) -> Recipe:
        return recipe_from(self.document["recipe"])

    @property
    def kimg(self) -> float:
        return self.step * self.recipe.batch / 1000

    def arrays(self) -> Arrays:
        return safetensors.numpy.load_file(self.path)


def write_state(folder: Path, document: dict[str, Any], arrays: Arrays) -> Path:
    path = folder / f"training-state-{document['counters']['step']:09}.safetensors"
    metadata = {"sha256": _BLANK.decode(), "stylegan2-hetero": json.dumps({"format": FORMAT, **document})}
    data = safetensors.numpy.save(arrays, metadata)
    found = _CHECKSUM.search(data)
    assert found is not None
    with atomic_write(path) as file:
        file.write(data[: found.start(1)] + hashlib.sha256(data).hexdigest().encode())
        file.write(memoryview(data)[found.end(1) :])
    return path


def state_files(folder: Path) -> list[Path]:
    """The newest first."""
    steps = {path: int(match[1]) for path in folder.iterdir() if (match := STATE_NAME.fullmatch(path.name))}
    return sorted(steps, key=steps.__getitem__, reverse=True)


def newest_state(folder: Path) -> tuple[SavedState | None, list[str]]:
    """The newest that is whole, with a warning for each newer one. None if there has never been one."""
    damaged: list[str] = []
    for path in state_files(folder):
        if _is_whole(path):
            return _open(path), [f"Warning: {name} is cut short or damaged, so using {path.name}." for name in damaged]
        damaged.append(path.name)
    if damaged:
        raise InputError(
            f"Every state file in {folder} is cut short or damaged: {', '.join(damaged)}. "
            "To start a new run from its weights, give --resume one of its snapshots."
        )
    return None, []


def _is_whole(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            length = file.read(8)
            header = file.read(min(int.from_bytes(length, "little"), _MAX_HEADER_BYTES))
            if not (found := _CHECKSUM.search(header)):
                return False
            digest = hashlib.sha256(length + header[: found.start(1)] + _BLANK + header[found.end(1) :])
            while block := file.read(1 << 24):
                digest.update(block)
    except PermissionError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except OSError:  # a failing disk
        return False
    return digest.hexdigest().encode() == found[1]


def _open(path: Path) -> SavedState:
    with safetensors.safe_open(path, "numpy") as file:
        document = json.loads(file.metadata()["stylegan2-hetero"])
        if document["format"] > FORMAT:
            raise InputError(f"{path} has format {document['format']}, and needs a newer stylegan2-hetero.")
        facts = (document["dataset"][name] for name in ("labels", "resolution", "channels"))
        return SavedState(path, document, Contents(file.get_tensor(CHECKSUMS), *facts))
