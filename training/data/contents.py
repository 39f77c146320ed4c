"""Identifies a dataset by its contents, wherever it lies and whether it is a folder or a zip."""

import hashlib
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from dnnlib.files import Memo
from training.config.sizes import ImageShape

if TYPE_CHECKING:  # Importing it sets Pillow's limits, which a program that only reads a run folder must keep.
    from training.data.dataset import Dataset

_LARGE_BYTES = 1 << 29  # A larger folder gets a notice while it is read, and its checksums are cached.
_READERS = 8

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Contents:
    """The checksums that identify a dataset's images and labels."""

    checksums: NDArray[np.uint32]  # of each image's file, in order
    labels: str  # a digest of the labels
    shape: ImageShape

    @property
    def digest(self) -> str:
        rest = f"{self.labels} {self.shape.size} {self.shape.channels}".encode()
        return hashlib.sha256(self.checksums.astype("<u4").tobytes() + rest).hexdigest()[:16]


def read_contents(dataset: "Dataset") -> Contents:
    labels = dataset.labels.values[: len(dataset.names)]
    digest = hashlib.sha256(f"{dataset.labels.width} ".encode() + labels.astype("<f8").tobytes()).hexdigest()[:16]
    return Contents(np.array(_checksums(dataset), np.uint32), digest, dataset.shape)


def _checksums(dataset: "Dataset") -> list[int]:
    archive = dataset.archive

    def checksum(name: str) -> int:
        try:
            return archive.checksum(name)
        except OSError:  # The loader will name the file, and replace it.
            return 0

    if not archive.is_folder:
        return list(map(checksum, dataset.names))
    stamps = [_stamp(os.path.join(archive.path, name)) for name in dataset.names]
    size = sum(size for size, _ in stamps)
    memo = Memo("datasets", (archive.path, dataset.names, stamps))
    if known := memo.get("checksums"):
        return known
    if size > _LARGE_BYTES:
        _log.info(f"Reading {size / 2**30:.1f} GiB of images once, to know them by content.")
    with ThreadPoolExecutor(_READERS) as pool:
        checksums = list(pool.map(checksum, dataset.names))
    if size > _LARGE_BYTES:
        memo.put("checksums", checksums)
    return checksums


def _stamp(path: str) -> tuple[int, int]:
    try:
        status = os.stat(path)
    except OSError:
        return 0, 0
    return status.st_size, status.st_ctime_ns
