"""Finds the images that are copies of others: exact ones, or the same picture at another size or quality.

Each image is reduced to a thumbnail of 12 x 12. The thumbnails are sorted several times, by which side of some random
planes they lie on, and each is compared only with its neighbours. So time and memory follow the number of images.
Those that look alike are then read again, and compared closely.

Confirms, by a close look, that images whose thumbnails are alike show one picture.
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

_MOST_SIDE = 512
# Compression and resizing change a picture a little in many places, and an edit changes it much in a few. So the
# largest difference is held against the one that most pixels stay within, and against a fixed limit.
_MOST_PIXELS = 0.97
_MOST_EDGES = 0.75  # In a drawing, only the edges change.
_EDGE = 8  # levels between a pixel and its surroundings
_MOST_OF_USUAL = 5
_ROUNDING = 2
_LIMITS = np.array([24, 40, 40, 24])  # in luma, the two chromas, which JPEG keeps less well, and alpha
_YCBCR = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]], np.float32)


def visible(image: Image.Image) -> Image.Image:
    """Returns the image with its colours multiplied by any alpha, so that the invisible ones do not count."""
    return image.convert("RGBa") if image.mode == "RGBA" else image


def close_up(image: Image.Image) -> Image.Image:
    """Returns the copy of an image that is compared."""
    image = visible(image).copy()  # `thumbnail` works in place.
    image.thumbnail((_MOST_SIDE, _MOST_SIDE), Image.Resampling.LANCZOS)
    return image


def show_one_picture(this: Image.Image, that: Image.Image) -> bool:
    """Compares two close-ups at the smaller's size."""
    size = min(this.size, that.size)
    first, second = (np.atleast_3d(np.asarray(one.resize(size, Image.Resampling.LANCZOS))) for one in (this, that))
    gaps = (first.astype(np.float32) - second).transpose(2, 0, 1)  # [channels, height, width]
    if len(gaps) > 1:
        gaps[:3] = np.einsum("dc,chw->dhw", _YCBCR, gaps[:3])
    gaps = np.abs(_smoothed(gaps)).reshape(len(gaps), -1)
    usual = np.quantile(gaps, _MOST_PIXELS, axis=1)
    planes = first.astype(np.float32).transpose(2, 0, 1)
    if (edges := np.abs(planes - _smoothed(planes)).max(0).ravel() > _EDGE).any():
        usual = np.maximum(usual, np.quantile(gaps[:, edges], _MOST_EDGES, axis=1))
    usual[1:3] = usual[1:3].max(initial=0)
    return bool((gaps.max(1) <= np.minimum(_ROUNDING + _MOST_OF_USUAL * usual, _LIMITS[: len(gaps)])).all())


