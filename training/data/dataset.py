"""A folder or zip of images, as training sees it."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from dnnlib.errors import InputError
from dnnlib.spelling import as_typed
from dnnlib.text import counted, first_few
from training.config.sizes import ImageShape, is_trainable, parse_size, why_untrainable
from training.data.archive import Archive, naming
from training.data.images import Header, decode, header_of, is_heif_name, is_image_name, opened, picture
from training.data.labels import LISTING, LabelTable, find_listing, lists_labels, read_listing
from training.data.levels import Survey

SAMPLE = Path(__file__).with_name("sample") / "fashion-mnist-2k.zip"

# Before training, only so many images are looked at for their size, their depth and their transparency. A wrong size
# among the others is found when they are read.
_HEADERS_CHECKED = 5000
_DEEP_IMAGES_CHECKED = 200
_ALPHAS_CHECKED = 8
# The larger of these two limits applies, but always fewer than half of the images may be unreadable.
_MAX_UNREADABLE_SHARE = 0.01
_MAX_UNREADABLE = 10
_TOOL = as_typed("dataset_tool.py")
# For each flag that names a dataset, this says what to do about images of a wrong size.
_SIZE_HINTS = {
    "--data": f"Give --resolution WxH to crop and resize them while loading, or convert them with {_TOOL}",
    "--images": f"Convert them with {_TOOL} --resolution WxH",
}


@dataclass(frozen=True)
class Dataset:
    """The images and labels to train on.

    The indices run through the images, then with `mirror` through their x-flips, and with `mirror_y` through the
    y-flips of all those.
    """

    archive: Archive
    names: tuple[str, ...]
    labels: LabelTable  # for every index
    shape: ImageShape
    mirror: bool
    resize: bool
    unreadable: dict[str, str] = field(default_factory=dict, compare=False)  # found by their headers, with the cause
    has_unused_labels: bool = field(default=False, compare=False)
    has_unused_alpha: bool = field(default=False, compare=False)
    deep_names: tuple[str, ...] = field(default=(), compare=False)  # some of the images that have over 8 bits
    mirror_y: bool = False
    unread_heic: tuple[str, ...] = field(default=(), compare=False)  # those without a readable image of their name
    has_other_sizes: bool = field(default=False, compare=False)  # whether `resize` changes any that was looked at
    flag: str = field(default="--data", compare=False)  # which messages name it by
    held_out: "Dataset | None" = field(default=None, compare=False)  # the images that --holdout keeps from training

    def __len__(self) -> int:
        return len(self.labels)

    def unmirrored(self) -> "Dataset":
        return replace(self, labels=self.labels.select(np.arange(len(self.names))), mirror=False, mirror_y=False)

    def only(self, places: Sequence[int]) -> "Dataset":
        """Returns the dataset of those images, in that order."""
        rows = np.tile(places, len(self) // len(self.names))
        return replace(self, names=tuple(self.names[place] for place in places), labels=self.labels.select(rows))

    def read(self, indices: Sequence[int]) -> NDArray[np.uint8]:
        """Returns the pixels, as [len(indices), channels, height, width]."""
        with self._naming():
            return np.array([self._pixels(index) for index in indices], order="C")

    def read_or_replace(self, indices: Sequence[int]) -> tuple[NDArray[np.uint8], dict[str, str]]:
        """Like `read`, but replaces an unreadable image with the next readable one of its class.

        It also returns the names of the unreadable images, each with the cause. If the whole dataset has gone, it
        raises DatasetAway instead.
        """
        unreadable: dict[str, str] = {}

        def first_readable(index: int) -> NDArray[np.uint8]:
            for candidate in self._replacements(index):
                name = self.names[candidate % len(self.names)]
                for _ in range(2):  # The dataset may have come back between the failure and the look at it.
                    try:
                        return self._pixels(candidate)
                    except InputError as error:
                        if isinstance(error.__context__, MemoryError):  # That is no fault of the image.
                            raise error.__context__ from None
                        cause = str(error)
                    self.archive.check_presence(name)
                unreadable[name] = cause
                self.tolerate(unreadable)
            raise AssertionError("tolerate() refuses long before all have failed")

        return np.array([first_readable(index) for index in indices], order="C"), unreadable

    def check_for_new_run(self) -> None:
        """Refuses images that reading would spoil or pass over. A run that continues skips this check."""
        survey = Survey()
        for name in self.deep_names:
            with suppress(InputError), opened(name, self.archive.open) as image:
                survey.add(image)
        with self._naming():
            survey.check(f"Convert them with {_TOOL}")
            if heic := self.unread_heic:
                raise InputError(
                    f"training would leave out its {counted(len(heic), 'HEIC file')}: {first_few(heic)}. "
                    f"Convert all the images with {_TOOL}, or move those away"
                )

    def tolerate(self, unreadable: dict[str, str]) -> None:
        """Raises InputError if too many images are unreadable."""
        with self._naming():
            _tolerate(unreadable, len(self.names))

    def _naming(self) -> AbstractContextManager[None]:
        return naming(f"{self.flag} {self.archive.path}")

    def _replacements(self, index: int) -> Iterator[int]:
        """Yields the index itself, and then the later ones, wrapping round, with those of other classes last."""
        yield index
        count = len(self.names)
        labels = self.labels.values
        # A flipped image is replaced by another that is flipped in the same way.
        first_alike = index // count * count
        others = first_alike + (index + np.arange(1, count)) % count
        if labels.ndim == 1:
            others = others[np.argsort(labels[others] != labels[index], kind="stable")]
        yield from map(int, others)

    def _pixels(self, index: int) -> NDArray[np.uint8]:
        copy, place = divmod(index, len(self.names))
        upside_down, flipped = divmod(copy, 1 + self.mirror)
        with opened(self.names[place], self.archive.open) as image:
            self._check(self.names[place], header_of(image))
            return decode(image, self.shape)[:, :: -1 if upside_down else 1, :: -1 if flipped else 1]

    def _check(self, name: str, header: Header) -> None:
        if not self.resize and (header.width, header.height) != (self.shape.width, self.shape.height):
            raise InputError(f"{name} is {header.width}x{header.height}, unlike the others. {_SIZE_HINTS[self.flag]}")
        if self.shape.channels == 1 and not header.grey:
            raise InputError(f"{name} is in colour, unlike the others. {_TOOL} makes them all RGB")


def open_dataset(
    path: Path,
    *,
    cond: bool = False,
    mirror: bool = False,
    subset: int | None = None,
    holdout: int | None = None,
    seed: int = 0,
    resolution: int | str | None = None,
    rgb: bool = False,
    alpha: bool = False,
    mirror_y: bool = False,
    flag: str = "--data",
) -> Dataset:
    with naming(f"{flag} {path}"):
        if not os.path.exists(path):
            raise InputError("there is no such file or folder")
        archive = Archive(Path(os.path.abspath(path)))
        files = archive.names()
        names = list(filter(is_image_name, files))
        if not names:
            hint = f", but for HEIC files, which {_TOOL} converts" if any(map(is_heif_name, files)) else ""
            raise InputError(f"it holds no images{hint}")
        archive.check_packing(names, _replaceable(len(names)))
        listing = find_listing(files, names)
        labels = _label_table(archive, listing, names) if cond else LabelTable.empty(len(names))

        kept, held_out = _choose(len(names), subset, holdout or 0, seed)
        # The held-out images come last, and are checked along with the others.
        kept = np.concatenate([kept, held_out])
        names = [names[index] for index in kept]

        stride = math.ceil(len(names) / _HEADERS_CHECKED)
        headers, unreadable = _read_headers(archive, names[::stride])
        _tolerate(unreadable, len(names))
        channels = 4 if alpha else 1 if not rgb and all(header.grey for header in headers.values()) else 3
        width, height = _common_size(headers, _SIZE_HINTS[flag]) if resolution is None else parse_size(str(resolution))
        deep = [name for name, header in headers.items() if header.deep]
        dataset = Dataset(
            archive,
            tuple(names),
            labels.select(np.tile(kept, (1 + mirror) * (1 + mirror_y))),
            ImageShape(channels, height, width),
            mirror=mirror,
            resize=resolution is not None,
            unreadable=unreadable,
            has_unused_labels=not cond and listing is not None and lists_labels(archive, listing),
            has_unused_alpha=not alpha and _shows_through(archive, headers),
            deep_names=tuple(deep[:: 1 + len(deep) // _DEEP_IMAGES_CHECKED]),
            mirror_y=mirror_y,
            unread_heic=_unread_heic(files),
            has_other_sizes=any((header.width, header.height) != (width, height) for header in headers.values()),
            flag=flag,
        )
    if not holdout:
        return dataset
    places = range(len(names))
    return replace(dataset.only(places[:-holdout]), held_out=dataset.only(places[-holdout:]))


def _choose(count: int, subset: int | None, holdout: int, seed: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Returns the places of the images to train on, and of those to hold out.

    The first are those that a --subset of their number would choose, so a snapshot's count and seed identify them.
    """
    used = count if subset is None else subset
    if used > count:
        raise InputError(f"--subset {subset} is more than its {counted(count, 'image')}")
    if holdout >= used:
        raise InputError(f"--holdout {holdout} leaves none of {counted(used, 'image')} to train on")
    order = np.random.RandomState(seed).permutation(count)
    return np.sort(order[: used - holdout]), np.sort(order[used - holdout : used])


