"""Writes the commands' pictures."""

import collections
import itertools
import math
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from PIL import Image

from dnnlib.errors import InputError
from training.commands.outputs import output_file
from training.config.sizes import spell_size

_MAX_GRID_PIXELS = 1 << 28
_SAVING_THREADS = 4


def save_png(image: Image.Image, path: Path) -> None:
    with output_file(path) as file:
        image.save(file, "PNG")


@contextmanager
def saving() -> Iterator[Callable[[Image.Image, Path], None]]:
    """Yields a `save_png` that works in the background, since a card draws far faster than a core compresses."""
    pending: collections.deque[Future[None]] = collections.deque()

    def save(image: Image.Image, path: Path) -> None:
        pending.append(pool.submit(save_png, image, path))
        if len(pending) > 2 * _SAVING_THREADS:
            pending.popleft().result()

    with ThreadPoolExecutor(_SAVING_THREADS) as pool:
        yield save
    for future in pending:
        future.result()


class ImageGrid:
    """A grid of pictures of one width and height, on black or on nothing."""

    def __init__(self, rows: int, columns: int, size: tuple[int, int], mode: str) -> None:
        if rows * columns * math.prod(size) > _MAX_GRID_PIXELS:
            raise InputError(
                f"A grid of {rows:,} x {columns:,} images of {spell_size(*size)} px is over the limit of "
                f"{_MAX_GRID_PIXELS // 10**6} megapixels. Use fewer seeds."
            )
        self.image = Image.new(mode, (columns * size[0], rows * size[1]))
        self._size = size

    def put(self, picture: Image.Image, row: int, column: int) -> None:
        self.image.paste(picture, (column * self._size[0], row * self._size[1]))


def tiled(pictures: Iterator[Image.Image], rows: int, columns: int) -> Iterator[Image.Image]:
    """Yields a grid of each `rows * columns` pictures, which fill it row by row."""
    for first in pictures:
        grid = ImageGrid(rows, columns, first.size, first.mode)
        for place, picture in enumerate([first, *itertools.islice(pictures, rows * columns - 1)]):
            grid.put(picture, *divmod(place, columns))
        yield grid.image
