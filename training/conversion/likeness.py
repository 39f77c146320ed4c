"""Confirms, by a close look, that images whose thumbnails are alike show one picture."""

import os
import zlib
from typing import IO

import numpy as np
from numpy.typing import NDArray
from PIL import Image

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