def read_label_table(path: Path) -> LabelTable:
    """Returns a dataset's labels, without looking at its images."""
    if not (os.path.isfile(path) or os.path.isfile(path / LISTING)):
        raise InputError("it has no labels")
    archive = Archive(path)
    files = archive.names()
    names = list(filter(is_image_name, files))
    return _label_table(archive, find_listing(files, names) if names else None, names)


def _label_table(archive: Archive, listing: str | None, names: list[str]) -> LabelTable:
    labels, class_names = read_listing(archive, listing, names) if listing else (None, [])
    if labels is None:
        lack = "dataset.json lists no labels" if listing else "there is no dataset.json"
        raise InputError(f"--cond needs labels, and {lack}. {_TOOL} --labels-from-folders makes them")
    return LabelTable.of(labels, class_names)


def _read_headers(archive: Archive, names: list[str]) -> tuple[dict[str, Header], dict[str, str]]:
    headers = {}
    unreadable = {}
    for name in names:
        try:
            with opened(name, archive.stream) as image:
                headers[name] = header_of(image)
        except InputError as error:
            unreadable[name] = str(error)
    return headers, unreadable


def _unread_heic(files: list[str]) -> tuple[str, ...]:
    """A phone's export often has a JPEG beside each HEIC file, and then nothing is lost."""
    heic = list(filter(is_heif_name, files))
    stems = {name.rpartition(".")[0] for name in files if is_image_name(name)} if heic else set()
    return tuple(name for name in heic if name.rpartition(".")[0] not in stems)


