"""A folder or zip of images, as training sees it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from dnnlib.errors import InputError
from dnnlib.text import counted, first_few
from training.data.archive import Archive
from training.data.images import Header, decode, header_of, is_image_name, open_image
from training.data.labels import LabelTable, parse_labels

SAMPLE = Path(__file__).with_name("sample") / "fashion-mnist-2k.zip"

MIN_RESOLUTION, MAX_RESOLUTION = 8, 4096
_HEADERS_CHECKED = 5000  # before training, evenly spread; any others are checked when they are read
_MAX_UNREADABLE_SHARE, _MAX_UNREADABLE = 0.01, 10  # whichever is more, but under half of the images
_RESOLUTION_HINT = "Give --resolution N to crop and resize them while loading"


@dataclass(frozen=True)
class Dataset:
    """With `mirror`, index `len(names) + i` is image i flipped."""

    archive: Archive
    names: tuple[str, ...]
    labels: LabelTable  # for every index
    resolution: int
    channels: int
    mirror: bool
    resize: bool
    unreadable: dict[str, str] = field(default_factory=dict, compare=False)  # found by their headers, with the cause

    def __len__(self) -> int:
        return len(self.labels)

    def read(self, indices: Sequence[int]) -> NDArray[np.uint8]:
        """[len(indices), channels, resolution, resolution]"""
        with _naming(self.archive.path):
            return np.array([self._pixels(index) for index in indices], order="C")

    def read_or_replace(self, indices: Sequence[int]) -> tuple[NDArray[np.uint8], dict[str, str]]:
        """The next readable image of its class stands in for an unreadable one. Those are returned, with the cause."""
        unreadable: dict[str, str] = {}

        def first_readable(index: int) -> NDArray[np.uint8]:
            for candidate in self._stand_ins(index):
                try:
                    return self._pixels(candidate)
                except InputError as error:
                    unreadable[self.names[candidate % len(self.names)]] = str(error)
                    self.tolerate(unreadable)
            raise AssertionError("tolerate() refuses long before all have failed")

        return np.array([first_readable(index) for index in indices], order="C"), unreadable

    def tolerate(self, unreadable: dict[str, str]) -> None:
        """Raises if those are too many."""
        with _naming(self.archive.path):
            _tolerate(unreadable, len(self.names))

    def _stand_ins(self, index: int) -> Iterator[int]:
        """The image itself; then the later ones, wrapping round, with those of other classes last."""
        yield index
        count, labels = len(self.names), self.labels.values
        others = index // count * count + (index + np.arange(1, count)) % count
        if labels.ndim == 1:
            others = others[np.argsort(labels[others] != labels[index], kind="stable")]
        yield from map(int, others)

    def _pixels(self, index: int) -> NDArray[np.uint8]:
        flipped, place = divmod(index, len(self.names))
        with _opened(self.archive, self.names[place]) as image:
            self._check(self.names[place], header_of(image))
            return decode(image, self.channels, self.resolution)[:, :, :: -1 if flipped else 1]

    def _check(self, name: str, header: Header) -> None:
        if not self.resize and (header.width, header.height) != (self.resolution, self.resolution):
            raise InputError(f"{name} is {header.width}x{header.height}, unlike the others. {_RESOLUTION_HINT}")
        if self.channels == 1 and not header.grey:
            raise InputError(f"{name} is in colour, unlike the others")


def open_dataset(
    path: Path,
    *,
    cond: bool = False,
    mirror: bool = False,
    subset: int | None = None,
    seed: int = 0,
    resolution: int | None = None,
    rgb: bool = False,
) -> Dataset:
    if resolution is not None and not _is_trainable(resolution):
        raise InputError(
            f"--resolution {resolution}: expected a power of two from {MIN_RESOLUTION} to {MAX_RESOLUTION}."
        )
    with _naming(path):
        if not os.path.exists(path):
            raise InputError("there is no such file or folder")
        archive = Archive(Path(os.path.abspath(path)))
        files = archive.names()
        names = list(filter(is_image_name, files))
        if not names:
            raise InputError("it holds no images")
        labels = _read_labels(archive, files, names) if cond else LabelTable.empty(len(names))

        kept = np.arange(len(names))
        if subset is not None:
            if subset > len(names):
                raise InputError(f"--subset {subset} is more than its {counted(len(names), 'image')}")
            np.random.RandomState(seed).shuffle(kept)
            kept = np.sort(kept[:subset])
        names = [names[index] for index in kept]

        headers, unreadable = _read_headers(archive, names[:: -(-len(names) // _HEADERS_CHECKED)])
        _tolerate(unreadable, len(names))
        return Dataset(
            archive,
            tuple(names),
            labels.select(np.tile(kept, 2 if mirror else 1)),
            resolution=resolution or _common_side(headers),
            channels=1 if not rgb and all(header.grey for header in headers.values()) else 3,
            mirror=mirror,
            resize=resolution is not None,
            unreadable=unreadable,
        )


def _is_trainable(side: int) -> bool:
    return MIN_RESOLUTION <= side <= MAX_RESOLUTION and side.bit_count() == 1


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"--data {path}: {error}.") from None


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except UnidentifiedImageError:
        raise InputError(f"{name} is not an image") from None
    except Exception as error:  # decoders and zip members fail in many ways
        raise InputError(f"{name} cannot be read ({error})") from None


@contextmanager
def _opened(archive: Archive, name: str) -> Iterator[Image.Image]:
    with _reading(name), archive.open(name) as file, open_image(file) as image:
        yield image


def _read_labels(archive: Archive, files: list[str], names: list[str]) -> LabelTable:
    top = names[0].partition("/")[0] + "/"  # zipping a folder puts everything under its name
    if "dataset.json" in files or not all(name.startswith(top) for name in names):
        top = ""
    if f"{top}dataset.json" not in files:
        raise InputError("--cond needs labels, and there is no dataset.json")
    with _reading("dataset.json"), archive.open(f"{top}dataset.json") as file:
        data = file.read()
    return parse_labels(data, [name.removeprefix(top) for name in names])


def _read_headers(archive: Archive, names: list[str]) -> tuple[dict[str, Header], dict[str, str]]:
    headers, unreadable = {}, {}
    for name in names:
        try:
            with _opened(archive, name) as image:
                headers[name] = header_of(image)
        except InputError as error:
            unreadable[name] = str(error)
    return headers, unreadable


def _tolerate(unreadable: dict[str, str], images: int) -> None:
    limit = min(max(_MAX_UNREADABLE, int(_MAX_UNREADABLE_SHARE * images)), (images - 1) // 2)
    if len(unreadable) > limit:
        raise InputError(
            f"too many images cannot be used, where {limit:,} could be replaced: {first_few(list(unreadable.values()))}"
        )


def _common_side(headers: dict[str, Header]) -> int:
    examples = {(header.width, header.height): name for name, header in reversed(headers.items())}
    (width, height), *others = examples
    if others or width != height or not _is_trainable(width):
        found = first_few([f"{name} is {size[0]}x{size[1]}" for size, name in examples.items()])
        raise InputError(
            f"the images must be squares of one size, a power of two from {MIN_RESOLUTION} to {MAX_RESOLUTION}, "
            f"but {found}. {_RESOLUTION_HINT}"
        )
    return width