class CloseUps:
    """Close-ups by their images' places. They are kept in a file, since every frame of a video may need one."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._entries: dict[int, tuple[int, int, str, tuple[int, int]]] = {}

    def __contains__(self, place: int) -> bool:
        return place in self._entries

    def __getitem__(self, place: int) -> Image.Image:
        start, length, mode, size = self._entries[place]
        self._file.seek(start)
        return Image.frombytes(mode, size, zlib.decompress(self._file.read(length)))

    def add(self, place: int, image: Image.Image) -> None:
        start = self._file.seek(0, os.SEEK_END)
        self._entries[place] = start, self._file.write(zlib.compress(image.tobytes(), 1)), image.mode, image.size


def _smoothed(planes: NDArray[np.float32]) -> NDArray[np.float32]:
    """Averages each pixel with its neighbours, which lessens noise more than it does a feature."""
    padded = np.pad(planes, [(0, 0), (1, 1), (1, 1)], "edge")
    rows = padded[:, :-2] + 2 * padded[:, 1:-1] + padded[:, 2:]
    return (rows[..., :-2] + 2 * rows[..., 1:-1] + rows[..., 2:]) / 16


_SIDE = 12
_SORTS = 12
_PLANES = 32  # for each sort
_NEIGHBOURS = 2
_CHUNK = 4096
_CLOSE_LOOKS = 8  # Each image is compared closely with so many others: those whose thumbnails are nearest.
_RECENT = 256  # They are sought among so many of the latest distinct pictures of its group.
# Two thumbnails are alike if their root mean square difference is within both of the first two limits, no
# value differs by more than the third, and their proportions agree.
_MOST_RMS = 3.0
_MOST_OF_CONTRAST = 0.06
_MOST_ANYWHERE = 12
_MOST_STRETCH = 0.03

Indices = NDArray[np.int64]
Reader = Callable[[set[int]], Iterable[tuple[int, Image.Image]]]  # gives the close-ups of those places


class Signature(NamedTuple):
    digest: int  # of the pixels
    label: int  # a digest too. Images with different labels are not copies.
    thumbnail: bytes
    width: int
    height: int


class Copy(NamedTuple):
    original: int  # the place of the image that is kept: the largest, and of those the first
    exact: bool


def signature_of(image: Image.Image, label: Label | str | None) -> Signature:
    small = visible(image).resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, reducing_gap=8)
    digest = _digest(repr((image.size, label)).encode(), image.tobytes())
    return Signature(digest, _digest(repr(label).encode()), small.tobytes(), *image.size)


class Signatures:
    """The signatures of many images, of one mode, at about 500 bytes each."""

    def __init__(self) -> None:
        self._thumbnails = bytearray()
        self._numbers = array.array("q")

    def add(self, place: int, signature: Signature) -> None:
        self._thumbnails += signature.thumbnail
        self._numbers.extend((place, signature.digest, signature.label, signature.width, signature.height))

    def copies(self, read: Reader) -> dict[int, Copy]:
        """Returns the copies, by their places."""
        if not self._numbers:
            return {}
        places, digests, self._labels, widths, heights = np.array(self._numbers, np.int64).reshape(-1, 5).T
        self._pictures = np.frombuffer(self._thumbnails, np.uint8).reshape(len(places), -1)
        self._shapes = np.log(widths / heights)
        _, firsts, kinds = np.unique(digests, return_index=True, return_inverse=True)
        standing = np.argsort(np.argsort(-widths * heights, kind="stable"))  # the best copy has the lowest

        # Each image is held against its neighbour's original, so that a slow pan in a video does not become one image.
        original = np.arange(len(places))
        pairs = {(max(pair), min(pair)) for pair in self._alike_neighbours(np.sort(firsts), standing)}
        by_standing = np.argsort(standing)
        for worse, better in (by_standing[list(pair)] for pair in sorted(pairs)):
            if original[worse] == worse and self._are_alike(worse[None], original[better][None])[0]:
                original[worse] = original[better]
        groups = collections.defaultdict[int, list[int]](list)
        for row in by_standing[original[by_standing] != by_standing]:
            groups[original[row]].append(row)
        kept = self._confirmed([[best, *rest] for best, rest in groups.items()], places, read)[firsts[kinds]]
        found = np.flatnonzero(kept != np.arange(len(places)))
        return {int(places[n]): Copy(int(places[kept[n]]), bool(digests[n] == digests[kept[n]])) for n in found}

    def _confirmed(self, groups: list[list[int]], places: Indices, read: Reader) -> Indices:
        """Returns each row's original. A group's rows look alike, and the best comes first."""
        original = np.arange(len(places))
        if not groups:
            return original
        try:
            with tempfile.TemporaryFile() as file:
                close_ups = CloseUps(file)
                for place, image in read({int(places[row]) for group in groups for row in group}):
                    close_ups.add(place, image)
                for group in groups:
                    distinct: list[int] = []
                    for row in (row for row in group if places[row] in close_ups):
                        image = close_ups[places[row]]
                        nearest = self._nearest(row, distinct)
                        same = (other for other in nearest if show_one_picture(image, close_ups[places[other]]))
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
        others = others[-_RECENT:]
        gaps = np.square(self._pictures[others].astype(np.int32) - self._pictures[row]).sum(1)
        return [others[n] for n in np.argsort(gaps, kind="stable")[:_CLOSE_LOOKS]]

    def _alike_neighbours(self, rows: Indices, standing: Indices) -> Iterator[list[int]]:
        """Yields the standings of pairs that look alike."""
        planes = np.random.RandomState(0).randn(self._pictures.shape[1], _SORTS * _PLANES).astype(np.float32)
        planes -= planes.mean(0)  # so that brightness does not put all images on one side
        chunks = np.array_split(rows, math.ceil(len(rows) / _CHUNK) or 1)
        sides = [np.packbits(self._pictures[chunk].astype(np.float32) @ planes > 0, axis=1) for chunk in chunks]
        for keys in np.concatenate(sides).view(">u4").T:
            order = rows[np.lexsort((standing[rows], keys, self._labels[rows]))]
            for gap in range(1, _NEIGHBOURS + 1):
                for start in range(0, len(order) - gap, _CHUNK):
                    later = order[start + gap : start + gap + _CHUNK]
                    pairs = np.stack([order[start : start + len(later)], later])
                    yield from standing[pairs[:, self._are_alike(*pairs)]].T.tolist()

    def _are_alike(self, these: Indices, those: Indices) -> NDArray[np.bool_]:
        gaps = self._pictures[these].astype(np.int16) - self._pictures[those]
        alike = (np.abs(gaps).max(1) <= _MOST_ANYWHERE) & (self._labels[these] == self._labels[those])
        alike &= np.abs(self._shapes[these] - self._shapes[those]) <= _MOST_STRETCH
        near = np.flatnonzero(alike)
        contrast = self._pictures[these[near]].reshape(-1, _SIDE**2, gaps.shape[1] // _SIDE**2).std(1).mean(1)
        alike[near] = np.sqrt(np.square(gaps[near]).mean(1)) <= np.minimum(
            _MOST_OF_CONTRAST * contrast + 0.5, _MOST_RMS
        )
        return alike


def _digest(*parts: bytes) -> int:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return int.from_bytes(digest.digest()[:8], "little", signed=True)
