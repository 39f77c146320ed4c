"""Checkpoints, from which a run continues: safetensors, with a JSON document and a checksum in its metadata.

docs/reference/formats.md describes the format. Nothing here needs torch.
"""

import copy
import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from dnnlib.errors import InputError, first_line
from dnnlib.files import atomic_write
from training.config.recipe import Recipe
from training.config.sizes import ImageShape, parse_size
from training.data.contents import Contents
from training.rundir.codec import MISMATCH, Record, decode, encode, parse_object, salvage
from training.rundir.progress import Progress
from training.rundir.record import CheckpointDocument

CHECKPOINT_NAME = re.compile(r"training-state-([0-9]+)\.safetensors")
CHECKSUMS = "dataset.checksums"

_FORMAT = 1
_DOCUMENT_KEY = "stylegan2-hetero"
_LABEL_INPUT = "G.mapping.embed.weight"

# A file contains its own checksum, so these digits stand in its place while it is computed.
_BLANK = b"0" * 64
# Nothing in the JSON document can match this, since the header holds the document as a string, with its quotes escaped.
_CHECKSUM = re.compile(rb'"sha256":"([0-9a-f]{64})"')
# safetensors refuses a larger header.
_MAX_HEADER_BYTES = 100_000_000

Arrays = dict[str, NDArray[Any]]


class _DamagedDocument(InputError):
    """A checkpoint's document is missing, or is not what a run writes."""


class _Version(Record, frozen=True):
    format: int = _FORMAT


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's document and its small tensors. The weights stay in the file until they are asked for."""

    path: Path
    document: CheckpointDocument
    contents: Contents
    augment_p: float
    label_width: int

    @property
    def step(self) -> int:
        return self.document.counters.step

    @property
    def recipe(self) -> Recipe:
        return self.document.recipe

    @property
    def kimg(self) -> float:
        return self.recipe.kimg_at(self.step)

    @property
    def counters(self) -> dict[str, int]:
        """The counters in the form that `TrainingState.load` takes."""
        return encode(self.document.counters)

    def arrays(self) -> Arrays:
        return safetensors.numpy.load_file(self.path)

    def arrays_for(self, recipe: Recipe) -> Arrays:
        """Returns the arrays for going on under `recipe`, which may call for another p."""
        return self.arrays() | {"augment_p": np.array(recipe.p_after(self.recipe, self.augment_p), np.float64)}

    def progress_for(self, recipe: Recipe) -> Progress:
        """Returns the progress for going on under `recipe`, whose batch may be another."""
        progress = copy.deepcopy(self.document.progress)
        if recipe.batch != self.recipe.batch:
            progress.tick_carry = progress.tick_images(self.step, self.recipe)
            progress.tick_start = self.step
        return progress


def write_checkpoint(folder: Path, document: CheckpointDocument, arrays: Arrays) -> Path:
    path = folder / f"training-state-{document.counters.step:09}.safetensors"
    metadata = {"sha256": _BLANK.decode(), _DOCUMENT_KEY: json.dumps({"format": _FORMAT, **encode(document)})}
    data = safetensors.numpy.save(arrays, metadata)
    found = _CHECKSUM.search(data)
    assert found is not None
    with atomic_write(path) as file:
        file.write(data[: found.start(1)] + hashlib.sha256(data).hexdigest().encode())
        file.write(memoryview(data)[found.end(1) :])
    return path


def checkpoint_files(folder: Path) -> list[Path]:
    """Returns the folder's checkpoints, the newest first."""
    return sorted((folder / name for name in os.listdir(folder) if CHECKPOINT_NAME.fullmatch(name)), key=step_of)[::-1]


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.stem.rpartition("-")[2])


def thin_checkpoints(folder: Path, keep: int, spared: Collection[int] = ()) -> None:
    """Deletes all but `keep` checkpoints. The last two stay, and the ages of the rest grow by about equal factors.

    The checkpoints of the `spared` steps are kept too, and do not count towards `keep`.
    """
    paths = [path for path in checkpoint_files(folder) if step_of(path) not in spared]
    while len(paths) > keep:
        newest = step_of(paths[0])
        # The last age is that of step 0, which a run can return to without a checkpoint.
        ages = [*(newest - step_of(path) for path in paths), newest]
        # Deleting a checkpoint leaves a gap, measured as the ratio of its two neighbours' ages.
        gaps = {place: ages[place + 1] / max(ages[place - 1], 1) for place in range(2, len(paths))}
        paths.pop(-1 if ages[-2] == newest else min(gaps, key=gaps.__getitem__)).unlink()


def newest_checkpoint(folder: Path) -> tuple[Checkpoint | None, list[str]]:
    """Returns the newest intact checkpoint, or None if there has never been one, and a warning for each newer one."""
    damaged: list[str] = []
    for path in checkpoint_files(folder):
        if is_whole(path):
            return _open(path), [f"Warning: {name} is cut short or damaged, so using {path.name}." for name in damaged]
        damaged.append(path.name)
    if damaged:
        raise InputError(
            f"Every checkpoint in {folder} is cut short or damaged: {', '.join(damaged)}. "
            "To start a new run from its weights, give --resume one of its snapshots."
        )
    return None, []


def checkpoint_at(path: Path) -> Checkpoint:
    if not is_whole(path):
        raise InputError(f"{path} is cut short or damaged.")
    return _open(path)


def unchecked_checkpoints(folder: Path) -> Iterator[Checkpoint]:
    """Yields the checkpoints that open, the newest first. Unlike `newest_checkpoint`, it reads no weights."""
    for path in checkpoint_files(folder):
        with suppress(OSError, _DamagedDocument, safetensors.SafetensorError):
            yield _open(path)


def is_whole(path: Path) -> bool:
    """Says whether the file matches the checksum in its header."""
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
    except OSError:
        # On a failing disk, an earlier checkpoint may still be readable.
        return False
    return digest.hexdigest().encode() == found[1]


def _open(path: Path) -> Checkpoint:
    with safetensors.safe_open(path, "numpy") as file:
        version = salvage(parse_object((file.metadata() or {}).get(_DOCUMENT_KEY, "").encode()), _Version)
        if version.format > _FORMAT:
            raise InputError(f"{path} has format {version.format}, and needs a newer stylegan2-hetero.")
        try:
            document = decode(version.extra, CheckpointDocument)
            width, height = parse_size(str(document.dataset.resolution))
        except (*MISMATCH, InputError) as error:
            raise _DamagedDocument(f"{path} is damaged: {first_line(error)}.") from None
        shape = ImageShape(document.dataset.channels, height, width)
        names = file.keys()
        return Checkpoint(
            path,
            document,
            Contents(file.get_tensor(CHECKSUMS), document.dataset.labels, shape),
            augment_p=float(file.get_tensor("augment_p")) if "augment_p" in names else 0.0,
            label_width=file.get_slice(_LABEL_INPUT).get_shape()[1] if _LABEL_INPUT in names else 0,
        )


def keep_checksums(folder: Path, contents: Contents) -> None:
    """Saves the checksums of a dataset that the run is leaving, so that --reproduce can pick out those images."""
    with atomic_write(_checksums_path(folder, contents.digest)) as file:
        file.write(contents.checksums.astype("<u4").tobytes())


def kept_checksums(folder: Path, digest: str) -> list[int] | None:
    try:
        return np.frombuffer(_checksums_path(folder, digest).read_bytes(), "<u4").tolist()
    except (OSError, ValueError):
        return None


def _checksums_path(folder: Path, digest: str) -> Path:
    return folder / f"dataset-{digest}.crc32"
