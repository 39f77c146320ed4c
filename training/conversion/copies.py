"""Finds the images that are copies of others: exact ones, or the same picture at another size or quality.

Exact copies have the same digest. Near copies are found in two stages, so that time and memory grow only in proportion
to the number of images:

1. Each image is reduced to a thumbnail of 12 x 12. The thumbnails are sorted several times, by which side of some
   random planes they lie on (locality-sensitive hashing), and each is compared only with its neighbours in that order.
2. Images whose thumbnails are alike are read again, and compared as close-ups of up to 512 px. That tells a copy from
   a picture with a small real difference, such as a sprite with another eye.

An image's index is its position in the sources. Its row is its position among the signatures, which skip the images
that could not be read.
"""

import array
import collections
import hashlib
import math
import os
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dnnlib.errors import ReportedError
from training.data.labels import Label

_THUMBNAIL_SIDE = 12
_SORTS = 12
_PLANES_PER_SORT = 32
_NEIGHBOURS = 2
_CHUNK_ROWS = 4096

# Two thumbnails are alike if the root mean square of their differences is within a fixed limit and within a fraction
# of their contrast, no single value differs by much, and the logarithms of the images' aspect ratios agree.
_MAX_RMS = 3.0
_MAX_RMS_PER_CONTRAST = 0.06
_MAX_THUMBNAIL_DIFFERENCE = 12
_MAX_ASPECT_DIFFERENCE = 0.03

_CLOSE_UP_SIDE = 512
# An image's close-up is compared with at most this many others: those whose thumbnails are nearest to its own.
_MAX_CLOSE_COMPARISONS = 8
# Those others are sought among this many of the latest distinct pictures in its group.
_RECENT_PICTURES = 256

# Compression and resizing change a picture a little in many places, while an edit changes it much in a few. So two
# close-ups show one picture only if their largest difference is at most a few times their typical one, plus rounding.
_MAX_TIMES_TYPICAL = 5
_ROUNDING_LEVELS = 2
# The typical difference is this quantile over all pixels. In a drawing only the edges change, so a lower quantile over
# the edges counts instead, if it is larger. An edge is a pixel that differs from its surroundings by some levels.
_TYPICAL_QUANTILE = 0.97
_TYPICAL_EDGE_QUANTILE = 0.75
_EDGE_LEVELS = 8
# The largest difference must also stay within these, in luma, the two chromas and alpha. JPEG keeps chroma less well.
_MAX_DIFFERENCES = np.array([24, 40, 40, 24])
_RGB_TO_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]], np.float32)

_Integers = NDArray[np.int64]
# This reads the images with those indices again, and yields each index with its close-up.
_CloseUpReader = Callable[[set[int]], Iterable[tuple[int, Image.Image]]]


class Signature(NamedTuple):
    """What is kept of each image in order to find its copies. Images with different labels are never copies."""

    pixel_digest: int
    label_digest: int
    thumbnail: bytes
    width: int
    height: int


class Copy(NamedTuple):
    # This is the index of the image that is kept: the largest, and among equals the first.
    original: int
    exact: bool


def signature_of(image: Image.Image, label: Label | str | None) -> Signature:
    small = _premultiplied(image).resize((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), Image.Resampling.BILINEAR, reducing_gap=8)
    digest = _digest(repr((image.size, label)).encode(), image.tobytes())
    return Signature(digest, _digest(repr(label).encode()), small.tobytes(), *image.size)


def close_up(image: Image.Image) -> Image.Image:
    """Returns the reduced image that the second stage compares."""
    # The image is copied because `thumbnail` works in place.
    image = _premultiplied(image).copy()
    image.thumbnail((_CLOSE_UP_SIDE, _CLOSE_UP_SIDE), Image.Resampling.LANCZOS)
    return image


