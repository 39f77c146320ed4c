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

_AHEAD = 4  # images for each thread, so that one slow image does not idle the others
_HUGE_PIXELS = 100_000_000
_one_huge_image = threading.Lock()  # each takes gigabytes

_In = TypeVar("_In")
_Out = TypeVar("_Out")


class Verdict(enum.Enum):
    FINE = enum.auto()
    TOO_SMALL = enum.auto()  # for center-crop-wide
    UNDER_MIN_SIZE = enum.auto()
    ODD_SIZED = enum.auto()
    UNREADABLE = enum.auto()


class Result(NamedTuple):
    item: Item
    verdict: Verdict
    problem: str = ""
    image: Image.Image | None = None
    png: bytes = b""
    signature: Signature | None = None
    stretched: bool = False
    enlarged: bool = False


class Findings(NamedTuple):
    """What a look at the images' headers has shown, and at the values of those that have more than 8 bits."""

    grey: bool
    transparent: bool
    sizes: collections.Counter[tuple[int, int]]
    levels: Survey


def look_at(items: Iterable[Item], background: Colour, min_size: int) -> Findings:
    grey = True
    transparent = False
    sizes = collections.Counter[tuple[int, int]]()
    levels = Survey()
    for item in items:
        with suppress(InputError), item.open() as image:  # A bad image is reported later, when it is converted.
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

    size: tuple[int, int] | None  # None if no size was asked for, and no image has a size that can be trained on
    channels: int
    shape: Shape | None
    background: Colour
    levels: Range | None
    min_size: int

    def run(self, items: Iterable[Item], workers: int, encode: bool) -> Generator[Result, None, None]:
        """Converts the items, and yields the results in order."""
        return _mapped(lambda item: self._convert(item, encode), items, workers)

    def close_ups(self, items: Iterable[tuple[int, Item]], workers: int) -> Iterator[tuple[int, Image.Image]]:
        """Reads the items again, each with its place. One that has become unreadable is passed over."""

        def read(placed: tuple[int, Item]) -> tuple[int, Image.Image] | None:
            with suppress(InputError), _in_turn(placed[1]) as image:
                return placed[0], close_up(picture(image, self.channels, self.background, self.levels))
            return None

        return filter(None, _mapped(read, items, workers))

    def _convert(self, item: Item, encode: bool) -> Result:
        shape = self.shape
        try:
            with _in_turn(item) as image:
                if min(image.size) < self.min_size:
                    return Result(item, Verdict.UNDER_MIN_SIZE)
                shown = picture(image, self.channels, self.background, self.levels)
                shaped = shape.apply(shown) if shape else shown
                if shaped is None:
                    return Result(item, Verdict.TOO_SMALL)
                signature = signature_of(shown, item.label)
                if shaped.size != self.size:
                    problem = f"{item.name} is {shaped.width}x{shaped.height}"
                    return Result(item, Verdict.ODD_SIZED, problem, signature=signature)
                changes = (shape.stretches(shown), shape.enlarges(shown)) if shape else (False, False)
                shaped = shaped.copy() if shaped is image else shaped  # which is about to be closed
        except InputError as error:
            return Result(item, Verdict.UNREADABLE, str(error))
        png = io.BytesIO()
        if encode:
            shaped.save(png, "PNG", compress_level=0)  # quick to read in training
        return Result(item, Verdict.FINE, "", shaped, png.getvalue(), signature, *changes)


def _mapped(work: Callable[[_In], _Out], items: Iterable[_In], workers: int) -> Generator[_Out, None, None]:
    """Yields the results in order, and takes few items ahead. Threads suffice, since Pillow releases the GIL."""
    pool = ThreadPoolExecutor(workers)
    pending = collections.deque[Future[_Out]]()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > _AHEAD * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def _in_turn(item: Item) -> Iterator[Image.Image]:
    with item.open() as image, _one_huge_image if image.width * image.height > _HUGE_PIXELS else nullcontext():
        yield image
