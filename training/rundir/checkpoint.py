"""Checkpoints, from which a run continues: safetensors, with a JSON document and a checksum in its metadata.

docs/reference/formats.md describes the format. Nothing here needs torch.
"""

import copy
import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from dnnlib.errors import InputError, RunError
from dnnlib.files import atomic_write
from training.config.recipe import Recipe
from training.config.sizes import ImageShape, parse_size
from training.data.contents import Contents

FORMAT = 1
CHECKPOINT_NAME = re.compile(r"training-state-([0-9]+)\.safetensors")
CHECKSUMS = "dataset.checksums"

_LABEL_INPUT = "G.mapping.embed.weight"
_BLANK = b"0" * 64  # a placeholder for the checksum while that is computed
_CHECKSUM = re.compile(rb'"sha256":"([0-9a-f]{64})"')  # inside the document, quotes are escaped
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_PERSISTENT = 16  # The run ends once this many gradients of one phase in a row are not finite.

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's document and its small tensors. The weights stay in the file until they are asked for."""

    path: Path
    document: dict[str, Any]
    contents: Contents
    augment_p: float
    label_width: int

    @property
    def step(self) -> int:
        return self.document["counters"]["step"]

    @property
    def recipe(self) -> Recipe:
        return Recipe.from_document(self.document["recipe"])

    @property
    def kimg(self) -> float:
        return self.recipe.kimg_at(self.step)

    def arrays(self) -> Arrays:
        return safetensors.numpy.load_file(self.path)

    def arrays_for(self, recipe: Recipe) -> Arrays:
        """Returns the arrays for going on under `recipe`, which may call for another p."""
        return self.arrays() | {"augment_p": np.array(recipe.p_after(self.recipe, self.augment_p), np.float64)}

    def progress_for(self, recipe: Recipe) -> "Progress":
        """Returns the progress for going on under `recipe`, whose batch may be another."""
        progress = Progress(**copy.deepcopy(self.document["progress"]))
        if recipe.batch != self.recipe.batch:
            progress.tick_carry = progress.tick_images(self.step, self.recipe.batch)
            progress.tick_start = self.step
        return progress


def write_checkpoint(folder: Path, document: dict[str, Any], arrays: Arrays) -> Path:
    path = folder / f"training-state-{document['counters']['step']:09}.safetensors"
    metadata = {"sha256": _BLANK.decode(), "stylegan2-hetero": json.dumps({"format": FORMAT, **document})}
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

    Those of the `spared` steps stay besides.
    """
    paths = [path for path in checkpoint_files(folder) if step_of(path) not in spared]
    while len(paths) > keep:
        newest = step_of(paths[0])
        ages = [*(newest - step_of(path) for path in paths), newest]  # The run's beginning needs no checkpoint.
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
        with suppress(OSError, json.JSONDecodeError, safetensors.SafetensorError):
            yield _open(path)


def is_whole(path: Path) -> bool:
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


def _open(path: Path) -> Checkpoint:
    with safetensors.safe_open(path, "numpy") as file:
        document = json.loads(file.metadata()["stylegan2-hetero"])
        if document["format"] > FORMAT:
            raise InputError(f"{path} has format {document['format']}, and needs a newer stylegan2-hetero.")
        dataset = document["dataset"]
        width, height = parse_size(str(dataset["resolution"]))
        shape = ImageShape(dataset["channels"], height, width)
        names = file.keys()
        return Checkpoint(
            path,
            document,
            Contents(file.get_tensor(CHECKSUMS), dataset["labels"], shape),
            augment_p=float(file.get_tensor("augment_p")) if "augment_p" in names else 0.0,
            label_width=file.get_slice(_LABEL_INPUT).get_shape()[1] if _LABEL_INPUT in names else 0,
        )


class Diverged(RunError):
    """The gradients or the weights are no longer finite."""

    step = -1  # at which that was found


def diverged(finding: str) -> Diverged:
    """Returns the error for a run that has diverged, with advice."""
    return Diverged(f"{finding} Try a lower --glr and --dlr, a higher --gamma, or --precision fp32.")


@dataclass
class Progress:
    """How far a run's log has got, and what it has yet to report. A checkpoint keeps it."""

    tick: int = 0  # the one under way
    tick_start: int = 0  # its first step, or its first at the present batch
    tick_carry: int = 0  # the images that it had before the batch changed
    seconds: float = 0  # of the whole run
    tick_seconds: float = 0
    snapshot_due: bool = False  # at the checkpoint's step; the checkpoint is written before the snapshot
    metrics_due: bool = False  # likewise
    statistics: dict[str, list[float]] = field(default_factory=dict)  # the tick's counts, sums and sums of squares
    not_finite: dict[str, int] = field(default_factory=dict)  # the tick's gradients, by phase
    streaks: dict[str, int] = field(default_factory=dict)  # how many in a row were not finite, by phase
    unreadable: list[str] = field(default_factory=list)  # the images that were replaced
    returned_to: int | None = None  # the step that the run was last taken back to, after it had diverged

    @property
    def gradients_finite(self) -> bool:
        """Whether the latest gradient of every phase was finite."""
        return not any(self.streaks.values())

    def count(self, gradients: Iterable[tuple[str, bool]]) -> None:
        """Counts the gradients that were not finite, from (phase, finite) pairs. Raises if a phase has diverged."""
        for phase, finite in gradients:
            self.streaks[phase] = 0 if finite else self.streaks.get(phase, 0) + 1
            if not finite:
                self.not_finite[phase] = self.not_finite.get(phase, 0) + 1
            if self.streaks[phase] >= _PERSISTENT:
                raise diverged(f"The gradient of {phase} was not finite {_PERSISTENT} times in a row.")

    def tick_images(self, step: int, batch: int) -> int:
        return self.tick_carry + (step - self.tick_start) * batch

    def start_tick(self, step: int) -> None:
        self.tick = self.tick + 1
        self.tick_start = step
        self.tick_carry = 0
        self.tick_seconds = 0
        self.statistics = {}
        self.not_finite = {}