class Signatures:
    """The signatures of many images, of one mode, at about 500 bytes each."""

    def __init__(self) -> None:
        self._thumbnails = bytearray()
        self._numbers = array.array("q")

    def add(self, index: int, signature: Signature) -> None:
        self._thumbnails += signature.thumbnail
        self._numbers.extend((index, signature.pixel_digest, signature.label_digest, signature.width, signature.height))

    def copies(self, read: _CloseUpReader) -> dict[int, Copy]:
        """Returns the copies, by their indices."""
        if not self._numbers:
            return {}
        indices, digests, self._labels, widths, heights = np.array(self._numbers, np.int64).reshape(-1, 5).T
        self._pictures = np.frombuffer(self._thumbnails, np.uint8).reshape(len(indices), -1)
        self._log_aspects = np.log(widths / heights)
        # Of exact copies, only the first takes part in the comparisons.
        _, firsts, digest_numbers = np.unique(digests, return_index=True, return_inverse=True)
        # The largest image has precedence 0, since it is the best one to keep.
        precedence = np.argsort(np.argsort(-widths * heights, kind="stable"))

        # Each image is compared with its neighbour's original, and not only with the neighbour. Otherwise all the
        # frames of a slow pan would be chained into one group.
        original = np.arange(len(indices))
        pairs = {(max(pair), min(pair)) for pair in self._alike_neighbours(np.sort(firsts), precedence)}
        best_first = np.argsort(precedence)
        for worse, better in (best_first[list(pair)] for pair in sorted(pairs)):
            if original[worse] == worse and self._are_alike(worse[None], original[better][None])[0]:
                original[worse] = original[better]
        groups = collections.defaultdict[int, list[int]](list)
        for row in best_first[original[best_first] != best_first]:
            groups[original[row]].append(row)
        kept = self._confirmed([[best, *rest] for best, rest in groups.items()], indices, read)[firsts[digest_numbers]]
        found = np.flatnonzero(kept != np.arange(len(indices)))
        return {int(indices[n]): Copy(int(indices[kept[n]]), bool(digests[n] == digests[kept[n]])) for n in found}

    def _confirmed(self, groups: list[list[int]], indices: _Integers, read: _CloseUpReader) -> _Integers:
        """Returns each row's original, by the close-ups. A group's thumbnails are alike, and its best row is first."""
        original = np.arange(len(indices))
        if not groups:
            return original
        try:
            with tempfile.TemporaryFile() as file:
                close_ups = _CloseUps(file)
                for index, image in read({int(indices[row]) for group in groups for row in group}):
                    close_ups.add(index, image)
                for group in groups:
                    distinct: list[int] = []
                    for row in (row for row in group if indices[row] in close_ups):
                        image = close_ups[indices[row]]
                        nearest = self._nearest(row, distinct)
                        same = (other for other in nearest if _show_one_picture(image, close_ups[indices[other]]))
                        original[row] = next(same, row)
                        if original[row] == row:
                            distinct.append(row)
        except OSError as error:
            raise ReportedError(
                f"Cannot compare the near copies in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder with more room."
            ) from None
        return original

    def _nearest(self, row: int, others: list[int]) -> list[int]:
        others = others[-_RECENT_PICTURES:]
        differences = np.square(self._pictures[others].astype(np.int32) - self._pictures[row]).sum(1)
        return [others[n] for n in np.argsort(differences, kind="stable")[:_MAX_CLOSE_COMPARISONS]]

    def _alike_neighbours(self, rows: _Integers, precedence: _Integers) -> Iterator[list[int]]:
        """Yields the two precedences of each pair of neighbours whose thumbnails are alike."""
        planes = np.random.RandomState(0).randn(self._pictures.shape[1], _SORTS * _PLANES_PER_SORT).astype(np.float32)
        # Planes whose coefficients sum to zero ignore brightness, which would put all images on one side.
        planes -= planes.mean(0)
        chunks = np.array_split(rows, math.ceil(len(rows) / _CHUNK_ROWS) or 1)
        sides = [np.packbits(self._pictures[chunk].astype(np.float32) @ planes > 0, axis=1) for chunk in chunks]
        for keys in np.concatenate(sides).view(">u4").T:
            order = rows[np.lexsort((precedence[rows], keys, self._labels[rows]))]
            for gap in range(1, _NEIGHBOURS + 1):
                for start in range(0, len(order) - gap, _CHUNK_ROWS):
                    later = order[start + gap : start + gap + _CHUNK_ROWS]
                    pairs = np.stack([order[start : start + len(later)], later])
                    yield from precedence[pairs[:, self._are_alike(*pairs)]].T.tolist()

    def _are_alike(self, these: _Integers, those: _Integers) -> NDArray[np.bool_]:
        differences = self._pictures[these].astype(np.int16) - self._pictures[those]
        alike = (np.abs(differences).max(1) <= _MAX_THUMBNAIL_DIFFERENCE) & (self._labels[these] == self._labels[those])
        alike &= np.abs(self._log_aspects[these] - self._log_aspects[those]) <= _MAX_ASPECT_DIFFERENCE
        near = np.flatnonzero(alike)
        pixels = _THUMBNAIL_SIDE**2
        contrast = self._pictures[these[near]].reshape(-1, pixels, differences.shape[1] // pixels).std(1).mean(1)
        limits = np.minimum(_MAX_RMS_PER_CONTRAST * contrast + 0.5, _MAX_RMS)
        alike[near] = np.sqrt(np.square(differences[near]).mean(1)) <= limits
        return alike


def _show_one_picture(this: Image.Image, that: Image.Image) -> bool:
    """Says whether two close-ups differ only as compression and resizing would make them, at the smaller's size."""
    size = min(this.size, that.size)
    first, second = (np.atleast_3d(np.asarray(one.resize(size, Image.Resampling.LANCZOS))) for one in (this, that))
    differences = (first.astype(np.float32) - second).transpose(2, 0, 1)  # [channels, height, width]
    if len(differences) > 1:
        differences[:3] = np.einsum("dc,chw->dhw", _RGB_TO_YCBCR, differences[:3])
    differences = np.abs(_smoothed(differences)).reshape(len(differences), -1)
    typical = np.quantile(differences, _TYPICAL_QUANTILE, axis=1)
    planes = first.astype(np.float32).transpose(2, 0, 1)
    if (edges := np.abs(planes - _smoothed(planes)).max(0).ravel() > _EDGE_LEVELS).any():
        typical = np.maximum(typical, np.quantile(differences[:, edges], _TYPICAL_EDGE_QUANTILE, axis=1))
    # The two chromas share the larger of their typical differences.
    typical[1:3] = typical[1:3].max(initial=0)
    limits = np.minimum(_ROUNDING_LEVELS + _MAX_TIMES_TYPICAL * typical, _MAX_DIFFERENCES[: len(differences)])
    return bool((differences.max(1) <= limits).all())


class _CloseUps:
    """Close-ups by their images' indices. They are kept in a file, since every frame of a video may need one."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._entries: dict[int, tuple[int, int, str, tuple[int, int]]] = {}

    def __contains__(self, index: int) -> bool:
        return index in self._entries

    def __getitem__(self, index: int) -> Image.Image:
        start, length, mode, size = self._entries[index]
        self._file.seek(start)
        return Image.frombytes(mode, size, zlib.decompress(self._file.read(length)))

    def add(self, index: int, image: Image.Image) -> None:
        start = self._file.seek(0, os.SEEK_END)
        self._entries[index] = start, self._file.write(zlib.compress(image.tobytes(), 1)), image.mode, image.size


def _smoothed(planes: NDArray[np.float32]) -> NDArray[np.float32]:
    """Averages each pixel with its neighbours, which lessens noise more than it does a feature."""
    padded = np.pad(planes, [(0, 0), (1, 1), (1, 1)], "edge")
    rows = padded[:, :-2] + 2 * padded[:, 1:-1] + padded[:, 2:]
    return (rows[..., :-2] + 2 * rows[..., 1:-1] + rows[..., 2:]) / 16


def _premultiplied(image: Image.Image) -> Image.Image:
    """Returns the image with its colours multiplied by any alpha, so that the invisible ones do not count."""
    return image.convert("RGBa") if image.mode == "RGBA" else image


def _digest(*parts: bytes) -> int:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return int.from_bytes(digest.digest()[:8], "little", signed=True)
