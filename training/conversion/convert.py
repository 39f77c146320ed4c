"""Converts a source's images, many at once, and delivers them in order."""

import collections
import enum
import io
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from PIL import Image

from dnnlib.errors import InputError
from training.conversion.copies import Signature, close_up, signature_of
from training.conversion.items import Item
from training.conversion.shaping import Shape
from training.data.images import Colour, header_of, picture
from training.data.levels import Range, Survey

# Each thread has this many images queued, so that one slow image does not leave the other threads idle.
_QUEUED_PER_THREAD = 4
# An image above this size takes gigabytes, so only one is decoded at a time.
_HUGE_PIXELS = 100_000_000
_huge_image_lock = threading.Lock()

_In = TypeVar("_In")
_Out = TypeVar("_Out")


class Verdict(enum.Enum):
    FINE = enum.auto()
    TOO_SMALL_FOR_WIDE = enum.auto()
    UNDER_MIN_SIZE = enum.auto()
    ODD_SIZED = enum.auto()
    UNREADABLE = enum.auto()


class Result(NamedTuple):
    """What has become of one item. `problem` is the line that reports a faulty one."""

    item: Item
    verdict: Verdict
    problem: str = ""
    image: Image.Image | None = None
    png: bytes = b""
    signature: Signature | None = None
    stretched: bool = False
    enlarged: bool = False


class Findings(NamedTuple):
    """What the images' headers show, and for images of more than 8 bits also their values."""

    grey: bool
    transparent: bool
    sizes: collections.Counter[tuple[int, int]]
    levels: Survey


def survey_headers(items: Iterable[Item], background: Colour, min_size: int) -> Findings:
    grey = True
    transparent = False
    sizes = collections.Counter[tuple[int, int]]()
    levels = Survey()
    for item in items:
        # A bad image is reported later, when it is converted.
        with suppress(InputError), item.open() as image:
            header = header_of(image, background)
            if min(header.width, header.height) >= min_size:
                grey &= header.grey
                transparent |= header.transparent
                sizes[header.width, header.height] += 1
                if header.deep:
                    levels.add(image)
    return Findings(grey, transparent, sizes, levels)


@dataclass(frozen=True)
class Conversion:
    """What every image of the sources is converted to."""

    # The size is None if none was asked for, and no image has one that can be trained on.
    size: tuple[int, int] | None
    channels: int
    shape: Shape | None
    background: Colour
    levels: Range | None
    min_size: int

    def run(self, items: Iterable[Item], workers: int, encode: bool) -> Generator[Result, None, None]:
        """Converts the items, and yields the results in order."""
        return _map_in_threads(lambda item: self._convert(item, encode), items, workers)

    def close_ups(self, items: Iterable[tuple[int, Item]], workers: int) -> Iterator[tuple[int, Image.Image]]:
        """Yields the close-up of each item, with its index. An item that has become unreadable is skipped."""

        def read(indexed: tuple[int, Item]) -> tuple[int, Image.Image] | None:
            index, item = indexed
            with suppress(InputError), _open_in_turn(item) as image:
                return index, close_up(picture(image, self.channels, self.background, self.levels))
            return None

        return filter(None, _map_in_threads(read, items, workers))

    def _convert(self, item: Item, encode: bool) -> Result:
        shape = self.shape
        try:
            with _open_in_turn(item) as image:
                if min(image.size) < self.min_size:
                    return Result(item, Verdict.UNDER_MIN_SIZE)
                shown = picture(image, self.channels, self.background, self.levels)
                shaped = shape.apply(shown) if shape else shown
                if shaped is None:
                    return Result(item, Verdict.TOO_SMALL_FOR_WIDE)
                signature = signature_of(shown, item.label)
                if shaped.size != self.size:
                    problem = f"{item.name} is {shaped.width}x{shaped.height}"
                    return Result(item, Verdict.ODD_SIZED, problem, signature=signature)
                changes = (shape.stretches(shown), shape.enlarges(shown)) if shape else (False, False)
                # The opened image is about to be closed, so the result must not be that very object.
                shaped = shaped.copy() if shaped is image else shaped
        except InputError as error:
            return Result(item, Verdict.UNREADABLE, str(error))
        png = io.BytesIO()
        if encode:
            # An uncompressed PNG is the quickest to read in training.
            shaped.save(png, "PNG", compress_level=0)
        return Result(item, Verdict.FINE, "", shaped, png.getvalue(), signature, *changes)


def _map_in_threads(work: Callable[[_In], _Out], items: Iterable[_In], workers: int) -> Generator[_Out, None, None]:
    """Maps in order, like `Executor.map`, but reads only a few items ahead. Pillow releases the GIL as it works."""
    pool = ThreadPoolExecutor(workers)
    pending = collections.deque[Future[_Out]]()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > _QUEUED_PER_THREAD * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def _open_in_turn(item: Item) -> Iterator[Image.Image]:
    with item.open() as image, _huge_image_lock if image.width * image.height > _HUGE_PIXELS else nullcontext():
        yield image