def _shows_through(archive: Archive, headers: dict[str, Header]) -> bool:
    """Says whether one of the first images with an alpha channel makes use of it. Screenshots seldom do."""
    for name in [name for name, header in headers.items() if header.transparent][:_ALPHAS_CHECKED]:
        with suppress(InputError), opened(name, archive.open) as image:
            if np.asarray(picture(image, 4).getchannel("A")).min() < 255:
                return True
    return False


def _replaceable(images: int) -> int:
    return min(max(_MAX_UNREADABLE, int(_MAX_UNREADABLE_SHARE * images)), (images - 1) // 2)


def _tolerate(unreadable: dict[str, str], images: int) -> None:
    limit = _replaceable(images)
    if len(unreadable) > limit:
        raise InputError(
            f"too many images cannot be used, where {limit:,} could be replaced: "
            f"{first_few(list(unreadable.values()))}. {_TOOL} lists them all"
        )


def _common_size(headers: dict[str, Header], hint: str) -> tuple[int, int]:
    examples = {(header.width, header.height): name for name, header in reversed(headers.items())}
    size, *others = examples
    if others:
        found = first_few([f"{name} is {size[0]}x{size[1]}" for size, name in examples.items()])
        raise InputError(f"the images must be of one size, but {found}. {hint}")
    if not is_trainable(*size):
        raise InputError(f"{examples[size]} is {size[0]}x{size[1]}, and {why_untrainable(*size)}. {hint}")
    return size
